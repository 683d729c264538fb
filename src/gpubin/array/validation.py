"""Checks of arguments, and the errors for a bad one.

Each error is a `GpubinError`, and also the built-in one that NumPy or Python would raise in its place.
"""

import operator
from typing import Any, TypeVar

import numpy as np

from gpubin.errors import GpubinError, UsageError

T = TypeVar("T")


class ArrayTypeError(UsageError, TypeError):
    """An argument is the wrong kind of thing."""


class ArrayIndexError(GpubinError, IndexError):
    """An index or axis does not exist."""


class RangeError(UsageError, OverflowError):
    """A value does not fit the element type."""


class AllocationError(UsageError, MemoryError):
    """There is no room for an array."""


def integer(value: Any, what: str) -> int:
    """A Python integer, which cannot overflow. `True` and `2.0` are taken for mistakes."""
    if not isinstance(value, bool | np.bool_):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise ArrayTypeError(f"{what} must be an integer, not {type(value).__name__}")


def integers(values: Any, what: str) -> tuple[int, ...]:
    """One integer for each axis. As in NumPy, a lone integer stands for one axis."""
    if isinstance(values, tuple | list | range) or (isinstance(values, np.ndarray) and values.ndim):
        return tuple(integer(value, f"{what}[{axis}]") for axis, value in enumerate(values))
    if isinstance(values, int | np.integer):
        return (integer(values, what),)
    raise ArrayTypeError(f"{what} must be a tuple of integers, not {type(values).__name__}")


def not_a_device(value: object) -> ArrayTypeError:
    return ArrayTypeError(f'device must come from open_device("webgpu"), not be a {type(value).__name__}')


def instance(value: object, kind: type[T], what: str) -> T:
    if not isinstance(value, kind):
        raise ArrayTypeError(f"{what} must be a {kind.__name__}, not {type(value).__name__}")
    return value
