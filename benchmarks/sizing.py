"""`size` against cubloaty, and `diff` on two releases of cuRAND."""

import shutil
import sys

from benchmarks.timing import GPUBIN, Row, faster, in_turn
from tests.support import corpus, tools

CUBLOATY = "cubloaty==0.2.0b1"
DIFF_SECONDS = 5


def cubloaty():
    """The command that runs it, with its dependencies, from the test cache."""
    folder = tools.CACHE / "tools" / f"cubloaty-0.2-{sys.implementation.cache_tag}"

    def install():
        shutil.rmtree(folder, ignore_errors=True)
        tools.download(CUBLOATY, sys.executable, "-m", "pip", "install", "--quiet", "--target", folder, CUBLOATY)

    tools.cached(folder, install)
    return [tools.need("env"), f"PYTHONPATH={folder}", sys.executable, folder / "bin" / "cubloaty"]


def torch_size(runs, scratch):
    path = corpus.unpack("torch")
    costs = in_turn(runs, [GPUBIN, "size", path, "--by", "kernel"], [*cubloaty(), path])
    yield faster(f"`size --by kernel`, {path.name}", "cubloaty 0.2.0b1", *costs, 4)


def curand_diff(runs, scratch):
    old, new = corpus.fetch("curand_cu12-10.3.9.90"), corpus.fetch("curand_cu12-10.3.10.19")
    # No other tool does this work, so the peer only shows how fast the machine is.
    unzip = ["sh", "-ec", '"$1" -tq "$2"; "$1" -tq "$3"', "sh", tools.need("unzip"), old, new]
    ours, theirs = in_turn(runs, [GPUBIN, "diff", old, new], unzip)
    yield Row(
        "`diff`, the cuRAND 10.3.9 and 10.3.10 wheels",
        "`unzip -t` on both",
        f"{ours.seconds:.2f} s",
        f"{theirs.seconds:.2f} s",
        f"{ours.seconds / theirs.seconds:.2f}x the time",
        f"under {DIFF_SECONDS} s",
        ours.seconds < DIFF_SECONDS,
    )


BENCHMARKS = {"torch-size": torch_size, "curand-diff": curand_diff}
