"""A GPU is lost when a kernel stops loading on it."""

import json

import pytest

import gpubin
from tests.support.builders import cuda, hosts
from tests.support.builders.raw import patch
from tests.support.checking import code, cubin, library, ptx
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


def first_version(folder, source, version=1, **verdicts):
    """A snapshot with no more than an earlier version held. It marks no code as relocatable."""
    gpubin.snapshot(source, folder / "base.json")
    stored = json.loads((folder / "base.json").read_text()) | {"version": version}
    for place, own in enumerate(stored["libraries"]):
        kept = {key: own[key] for key in ("name", "targets", "ptx_version")}
        stored["libraries"][place] = kept | {"kernels": [line[:2] for line in own["kernels"]]}
    for own in stored["loading"]:
        own["verdicts"] |= verdicts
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
    assert lost_on_a100(old, new) == expected
    first = first_version(tmp_path, old)
    assert lost_on_a100(first, new) == expected
    # Version 1 does not say whether the image that went had a container to itself.
    assert gpubin.diff(first, new, fail_on="lost-gpu").undecided == ("lost-gpu",) * (name == "a copy removed")
    assert gpubin.diff(first_version(tmp_path, new), new).rows == ()


def test_containers_that_share_a_kernel_do_not_stand_in_for_each_other(tmp_path):
    old, new = library(BOTH, unit("a", 80)), library(unit("a", 90), unit("a", 80))
    assert lost_on_a100(old, new) == ["a"]
    gpubin.snapshot(old, tmp_path / "now.json")
    assert lost_on_a100(tmp_path / "now.json", new) == ["a"]


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_snapshot_cannot_tell_that_from_a_container_that_went(tmp_path, version):
    new = save(tmp_path, library(unit("a", 90), unit("a", 80)), "new.so")
    lossy, harmless = library(BOTH, unit("a", 80)), library(unit("a", 90), unit("a", 80), unit("a", 80))
    assert (lost_on_a100(lossy, new), lost_on_a100(harmless, new)) == (["a"], [])
    for old in (lossy, harmless):
        result = run("diff", first_version(tmp_path, old, version), new, "--fail-on", "lost-gpu")
        assert result.code == 3 and "cannot judge lost-gpu" in result.err


def test_an_older_snapshot_does_not_take_an_odd_container_that_went_for_a_loss(tmp_path):
    staying = [unit("a", 80, 90), unit("a", 90)]
    base = first_version(tmp_path, library(*staying, unit("a", 75, 80)), 2)
    rows = [row for row in gpubin.diff(base, library(*staying)).rows if row.target == "8.0"]
    assert [(row.regressions, row.undecided) for row in rows] == [((), ("lost-gpu",))]


@pytest.mark.parametrize(
    "source",
    [
        cuda.fatbin(cuda.entry(patch(cubin(80), 16, "<H", 1), 80)),
        library([cuda.entry(cuda.cubin(80, []) + bytes(20_000), 80)]),
    ],
    ids=["relocatable outside a section", "large and empty"],
)
def test_version_2_equals_a_build_that_it_described_otherwise(tmp_path, source):
    assert gpubin.diff(first_version(tmp_path, source, 2), source).rows == ()


def test_an_older_snapshot_decides_when_every_container_still_loads(tmp_path):
    base = first_version(tmp_path, library(unit("a", 80, 86), unit("a", 80, 86)), 2)
    result = gpubin.diff(base, library(unit("a", 80), unit("a", 80)), fail_on="lost-gpu")
    assert result.failed == result.undecided == ()


def test_a_set_that_is_left_with_one_file(tmp_path):
    files = {"p/k/a.sm_80.cubin": cubin(80), "p/k/b.sm_90.cubin": cubin(90), "p/x.so": library(unit("x", 80, 90))}
    left = {name: data for name, data in files.items() if "sm_80" not in name}
    assert lost_on_a100(hosts.wheel(files), hosts.wheel(left)) == ["add_one"]


def test_verdicts_from_other_rules_are_no_change(tmp_path):
    source = library(BOTH, HOPPER)
    assert gpubin.diff(first_version(tmp_path, source, **{"8.0": "native", "9.0": "none"}), source).rows == ()


def test_version_1_catches_a_raised_floor(tmp_path):
    base = first_version(tmp_path, library([ptx(80, "7.8")]))
    assert gpubin.diff(base, library([ptx(80, "8.7")], rodata=b"new" * 99), fail_on="driver,lost-gpu").failed == (
        "driver",
    )


def test_version_1_may_have_missed_the_code_that_sets_the_floor(tmp_path):
    source = library([ptx(80, "8.7")])
    base = first_version(tmp_path, source)
    base.write_text(base.read_text().replace(": 570", ": 520"))
    result = gpubin.diff(base, source, fail_on="driver")
    assert (result.failed, result.undecided) == ((), ("driver",))


def test_the_screen_names_the_library_and_its_kernels(tmp_path):
    old, new = (wheel(x=[BOTH, HOPPER, unit("k l m n", *sms)]) for sms in ((80, 90), (90,)))
    result = run("diff", *pair(tmp_path, old, new), "--fail-on", "lost-gpu")
    shown = " ".join(result.out.split())
    assert result.code == 1 and "Lost x.so, 4 kernels on A100" in shown and ": k, l, m, ..." in shown
