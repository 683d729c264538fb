"""The tables of GPUs, and the names that users type. Expected targets are from the vendors' pages."""

import csv
import io
import re
from pathlib import Path

import pytest

from gpubin.analysis.check.gpus import gpus, parse_gpu
from gpubin.errors import UsageError
from gpubin.vendors.amd.targets import PROCESSORS
from gpubin.vendors.tables import gpu_table
from tests.support.cli import pick, report, rows, run

DEMO = Path(__file__).parents[3] / "examples" / "libdemo.so"
each_table = pytest.mark.parametrize("package", ["nvidia", "amd"])

TYPED = {
    "3.7": ["k80", "Tesla K80"],
    "5.3": ["jetson nano"],
    "7.2": ["xavier", "Jetson AGX Xavier"],
    "7.5": ["t4", "Quadro RTX 6000", "gtx1660ti"],
    "8.0": ["a100", "a800"],
    "8.6": ["a6000", "rtx a6000", "a10g"],
    "8.7": ["orin", "agx orin", "jetson-orin-nano"],
    "8.9": ["l40s", "l20", "rtx4090", "NVIDIA GeForce RTX 4090", "rtx_6000_ada"],
    "9.0": ["h20", "h800"],
    "10.3": ["b300"],
    "11.0": ["thor", "Jetson AGX Thor", "t5000"],
    "12.0": ["rtx pro 6000", "rtx-5090"],
    "12.1": ["dgx spark", "gb10"],
    "gfx906": ["radeon vii"],
    "gfx90a": ["mi210"],
    "gfx942": ["mi300x", "mi300a", "AMD Instinct MI325X"],
    "gfx1100": ["rx7900xtx", "w7900", "AMD Radeon PRO W7900"],
    "gfx1103": ["780m"],
    "gfx1151": ["strix halo", "8060s", "Ryzen AI Max+ 395"],
    "gfx1201": ["r9700", "rx 9070 xt"],
}


def _order(target):
    if target.startswith("gfx"):
        return int(target[3:], 16)
    return int(target.replace(".", ""))


def _listed():
    return [(product.name, product.target) for product in gpus()]


@pytest.mark.parametrize(("typed", "target"), [(name, target) for target, names in TYPED.items() for name in names])
def test_typed_names(typed, target):
    gpu = parse_gpu(typed)
    assert (gpu.vendor, gpu.target) == ("amd" if target.startswith("gfx") else "nvidia", target)


def test_no_name_is_shadowed():
    # Of two names that match alike one must win, and the other then resolves to the wrong target.
    assert [(name, parse_gpu(name).target) for name, _ in _listed()] == _listed()
    assert len(dict(_listed())) == len(_listed())


@pytest.mark.parametrize("name", ["rtx 6000", "titan x", "nvidia", "radeon"])
def test_a_name_of_several_targets_is_refused(name):
    with pytest.raises(UsageError, match="unknown GPU"):
        parse_gpu(name)


@each_table
def test_groups_have_sources_and_ascend(package):
    table = gpu_table(package)
    assert re.fullmatch(r"20\d\d-\d\d", table["checked"])
    assert {group["source"] for group in table["products"]} <= set(table["sources"])
    assert all(address.startswith("https://") for address in table["sources"].values())
    order = [_order(target) for target in pick(table["products"], "target")]
    assert order == sorted(order)


@each_table
def test_common_gpus_resolve_to_distinct_targets(package):
    table = gpu_table(package)
    found = [parse_gpu(name).target for name in table["common"]]
    assert len(set(found)) == len(found) > 0
    assert set(found) <= set(pick(table["products"], "target"))


def test_jetson_parts_and_no_others_are_tegra():
    tegra = gpu_table("nvidia")["tegra"]
    assert [each.name for each in gpus() if (each.line == "Jetson") != (each.target in tegra)] == []


def test_a_family_starts_at_its_target_and_keeps_its_major_version():
    for number, members in gpu_table("nvidia")["families"].items():
        assert _order(members[0]) == int(number)
        assert {member.split(".")[0] for member in members} == {number[:-1]}


@pytest.mark.parametrize("key", ["toolkit_drivers", "ptx_drivers"])
def test_newer_versions_need_newer_drivers(key):
    table = gpu_table("nvidia")[key]
    drivers = [table[version] for version in sorted(table, key=lambda text: [*map(int, text.split("."))])]
    assert drivers == sorted(set(drivers))


def test_amd_targets_are_known_processors_in_one_place_each():
    table = gpu_table("amd")
    placed = [member for members in table["generic"].values() for member in members] + table["not_generic"]
    assert len(set(placed)) == len(placed)
    assert {*placed, *table["generic"], *pick(table["products"], "target")} <= set(PROCESSORS.values())


def test_listing_as_json():
    code, found, problems = report("gpus")
    assert (code, problems) == (0, [])
    assert found == rows("gpus")
    assert pick(found, "name", "target") == _listed()
    assert next(row for row in found if row["name"] == "H100") == {
        "name": "H100",
        "vendor": "nvidia",
        "target": "9.0",
        "line": "data centre",
        "source": "https://developer.nvidia.com/cuda-gpus",
        "checked": gpu_table("nvidia")["checked"],
    }


def test_listing_as_csv():
    result = run("gpus", "--format", "csv")
    assert result.code == 0
    assert list(csv.DictReader(io.StringIO(result.out))) == rows("gpus")


@pytest.mark.parametrize("form", ["table", "markdown"])
def test_listing_as_text(form):
    result = run("gpus", "--format", form)
    assert (result.code, result.err) == (0, "")
    text = " ".join(result.out.split())
    assert [name for name, target in _listed() if name not in text or target not in text] == []
    assert any("gfx942" in line and "MI300X" in line for line in result.out.splitlines())


@pytest.mark.parametrize(
    ("typed", "meant"), [("h1000", "H100"), ("mi3000x", "MI300X"), ("4090", "RTX 4090"), ("90", "9.0"), ("120", "12.0")]
)
def test_a_mistyped_name_gets_suggestions(typed, meant):
    result = run("check", DEMO, "--gpu", typed)
    assert (result.code, result.out) == (2, "")
    assert f"unknown GPU '{typed}'" in result.err
    assert meant in re.search(r"did you mean (.*?)\?", result.err)[1].split(" or ")
