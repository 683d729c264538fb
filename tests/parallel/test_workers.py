"""Where work runs, and what happens when a process cannot do it."""

import gc
import operator
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from functools import partial

import pytest

from gpubin.errors import WorkerError
from gpubin.parallel import threads
from gpubin.parallel.pool import Workers
from tests.support.cli import save
from tests.support.processes import is_running, wait_until


@pytest.fixture
def pool():
    with closing(Workers(2)) as made:
        yield made


def call_all(pool, calls, megabytes=200):
    return list(pool.map(operator.call, calls, lambda _: megabytes << 20))


def pids(pool, count=8, megabytes=200):
    return set(call_all(pool, [os.getpid] * count, megabytes))


def test_much_work_goes_to_processes_that_end_with_the_pool(pool):
    used = pids(pool) | pids(pool)
    assert len(used) == 2 and os.getpid() not in used
    assert call_all(pool, [partial(abs, -number) for number in range(50)]) == list(range(50))
    pool.close()
    assert not any(map(is_running, used))


def test_little_work_or_one_job_starts_none(pool):
    assert pids(pool, megabytes=10) == pids(Workers(1)) == {os.getpid()}


def test_processes_do_not_outlive_a_pool_that_is_left_open_or_dropped(pool, monkeypatch):
    monkeypatch.setattr("gpubin.parallel.pool._IDLE_SECONDS", 0.05)
    used = pids(pool)
    wait_until(lambda: not any(map(is_running, used)))
    assert os.getpid() not in pids(pool)
    used = pids(Workers(2))
    wait_until(lambda: gc.collect() is not None and not any(map(is_running, used)))


def test_many_jobs_do_not_mean_many_processes(monkeypatch):
    with closing(Workers(500)) as pool:
        assert len(pids(pool, 100)) <= max(len(os.sched_getaffinity(0)), 2)
    monkeypatch.setattr("gpubin.parallel.pool.job_count", lambda _: 500)
    monkeypatch.setattr("gpubin.parallel.pool._MOST_PROCESSES", 3)
    with closing(Workers(500)) as pool:
        assert len(pids(pool, 100)) == 3


def test_the_bytes_in_hand_are_bounded_on_many_cores():
    in_hand, most, lock = set(), [0], threading.Lock()

    def work(number):
        with lock:
            in_hand.add(number)
            most[0] = max(most[0], len(in_hand))
        time.sleep(0.02)
        in_hand.remove(number)

    assert len(list(threads.ordered_map(work, range(20), 64, lambda _: 600 << 20))) == 20
    assert 2 <= most[0] <= 4


@pytest.mark.parametrize("script", [None, "exit 1", "echo Usage: something else; exec cat"])
def test_threads_do_the_work_where_no_interpreter_starts(script, pool, tmp_path, monkeypatch):
    if script:
        save(tmp_path, f"#!/bin/sh\n{script}\n".encode(), "python").chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    assert pids(pool) == {os.getpid()}


@pytest.mark.parametrize(("name", "value"), [("frozen", True), ("executable", "/bin/true"), ("executable", None)])
def test_a_frozen_or_embedding_program_is_not_run_again(name, value, pool, monkeypatch):
    monkeypatch.setattr(sys, name, value, raising=False)
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("a program was started"))
    assert pids(pool) == {os.getpid()}


def test_an_error_in_the_work_reaches_the_caller_as_itself(pool):
    with pytest.raises(ZeroDivisionError):
        call_all(pool, [os.getpid, partial(divmod, 1, 0)] * 3)
    assert os.getpid() not in pids(pool)


def test_what_a_worker_prints_is_not_taken_for_its_answer(pool):
    assert call_all(pool, [partial(os.write, 1, b"noise")] * 4) == [5] * 4


def test_a_killed_worker_is_an_error(pool):
    for pid in pids(pool):
        os.kill(pid, signal.SIGKILL)
    with pytest.raises(WorkerError, match="killed by signal 9"):
        pids(pool)


def test_work_that_was_started_meanwhile_comes_back_in_order_and_leaves_no_process(pool, tmp_path):
    calls = [partial(os.mkdir, tmp_path / "started"), os.getpid, *(partial(abs, -number) for number in range(50))]
    finish = pool.meanwhile(operator.call, calls, lambda _: 200 << 20)
    wait_until((tmp_path / "started").exists)
    _, child, *numbers = finish()
    assert numbers == list(range(50)) and child != os.getpid()
    pool.close()
    assert not is_running(child)


def test_work_that_no_process_can_do_meanwhile_is_done_at_the_end(pool):
    """A lambda cannot be pickled."""
    finish = pool.meanwhile(lambda number: number + 1, [1, 2], lambda _: 200 << 20)
    time.sleep(0.05)
    assert finish() == [2, 3]
