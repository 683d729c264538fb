"""A rewrite changes nothing that other environments share."""

import os

import pytest

import gpubin
from tests.support.builders import cuda
from tests.support.checking import tree
from tests.support.cli import run, save
from tests.support.pruning import FAT, THIN, assert_installed_record_holds, installed, without_history
from tests.support.trees import contents


def is_pruned(path):
    return not path.is_symlink() and without_history(path.read_bytes()) == THIN


@pytest.mark.parametrize("named", ["", "k", "k/a.bin"])
@pytest.mark.parametrize("where", ["cache", "site/.cache/archive-v0"])
def test_a_link_to_an_installers_cache_is_replaced(tmp_path, where, named):
    cache, site = tree(tmp_path / where, installed({"k/a.bin": FAT})), tmp_path / "site"
    save(site, b"", ".cache/CACHEDIR.TAG")
    (cache / "k/a.bin").chmod(0o750)
    before = contents(cache)
    for name in before:
        (site / name).parent.mkdir(exist_ok=True)
        (site / name).symlink_to(cache / name)
    gpubin.prune(site / named, gpu="h100", in_place=True)
    assert contents(cache) == before
    assert is_pruned(site / "k/a.bin") and (site / "k/a.bin").stat().st_mode & 0o777 == 0o750
    assert_installed_record_holds(site)


def test_a_link_within_a_folder_is_followed(tmp_path):
    (tmp_path / "k.so").symlink_to(save(tmp_path, FAT, "k.so.1"))
    gpubin.prune(tmp_path / "k.so", gpu="h100", in_place=True)
    assert (tmp_path / "k.so").is_symlink() and is_pruned(tmp_path / "k.so.1")


@pytest.mark.parametrize(("linked", "code"), [("k", 2), ("k-1.dist-info", 0)])
def test_nothing_is_written_behind_a_link_to_a_folder(tmp_path, linked, code):
    site = tree(tmp_path / "site", installed({"k/a.bin": FAT}))
    cache = (site / linked).rename(tmp_path / "cache")
    (site / linked).symlink_to(cache)
    before = contents(cache)
    result = run("prune", site / "k/a.bin", "--for", "h100", "--in-place")
    assert result.code == code and "link" in result.err and contents(cache) == before


def test_a_conda_base_leaves_its_cache_and_its_environments_unless_they_are_named(tmp_path):
    base = tree(tmp_path / "base", {"conda-meta/history": b"", "lib/a.bin": FAT, "envs/other/conda-meta/history": b""})
    shared = [base / "pkgs/k-1-0/lib/a.bin", base / "envs/other/lib/a.bin"]
    for path in shared:
        path.parent.mkdir(parents=True)
        os.link(base / "lib/a.bin", path)
    (warning,) = gpubin.prune(tmp_path, gpu="h100", in_place=True).warnings
    assert "envs" in warning and "pkgs" in warning
    assert is_pruned(base / "lib/a.bin") and [path.read_bytes() for path in shared] == [FAT, FAT]
    gpubin.prune(base / "envs/other", gpu="h100", in_place=True)
    assert is_pruned(shared[1]) and shared[0].read_bytes() == FAT


def test_a_link_out_of_the_input_still_leads_there_in_a_copy(tmp_path):
    tree(tmp_path, {"in/a.bin": FAT, "outside": b"text"})
    (tmp_path / "in/link").symlink_to("../outside")
    gpubin.prune(tmp_path / "in", tmp_path / "deep/er/out", gpu="h100")
    assert (tmp_path / "deep/er/out/link").read_bytes() == b"text"


def test_a_link_elsewhere_in_the_environment_keeps_its_file(tmp_path):
    tree(tmp_path, {f"k/set/k_sm{sm}.cubin": cuda.cubin(sm) for sm in (80, 90, 100)} | {"pyvenv.cfg": b""})
    (tmp_path / "alias.cubin").symlink_to("k/set/k_sm100.cubin")
    gpubin.prune(tmp_path / "k/set", gpu="h100", in_place=True)
    assert sorted(path.name for path in tmp_path.glob("k/set/*.cubin")) == ["k_sm100.cubin", "k_sm90.cubin"]
