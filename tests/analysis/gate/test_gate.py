"""The gate's tests, and its one verdict."""

import io
import subprocess
import sys
from collections import Counter

import pytest

import gpubin
from gpubin.archives.zip import read as zip_read
from tests.support import checking
from tests.support.builders import amd, cuda, hosts
from tests.support.cli import run
from tests.support.gating import BASELINE, damaged_library, judged, wheel, wheel_name

NAME = wheel_name()
CUDA_12_8_PTX = checking.library([checking.ptx(80, "8.7")])


@pytest.mark.parametrize(
    ("library", "keys", "failing"),
    [
        (cuda.library(80, 90), 'gpus = ["a100", 9.0]\nexpect = "8.0;9.0"\nmax-download = "1MB"', None),
        (cuda.library(80), 'gpus = ["a100", "h100"]', "load"),
        (cuda.library(80, 90), 'expect = "8.0;9.0+PTX"', "expect"),
        (cuda.library(80), "max-download = 100", "size"),
        (CUDA_12_8_PTX, 'gpus = "h100"\ndriver = 570', None),
        (CUDA_12_8_PTX, 'gpus = "h100"\ndriver = 550', "load"),
        (CUDA_12_8_PTX, 'gpus = "h100"\ncuda = 12.10', None),
        (CUDA_12_8_PTX, 'gpus = "h100"\ncuda = 12.1', "load"),
        (CUDA_12_8_PTX, 'gpus = "h100"\nrequire = "Native"', "load"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_key_decides(project, library, keys, failing):
    project.build({NAME: wheel(libdemo=library)})
    project.configure(keys)
    assert judged() == ((1, {(NAME, failing): "fail"}) if failing else (0, {}))


def test_rocm(project):
    bundle = amd.bundle((amd.entry_id("gfx942"), amd.code_object("gfx942")))
    project.build({NAME: wheel(libdemo=hosts.elf({".hip_fatbin": amd.ccob(bundle, 3)}))})
    for release, status in ("7.1", 0), ("6.0", 1):
        project.configure(f'gpus = "mi300x"\nrocm = {release}')
        assert judged()[0] == status


def test_strict_counts_an_alternative_build(project):
    old, new = (checking.library([checking.code(sm, toolkit=toolkit)]) for sm, toolkit in ((75, 118), (90, 124)))
    project.build({NAME: hosts.wheel({"demo/libk_cuda118.so": old, "demo/libk_cuda124.so": new})})
    project.configure('gpus = "h100"')
    assert "not counted: 1 alternative" in gpubin.gate().rows[0].reason
    project.configure('gpus = "h100"\nstrict = true')
    assert judged()[0] == 1


def test_the_budget_is_for_each_wheel_and_exact(project):
    data = wheel(80)
    project.build({NAME: data, wheel_name("cp312"): data})
    for budget, status in (len(data), 0), (len(data) - 1, 1):
        project.configure(f"max-download = {budget}")
        assert judged()[0] == status


def test_files_outside_a_package_are_judged_together(project):
    project.build({"dist/libgpu.so": cuda.library(80), "dist/libcpu.so": hosts.elf({".text": bytes(8)})})
    project.configure('gpus = "a100"')
    assert judged() == (0, {})


def test_each_wheel_is_unpacked_once(project, monkeypatch):
    project.configure(f'gpus = "h100"\nexpect = "9.0"\nignore = ["libold*", "idle"]\n{BASELINE}')
    files = {wheel_name(python): wheel(80, 90, libold=cuda.library(75)) for python in ("cp311", "cp312")}
    project.accept(files)
    project.configure(f'gpus = "h100"\nexpect = "9.0"\nignore = ["libold*", "idle"]\nmax-download = 1\n{BASELINE}')
    opened, open_member = Counter(), zip_read.open_member

    def counting(span, info, location):
        opened[location.path] += 1
        return open_member(span, info, location)

    monkeypatch.setattr(zip_read, "open_member", counting)
    assert run("gate", "--format", "github").code == 1
    assert opened.keys() >= {f"{name}!demo/{library}.so" for name in files for library in ("libdemo", "libold")}
    assert set(opened.values()) == {1}


@pytest.mark.parametrize("keys", ['gpus = "a100"', 'expect = "8.0"', BASELINE])
def test_damage_never_passes(project, keys):
    project.configure(BASELINE)
    project.accept({NAME: wheel(80, libother=cuda.library(80))})
    project.configure(keys)
    project.build({NAME: wheel(80, libother=damaged_library())})
    status, verdicts = judged()
    assert (status, verdicts[NAME, "read"]) == (3, "unknown")


def test_damage_beyond_the_sample_of_check_shows(project, monkeypatch):
    monkeypatch.setattr("gpubin.loading.samples._SAMPLE_BYTES", 0)
    broken = cuda.entry(sm=75, codec="zstd", stored=b"not zstd at all!", decoded=1 << 20)
    project.build({NAME: wheel(libdemo=checking.library([checking.code(80), broken]))})
    for keys, status in ("", 3), ("verify = false", 0):
        project.configure(f'gpus = "a100"\n{keys}')
        assert judged()[0] == status


@pytest.mark.parametrize("data", [wheel(80)[:-40], hosts.wheel({"demo/a.py": b""})], ids=["cut short", "no GPU code"])
def test_a_small_download_is_not_enough(project, data):
    project.build({NAME: data})
    project.configure('max-download = "1GB"')
    assert judged() == (3, {(NAME, "read"): "unknown"})
    assert run("gate").out.startswith("Gate cannot judge")


def test_a_failure_outranks_a_doubt(project):
    project.configure(f'gpus = "t4"\n{BASELINE}')
    assert judged() == (1, {(NAME, "load"): "fail", (NAME, "baseline"): "unknown"})


def test_only_the_globs_that_waive_nothing_are_named(project):
    two_kernels = checking.library([checking.code(80)], [checking.code(75, "left", "right")])
    files = {NAME: wheel(80, libfine=cuda.library(80)), wheel_name("cp312"): wheel(80, libold=cuda.library(75))}
    project.build(files | {wheel_name("cp313"): wheel(libdemo=two_kernels)})
    globs = '["libold*,libtypo*", "*old.so", "libfine*", "left", "right"]'
    project.configure(f'gpus = "a100"\nstrict = true\nignore = {globs}')
    result = gpubin.gate()
    assert result.passed
    assert result.warnings == tuple(f"pyproject.toml:5: ignore: '{x}' waives nothing" for x in ("libtypo*", "libfine*"))
    assert "libtypo*" in run("gate").out


@pytest.mark.parametrize("worse", [cuda.library(80), damaged_library()], ids=["lost", "damaged"])
def test_an_ignored_library_is_not_compared(project, worse):
    project.configure(f'{BASELINE}ignore = "libextra*"')
    project.accept({NAME: wheel(80, 90, libextra=checking.library([checking.code(80, "k"), checking.code(90, "k")]))})
    project.build({NAME: wheel(80, 90, libextra=worse)})
    result = gpubin.gate()
    assert (result.passed, result.warnings) == (True, ())
    project.configure(BASELINE)
    assert not gpubin.gate().passed


def test_ignoring_everything_is_no_pass(project):
    project.configure(BASELINE)
    project.accept({NAME: wheel(80)})
    project.configure(f'gpus = "h100"\n{BASELINE}ignore = "*"')
    assert judged() == (3, {(NAME, "load"): "unknown", (NAME, "baseline"): "unknown"})


def test_a_stream(project):
    project.configure('gpus = "t4"')
    assert gpubin.gate([io.BytesIO(wheel(75))]).passed
    done = subprocess.run([sys.executable, "-m", "gpubin", "gate", "-"], input=wheel(80), capture_output=True)
    assert done.returncode == 1 and b"none on t4" in done.stdout
