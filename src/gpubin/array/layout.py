"""Where an array's elements lie in its backing bytes. All arithmetic is in Python integers, so none overflows."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from gpubin.array.values import ArrayIndexError, DType, dtype_of, integer, integers, numpy_errors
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
        return self.offset + reach_back(self.shape, [-stride for stride in self.strides]) + self.itemsize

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


def _row_major(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(filter(None, shape[axis + 1 :])) for axis in range(len(shape)))


def viewed(layout: Layout, view: Callable[[NDArray[Any]], NDArray[Any]]) -> Layout:
    """The layout of a view that NumPy makes.

    A device array has no memory for NumPy to view, so NumPy is given elements of no bytes, which it never reads.
    """
    with numpy_errors():
        whole = as_strided(np.empty(1, np.dtype([])), layout.shape, numpy_strides(layout))
        part = view(whole)
    # An address wraps around where a negative stride takes it below zero.
    offset = (layout.offset + part.ctypes.data - whole.ctypes.data) % 2**64
    # Nothing keeps the offset of an empty array from going below zero, and it means nothing.
    return Layout(layout.dtype, part.shape, part.strides, offset if part.size else layout.offset)


def indexed(layout: Layout, index: Any) -> Layout:
    parts = index if isinstance(index, tuple) else (index,)
    for part in parts:
        # For any other index NumPy makes a copy.
        if isinstance(part, bool) or not isinstance(part, int | np.integer | slice | EllipsisType | None):
            raise ArrayIndexError(f"a view takes integers, slices, None and ..., not {type(part).__name__}")
    # With an ellipsis, even a single element is a view.
    return viewed(layout, lambda whole: whole[parts if ... in parts else (*parts, ...)])


def numpy_strides(layout: Layout) -> list[int]:
    """For a layout whose backing exists, a stride too large for NumPy is one that is never taken."""
    return [stride if abs(stride) <= sys.maxsize else 0 for stride in layout.strides]
