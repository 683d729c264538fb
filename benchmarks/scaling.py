"""`prune` and `diff` on ten times the members, and ten times the containers."""

from benchmarks.timing import GPUBIN, Row, in_turn
from tests.support.builders import cuda, hosts

USUAL = 2000


def _inputs(count, scratch):
    fatbins = [
        cuda.fatbin(*(cuda.entry(cuda.cubin(sm, [cuda.Function(f"k{number}")]), sm) for sm in (80, 90)))
        for number in range(count)
    ]
    members = {f"p/d{number}/lib{number}x.so": hosts.elf({".nv_fatbin": each}) for number, each in enumerate(fatbins)}
    library, wheel = scratch / f"{count}.so", scratch / f"{count}.whl"
    library.write_bytes(hosts.elf({".nv_fatbin": b"".join(fatbins)}))
    wheel.write_bytes(hosts.wheel(members))
    return {"fatbinaries": library, "libraries in a wheel": wheel}


def many_parts(runs, scratch):
    small, large = _inputs(USUAL, scratch), _inputs(10 * USUAL, scratch)
    commands = {
        "prune": lambda path: [GPUBIN, "prune", path, "--for", "h100", "--force", "-o", scratch / "pruned"],
        "diff": lambda path: [GPUBIN, "diff", path, path],
    }
    for what in small:
        for name, command in commands.items():
            ours, usual = in_turn(runs, command(large[what]), command(small[what]))
            ratio = ours.seconds / usual.seconds
            times = f"{ours.seconds:.2f} s", f"{usual.seconds:.2f} s", f"{ratio:.2f}x the time"
            yield Row(f"`{name}`, {10 * USUAL:,} {what}", f"gpubin on {USUAL:,}", *times, "at most 11x", ratio <= 11)


BENCHMARKS = {"many-parts": many_parts}
