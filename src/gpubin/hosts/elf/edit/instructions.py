"""Looking for machine code that takes a container's address relative to itself, which leaves no relocation.

The code is searched, not disassembled. A false hit costs the saving on disk, or keeps a section from growing.
"""

import bisect
import itertools
import re
import struct
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from gpubin.hosts.elf.read import DYNAMIC64, SHF_EXECINSTR, SHT_NOBITS, Elf, SectionHeader

if TYPE_CHECKING:
    from numpy.typing import NDArray

X86_64, AARCH64 = 62, 183
_SHT_DYNAMIC, _DT_PLTGOT = 6, 3
_WINDOW = 4 << 20
# Compilers fold a small offset, such as that of the first entry, into the address.
_REACH = 256
# lea, mov and movzx with a RIP-relative operand.
_X86 = re.compile(rb"(?s)[\x8d\x8b\xb6\xb7][\x05\x0d\x15\x1d\x25\x2d\x35\x3d](?=....)")
# Reads that a compiler folds into another instruction: cmp with a constant, cmp with a register, and SSE loads.
_X86_COMPARE = re.compile(rb"(?s)[\x80\x81\x83]\x3d(?=....)")
_X86_READ = re.compile(rb"(?s)(?:[\x38-\x3b]|\x0f[\x10\x28\x6f\xbe\xbf])[\x05\x0d\x15\x1d\x25\x2d\x35\x3d](?=....)")
# movabs of a small number. The medium and large code models reach data by its distance from the GOT.
_X86_FAR = re.compile(rb"(?s)[\x48\x49][\xb8-\xbf](?=....(?:\0\0\0\0|\xff\xff\xff\xff))")
# The top byte of adr and adrp.
_ARM = re.compile(rb"[\x10\x30\x50\x70\x90\xb0\xd0\xf0]")
# How many bytes of code may lie between an adrp and the instruction that completes its address.
_ARM_LOOKAHEAD = 1024
_INT = struct.Struct("<i")

# An instruction's address, and the lowest and highest address at which a container that it uses could start.
Use = tuple[int, int, int]


def _x86_suspects(code: bytes, base: int, got: int | None, starts: Sequence[int]) -> list[int]:
    """Where four bytes follow an operand byte, and as a distance lead near a container.

    Matching the patterns only there is some 15 times faster than over all the code.
    """
    import numpy as np

    if len(code) < 5:
        return []
    before = np.frombuffer(code, np.uint8, len(code) - 4)
    distances = np.ndarray((len(code) - 4,), "<i4", code, offset=1, strides=(1,))
    # Addresses are kept relative to the code, so that they fit the array's integers.
    wanted = np.array([*(start - base for start in starts if abs(start - base) < 1 << 40), 1 << 62])

    def near(places: "NDArray[np.intp]", origins: "NDArray[np.intp] | int") -> list[int]:
        targets = distances[places].astype(np.int64) + origins
        found: list[int] = (places[wanted[np.searchsorted(wanted, targets - _REACH)] <= targets + 4] + 1).tolist()
        return found

    relative = np.flatnonzero(before & 0xC7 == 5)
    if got is None:
        return near(relative, relative + 5)
    far = np.flatnonzero(before & 0xF8 == 0xB8)
    # A distance of 2 GiB or more does not show in four bytes, so then every such instruction is suspect.
    if abs(got - base) >> 40 or any(abs(start - got) >> 31 for start in (starts[0], starts[-1])):
        return near(relative, relative + 5) + [int(place) + 1 for place in far]
    return near(relative, relative + 5) + near(far, got - base)


def _x86_uses(code: bytes, base: int, got: int | None, floor: int, starts: Sequence[int]) -> Iterator[Use]:
    for place in _x86_suspects(code, base, got, starts):
        yield from _x86_uses_between(code, max(place - 3, 0), place + 8, base, got)


def _x86_uses_between(code: bytes, first: int, last: int, base: int, got: int | None) -> Iterator[Use]:
    for match in itertools.chain(*(form.finditer(code, first, last) for form in (_X86, _X86_COMPARE, _X86_READ))):
        start, end = match.span()
        # The distance is from the end of the instruction, which is after any constant.
        constant = {0x80: 1, 0x83: 1, 0x81: 2 if code[start - 1] == 0x66 else 4}.get(code[start], 0)
        target = base + end + 4 + constant + _INT.unpack_from(code, end)[0]
        # Only 64-bit forms are rare enough among other bytes to be given a reach. A read is of the header's size field.
        reach = 0 if code[start - 1] not in b"\x48\x4c" else _REACH if code[start] == 0x8D else 8
        yield base + start, target - reach, target
    if got is not None:
        for match in _X86_FAR.finditer(code, first, last):
            target = got + int.from_bytes(code[match.end() : match.end() + 8], "little", signed=True)
            yield base + match.start(), target, target


def _arm_uses(code: bytes, base: int, got: int | None, floor: int, starts: Sequence[int]) -> Iterator[Use]:
    for match in _ARM.finditer(code[3::4]):
        address, (word,) = base + 4 * match.start(), _INT.unpack_from(code, 4 * match.start())
        distance = (word >> 3 & 0x1FFFFC | word >> 29 & 3) - (word >> 2 & 0x200000)
        if word < 0:
            page = (address & ~0xFFF) + (distance << 12)
            # The section's first page also holds the end of other data, which code has every reason to address.
            if page < floor <= page + 0xFFF and (offsets := _arm_page_offsets(code, 4 * match.start() + 4, word & 31)):
                yield from ((address, page + offset - _REACH, page + offset) for offset in offsets)
            else:
                yield address, page - _REACH, page + 0xFFF
        else:
            yield address, address + distance - _REACH, address + distance


def _arm_page_offsets(code: bytes, start: int, register: int) -> list[int]:
    """What the instructions after an adrp add to the page in its register, until that is seen to hold another value."""
    offsets = []
    for position in range(start, min(start + _ARM_LOOKAHEAD, len(code) - 3), 4):
        (word,) = _INT.unpack_from(code, position)
        is_add, is_access = word >> 22 & 0x3FF == 0x244, word & 0x3B000000 == 0x39000000
        is_vector, is_adrp = word >> 26 & 1, word & 0x9F000000 == 0x90000000
        if (is_add or is_access) and word >> 5 & 31 == register:
            scale = 0 if is_add else 4 if is_vector and word >> 23 & 1 else word >> 30 & 3
            offsets.append((word >> 10 & 0xFFF) << scale)
        is_load = is_access and not is_vector and word >> 22 & 3
        if (is_add or is_load or is_adrp) and word & 31 == register:
            break
    return offsets


_SCANNERS = {X86_64: _x86_uses, AARCH64: _arm_uses}


def find(elf: Elf, sections: Sequence[SectionHeader], addresses: Sequence[int], floor: int) -> int | None:
    """The address of an instruction that may refer to one of these containers, whose section starts at `floor`."""
    starts, uses = sorted(addresses), _SCANNERS[elf.header.e_machine]
    dynamic = next((section for section in sections if section.sh_type == _SHT_DYNAMIC), None)
    tags = elf.rows(DYNAMIC64, dynamic, "dynamic section") if dynamic else ()
    got = next((value for tag, value in tags if tag == _DT_PLTGOT), None)
    for section in sections:
        if not section.sh_flags & SHF_EXECINSTR or section.sh_type == SHT_NOBITS:
            continue
        code = elf.span.sub(section.sh_offset, section.sh_size, "code section")
        for offset in range(0, code.size, _WINDOW):
            window = code.peek(_WINDOW + 16, offset)
            for address, lowest, highest in uses(window, section.sh_addr + offset, got, floor, starts):
                if lowest <= starts[-1] and starts[bisect.bisect_left(starts, lowest)] <= highest:
                    return address
    return None
