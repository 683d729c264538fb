"""Random layouts and indices, and the addresses that a layout should reach."""

import itertools

import numpy as np
import pytest

from gpubin import GpubinError
from gpubin.array import Layout

TYPES = {
    **{"i8": np.int8, "u8": np.uint8, "i16": np.int16, "u16": np.uint16, "i32": np.int32, "u32": np.uint32},
    **{"i64": np.int64, "u64": np.uint64, "f16": np.float16, "f32": np.float32, "f64": np.float64},
}


def addresses(shape, strides, offset):
    """Of every element, in row-major order."""
    indices = itertools.product(*map(range, shape))
    return [offset + sum(i * stride for i, stride in zip(index, strides, strict=True)) for index in indices]


def random_arguments(rng):
    """Arguments for a layout, which may reach below address 0."""
    name = rng.choice(list(TYPES))
    item = int(name[1:]) // 8
    shape = tuple(rng.choice([0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 5]) for _ in range(rng.randrange(5)))
    strides = tuple(item * rng.randint(-6, 12) for _ in shape)
    if rng.random() < 0.2:
        strides = np.empty([max(length, 1) for length in shape], TYPES[name]).strides
    return name, shape, strides, item * rng.choice([0, 1, 3, rng.randrange(60)])


def random_layout(rng):
    name, shape, strides, offset = random_arguments(rng)
    return Layout(name, shape, strides, offset - min([0, *addresses(shape, strides, 0)]))


def random_index(rng, ndim):
    def bound():
        return rng.choice([None, None, rng.randint(-6, 6)])

    def part():
        cut = slice(bound(), bound(), rng.choice([None, 1, 2, 3, -1, -2]))
        return rng.choice([cut, cut, cut, cut, rng.randint(-3, 2), None, ...])

    return tuple(part() for _ in range(rng.randint(0, ndim + 1)))


def refused(kind, text, function, *arguments, **options):
    with pytest.raises(kind, match=text) as caught:
        function(*arguments, **options)
    assert isinstance(caught.value, GpubinError)
