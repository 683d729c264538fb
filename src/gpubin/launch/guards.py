"""Private copies of the arguments, with every byte that holds no input set to a known pattern."""

import numpy as np
from msgspec import Struct

from gpubin.errors import UsageError
from gpubin.launch.arguments import Array, Memory, leaves, memories
from gpubin.launch.interface import GUARD, Origin, Prepared


class Observed(Struct, eq=False):
    """What a kernel did to one array."""

    values: Array | None
    """None for an input."""
    unwritten: Array | None
    """A mask, for an `Out`."""
    stray_bytes: int
    first_stray: int | None
    """In bytes from the start of the backing, so negative in the guard before it."""


class Results(Struct, eq=False):
    origin: Origin
    arrays: dict[int, Observed]


def _pattern(index: int, attempt: int) -> int:
    """Huge as any type of float, so that reading it shows. It differs by argument, so that copying it shows too."""
    return 0x70 + index % 11 if attempt == 0 else 0xF0 + index % 12


def elements(memory: Memory, buffer: Array) -> Array:
    view = memory.view
    return np.ndarray(view.shape, view.dtype, buffer, GUARD + memory.offset, view.strides if view.size else None)


def _element_bytes(memory: Memory, buffer: Array) -> Array:
    view = memory.view
    strides = (*view.strides, 1) if view.size else None
    return np.ndarray((*view.shape, view.itemsize), np.uint8, buffer, GUARD + memory.offset, strides)


def _filled(memory: Memory, pattern: int, *, zero: bool) -> Array:
    try:
        buffer = np.full(memory.nbytes + 2 * GUARD, pattern, np.uint8)
    except MemoryError:
        raise UsageError(f"there is not enough memory for a copy of an array of {memory.nbytes:,} bytes") from None
    if memory.role != "out":
        elements(memory, buffer)[...] = memory.view
    elif zero:
        _element_bytes(memory, buffer)[...] = 0
    return buffer


def attempt(prepared: Prepared, number: int, *, zero: bool = False) -> tuple[dict[int, Array], dict[int, Array]]:
    """Launch on fresh copies. Gives each array's buffer, and a mask of the bytes that changed and should not have."""
    arrays = memories(prepared.arguments)
    buffers = {index: _filled(memory, _pattern(index, number), zero=zero) for index, memory in arrays.items()}
    before = {index: buffer.copy() for index, buffer in buffers.items()}
    prepared.launch(buffers)
    strays = {}
    for index, memory in arrays.items():
        strays[index] = before.pop(index) != buffers[index]
        if memory.is_output:
            _element_bytes(memory, strays[index])[...] = 0
    return buffers, strays


def stray_summary(mask: Array) -> tuple[int, int | None]:
    count = int(np.count_nonzero(mask))
    return count, int(mask.argmax()) - GUARD if count else None


def per_element(mask: Array, rank: int) -> Array:
    """Folds away the axes that a field adds."""
    return np.asarray(mask.any(axis=tuple(range(rank, mask.ndim))))


def _holding(memory: Memory, buffer: Array, pattern: int) -> list[Array]:
    return [
        np.asarray(leaf.view(f"u{leaf.itemsize}") == np.frombuffer(bytes([pattern]) * 8, f"u{leaf.itemsize}")[0])
        for _, leaf in leaves(elements(memory, buffer))
    ]


def observe(prepared: Prepared) -> Results:
    """Launches twice, with different patterns: whatever value a kernel stores, it differs from one of them."""
    first, strays = attempt(prepared, 0)
    second, more_strays = attempt(prepared, 1)
    arrays = {}
    for index, memory in memories(prepared.arguments).items():
        values = elements(memory, first[index]).copy() if memory.is_output else None
        unwritten = _unwritten(memory, index, first[index], second[index]) if memory.role == "out" else None
        arrays[index] = Observed(values, unwritten, *stray_summary(strays[index] | more_strays[index]))
    return Results(prepared.origin, arrays)


def _unwritten(memory: Memory, index: int, first: Array, second: Array) -> Array:
    mask = np.zeros(memory.view.shape, bool)
    kept = _holding(memory, first, _pattern(index, 0)), _holding(memory, second, _pattern(index, 1))
    for one, other in zip(*kept, strict=True):
        mask |= per_element(one & other, mask.ndim)
    return mask
