"""Completion, as bash runs it, and the overview of commands."""

import os
import sys
from pathlib import Path

import pytest

from tests.support import tools
from tests.support.cli import run

ASK = """
eval "$(gpubin completion bash)"
COMP_LINE=$1 COMP_POINT=${#1} COMP_TYPE=9
$(complete -p gpubin | sed 's/.*-F \\([^ ]*\\).*/\\1/') gpubin
printf '%s\\n' "${COMPREPLY[@]}"
"""


@pytest.fixture
def offered(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    (tmp_path / "some.whl").touch()
    return lambda line: sorted(tools.output(tools.need("bash"), "-c", ASK, "bash", line, cwd=tmp_path).split())


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("gpubin pr", ["precompile", "prune"]),
        ("gpubin prune --in", ["--in-place"]),
        ("gpubin check --gpu rtx3090t", ["rtx3090ti"]),
        ("gpubin prune a --for t4,mi300", ["t4,mi300a", "t4,mi300x"]),
        ("gpubin check so", ["some.whl"]),
        ("gpubin list --format cs", ["csv"]),
    ],
)
def test_bash_completes(offered, line, expected):
    assert offered(line) == expected


def test_every_offered_gpu_is_known(offered, tmp_path):
    names = [name for name in offered("gpubin check --gpu ") if name != "local"]
    assert len(names) > 100
    assert run("check", tmp_path, "--gpu", ",".join(names)).code != 2


def test_the_overview_leads_with_what_a_newcomer_wants():
    listed = [line.split()[0] for line in run("--help").out.splitlines() if line.startswith("  ")]
    assert {"check", "find", "prune", "precompile"} < set(listed[1:6])
