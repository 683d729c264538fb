"""What got worse between two builds, in a few words each, whether or not a rule watches it."""

import posixpath
from collections.abc import Iterator, Sequence

from gpubin.analysis.diff.kernels import MEASURES, Change
from gpubin.inventory.names import stable_name, template_name
from gpubin.inventory.select import target_order
from gpubin.io.units import counted, format_size, listed
from gpubin.iterables import collected, grouped

# Two builds of one source differ by a few bytes.
_NOTICED_GROWTH = 0.001
_LONGEST_NAME = 40
_WORDS = {"shared": "more shared memory", "tensor": "no matrix instructions left", "occupancy": "lower occupancy"}


def what_got_worse(rows: Sequence[Change]) -> Iterator[str]:
    """The gravest first."""
    of = grouped(rows, lambda row: row.change)
    broken = collected((rule, row) for row in rows for rule in row.regressions)
    emptied, removed = (of.get(f"library-{word}", []) for word in ("emptied", "removed"))
    # The kernels of the others have moved.
    losers = {loss["library"] for row in rows for loss in row.losses}
    if bare := [row for row in emptied if row.library in losers]:
        yield f"nothing left for any GPU in {_libraries(bare)}"
    if "lost-gpu" in broken:
        yield f"{_gpus(broken['lost-gpu'])} lost"
    if "jit" in broken:
        yield f"{_gpus(broken['jit'])} now jit"
    if removed:
        yield f"{_libraries(removed)} removed"
    told = {row.library for row in (*emptied, *removed)}
    if gone := [row for row in of.get("target-removed", []) if row.library not in told]:
        yield f"{listed(sorted((row.target or '' for row in gone), key=target_order), 6)} gone from {_libraries(gone)}"
    if "driver" in broken:
        highest = max(broken["driver"], key=lambda row: (row.new, -row.old))
        yield f"driver {highest.new} instead of {highest.old} on {listed((highest.name or '').split(', '), 4)}"
    yield from worse_kernels(rows)
    if "debug" in broken:
        yield f"debug data in {_libraries(broken['debug'])}"
    for row in broken.get("size", []):
        if (growth := row.new / max(row.old, 1) - 1) >= _NOTICED_GROWTH:
            what = "the download" if row.name == "download_bytes" else "the size on disk"
            yield f"{what} grew by {format_size(row.new - row.old)} ({growth:.1%})"


def worse_kernels(rows: Sequence[Change]) -> Iterator[str]:
    """The rows come worst first, so the kernel that is named is the one to look at."""
    broken = collected((rule, row) for row in rows for rule in row.regressions)
    for rule in (rule for rule in MEASURES if rule in broken):
        yield f"{_WORDS.get(rule, f'more {rule}')} in {_kernels(broken[rule], named=rule in ('stack', 'spills'))}"
    if removed := [row for row in rows if row.change == "kernel-removed"]:
        yield f"{_kernels(removed, named=False)} removed"


def _kernels(rows: Sequence[Change], *, named: bool) -> str:
    count, name = len({stable_name(row.name or "") for row in rows}), template_name(rows[0].name or "")
    name = name.rpartition("::")[2]
    example = f" ({name}{', ...' * (count > 1)})" if named and len(name) <= _LONGEST_NAME else ""
    return counted(count, "kernel") + example


def _gpus(rows: Sequence[Change]) -> str:
    return listed([row.name or "" for row in rows], 8)


def _libraries(rows: Sequence[Change]) -> str:
    return listed([posixpath.basename(row.library or "") for row in rows], 2)
