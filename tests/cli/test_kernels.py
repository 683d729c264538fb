import itertools

import pytest

import gpubin
from tests.support import ROOT, compile
from tests.support.builders import cuda
from tests.support.cli import pick, rows, run, save

DEMO = ROOT / "examples/libdemo.so"
SOURCE = """
extern "C" __global__ void single(float* p) { *p *= 0.1f; }
extern "C" __global__ void __launch_bounds__(32) accident(float* p) { *p *= 0.1; }
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return compile.fatbin(tmp_path_factory.mktemp("built") / "k.fatbin", "sm_90", "compute_90", source=SOURCE)


@pytest.fixture
def three(tmp_path):
    return save(tmp_path, cuda.cubin(80, [cuda.Function(name, n) for name, n in (("a", 8), ("b", 88), ("c", 200))]))


@pytest.mark.parametrize(
    ("where", "names"),
    [
        ("registers>88", "c"),
        ("registers >= 88", "bc"),
        ("registers=8 or registers>8 and registers!=88", "ac"),
        ("(registers==8 or registers>8) AND registers<=88", "ab"),
        ("registers<0.1KiB", "ab"),
        ("occupancy<25%", "c"),
        ("max_threads>0 or registers<9", "a"),
        ("max_threads!=1", ""),
    ],
)
def test_where(three, where, names):
    assert pick(rows("kernels", three, "--where", where), "name") == list(names)
    with gpubin.open(three) as binary:
        assert [kernel.name for _, kernels in binary.kernels(where=where) for kernel in kernels] == list(names)


def test_unknown_values_are_reported(three):
    result = run("kernels", three, "--where", "max_threads>0", "--where", "registers>8")
    assert "left out 2 kernels whose value of max_threads is unknown" in result.err
    assert "max_threads is unknown for every one" in run("kernels", three, "--sort", "max_threads").err
    assert run("kernels", three, "--sort", "registers", "--where", "registers>0").err == ""


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("", "it ends"),
        ("register>1", "did you mean registers?"),
        ("registers", "after registers"),
        ("registers>many", "expected a number"),
        ("occupancy<50", "0.5 or 50%"),
        ("registers>1 && spills>0", "`and` or `or`"),
        ("(registers>1", "expected `)`"),
        ("(" * 5000, "expected a numeric field"),
        ("len(name)>1", "expected a numeric field"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_condition_is_explained(three, where, message):
    result = run("kernels", three, "--where", where)
    assert (result.code, result.out) == (2, "")
    assert message in result.err


def test_fields_that_are_asked_for_are_in_every_row(built):
    found = {(row["kind"], row["name"]): row for row in rows("kernels", built, "--mix", "--occupancy")}
    assert pick([found["ptx", "single"]], "mix", "occupancy", "limited_by") == [(None, None, None)]
    assert pick([found["cubin", "accident"]], "occupancy", "limited_by", "blocks_per_sm") == [(0.5, ["blocks"], 32)]
    assert not any("waves_per_simd" in row for row in found.values())
    assert not {"mix", "occupancy"} & set(rows("kernels", built)[0])
    assert pick(rows("kernels", built, "--sort", "occupancy"), "occupancy") == [1, 0.5, None, None]
    assert set(pick(rows("kernels", built, "--kind=cubin", "--dynamic-shared=100KiB"), "blocks_per_sm")) == {2}
    assert run("kernels", built, "--block=0").code == 2


def test_an_accidental_double_is_one_query_away(built):
    assert pick(rows("kernels", built, "--where", "fp64>0"), "name") == ["accident"]
    assert rows("kernels", built, "--sort", "fp64")[0]["name"] == "accident"


def test_the_table_gives_the_hint_and_what_was_assumed(three):
    out = run("kernels", three, "--occupancy").out
    assert "8 fewer registers: 3 blocks" in out
    assert "256 threads are assumed" in out
    assert "assumed" not in run("kernels", three, "--block=256").out


def test_spills_are_shown_in_each_vendors_units():
    amd, nvidia = (run("kernels", DEMO, "--target", target).out for target in ("gfx942", "sm_90a"))
    assert "vgpr spills" in amd
    assert "spill bytes" not in amd
    assert "vgpr" not in nvidia


@pytest.mark.parametrize("command", [["kernels"], ["size", "--by=kernel"]])
@pytest.mark.parametrize("columns", [70, 100, 120])
def test_long_names_show_what_differs(tmp_path, monkeypatch, command, columns):
    same = "Shared" * 20
    names = [f"_Z6kernelI120{same}{a}120{same}{b}Evv" for a, b in itertools.product("fd", "il")]
    path = save(tmp_path, cuda.cubin(80, [cuda.Function(name, 8) for name in names]))
    monkeypatch.setenv("COLUMNS", str(columns))
    lines = [line for line in run(*command, path).out.splitlines() if "kernel<" in line]
    assert max(map(len, lines)) <= columns
    for first, second in itertools.product(("float", "double"), ("int", "long")):
        assert sum(first in line and second in line for line in lines) == 1


@pytest.mark.parametrize("flags", [[], ["--where", "registers>0"]])
def test_a_long_table_keeps_each_row_and_its_columns(tmp_path, flags):
    registers = [8] * 450 + [200] * 450
    functions = [cuda.Function(f"_Z4k{number:03}i", count) for number, count in enumerate(registers)]
    path = save(tmp_path, cuda.cubin(80, functions))
    lines = run("kernels", path, *flags).out.splitlines()[2:]
    expected = [("sm_80", str(count), f"k{number:03}(int)") for number, count in enumerate(registers)]
    assert [(*line.split()[:2], line.split()[-1]) for line in lines] == expected
    assert len(set(map(len, lines))) == 1
