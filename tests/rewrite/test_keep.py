"""The images that `prune` keeps beside the obvious one, and what it says of the rest."""

import pytest

import gpubin
from tests.support.builders import amd, cuda, hosts
from tests.support.builders.raw import noise
from tests.support.cli import save
from tests.support.pruning import without_history

SPIRV = ("hip-spirv64-amd-amdhsa--amdgcnspirv", amd.SPIRV)


def pruned(folder, data, **options):
    gpubin.prune(save(folder, data), folder / "new", **options)
    return without_history((folder / "new").read_bytes(), 4096)


def entry(target):
    prefix, _, number = target.partition("_")
    sm = number.rstrip("af")
    kind = {"sm": cuda.CUBIN, "compute": cuda.PTX, "lto": cuda.LTOIR}[prefix]
    return cuda.entry(noise(64) if prefix == "lto" else None, int(sm), kind=kind, suffix=number[len(sm) :])


def bundle(*entries):
    return amd.bundle(*entries, align=4096)


def fatbin(targets):
    return cuda.fatbin(*map(entry, targets.split()))


@pytest.mark.parametrize(
    ("has", "kept"),
    [
        ("sm_90 sm_100f sm_103", "sm_100f sm_103"),
        ("sm_90 sm_100 sm_103f", "sm_100 sm_103f"),
        ("sm_100f sm_103f sm_120f", "sm_100f sm_103f"),
        ("compute_80 compute_90 compute_100f", "compute_90 compute_100f"),
    ],
)
def test_every_family_image_that_runs_stays_with_the_nearest_plain_one(tmp_path, has, kept):
    assert pruned(tmp_path, fatbin(has), gpu="b300") == fatbin(kept)


@pytest.mark.parametrize(
    ("has", "kept"),
    [("sm_80 sm_101 compute_80", "sm_101 compute_80"), ("sm_80 sm_101 sm_110", "sm_110")],
    ids=["beside PTX", "beside machine code"],
)
def test_an_image_that_may_run_stays_unless_machine_code_surely_does(tmp_path, has, kept):
    # No rule says whether Thor, now 11.0, loads a cubin built under its old name.
    assert pruned(tmp_path, fatbin(has), gpu="thor") == fatbin(kept)


def test_the_nearest_link_time_code_stays_even_from_an_older_generation(tmp_path):
    assert pruned(tmp_path, fatbin("sm_80 sm_90 lto_75 lto_80 lto_100"), gpu="h100") == fatbin("sm_90 lto_80")


@pytest.mark.parametrize("options", [{"gpu": "mi300x"}, {"keep": "gfx942"}], ids=["for", "keep"])
def test_an_entry_of_neither_vendor_stays(tmp_path, options):
    sycl = ("sycl-spir64-unknown-unknown", amd.SPIRV)
    assert pruned(tmp_path, bundle("gfx900", sycl, "gfx942"), **options) == bundle(sycl, "gfx942")


@pytest.mark.parametrize(("keep_ptx", "kept"), [(False, ["gfx942"]), (True, [SPIRV, "gfx942"])], ids=["off", "on"])
def test_keep_ptx_keeps_spirv(tmp_path, keep_ptx, kept):
    old = bundle("gfx900", SPIRV, "gfx942")
    assert pruned(tmp_path, old, gpu="mi300x", keep_ptx=keep_ptx) == bundle(*kept)


def test_a_gpu_that_falls_back_on_ptx_is_not_lost(tmp_path):
    result = gpubin.prune(save(tmp_path, fatbin("sm_75 sm_80 sm_90 compute_80")), gpu="h100", keep_ptx=True)
    assert result.lost_gpus == ("T4",)


def test_loose_objects_are_counted_as_left_alone(tmp_path):
    loose = cuda.cubin(75)
    save(tmp_path, loose, "tree/kernel.cubin")
    save(tmp_path, hosts.elf({".nv_fatbin": fatbin("sm_75 sm_80")}, type=1), "tree/kernels.o")
    result = gpubin.prune(tmp_path / "tree", tmp_path / "new", keep="sm_80")
    assert (result.unprunable_bytes, result.searched_bytes) == (len(loose), 0)
    assert (tmp_path / "new/kernel.cubin").read_bytes() == loose
