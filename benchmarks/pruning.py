"""`prune` on the torch wheel and the torch environment."""

import os
import shutil
import tempfile

from benchmarks.reading import shell
from benchmarks.timing import GPUBIN, Row, in_turn, measure
from tests.support import corpus, tools

SECONDS, MEGABYTES = 60, 1500
# No other tool prunes a wheel. Unpacking and packing it is the least that one built on the usual tools would do.
REPACK = '"$1" -q "$3" -d tree; cd tree; "$2" -qr ../out.whl .'


def torch_prune(runs, scratch):
    wheel = corpus.fetch("torch")
    ours, theirs = in_turn(
        runs,
        [GPUBIN, "prune", wheel, "--for", "h100", "-o", "dist/"],
        shell(REPACK, tools.need("unzip"), tools.need("zip"), wheel),
    )
    work, peer = "`prune --for h100`, the torch wheel", "`unzip`, then `zip`"
    times = (f"{ours.seconds:.2f} s", f"{theirs.seconds:.2f} s", f"{ours.seconds / theirs.seconds:.2f}x the time")
    yield Row(work, peer, *times, f"under {SECONDS} s", ours.seconds < SECONDS)
    ratio = f"{ours.megabytes / theirs.megabytes:.0f}x the memory"
    peaks = (f"{ours.megabytes:,.0f} MB", f"{theirs.megabytes:,.0f} MB", ratio)
    yield Row(work, peer, *peaks, f"under {MEGABYTES:,} MB", ours.megabytes < MEGABYTES)


def _in_place(environment, *flags):
    """The cost and the megabytes left. Hard links make a fresh input at once, and prune never writes through one."""
    with tempfile.TemporaryDirectory(dir=environment.parent) as folder:
        copy = shutil.copytree(environment, f"{folder}/venv", symlinks=True, copy_function=os.link)
        cost = measure([GPUBIN, "prune", copy, "--for", "h100", "--in-place", *flags])
        return cost, _megabytes(copy)


def _megabytes(folder):
    return int(tools.output("du", "--summarize", "--bytes", folder).split()[0]) / 1e6


def environment_prune(runs, scratch):
    environment = corpus.torch_environment()
    work = "`prune --for h100 --in-place --strip`, the torch environment"
    costs = [_in_place(environment, "--strip")[0] for _ in range(runs)]
    seconds, peak = min(cost.seconds for cost in costs), max(cost.megabytes for cost in costs)
    yield Row(work, "", f"{seconds:.2f} s", "", "", "at most 100 s", seconds <= 100)
    yield Row(work, "", f"{peak:,.0f} MB", "", "", "under 1,000 MB", peak < 1000)
    cost, left = _in_place(environment, "--strip", "--compress")
    sizes = (f"{left:,.0f} MB", f"{_megabytes(environment):,.0f} MB", f"in {cost.seconds:.0f} s")
    yield Row("The same with `--compress`, on disk", "the original", *sizes, "at most 3,700 MB", left <= 3700)


BENCHMARKS = {"torch-prune": torch_prune, "environment-prune": environment_prune}
