"""Layouts and their views, against lists of addresses and against NumPy."""

import itertools
import pickle
import random

import numpy as np
import pytest

from gpubin.array import HostArray, Layout
from gpubin.array.layout import indexed, may_overlap, viewed
from tests.support.arrays import TYPES, addresses, random_arguments, random_index, random_layout, refused


def test_random_layouts_agree_with_a_list_of_addresses():
    rng, valid, seen = random.Random(0), 0, set()
    while valid < 10_000:
        name, shape, strides, offset = arguments = random_arguments(rng)
        item, expected = int(name[1:]) // 8, addresses(shape, strides, offset)
        if min(expected, default=0) < 0:
            refused(ValueError, f"at least {offset - min(expected)},", Layout, *arguments)
            continue
        valid += 1
        layout = Layout(*arguments)
        assert (layout.size, layout.ndim, layout.itemsize) == (len(expected), len(shape), item)
        assert layout.nbytes == max(expected, default=-item) + item
        assert layout.is_contiguous == all(b - a == item for a, b in itertools.pairwise(expected))
        assert may_overlap(layout) or len(set(expected)) == len(expected)
        data = rng.randbytes(layout.nbytes)
        elements = np.asarray(HostArray.from_buffer(layout, data))
        assert elements.tobytes() == b"".join(data[address : address + item] for address in expected)
        assert (elements.dtype, elements.shape) == (TYPES[name], shape)
        assert layout.is_contiguous == elements.flags.c_contiguous
        kinds = {"rank 0": not shape, "empty": not expected, "zero": 0 in strides, "negative": min([0, *strides]) < 0}
        seen |= {kind for kind, holds in kinds.items() if holds}
    assert len(seen) == 4


def transposed(layout, axes):
    return viewed(layout, lambda whole: whole.transpose(axes))


def broadcast(layout, shape):
    return viewed(layout, lambda whole: np.broadcast_to(whole, shape))


def test_views_pick_the_addresses_that_numpy_picks():
    rng = random.Random(1)
    for _ in range(3000):
        layout = random_layout(rng)
        where = np.array(addresses(layout.shape, layout.strides, layout.offset), int).reshape(layout.shape)
        axes = [axis - rng.choice([0, layout.ndim]) for axis in rng.sample(range(layout.ndim), layout.ndim)]
        wider = [2] * rng.randrange(2) + [rng.randrange(4) if rng.random() < 0.3 else n for n in layout.shape]
        for ours, theirs, argument in (
            (indexed, np.ndarray.__getitem__, random_index(rng, layout.ndim)),
            (transposed, np.transpose, rng.choice([None, axes, axes[1:]])),
            (broadcast, np.broadcast_to, wider),
        ):
            try:
                expected = theirs(where, argument)
            except (IndexError, ValueError) as error:
                refused(type(error), None, ours, layout, argument)
                continue
            view = ours(layout, argument)
            assert view.shape == expected.shape
            assert addresses(view.shape, view.strides, view.offset) == expected.ravel().tolist()


@pytest.mark.parametrize(
    ("arguments", "nbytes"),
    [
        (("f32", (2, 3), (24, 8)), 44),
        (("f32", (4,), (-4,), 12), 16),
        (("f64", (), None, 16), 24),
        (("u8", (3, 0), None, 99), 0),
        (("f32", (np.int64(5),), (np.int64(2**62),)), 2**64 + 4),
    ],
)
def test_backing_size(arguments, nbytes):
    assert Layout(*arguments).nbytes == nbytes


@pytest.mark.parametrize(
    ("kind", "text", "arguments"),
    [
        *[(TypeError, "not an element type", (name, ())) for name in ("f4", "bf16", None, float, np.bool_, [])],
        (ValueError, "not an element type", (np.dtype("f4").newbyteorder(), ())),
        (ValueError, "negative length", ("f32", (2, -1))),
        (TypeError, r"shape\[0\] must be an integer, not float", ("f32", (2.0,))),
        (TypeError, "not bool", ("f32", (True,))),
        (TypeError, "tuple of integers", ("f32", "23")),
        (TypeError, "offset must be an integer", ("u8", (2,), None, np.True_)),
        (ValueError, "one stride for each axis", ("f32", (2, 3), (4,))),
        (ValueError, "multiples of 4", ("f32", (2,), (2,))),
        (ValueError, "multiple of 4", ("f32", (0,), None, 2)),
        (ValueError, "is negative", ("f32", (0,), None, -4)),
    ],
)
def test_bad_layouts(kind, text, arguments):
    refused(kind, text, Layout, *arguments)


def test_types():
    for name, kind in TYPES.items():
        dtype = Layout(name, ()).dtype
        assert dtype == name == Layout(kind, ()).dtype == Layout(np.dtype(kind), ()).dtype
        assert (dtype.numpy, dtype.itemsize) == (kind, kind().nbytes)
        assert dtype.wgsl == (None if name in ("i8", "u8", "i16", "u16") else name)
        assert dtype in {name}


def test_a_layout_is_a_value():
    shape = [2, 3]
    layout = Layout("f32", shape)
    shape[0] = 9
    assert {layout} == {Layout("f32", (2, 3), (12, 4)), pickle.loads(pickle.dumps(layout)), eval(repr(layout))}
    with pytest.raises(AttributeError):
        layout.offset = 4
