"""`check` on a large published library, and on a whole environment."""

from benchmarks.timing import GPUBIN, Row, in_turn, speedup, time_within
from tests.support import corpus, tools

GPUS = "T4,A100,H100,B200,RTX5090,V100"
# Exit 1 is the right answer, since the library has nothing for V100. Any other means that the work was not done.
EXPECT_NO = '"$@"; [ $? = 1 ]'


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
    costs = in_turn(runs, [GPUBIN, "check", path, "--gpu", "h100"], [GPUBIN, "list", path])
    yield time_within("`check --gpu h100`, the torch environment", "`list`", *costs, 2)


BENCHMARKS = {"torch-check": torch_check, "environment-check": environment_check}
