"""Instruction-level diffs of sources with one known edit."""

import pytest

import gpubin
from gpubin.analysis.kernel.asmdiff import asm_diffs
from gpubin.cli.output.changes import show_asm
from gpubin.inventory.binary import inventory_of
from tests.support import compile
from tests.support.cli import pick, rows, run
from tests.support.disassembling import put_tools_on_path

SOURCE = """
__device__ int VARIABLES;
__device__ __attribute__((noinline)) int callee(int x) { return x * x + third[x]; }
extern "C" __global__ void before(int* p) { *p = FIRST; }
extern "C" __global__ void neighbour(int* p) { *p = second[*p] + callee(p[1]); }
extern "C" __global__ void after(int* p) { *p = FIRST; }
extern "C" __global__ void edited(volatile int* p, int n) {
  *p = 0x1234; EXTRA
  _Pragma("unroll 1") for (int i = 0; i < n; i++) *p = 0x77;
  *p = callee(n);
}
"""
OLD = SOURCE.replace("FIRST", "1").replace("EXTRA", "").replace("VARIABLES", "second[64], third[64]")
NEW = SOURCE.replace("FIRST", "first[*p] * first[p[1]] + third[2]").replace("EXTRA", 'asm volatile("MARK");')
NEW = NEW.replace("VARIABLES", "first[64], second[64], third[64]")
BUILDS = {
    "sm_90": (compile.fatbin, "pmevent 1;", "PMTRIG"),
    "compute_90": (compile.fatbin, "pmevent 1;", "pmevent"),
    "gfx942": (compile.bundle, "s_sleep 1", "s_sleep"),
    "gfx1201": (compile.bundle, "s_sleep 1", "s_sleep"),
}


def printed(capsys, old, new, name, form="table"):
    with gpubin.open(old) as one, gpubin.open(new) as other:
        show_asm(asm_diffs(inventory_of(one), inventory_of(other), name), form)
        assert one.problems == other.problems == []
    return capsys.readouterr().out


def changes(out):
    return [line for line in out.splitlines() if line.startswith(("+", "-"))]


@pytest.mark.parametrize("target", BUILDS)
def test_only_the_edit_shows(target, tmp_path, capsys, monkeypatch):
    put_tools_on_path(monkeypatch)
    build, instruction, opcode = BUILDS[target]
    old = build(tmp_path / "old/k.bin", target, source=OLD)
    new = build(tmp_path / "new/k.bin", target, source=NEW.replace("MARK", instruction))
    out = printed(capsys, old, new, "edited")
    # The scheduler may move other instructions past the new one, and a move shows on both sides.
    removed = [line[1:] for line in changes(out) if line[0] == "-"]
    added = [line[1:] for line in changes(out) if line[0] == "+"]
    assert [line.split()[0] for line in added if line not in removed] == [opcode], out
    assert len(added) == len(removed) + 1
    assert "````diff" in printed(capsys, old, new, "edited", "markdown")
    out = printed(capsys, old, new, "neighbour")
    assert changes(out) == [] and (target == "compute_90" or "the same instructions" in out)
    assert "No instructions to compare" in printed(capsys, old, old, "*")


def test_a_snapshot_is_refused(tmp_path):
    build = compile.bundle(tmp_path / "k.hipfb", "gfx942")
    gpubin.snapshot(build, tmp_path / "k.json")
    result = run("diff", tmp_path / "k.json", build, "--asm", "--name", "add_one")
    assert (result.code, result.out) == (2, "")
    assert "k.json is a snapshot, which holds no instructions" in result.err


def test_a_name_with_one_builds_hash_finds_the_kernel_in_both(tmp_path, monkeypatch):
    put_tools_on_path(monkeypatch)
    source = "static __global__ void k(int* p) { *p = N; } void* keep = (void*)k;"
    old, new = (
        compile.cuda_object(tmp_path / f"k{n}.o", "sm_90", source=source.replace("N", str(n)), flags=["-dc"])
        for n in (17, 34)
    )
    [was], [now] = (pick(rows("kernels", build), "name") for build in (old, new))
    assert was != now
    assert [line[0] for line in changes(run("diff", old, new, "--name", now, "--asm").out)] == ["-", "+"]
