"""`--pid`, on a child process that maps one of two libraries."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.builders import cuda
from tests.support.cli import pick, report, rows, run, save
from tests.support.scanning import table

CHILD = """
import mmap, sys
file = open(sys.argv[1])
held = [mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ | more) for more in (mmap.PROT_EXEC, 0)]
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def library(tmp_path):
    save(tmp_path, cuda.library(90), "unused.so")
    return save(tmp_path, cuda.library(75), "a library.so")


@pytest.fixture
def pid(library):
    with subprocess.Popen(
        [sys.executable, "-Sc", CHILD, library], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        assert child.stdout.readline()
        yield child.pid


def test_only_mapped_files_are_read_and_each_once(pid, library):
    assert rows("list", "--pid", pid) == rows("list", "--pid", pid, library) == rows("list", library)
    assert [run("check", "--pid", pid, "--gpu", gpu).code for gpu in ("t4", "h100")] == [0, 1]


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_deleted_file_is_read_as_mapped_or_is_a_problem(pid, library, is_replaced, tmp_path):
    library.unlink()
    if is_replaced:
        library.write_bytes(cuda.library(90))
    code, listed, problems = report("list", "--pid", pid)
    assert run("scan", "--pid", pid, "-o", tmp_path / "out", "-j1").code == code
    assert pick(table(tmp_path / "out", "objects"), "target") == pick(listed, "target")
    if os.path.exists(next(Path(f"/proc/{pid}/map_files").iterdir())):
        assert (code, pick(listed, "file", "target")) == (0, [(str(library), "sm_75")])
    else:
        assert (code, listed, pick(problems, "file", "kind")) == (3, [], [(str(library), "unreadable")])


def test_no_such_process(tmp_path):
    beyond = int(Path("/proc/sys/kernel/pid_max").read_text()) + 1
    for line in (["list"], ["check", "--gpu=t4"], ["scan", "-o", tmp_path]):
        result = run(*line, "--pid", beyond)
        assert result.code == 2
        assert f"there is no process {beyond}" in result.err


def test_scan(pid, library, tmp_path):
    assert run("scan", "--pid", pid, "-o", tmp_path / "out", "-j1").code == 0
    assert pick(table(tmp_path / "out", "objects"), "file", "target") == [(str(library), "sm_75")]
