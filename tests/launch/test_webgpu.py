"""Shaders on a real WebGPU device. Layouts are checked against what the shader compiler actually reads."""

import random
import struct

import numpy as np
import pytest

from gpubin.errors import GpubinError, RefusedError, UsageError
from gpubin.launch import InOut, Launch, LaunchError, Out, compare, run
from gpubin.parallel.child import Child
from tests.support import ROOT, devices

SAXPY = ROOT / "examples" / "saxpy.wgsl"


@pytest.fixture(scope="module", autouse=True)
def device():
    return devices.webgpu()


def reader(declarations, expression="1", grid=1):
    """A shader that declares binding 0, and stores an expression in binding 1."""
    source = f"""{declarations}
    @group(0) @binding(1) var<storage, read_write> out: array<f32>;
    @compute @workgroup_size(1) fn main() {{ out[0] = f32({expression}); }}"""
    return Launch(source.encode(), grid)


def read(launch, argument):
    out = np.zeros(1, "f4")
    return run(launch, [argument, Out(out)]).warnings, out[0]


def storage(type_, before=""):
    return f"{before} @group(0) @binding(0) var<storage, read_write> v: {type_};"


def record(offsets, formats, size, *values):
    names = [f"f{index}" for index in range(len(formats))]
    return np.array(list(values), {"names": names, "formats": formats, "offsets": offsets, "itemsize": size})


F, I = np.arange(16, dtype="f4"), np.arange(16, dtype="i4")  # noqa: E741
POINT = "struct P { id: u32, at: vec3f, @size(8) w: f32, @align(32) last: i32, }"
POINTS = record([0, 16, 28, 64], ["u4", "3f4", "f4", "i4"], 96, (1, (2, 3, 4), 5, 6), (7, (8, 9, 10), 11, 12))
TAILED = storage("T", "struct T { n: u32, data: array<vec2<u32>> };")
UNIFORM = "struct U { n: u32, a: f32 } @binding(0) @group(0) var<uniform> v: U;"
COMMENTS = """/* /* nested */ @group(0) @binding(0) var<storage> v: array<f32>; */ // var<storage> w: array<u32>; /*
@group(0) @binding(0) var<storage> v: array</* f32 */ i32>;"""


@pytest.mark.parametrize(
    ("declarations", "expression", "argument", "expected"),
    [
        (COMMENTS, "v[3]", I, 3),
        (storage("Row", "alias Row = array<Cell>; alias Cell = vec4<Real>; alias Real = f32;"), "v[1].y", F, 5),
        (storage("array<atomic<i32>>"), "atomicLoad(&v[2])", I, 2),
        (storage("array<vec3f>"), "v[1].x", F.reshape(4, 4), 4),
        (storage("mat3x3f"), "v[2][1]", F[:12], 9),
        (storage("array<array<f32, N / 2>, (N - 4u)>", "const N: u32 = 2 * 4;"), "v[3][1]", F, 13),
        (storage("array<P>", POINT), "f32(v[1].last) + v[1].w + v[1].at.z", POINTS, 33),
        (TAILED, "v.data[1].x + arrayLength(&v.data)", I.view("u4"), 4 + 7),
        (UNIFORM, "v.a", np.array((1, 2.5), "u4,f4")[()], 2.5),
        (storage("array<f64>"), "v[3]", F.astype("f8"), 3),
        (storage("array<vec2h>", "enable f16;"), "v[1].y", F.astype("f2"), 3),
        (storage("array<f32>"), "7", F, 7),
    ],
)
def test_types_that_fit(declarations, expression, argument, expected):
    launch = reader(declarations, expression)
    assert read(launch, argument) == ((), expected)
    assert compare(launch, lambda *_: expected, [argument, Out(np.zeros(1, "f4"))]).passed


@pytest.mark.parametrize(
    ("declarations", "argument", "message"),
    [
        (COMMENTS, F, r"binding 0 \(v\) is array<i32>: it has i32 where the argument has f32"),
        (storage("A", "alias A = array<vec2u>;"), I, "has u32 where the argument has i32"),
        (storage("array<atomic<u32>>"), F, "has u32 where"),
        (storage("array<f32>"), F.astype("f8"), "where the argument has f64"),
        (storage("array<vec3f>"), F[:12].reshape(4, 3), "padded to 4"),
        (storage("array<vec4f>"), F[:6], "elements of 16 bytes, but was given 24"),
        (storage("array<f32, 4>"), F[:3], "of 16 bytes, but was given 12"),
        (storage("array<P>", POINT), np.zeros(8, "u4,3f4,f4,i4"), "at byte 20"),
        (UNIFORM, np.array((1, 2), "u4,u4")[()], "f32 at byte 4 where the argument has u32"),
        (UNIFORM, 1.0, "a Python float"),
        (UNIFORM, Out(np.zeros(1, "u4,f4")), "read-only in the shader"),
        (storage("array<f32>"), F[:0], "cannot bind an empty array"),
        (storage("array<f32>"), F[::2], "strided view"),
    ],
)
def test_types_that_do_not(declarations, argument, message):
    with pytest.raises(UsageError, match=message):
        read(reader(declarations), argument)


def test_says_when_a_type_cannot_be_checked():
    [warning], value = read(reader(storage("array<f32, max(2, 16)>"), "v[15]"), F)
    assert "binding 0 (v): the type was not checked" in warning
    assert value == 15


def test_a_length_taken_through_a_pointer_stays_right():
    source = b"""@group(0) @binding(0) var<storage, read_write> out: array<u32>;
    @compute @workgroup_size(1) fn main() { let p = &out; out[0] = arrayLength(p); }"""
    result = compare(Launch(source, 1), lambda out: 1, [Out(np.zeros(1, "u4"))])
    assert result.passed
    assert "a write past its end cannot be seen" in result.a.warnings[0]


def test_entry_points_and_groups():
    source = b"""@group(2) @binding(5) var<storage, read_write> a: array<i32>;
    @group(2) @binding(5) var<storage, read_write> b: array<f32>;
    fn helper() { a[0] += 1; }
    @compute @workgroup_size(1) fn ints() { helper(); }
    @compute @workgroup_size(1) fn floats() { b[0] += 0.5; }"""
    a, b = np.ones(1, "i4"), np.ones(1, "f4")
    run(Launch(source, 1, "ints"), [InOut(a)])
    run(Launch(source, 1, "floats"), [InOut(b)])
    assert (a[0], b[0]) == (2, 1.5)
    with pytest.raises(UsageError, match="name one of ints, floats"):
        run(Launch(source, 1), [InOut(a)])


@pytest.mark.parametrize("grid", [0, -1, 70_000, (1, 1, 1 << 32), (1, 1, 1, 1), 1.5, "8"])
def test_bad_grids(grid):
    with pytest.raises(UsageError, match=r"grid|workgroups"):
        read(reader(storage("array<f32>"), grid=grid), F)


def test_a_compile_error_gives_the_place():
    with pytest.raises(RefusedError, match=r"<bytes>:3:\d+: the shader does not compile: .*absent"):
        read(reader(storage("array<f32>"), "absent"), F)
    with pytest.raises(RefusedError, match="does not compile"):
        run(Launch(b"@compute @workgroup_size(100000) fn main() {}", 1), [])


def test_survives_a_dead_child(monkeypatch):
    launch = reader(storage("array<f32>"))
    read(launch, F)
    ask = Child.ask
    with monkeypatch.context() as patch:
        patch.setattr(Child, "ask", lambda child, request: child._process.kill() or ask(child, request))
        with pytest.raises(LaunchError, match="crashed on this shader"):
            read(launch, F)
    assert read(launch, F) == ((), 1)


def test_a_shader_that_overflows_the_compilers_stack():
    with pytest.raises(GpubinError, match=r"crashed|does not compile"):
        read(reader(storage("array<f32>"), "v[0] + " * 200_000 + "1"), F)


def spirv():
    """out[id.x] = in[id.x] + in[id.x], on floats and with no check of bounds."""
    void, function, f32, u32, uvec3, array, block, to_block, to_f32, to_uvec3, zero, source, out, id_, main = range(
        1, 16
    )
    main_name = struct.unpack("<2I", b"main\0\0\0\0")
    instructions = [
        (17, 1),  # Capability Shader
        (14, 0, 1),  # MemoryModel
        (15, 5, main, *main_name, id_),  # EntryPoint
        (16, main, 17, 4, 1, 1),  # LocalSize
        *[(71, id_, 11, 28), (71, array, 6, 4), (71, block, 3), (72, block, 0, 35, 0), (71, source, 24)],  # Decorate
        *[(71, source, 34, 0), (71, source, 33, 0), (71, out, 34, 0), (71, out, 33, 1)],
        *[(19, void), (33, function, void), (22, f32, 32), (21, u32, 32, 0), (23, uvec3, u32, 3)],  # Types
        *[
            (29, array, f32),
            (30, block, array),
            (32, to_block, 2, block),
            (32, to_f32, 2, f32),
            (32, to_uvec3, 1, uvec3),
        ],
        *[(43, u32, zero, 0), (59, to_block, source, 2), (59, to_block, out, 2), (59, to_uvec3, id_, 1)],  # Variables
        *[(54, void, main, 0, function), (248, 20), (61, uvec3, 21, id_), (81, u32, 22, 21, 0)],  # The index
        *[(65, to_f32, 23, source, zero, 22), (61, f32, 24, 23), (129, f32, 25, 24, 24)],  # The sum
        *[(65, to_f32, 26, out, zero, 22), (62, 26, 25), (253,), (56,)],  # The store
    ]
    words = [0x07230203, 0x10000, 0, 27, 0]
    for opcode, *operands in instructions:
        words += [(len(operands) + 1) << 16 | opcode, *operands]
    return struct.pack(f"<{len(words)}I", *words)


def test_spirv():
    out = np.zeros(16, "f4")
    assert "not checked for SPIR-V" in run(Launch(spirv(), 4), [F, Out(out)]).warnings[0]
    assert (out == 2 * F).all()
    [row] = compare(Launch(spirv(), 5), lambda x, out: 2 * x, [F, Out(out)]).rows
    assert (row.mismatches, row.first_stray_a) == (0, 64)
    with pytest.raises(UsageError, match="binding 0 is read-only"):
        run(Launch(spirv(), 4), [Out(out), F])


def test_damaged_spirv_is_an_error_at_worst():
    good, chance, errors = spirv(), random.Random(1), 0
    damaged = [good[:size] for size in (4, 20, 101, len(good) - 8)]
    for _ in range(40):
        at = chance.randrange(5, len(good) // 4) * 4
        damaged.append(good[:at] + bytes([chance.randrange(28)]) + good[at + 1 :])
    for code in damaged:
        try:
            run(Launch(code, 4), [F, Out(np.zeros(16, "f4"))])
        except GpubinError:
            errors += 1
    assert errors > 20
    test_spirv()
