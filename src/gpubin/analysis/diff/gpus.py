"""The rows about GPUs and their drivers.

Stored verdicts come from the rules of the release that wrote them, so no row rests on a difference between two of them.
"""

from collections.abc import Iterator

from gpubin import registry
from gpubin.analysis.check.result import RANKS, is_loss, overall
from gpubin.analysis.diff.baseline import Baseline, Record
from gpubin.analysis.diff.change import Change
from gpubin.analysis.diff.losses import Move, families, moves
from gpubin.loading.gpus import distinct_gpus, vendor_of
from gpubin.model import Gpu, Loads


def gpu_changes(old: Baseline[Record], new: Baseline[Record]) -> Iterator[Change]:
    everything = families(old, new)
    verdicts = [verdict for side in (old, new) for each in side.loading for verdict in each.verdicts.items()]
    doubted = {target for target, verdict in verdicts if verdict == "unknown"}
    floors = _floors(old, new), _floors(new, old)
    drivers: dict[tuple[int | None, int | None], list[str]] = {}
    for gpu in distinct_gpus(registry.VENDORS):
        # Some rules also need the toolkit's version, which only the stored verdicts took into account.
        unsure = gpu.target in doubted or gpu.target not in old.gpus or gpu.target not in new.gpus
        found = list(moves(everything, vendor_of(gpu), gpu.target, "unknown" if unsure else "none"))
        was = overall([each.old for each in found if each.old] or ["none"])
        now = overall([each.new for each in found if each.new] or ["none"])
        if change := _gpu_change(gpu, was, now, found):
            yield change
        one, other = (side.get(gpu.target) for side in floors)
        # Code that loads and has no floor has an unknown one, unless it is only that one release knew less.
        unknown = old.version == new.version and {was, now} <= {"native", "jit", "partial"}
        if one != other and (unknown or (one and other)) and gpu.target in old.gpus and gpu.target in new.gpus:
            drivers.setdefault((one, other), []).append(gpu.name)
    for (one, other), names in drivers.items():
        worse = ("driver",) if one and other and other > one else ()
        yield Change("driver-changed", None, None, ", ".join(names), one, other, worse)


def _gpu_change(gpu: Gpu, was: Loads, now: Loads, found: list[Move]) -> Change | None:
    """The verdicts are the whole build's, or one library's where the whole hides what happened to it."""
    whole: tuple[str | None, Loads, Loads] = (None, was, now)
    if lost := sorted((each for each in found if each.lost), key=lambda each: -each.lost):
        first = lost[0]
        library, one, other = whole if is_loss(was, now) else (first.library, first.old or "none", first.new or "none")
        losses = tuple({"library": each.library, "count": each.lost, "kernels": each.kernels} for each in lost)
        return Change("gpu-lost", library, gpu.target, gpu.name, one, other, ("lost-gpu",), losses)
    for library, one, other in [
        whole,
        *((each.library, each.old, each.new) for each in found if each.old and each.new),
    ]:
        if one != other:
            change = "gpu-gained" if RANKS[one] < RANKS["jit"] <= RANKS[other] else "gpu-changed"
            return Change(change, library, gpu.target, gpu.name, one, other)
    return None


def _floors(side: Baseline[Record], other: Baseline[Record]) -> dict[str, int]:
    """By GPU target. Where version 1 counted other containers of the same code, today's figure replaces its own."""
    loading = {each.name: each.drivers for each in side.loading}
    if side.version < other.version:
        theirs = {each.name: each for each in other.libraries}
        same = {
            each.name
            for each in side.libraries
            if (twin := theirs.get(each.name))
            and (each.targets, each.ptx_version, each.kernels) == (twin.targets, twin.ptx_version, twin.kernels)
        }
        # Compression raises the floor of the same code, but then the size differs too.
        if len(same) == len(side.libraries) == len(theirs) and side.stored_bytes == other.stored_bytes:
            return _floors(other, other)
        for each in other.loading:
            if each.name in same:
                own = loading.get(each.name, {})
                loading[each.name] = {target: own.get(target, floor) for target, floor in each.drivers.items()}
    floors: dict[str, int] = {}
    for drivers in loading.values():
        floors |= {target: floor for target, floor in drivers.items() if floor > floors.get(target, 0)}
    return floors
