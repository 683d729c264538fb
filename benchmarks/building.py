"""`build` with a warm cache against an empty one, with real HIP headers."""

import subprocess

from benchmarks.timing import GPUBIN, faster, in_turn
from tests.support import building, tools

TARGETS = "gfx90a:xnack+,gfx90a:xnack-,gfx942:sramecc+:xnack+,gfx1100,gfx1201,gfx11-generic"


def warm_build(runs, scratch):
    source = building.write(scratch / "scale.hip", building.REAL_SOURCE)

    def command(cache):
        options = ["--arch", TARGETS, "-o", "out", "--compiler", tools.clang(), "--cache-dir", cache]
        return [GPUBIN, "build", source, *options, "--", *building.current_hip_flags()]

    warm = command(scratch / "cache")
    subprocess.run(warm, cwd=scratch, check=True, stdout=subprocess.DEVNULL)
    # Each run has a new working folder, so a relative cache starts empty.
    costs = in_turn(runs, warm, command("cache"))
    yield faster("`build`, six targets with HIP's headers, warm cache", "gpubin with an empty cache", *costs, 10)


BENCHMARKS = {"warm-build": warm_build}
