"""What callers pass: integers, element types, and numbers, which are converted without wrapping or truncating.

Each error for a bad one is a `GpubinError`, and also the built-in one that NumPy or Python would raise in its place.
"""

import operator
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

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


@contextmanager
def numpy_errors(index: object = None) -> Iterator[None]:
    """Raise NumPy's complaints about an index, axis or shape as our own errors."""
    # To NumPy a lone True is a mask that adds an axis, so `array[True] = 0` would clear everything.
    if any(isinstance(part, bool | np.bool_) for part in (index if isinstance(index, tuple) else (index,))):
        raise ArrayIndexError("an index must be an integer, not bool")
    try:
        yield
    except TypeError as error:
        raise ArrayTypeError(str(error)) from None
    except ValueError as error:
        raise UsageError(str(error)) from None
    except (IndexError, OverflowError) as error:
        raise ArrayIndexError(str(error)) from None


def integer(value: Any, what: str) -> int:
    """A Python integer, which cannot overflow. `True` and `2.0` are taken for mistakes."""
    if not isinstance(value, bool | np.bool_):
        with suppress(TypeError):
            return operator.index(value)
    raise ArrayTypeError(f"{what} must be an integer, not {type(value).__name__}")


def integers(values: Any, what: str) -> tuple[int, ...]:
    """One integer for each axis. As in NumPy, a lone integer stands for one axis."""
    if isinstance(values, tuple | list | range) or (isinstance(values, np.ndarray) and values.ndim):
        return tuple(integer(value, f"{what}[{axis}]") for axis, value in enumerate(values))
    if isinstance(values, int | np.integer):
        return (integer(values, what),)
    raise ArrayTypeError(f"{what} must be a tuple of integers, not {type(values).__name__}")


def instance(value: object, kind: type[T], what: str) -> T:
    if not isinstance(value, kind):
        raise ArrayTypeError(f"{what} must be a {kind.__name__}, not {type(value).__name__}")
    return value


Bytes = NDArray[np.uint8]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. It equals its name."""

    name: str
    numpy: np.dtype[Any]
    wgsl: str | None
    """The scalar's name in a shader. The 64-bit ones are wgpu's extensions of WGSL."""

    @property
    def itemsize(self) -> int:
        return self.numpy.itemsize

    def __eq__(self, other: object) -> bool:
        return self.name == str(other) if isinstance(other, DType | str) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return repr(self.name)


DTYPES = {
    name: DType(name, np.dtype(f"{name[0]}{int(name[1:]) // 8}"), None if name in ("i8", "u8", "i16", "u16") else name)
    for name in ("i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64", "f16", "f32", "f64")
}


def dtype_of(value: object) -> DType:
    """From a name or a NumPy type. Strings are never handed to NumPy, to which "i8" means eight bytes."""
    if isinstance(value, DType | str):
        if found := DTYPES.get(str(value)):
            return found
    elif isinstance(value, np.dtype | type):
        for found in DTYPES.values():
            if value is found.numpy.type or (isinstance(value, np.dtype) and value == found.numpy):
                return found
    raise ArrayTypeError(f"{value!r} is not an element type; choose from {' '.join(DTYPES)}")


def convert(values: object, dtype: DType) -> NDArray[Any]:
    """A number or numbers as an array of `dtype`. Floats may round, but not to infinity."""
    if isinstance(values, np.generic) or hasattr(values, "__array__"):
        given = np.asarray(values)
    else:
        # As objects, since NumPy would turn [True, 2] into integers and [-1, 2**63] into floats.
        try:
            given = np.array(values, dtype=object)
        except ValueError as error:
            raise ArrayTypeError(f"the values do not form an array: {error}") from None
    if given.dtype == dtype.numpy or not given.size:
        return given if given.size else np.empty(given.shape, dtype.numpy)
    floating = dtype.numpy.kind == "f"
    allowed = (int, np.integer, float, np.floating) if floating else (int, np.integer)
    for kind in set(map(type, given.flat)) if given.dtype == object else [given.dtype.type]:
        if issubclass(kind, bool | np.timedelta64) or not issubclass(kind, allowed):
            raise ArrayTypeError(f"{dtype} holds {'real numbers' if floating else 'integers'}, not {kind.__name__}")
    return _floats(given, dtype) if floating else _integers(given, dtype)


def _integers(given: NDArray[Any], dtype: DType) -> NDArray[Any]:
    if given.dtype == object:
        given = np.array([int(value) for value in given.flat], dtype=object).reshape(given.shape)
    limits = np.iinfo(dtype.numpy)
    for value in (int(given.min()), int(given.max())):
        if not limits.min <= value <= limits.max:
            shown = value if value.bit_length() <= 128 else f"an integer of {value.bit_length()} bits"
            raise RangeError(f"{shown} does not fit {dtype}, which holds {limits.min} to {limits.max}")
    return given.astype(dtype.numpy)


def _floats(given: NDArray[Any], dtype: DType) -> NDArray[Any]:
    largest = float(np.finfo(dtype.numpy).max)
    with np.errstate(all="ignore"):
        try:
            wide = given.astype(np.float64) if given.dtype == object else given
        except OverflowError:
            raise RangeError(f"an integer does not fit {dtype}, which holds up to {largest:g}") from None
        result = wide.astype(dtype.numpy)
    overflowed = np.isinf(result) & np.isfinite(wide)
    if overflowed.any():
        raise RangeError(f"{wide[overflowed][0]} does not fit {dtype}, which holds up to {largest:g}")
    return result
