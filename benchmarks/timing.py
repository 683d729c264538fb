"""Whole-process wall time and peak memory, and the table rows that compare them with a target."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.support import tools

GPUBIN = Path(sys.executable).with_name("gpubin")
HEADER = "| Work | Compared with | gpubin | Peer | Result | Target | Met |\n|---|---|--:|--:|---|---|---|"


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    """The peak resident size of the largest process, mapped pages included."""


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
    """Run a command in an empty folder and discard its output."""
    with tempfile.TemporaryDirectory(prefix="gpubin-bench-") as folder, tempfile.NamedTemporaryFile("r") as peak:
        # Through GNU time, because a child of this process would start with this process's peak as its own.
        timed = [tools.need("time"), "--format=%M", f"--output={peak.name}", *map(str, command)]
        start = time.perf_counter()
        done = subprocess.run(timed, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        seconds = time.perf_counter() - start
        if done.returncode:
            raise RuntimeError(f"{command} exited with {done.returncode}:\n{done.stderr[-2000:]}")
        return Cost(seconds, int(peak.read()) * 1024 / 1e6)


def in_turn(runs, *commands) -> list[Cost]:
    """The shortest time and largest peak of each command. They take turns, so a busy spell slows them all."""
    rounds = [[measure(command) for command in commands] for _ in range(runs)]
    return [
        Cost(min(cost.seconds for cost in costs), max(cost.megabytes for cost in costs))
        for costs in zip(*rounds, strict=True)
    ]


def _seconds(cost):
    return f"{cost.seconds * 1000:.0f} ms" if cost.seconds < 1 else f"{cost.seconds:.2f} s"


def _megabytes(cost):
    return f"{cost.megabytes:,.0f} MB"


def faster(work, peer, ours, theirs, target):
    ratio = theirs.seconds / ours.seconds
    return Row(work, peer, _seconds(ours), _seconds(theirs), f"{ratio:.1f}x faster", f"{target}x", ratio >= target)


def smaller(work, peer, ours, theirs, target):
    ratio = theirs.megabytes / ours.megabytes
    result = f"{ratio:.1f}x less memory"
    return Row(work, peer, _megabytes(ours), _megabytes(theirs), result, f"{target}x", ratio >= target)


def time_within(work, peer, ours, theirs, target):
    ratio = ours.seconds / theirs.seconds
    result = f"{ratio:.2f}x the time"
    return Row(work, peer, _seconds(ours), _seconds(theirs), result, f"at most {target}x", ratio <= target)


def memory_within(work, peer, ours, theirs, target):
    ratio = ours.megabytes / theirs.megabytes
    result = f"{ratio:.2f}x the memory"
    return Row(work, peer, _megabytes(ours), _megabytes(theirs), result, f"at most {target}x", ratio <= target)


def overhead(work, peer, ours, theirs, target_ms):
    extra = (ours.seconds - theirs.seconds) * 1000
    result = f"{extra:.0f} ms more"
    return Row(work, peer, _seconds(ours), _seconds(theirs), result, f"at most {target_ms} ms", extra <= target_ms)
