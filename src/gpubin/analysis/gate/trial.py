"""The tests of one package: the load check, the size budget and the comparison with its baseline."""

import functools
import os
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Literal, TypeAlias

from msgspec import Struct, structs

from gpubin.analysis.check.check import check
from gpubin.analysis.check.ignore import Waivers
from gpubin.analysis.check.result import Check, Status, Unmet, Verdict, beyond_rows
from gpubin.analysis.check.stories import cause_title, with_driver
from gpubin.analysis.diff.diff import Diff, compare, parse_rule
from gpubin.analysis.diff.worse import what_got_worse
from gpubin.analysis.gate import baselines, waived
from gpubin.analysis.gate.config import Settings
from gpubin.analysis.size.size import Size, over_budget, size
from gpubin.analysis.snapshot.file import Snapshot
from gpubin.inventory.binary import Binary, inventory_of
from gpubin.inventory.objects import package_size
from gpubin.inventory.select import split_list
from gpubin.io.units import counted, format_size, listed, parse_size
from gpubin.iterables import collected, grouped
from gpubin.loading.gpus import resolve
from gpubin.model import Problem

GateVerdict: TypeAlias = Literal["pass", "fail", "unknown"]
_Test: TypeAlias = Literal["read", "load", "expect", "size", "baseline"]
_Detail: TypeAlias = Check | Size | Diff | None
_Ignore: TypeAlias = tuple[str, ...]


class GateRow(Struct, frozen=True, kw_only=True):
    """One test of one package, or of the files outside any."""

    file: str
    test: _Test
    verdict: GateVerdict
    reason: str
    detail: _Detail
    """What the function behind the test returned."""


class Trial:
    """Results are kept by the patterns that were ignored, since finding an idle pattern asks for several."""

    def __init__(self, title: str, binary: Binary, settings: Settings, sides: tuple[Snapshot, Snapshot] | None) -> None:
        self._title, self._binary, self._settings, self._sides = title, binary, settings, sides
        self._checked, self._compared = functools.cache(self._check), functools.cache(self._compare)
        # Comparing has decoded every image by now.
        self._needs_decoding = settings.verify and sides is None

    def row(self, test: _Test, verdict: GateVerdict, reason: str, detail: _Detail = None) -> GateRow:
        return GateRow(file=self._title, test=test, verdict=verdict, reason=reason, detail=detail)

    def problems(self, ignore: _Ignore) -> list[Problem]:
        return waived.other_problems(inventory_of(self._binary), Waivers(ignore))

    def _check(self, ignore: _Ignore) -> Check:
        options = {name: getattr(self._settings, name) for name in ("driver", "cuda", "rocm", "require", "strict")}
        verify, self._needs_decoding = self._needs_decoding, False
        settings = self._settings
        # The gate has opened it, with or without the cache.
        options |= {"expect": settings.expect, "ignore": ignore, "verify": verify, "cache": False}
        return check(self._binary, settings.gpus, **options)

    def _compare(self, ignore: _Ignore) -> Diff:
        assert self._sides
        left_out = self._waived(ignore)
        old, new = (baselines.without(side, left_out) for side in self._sides)
        rules, unjudged = split_list(self._settings.fail_on), list[str]()
        if old.stored_bytes == baselines.UNKNOWN_SIZE:
            unjudged = [rule for rule in rules if parse_rule(rule)[1] == "size"]
            old = structs.replace(old, stored_bytes=new.stored_bytes)
        result = compare(old, new, fail_on=rules, is_waived=Waivers(ignore).covers_name)
        return structs.replace(result, undecided=(*result.undecided, *unjudged))

    def _waived(self, ignore: _Ignore) -> frozenset[str]:
        names = (name for side in self._sides or () for name in baselines.names_in(side))
        return waived.libraries(inventory_of(self._binary), Waivers(ignore), names)

    def _trouble(self, ignore: _Ignore) -> Hashable:
        found: list[Hashable] = []
        if self._settings.gpus or self._settings.expect:
            result = self._checked(ignore)
            found += [*result.unmet, *result.failures, *_doubts(result), *beyond_rows(result)]
        if self._sides:
            changes = self._compared(ignore)
            rules = {*changes.failed, *changes.undecided}
            culprits = (row for row in changes.rows if rules & {*row.regressions, *row.undecided})
            found += [*rules, *((row.change, row.library, row.target, row.name, len(row.losses)) for row in culprits)]
        return frozenset([*found, *self.problems(ignore)])

    def waives_something(self, pattern: str) -> bool:
        """On its own, or with the others: the kernels of one container may take several patterns."""
        ignore = self._settings.ignore
        if not (unwaived := self._trouble(())):
            return False
        others = tuple(other for other in ignore if other != pattern)
        return self._trouble((pattern,)) != unwaived or self._trouble(others) != self._trouble(ignore)

    def read_rows(self, unread: Sequence[Problem]) -> Iterator[GateRow]:
        if unread:
            more = f" (and {counted(len(unread) - 1, 'more problem')})" if len(unread) > 1 else ""
            yield self.row("read", "unknown", f"{unread[0]}{more}")
        elif next(self._binary.objects(), None) is None:
            reason = "there is no GPU code in it; if there should be none, leave it out of paths"
            yield self.row("read", "unknown", reason)

    def load_rows(self) -> Iterator[GateRow]:
        settings = self._settings
        if not (settings.gpus or settings.expect):
            return
        result = self._checked(settings.ignore)
        if settings.gpus:
            yield self.row("load", *_load_verdict(result, settings), result)
        if settings.expect:
            wanted, row = " ".join(settings.expect), partial(self.row, "expect")
            if lacking := [f"{_base_name(unmet)}: {unmet.reason}" for unmet in result.unmet]:
                yield row("fail", f"{wanted} is not met: {listed(lacking, 1)}", result)
            elif result.problems:
                yield row("unknown", f"{wanted} is met by what could be read", result)
            else:
                yield row("pass", f"every container with kernels has {wanted}", result)

    def size_rows(self) -> Iterator[GateRow]:
        if self._settings.max_download is None:
            return
        budget, row = parse_size(self._settings.max_download), partial(self.row, "size")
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
        left_out, built = self._waived(self._settings.ignore), {library.name for library in self._sides[1].libraries}
        result, row = self._compared(self._settings.ignore), partial(self.row, "baseline")
        doubts = [f"cannot judge {', '.join(result.undecided)}"] * bool(result.undecided)
        doubts += [f"a side could not be read in full ({problem})" for problem in result.problems[:1]]
        doubts += ["ignore leaves nothing to compare"] * bool(built and built <= left_out)
        if result.failed:
            return row(
                "fail",
                "; ".join([f"breaks {', '.join(result.failed)} against {against}", *doubts]) + and_worse(result),
                result,
            )
        if doubts:
            return row("unknown", f"against {against}: {'; '.join(doubts)}{and_worse(result)}", result)
        counts = ", ".join(f"{count:,} {word}" for word, count in result.kernels.items() if count)
        rules = ", ".join(split_list(self._settings.fail_on)) or "none"
        rest = and_worse(result) or f"; kernels: {counts}" * bool(counts)
        return row("pass", f"breaks no rule ({rules}) against {against}{rest}", result)


def and_worse(result: Diff) -> str:
    worse = "; ".join(what_got_worse(result.rows))
    return f"; worse: {worse}" if worse else ""


def _base_name(row: Verdict | Unmet) -> str:
    return os.path.basename(row.member or row.file)


def _doubts(result: Check) -> list[Verdict]:
    return [row for row in result.rows if row.decides and row.verdict == "unknown"]


def _load_verdict(result: Check, settings: Settings) -> tuple[GateVerdict, str]:
    def culprits(rows: Sequence[Verdict]) -> str:
        by_verdict = grouped(rows, lambda row: row.verdict).items()
        verdicts = "; ".join(f"{verdict} on {listed((row.gpu for row in own), 6)}" for verdict, own in by_verdict)
        return f"{listed(map(_base_name, rows), 2)}: {verdicts}"

    def causes(status: Status) -> str:
        own = (finding for finding in beyond_rows(result) if finding.status == status)
        return listed((f"{cause_title(finding, len(result.gpus))}: {finding.reason}" for finding in own), 1)

    if failing := causes("fails"):
        return "fail", failing
    if result.failures:
        only_slow = all(row.verdict == "jit" for row in result.failures)
        return "fail", culprits(result.failures) + (", and native is required" if only_slow else "")
    if doubtful := causes("unknown"):
        return "unknown", doubtful
    if doubts := _doubts(result):
        return "unknown", culprits(doubts)
    judged = {whole.gpu for whole in result.gpus}
    if unjudged := [gpu.name for gpu in resolve(settings.gpus) if gpu.name not in judged]:
        return "unknown", f"ignore leaves nothing to judge on {listed(unjudged, 6)}"
    named = collected((whole.verdict, whole.gpu + with_driver(whole, result.gpus)) for whole in result.gpus)
    clauses = [f"{verdict} on {', '.join(gpus)}" for verdict, gpus in named.items()]
    if floors := [whole.min_driver for whole in result.gpus if whole.min_driver]:
        clauses.append(f"needs driver {max(floors)} or newer")
    skipped = list(result.not_judged)
    deciding = {(row.file, row.member) for row in result.rows if row.decides}
    if others := {(row.file, row.member) for row in result.rows} - deciding:
        skipped.append(counted(len(others), "alternative build or extra", "alternative builds or extras"))
    if any(row.variants for row in result.rows if row.decides):
        skipped.append("containers that are variants for other GPUs")
    return "pass", "; ".join([*clauses, *([f"not counted: {', '.join(skipped)}"] if skipped else [])])
