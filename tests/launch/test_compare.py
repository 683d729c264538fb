"""`compare` and the two commands: planted faults, the measures of error, and saved results."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from gpubin.array import HostArray, Layout
from gpubin.errors import InputError, UsageError
from gpubin.launch import InOut, Launch, Out, compare, run
from tests.support import ROOT, cli, devices

STORED = ROOT / "tests/stored" / "results.v1.npz"
SAXPY = ROOT / "examples" / "saxpy.wgsl"
X = np.arange(10, dtype="f4")


def shader(body):
    devices.webgpu()
    source = f"""@group(0) @binding(0) var<storage, read_write> x: array<f32>;
    @group(0) @binding(1) var<storage, read_write> y: array<f32>;
    @compute @workgroup_size(16) fn main(@builtin(local_invocation_index) i: u32) {{ {body} }}"""
    return Launch(source.encode(), 1)


def double(x, y):
    return 2 * x


def dense():
    return [X, Out(np.zeros(10, "f4"))]


def gapped():
    return [X, Out(HostArray.zeros(Layout("f32", (10,), (8,))))]


@pytest.mark.parametrize(
    ("body", "arguments", "expected"),
    [
        ("if i < 10 { y[i] = 2 * x[(i + 1) % 10]; }", dense, {"mismatches": 10, "value_a": "2.0", "value_b": "0.0"}),
        ("if i <= 10 { y[i] = 2 * x[i]; }", dense, {"mismatches": 0, "first_stray_a": 40}),
        ("if i <= arrayLength(&y) { y[i] = 2 * x[i]; }", dense, {"mismatches": 0, "first_stray_a": 40}),
        ("if i < 10 { y[i] = 2 * x[i]; } else if i == 10 { y[i] = x[i]; }", dense, {"stray_bytes_a": 4}),
        ("if i < 10 { y[i] = 2 * x[i]; }", gapped, {"unwritten_a": 5, "first_stray_a": 4, "first_mismatch": (1,)}),
        ("if i > 0 && i < 10 { y[i] = 2 * x[i]; }", dense, {"unwritten_a": 1, "first_unwritten_a": (0,)}),
        ("if i < 10 { y[2 * i] = 2 * x[i]; } y[7] = 0;", gapped, {"mismatches": 0, "first_stray_a": 28}),
        ("if i < 10 { y[i] = 2 * x[i]; x[i] = -1; }", dense, {"argument": 0, "first_stray_a": 2}),
        ("if i < 10 { y[i] += 2 * x[i]; }", dense, {"unwritten_a": 10}),
    ],
)
def test_planted_faults(body, arguments, expected):
    result = compare(shader(body), double, arguments(), rtol=1e-3)
    [row] = [row for row in result.rows if not row.passed]
    assert not result
    assert {name: getattr(row, name) for name in expected} == expected
    assert X.tolist() == list(range(10))


@pytest.mark.parametrize(
    ("one", "other", "arguments"),
    [
        ("if i < arrayLength(&y) { y[i] = 2 * x[i]; }", "if i < 10 { y[9 - i] = x[9 - i] + x[9 - i]; }", dense),
        ("if i < 10 { y[2 * i] = 2 * x[i]; }", "if i < arrayLength(&x) { y[i << 1] = x[i] / 0.5; }", gapped),
    ],
)
def test_equivalent_pairs(one, other, arguments):
    result = compare(shader(one), shader(other), arguments())
    assert result.passed
    assert result.a.device == devices.webgpu().name
    assert compare(shader(one), double, arguments()).passed


def test_negative_and_zero_strides():
    x, y = HostArray.zeros(Layout("f32", (4,), (0,))), HostArray.zeros(Layout("f32", (4,), (-8,), 28))
    x[0] = 3
    backwards = shader("if i < 4 { y[7 - 2 * i] = x[0] * f32(i); }")
    assert compare(backwards, lambda x, y: x * np.arange(4), [x, Out(y)]).passed
    assert run(backwards, [x, Out(y)]).warnings == ()
    assert y.backing().view("f4").tolist() == [0, 9, 0, 6, 0, 3, 0, 0]


def differ(a, b, dtype, **tolerance):
    a, b = np.array(a, dtype), np.array(b, dtype)
    return compare(lambda _: a, lambda _: b, [Out(np.empty_like(a))], **tolerance).rows[0]


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_ulps_are_steps_of_nextafter(dtype):
    tiny = np.finfo(dtype).smallest_subnormal
    start = end = np.array([1, -1, -2 * tiny, 2 - np.finfo(dtype).eps], dtype)
    for _ in range(5):
        end = np.nextafter(end, np.array(np.inf, dtype))
    assert [differ(a, b, dtype).max_ulp_error for a, b in zip(start, end, strict=True)] == [5] * 4
    assert (differ(start, end, dtype, ulp=4).mismatches, differ(start, end, dtype, ulp=5).mismatches) == (4, 0)


def test_special_values_and_tolerances():
    nan, inf = np.nan, np.inf
    row = differ([[nan, 0.0, inf], [nan, inf, 1]], [[nan, -0.0, inf], [1, -inf, 1.5]], "f4", atol=1e30, rtol=1)
    assert (row.mismatches, row.nan_differences, row.infinity_differences) == (2, 1, 1)
    assert (row.first_mismatch, row.value_a, row.max_abs_error) == ((1, 0), "nan", 0.5)
    assert [differ(101, 100, "f4", rtol=rtol).passed for rtol in (0.00995, 0.0101)] == [False, True]
    assert differ(2**63 - 1, -(2**63), "i8").max_abs_error == 2**64 - 1
    assert differ(2**60 + 1, 2**60, "u8").mismatches == 1
    assert differ([1j, 2], [1j, 2 + 1j], "c8").first_mismatch == (1,)
    assert differ([(1, (2, 3))] * 2, [(1, (2, 3)), (1, (2, 4))], "u1,2f4").first_mismatch == (1,)
    assert differ([], [], "f4").passed
    with pytest.raises(UsageError, match="atol"):
        differ(1, 2, "f4", atol=nan)


def test_no_value_passes_for_unwritten():
    assert differ(range(256), range(256), "u1").passed


def test_each_side_has_its_own_copy():
    def bump(y):
        y += 1

    y = np.zeros(3, "i4")
    assert compare(bump, lambda y: np.ones(3, int), [InOut(y)]).passed
    assert not y.any()
    with pytest.raises(UsageError, match="returned shape"):
        compare(bump, lambda y: np.ones(1, int), [InOut(y)])
    with pytest.raises(UsageError, match="no argument is an output"):
        compare(bump, bump, [y])


def stored_side(a, x, y, z):
    y[1:] = a * x[1:]
    z += 1


def stored_arguments(x=X, a=2):
    return [np.float32(a), x, Out(HostArray.zeros(Layout("f32", (10,), (8,)))), InOut(np.arange(3, dtype="i2"))]


def test_version_1_is_still_read():
    result = compare(lambda a, x, y, z: (a * x, z + 1), STORED, stored_arguments())
    y, z = result.rows
    assert (y.mismatches, y.unwritten_a, y.first_unwritten_b, z.passed) == (0, 0, (0,), True)
    assert result.b.driver.startswith("NumPy 2.")
    assert compare(lambda a, x, y, z: (x, z + 1), STORED, stored_arguments()).rows[0].mismatches == 9


@pytest.mark.parametrize("change", [{"a": 3}, {"x": X + 1}, {"x": X.view("i4")}, {"x": X.reshape(2, 5)}])
def test_results_for_other_inputs_are_refused(change):
    with pytest.raises(UsageError, match="saved for other inputs"):
        compare(STORED, STORED, stored_arguments(**change))


def test_damaged_and_newer_results(tmp_path):
    path, data = tmp_path / "r.npz", STORED.read_bytes()
    for size in range(0, len(data), 97):
        path.write_bytes(data[:size])
        with pytest.raises(InputError, match=r"r\.npz"):
            compare(path, STORED, stored_arguments())
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("gpubin-results.json", '{"version": 2}')
    with pytest.raises(InputError, match="version 2"):
        compare(path, STORED, stored_arguments())


def test_saving_records_the_inputs_from_before_the_run(tmp_path):
    run(stored_side, given := stored_arguments(), save=tmp_path / "r.npz")
    assert given[3].array.tolist() == [1, 2, 3]
    assert compare(tmp_path / "r.npz", STORED, stored_arguments()).rows[1].passed


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    Path("ref.py").write_text("def good(a, x, y, z): return a * x + y\ndef bad(a, x, y, z): return a * x\n")
    Path("broken.py").write_text("def f(*args):\n    return 1 / 0\n")
    return tmp_path


WORDS = ("f32:2", "x.npy", "x.npy", "z=out:f32:10", "--grid", 1)


def test_commands(folder):
    devices.webgpu()
    assert cli.run("run", SAXPY, *WORDS, "-o", "out", "--save", "r.npz").code == 0
    assert (np.load("out/z.npy") == 3 * X).all()
    [row] = cli.rows("compare", "r.npz", "ref.py:good", *WORDS)
    assert (row["passed"], row["device_a"]) == (True, devices.webgpu().name)
    failed = cli.run("compare", SAXPY, "ref.py:bad", *WORDS)
    assert failed.code == 1
    assert "first mismatch at [1]: A has 3.0, B has 2.0" in failed.out
    assert (
        json.loads(cli.run("compare", SAXPY, "ref.py:bad", *WORDS, "--format", "json").out)["summary"]["passed"]
        is False
    )
    assert cli.run("compare", SAXPY, "ref.py:bad", *WORDS, "--atol", 9, "--format", "csv").code == 0
    assert "70,000" in cli.run("compare", SAXPY, SAXPY, *WORDS, "--b-grid", 70_000).err


def test_what_a_function_prints_stays_out_of_the_rows(folder):
    Path("noisy.py").write_text("print('loading')\ndef f(a, x, y, z):\n    print('called')\n    return a * x + y\n")
    result = cli.run("compare", "noisy.py:f", "ref.py:good", *WORDS, "--format", "jsonl")
    assert json.loads(result.out)["passed"]
    assert set(result.err.split()) == {"loading", "called"}


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("absent.wgsl", "absent.wgsl: cannot open: no such file"),
        ("absent.py:f", "absent.py: cannot open: no such file"),
        (cli.SAMPLES / "minimal/bare.hsaco", "launching AMD code is not offered"),
        (cli.SAMPLES / "minimal/bare.cubin", "with --grid"),
    ],
)
def test_a_fault_in_the_code_is_named_before_a_missing_flag(folder, code, message):
    assert message in cli.run("run", code).err


def test_files_in_fortran_order_and_big_endian(folder):
    values = np.arange(6).reshape(2, 3)
    np.save("f.npy", np.asfortranarray(values, ">i4"))
    Path("id.py").write_text("def f(y, v): y += v['values']")
    assert cli.run("run", "id.py:f", "y=inout:f.npy", "value:f.npy", "-o", "out").code == 0
    assert (np.load("out/y.npy") == 2 * values).all()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["x=inout:x.npy"], "x.npy is an input"),
        (["out:f32:1", "--save", "x.npy", "x.npy"], "x.npy is an input"),
        (["2.5"], "give 2.5 its type"),
        (["u8:256"], "not a value of type u8"),
        (["f16:1e9"], "not a value of type f16"),
        (["out:f33:4"], "out:f33:4: "),
        (["out:f32:99999999999999999"], "out:f32:9"),
        (["y=out:f32:1", "y=out:f32:1"], "two outputs are called y"),
        (["ref.py"], "ref.py: cannot read it as a .npy file"),
        (["absent.npy"], "absent.npy: cannot open: no such file"),
        (["x.npy"], "no argument is an output"),
        (["out:f32:1"], "broken.py:2: ZeroDivisionError"),
    ],
)
def test_bad_words_write_nothing(folder, words, message):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    result = cli.run("run", "broken.py:f", *words, "-o", ".")
    assert (result.code, message in result.err) == (2, True), result.err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    ("missing", "words", "expected"),
    [
        ("numpy", ["run", "--help"], "has not been run on real hardware"),
        ("numpy", ["compare", "--help"], "has not been run on real hardware"),
        ("wgpu", ["run", SAXPY, "out:f32:1", "--grid=1", "-o."], "pip install 'gpubin[webgpu]'"),
        ("cuda", ["run", SAXPY.with_name("libdemo.so"), "out:f32:1", "--grid=1", "-o."], "pip install 'gpubin[cuda]'"),
    ],
)
def test_without_an_extra(tmp_path, missing, words, expected):
    program = f"import sys; sys.modules[{missing!r}] = None; from gpubin.cli.main import main; sys.exit(main())"
    done = subprocess.run([sys.executable, "-c", program, *words], capture_output=True, text=True, cwd=tmp_path)
    assert expected in done.stdout + done.stderr
    assert "Traceback" not in done.stderr
