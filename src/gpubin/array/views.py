"""Layouts of views, by NumPy's rules. They are computed here because a device array has no memory for NumPy to view."""

from typing import Any

from gpubin.array.layout import Layout
from gpubin.array.validation import ArrayIndexError, ArrayTypeError, integer, integers
from gpubin.errors import UsageError


def indexed(layout: Layout, index: Any) -> Layout:
    shape: list[int] = []
    strides: list[int] = []
    offset, axis = layout.offset, 0
    for part in _expanded(index, layout.ndim):
        if part is None:
            shape.append(1)
            strides.append(0)
            continue
        length, stride = layout.shape[axis], layout.strides[axis]
        if isinstance(part, slice):
            start, count, step = _slice(part, length)
            shape.append(count)
            strides.append(stride * step)
        else:
            start = _position(part, length, axis)
        offset += start * stride
        axis += 1
    # Nothing keeps the offset of an empty array from going below zero, and it means nothing.
    return Layout(layout.dtype, shape, strides, layout.offset if 0 in shape else offset)


def transposed(layout: Layout, axes: Any) -> Layout:
    given = tuple(reversed(range(layout.ndim))) if axes is None else integers(axes, "axes")
    order = [axis + layout.ndim if axis < 0 else axis for axis in given]
    if sorted(order) != list(range(layout.ndim)):
        raise UsageError(f"axes {given} must name each of the {layout.ndim} axes once")
    shape, strides = [layout.shape[axis] for axis in order], [layout.strides[axis] for axis in order]
    return Layout(layout.dtype, shape, strides, layout.offset)


def broadcast(layout: Layout, shape: Any) -> Layout:
    shape = integers(shape, "shape")
    added = len(shape) - layout.ndim
    if added < 0 or any(old not in (1, new) for old, new in zip(layout.shape, shape[added:], strict=True)):
        raise UsageError(f"cannot broadcast shape {layout.shape} to {shape}")
    kept = [0 if length == 1 else stride for length, stride in zip(layout.shape, layout.strides, strict=True)]
    return Layout(layout.dtype, shape, [0] * added + kept, layout.offset)


def _expanded(index: Any, ndim: int) -> list[Any]:
    """The parts of an index, with `...` and any axes left over spelled out as slices."""
    parts = list(index) if isinstance(index, tuple) else [index]
    ellipses = [place for place, part in enumerate(parts) if part is ...]
    if len(ellipses) > 1:
        raise ArrayIndexError("an index can have only one ellipsis")
    used = sum(part is not None and part is not ... for part in parts)
    if used > ndim:
        raise ArrayIndexError(f"too many indices: {used} for an array of rank {ndim}")
    place = ellipses[0] if ellipses else len(parts)
    parts[place : place + 1] = [slice(None)] * (ndim - used)
    return parts


def _slice(part: slice, length: int) -> tuple[int, int, int]:
    """The start, count and step."""
    bounds = [None if end is None else integer(end, "a slice bound") for end in (part.start, part.stop, part.step)]
    if bounds[2] == 0:
        raise UsageError("a slice step cannot be zero")
    start, stop, step = slice(*bounds).indices(length)
    count = -((start - stop) // step)
    return (start, count, step) if count > 0 else (0, 0, 1)


def _position(part: Any, length: int, axis: int) -> int:
    try:
        position = integer(part, "an index")
    except ArrayTypeError:
        raise ArrayIndexError(f"a view takes integers, slices, None and ..., not {type(part).__name__}") from None
    if not -length <= position < length:
        raise ArrayIndexError(f"index {position} is out of bounds for axis {axis} with size {length}")
    return position % length
