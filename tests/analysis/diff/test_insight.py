"""`diff` on pairs that a compiler built to differ in spills, mix, occupancy or debug data, or in their neighbours."""

import pytest

import gpubin
from tests.support import ROOT, tools
from tests.support.builders import cuda
from tests.support.cli import run, save
from tests.support.diffing import changes, compared, fatbins, pair

RULES = "spills,shared,occupancy,fp64,tensor,debug"
HOT = """extern "C" __global__ void __launch_bounds__(%d) hot(volatile float* x) {
    float a[96];
    _Pragma("unroll") for (int i = 0; i < 96; i++) a[i] = x[i];
    _Pragma("unroll") for (int i = 0; i < 96; i++) x[i] = a[95 - i];
}"""
SCALE = 'extern "C" __global__ void scale(float* x) { *x = *x * %s + x[1]; }'
MMA = """extern "C" __global__ void mma(float* x, unsigned* y) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(x[0]), "+f"(x[1]), "+f"(x[2]), "+f"(x[3]) : "r"(y[0]), "r"(y[1]), "r"(y[2]));
}"""
UNTOUCHED = 'extern "C" __global__ void untouched(int* p) { *p = 1; }'
DYNAMIC = (
    'extern __shared__ int s[]; extern "C" __global__ void added(int* p) { s[*p] = 1; __syncthreads(); *p = s[0]; }'
)
LIVE = HOT.replace("96", "COUNT").replace("95", "COUNT - 1") % 256


def built(folder, name, source, *flags):
    tools.output(
        tools.nvcc(), "-cubin", "-arch=sm_90", *flags, save(folder, source.encode(), "k.cu"), "-o", folder / name
    )
    return folder / name


@pytest.mark.parametrize(
    ("old", "new", "rule", "said"),
    [
        ((HOT % 128,), (HOT % 1024,), "spills", "spill stores 0 -> "),
        ((SCALE % "0.1f",), (SCALE % "0.1",), "fp64", "fp64 0 -> "),
        ((MMA,), ('extern "C" __global__ void mma(float* x, unsigned* y) { *x = *y; }',), "tensor", "tensor 1 -> 0"),
        ((LIVE, "-DCOUNT=4"), (LIVE, "-DCOUNT=96"), "occupancy", "occupancy 100% -> "),
        ((UNTOUCHED,), (UNTOUCHED, "-lineinfo"), "debug", "none -> lineinfo"),
    ],
    ids=lambda value: value if value in RULES.split(",") else "",
)
def test_each_rule_fires_on_its_own_pair(old, new, rule, said, tmp_path):
    before, after = built(tmp_path, "old", *old), built(tmp_path, "new", *new)
    gpubin.snapshot(before, tmp_path / "old.json")
    for side in (before, tmp_path / "old.json"):
        assert compared(side, after, "--fail-on", RULES)["failed"] == [rule]
    assert said in run("diff", before, after).out
    assert compared(after, before, "--fail-on", rule)["code"] == 0


def test_reserved_shared_memory_is_not_the_kernels(tmp_path):
    alone, beside = built(tmp_path, "alone", UNTOUCHED), built(tmp_path, "beside", UNTOUCHED + DYNAMIC)
    result = compared(alone, beside, "--fail-on", "shared")
    assert (result["code"], result["kernels"]["identical"], result["kernels"]["changed"]) == (0, 1, 0)


def test_a_gate_that_cannot_judge_says_so(tmp_path):
    """These cubins do not say which toolkit made them, so their spills are not known."""
    stacks = [fatbins([cuda.Function(stack=64, code=bytes([fill]) * 16)]) for fill in (1, 2)]
    old, new = pair(tmp_path, *stacks)
    result = compared(old, new, "--fail-on", "spills")
    assert (result["code"], result["undecided"], changes(result, "kernel-changed")[0]["undecided"][0]) == (
        3,
        ["spills"],
        "spills",
    )
    assert "cannot judge spills" in run("diff", old, new, "--fail-on", "spills").err
    assert compared(old, old, "--fail-on", "spills")["code"] == 0


def test_a_version_1_baseline_passes_its_own_input_under_the_new_rules():
    result = compared(ROOT / "tests/stored/libdemo.v1.json", ROOT / "examples/libdemo.so", "--fail-on", RULES)
    assert (result["code"], result["rows"]) == (0, [])


def test_name_chooses_the_kernels_and_asm_shows_their_instructions(tmp_path, monkeypatch):
    old, new = (built(tmp_path, f"{n}", SCALE % n + UNTOUCHED.replace("= 1", f"= {len(n)}")) for n in ("0.1f", "0.1"))
    assert [row["name"] for row in changes(compared(old, new, "--name=sc*"), "kernel-changed")] == ["scale"]
    monkeypatch.setenv("PATH", str(tools.nvdisasm().parent), prepend=":")
    assert any(
        line.startswith("+") and "DFMA" in line
        for line in run("diff", old, new, "--name=scale", "--asm").out.splitlines()
    )
    assert run("diff", old, new, "--asm").code == 2
