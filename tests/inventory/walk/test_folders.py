"""Folders with links, special files and unreadable files."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.builders import cuda
from tests.support.cli import pick, report, rows, save

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs links, FIFOs and sockets")


def apart(*args, script="import sys; from gpubin.cli.main import main; sys.exit(main(sys.argv[1:]))", cwd=None):
    """Run in a process of its own, so that a hang fails one test."""
    return subprocess.run([sys.executable, "-c", script, *args], capture_output=True, text=True, timeout=60, cwd=cwd)


def test_files_come_in_the_order_of_their_names(tmp_path):
    for name in ("c.so", "a/z.so", "b.so", "a/.hidden/k.so"):
        save(tmp_path, cuda.library(80), name)
    save(tmp_path, b"", "empty")
    names = [str(Path(file).relative_to(tmp_path)) for file in pick(rows("list", tmp_path), "file")]
    assert sorted(names) == ["a/.hidden/k.so", "a/z.so", "b.so", "c.so"]
    assert names.index("b.so") < names.index("c.so")


def test_a_file_reached_by_several_links_counts_once(tmp_path):
    real = save(tmp_path, cuda.library(80), "lib/libk.so.1.0")
    (tmp_path / "lib/libk.so").symlink_to("libk.so.1.0")
    (tmp_path / "lib/libk.so.hard").hardlink_to(real)
    (tmp_path / "lib64").symlink_to("lib")
    assert len(rows("list", tmp_path)) == 1
    assert len(rows("list", real, tmp_path, real)) == 1


def test_equal_copies_count_twice(tmp_path):
    for name in ("a.so", "b.so"):
        save(tmp_path, cuda.library(80), name)
    assert len(rows("list", tmp_path)) == 2


def test_a_link_to_a_file_elsewhere_is_followed(tmp_path):
    (tmp_path / "env").mkdir()
    (tmp_path / "env/libk.so").symlink_to(save(tmp_path, cuda.library(80), "store/libk.so"))
    assert pick(rows("list", tmp_path / "env"), "target") == ["sm_80"]


def test_loops_and_dangling_links(tmp_path):
    save(tmp_path, cuda.library(80), "a/k.so")
    for name, destination in {"a/up": "..", "a/here": ".", "x": "y", "y": "x", "dangling": "nowhere"}.items():
        (tmp_path / name).symlink_to(destination)
    done = apart("list", tmp_path, "--format", "jsonl")
    assert done.returncode in (0, 3), done.stderr
    assert done.stdout.count("sm_80") == 1


def test_fifos_and_sockets_are_passed_over(tmp_path, monkeypatch):
    save(tmp_path, cuda.library(80), "k.so")
    os.mkfifo(tmp_path / "fifo.so")
    (tmp_path / "link.so").symlink_to("fifo.so")
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("socket.so")
        done = apart("list", tmp_path, "--format", "jsonl")
    assert (done.returncode, done.stdout.count("sm_80")) == (0, 1), done.stderr


def test_a_fifo_named_as_an_input_is_refused(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    done = apart("list", tmp_path / "fifo")
    assert done.returncode == 2
    assert "fifo" in done.stderr and "Traceback" not in done.stderr


# Permissions do not bind root, so the refusal comes from an audit hook, which every way of opening a path passes.
DENYING = """
import sys
from gpubin.cli.main import main
def deny(event, args):
    if event in ("open", "os.scandir", "os.listdir") and "locked" in str(args[0]):
        raise PermissionError(13, "Permission denied", args[0])
sys.addaudithook(deny)
sys.exit(main(sys.argv[1:]))
"""


def test_unreadable_files_and_folders_are_reported(tmp_path):
    for name in ("locked.so", "locked-folder/k.so", "open.so"):
        save(tmp_path, cuda.library(80), name)
    done = apart("list", tmp_path, "--format", "jsonl", script=DENYING)
    assert (done.returncode, done.stdout.count("sm_80")) == (3, 1), done.stderr
    assert "locked.so" in done.stderr and "locked-folder" in done.stderr


@pytest.mark.parametrize("jobs", ["2", "32"])
def test_more_files_than_descriptors(jobs, tmp_path):
    """256 is the default limit on macOS."""
    for n in range(600):
        save(tmp_path, cuda.library(80) + bytes(70_000), f"{n}.so")
    script = (
        "import resource, sys; from gpubin.cli.main import main;"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)); sys.exit(main(sys.argv[1:]))"
    )
    done = apart("kernels", tmp_path, "--format", "jsonl", "--jobs", jobs, script=script)
    assert (done.returncode, done.stdout.count("add_one")) == (0, 600), done.stderr[-1000:]


def test_a_file_name_that_is_not_utf8(tmp_path):
    save(tmp_path, cuda.library(80), os.fsdecode(b"caf\xe9.so"))
    code, found, _ = report("list", tmp_path)
    assert (code, pick(found, "target")) == (0, ["sm_80"])
