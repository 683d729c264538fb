"""Binding: the packed bytes are those that the host's C compiler lays out, and misfits name their parameter."""

import ctypes

import numpy as np
import pytest

import gpubin
from gpubin.array import HostArray, Layout
from gpubin.errors import UsageError
from gpubin.launch import InOut, Out, bind
from tests.support import ROOT, compile, tools
from tests.support.mixed_kernel import PARAMS, SOURCE, TYPES, numpy_arguments

# Static storage makes the padding zero.
HOST = f"""#include <cstdio>
{TYPES}
static struct {{ {PARAMS.replace(",", ";")}; }} args = {{
    -3, (float*)0x7f0011223300, -300, {{7, 0.1, {{1, 2, 3}}, {{9, 513}}}}, 2.5f, -1e100, {{5, -2}}, true,
    (int*)0x7f0044556600, -(1ll << 40)}};
int main() {{ for (unsigned i = 0; i < sizeof args; i++) printf("%02x", ((unsigned char*)&args)[i]); }}
"""
ADDRESSES = [0x7F0011223300, 0x7F0044556600]


class Small(ctypes.Structure):
    _fields_ = (("tag", ctypes.c_byte), ("count", ctypes.c_short))


class Mixed(ctypes.Structure):
    _fields_ = (("tag", ctypes.c_byte), ("scale", ctypes.c_double), ("shape", ctypes.c_int * 3), ("inner", Small))


def ctypes_arguments():
    c, out = ctypes, InOut(HostArray.zeros(Layout("f32", (4,))))
    head = [c.c_byte(-3), out, c.c_short(-300), Mixed(7, 0.1, (1, 2, 3), Small(9, 513)), c.c_float(2.5)]
    return [*head, c.c_double(-1e100), Small(5, -2), c.c_bool(True), np.zeros(4, "i4"), c.c_longlong(-(1 << 40))]


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bind")
    files = [
        compile.fatbin(folder / "a.fatbin", "sm_80", "compute_80", source=SOURCE),
        compile.bundle(folder / "b.bundle", "gfx942", source=SOURCE),
    ]
    with gpubin.open(files) as binary:
        return {(obj.kind, each.name): each for obj, found in binary.kernels(params=True) for each in found}


@pytest.fixture(scope="module")
def laid_out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("host")
    (folder / "host.cpp").write_text(HOST)
    tools.output(tools.need("g++"), "host.cpp", "-o", "host", cwd=folder)
    return bytes.fromhex(tools.output(folder / "host"))


@pytest.mark.parametrize("arguments", [numpy_arguments, ctypes_arguments])
@pytest.mark.parametrize("kind", ["cubin", "ptx", "amdgpu"])
def test_packed_as_the_c_compiler_does(kernels, laid_out, kind, arguments):
    kernel = kernels[kind, "mixed"]
    binding = bind(kernel, arguments())
    assert binding.pack(ADDRESSES) == laid_out.ljust(kernel.param_bytes, b"\0")
    assert binding.size == kernel.param_bytes


def test_hidden_arguments_take_room_but_no_argument(tmp_path):
    source = 'extern "C" __global__ void k(int* p) { *p = __builtin_amdgcn_workgroup_size_x(); }'
    with gpubin.open(compile.bundle(tmp_path / "k.bundle", "gfx942", source=source)) as binary:
        [(_, [kernel])] = binary.kernels(params=True)
    assert sum(param.hidden for param in kernel.params) > 10
    assert bind(kernel, [np.zeros(1, "i4")]).pack([0x1234]) == b"\x34\x12".ljust(8 + 256, b"\0")


@pytest.mark.parametrize(
    ("kind", "index", "value", "message"),
    [
        ("cubin", 4, 2.5, r"parameter 4: a Python float .* np.float32\(2.5\)"),
        ("ptx", 9, 5, "parameter 9: a Python int"),
        ("cubin", 7, True, "parameter 7: a Python bool"),
        ("cubin", 4, np.float64(1), "parameter 4 takes 4 bytes, but was given float64, of 8"),
        ("cubin", 2, np.zeros(1), "parameter 2 takes 2 bytes by value, but was given an array"),
        ("cubin", 6, np.zeros(1, "i1,i2")[0], "parameter 6 takes 4 bytes.*align=True"),
        ("cubin", 8, np.zeros((4, 4)).T, "parameter 8: a plain pointer cannot describe a strided view"),
        ("cubin", 8, HostArray.zeros(Layout("i32", (4,), (8,))), "parameter 8: a plain pointer"),
        ("cubin", 8, np.zeros(4, ">i4"), "parameter 8: .*byte order"),
        ("cubin", 8, np.zeros(4, object), "parameter 8: a kernel cannot take"),
        ("cubin", 8, [1, 2], "parameter 8: expected an array"),
        ("cubin", 1, Out(HostArray.zeros(Layout("f32", (4,), (0,)))), "parameter 1: the elements .* overlap"),
        ("ptx", 4, np.int32(1), r"parameter 4 takes 4 bytes \(f32\), but was given int32"),
        ("ptx", 9, np.float64(1), r"parameter 9 takes 8 bytes \(u64\), but was given float64"),
        ("ptx", 5, np.zeros(1), "parameter 5 .* by value"),
        ("amdgpu", 9, np.zeros(1), "parameter 9 .*by value"),
        ("amdgpu", 8, np.int64(1), "parameter 8.* is a pointer, but was given int64"),
    ],
)
def test_a_misfit_names_its_parameter(kernels, kind, index, value, message):
    arguments = numpy_arguments()
    arguments[index] = value
    with pytest.raises(UsageError, match=f"^mixed: {message}"):
        bind(kernels[kind, "mixed"], arguments)


def test_counts(kernels):
    kernel, arguments = kernels["cubin", "mixed"], numpy_arguments()
    with pytest.raises(UsageError, match="takes 10 arguments, not 9: nothing was given for parameter 9"):
        bind(kernel, arguments[:-1])
    with pytest.raises(UsageError, match="not 11: its last is parameter 9"):
        bind(kernel, [*arguments, None])
    with pytest.raises(UsageError, match="expected 2 addresses, not 1"):
        bind(kernel, arguments).pack([1])
    with pytest.raises(UsageError, match="parameter 8: -1 is not a 64-bit address"):
        bind(kernel, arguments).pack([1, -1])
    for addresses in ({0: 0x1000, 1: 0x2000}, {0x1000, 0x2000}, b"ab", 0x1000):
        with pytest.raises(UsageError, match="a list of addresses"):
            bind(kernel, arguments).pack(addresses)
    assert bind(kernels["cubin", "nothing"], []).pack() == b""


def test_overlap_is_by_element(kernels):
    kernel, arguments, shared = kernels["cubin", "mixed"], numpy_arguments(), np.zeros(8, "i4")
    arguments[1], arguments[8] = Out(shared[:4]), Out(shared[4:])
    bind(kernel, arguments)
    arguments[8] = Out(shared[3:])
    with pytest.raises(UsageError, match="parameter 8 overlaps mixed: parameter 1"):
        bind(kernel, arguments)


def test_parameters_must_have_been_read():
    with gpubin.open(ROOT / "examples" / "libdemo.so") as binary:
        kernel = next(binary.kernels(kind="cubin"))[1][0]
    with pytest.raises(UsageError, match="params=True"):
        bind(kernel, [])
