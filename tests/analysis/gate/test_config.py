"""Finding and reading the gate's settings."""

import pytest

import gpubin
from tests.support.cli import run, save
from tests.support.gating import judged, wheel, wheel_name

FAILS_ON_T4 = 'paths = ["dist/*.whl"]\n# Café\ngpus = ["t4"]\n'
FAILED = 1, {(wheel_name(), "load"): "fail"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('gpu = ["a100"]', "pyproject.toml:3: unknown key 'gpu'; did you mean 'gpus'?"),
        ('max_download = "1GB"', "did you mean 'max-download'?"),
        ('gpus = "a100"\nzzz = 1\nfailon = 1', "pyproject.toml:5: unknown key 'failon'; did you mean 'fail-on'?"),
        ('gpus = "a100"\nstrict = "yes"', "pyproject.toml:4: strict has the wrong type"),
        ("gpus = [true]", "gpus has the wrong type"),
        ("max-download = true", "max-download has the wrong type"),
        ("gpus = []", "gpus: no GPU was named"),
        ('gpus = "h1000x"', "pyproject.toml:3: gpus: "),
        ('gpus = "a100"\nrequire = "fast"', "require: must be native, jit or partial"),
        ('max-download = "big"', "max-download: 'big' is not a size"),
        ('baseline = "b"\nfail-on = "spils"', "fail-on: unknown rule 'spils'"),
        ('baseline = ""', "baseline: is empty"),
        ('expect = "8.0"\ndriver = 570', "driver does nothing without gpus"),
        ('gpus = "a100"\nfail-on = "spills"', "fail-on does nothing without baseline"),
        ("", "nothing is configured"),
        ('baseline = "b"\nfail-on = []', "nothing is configured"),
        ("gpus = [a100]", "not valid TOML: Invalid value (at line 3"),
    ],
)
def test_a_mistake_is_named(project, keys, message):
    project.configure(keys)
    result = run("gate")
    assert (result.code, result.out) == (2, "")
    assert message in result.err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "nothing is configured"),
        ('[project]\nname = "x"', "there is no [tool.gpubin]"),
        ('[tool.gpubn]\ngpus = "a100"', "[tool.gpubn]"),
        ('gpus = "t4"\n[tool.gpubin]\nexpect = "8.0"', "gpus is outside [tool.gpubin]"),
        ('[tool.gpubin]\ngpus = "a100"', "nothing to judge"),
        ('[tool.gpubin]\ngpus = "a100"\npaths = ["dist/*.whl", "out/*.whl"]', "matches 'out/*.whl'"),
    ],
)
def test_nothing_to_go_by(project, text, message):
    if text:
        save(project.folder, text.encode(), "pyproject.toml")
    result = run("gate")
    assert result.code == 2 and message in result.err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("ending", ["\r\n", "\r"])
def test_as_editors_save_it(project, encoding, ending):
    save(project.folder, FAILS_ON_T4.replace("\n", ending).encode(encoding), "gpubin.toml")
    assert judged() == FAILED


def test_paths_are_relative_to_the_file_and_arguments_to_the_current_folder(project, monkeypatch):
    home = project.folder / "a [b]"
    save(home, wheel(75), wheel_name())
    save(home, (FAILS_ON_T4 + 'baseline = "base.json"').encode(), "other.toml")
    assert judged("--config", "a [b]/other.toml", "--update") == (0, {})
    assert (home / "base.json").exists()
    assert judged("--config", "a [b]/other.toml", "dist/*.whl")[1][wheel_name(), "load"] == "fail"
    assert run("gate", "--config", "a [b]/other.toml", "absent/*.whl").code == 2

    project.configure('gpus = "t4"')
    monkeypatch.chdir(home)
    assert judged() == (1, {(f"../{wheel_name()}", "load"): "fail"})
    (home / ".git").mkdir()
    assert run("gate").code == 2


def test_settings_that_are_passed_over_are_named(project):
    project.configure('gpus = "a100"')
    save(project.folder, FAILS_ON_T4.encode(), "gpubin.toml")
    result = gpubin.gate()
    assert (result.verdict, result.config) == ("fail", "gpubin.toml")
    assert "pyproject.toml is not used" in result.warnings[0]
