"""`compare`: two sides on the same inputs, and how far apart their results are."""

import math
import numbers
import os
import sys
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import numpy as np
from msgspec import Struct

from gpubin.errors import UsageError
from gpubin.io.output import StrPath
from gpubin.launch import guards, saved
from gpubin.launch.arguments import Array, Memory, as_list, leaves, memories, normalise
from gpubin.launch.guards import Observed
from gpubin.launch.interface import Origin
from gpubin.launch.runner import Runnable, prepare

Side: TypeAlias = Runnable | StrPath


class Difference(Struct, kw_only=True):
    """One array argument. The fields that end in `_a` and `_b` are about one side."""

    argument: int
    name: str
    passed: bool = False
    elements: int
    mismatches: int = 0
    """Elements that both sides wrote, and that differ beyond the tolerance."""
    first_mismatch: tuple[int, ...] | None = None
    value_a: str | None = None
    """At the first mismatch. Text, because JSON has no NaN."""
    value_b: str | None = None
    max_abs_error: float | None = None
    """Over the pairs in which both are finite, as is `max_ulp_error`."""
    max_ulp_error: int | None = None
    nan_differences: int = 0
    infinity_differences: int = 0
    unwritten_a: int = 0
    first_unwritten_a: tuple[int, ...] | None = None
    unwritten_b: int = 0
    first_unwritten_b: tuple[int, ...] | None = None
    stray_bytes_a: int = 0
    first_stray_a: int | None = None
    stray_bytes_b: int = 0
    first_stray_b: int | None = None


class Comparison(Struct, frozen=True, kw_only=True):
    passed: bool
    rows: list[Difference]
    """One for each output, and for each input that a side wrote in or around."""
    a: Origin
    b: Origin

    def __bool__(self) -> bool:
        return self.passed


class _Tolerance(NamedTuple):
    atol: float
    rtol: float
    ulp: int


def compare(a: Side, b: Side, args: Iterable[object], *, atol: float = 0, rtol: float = 0, ulp: int = 0) -> Comparison:
    """Run each side on its own copy of `args`, which are left unchanged. A path stands for saved results.

    Two values agree if they are within `atol + rtol * abs(b)`, or are floats at most `ulp` steps apart.
    """
    tolerance, given = _Tolerance(atol, rtol, ulp), as_list(args)
    for name, value in tolerance._asdict().items():
        if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
            raise UsageError(f"{name} must be a finite number, 0 or more, not {value!r}")
    # Both sides are checked before either runs.
    ready = [None if isinstance(side, str | os.PathLike) else prepare(side, given, guarded=True) for side in (a, b)]
    arguments = normalise(given, [f"argument {index}" for index in range(len(given))])
    arrays = memories(arguments)
    if not any(memory.is_output for memory in arrays.values()):
        raise UsageError("there is nothing to compare: no argument is an output")
    stored = [saved.read(side, arguments) for side in (a, b) if isinstance(side, str | os.PathLike)]
    one, other = (stored.pop(0) if side is None else guards.observe(side) for side in ready)
    rows = [_difference(index, arrays[index], one.arrays[index], other.arrays[index], tolerance) for index in arrays]
    rows = [row for row in rows if arrays[row.argument].is_output or not row.passed]
    return Comparison(passed=all(row.passed for row in rows), rows=rows, a=one.origin, b=other.origin)


def _count_and_first(mask: Array | None) -> tuple[int, tuple[int, ...] | None]:
    if mask is None or not mask.any():
        return 0, None
    return int(np.count_nonzero(mask)), tuple(map(int, np.unravel_index(mask.argmax(), mask.shape)))


def _difference(index: int, memory: Memory, a: Observed, b: Observed, tolerance: _Tolerance) -> Difference:
    row = Difference(argument=index, name=memory.name or f"arg{index}", elements=memory.view.size)
    row.stray_bytes_a, row.first_stray_a = a.stray_bytes, a.first_stray
    row.stray_bytes_b, row.first_stray_b = b.stray_bytes, b.first_stray
    row.unwritten_a, row.first_unwritten_a = _count_and_first(a.unwritten)
    row.unwritten_b, row.first_unwritten_b = _count_and_first(b.unwritten)
    if a.values is not None and b.values is not None:
        written = np.ones(a.values.shape, bool)
        if a.unwritten is not None and b.unwritten is not None:
            written &= ~(a.unwritten | b.unwritten)
        wrong = np.zeros(a.values.shape, bool)
        for (_, one), (_, other) in zip(leaves(a.values[written]), leaves(b.values[written]), strict=True):
            measure = _floats if one.dtype.kind == "f" else _integers
            with np.errstate(all="ignore"):
                wrong[written] |= guards.per_element(measure(one, other, tolerance, row), 1)
        row.mismatches, row.first_mismatch = _count_and_first(wrong)
        if row.first_mismatch is not None:
            row.value_a, row.value_b = str(a.values[row.first_mismatch]), str(b.values[row.first_mismatch])
    row.passed = not (row.mismatches or row.unwritten_a or row.unwritten_b or a.stray_bytes or b.stray_bytes)
    return row


def _distance(one: Array, other: Array) -> Array:
    """Exact for any two integers of one type: the subtraction wraps to the right answer."""
    return np.asarray(np.maximum(one, other).astype(np.uint64) - np.minimum(one, other).astype(np.uint64))


def _ordinal(values: Array) -> Array:
    """Numbers the floats in order, with both zeros at 0."""
    bits = values.view(f"i{values.itemsize}")
    magnitude = bits & np.iinfo(bits.dtype).max
    return np.asarray(np.where(bits < 0, -magnitude, magnitude))


def _integers(one: Array, other: Array, tolerance: _Tolerance, row: Difference) -> Array:
    error = _distance(one, other)
    if error.size:
        row.max_abs_error = max(row.max_abs_error or 0, int(error.max()))
    return np.asarray(error > tolerance.atol + tolerance.rtol * np.abs(other.astype(np.float64)))


def _floats(one: Array, other: Array, tolerance: _Tolerance, row: Difference) -> Array:
    finite = np.isfinite(one) & np.isfinite(other)
    nans = np.isnan(one) != np.isnan(other)
    infinities = ~finite & ~np.isnan(one) & ~np.isnan(other) & (one != other)
    row.nan_differences += int(np.count_nonzero(nans))
    row.infinity_differences += int(np.count_nonzero(infinities))
    wide = other.astype(np.float64)
    error, steps = np.abs(one - wide), _distance(_ordinal(one), _ordinal(other))
    if finite.any():
        row.max_abs_error = max(row.max_abs_error or 0.0, min(float(error[finite].max()), sys.float_info.max))
        row.max_ulp_error = max(row.max_ulp_error or 0, int(steps[finite].max()))
    close = error <= tolerance.atol + tolerance.rtol * np.abs(wide)
    close |= steps <= np.uint64(min(tolerance.ulp, 2**64 - 1))
    return np.asarray(nans | infinities | (finite & ~close))
