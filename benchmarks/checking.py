"""`check` on a large published library."""

from benchmarks.timing import GPUBIN, Row, in_turn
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
        f"{theirs.seconds / ours.seconds:.1f}x faster",
        "under 1 s",
        ours.seconds < 1,
    )


BENCHMARKS = {"torch-check": torch_check}
