"""The attribute records in a cubin's `.nv.info*` and `.nv.compat` sections.

A record is a format byte, an id byte and 16 bits: a value, or for format 4 the length of the value that follows.
NVIDIA publishes no specification. The ids are those that `cuobjdump -elf` names.
"""

import re
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache, reduce
from itertools import repeat
from operator import or_
from typing import NamedTuple

from gpubin.io.span import Span
from gpubin.model import Param

_FRAME, _MIN_STACK, _REGISTERS = 0x11, 0x12, 0x2F
_ANNOTATIONS = 0x55
_NARROW_PARAM, _WIDE_PARAM = 0x17, 0x45
ARCH_SPECIFIC = 0x09

_RECORD = struct.Struct("<BBH")
_PAIR_RECORD = struct.Struct("<III")
_TRIPLE = struct.Struct("<III")
_PARAM = struct.Struct("<4xHHI")
# From 12.6, ptxas lists the instructions that spill and refill, and each says how much it moves.
SPILLS_SINCE = (12, 6)
FIRST_SM = 75
INSTRUCTION_BYTES = 16

_SPILL_OR_REFILL = 1
_LONGEST_LIST = 8160
_STORES, _LOAD = (0x387, 0x987), 0x983
_WIDTHS = (1, 1, 2, 2, 4, 8, 16, 0)
_ANNOTATION = struct.Struct("<II")
_OPCODE_AND_WIDTH = struct.Struct("<H7xB6x")


def records(view: memoryview, start: int, end: int, span: Span) -> Iterator[tuple[int, int, memoryview | None]]:
    """Each record's id, 16-bit field and, for format 4, value."""
    while start < end:
        if start + 4 > end:
            raise span.damage("attribute record is cut short", start)
        form, attribute, field = _RECORD.unpack_from(view, start)
        if not 1 <= form <= 4:
            raise span.damage(f"attribute record has unknown format {form}", start)
        start += 4
        if form < 4:
            yield attribute, field, None
            continue
        if start + field > end:
            raise span.damage(f"attribute record declares {field:,} bytes but {end - start:,} remain", start - 4)
        yield attribute, field, view[start : start + field]
        start += field


_PAIR_RUN = re.compile(rb"(?s)(?:\x04.\x08\x00.{8}){1,4096}")
_REGISTERS_HEAD, _STACK_HEAD, _FRAME_HEAD = (4 | each << 8 | 8 << 16 for each in (_REGISTERS, _MIN_STACK, _FRAME))


def read_module(
    view: memoryview, start: int, end: int, span: Span, registers: dict[int, int], stacks: dict[int, int], frames: bool
) -> None:
    """Add a module's register counts and stack sizes, by symbol index, to the two tables.

    With `frames`, a function's own frame stands in for a stack size that only a device link will work out.
    """
    while start < end:
        # Nearly all of these records are (symbol, value) pairs, so runs of them are unpacked in one go.
        if run := _PAIR_RUN.match(view, start, end):
            for head, symbol, value in _PAIR_RECORD.iter_unpack(view[start : run.end()]):
                if head == _REGISTERS_HEAD:
                    registers[symbol] = value
                elif head == _STACK_HEAD:
                    stacks[symbol] = value
                elif frames and head == _FRAME_HEAD:
                    stacks.setdefault(symbol, value)
            start = run.end()
        else:
            start += _record_size(view, start, end, span)


def _record_size(view: memoryview, start: int, end: int, span: Span) -> int:
    value = next(records(view, start, end, span))[2]
    return 4 if value is None else 4 + len(value)


class LaunchAttributes(NamedTuple):
    param_bytes: int | None
    max_threads: int | None
    required_threads: tuple[int, int, int] | None
    cluster_size: tuple[int, int, int] | None
    max_cluster_blocks: int | None
    barriers: int | None
    toolkit: tuple[int, int] | None
    """Of the ptxas that compiled this function, which a device link may have put beside the work of others."""


_NO_LAUNCH = LaunchAttributes(None, None, None, None, None, None, None)
# A large library has millions of per-kernel records. This pattern steps over them in C and captures the wanted ones.
# It stops at a record of a length that it does not list, and at annotations (0x55), which Python then steps over.
# The groups: maximum threads (0x05), required threads (0x10), cluster (0x3d), its rank (0x3f), toolkit (0x37),
# parameter bytes (0x19), barriers (0x4c).
_LAUNCH_RECORDS = re.compile(
    rb"(?s)(?:\x04(?:\x17\x0c\x00.{12}(?:\x04\x17\x0c\x00.{12})*+"
    rb"|\x05\x0c\x00(.{12})|\x10\x0c\x00(.{12})|\x3d\x0c\x00(.{12})|\x3f\x04\x00(.{4})|\x37\x04\x00(.{4})|[^\x55](?:"
    + b"|".join(rb"\x%02x\x00.{%d}" % (size, size) for size in (12, 4, 8, *range(16, 256, 4)))
    + rb"))|\x03\x19(..)|\x02\x4c(.).|[\x01-\x03]...){0,1024}"
)
_Captured = tuple[bytes | None, ...]


def read_launch(view: memoryview, start: int, end: int, span: Span) -> tuple[LaunchAttributes, tuple[memoryview, ...]]:
    """One function's launch attributes, and its lists of annotated instructions."""
    captured: _Captured = ()
    annotations: tuple[memoryview, ...] = ()
    while start < end:
        match = _LAUNCH_RECORDS.match(view, start, end)
        if match is None or match.end() == start:
            size = _record_size(view, start, end, span)
            if view[start + 1] == _ANNOTATIONS and size > 4:
                annotations = (*annotations[:63], view[start + 4 : start + size])
            start += size
            continue
        start = match.end()
        if not captured:
            captured = match.groups()
        elif match.lastindex:
            captured = tuple([new or old for new, old in zip(match.groups(), captured, strict=True)])
    return _launch(captured) if captured else _NO_LAUNCH, annotations


@lru_cache(maxsize=4096)
def _launch(captured: _Captured) -> LaunchAttributes:
    maximum, required, cluster = (_TRIPLE.unpack(raw) if raw else None for raw in captured[:3])
    rank, version, size, barriers = (int.from_bytes(raw, "little") if raw else None for raw in captured[3:])
    threads = min(maximum[0] * maximum[1] * maximum[2], 1 << 32) if maximum else None
    return LaunchAttributes(size, threads, required, cluster, rank, barriers, toolkit_from_number(version or 0))


def toolkit_from_number(version: int) -> tuple[int, int] | None:
    """118 as 11.8."""
    return divmod(version, 10) if 10 <= version < 1000 else None


def read_params(view: memoryview, start: int, end: int, span: Span) -> tuple[Param, ...]:
    by_ordinal = {}
    for attribute, _, value in records(view, start, end, span):
        if attribute in (_NARROW_PARAM, _WIDE_PARAM):
            if value is None or len(value) != _PARAM.size:
                raise span.damage("parameter record has the wrong length", start)
            ordinal, offset, word = _PARAM.unpack(value)
            by_ordinal[ordinal] = Param(offset, word >> 18 if attribute == _NARROW_PARAM else word & 0xFFFF)
    return tuple(by_ordinal[ordinal] for ordinal in sorted(by_ordinal))


def _spill_offsets(annotations: Sequence[memoryview]) -> list[int] | None:
    """Where a function's spill instructions are in its code. None for a list in a form that is not known."""
    if any(len(value) % _ANNOTATION.size for value in annotations):
        return None
    data = b"".join(annotations)
    words = struct.unpack(f"<{len(data) // 4}I", data)
    return list(words[1::2]) if set(words[::2]) <= {_SPILL_OR_REFILL} else None


def spill_bytes(code: memoryview, annotations: Sequence[memoryview]) -> tuple[int, int] | tuple[None, None]:
    """The bytes stored and loaded, as `ptxas -v` counts them."""
    offsets = _spill_offsets(annotations)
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
