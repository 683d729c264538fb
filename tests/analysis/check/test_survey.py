"""Whole inputs: drivers that cannot exist, alternatives, caches, ROCm releases and what users will see."""

import json

import pytest

import gpubin
from gpubin.model import Gpu
from tests.support import tools
from tests.support.builders import amd, cuda, hosts
from tests.support.checking import code, cubin, hip_library, library, only, ptx, tree
from tests.support.cli import pick, report, run, save


def module(version, sm):
    return cuda.ptx(f"sm_{sm}").replace(b"8.8", version.encode())


@pytest.mark.parametrize(
    ("version", "sm", "gpu", "options", "said"),
    [
        ("7.8", 35, "k80", {}, "last is 470"),
        ("8.0", 70, "v100", {"driver": 595}, "last driver is 580"),
        ("8.0", 70, "v100", {"cuda": "13.1"}, "last driver is 580"),
        ("8.2", 80, "rtx5090", {"driver": 535}, "needs driver 570"),
        ("8.2", 80, "rtx5090", {"driver": 535, "cuda": "12.8"}, "needs driver 570"),
        ("8.7", 80, "h100", {"cuda": "12.4"}, "needs driver 570"),
    ],
)
def test_a_pair_that_cannot_exist_fails(version, sm, gpu, options, said):
    [row] = gpubin.check(module(version, sm), gpu, **options).failures
    assert row.verdict == "none" and said in row.reason


def test_late_releases_of_a_last_branch_are_in_range():
    assert gpubin.check(module("7.4", 35), "k80", driver="475.14").passed
    assert gpubin.check(module("8.0", 70), "v100", driver="581.57").passed


def test_the_cuda_version_decides_what_loads():
    assert gpubin.check(module("8.7", 80), "h100", driver=535, cuda="12.8").passed
    assert only(module("8.5", 87), "orin", driver=540).verdict == "unknown"
    assert gpubin.check(module("8.5", 87), "orin", driver=540, cuda="12.6").passed


def test_each_gpu_has_its_range_of_drivers(tmp_path):
    path = save(tmp_path, library([code(70, toolkit=118), ptx(70, "7.8")]))
    gpus = json.loads(run("check", path, "--gpu=v100,rtx5090", "--format=json").out)["summary"]["gpus"]
    assert pick(gpus, "gpu", "verdict", "min_driver", "max_driver") == [
        ("v100", "native", 450, 580),
        ("rtx5090", "jit", 570, None),
    ]


def test_ptx_that_is_too_new_is_mended_by_machine_code_or_a_driver():
    row = only(module("9.1", 80), "h100", driver=580)
    assert "code=sm_90" in row.fix and "driver to 590" in row.workaround and "unsupported toolchain" in row.error
    assert "driver" not in only(module("7.8", 35), "k80").workaround


@pytest.mark.parametrize(
    "entry", [ptx(80, "9.0"), code(80, toolkit=130), code(90, toolkit=130)], ids=["PTX", "no image", "cubin"]
)
def test_a_runtime_that_is_too_new_fails_first(entry):
    assert "driver version is insufficient" in only(library([entry]), "h100", driver=550).error


def test_device_linked_code_fails_with_another_message(tmp_path):
    source = save(tmp_path, b"__global__ void k(int* p) { *p = 1; } void go(int* p) { k<<<1, 1>>>(p); }", "k.cu")
    runtime = f"-L{tools.nvcc().parents[1]}/lib"
    for flags, message in ((["-rdc=true"], "named symbol not found"), ([], "no kernel image is available")):
        build = ["-shared", "-Xcompiler=-fPIC", "-gencode=arch=compute_80,code=sm_80", runtime, *flags]
        tools.output(tools.nvcc(), *build, source, "-o", tmp_path / "lib.so")
        assert message in only(tmp_path / "lib.so", "t4").error


BUILDS = {
    "pkg/libops_cuda118.so": library([code(80, toolkit=118)]),
    "pkg/libops_cuda128.so": library([code(80, toolkit=128), code(90, toolkit=128)]),
    "pkg/libops_cuda130.so": library([code(80, toolkit=130), code(90, toolkit=130)]),
}


def test_alternatives_count_once(tmp_path):
    path = save(tmp_path, hosts.wheel(BUILDS), "demo.whl")
    result = gpubin.check(path, "h100", driver=550)
    assert [(row.verdict, row.decides) for row in result.rows] == [("none", False), ("native", True), ("none", False)]
    assert (result.passed, result.gpus[0].verdict, result.gpus[0].min_driver) == (True, "native", 525)
    assert not gpubin.check(path, "h100", driver=550, strict=True).passed
    assert len(gpubin.check(path, "t4").failures) == 1


@pytest.mark.parametrize("gpu", ["h100", "t4", "mi300x"])
def test_a_cache_fails_no_gpu(gpu, tmp_path):
    files = {"k.cubin": cubin(90), "k.json": b"{}", "k.ttir": b"module", "__grp__k.json": b"{}"}
    tree(tmp_path, {f"cache/{letter * 52}/{name}": data for letter in "AB" for name, data in files.items()})
    result = run("check", tmp_path, "--gpu", gpu, "--require=native", "--all")
    assert result.code == 0 and "gencode" not in result.out
    save(tmp_path, library([code(80)]), "lib.so")
    assert run("check", tmp_path, "--gpu", gpu).code == 1


def test_an_old_nvrtc_is_a_row(tmp_path):
    names = ("libnvrtc.so.12", "libnvrtc-builtins.so.12.6")
    tree(tmp_path, {"lib.so": library([code(120)]), **dict.fromkeys(names, hosts.elf({}))})
    assert [row.file for row in gpubin.check(tmp_path, "rtx5080").failures] == [str(tmp_path / names[0])]
    assert gpubin.check(tmp_path, "rtx5080", ignore="libnvrtc*").passed


def test_the_rocm_release(tmp_path):
    path = save(tmp_path, hip_library([(amd.entry_id("gfx942"), amd.code_object("gfx942", version=6))]))
    status, [row], _ = report("check", path, "--gpu=mi300x", "--rocm=6.2")
    assert (status, row["min_runtime"], row["min_driver"]) == (1, "6.3", None) and "update ROCm to 6.3" in row[
        "workaround"
    ]
    assert run("check", path, "--gpu=mi300x", "--rocm=6.3.1").code == 0
    assert "needs ROCm 6.3 or newer" in run("check", path, "--gpu=mi300x").out
    assert run("check", path, "--gpu=mi300x", "--rocm=new").code == 2


def test_the_override_is_offered(tmp_path):
    result = run("check", save(tmp_path, amd.bundle("gfx1030")), "--gpu=rx6600")
    assert result.code == 1 and "HSA_OVERRIDE_GFX_VERSION=10.3.0" in result.out


def test_a_second_gpu_with_no_code(monkeypatch):
    machine = [Gpu(name, "amd", name, visible_as=place) for place, name in enumerate(["gfx1036", "gfx1100"])]
    monkeypatch.setattr("gpubin.vendors.amd.local.local_gpus", lambda: (machine, ""))
    monkeypatch.setattr("gpubin.vendors.nvidia.local.local_gpus", lambda _: ([], ""))
    radeon = gpubin.check(hip_library(["gfx1100"]), "local", rocm="6.4").rows[1]
    assert radeon.verdict == "none" and "HIP_VISIBLE_DEVICES" in radeon.workaround
    assert gpubin.check(hip_library(["gfx1100"]), "gfx1036,gfx1100", rocm="6.4").rows[1].verdict == "native"
