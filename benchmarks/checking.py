"""`check` on a large published library, and on a whole environment."""

from benchmarks.timing import GPUBIN, Row, faster, in_turn, measure, speedup, time_within
from tests.support import corpus, tools

GPUS = "T4,A100,H100,B200,RTX5090,V100"
# Exit 1 is the right answer, since the library has nothing for V100. Any other means that the work was not done.
EXPECT_NO = '"$@"; [ $? = 1 ]'
# The files stay as they are, and get a new time of last change.
CHANGE = 'chmod -R u+r "$0" && exec "$@"'


def torch_check(runs, scratch):
    path = corpus.unpack("torch")
    command = ["sh", "-c", EXPECT_NO, "sh", GPUBIN, "check", path, "--gpu", GPUS]
    ours, theirs = in_turn(runs, command, [tools.cuobjdump(), "-lelf", path])
    yield Row(
        f"`check`, {path.name}, six GPUs",
        "`cuobjdump -lelf`",
        f"{ours.seconds * 1000:.0f} ms",
        f"{theirs.seconds:.2f} s",
        speedup(ours, theirs),
        "under 1 s",
        ours.seconds < 1,
    )


def environment_check(runs, scratch):
    path = corpus.torch_environment()
    check = [GPUBIN, "check", path, "--gpu"]
    cached = ["env", f"GPUBIN_CACHE_DIR={scratch}", *check]
    measure([*cached, "h100"])
    [small] = path.glob("lib/*/site-packages/markupsafe")
    changing = ["sh", "-c", CHANGE, small, *cached, "h100"]
    others = [*cached, "a100", "--driver", "580"]
    first, listing, again, changed = in_turn(runs, [*check, "h100"], [GPUBIN, "list", path], others, changing)
    work, busy = "`check --gpu h100`, the torch environment", first.cpu_seconds / first.seconds
    yield time_within(work, "`list`", first, listing, 2)
    times = f"{first.cpu_seconds:.2f} s", f"{first.seconds:.2f} s"
    yield Row(f"{work}: CPU time", "its wall time", *times, f"{busy:.2f}x", "1.7x, on two cores", busy >= 1.7)
    yield faster("The same again, for another GPU and driver", "the first run", again, first, 8)
    yield faster("The same again, after a small package changes", "the first run", changed, first, 6)


BENCHMARKS = {"torch-check": torch_check, "environment-check": environment_check}
