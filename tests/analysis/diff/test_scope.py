"""`diff` compares the code that loads: on every target, on some, or on one GPU."""

import json
import re

import pytest

import gpubin
from tests.support import ROOT, compile, tools
from tests.support.builders import cuda, hosts
from tests.support.builders.cuda import Function
from tests.support.cli import pick, run, save
from tests.support.diffing import changes, compared, pair
from tests.support.disassembling import put_tools_on_path

HOST_ONLY = hosts.elf({".text": b"\xc3"})


def unit(registers, name="k", ptx=False):
    """`registers` goes by SM number."""
    entries = [cuda.entry(cuda.cubin(sm, [Function(name, count, stack=0)]), sm) for sm, count in registers.items()]
    text = cuda.ptx(body=f".visible .entry {name}() {{ ret; }}")
    return cuda.fatbin(*entries, *[cuda.entry(text, 80, kind=cuda.PTX)] * ptx)


def library(*units):
    return hosts.elf({".nv_fatbin": b"".join(units)})


def moved(result):
    return [(row["target"], row["old"], row["new"]) for row in changes(result, "kernel-changed")]


@pytest.fixture(params=["builds", "snapshots"])
def sides(request, tmp_path):
    def make(old, new):
        paths = pair(tmp_path, old, new)
        for path in paths if request.param == "snapshots" else ():
            gpubin.snapshot(path, path.with_suffix(".json"))
        return [path.with_suffix(".json") for path in paths] if request.param == "snapshots" else paths

    return make


def test_a_target_limits_the_kernels_targets_and_gpus(sides):
    paths = sides(unit({75: 10, 80: 10, 90: 10}), unit({80: 20, 90: 30}))
    result = compared(*paths, "--target", "sm_9*", "--fail-on", "lost-gpu")
    assert moved(result) == [("sm_90", {"registers": 10}, {"registers": 30})]
    assert (result["code"], changes(result, "target-removed")) == (0, [])
    assert compared(*paths, "--target", "sm_75", "--fail-on", "lost-gpu")["code"] == 1
    for flags in (["--target", "sm_99"], ["--gpu", "v100"], ["--gpu", "l4", "--target", "sm_90"]):
        result = run("diff", *paths, *flags)
        assert result.code == 2 and "neither side has code for" in result.err


def test_a_gpu_compares_what_it_loaded_with_what_it_loads(sides):
    paths = sides(unit({75: 10, 80: 12, 86: 14, 90: 10}), unit({80: 12, 86: 90, 89: 16, 90: 10}))
    result = compared(*paths, "--gpu", "l4", "--fail-on", "lost-gpu")
    assert moved(result) == [("sm_89", {"registers": 14, "target": "sm_86"}, {"registers": 16, "target": "sm_89"})]
    assert (result["code"], pick(changes(result, "target-added"), "target")) == (0, ["sm_89"])
    assert "sm_86 -> sm_89, registers 14 -> 16" in run("diff", *paths, "--gpu", "l4").out
    assert compared(*paths, "--gpu", "a100,a30,h100")["kernels"] == {
        "added": 0,
        "removed": 0,
        "changed": 0,
        "identical": 2,
    }
    assert pick(changes(compared(*paths, "--gpu", "t4"), "gpu-lost"), "name") == ["t4"]


@pytest.mark.parametrize(
    ("old", "new", "gpus"),
    [
        ([unit({80: 9, 90: 9}, ptx=True)], [unit({80: 9}, ptx=True)], ["H100"]),
        # It had to compile one kernel before, and now has to compile another.
        (
            [unit({80: 9, 90: 9}, ptx=True), unit({80: 9}, "b", True)],
            [unit({80: 9}, one, True) for one in "kb"],
            ["H100"],
        ),
        ([unit({90: 9})], [unit({90: 9}), unit({80: 9}, "new", True)], ["H100"]),
        ([unit({80: 9}, ptx=True)], [unit({80: 9}, one, True) for one in "kb"], []),
        ([unit({80: 9})], [unit({80: 9}, ptx=True)], []),
        ([unit({80: 9, 86: 9}, ptx=True)], [unit({80: 9}, ptx=True)], []),
        ([unit({80: 9, 90: 9})], [unit({80: 9})], []),
    ],
    ids=["dropped", "one more", "new kernel", "compiled anyway", "gained", "older code serves", "lost"],
)
def test_jit_fails_where_a_gpu_had_machine_code_and_now_compiles(sides, old, new, gpus):
    result = compared(*sides(library(*old), library(*new)), "--fail-on", "jit")
    assert [row["name"] for row in result["rows"] if "jit" in row["regressions"]] == gpus
    assert result["code"] == len(gpus)


OPS, CORE = library(unit({80: 9}, "op")), library(unit({80: 9}, "core"))
EXTENSION = "p/ops.cpython-31{}-x86_64-linux-gnu.so"


@pytest.mark.parametrize(
    ("files", "emptied", "is_lost"),
    [
        ({EXTENSION.format(1): HOST_ONLY}, 1, True),
        ({EXTENSION.format(2): HOST_ONLY}, 1, True),
        ({EXTENSION.format(1): library(cuda.fatbin(cuda.entry(cuda.cubin(80, []))))}, 0, True),
        ({EXTENSION.format(1): HOST_ONLY, "p/libkernels.so": OPS}, 1, False),
        ({"q/ops.so": HOST_ONLY}, 0, False),
        ({}, 0, False),
    ],
    ids=["host only", "another python", "empty container", "moved", "a namesake", "removed"],
)
def test_a_library_that_stays_with_no_gpu_code_loses_every_gpu(sides, files, emptied, is_lost):
    old, new = (hosts.wheel({"p/core.so": CORE} | own) for own in ({EXTENSION.format(1): OPS}, files))
    result = compared(*sides(old, new), "--fail-on", "lost-gpu")
    assert (len(changes(result, "library-emptied")), result["code"]) == (emptied, is_lost)


@pytest.fixture(scope="module")
def linked(tmp_path_factory):
    """Two device-linked libraries, whose kernel and its callee both differ."""
    folder = tmp_path_factory.mktemp("linked")
    caller = 'extern __device__ int deep(int*); extern "C" __global__ void k(int* p) { *p = deep(p) + ADD; }'
    for name, size, add in (("old", 8, 1), ("new", 64, 2)):
        callee = f"__device__ int deep(int* p) {{ volatile int a[{size}]; a[*p] = 1; return a[p[1]]; }}"
        objects = [
            compile.cuda_object(folder / f"{name}{at}.o", "sm_80", "sm_90", "compute_90", source=text, flags=["-dc"])
            for at, text in enumerate((caller.replace("ADD", str(add)), callee))
        ]
        codes = [f"-gencode=arch=compute_{sm},code=sm_{sm}" for sm in (80, 90)]
        tools.output(tools.nvcc(), "-shared", "-Xcompiler=-fPIC", *codes, *objects, "-o", folder / f"{name}.so")
    return folder / "old.so", folder / "new.so"


def test_only_the_linked_code_is_compared_unless_the_copy_is_what_loads(linked):
    result = compared(*linked)
    assert pick(changes(result, "kernel-changed"), "target", "regressions")[0][1][0] == "stack"
    assert result["kernels"] == {"added": 0, "removed": 0, "changed": 2, "identical": 0}
    for flags in (["--gpu", "b200"], ["--target", "compute_90"]):
        assert pick(changes(compared(*linked, *flags), "kernel-changed"), "target") == ["compute_90"]


def test_a_snapshot_that_does_not_mark_its_copies_still_equals_its_source(linked, tmp_path):
    gpubin.snapshot(linked[0], tmp_path / "s.json")
    stored = json.loads((tmp_path / "s.json").read_text())
    assert stored["fields"].pop() == "relocatable_copy"
    for record in (record for _, records, _ in stored["libraries"][0]["kernels"] for record in records):
        record.pop()
    result = compared(save(tmp_path, json.dumps(stored).encode(), "earlier.json"), linked[0])
    assert (result["rows"], result["kernels"]["identical"]) == ([], 5)


def test_instructions_are_compared_on_one_target_unless_others_are_chosen(linked, monkeypatch):
    put_tools_on_path(monkeypatch)

    def listed(*flags):
        out = run("diff", *linked, "--name", "k", "--asm", *flags).out
        return re.findall(r"(?m)^k on (\w+) in", out), "also changed on sm_90" in out

    assert listed() == (["sm_80"], True)
    assert listed("--target", "sm_*") == (["sm_80", "sm_90"], False)
    assert listed("--gpu", "h100,h200") == (["sm_90"], False)


def test_a_kernel_that_moved_and_left_its_machine_code_behind_is_compiled(sides):
    old = hosts.wheel({"p/core.so": library(unit({90: 9}), unit({80: 9}, "slow", True), unit({90: 9}, "op"))})
    rest = library(unit({90: 9}), unit({80: 9}, "slow", True))
    new = hosts.wheel({"p/core.so": rest, "p/ops.so": library(unit({80: 9}, "op", True))})
    assert compared(*sides(old, new), "--fail-on", "jit")["failed"] == ["jit"]


def test_a_snapshot_with_no_containers_still_gives_a_gpu_one_image():
    with gpubin.open(ROOT / "examples/libdemo.so") as binary:
        count = len(next(binary.objects(target="sm_80")).kernels())
    result = compared(ROOT / "tests/stored/libdemo.v2.json", ROOT / "examples/libdemo.so", "--gpu", "l4")
    assert result["kernels"] == {"added": 0, "removed": 0, "changed": 0, "identical": count}


def test_ptx_that_is_no_longer_a_copy_adds_no_kernels(tmp_path):
    whole = unit({80: 9}, ptx=True)
    linked = hosts.elf({"__nv_relfatbin": whole, ".nv_fatbin": unit({80: 9})})
    assert compared(*pair(tmp_path, linked, library(whole)))["kernels"]["added"] == 0


@pytest.mark.parametrize("names", [("p/x.so", "p/y.so"), ("p/lib_cuda12.so", "p/lib_cuda13.so")])
@pytest.mark.parametrize("own", [[], [unit({80: 9}, "own")]])
def test_a_library_that_always_had_its_kernels_does_not_stand_in_for_an_emptied_one(sides, names, own):
    old, new = (
        hosts.wheel(dict(zip(names, (OPS, data), strict=True)))
        for data in (library(unit({80: 9}, "op"), *own), HOST_ONLY)
    )
    [first, *_] = changes(compared(*sides(old, new)), "gpu-lost")
    assert pick(first["losses"], "library", "count") == [(names[1], 1 + len(own))]


def test_a_link_that_leaves_out_a_target_of_its_objects_loses_that_gpu_as_check_says(sides):
    inputs = unit({80: 9, 90: 9}, ptx=True)
    both, one = (
        hosts.elf({"__nv_relfatbin": inputs, ".nv_fatbin": unit(dict.fromkeys(sms, 40))}) for sms in ([80, 90], [80])
    )
    assert [[whole.verdict for whole in gpubin.check(side, "h100,b200").gpus] for side in (both, one)] == [
        ["native", "jit"],
        ["none", "jit"],
    ]
    assert pick(changes(compared(*sides(both, one)), "gpu-lost"), "name") == ["H100"]
    # The copy, with its fewer registers, is not what the H100 loaded.
    for flags in (["--gpu", "h100"], ["--target", "sm_90"]):
        assert not any(compared(*sides(one, both), *flags)["kernels"].values())
