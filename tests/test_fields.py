"""One table of kernel fields serves rows, sorting, snapshots and `diff`."""

import json

import pytest

import gpubin
from gpubin.fields import KERNEL_FIELDS, ROW_FIELDS
from tests.support import ROOT, tools
from tests.support.cli import rows, run, save

DEMO = ROOT / "examples/libdemo.so"


@pytest.fixture(scope="module")
def clusters(tmp_path_factory):
    """Cubins of one kernel that differ only in its largest cluster."""
    folder = tmp_path_factory.mktemp("clusters")
    for blocks in (2, 8):
        source = f'extern "C" __global__ void __launch_bounds__(128, 1, {blocks}) k(int* p) {{ *p = 1; }}'
        tools.output(
            tools.nvcc(), "-cubin", "-arch=sm_90", save(folder, source.encode(), "k.cu"), "-o", folder / f"{blocks}"
        )
    return folder / "2", folder / "8"


def test_a_change_of_the_largest_cluster_is_a_change(clusters, tmp_path):
    gpubin.snapshot(clusters[0], tmp_path / "old.json")
    for old in (clusters[0], tmp_path / "old.json"):
        [row] = [row for row in gpubin.diff(old, clusters[1]).rows if row.change == "kernel-changed"]
        assert (row.old, row.new) == ({"max_cluster_blocks": 2}, {"max_cluster_blocks": 8})
    assert "max cluster blocks 2 -> 8" in run("diff", *clusters).out


def test_only_the_fields_that_both_sides_hold_are_compared(clusters, tmp_path):
    gpubin.snapshot(clusters[0], tmp_path / "old.json")
    later = (tmp_path / "old.json").read_bytes().replace(b"max_cluster_blocks", b"a_field_of_a_later_release")
    assert gpubin.diff(save(tmp_path, later), clusters[1]).kernels["identical"] == 1
    assert "max_cluster_blocks" not in json.loads(later)["fields"]


@pytest.mark.parametrize("field", [name for name in ROW_FIELDS if KERNEL_FIELDS[name].type is int])
def test_every_number_sorts(field):
    values = [row[field] for row in rows("kernels", DEMO)]
    known = sorted((value for value in values if value is not None), reverse=True)
    assert [row[field] for row in rows("kernels", DEMO, "--sort", field)] == known + [None] * values.count(None)
