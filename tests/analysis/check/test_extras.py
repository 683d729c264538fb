"""A package may keep a whole library for certain GPUs, beside a general one."""

import pytest

import gpubin
from tests.support import tools
from tests.support.checking import code, library, ptx, tree
from tests.support.cli import run, save

GENERAL = [code(75), code(80), code(90), ptx(80, "8.0")]
HOPPER = [code(90, suffix="a")]


def installed(folder, general, extra, *, owner="a"):
    files = {"a/general.so": library(general), "a/extra.so": library(extra)}
    records = {"a-1.dist-info/RECORD": b"a/general.so,,\n", "b-1.dist-info/RECORD": b""}
    records[f"{owner}-1.dist-info/RECORD"] += b"a/extra.so,,\n"
    return tree(folder, files | records)


@pytest.mark.parametrize(
    ("general", "extra", "gpu", "verdict"),
    [
        (GENERAL, HOPPER, "a100", "native"),
        (GENERAL, HOPPER, "rtx5090", "partial"),
        ([*GENERAL, code(120)], HOPPER, "rtx5090", "unknown"),
        (GENERAL, [code(80), *HOPPER], "t4", "unknown"),
        (GENERAL, [code(80), code(90)], "t4", "partial"),
        ([code(80)], HOPPER, "a100", "partial"),
        ([code(100), ptx(120)], HOPPER, "rtx5090", "unknown"),
        (HOPPER, [code(100), ptx(120)], "h100", "unknown"),
        ([code(90)], [code(100)], "h100", "partial"),
        (HOPPER, [code(80), code(100)], "h100", "partial"),
    ],
    ids=[
        "features that the GPU lacks",
        "a GPU that the package does not know",
        "a newer GPU that the package knows",
        "not only for those features",
        "no sign of a purpose",
        "nothing general beside it",
        "one library for each GPU, and this one is for an older",
        "one library for each GPU, and this one is for a newer",
        "neither is for one GPU's features",
        "a list that skips the GPU",
    ],
)
def test_a_library_with_nothing_for_the_gpu(general, extra, gpu, verdict, tmp_path):
    assert gpubin.check(installed(tmp_path, general, extra), gpu).gpus[0].verdict == verdict


def test_another_package_is_no_excuse(tmp_path):
    assert gpubin.check(installed(tmp_path, GENERAL, HOPPER, owner="b"), "a100").failures


def test_it_is_named_and_strict_counts_it(tmp_path):
    folder = installed(tmp_path, GENERAL, HOPPER)
    result = run("check", folder, "--gpu=a100")
    assert result.code == 0 and "extra.so" in result.out and "alternative" not in result.out
    assert run("check", folder, "--gpu=a100", "--strict").code == 1


@pytest.mark.parametrize(("statement", "verdict"), [("", "partial"), ('asm("cp.async.wait_all;");', "unknown")])
def test_instructions_that_the_gpu_lacks_show_a_purpose(statement, verdict, tmp_path):
    source = save(tmp_path, f"__global__ void late() {{ {statement} }}".encode(), "late.cu")
    site = installed(tmp_path / "site", GENERAL, HOPPER)
    tools.output(tools.nvcc(), "-fatbin", "-arch=sm_80", source, "-o", site / "a/extra.so")
    assert gpubin.check(site, "t4").gpus[0].verdict == verdict
