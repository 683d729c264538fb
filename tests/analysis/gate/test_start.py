"""`gate --init`: first settings and a baseline from the wheels as they are."""

import os
import tomllib

import pytest

import gpubin
from tests.support.builders import amd, cuda, hosts
from tests.support.cli import run, save
from tests.support.environments import Environment, shared
from tests.support.gating import damaged_library, judged, wheel, wheel_name

PROJECT = '# Ours, café.\n[project]\nname = "demo"\n\n[tool.other]\npaths = [ "a" ,"b" ]  # odd, and kept'


def written(project, name="gpubin.toml"):
    return tomllib.loads((project.folder / name).read_bytes().decode("utf-8-sig"))


def files(project):
    return {path: path.read_bytes() for path in project.folder.rglob("*") if path.is_file()}


def test_one_command_starts_a_gate_that_passes_and_then_guards_the_next_release(project):
    project.build({wheel_name("cp311"): wheel(75, 80, 90), wheel_name("cp312"): wheel(80, 90)})
    result = run("gate", "--init")
    assert result.code == 0 and 'paths = ["dist/*.whl"]' in result.out
    assert written(project)["gpus"] == ["A100", "RTX 3090", "RTX 4090", "H100"]
    assert judged() == (0, {})
    project.build({wheel_name("cp311", "2.0"): wheel(80, 90), wheel_name("cp312", "2.0"): wheel(80, 90)})
    assert judged() == (1, {(wheel_name("cp311", "2.0"), "baseline"): "fail"})


@pytest.mark.parametrize(
    "data",
    [PROJECT.encode(), f"{PROJECT}\n".encode(), f"{PROJECT}\n".replace("\n", "\r\n").encode("utf-8-sig"), b""],
)
def test_the_rest_of_a_pyproject_stays_as_it_is(project, data, monkeypatch):
    real = save(project.folder, data, "shared/settings")
    real.chmod(0o640)
    (project.folder / "pyproject.toml").symlink_to(real)
    monkeypatch.chdir("dist")
    assert gpubin.gate(init=True).passed
    after, document = real.read_bytes(), written(project, "pyproject.toml")
    assert after.startswith(data) and real.stat().st_mode & 0o777 == 0o640
    assert after.count(b"\r\n") == (after.count(b"\n") if b"\r" in data else 0)
    assert document["tool"].pop("gpubin")["paths"] == ["dist/*.whl"]
    assert document == {"tool": {}} | tomllib.loads(data.decode("utf-8-sig"))
    assert os.path.exists("../gpu-baseline.json") and judged() == (0, {})


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([wheel_name("cp311"), wheel_name("cp312"), "dist/other-1-py3-none-any.whl"], ["dist/*.whl"]),
        ([wheel_name("cp311"), wheel_name("cp312")], ["dist/demo-*.whl"]),
        ([wheel_name("cp312")], ["dist/demo-*-cp312-cp312-manylinux_2_28_x86_64.whl"]),
        (["dist/d*.whl", 'dist/lib "é".so'], ["dist/d*.whl", 'dist/lib "é".so']),
    ],
)
def test_the_paths_outlive_a_version_and_match_no_other_wheel(project, given, expected):
    wheels = dict.fromkeys([wheel_name("cp311"), wheel_name("cp312"), "dist/other-1-py3-none-any.whl"], wheel(80))
    project.build(wheels | {'dist/lib "é".so': cuda.library(80)})
    assert run("gate", "--init", *given).code == 0
    assert written(project)["paths"] == expected


def test_wheels_with_no_gpu_in_common_get_a_baseline_alone(project):
    project.build({wheel_name("cp311"): wheel(75), wheel_name("cp312"): wheel(90)})
    assert run("gate", "--init").code == 0
    assert "gpus" not in written(project) and judged() == (0, {})


@pytest.mark.parametrize(
    ("name", "data", "code", "said"),
    [
        ("pyproject.toml", b"[tool.gpubin]\n", 2, "has settings already"),
        ("gpubin.toml", b'gpus = "t4"', 2, "has settings already"),
        ("pyproject.toml", b"[project", 2, "pyproject.toml: not valid TOML"),
        ("pyproject.toml", b"tool = {a = 1}", 2, "pyproject.toml: not valid TOML"),
        ("pyproject.toml", PROJECT.encode("utf-16"), 2, "not in UTF-8"),
        ("gpu-baseline.json", b"", 2, "gpu-baseline.json exists"),
        (wheel_name("cp312"), hosts.wheel({"demo/a.py": b""}), 3, "no GPU code"),
        (wheel_name("cp312"), wheel(80, libbad=damaged_library()), 3, "must be read in full"),
    ],
    ids=range(8),
)
def test_nothing_is_written_unless_all_is(project, name, data, code, said):
    save(project.folder, data, name)
    before, result = files(project), run("gate", "--init")
    assert (result.code, files(project)) == (code, before) and said in result.out + result.err


def test_with_no_wheel_or_no_settings_it_says_what_to_do(project):
    assert "gpubin gate --init" in run("gate").err
    project.build({})
    result = run("gate", "--init")
    assert result.code == 2 and "there is no wheel" in result.err and not files(project)


def test_a_gpu_whose_code_loads_in_a_package_that_fails_is_left_out(project):
    needy = shared(takes={"libamdhip64.so.99": ["launch"]}, gpu=(".hip_fatbin", amd.bundle("gfx942")), module="b")
    environment = Environment(project.folder).install("a", {"a/__init__.py": "", "a/liba.so": cuda.library(90)})
    environment.install("b", {"b/__init__.py": "from . import b", "b/b.so": needy})
    assert "MI300X" in run("summary", "env").out
    assert run("gate", "--init", "env").code == 0
    assert written(project)["gpus"] == ["H100"]


@pytest.mark.parametrize("given", [[], [wheel_name(version="2.0")]])
def test_an_older_release_beside_the_wheel_is_refused(project, given):
    save(project.folder, wheel(80), wheel_name(version="2.0"))
    before, result = files(project), run("gate", "--init", *given)
    assert (result.code, files(project)) == (2, before) and "two releases of one package" in result.err


def test_a_local_version_tells_two_wheels_of_one_release_apart(project):
    project.build({wheel_name(version=f"1.0+cu{release}"): wheel(80) for release in (126, 130)})
    assert run("gate", "--init", wheel_name(version="1.0+cu126")).code == 0
    assert written(project)["paths"] == [wheel_name(version="*+cu126")]
    assert "there is no folder ci" in run("gate", "--init", "--config", "ci/gate.toml").err
