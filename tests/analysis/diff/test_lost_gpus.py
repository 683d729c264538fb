"""A GPU is lost when a kernel stops loading on it."""

import json

import pytest

import gpubin
from tests.support.builders import cuda, hosts
from tests.support.checking import code, library, ptx
from tests.support.cli import run, save
from tests.support.diffing import pair

EMPTY = "_ZN3cub11EmptyKernelIvEEvv"


def unit(names, *sms):
    return [code(sm, *names.split()) for sm in sms]


def wheel(**libraries):
    return hosts.wheel({f"p/{name}.so": library(*units) for name, units in libraries.items()})


def with_relocatable(linked, relocatable):
    return hosts.elf({".nv_fatbin": cuda.fatbin(*linked), "__nv_relfatbin": cuda.fatbin(*relocatable)})


def lost_on_a100(old, new):
    rows = [row for row in gpubin.diff(old, new).rows if (row.change, row.target) == ("gpu-lost", "8.0")]
    return [name for row in rows for loss in row.losses for name in loss["kernels"]]


def first_version(folder, source, **verdicts):
    gpubin.snapshot(source, folder / "base.json")
    stored = json.loads((folder / "base.json").read_text()) | {"version": 1}
    for each in stored["libraries"]:
        del each["unlinked"]
    for each in stored["loading"]:
        each["verdicts"] |= verdicts
    return save(folder, json.dumps(stored).encode(), "first.json")


BOTH, HOPPER = unit("a", 80, 90), unit("h", 90)
CASES = {
    "already partial": (wheel(x=[BOTH, HOPPER, unit("k", 80, 90)]), wheel(x=[BOTH, HOPPER, unit("k", 90)]), ["k"]),
    "filler": (wheel(x=[BOTH, unit(f"{EMPTY} k", 80, 90)]), wheel(x=[BOTH, unit(f"{EMPTY} k", 90)]), ["k"]),
    "one of two copies": (wheel(x=[BOTH, BOTH]), wheel(x=[BOTH, unit("a", 90)]), ["a"]),
    "a copy removed": (wheel(x=[BOTH, BOTH, unit("a", 90)]), wheel(x=[BOTH, unit("a", 90)]), []),
    "removed": (wheel(x=[BOTH, unit("k", 80)]), wheel(x=[BOTH]), []),
    "library removed": (wheel(x=[BOTH], y=[unit("k", 80)]), wheel(x=[BOTH]), []),
    "nothing left": (wheel(x=[BOTH], y=[unit("k", 80)]), wheel(x=[BOTH], y=[HOPPER]), ["k"]),
    "moved": (wheel(x=[BOTH], y=[HOPPER]), wheel(x=[unit("a", 90)], y=[HOPPER, unit("a", 80)]), []),
    "moved and broken": (wheel(x=[BOTH, unit("k", 80)], y=[BOTH]), wheel(x=[BOTH], y=[BOTH, unit("k", 90)]), ["k"]),
    "a namesake elsewhere": (wheel(x=[BOTH], y=[BOTH]), wheel(x=[BOTH], y=[unit("a", 90)]), ["a"]),
    "an alternative has it": (
        wheel(x_cuda118=[BOTH], x_cuda130=[BOTH]),
        wheel(x_cuda118=[BOTH], x_cuda130=[unit("a", 90)]),
        [],
    ),
    "alternative dropped": (
        wheel(x_cuda118=[BOTH], x_cuda130=[unit("a", 90)], y=[unit("k", 80)]),
        wheel(x_cuda130=[unit("a", 90)], y=[unit("k", 80)]),
        ["a"],
    ),
    "unused relocatable code dropped": (with_relocatable(unit("a", 90), BOTH), library(unit("a", 90)), []),
    "relocatable": (with_relocatable(BOTH, BOTH), with_relocatable(unit("a", 90), BOTH), ["a"]),
}


@pytest.mark.parametrize("name", CASES)
def test_the_kernels_that_stop_loading(tmp_path, name):
    old, new, expected = CASES[name]
    assert lost_on_a100(old, new) == lost_on_a100(first_version(tmp_path, old), new) == expected
    assert gpubin.diff(first_version(tmp_path, new), new).rows == ()


def test_verdicts_from_other_rules_are_no_change(tmp_path):
    source = library(BOTH, HOPPER)
    assert gpubin.diff(first_version(tmp_path, source, **{"8.0": "native", "9.0": "none"}), source).rows == ()


def test_version_1_catches_a_raised_floor(tmp_path):
    base = first_version(tmp_path, library([ptx(80, "7.8")]))
    assert gpubin.diff(base, library([ptx(80, "8.7")]), fail_on="driver,lost-gpu").failed == ("driver",)


def test_the_screen_names_the_library_and_its_kernels(tmp_path):
    old, new = (wheel(x=[BOTH, HOPPER, unit("k l m n", *sms)]) for sms in ((80, 90), (90,)))
    result = run("diff", *pair(tmp_path, old, new), "--fail-on", "lost-gpu")
    shown = " ".join(result.out.split())
    assert result.code == 1 and "Lost x.so, 4 kernels on A100" in shown and ": k, l, m, ..." in shown
