"""One candidate, opened once, put to each test that the settings ask for."""

import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, partial
from typing import Literal, TypeAlias

from msgspec import Struct, structs

from gpubin.analysis.check.check import check
from gpubin.analysis.check.ignore import Waivers
from gpubin.analysis.check.result import Check, Verdict
from gpubin.analysis.diff.diff import Diff, compare
from gpubin.analysis.gate import baselines
from gpubin.analysis.gate.baselines import Snapshot
from gpubin.analysis.gate.config import Settings
from gpubin.analysis.size.size import Size, over_budget, size
from gpubin.inventory.binary import Binary, inventory_of
from gpubin.inventory.objects import package_size
from gpubin.inventory.select import split_list
from gpubin.io.units import counted, format_size, listed, parse_size
from gpubin.loading.gpus import resolve
from gpubin.model import Location

Outcome: TypeAlias = Literal["pass", "fail", "unknown"]
Ignore: TypeAlias = tuple[str, ...]


class GateRow(Struct, frozen=True):
    """One test of one package, or of the files outside any."""

    file: str
    test: Literal["read", "load", "expect", "size", "baseline"]
    verdict: Outcome
    reason: str
    detail: Check | Size | Diff | None = None
    """What the function behind the test returned."""


def ignorer(ignore: Ignore) -> Callable[[str], bool]:
    """Whether a path is waived, by the rules of `check`."""
    waivers = Waivers(ignore)
    return lambda path: waivers.covers_place(Location(path))


class Trial:
    """Results are kept by the patterns that were ignored, since finding an idle pattern asks for several."""

    def __init__(self, title: str, binary: Binary, settings: Settings, sides: tuple[Snapshot, Snapshot] | None) -> None:
        self._title, self._binary, self._settings, self._sides = title, binary, settings, sides
        self._checked = cache(self._check)
        self._compared = cache(self._compare)
        # Comparing has decoded every image by now.
        self._needs_decoding = settings.verify and sides is None

    def _check(self, ignore: Ignore) -> Check:
        options = {name: getattr(self._settings, name) for name in ("driver", "cuda", "rocm", "require", "strict")}
        verify, self._needs_decoding = self._needs_decoding, False
        settings = self._settings
        return check(self._binary, settings.gpus, expect=settings.expect, ignore=ignore, verify=verify, **options)

    def _compare(self, waived: frozenset[str]) -> Diff:
        assert self._sides
        old, new = (baselines.without(side, waived.__contains__) for side in self._sides)
        rules, unjudged = split_list(self._settings.fail_on), list[str]()
        if old.stored_bytes == baselines.UNKNOWN_SIZE:
            unjudged = [rule for rule in rules if rule.startswith("size")]
            old = structs.replace(old, stored_bytes=new.stored_bytes)
        result = compare(old, new, fail_on=rules)
        return structs.replace(result, undecided=(*result.undecided, *unjudged))

    def _waived(self, ignore: Ignore) -> frozenset[str]:
        sides = self._sides or ()
        names = {each.name for side in sides for each in side.libraries}
        names |= {each.name for side in sides for each in side.loading}
        names |= {each.location.member or each.location.file for side in sides for each in side.problems}
        return frozenset(filter(ignorer(ignore), names))

    def _trouble(self, ignore: Ignore) -> Hashable:
        is_ignored = ignorer(ignore)
        found: list[Hashable] = []
        if self._settings.gpus or self._settings.expect:
            result = self._checked(ignore)
            found += [*result.unmet, *result.failures, *_doubts(result)]
        if self._sides:
            changes = self._compared(self._waived(ignore))
            rules = {*changes.failed, *changes.undecided}
            culprits = (row for row in changes.rows if rules & {*row.regressions, *row.undecided})
            found += [*rules, *((row.change, row.library, row.target, row.name, len(row.losses)) for row in culprits)]
        return frozenset([*found, *(each for each in self._binary.problems if not is_ignored(each.location.path))])

    def waives_something(self, pattern: str) -> bool:
        """On its own, or with the others: the kernels of one container may take several patterns."""
        ignore = self._settings.ignore
        if not (unwaived := self._trouble(())):
            return False
        others = tuple(each for each in ignore if each != pattern)
        return self._trouble((pattern,)) != unwaived or self._trouble(others) != self._trouble(ignore)

    def load_rows(self) -> Iterator[GateRow]:
        settings = self._settings
        if not (settings.gpus or settings.expect):
            return
        result = self._checked(settings.ignore)
        if settings.gpus:
            yield GateRow(self._title, "load", *_load_outcome(result, settings), result)
        if settings.expect:
            wanted, row = " ".join(settings.expect), partial(GateRow, self._title, "expect")
            if lacking := [f"{_base_name(each.file, each.member)}: {each.reason}" for each in result.unmet]:
                yield row("fail", f"{wanted} is not met: {listed(lacking, 1)}", result)
            elif result.problems:
                yield row("unknown", f"{wanted} is met by what could be read", result)
            else:
                yield row("pass", f"every container with kernels has {wanted}", result)

    def size_rows(self) -> Iterator[GateRow]:
        if self._settings.max_download is None:
            return
        budget, row = parse_size(self._settings.max_download), partial(GateRow, self._title, "size")
        download, about, result = package_size(inventory_of(self._binary).parts()), "", None
        # Sharing out the bytes takes seconds, and a package that fits has no need of it.
        if download is None or download > budget:
            result = size(self._binary)
            download, about = result.total.download_bytes, "about " * result.total.download_estimated
        if result and (excess := over_budget(result.total, budget)):
            yield row("fail", excess, result)
        else:
            yield row("pass", f"the download is {about}{format_size(download)} of {format_size(budget)}", result)

    def baseline_row(self, against: str) -> GateRow:
        assert self._sides
        waived, built = self._waived(self._settings.ignore), {each.name for each in self._sides[1].libraries}
        result, row = self._compared(waived), partial(GateRow, self._title, "baseline")
        doubts = [f"cannot judge {', '.join(result.undecided)}"] * bool(result.undecided)
        doubts += [f"a side could not be read in full ({problem})" for problem in result.problems[:1]]
        doubts += ["ignore leaves nothing to compare"] * bool(built and built <= waived)
        if result.failed:
            return row("fail", "; ".join([f"breaks {', '.join(result.failed)} against {against}", *doubts]), result)
        if doubts:
            return row("unknown", f"against {against}: {'; '.join(doubts)}", result)
        counts = ", ".join(f"{count:,} {word}" for word, count in result.kernels.items() if count)
        rules = ", ".join(split_list(self._settings.fail_on)) or "none"
        kernels = f"; kernels: {counts}" if counts else ""
        return row("pass", f"breaks no rule ({rules}) against {against}{kernels}", result)


def _base_name(file: str, member: str | None) -> str:
    return os.path.basename(member or file)


def _doubts(result: Check) -> list[Verdict]:
    return [row for row in result.rows if row.decides and row.verdict == "unknown"]


def _load_outcome(result: Check, settings: Settings) -> tuple[Outcome, str]:
    def culprits(rows: Sequence[Verdict]) -> str:
        gpus: dict[str, list[str]] = {}
        for row in rows:
            gpus.setdefault(row.verdict, []).append(row.gpu)
        verdicts = "; ".join(f"{verdict} on {listed(names, 6)}" for verdict, names in gpus.items())
        return f"{listed([_base_name(row.file, row.member) for row in rows], 2)}: {verdicts}"

    if result.failures:
        only_slow = all(row.verdict == "jit" for row in result.failures)
        return "fail", culprits(result.failures) + (", and native is required" if only_slow else "")
    if doubts := _doubts(result):
        return "unknown", culprits(doubts)
    judged = {whole.gpu for whole in result.gpus}
    if unjudged := [gpu.name for gpu in resolve(settings.gpus) if gpu.name not in judged]:
        return "unknown", f"ignore leaves nothing to judge on {listed(unjudged, 6)}"
    clauses = [", ".join(f"{whole.verdict} on {whole.gpu}" for whole in result.gpus)]
    if floors := [whole.min_driver for whole in result.gpus if whole.min_driver]:
        clauses.append(f"needs driver {max(floors)} or newer")
    skipped = list(result.not_judged)
    if others := {(row.file, row.member) for row in result.rows} - {
        (r.file, r.member) for r in result.rows if r.decides
    }:
        skipped.append(counted(len(others), "alternative build or extra", "alternative builds or extras"))
    if any(row.variants for row in result.rows if row.decides):
        skipped.append("containers that are variants for other GPUs")
    return "pass", "; ".join([*clauses, *([f"not counted: {', '.join(skipped)}"] if skipped else [])])
