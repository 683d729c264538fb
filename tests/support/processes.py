"""Watching the processes that a test starts, through /proc."""

import contextlib
import time
from collections import defaultdict
from pathlib import Path


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def children_by_parent():
    found = defaultdict(list)
    for status in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            found[int(status.read_text().rpartition(") ")[2].split()[1])].append(int(status.parent.name))
    return found


def children_of(pid):
    return children_by_parent()[pid]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result
