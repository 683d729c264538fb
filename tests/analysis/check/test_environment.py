"""The folders that `check` reads when it is given none."""

import os
import sys
import venv

import pytest

from gpubin.analysis.check.environment import active_environment
from gpubin.errors import UsageError
from tests.support.checking import tree


@pytest.fixture
def activate(monkeypatch):
    def change(*path, **variables):
        for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
            monkeypatch.setenv(name, str(variables.get(name, "")))
        monkeypatch.setenv("PATH", os.pathsep.join(str(each / "bin") for each in path))
        return active_environment()

    return change


def test_the_one_that_was_activated_last(tmp_path, activate):
    virtual, conda = tmp_path / "v", tree(tmp_path / "c", {"conda-meta/history": b"", "bin/python": b""})
    venv.create(virtual, symlinks=True)
    (conda / "bin/python").chmod(0o755)
    assert activate(virtual, conda, VIRTUAL_ENV=virtual, CONDA_PREFIX=conda) == [str(virtual)]
    assert activate(conda, virtual, VIRTUAL_ENV=virtual, CONDA_PREFIX=conda) == [str(conda)]


def test_a_venv_that_sees_condas_base_but_not_its_other_environments(tmp_path, activate):
    conda = tree(tmp_path / "c", dict.fromkeys(["conda-meta/history", "lib/x", "pkgs/x", "envs/x"], b""))
    settings = f"home = {conda}/bin\r\ninclude-system-site-packages = true\r\n"
    virtual = tree(tmp_path / "v", {"pyvenv.cfg": settings.encode()})
    assert activate(VIRTUAL_ENV=virtual) == [str(virtual), str(conda / "conda-meta"), str(conda / "lib")]


def test_the_python_on_the_path(tmp_path, activate):
    venv.create(tmp_path, symlinks=True)
    found = {os.path.realpath(each) for each in activate(tmp_path, VIRTUAL_ENV=tmp_path / "deleted")}
    assert found == {str(tmp_path / "lib/python{}.{}/site-packages".format(*sys.version_info))}


def test_a_system_prefix_is_not_read_whole(tmp_path, activate):
    tree(tmp_path, {"lib/python3/dist-packages/x": b"", "share/x": b""})
    assert activate(VIRTUAL_ENV=tmp_path) == [str(tmp_path / "lib/python3/dist-packages")]


def test_no_environment(tmp_path, activate):
    with pytest.raises(UsageError, match="activate one"):
        activate(tmp_path)
