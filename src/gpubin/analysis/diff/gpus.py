"""The rows about GPUs and their drivers.

Stored verdicts come from the rules of the release that wrote them, so no row rests on a difference between two of them.
"""

import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from gpubin.analysis.diff.kernels import Change
from gpubin.analysis.diff.pairing import pair_names
from gpubin.analysis.snapshot.file import Snapshot, holding_of
from gpubin.inventory.names import stable_name
from gpubin.iterables import collected
from gpubin.loading.holdings import UNNAMED
from gpubin.loading.lost import Blur, Move, moves
from gpubin.loading.select import is_loss, loads, overall
from gpubin.model import Gpu, Loads

_NAMED = 3


def gpu_changes(
    old: Snapshot, new: Snapshot, gpus: Sequence[Gpu], is_waived: Callable[[str], bool]
) -> Iterator[Change]:
    before, after = ({library.name: holding_of(library) for library in side.libraries} for side in (old, new))
    pairs = [(before.get(one or ""), after.get(other or "")) for one, other in pair_names(list(before), list(after))]
    spelled = {stable_name(line[0]): line[0] for library in new.libraries + old.libraries for line in library.kernels}
    said = {loading.name: loading.verdicts for loading in old.loading}
    old_names = {(other or one).name: one.name for one, other in pairs if one and (other or one)}
    floors = _floors(old), _floors(new)
    drivers: dict[tuple[int | None, int | None], list[str]] = {}
    for gpu, found in moves(pairs, gpus, _blur(old, new)):
        for place, move in enumerate(found if old.version == 1 else ()):
            # What seems to fit a GPU on which nothing loaded was relocatable, which version 1 does not mark.
            if {said.get(old_names[name], {}).get(gpu.target) for name in move.names if name in old_names} == {"none"}:
                found[place] = Move(move.names, move.new if move.lost else move.old, move.new, (), may_be_lost=False)
        found = [_without(move, lambda kernel: is_waived(spelled[kernel])) for move in found]
        was = overall([move.old for move in found if move.old] or ["none"])
        now = overall([move.new for move in found if move.new] or ["none"])
        if change := _gpu_change(gpu, was, now, found, spelled):
            yield change
        one, other = (side.get(gpu.target) for side in floors)
        # Code that loads and has no floor has an unknown one, unless it is only that version 1 knew less.
        unknown = (old.version == 1) == (new.version == 1) and {was, now} <= {"native", "jit", "partial"}
        if one != other and (unknown or (one and other)) and gpu.target in old.gpus and gpu.target in new.gpus:
            drivers.setdefault((one, other), []).append(gpu.name)
    # Version 1 saw less code, so for what may be the very same build its floor says nothing.
    may_be_the_same = old.version == 1 < new.version and old.stored_bytes == new.stored_bytes
    for (one, other), names in drivers.items():
        worse = ("driver",) if one and other and other > one else ()
        row = Change(change="driver-changed", name=", ".join(names), old=one, new=other)
        yield replace(row, undecided=worse) if may_be_the_same else replace(row, regressions=worse)


def _without(move: Move, is_waived: Callable[[str], bool]) -> Move:
    lost, compiled = (
        [one for one in own if one == UNNAMED or not is_waived(one)] for own in (move.lost, move.compiled)
    )
    if (move.lost or move.compiled) and not (lost or compiled):
        return Move(move.names, move.old, move.old, (), move.may_be_lost)
    return move._replace(lost=lost, compiled=compiled)


def _blur(old: Snapshot, new: Snapshot) -> Blur:
    if (oldest := min(old.version, new.version)) >= 3:
        return Blur()
    # Some rules also need the toolkit's version, which only the stored verdicts took into account.
    verdicts = (pair for side in (old, new) for loading in side.loading for pair in loading.verdicts.items())
    ruled_out = (old.gpus.keys() & new.gpus.keys()) - {target for target, verdict in verdicts if verdict == "unknown"}
    return Blur(containers=True, unlinked=oldest == 1, ruled_out=ruled_out)


def _gpu_change(gpu: Gpu, was: Loads, now: Loads, found: list[Move], spelled: Mapping[str, str]) -> Change | None:
    """The verdicts are the whole build's, or one library's where the whole hides what happened to it."""

    def change(kind: str, move: Move | None) -> Change:
        library, one, other = (_name(move.names), move.old or "none", move.new or "none") if move else (None, was, now)
        return Change(change=kind, library=library, target=gpu.target, name=gpu.name, old=one, new=other)

    compiling = next((move for move in found if move.compiled), None)
    slower = ("jit",) if compiling else ()
    if lost := sorted((move for move in found if move.lost), key=lambda move: -len(move.lost)):
        losses = tuple(
            {
                "library": _name(move.names),
                "count": len(move.lost),
                "kernels": tuple(spelled[kernel] for kernel in sorted(move.lost)[:_NAMED] if kernel != UNNAMED),
            }
            for move in lost
        )
        row = change("gpu-lost", None if is_loss(was, now) else lost[0])
        return replace(row, regressions=("lost-gpu", *slower), losses=losses)
    if doubtful := next((move for move in found if move.may_be_lost), None):
        return replace(
            change("gpu-changed", doubtful._replace(new="unknown")), regressions=slower, undecided=("lost-gpu",)
        )
    if compiling:
        where = None if (was, now) == ("native", "jit") else compiling._replace(old="native", new="jit")
        return replace(change("gpu-changed", where), regressions=slower)
    for move, one, other in [(None, was, now), *((move, move.old, move.new) for move in found)]:
        if one and other and one != other:
            return change("gpu-gained" if loads(other) and not loads(one) else "gpu-changed", move)
    return None


def _name(names: Sequence[str]) -> str:
    start = posixpath.commonprefix(names)
    end = posixpath.commonprefix([name[len(start) :][::-1] for name in names])[::-1]
    return names[0] if len(names) == 1 else f"{start}*{end}"


def _floors(side: Snapshot) -> dict[str, int]:
    """By GPU target."""
    floors = collected(pair for loading in side.loading for pair in loading.drivers.items())
    return {target: max(own) for target, own in floors.items()}
