"""What changed between two builds."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from msgspec import Struct, structs

from gpubin.analysis.check.verdicts import RANKS, is_loss, overall
from gpubin.analysis.diff import baseline
from gpubin.analysis.diff.baseline import Baseline, Build, Library
from gpubin.analysis.diff.pairing import pair_kernels, pair_names
from gpubin.analysis.diff.snapshot import capture
from gpubin.errors import InputError, UsageError
from gpubin.inventory.binary import Binary, Inputs, opened
from gpubin.inventory.select import Patterns, split_list
from gpubin.io.units import parse_size
from gpubin.model import Problem

RULES = ("lost-gpu", "driver", "stack", "spills", "registers", "shared", "size")
# The fields that each kind of kernel regression watches, worst kind first.
_WATCHED = {
    "stack": ("dynamic_stack", "stack_bytes"),
    "spills": ("spills",),
    "registers": ("registers", "accumulator_registers"),
    "shared": ("shared_bytes",),
    "code": ("code_bytes",),
}
_REMOVALS = ("library-removed", "target-removed", "kernel-removed", "gpu-lost")
_ADDITIONS = ("library-added", "target-added", "kernel-added", "gpu-gained")


class Change(Struct, frozen=True):
    change: str
    library: str | None = None
    target: str | None = None
    name: str | None = None
    old: Any = None
    new: Any = None
    regressions: tuple[str, ...] = ()
    """The kinds of regression that this is, by their `fail_on` names."""


class Diff(Struct, frozen=True):
    rows: tuple[Change, ...]
    """Changes to the whole first, then kernels, the worst regression first."""
    kernels: dict[str, int]
    """How many were `added`, `removed`, `changed` and `identical`, on the targets that both sides have."""
    failed: tuple[str, ...]
    """The `fail_on` rules that were hit."""
    problems: tuple[Problem, ...]


def diff(old: Inputs | Binary, new: Inputs | Binary, *, fail_on: Patterns = None) -> Diff:
    """Either side may be the path of a snapshot."""
    rules = [_parse_rule(rule) for rule in split_list(fail_on)]
    before, after = _baseline(old), _baseline(new)
    counts: Counter[str] = Counter()
    rows = [*_size_changes(before, after), *_gpu_changes(before, after), *_driver_changes(before, after)]
    rows += _library_changes(before, after, counts)
    # What seems to be missing from a side that could not be read in full may be in the unread part.
    unsure = (*(_REMOVALS if after.problems else ()), *(_ADDITIONS if before.problems else ()))
    rows = sorted((row for row in rows if row.change not in unsure), key=_severity)
    counts.update(row.change for row in rows)
    kernels = {word: counts[f"kernel-{word}"] for word in ("added", "removed", "changed", "identical")}
    failed = tuple(written for written, name, allowed in rules if any(_breaks(row, name, allowed) for row in rows))
    return Diff(tuple(rows), kernels, failed, tuple(dict.fromkeys([*before.problems, *after.problems])))


def _baseline(source: Inputs | Binary) -> Baseline:
    with opened(source) as inventory:
        only = inventory.inputs[0] if len(inventory.inputs) == 1 else None
        if isinstance(only, str) and os.path.isfile(only):
            if stored := baseline.load(only, inventory.limits):
                return stored
            # Taking a mangled snapshot for an empty binary would report everything as added.
            part = next(inventory.parts())
            if part.format == "other" and not part.containers:
                raise InputError(f"{part.location.file}: not a snapshot, a binary or an archive; is it damaged?")
        return capture(inventory)


def _parse_rule(written: str) -> tuple[str, str, float | int]:
    """The rule as written, its name, and the growth that it allows: a float is a fraction, an int is bytes."""
    name, colon, limit = written.partition(":")
    if name not in RULES or (colon and name != "size"):
        raise UsageError(f"unknown rule {written!r}; the rules are {', '.join(RULES)}, size:+2% and size:+5MB")
    if percent := re.fullmatch(r"\+?(\d{1,9}(?:\.\d+)?)%", limit):
        return written, name, float(percent[1]) / 100
    return written, name, parse_size(limit.removeprefix("+")) if colon else 0


def _breaks(row: Change, rule: str, allowed: float | int) -> bool:
    if rule not in row.regressions:
        return False
    return rule != "size" or bool(row.new - row.old > (allowed * row.old if isinstance(allowed, float) else allowed))


def _size_changes(old: Baseline, new: Baseline) -> Iterator[Change]:
    sizes = {
        "download_bytes": (old.download_bytes, new.download_bytes),
        "stored_bytes": (old.stored_bytes, new.stored_bytes),
    }
    known = [(name, one, other) for name, (one, other) in sizes.items() if one is not None and other is not None]
    for index, (name, one, other) in enumerate(known):
        if one != other:
            # The rule watches the download where there is one.
            yield Change("size-changed", None, None, name, one, other, ("size",) if other > one and not index else ())


def _gpu_changes(old: Baseline, new: Baseline) -> Iterator[Change]:
    before, after = ({each.name: each for each in side.loading} for side in (old, new))
    pairs = [(before[one], after[other]) for one, other in pair_names(list(before), list(after)) if one and other]
    for target in _shared_gpus(old, new):
        was, now = _overall(old, target), _overall(new, target)
        # One library that already failed must not hide another that now does.
        moves: list[tuple[str | None, str, str]] = [(None, was, now)]
        moves += [(b.name, a.verdicts.get(target, "none"), b.verdicts.get(target, "none")) for a, b in pairs]
        moves = [
            move for move in moves if move[1] != move[2] and not ("unknown" in move and old.problems + new.problems)
        ]
        lost = [move for move in moves if is_loss(move[1], move[2])]
        for library, one, other in (lost or moves)[:1]:
            change = (
                "gpu-lost" if lost else "gpu-gained" if RANKS[one] < RANKS["jit"] <= RANKS[other] else "gpu-changed"
            )
            yield Change(change, library, target, new.gpus[target], one, other, ("lost-gpu",) if lost else ())


def _driver_changes(old: Baseline, new: Baseline) -> Iterator[Change]:
    moves: dict[tuple[int | None, int | None], list[str]] = {}
    for target in _shared_gpus(old, new):
        was, now = _floor(old, target), _floor(new, target)
        # Code that loads and has no floor has an unknown one, which must not pass for the same.
        loads = all(_overall(side, target) in ("native", "jit", "partial") for side in (old, new))
        if was != now and (loads or (was and now)):
            moves.setdefault((was, now), []).append(new.gpus[target])
    for (was, now), names in moves.items():
        worse = ("driver",) if was and now and now > was else ()
        yield Change("driver-changed", None, None, ", ".join(names), was, now, worse)


def _shared_gpus(old: Baseline, new: Baseline) -> list[str]:
    """A snapshot knows only the GPUs of the release that wrote it."""
    return [target for target in new.gpus if target in old.gpus]


def _overall(side: Baseline, target: str) -> str:
    return overall([each.verdicts[target] for each in side.loading if target in each.verdicts] or ["none"])


def _floor(side: Baseline, target: str) -> int | None:
    return max((each.drivers[target] for each in side.loading if target in each.drivers), default=None)


def _library_changes(old: Baseline, new: Baseline, counts: Counter[str]) -> Iterator[Change]:
    before, after = ({each.name: each for each in side.libraries} for side in (old, new))
    nothing = Library("", (), None, ())
    for old_name, new_name in pair_names(list(before), list(after)):
        one, other, name = before.get(old_name or "", nothing), after.get(new_name or "", nothing), new_name or old_name
        if not (old_name and new_name):
            yield Change("library-added" if new_name else "library-removed", name, name=name)
        had, has = (Counter(build.target for _, builds in side.kernels for build in builds) for side in (one, other))
        yield from (
            Change("target-removed", name, each, old=had[each]) for each in one.targets if each not in other.targets
        )
        yield from (
            Change("target-added", name, each, new=has[each]) for each in other.targets if each not in one.targets
        )
        if one.ptx_version and other.ptx_version and one.ptx_version != other.ptx_version:
            yield Change("ptx-version-changed", name, old=one.ptx_version, new=other.ptx_version)
        for kernel, was, now in pair_kernels(one, other):
            if was == now:
                counts["kernel-identical"] += 1
            else:
                yield _kernel_change(name, kernel, was, now)


def _kernel_change(library: str | None, name: str, was: Build | None, now: Build | None) -> Change:
    one, other = (structs.asdict(build) if build else {} for build in (was, now))
    target = (one | other)["target"]
    if was is None or now is None:
        known = {field: value for field, value in (one | other).items() if field != "target" and value is not None}
        if now is None:
            return Change("kernel-removed", library, target, name, old=known)
        # Any new kernel has registers and code. Only stack and spills are something that it should not have.
        worse = tuple(rule for rule in ("stack", "spills") if any(known.get(field) for field in _WATCHED[rule]))
        return Change("kernel-added", library, target, name, new=known, regressions=worse)
    fields = [field for field in one if one[field] != other[field]]
    one, other = ({field: side[field] for field in fields} for side in (one, other))
    worse = tuple(
        rule for rule, watched in _WATCHED.items() if any(_growth(one, other, field) > 0 for field in watched)
    )
    return Change("kernel-changed", library, target, name, one, other, worse)


def _growth(old: dict[str, Any] | None, new: dict[str, Any], field: str) -> int:
    before, after = (0 if old is None else old.get(field)), new.get(field)
    return 0 if before is None or after is None else int(after - before)


def _severity(row: Change) -> tuple[int, int]:
    if not row.change.startswith("kernel-"):
        return -1, 0
    for rank, (rule, fields) in enumerate(_WATCHED.items()):
        if rule in row.regressions:
            return rank, -max(_growth(row.old, row.new, field) for field in fields)
    return len(_WATCHED), ("kernel-removed", "kernel-added", "kernel-changed").index(row.change)
