"""Whole-process wall time and peak memory, and the table rows that compare them with a target."""

import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

from tests.support import tools
from tests.support.processes import children_by_parent

GPUBIN = Path(sys.executable).with_name("gpubin")
HEADER = "| Work | Compared with | gpubin | Peer | Result | Target | Met |\n|---|---|--:|--:|---|---|---|"


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    """The peak resident sizes of all the processes that ran at one time, added up. Mapped pages are included."""
    cpu_seconds: float = 0


class Row(NamedTuple):
    work: str
    peer: str
    ours: str
    theirs: str
    result: str
    target: str
    met: bool

    def __str__(self):
        return f"| {' | '.join(self[:-1])} | {'yes' if self.met else '**no**'} |"


def measure(command) -> Cost:
    """Run a command in an empty folder, with an empty cache, and discard its output."""
    with tempfile.TemporaryDirectory(prefix="gpubin-bench-") as folder, tempfile.NamedTemporaryFile("r") as peak:
        # Through GNU time, because a child of this process would start with this process's peak as its own.
        timed = [tools.need("time"), "--format=%M %U %S", f"--output={peak.name}", *map(str, command)]
        timed = ["env", f"GPUBIN_CACHE_DIR={folder}/cache", *timed]
        start = time.perf_counter()
        with subprocess.Popen(timed, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as run:
            ended, samples = threading.Event(), []
            watcher = threading.Thread(target=_watch_memory, args=(run.pid, ended, samples))
            watcher.start()
            messages = run.communicate()[1]
            seconds = time.perf_counter() - start
            ended.set()
            watcher.join()
        if run.returncode:
            raise RuntimeError(f"{command} exited with {run.returncode}:\n{messages[-2000:]}")
        kibibytes, user, system = map(float, peak.read().split())
        return Cost(seconds, max([kibibytes, *samples]) * 1024 / 1e6, user + system)


def _watch_memory(pid, ended, samples):
    """GNU time knows only the largest process. Each keeps its own peak, so a look now and then misses little."""
    while not ended.wait(0.2):
        # One pass over the processes, since the watcher takes its time from the command that it watches.
        children = children_by_parent()
        samples.append(sum(_kibibytes_under(child, children) for child in children[pid]))


def _kibibytes_under(pid, children):
    try:
        own = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    except OSError:
        return 0
    return (int(own[1]) if own else 0) + sum(_kibibytes_under(child, children) for child in children[pid])


def in_turn(runs, *commands) -> list[Cost]:
    """The shortest time and largest peak of each command. They take turns, so a busy spell slows them all."""
    rounds = [[measure(command) for command in commands] for _ in range(runs)]
    return [min(costs)._replace(megabytes=max(cost.megabytes for cost in costs)) for costs in zip(*rounds, strict=True)]


def _seconds(cost):
    return f"{cost.seconds * 1000:.0f} ms" if cost.seconds < 1 else f"{cost.seconds:.2f} s"


def _megabytes(cost):
    return f"{cost.megabytes:,.0f} MB"


def speedup(ours, theirs):
    """A ratio below 1 is turned over, because "0.9x faster" would read as a gain."""
    ratio = theirs.seconds / ours.seconds
    return f"{ratio:.1f}x faster" if ratio > 1 else f"{1 / ratio:.2f}x the time"


def faster(work, peer, ours, theirs, target):
    ratio = theirs.seconds / ours.seconds
    result = speedup(ours, theirs)
    return Row(work, peer, _seconds(ours), _seconds(theirs), result, f"{target}x faster", ratio >= target)


def smaller(work, peer, ours, theirs, target):
    ratio = theirs.megabytes / ours.megabytes
    result = f"{ratio:.1f}x less memory" if ratio > 1 else f"{1 / ratio:.2f}x the memory"
    return Row(work, peer, _megabytes(ours), _megabytes(theirs), result, f"{target}x less", ratio >= target)


def time_within(work, peer, ours, theirs, target):
    ratio = ours.seconds / theirs.seconds
    result = f"{ratio:.2f}x the time"
    return Row(work, peer, _seconds(ours), _seconds(theirs), result, f"at most {target}x", ratio <= target)


def memory_within(work, peer, ours, theirs, target):
    ratio = ours.megabytes / theirs.megabytes
    result = f"{ratio:.2f}x the memory"
    return Row(work, peer, _megabytes(ours), _megabytes(theirs), result, f"at most {target}x", ratio <= target)
