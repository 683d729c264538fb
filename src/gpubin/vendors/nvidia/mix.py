"""Instruction counts by class, from opcodes alone. From sm_75 each instruction takes 16 bytes and starts with one."""

import re
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from gpubin.model import Mix
from gpubin.vendors.nvidia.attributes import FIRST_SM, INSTRUCTION_BYTES
from gpubin.vendors.tables import gpu_table

# In the order of the fields of Mix.
_CLASSES = (
    r"\w*MMA",
    r"UTMA(?:LDG|STG|REDG|PF)|UBLK(?:CP|RED|PF)",
    r"DADD|DMUL|DFMA|DSETP|DMNMX",
    r"ATOM[GS]?|RED(?:G|AS)?|UREDGR|SUATOM|SURED",
    r"LDL|STL",
)
_UNKNOWN, _OTHER = len(_CLASSES) + 1, 0
_KINDS = _UNKNOWN + 1
_OPCODES = 1 << 12


@cache
def _kinds(sm: int) -> NDArray[np.uint8]:
    """The class of each value of an instruction's first 16 bits, of which the top four are its predicate."""
    kinds = np.full(_OPCODES, _UNKNOWN, np.uint8)
    for entry in gpu_table("nvidia", "opcodes")["opcodes"].get(str(sm), "").split():
        name, opcodes = entry.split(":")
        kind = next((kind for kind, names in enumerate(_CLASSES, 1) if re.fullmatch(names, name)), _OTHER)
        kinds[[int(opcode, 16) for opcode in opcodes.split(",")]] = kind
    return np.tile(kinds, 16)


def first_words(view: memoryview, extents: Sequence[tuple[int, int]]) -> tuple[NDArray[np.uint16], NDArray[np.intp]]:
    """The first 16 bits of every instruction of these functions, and where each function ends among them."""
    each = [
        np.ndarray(size // INSTRUCTION_BYTES, "<u2", view, offset, (INSTRUCTION_BYTES,)) for offset, size in extents
    ]
    return np.concatenate(each), np.cumsum([len(words) for words in each])


def mixes(view: memoryview, extents: Sequence[tuple[int, int]], sm: int) -> Sequence[Mix | None]:
    """The mix of each function, given as an offset and a size."""
    if sm < FIRST_SM or not extents:
        return [None] * len(extents)
    words, ends = first_words(view, extents)
    kinds = _kinds(sm).take(words)
    # Few instructions are in any class, so only those are counted.
    places = np.flatnonzero(kinds != _OTHER)
    owners = np.repeat(np.arange(len(extents)), np.diff(places.searchsorted(ends), prepend=0))
    counts = np.bincount(owners * _KINDS + kinds[places], minlength=len(extents) * _KINDS).reshape(-1, _KINDS)
    counts[:, 0] = np.diff(ends, prepend=0)
    return [Mix(*row) for row in counts.tolist()]
