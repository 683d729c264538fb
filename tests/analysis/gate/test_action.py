"""The action's shell steps."""

import os
import subprocess
import sys

import pytest
import yaml

from tests.support import ROOT, tools
from tests.support.cli import save
from tests.support.gating import BASELINE, commands, wheel, wheel_name

STEPS = {step["id"]: step for step in yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"]}


def run_step(name, values, **variables):
    """As the runner does: expressions are replaced in `env`, and the script goes to a strict bash."""
    step = STEPS[name]
    assert "${{" not in step["run"]
    env = {key: values.get(text.strip("${ }"), "") for key, text in step["env"].items()}
    command = [tools.need("bash"), "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
    return subprocess.run(command, env=os.environ | env | variables, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("inputs", "status"),
    [
        ({}, 0),
        ({"inputs.paths": "  dist/*.whl\r\n\r\n-my $(wheel); 'x'.whl\r\n"}, 1),
        ({"inputs.config": "my $settings.toml", "inputs.paths": "dist"}, 3),
    ],
)
def test_the_action_runs_the_gate(project, inputs, status):
    project.configure('gpus = "h100"')
    project.build({wheel_name(): wheel(90), "-my $(wheel); 'x'.whl": wheel(80), "my $settings.toml": BASELINE.encode()})
    save(project.folder, b"raise SystemExit(9)", "msgspec.py")
    done = run_step("gate", inputs | {"steps.install.outputs.python": sys.executable}, GITHUB_STEP_SUMMARY="out.md")
    assert (done.returncode, done.stderr) == (status, "")
    assert len(commands(done.stdout)) == bool(status)
    assert "### Gate" in (project.folder / "out.md").read_text()


@pytest.mark.large
def test_the_action_installs_its_own_copy(project, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    places = {"RUNNER_TEMP": str(project.folder / "a b"), "GITHUB_ACTION_PATH": str(ROOT), "GITHUB_OUTPUT": "outputs"}
    done = run_step("install", {"steps.python.outputs.python-path": sys.executable}, **places)
    assert done.returncode == 0, done.stderr
    python = (project.folder / "outputs").read_text().strip().removeprefix("python=")
    project.configure('gpus = "h100"')
    assert run_step("gate", {"steps.install.outputs.python": python}).stdout.startswith("Gate passed")
