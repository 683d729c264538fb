"""A package may keep a whole library for certain GPUs, beside a general one."""

import pytest

import gpubin
from tests.support import compile
from tests.support.checking import code, library, ptx, tree
from tests.support.cli import run
from tests.support.libraries import GENERAL, HOPPER, compiled, with_extra


@pytest.mark.parametrize(
    ("general", "extra", "gpu", "verdict"),
    [
        (GENERAL, HOPPER, "a100", "native"),
        (GENERAL, HOPPER, "rtx5090", "partial"),
        ([*GENERAL, code(120)], HOPPER, "rtx5090", "unknown"),
        (GENERAL, [code(80), *HOPPER], "t4", "partial"),
        (GENERAL, [code(80), code(90)], "t4", "partial"),
        ([code(90)], HOPPER, "a100", "none"),
        (HOPPER, [code(80), code(100)], "h100", "partial"),
    ],
    ids=[
        "features that the GPU lacks",
        "a GPU that the package does not know",
        "a newer GPU that the package knows",
        "not only for those features",
        "no sign of a purpose",
        "nothing else loads",
        "a list that skips the GPU",
    ],
)
def test_a_library_with_nothing_for_the_gpu(general, extra, gpu, verdict, tmp_path):
    assert gpubin.check(with_extra(tmp_path, general, extra), gpu).gpus[0].verdict == verdict


def test_another_package_is_no_excuse(tmp_path):
    assert gpubin.check(with_extra(tmp_path, GENERAL, HOPPER, owner="b"), "a100").failures


def test_it_is_named_and_strict_counts_it(tmp_path):
    folder = with_extra(tmp_path, GENERAL, HOPPER)
    result = run("check", folder, "--gpu=a100")
    assert result.code == 0 and "extra.so" in result.out and "alternative" not in result.out
    assert run("check", folder, "--gpu=a100", "--strict").code == 1


@pytest.mark.parametrize(("plain", "status"), [(0, "works"), (1, "works"), (2, "fails")])
def test_a_library_that_mostly_needs_newer_instructions_is_a_feature_that_is_off(plain, status, tmp_path):
    objects = [compiled(tmp_path, "fast", 'asm volatile("cp.async.commit_group;");')]
    objects += [compiled(tmp_path, f"slow{number}", "*p = 1;") for number in range(plain)]
    site = with_extra(tmp_path / "site", GENERAL, HOPPER)
    compile.library(site / "a/extra.so", *objects)
    [package] = gpubin.check(site, "t4").packages
    assert (package.status, package.unavailable) == (status, ("extra.so",) * (status == "works"))
    assert gpubin.check(site, "rtx5090").failed


def test_a_vendors_optional_library_costs_its_feature_unless_it_is_all_there_is(tmp_path):
    sparse = library([code(80), ptx(80, "8.0")])
    tree(tmp_path, {"main.so": library(GENERAL), "libcusparseLt.so.0": sparse})
    old, new = (gpubin.check(tmp_path, gpu) for gpu in ("t4", "h100"))
    assert old.passed and "without 2:4 sparsity" in old.rows[0].reason
    assert new.gpus[0].verdict == "native"
    assert gpubin.check(tmp_path / "libcusparseLt.so.0", "t4").failed


def test_a_part_of_cudnn_is_no_extra(tmp_path):
    files = {"a/libcudnn_graph.so.9": library(GENERAL), "a/libcudnn_ops.so.9": library(HOPPER)}
    assert gpubin.check(tree(tmp_path, files | {"a-1.dist-info/RECORD": "\n".join(files).encode()}), "a100").failed
