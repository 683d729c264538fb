"""What changed between two builds."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpubin.analysis.diff.gpus import gpu_changes
from gpubin.analysis.diff.kernels import MEASURES, Weighed, kernel_change
from gpubin.analysis.diff.kernels import Change as Change
from gpubin.analysis.diff.pairing import emptied, pair_names
from gpubin.analysis.diff.scope import DiffScope
from gpubin.analysis.snapshot import file
from gpubin.analysis.snapshot.file import DEBUG_LEVELS, Record, Snapshot, StoredLibrary
from gpubin.analysis.snapshot.snapshot import capture
from gpubin.errors import InputError, UsageError
from gpubin.fields import COMPARED_FIELDS
from gpubin.inventory.binary import Binary, Inputs, opened
from gpubin.inventory.inputs import Piped
from gpubin.inventory.names import name_matcher
from gpubin.inventory.select import Patterns, split_list
from gpubin.io.units import parse_size
from gpubin.loading.gpus import resolve
from gpubin.model import Gpu, Problem

RULES = (
    *("lost-gpu", "jit", "driver", "stack", "spills", "registers", "shared", "occupancy", "fp64", "tensor"),
    *("debug", "size"),
)
_REMOVALS = ("library-removed", "library-emptied", "target-removed", "kernel-removed", "gpu-lost")
_ADDITIONS = ("library-added", "target-added", "kernel-added", "gpu-gained")


class Diff(Struct, frozen=True, kw_only=True):
    rows: tuple[Change, ...]
    """Changes to the whole first, then kernels, the worst regression first."""
    kernels: dict[str, int]
    """How many were `added`, `removed`, `changed` and `identical`, on the targets that both sides have."""
    failed: tuple[str, ...]
    """The `fail_on` rules that were hit."""
    problems: tuple[Problem, ...]
    undecided: tuple[str, ...]
    """The `fail_on` rules that cannot be judged, because a side does not record what they watch."""


def diff(
    old: Inputs | Binary,
    new: Inputs | Binary,
    *,
    fail_on: Patterns = None,
    name: Patterns = None,
    target: Patterns = None,
    gpu: Patterns = None,
) -> Diff:
    """Either side may be the path of a snapshot. `name`, `target` and `gpu` limit what is compared."""
    written = split_list(fail_on)
    # A misspelt rule or GPU is reported before gigabytes are read.
    for rule in written:
        parse_rule(rule)
    gpus = [] if gpu is None else resolve(gpu)
    return compare(_baseline(old), _baseline(new), fail_on=written, name=name, target=target, gpus=gpus)


def compare(
    before: Snapshot,
    after: Snapshot,
    *,
    fail_on: list[str],
    name: Patterns = None,
    target: Patterns = None,
    gpus: Sequence[Gpu] = (),
    is_waived: Callable[[str], bool] = lambda _: False,
) -> Diff:
    """A kernel that `is_waived` has no rows, and loses no GPU."""
    rules = list(map(parse_rule, fail_on))
    shared = tuple(
        field for field in (*COMPARED_FIELDS, file.COPY_FIELD) if field in before.fields and field in after.fields
    )
    before, after = file.narrowed(before, shared), file.narrowed(after, shared)
    after = replace(after, libraries=after.libraries + tuple(map(_nothing, emptied(before, after))))
    scope, counts = DiffScope(before, after, target, gpus), Counter[str]()
    rows = [*_size_changes(before, after), *gpu_changes(before, after, scope.gpus, is_waived)]
    ranked: list[Weighed] = []
    matches = (lambda _: True) if name is None else name_matcher([name] if isinstance(name, str) else name)
    rows += _library_changes(before, after, scope, lambda one: matches(one) and not is_waived(one), ranked, counts)
    rows += [row for row, _ in sorted(ranked, key=_severity)]
    # What seems to be missing from a side that could not be read in full may be in the unread part.
    unsure = (*(_REMOVALS if after.problems else ()), *(_ADDITIONS if before.problems else ()))
    unsure += ("gpu-changed",) if unsure else ()
    rows = [row for row in rows if row.change not in unsure]
    counts.update(row.change for row in rows)
    kernels = {word: counts[f"kernel-{word}"] for word in ("added", "removed", "changed", "identical")}
    failed = tuple(written for written, rule, allowed in rules if any(_breaks(row, rule, allowed) for row in rows))
    undecided = tuple(rule for _, rule, _ in rules if rule not in failed and _undecided(rule, rows, before, after))
    problems = tuple(dict.fromkeys([*before.problems, *after.problems]))
    return Diff(rows=tuple(rows), kernels=kernels, failed=failed, problems=problems, undecided=undecided)


def _nothing(name: str) -> StoredLibrary[Record]:
    return StoredLibrary(name=name, targets=(), ptx_version=None, kernels=())


def _baseline(source: Inputs | Binary) -> Snapshot:
    with opened(source) as inventory:
        only = inventory.inputs[0] if len(inventory.inputs) == 1 else None
        if isinstance(only, str) and (stored := file.load(only, inventory.limits)):
            return stored
        # Taking a mangled snapshot for an empty binary would report everything as added.
        if not any(part.is_recognised or part.containers or part.problems for part in inventory.parts()):
            if isinstance(only, Piped):
                raise InputError("standard input is not a binary or an archive; a snapshot must be given as a file")
            if isinstance(only, str) and os.path.isfile(only):
                raise InputError(f"{inventory.titles()[0]}: not a snapshot, a binary or an archive; is it damaged?")
        return capture(inventory)


def parse_rule(written: str) -> tuple[str, str, float | int]:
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


def _size_changes(old: Snapshot, new: Snapshot) -> Iterator[Change]:
    sizes = [(name, getattr(old, name), getattr(new, name)) for name in ("download_bytes", "stored_bytes")]
    for index, (name, one, other) in enumerate(row for row in sizes if None not in row):
        if one != other:
            # The rule watches the download where there is one.
            worse = ("size",) if other > one and not index else ()
            yield Change(change="size-changed", name=name, old=one, new=other, regressions=worse)


def _library_changes(
    old: Snapshot,
    new: Snapshot,
    scope: DiffScope,
    wanted: Callable[[str], bool],
    kernels: list[Weighed],
    counts: Counter[str],
) -> Iterator[Change]:
    """Yields the changes to whole libraries. Those to kernels go to `kernels`, each with its weight."""
    before, after = ({each.name: each for each in side.libraries} for side in (old, new))
    nothing = _nothing("")
    for old_name, new_name in pair_names(list(before), list(after)):
        one, other, name = before.get(old_name or "", nothing), after.get(new_name or "", nothing), new_name or old_name
        if not scope.covers(one, other):
            continue
        if not (old_name and new_name):
            yield Change(change="library-added" if new_name else "library-removed", library=name, name=name)
        elif new_name in new.host_only:
            yield Change(change="library-emptied", library=name, name=name)
        for target in (target for target in scope.targets_of(one) if target not in other.targets):
            yield Change(change="target-removed", library=name, target=target, old=scope.kernel_count(one, target))
        for target in (target for target in scope.targets_of(other) if target not in one.targets):
            yield Change(change="target-added", library=name, target=target, new=scope.kernel_count(other, target))
        if one.ptx_version and other.ptx_version and one.ptx_version != other.ptx_version:
            yield Change(change="ptx-version-changed", library=name, old=one.ptx_version, new=other.ptx_version)
        if (before_debug := one.debug if old_name else "none") and other.debug and before_debug != other.debug:
            worse = ("debug",) if DEBUG_LEVELS.index(other.debug) > DEBUG_LEVELS.index(before_debug) else ()
            yield Change(change="debug-changed", library=name, old=before_debug, new=other.debug, regressions=worse)
        for kernel, was, now in scope.pairs(one, other):
            if not wanted(kernel):
                continue
            if was != now and (changed := kernel_change(name, kernel, was, now, new.fields)):
                kernels.append(changed)
            else:
                counts["kernel-identical"] += 1


def _severity(ranked: Weighed) -> tuple[int, float]:
    row, size = ranked
    if row.regressions:
        return list(MEASURES).index(row.regressions[0]), -size
    return len(MEASURES), ("kernel-removed", "kernel-added", "kernel-changed").index(row.change)


def _undecided(rule: str, rows: Sequence[Change], old: Snapshot, new: Snapshot) -> bool:
    if rule == "debug":
        has_debug = any(library.debug not in (None, "none") for library in new.libraries)
        is_known = [any(library.debug for library in side.libraries) or not side.libraries for side in (old, new)]
        return not is_known[1] or (has_debug and not is_known[0])
    return any(rule in row.undecided for row in rows)
