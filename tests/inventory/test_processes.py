"""Worker processes change no answer, suit any caller, and leave nothing behind."""

import os
import signal
import subprocess
import sys

import pytest

import gpubin
from gpubin.io import source
from gpubin.parallel import pool
from tests.support import tools
from tests.support.builders import amd, cuda, heavy, hosts
from tests.support.builders.raw import noise
from tests.support.cli import SAMPLES, run, save
from tests.support.processes import children_of, is_running, wait_until


@pytest.fixture
def replies(monkeypatch):
    """Sends even the least work to processes, and lists whether each request was answered."""
    answered, call = [], pool.Workers.call

    def calling(self, work):
        is_answered = False
        try:
            result, is_answered = call(self, work), True
            return result
        finally:
            answered.append(is_answered)

    monkeypatch.setattr(pool, "_BYTES_FOR_A_PROCESS", 1)
    monkeypatch.setattr(pool, "_BATCH_BYTES", 100_000)
    monkeypatch.setattr(pool.Workers, "call", calling)
    return answered


@pytest.fixture
def odd_inputs(tmp_path):
    faulty = cuda.fatbin(cuda.entry(sm=90, codec="zstd", stored=noise(200)), cuda.entry(cuda.cubin(80), sm=86))
    large = hosts.elf({".rodata": bytes(17 << 20), ".nv_fatbin": faulty + cuda.fatbin()})
    files = {
        "a.whl": hosts.wheel({"small.so": cuda.library(80, 90), "large.so": large}),
        "cut.so": cuda.library(80, 90)[:-100],
        "empty.so": b"",
        "large.so": large,
        "moved/.kpack/x_gfx900.kpack": amd.kpack({"lib/x.so#0": {"gfx900": amd.code_object()}}),
        "searched.bin": noise(99) + amd.ccob() + cuda.cubin(),
        "tests/odd.so": b"not a library",
        "text.txt": b"nothing",
    }
    for name, data in files.items():
        save(tmp_path / "in", data, name)
    return [tmp_path / "in", SAMPLES]


@pytest.mark.parametrize(
    "command",
    [
        "list --sha256 --format json",
        "kernels --format json --params --functions",
        "kernels --format csv --mix --occupancy",
        "kernels --name *add* --where registers>1",
        "check --gpu t4,h100,mi300x --format json --no-cache",
        "size --by kernel --format json",
        "summary --no-cache",
    ],
)
def test_the_output_is_the_same_for_any_jobs(command, odd_inputs, replies):
    alone = run(*command.split(), *odd_inputs, "--jobs", 1)
    assert alone.out and "large.so" in alone.err and not replies
    assert run(*command.split(), *odd_inputs, "--jobs", 3) == alone
    assert len(replies) > 5 and all(replies)


def names(binary):
    return [(kernel.name, found.target) for found, kernels in binary.kernels() for kernel in kernels]


@pytest.mark.parametrize("has_proc", [True, False])
def test_a_member_in_a_nameless_file_reaches_the_workers(has_proc, replies, tmp_path, monkeypatch):
    if not has_proc:
        monkeypatch.setattr(source, "_CAN_SHARE_DESCRIPTORS", False)
    with gpubin.open(save(tmp_path, hosts.wheel({"a.so": heavy.library() + bytes(5 << 20)})), jobs=2) as binary:
        assert names(binary) == heavy.kernels()
    assert replies and all(replies)


@pytest.mark.parametrize("change", ["deleted", "replaced"])
def test_an_open_file_is_still_read_after_it_loses_its_name(change, replies, tmp_path):
    data = heavy.library() + bytes(17 << 20)
    path = save(tmp_path, data)
    with gpubin.open(path, jobs=2) as binary:
        assert not binary.problems
        replies.clear()
        if change == "deleted":
            path.unlink()
        else:
            save(tmp_path, bytes(len(data)), "other").replace(path)
        assert (names(binary), binary.problems) == (heavy.kernels(), [])
    assert replies and not any(replies)


CALLER = """
import sys, threading, gpubin
print("the script ran")
events = []
sys.addaudithook(lambda event, _: events.append(event) if event in ("os.fork", "subprocess.Popen") else None)

def count():
    print(sum(len(kernels) for _, kernels in gpubin.open(sys.argv[1], jobs=2).kernels()), *events)

"""
DAEMON = """
import multiprocessing
daemon = multiprocessing.get_context("fork").Process(target=lambda: (events.clear(), count()), daemon=True)
daemon.start()
daemon.join()
"""


@pytest.mark.parametrize(
    "call", ["count()", "thread = threading.Thread(target=count); thread.start(); thread.join()", DAEMON]
)
def test_a_script_needs_no_main_guard_and_is_never_forked(call, tmp_path):
    """Dask's workers are daemons, to which `multiprocessing` refuses children."""
    script, library = save(tmp_path, (CALLER + call).encode(), "script.py"), save(tmp_path, heavy.library())
    printed = tools.output(sys.executable, "-u", "-W", "error::DeprecationWarning", script, library)
    assert printed == "the script ran\n20 subprocess.Popen subprocess.Popen\n"


@pytest.mark.parametrize(
    ("ending", "status"),
    [("ctrl-c", 130), ("closed pipe", 141), ("terminated", 143), ("killed", -9), ("worker killed", 3)],
)
def test_an_early_end_leaves_no_process_and_no_file(ending, status, tmp_path):
    wheel = save(tmp_path, hosts.wheel({"a.so": heavy.library(25) + bytes(5 << 20)}))
    (temporary := tmp_path / "temporary").mkdir()
    with subprocess.Popen(
        [sys.executable, "-m", "gpubin", "kernels", wheel, "--format", "jsonl", "--jobs", "2"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # The rows overfill so small a pipe, so the command cannot finish before the test has acted.
        pipesize=4096,
        bufsize=0,
        env=os.environ | {"TMPDIR": str(temporary)},
        process_group=0,
    ) as command:
        for _ in range(40):
            command.stdout.readline()
        started = children_of(command.pid)
        assert len(started) == 2
        if ending == "closed pipe":
            command.stdout.close()
        elif ending == "worker killed":
            os.kill(started[0], signal.SIGKILL)
        else:
            os.killpg(command.pid, {"ctrl-c": signal.SIGINT, "terminated": signal.SIGTERM}.get(ending, signal.SIGKILL))
        if not command.stdout.closed:
            command.stdout.read()
        message = command.stderr.read().decode()
    assert command.returncode == status
    assert message.startswith("gpubin: a worker process was killed by signal 9") if status == 3 else not message
    wait_until(lambda: not any(map(is_running, started)), 60 if ending == "killed" else 0)
    assert not list(temporary.iterdir())
