"""The driver that several images need together, and the edges of the tables that give each image's.

The numbers are NVIDIA's: PTX 7.8, 8.2, 8.7 and 8.8 came with drivers 520, 535, 570 and 575, and zstd with 550.
"""

import itertools

import pytest

import gpubin
from tests.support.builders import cuda, hosts
from tests.support.builders.raw import patch
from tests.support.cli import run, save

DRIVERS = {"7.8": 520, "8.7": 570, "8.2": 535}
ORDERS = list(itertools.permutations(DRIVERS))


def ptx(version, codec="none"):
    entry = cuda.entry(cuda.ptx("sm_80").replace(b"8.8", version.encode()), 80, codec, kind=cuda.PTX)
    return patch(entry, 24, "<HH", *map(int, reversed(version.split("."))))


def library(*entries):
    """Each entry has a fatbinary to itself."""
    return hosts.elf({".nv_fatbin": b"".join(map(cuda.fatbin, entries))})


def wheel(*entries):
    """Each entry has a library to itself."""
    return hosts.wheel({f"demo/lib{index}.so": library(entry) for index, entry in enumerate(entries)})


def on_a100(source, **options):
    [row] = gpubin.check(source, "a100", **options).rows
    return row


def overall_floor(source):
    [row] = [row for row in gpubin.summary(source).runs_on if row.gpu == "A100"]
    return row.min_driver


@pytest.mark.parametrize("versions", ORDERS, ids=" ".join)
def test_a_library_needs_the_newest_driver_of_its_containers(versions):
    assert on_a100(library(*map(ptx, versions))).min_driver == 570


@pytest.mark.parametrize("versions", ORDERS, ids=" ".join)
def test_a_wheel_needs_the_newest_driver_of_its_libraries(versions, tmp_path):
    path = save(tmp_path, wheel(*map(ptx, versions)), "demo.whl")
    assert [row.min_driver for row in gpubin.check(path, "a100").rows] == [DRIVERS[each] for each in versions]
    assert overall_floor(path) == 570
    assert "needs driver 570 or newer" in run("check", path, "--gpu=a100").out


def test_the_advised_driver_loads_every_container():
    data = library(ptx("8.2"), ptx("8.7"))
    row = on_a100(data, driver=525)
    assert row.verdict == "none"
    assert "driver to 570" in row.workaround
    assert on_a100(data, driver=570).verdict == "jit"


def test_one_unknown_floor_makes_the_whole_unknown():
    entries = ptx("8.2"), ptx("9.9")
    assert on_a100(library(*entries)).min_driver is None
    assert [row.min_driver for row in gpubin.check(wheel(*entries), "a100").rows] == [535, None]
    assert overall_floor(wheel(*entries)) is None


@pytest.mark.parametrize(("version", "floor"), [("8.2", 550), ("8.8", 575)])
def test_zstd_raises_a_floor_and_never_lowers_one(version, floor):
    assert on_a100(library(ptx(version, "zstd"))).min_driver == floor


def test_ptx_newer_than_the_table_fails_on_a_driver_too_old_for_known_ptx():
    assert on_a100(library(ptx("9.9")), driver=570).verdict == "none"


@pytest.mark.parametrize(("driver", "verdict"), [(530, "none"), (535, "unknown")])
def test_a_second_image_is_a_doubt_from_its_own_floor_on(driver, verdict):
    cubin = patch(cuda.cubin(80), 20, "<I", 124)  # e_version: CUDA 12.4
    data = cuda.fatbin(cuda.entry(cubin, 80, "zstd"), ptx("8.2"))
    assert on_a100(data, driver=driver).verdict == verdict
