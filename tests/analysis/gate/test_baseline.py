"""Writing the baseline, and comparing each wheel with its own part of it."""

import json
import os

import pytest

import gpubin
from tests.support.builders import cuda, hosts
from tests.support.cli import run
from tests.support.gating import BASELINE, damaged_library, judged, wheel, wheel_name

RULES = f'{BASELINE}fail-on = ["lost-gpu", "size:+2%"]'
SMALL, LARGE = wheel(80), wheel(80, 90, 100)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ([wheel_name("cp311"), wheel_name("cp312")], [wheel_name("cp311", "2.0rc1"), wheel_name("cp312", "2.0rc1")]),
        (
            [wheel_name(version=f"1.0.dev3+g12ab34c.d20250101.cu{n}") for n in (121, 124)],
            [wheel_name(version=f"1.1+cu{n}") for n in (121, 124)],
        ),
        (
            [wheel_name(version=f"1.0+cu12torch2.{n}") for n in (4, 5)],
            [wheel_name(version=f"1.1+cu12torch2.{n}", platform="manylinux_2_34_x86_64") for n in (4, 5)],
        ),
        (
            [wheel_name(version=f"1.0+{platform}torch2.4") for platform in ("cu124", "rocm6")],
            [wheel_name(version=f"1.1+{platform}torch2.5") for platform in ("cu124", "rocm6")],
        ),
        (
            [wheel_name(python, "1.0+cu121") for python in ("cp311", "cp312")],
            [wheel_name(python, "1.1+cu124") for python in ("cp311", "cp312")],
        ),
        (
            [wheel_name(platform=f"manylinux2014_{cpu}.manylinux_2_17_{cpu}") for cpu in ("x86_64", "aarch64")],
            [wheel_name(version="2", platform=f"manylinux_2_28_{cpu}") for cpu in ("x86_64", "aarch64")],
        ),
        (
            [f"dist/k-1.0-py{n}h0123abc_0.conda" for n in (311, 312)],
            [f"dist/k-1.1-py{n}hfedc987_2.conda" for n in (311, 312)],
        ),
    ],
    ids=["python", "cuda", "torch", "new torch", "new cuda", "platform", "conda"],
)
def test_each_wheel_has_its_own_part(project, old, new):
    project.configure(RULES)
    project.accept(dict(zip(old, (SMALL, LARGE), strict=True)))
    project.build(dict(zip(new, (SMALL, LARGE), strict=True)))
    assert judged() == judged("dist") == (0, {})
    # Together they have the same code and size as before.
    project.build(dict(zip(new, (LARGE, SMALL), strict=True)))
    assert [row.detail.failed for name in new for row in gpubin.gate(name).rows] == [("size:+2%",), ("lost-gpu",)]


def test_wheels_of_one_name_go_by_their_folders(project):
    project.configure(RULES)
    names = [f"{folder}/demo-1.0-py3-none-any.whl" for folder in ("cu12", "cu13")]
    project.build(dict(zip(names, (SMALL, LARGE), strict=True)))
    assert judged(*names, "--update") == judged(*names) == (0, {})
    project.build({names[1]: SMALL})
    assert judged(*names) == (1, {(names[1], "baseline"): "fail"})


def test_a_new_wheel_is_not_compared_with_a_stranger(project):
    project.configure(RULES)
    project.accept({wheel_name("cp310"): SMALL, wheel_name("cp311"): SMALL})
    project.build({wheel_name("cp311"): SMALL, wheel_name("cp312"): SMALL})
    assert judged() == (3, {(wheel_name("cp312"), "baseline"): "unknown"})
    [warning] = gpubin.gate().warnings
    assert "cp310" in warning
    [warning] = gpubin.gate(update=True).warnings
    assert "no longer" in warning and "cp310" in warning


def test_a_baseline_of_one_wheel_serves_its_siblings_only(project):
    project.configure(BASELINE)
    project.accept({wheel_name(): LARGE})
    other = "dist/other-1.0-py3-none-any.whl"
    project.build({wheel_name(): LARGE, wheel_name("cp312"): SMALL, other: hosts.wheel({"o/o.so": cuda.library(80)})})
    assert judged() == (1, {(wheel_name("cp312"), "baseline"): "fail", (other, "baseline"): "unknown"})


@pytest.mark.parametrize("count", [1, 2, 3])
def test_the_baseline_is_a_snapshot(project, count):
    files = dict([(wheel_name(), SMALL), (wheel_name("cp312"), LARGE), ("dist/a.so", cuda.library(75))][:count])
    project.configure(f'{BASELINE}fail-on = ["lost-gpu", "size"]')
    project.accept(files)
    gpubin.snapshot(list(files), "snapshot.json")
    assert (project.folder / "base.json").read_bytes() == (project.folder / "snapshot.json").read_bytes()
    assert judged() == (0, {})


def test_a_snapshot_without_the_size_of_each_wheel(project):
    project.build({wheel_name(): SMALL, wheel_name("cp312"): LARGE})
    gpubin.snapshot("dist", "base.json")
    assert "packages" not in json.loads((project.folder / "base.json").read_text())
    project.configure(RULES)
    project.build({wheel_name("cp311", "2"): SMALL, wheel_name("cp312", "2"): SMALL})
    results = [(row.verdict, row.detail.failed, row.detail.undecided) for row in gpubin.gate().rows]
    assert results == [("unknown", (), ("size:+2%",)), ("fail", ("lost-gpu",), ("size:+2%",))]


def test_spills_that_are_not_recorded(project):
    def built(code):
        function = cuda.Function(stack=64, code=code)
        return {
            wheel_name(): wheel(libdemo=hosts.elf({".nv_fatbin": cuda.fatbin(cuda.entry(cuda.cubin(80, [function])))}))
        }

    project.configure(f'{BASELINE}fail-on = "spills"')
    project.accept(built(bytes(16)))
    project.build(built(bytes(32)))
    result = run("gate")
    assert result.code == 3 and "cannot judge spills" in result.out


@pytest.mark.parametrize(
    "spoil", [None, lambda data: data[:200], lambda data: b"<<<<<<< HEAD\n" + data, lambda _: b""], ids=[*"abcd"]
)
def test_a_missing_or_damaged_baseline_is_no_pass_and_can_be_written_again(project, spoil):
    project.configure(BASELINE)
    path = project.folder / "base.json"
    if spoil:
        project.accept({wheel_name(): SMALL})
        path.write_bytes(spoil(path.read_bytes()))
    assert judged() == (3, {(wheel_name(), "baseline"): "unknown"})
    assert "--update" in run("gate").out
    assert judged("--update") == judged() == (0, {})


@pytest.mark.parametrize(
    "bad", [wheel(80, libother=damaged_library()), LARGE[:-40], hosts.wheel({})], ids=["damaged", "cut", "empty"]
)
def test_one_bad_input_leaves_the_baseline_as_it_was(project, bad):
    project.configure(BASELINE)
    project.accept({wheel_name(): SMALL})
    before = (project.folder / "base.json").read_bytes()
    project.build({wheel_name(): LARGE, wheel_name("cp312"): bad})
    result = run("gate", "--update")
    assert result.code == 3 and "not written" in result.out
    assert (project.folder / "base.json").read_bytes() == before


def test_a_snapshot_of_damaged_input_is_no_pass(project):
    project.build({wheel_name(): wheel(80, libother=damaged_library())})
    gpubin.snapshot(wheel_name(), "base.json")
    project.configure(BASELINE)
    project.build({wheel_name(): SMALL})
    [row] = gpubin.gate().rows
    assert row.verdict == "unknown" and "libother.so" in row.reason


def test_a_failed_write_leaves_the_baseline_as_it_was(project, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    project.configure(BASELINE)
    project.accept({wheel_name(): SMALL})
    before = {path: path.read_bytes() for path in project.folder.iterdir() if path.is_file()}
    project.build({wheel_name(): LARGE})
    monkeypatch.setattr(os, "fsync", full)
    assert run("gate", "--update").code == 2
    assert {path: path.read_bytes() for path in project.folder.iterdir() if path.is_file()} == before


@pytest.mark.parametrize("target", ["pyproject.toml", wheel_name()])
def test_update_replaces_no_other_kind_of_file(project, target):
    project.configure(f'baseline = "{target}"')
    before = (project.folder / target).read_bytes()
    assert run("gate", "--update").code == 2
    assert (project.folder / target).read_bytes() == before


def test_update_accepts_a_regression_but_no_other_failure(project):
    project.configure(f'{BASELINE}gpus = "a100"\nmax-download = 1')
    project.build({wheel_name(): LARGE})
    assert run("gate", "--update").code == 1
    project.build({wheel_name(): SMALL})
    result = run("gate", "--update")
    assert result.code == 1 and "which accepts lost-gpu; worse: H100" in result.out
    assert judged() == (1, {(wheel_name(), "size"): "fail"})


def test_update_does_not_record_a_build_that_fails_to_load(project):
    project.configure(f'{BASELINE}gpus = "h100"')
    project.accept({wheel_name(): LARGE})
    before = (project.folder / "base.json").read_bytes()
    project.build({wheel_name(): SMALL})
    result = run("gate", "--update")
    assert result.code == 1 and "not written, since every input must pass the load test" in result.out
    assert (project.folder / "base.json").read_bytes() == before
