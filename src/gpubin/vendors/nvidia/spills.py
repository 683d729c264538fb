"""Register spills. From 12.6, ptxas lists the instructions that spill and refill, and each says how much it moves."""

import struct
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from itertools import repeat
from operator import or_

FIRST_TOOLKIT = (12, 6)
FIRST_SM = 75
INSTRUCTION_BYTES = 16

_SPILL_OR_REFILL = 1
_LONGEST_LIST = 8160
_STORES, _LOAD = (0x387, 0x987), 0x983
_WIDTHS = (1, 1, 2, 2, 4, 8, 16, 0)
_ANNOTATION = struct.Struct("<II")
_OPCODE_AND_WIDTH = struct.Struct("<H7xB6x")


def spill_offsets(annotations: Sequence[memoryview]) -> list[int] | None:
    """Where a function's spill instructions are in its code. None for a list in a form that is not known."""
    if any(len(value) % _ANNOTATION.size for value in annotations):
        return None
    data = b"".join(annotations)
    words = struct.unpack(f"<{len(data) // 4}I", data)
    return list(words[1::2]) if set(words[::2]) <= {_SPILL_OR_REFILL} else None


def spill_bytes(code: memoryview, annotations: Sequence[memoryview]) -> tuple[int, int] | tuple[None, None]:
    """The bytes stored and loaded, as `ptxas -v` counts them."""
    offsets = spill_offsets(annotations)
    if offsets is None or len(code) % INSTRUCTION_BYTES:
        return None, None
    if len(offsets) == _LONGEST_LIST:
        # The list was cut off. Every access to local memory that it did not reach is taken for a spill.
        first, last = min(offsets), max(offsets)
        offsets += [
            at
            for index, (word, _) in enumerate(_OPCODE_AND_WIDTH.iter_unpack(code))
            if word & 0xFFF in (*_STORES, _LOAD) and not first <= (at := index * INSTRUCTION_BYTES) <= last
        ]
    if offsets and (max(offsets) >= len(code) or reduce(or_, offsets) % INSTRUCTION_BYTES):
        return None, None
    stored = loaded = 0
    # A large library has very many of these, in a few forms. Counting the forms keeps them out of Python's loop.
    for (word, modifiers), count in Counter(map(_OPCODE_AND_WIDTH.unpack_from, repeat(code), offsets)).items():
        if word & 0xFFF == _LOAD:
            loaded += count * _WIDTHS[modifiers >> 1 & 7]
        elif word & 0xFFF in _STORES:
            stored += count * _WIDTHS[modifiers >> 1 & 7]
        else:
            return None, None
    return stored, loaded
