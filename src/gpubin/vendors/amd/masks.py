"""Blank the operands that only say where other code and data were placed.

Code reaches them with `s_getpc_b64`, and then adds a distance to the two halves of the result. The distance changes
whenever anything in between grows.
"""

import re
import struct
from functools import lru_cache

# The opcode, by generation.
_GETPC = {6: 0x1F, 7: 0x1F, 8: 0x1C, 9: 0x1C, 10: 0x1F, 11: 0x47, 12: 0x47}
_ADD_LOW, _ADD_HIGH, _ADD_BOTH, _ADD_BOTH_WIDE = 0x8000FF00, 0x8200FF00, 0xA980FF00, 0xA980FE00
# gfx11 and gfx12 put waits and a sign extension in between.
_REACH = 10


@lru_cache(256)
def getpc_pattern(processor: str) -> re.Pattern[bytes] | None:
    """None for a generation whose encoding is not known."""
    match = re.fullmatch(r"gfx(\d\d?)(?:\d[0-9a-f]|(?:-\d)?-generic)", processor)
    opcode = _GETPC.get(int(match[1])) if match else None
    # A search is fastest when it starts at a rare byte, so it starts at the opcode: the instruction's second byte.
    return re.compile(rb"\x%02x[\x80-\xff]\xbe" % opcode) if opcode else None


def _distance_words(words: tuple[int, ...], register: int) -> list[int]:
    """Which of the dwords after `s_getpc_b64` hold the distance, low half first."""
    low, high = register * 0x10001, (register + 1) * 0x10001
    for at, word in enumerate(words[:-2]):
        if word == _ADD_LOW | low:
            carry = next((n for n in range(at + 2, len(words) - 1) if words[n] == _ADD_HIGH | high), None)
            return [at + 1] if carry is None else [at + 1, carry + 1]
        if word == _ADD_BOTH | low:
            return [at + 1]
        if word == _ADD_BOTH_WIDE | low:
            return [at + 1, at + 2]
    return []


def masked(code: memoryview, getpc: re.Pattern[bytes]) -> bytearray | None:
    """A copy with the distances zeroed, or None when there are none."""
    copy, size = None, len(code)
    for match in getpc.finditer(code):
        after = match.end()
        if after % 4 or code[after - 4]:
            continue
        words = struct.unpack_from(f"<{min(_REACH, (size - after) // 4)}I", code, after)
        places = _distance_words(words, code[after - 2] & 0x7F)
        # A long branch is written the same way, but stays in the function, and where it goes is part of the code.
        if not places or (after + words[places[0]]) & 0xFFFFFFFF < size:
            continue
        copy = copy or bytearray(code)
        for place in places:
            struct.pack_into("<I", copy, after + 4 * place, 0)
    return copy
