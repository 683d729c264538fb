"""How each generation of AMD's instruction set lays out the first dword of an instruction.

Specification: the "Microcode formats" chapter of each guide at https://gpuopen.com/amd-gpu-architecture-programming-documentation/
"""

from typing import NamedTuple


class Encoding(NamedTuple):
    name: str
    prefix: str
    """The leading bits, at most nine. A longer prefix wins over a shorter one."""
    shift: int
    width: int
    """The field that holds the opcode. For flat memory it also spans the segment: flat, scratch or global."""
    dwords: int
    """Without a literal or any other extension."""


_COMMON = (
    Encoding("vop2", "0", 25, 6, 1),
    Encoding("vop1", "0111111", 9, 8, 1),
    Encoding("vopc", "0111110", 17, 8, 1),
    Encoding("sop2", "10", 23, 7, 1),
    Encoding("sopk", "1011", 23, 5, 1),
    Encoding("sop1", "101111101", 8, 8, 1),
    Encoding("sopc", "101111110", 16, 7, 1),
    Encoding("sopp", "101111111", 16, 7, 1),
)
_RDNA = (
    *_COMMON,
    Encoding("vop3", "110101", 16, 10, 2),
    Encoding("vop3p", "11001100", 16, 7, 2),
    Encoding("ds", "110110", 18, 8, 2),
    Encoding("exp", "111110", 0, 0, 2),
)
_RDNA3 = (
    *_RDNA,
    Encoding("vopd", "110010", 17, 9, 2),
    Encoding("vinterp", "11001101", 16, 7, 2),
    Encoding("ldsdir", "11001110", 20, 2, 1),
)
ENCODINGS = {
    9: (
        *_COMMON,
        Encoding("smem", "110000", 18, 8, 2),
        Encoding("exp", "110001", 0, 0, 2),
        Encoding("vop3", "110100", 16, 10, 2),
        Encoding("vintrp", "110101", 16, 2, 1),
        Encoding("ds", "110110", 17, 8, 2),
        Encoding("flat", "110111", 14, 11, 2),
        Encoding("mubuf", "111000", 18, 7, 2),
        Encoding("mtbuf", "111010", 15, 4, 2),
        Encoding("mimg", "111100", 18, 7, 2),
    ),
    10: (
        *_RDNA,
        Encoding("vintrp", "110010", 16, 2, 1),
        Encoding("flat", "110111", 14, 11, 2),
        Encoding("mubuf", "111000", 18, 8, 2),
        Encoding("mtbuf", "111010", 16, 3, 2),
        Encoding("mimg", "111100", 18, 7, 2),
        Encoding("smem", "111101", 18, 8, 2),
    ),
    11: (
        *_RDNA3,
        Encoding("flat", "110111", 16, 9, 2),
        Encoding("mubuf", "111000", 18, 8, 2),
        Encoding("mtbuf", "111010", 15, 4, 2),
        Encoding("mimg", "111100", 18, 8, 2),
        Encoding("smem", "111101", 18, 8, 2),
    ),
    12: (
        *_RDNA3,
        Encoding("vbuffer", "110001", 14, 8, 3),
        Encoding("vimage", "110100", 14, 8, 3),
        Encoding("vsample", "111001", 14, 8, 3),
        Encoding("vflat", "11101100", 14, 8, 3),
        Encoding("vscratch", "11101101", 14, 8, 3),
        Encoding("vglobal", "11101110", 14, 8, 3),
        Encoding("smem", "111101", 13, 6, 2),
    ),
}
# On gfx9 and gfx10 two cache flags lie between the segment and the opcode of a flat instruction.
_FLAGS_IN_FLAT_OPCODE = 0b1100


def opcode_mask(encoding: Encoding) -> int:
    mask = (1 << encoding.width) - 1
    return mask & ~_FLAGS_IN_FLAT_OPCODE if (encoding.name, encoding.shift) == ("flat", 14) else mask


def by_leading_bits(generation: int) -> list[Encoding | None]:
    """The encoding for each value of the top nine bits."""
    found: list[Encoding | None] = [None] * 512
    for encoding in sorted(ENCODINGS[generation], key=lambda each: len(each.prefix)):
        count = 512 >> len(encoding.prefix)
        first = int(encoding.prefix, 2) * count
        found[first : first + count] = [encoding] * count
    return found
