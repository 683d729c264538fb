"""The action's shell steps."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support import ROOT, tools
from tests.support.builders import hosts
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


@pytest.fixture
def moved_python(tmp_path):
    """As setup-python's is in a container: it needs a library from its `lib`, where the loader does not look."""
    prefix = tmp_path / "tool cache" / "x64"
    (prefix / "lib").mkdir(parents=True)
    for path in Path(sys.base_prefix, "lib").glob("*python*"):
        (prefix / "lib" / path.name).symlink_to(path)
    tools.output(tools.need("gcc"), "-shared", "-xc", os.devnull, "-o", prefix / "lib" / "libmoved.so")
    (prefix / "bin").mkdir()
    python = shutil.copy(os.path.realpath(sys.executable), prefix / "bin" / "python")
    tools.output(tools.need("patchelf"), "--add-needed", "libmoved.so", python)
    assert b"libmoved.so" in subprocess.run([python, "-V"], capture_output=True).stderr
    return str(python)


def install_and_run(project, python, source, **variables):
    """What reaches later steps of the job goes through GITHUB_ENV and GITHUB_PATH."""
    variables |= {"RUNNER_TEMP": str(project.folder / "a b"), "GITHUB_ACTION_PATH": str(source)}
    variables |= {"GITHUB_OUTPUT": "outputs", "GITHUB_ENV": "later", "GITHUB_PATH": "later"}
    done = run_step("install", {"steps.python.outputs.python-path": python}, **variables)
    assert done.returncode == 0, done.stderr
    outputs = (line.split("=", 1) for line in (project.folder / "outputs").read_text().splitlines())
    done = run_step("gate", {f"steps.install.outputs.{name}": value for name, value in outputs}, **variables)
    assert not (project.folder / "later").exists() and STEPS["python"]["with"]["update-environment"] is False
    return done.stdout + done.stderr


def test_the_action_starts_a_python_that_needs_its_library_path(project, moved_python):
    stand_in = {"gpubin/__main__.py": b"import os; print(os.environ['LD_LIBRARY_PATH'])"}
    stand_in["demo-1.0.dist-info/RECORD"] = b""
    source = save(project.folder, hosts.wheel(stand_in), "demo-1.0-py3-none-any.whl")
    seen = install_and_run(project, moved_python, source, LD_LIBRARY_PATH="/the/jobs/own", PYTHONPATH="")
    assert seen == f"{Path(moved_python).parents[1]}/lib:/the/jobs/own\n"


@pytest.mark.large
def test_the_action_installs_its_own_copy(project, moved_python):
    project.configure('gpus = "h100"')
    assert install_and_run(project, moved_python, ROOT, PYTHONPATH="").startswith("Gate passed")
