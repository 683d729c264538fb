"""Where an array's elements lie in its backing bytes. All arithmetic is in Python integers, so none overflows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpubin.array.values import ArrayIndexError, ArrayTypeError, DType, dtype_of, integer, integers
from gpubin.errors import UsageError


@dataclass(frozen=True, init=False)
class Layout:
    """An element type, a shape, and strides and an offset in bytes. The default strides are row-major."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def __init__(
        self,
        dtype: str | DType | np.dtype[Any] | type[np.generic],
        shape: int | Sequence[int],
        strides: int | Sequence[int] | None = None,
        offset: int = 0,
    ) -> None:
        dtype, shape, offset = dtype_of(dtype), integers(shape, "shape"), integer(offset, "offset")
        if any(length < 0 for length in shape):
            raise UsageError(f"shape {shape} has a negative length")
        strides = _row_major(shape, dtype.itemsize) if strides is None else integers(strides, "strides")
        if len(strides) != len(shape):
            raise UsageError(f"shape {shape} needs one stride for each axis, but the strides are {strides}")
        if any(stride % dtype.itemsize for stride in strides):
            raise UsageError(f"strides {strides} count bytes, and must be multiples of {dtype.itemsize} for {dtype}")
        if offset < 0:
            raise UsageError(f"offset {offset} is negative")
        if offset % dtype.itemsize:
            raise UsageError(f"offset {offset} counts bytes, and must be a multiple of {dtype.itemsize} for {dtype}")
        if offset < (needed := reach_back(shape, strides)):
            raise UsageError(f"shape {shape} with strides {strides} needs an offset of at least {needed}, not {offset}")
        self.__dict__.update(dtype=dtype, shape=shape, strides=strides, offset=offset)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the backing: up to the end of the highest element, so the offset and gaps count."""
        if 0 in self.shape:
            return 0
        reach = sum(
            (length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True) if stride > 0
        )
        return self.offset + reach + self.itemsize

    @property
    def is_contiguous(self) -> bool:
        """Row-major without gaps. As in NumPy, the offset and the strides of axes of length 1 do not matter."""
        axes = zip(self.shape, self.strides, _row_major(self.shape, self.itemsize), strict=True)
        return 0 in self.shape or all(length == 1 or stride == packed for length, stride, packed in axes)


class HasLayout:
    """What both kinds of array tell about their layout."""

    _layout: Layout

    @property
    def layout(self) -> Layout:
        return self._layout

    @property
    def dtype(self) -> DType:
        return self._layout.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape


def reach_back(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How far the lowest element lies below the first."""
    if 0 in shape:
        return 0
    return -sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True) if stride < 0)


def may_overlap(layout: Layout | NDArray[Any]) -> bool:
    """False if each axis steps over all the finer ones, which proves that no two elements share an address."""
    covered = layout.itemsize
    for stride, length in sorted(zip(map(abs, layout.strides), layout.shape, strict=True)):
        if length > 1 and stride < covered:
            return layout.size > 0
        covered += max(length - 1, 0) * stride
    return False


def require_same_elements(ours: Layout, theirs: Layout, what: str) -> None:
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        raise UsageError(f"{what} is {theirs.dtype} {theirs.shape}, but the array is {ours.dtype} {ours.shape}")


def _row_major(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    strides = []
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(length, 1)
    return tuple(reversed(strides))


def indexed(layout: Layout, index: Any) -> Layout:
    """Views follow NumPy's rules. They are computed here because a device array has no memory for NumPy to view."""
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
