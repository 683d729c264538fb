"""`scan` with local workers."""

import shutil
import sys
from pathlib import Path

from benchmarks.timing import GPUBIN, Cost, faster, in_turn, memory_within
from tests.support import corpus, tools

DEMO = Path(__file__).parents[1] / "examples/libdemo.so"
# GNU time would report the largest process, which is a worker.
DRIVER_PEAK = """
import re, sys, gpubin
if __name__ == "__main__":
    gpubin.scan(sys.argv[1], sys.argv[2], jobs=2)
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def workers(runs, scratch):
    wheels = [
        path
        for package in corpus.packages("test", "large", "benchmark")
        if (path := corpus.fetch(package)).suffix == ".whl"
    ]
    two, one = in_turn(runs, *([GPUBIN, "scan", *wheels, "-o", "tables", f"--jobs={jobs}"] for jobs in (2, 1)))
    yield faster(f"`scan` of {len(wheels)} wheels, two workers", "one worker", two, one, 1.4)


def driver_memory(runs, scratch):
    peaks = []
    for count in (2000, 200):
        (scratch / str(count)).mkdir()
        for number in range(count):
            shutil.copy(DEMO, scratch / str(count) / f"lib{number}.so")
        kilobytes = tools.output(sys.executable, "-c", DRIVER_PEAK, scratch / str(count), scratch / f"tables{count}")
        peaks.append(Cost(0, int(kilobytes) * 1024 / 1e6))
    yield memory_within("`scan` of 2,000 inputs, the main process", "200 inputs", *peaks, 1.1)


BENCHMARKS = {"workers": workers, "driver-memory": driver_memory}
