"""`prune` on the torch wheel."""

from benchmarks.reading import shell
from benchmarks.timing import GPUBIN, Row, in_turn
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


BENCHMARKS = {"torch-prune": torch_prune}
