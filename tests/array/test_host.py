"""Host arrays: what they share, what they copy and what they refuse."""

import copy
import pickle
import random
import struct
import sys

import numpy as np
import pytest

from gpubin.array import HostArray, Layout
from tests.support import tools
from tests.support.arrays import random_layout, refused

GAPPED = Layout("f32", (2, 3), (24, 8))


def test_get_set_and_zero():
    host = HostArray.zeros(GAPPED)
    host[1, 2] = 5
    assert host.backing().tobytes() == bytes(40) + struct.pack("f", 5)
    assert (host[-1, -1], host[1].tolist(), host.residency) == (5, [0, 0, 5], "host")
    for index in ((2, 0), (0, -4), (0, 0, 0), (1.0, 0), True, (0, np.True_), 2**70, "a"):
        refused(IndexError, None, host.__getitem__, index)
        refused(IndexError, None, host.__setitem__, index, 1)
    refused(ValueError, "broadcast", host.__setitem__, 0, [1, 2])
    host.backing()[:] = 255
    host.zero()
    assert host.backing().tobytes() == bytes(44)


@pytest.mark.parametrize(
    ("name", "value", "kind"),
    [
        *[("u8", value, OverflowError) for value in (256, -1, np.int64(256), np.array(-1))],
        *[("i32", value, TypeError) for value in (1.5, 2.0, np.float32(1), True, np.True_, "1", None)],
        *[("f32", value, TypeError) for value in (1j, "1", True, None)],
        ("u64", 2**64, ValueError),
        ("i64", np.uint64(2**63), ValueError),
        ("f16", 65520, ValueError),
        ("f32", 1e39, ValueError),
        pytest.param("f64", 10**400, ValueError, id="huge"),
    ],
)
def test_values_never_wrap_or_truncate(name, value, kind):
    host = HostArray.zeros(Layout(name, 2))
    refused(kind, name, host.__setitem__, 0, value)
    if not isinstance(value, np.ndarray):
        refused(kind, name, HostArray.from_flat, host.layout, [1, value])
    assert not host.backing().any()


def test_from_flat():
    assert HostArray.from_flat(GAPPED, range(6)).backing().tobytes() == struct.pack("f4x" * 5 + "f", *range(6))
    assert HostArray.from_flat(Layout("u64", 2), [1, 2**64 - 1]).flat().tolist() == [1, 2**64 - 1]
    assert str(HostArray.from_flat(Layout("f16", 3), iter([np.inf, np.nan, 1e-30])).flat()) == "[inf nan  0.]"
    assert HostArray.from_flat(Layout("i8", ()), [-128])[()] == -128
    assert HostArray.from_flat(Layout("i8", (2, 0)), []).shape == (2, 0)
    assert HostArray.from_flat(Layout("u8", 2, 0), [7, 7]).backing().tolist() == [7]
    refused(ValueError, "same address", HostArray.from_flat, Layout("u8", 2, 0), [7, 8])
    refused(ValueError, "takes 6 values, not 5", HostArray.from_flat, GAPPED, range(5))
    refused(ValueError, "must be flat", HostArray.from_flat, GAPPED, [[1, 2, 3], [4, 5, 6]])
    refused(ValueError, "contiguous", HostArray.zeros(GAPPED).flat)


def test_from_numpy_shares_any_writable_view():
    rng = random.Random(2)
    for _ in range(1000):
        layout = random_layout(rng)
        source = np.asarray(HostArray.from_buffer(layout, rng.randbytes(layout.nbytes)))
        for options in ({}, {"copy": False}, {"copy": True}):
            seen = np.asarray(HostArray.from_numpy(source, **options))
            assert (seen.shape, seen.tobytes()) == (source.shape, source.tobytes())
            if source.size:
                assert np.shares_memory(seen, source) != options.get("copy", False)


@pytest.mark.parametrize(
    ("source", "reason", "nbytes"),
    [
        (np.frombuffer(b"abcd", np.uint8)[::-1], "read-only", 4),
        (np.broadcast_to(np.int16([1, 2]), (1000, 2)), "read-only", 4),
        (np.broadcast_arrays(np.int16([1, 2]), np.zeros((3, 2)))[0], "read-only", 4),
        (np.arange(3).astype(np.dtype("i4").newbyteorder())[::-2], "byte-swapped", 12),
        (np.array([(1, 2), (3, 4)], "u1,f4")["f1"], "field of records", 8),
        (np.array([(1, None), (3, None)], "i8,O")["f0"], "field of records", 16),
        (np.float32(3), "scalar", 4),
    ],
)
def test_from_numpy_copies_what_it_cannot_share(source, reason, nbytes):
    host = HostArray.from_numpy(source)
    assert np.array_equal(host, source) and host.layout.nbytes == nbytes
    assert host.backing().flags.writeable and not np.shares_memory(host.backing(), source)
    refused(ValueError, reason, HostArray.from_numpy, source, copy=False)


@pytest.mark.parametrize("source", [[1], np.array([True]), np.array([1j]), np.array(["a"]), np.ma.array([1], mask=1)])
def test_from_numpy_refuses(source):
    refused(TypeError, None, HostArray.from_numpy, source)


def test_zeroing_a_numpy_view_spares_the_rest_of_its_array():
    whole = np.arange(1, 6)
    HostArray.from_numpy(whole[::2]).zero()
    assert whole.tolist() == [0, 2, 0, 4, 0]


def test_from_buffer():
    memory = bytearray(8)
    host = HostArray.from_buffer(Layout("u8", 2, -2, 3), memory)
    host[:] = [1, 2]
    assert (memory, host.backing().size) == (b"\0\2\0\1\0\0\0\0", 4)
    with pytest.raises(BufferError):
        memory.clear()
    refused(ValueError, "but the buffer has 16", HostArray.from_buffer, Layout("u8", 2, 2**62), bytearray(16))
    refused(ValueError, "but the buffer has 0", HostArray.from_buffer, Layout("u8", 1), b"")
    refused(ValueError, "contiguous", HostArray.from_buffer, Layout("u8", 1), np.zeros(4)[::2])
    refused(TypeError, "objects", HostArray.from_buffer, Layout("u8", 1), np.array([None]))
    refused(TypeError, "str", HostArray.from_buffer, Layout("u8", 1), "text")


def test_sizes_beyond_numpy():
    refused(MemoryError, "cannot allocate", HostArray.empty, Layout("u8", 2**62))
    refused(MemoryError, "cannot allocate", HostArray.zeros, Layout("u8", 2**70))
    refused(ValueError, "NumPy cannot hold", HostArray.zeros, Layout("u8", (1,) * 100))
    refused(ValueError, "NumPy cannot hold", HostArray.zeros, Layout("u8", (2**40, 2**40), (0, 0)))
    assert HostArray.zeros(Layout("u8", 1, 2**70))[0] == 0


def test_protocols(tmp_path):
    host = HostArray.from_flat(GAPPED, range(6))
    shared = [np.asarray(host), np.from_dlpack(host), host.__array__(), np.asarray(host.__buffer__(0))]
    if sys.version_info >= (3, 12):
        shared.append(np.asarray(memoryview(host)))
    copies = [np.array(host), host.__array__(copy=True), copy.deepcopy(host), pickle.loads(pickle.dumps(host))]
    np.save(tmp_path / "a.npy", host)
    host[0, 0] = 9
    assert all(view[0, 0] == 9 and view.strides == (24, 8) for view in shared)
    assert all(np.array_equal(other, [[0, 1, 2], [3, 4, 5]]) for other in [*copies, np.load(tmp_path / "a.npy")])


def test_extras_are_imported_late_and_named_when_missing():
    script = """
import sys, gpubin
assert not {"numpy", "wgpu"} & set(sys.modules)
from gpubin.array import *
HostArray.zeros(Layout("f32", 2))
assert "wgpu" not in sys.modules
sys.modules["wgpu"] = None
try:
    open_device("webgpu")
except ImportError as error:
    print(error)
"""
    hint = "this needs wgpu, which is not installed: pip install 'gpubin[webgpu]'"
    assert tools.output(sys.executable, "-c", script).splitlines() == [hint]
