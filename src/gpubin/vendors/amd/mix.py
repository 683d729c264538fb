"""Count a function's instructions by class, with no disassembler.

Instructions vary in length. So every dword is given the length that it would have if an instruction began there, and a
walk from the function's first dword then picks the ones where one does.

Specification: the "Microcode formats" chapter of each guide at https://gpuopen.com/amd-gpu-architecture-programming-documentation/
"""

from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpubin.model import Mix
from gpubin.vendors.tables import by_processor, gpu_table

Array: TypeAlias = NDArray[Any]

_CLASSES = ("unknown", "other", "tensor", "fp64", "atomic", "local", "buffer")
_UNKNOWN, _OTHER, _TENSOR, _FP64, _ATOMIC, _LOCAL, _BUFFER = range(len(_CLASSES))
# The operands that can make an instruction longer.
_FIXED, _VECTOR, _ONE_SCALAR, _TWO_SCALARS, _THREE_SOURCES, _DUAL, _IMAGE = range(7)
_FORMS = {"vop1": _VECTOR, "vop2": _VECTOR, "vopc": _VECTOR, "sop1": _ONE_SCALAR}
_FORMS |= {"sop2": _TWO_SCALARS, "sopc": _TWO_SCALARS}
_RDNA_FORMS = _FORMS | {"vop3": _THREE_SOURCES, "vop3p": _THREE_SOURCES, "vopd": _DUAL, "mimg": _IMAGE}
_LITERAL, _SDWA, _DPP16, _DPP8 = 255, 249, 250, (233, 234)
_SCALE_PREFIX, _SCALED_MFMA = 0xD3AC, (0xD3AD, 0xD3AE)
_S_MOV_B64 = {9: 0xBE800100, 10: 0xBE800400}
_PROLOGUE = 64


class Encoding(NamedTuple):
    """A row of encodings.toml."""

    name: str
    prefix: str
    shift: int
    mask: int
    dwords: int


def encodings(generation: int) -> list[Encoding]:
    groups = gpu_table("amd", "encodings")["group"]
    return [Encoding(**row) for group in groups if generation in group["generations"] for row in group["encodings"]]


def by_leading_bits(generation: int) -> list[Encoding | None]:
    """The encoding for each value of the top nine bits."""
    found: list[Encoding | None] = [None] * 512
    for encoding in sorted(encodings(generation), key=lambda each: len(each.prefix)):
        count = 512 >> len(encoding.prefix)
        first = int(encoding.prefix, 2) * count
        found[first : first + count] = [encoding] * count
    return found


class _Rules(NamedTuple):
    generation: int
    # By the top nine bits: how to get an opcode's key.
    shift: Array
    mask: Array
    base: Array
    # By key.
    classes: Array
    dwords: Array
    forms: Array
    extends: Array
    """By the value of a vector instruction's first source: whether another dword follows."""
    scratch_in_buffers: bool
    scaled_mfma: bool


def _opcodes(listed: str) -> list[int]:
    runs = [run.split("-") for run in listed.split()]
    return [opcode for run in runs for opcode in range(int(run[0], 16), int(run[-1], 16) + 1)]


@cache
def _rules(processor: str) -> _Rules:
    family = by_processor("amd", "opcodes")[processor]
    generation = family["generation"]
    # Key 0 stands for leading bits that belong to no encoding.
    classes, dwords, forms, bases = [_UNKNOWN], [1], [_FIXED], {}
    for encoding in encodings(generation):
        base = bases[encoding] = len(classes)
        count = encoding.mask + 1
        classes += [_UNKNOWN] * count
        dwords += [encoding.dwords] * count
        forms += [(_FORMS if generation == 9 else _RDNA_FORMS).get(encoding.name, _FIXED)] * count
        for name, listed in family.get(encoding.name, {}).items():
            for opcode in _opcodes(listed):
                if name == "literal":
                    # An instruction has one literal at most, which its operands share.
                    dwords[base + opcode], forms[base + opcode] = encoding.dwords + 1, _FIXED
                else:
                    classes[base + opcode] = _CLASSES.index(name)
    fields = [(each.shift, each.mask, bases[each]) if each else (0, 0, 0) for each in by_leading_bits(generation)]
    shifts, masks, starts = np.array(fields, np.uint32).T.copy()
    extends = np.zeros(512, bool)
    extends[[_LITERAL, _DPP16, *([_SDWA] if generation < 11 else []), *(_DPP8 if generation > 9 else [])]] = True
    class_of, dwords_of, form_of = np.array([classes, dwords, forms], np.uint8)
    in_buffers = generation < 11 and not processor.startswith(("gfx94", "gfx95", "gfx9-4"))
    is_scaled = processor == "gfx950"
    return _Rules(generation, shifts, masks, starts, class_of, dwords_of, form_of, extends, in_buffers, is_scaled)


def _extra_dwords(words: Array, forms: Array, rules: _Rules) -> Array:
    source = words & 511
    extra = (forms == _VECTOR) & rules.extends.take(source)
    extra |= ((forms == _ONE_SCALAR) | (forms == _TWO_SCALARS)) & (words & 255 == _LITERAL)
    extra |= (forms == _TWO_SCALARS) & (words >> 8 & 255 == _LITERAL)
    if rules.generation == 9:
        return np.asarray(extra)
    second = np.append(words[1:], np.uint32(0))
    later_literal = (second >> 9 & 511 == _LITERAL) | (second >> 18 & 511 == _LITERAL)
    extra |= (forms == _THREE_SOURCES) & (rules.extends.take(second & 511) | later_literal)
    extra |= (forms == _DUAL) & ((source == _LITERAL) | (second & 511 == _LITERAL))
    more_addresses = words >> 1 & 3 if rules.generation == 10 else words & 1
    return np.where(forms == _IMAGE, more_addresses, extra)


def _starts(lengths: bytes) -> Array:
    found, at, end = bytearray(len(lengths)), 0, len(lengths)
    while at < end:
        found[at] = 1
        at += lengths[at]
    return np.flatnonzero(np.frombuffer(found, bool))


def _scratch_descriptor(prologue: list[int], generation: int) -> int:
    """Which four scalar registers describe scratch memory. It arrives in the first four, and a kernel may move it."""
    move = _S_MOV_B64[generation]
    moves = {word for word in prologue if word & 0xFF80FFFD == move}
    moved = (n // 4 for n in range(4, 104, 4) if move | n << 16 in moves and move | (n + 2) << 16 | 2 in moves)
    return next(moved, 0) if moves else 0


def count(code: memoryview, processor: str, *, is_kernel: bool, has_stack: bool) -> Mix | None:
    """None for a processor whose instructions are not in the tables: not even their number can be told."""
    if processor not in by_processor("amd", "opcodes"):
        return None
    rules = _rules(processor)
    words = np.frombuffer(code, "<u4", len(code) // 4)
    leading = (words >> 23).astype(np.intp)
    keys = (rules.base.take(leading) + (words >> rules.shift.take(leading) & rules.mask.take(leading))).astype(np.intp)
    classes = rules.classes.take(keys)
    lengths = (rules.dwords.take(keys) + _extra_dwords(words, rules.forms.take(keys), rules)).astype(np.uint8)
    if rules.scaled_mfma:
        # The scales and the multiplication that they precede are one instruction.
        prefixes = np.flatnonzero(words[:-2] >> 16 == _SCALE_PREFIX)
        if len(prefixes):
            scaled = prefixes[np.isin(words[prefixes + 2] >> 16, _SCALED_MFMA)]
            lengths[scaled], classes[scaled] = 4, _TENSOR
    starts = _starts(lengths.tobytes())
    if len(starts) and starts[-1] + lengths[starts[-1]] > len(words):
        classes[starts[-1]] = _UNKNOWN
    classes = classes.take(starts)
    counts = np.bincount(classes, minlength=len(_CLASSES)).tolist()
    local = counts[_LOCAL]
    if counts[_BUFFER] and has_stack and rules.scratch_in_buffers:
        descriptor = _scratch_descriptor(words[starts[:_PROLOGUE]].tolist(), rules.generation) if is_kernel else 0
        local += int(np.count_nonzero(words[starts[classes == _BUFFER] + 1] >> 16 & 31 == descriptor))
    return Mix(len(starts), counts[_TENSOR], 0, counts[_FP64], counts[_ATOMIC], local, counts[_UNKNOWN])
