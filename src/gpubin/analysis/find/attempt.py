"""Trying one build of one version, with its dependencies."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gpubin.analysis.check import wording
from gpubin.analysis.check.answer import Question, answer
from gpubin.analysis.check.judgement import Containers, Judgement
from gpubin.analysis.check.passes import judge
from gpubin.analysis.check.policy import alternatives
from gpubin.analysis.check.policy.extras import in_tables
from gpubin.analysis.check.result import Check, Status
from gpubin.analysis.find.lookup import FROM_SOURCE, Lookup
from gpubin.analysis.find.wheels import MOVED_CODE, WheelRecord
from gpubin.errors import ReadError
from gpubin.loading.gpus import vendor_of
from gpubin.loading.linking import known
from gpubin.loading.records import LibraryRecord, Records
from gpubin.loading.select import RANKS
from gpubin.model import Loads
from gpubin.packages.index.index import ReleaseFile, UnresolvableError
from gpubin.packages.index.requirements import Wish
from gpubin.packages.index.resolve import resolve


class Fate(NamedTuple):
    verdict: Loads
    status: Status
    cause: str | None
    reason: str
    sampled: bool = False
    mend: str | None = None
    check: Check | None = None
    releases: Sequence[ReleaseFile] = ()
    """All that would be installed, if it works."""


def tried(release: ReleaseFile, wish: Wish, lookup: Lookup, question: Question) -> Fate | None:
    """None for a wheel that turns out to be for another Python. The cheapest way to rule it out comes first."""
    if release.wheel is None:
        return Fate("unknown", "unknown", "source", f"it has no wheel, and {FROM_SOURCE}")
    releases = [release]
    try:
        if not (metadata := lookup.indexes.metadata(release)).is_for_this_python:
            return None
        if metadata.flaw:
            raise UnresolvableError(metadata.flaw)
        if early := next(_obstacles([release], lookup, question, in_full=False), None):
            return early
        releases = resolve(lookup.indexes, wish, release)
        others = [one for one in reversed(releases) if one is not release and _may_decide(one, release)]
        early = next(_obstacles(others, lookup, question, in_full=False), None)
        if early := early or next(_obstacles([release, *others], lookup, question, in_full=True), None):
            return early
        return _judged(lookup.records(releases, wish, release.title, question.gpus), question)._replace(
            releases=releases
        )
    except UnresolvableError as error:
        return Fate("none", "fails", "unresolvable", f"it cannot be installed: {error}")
    except ReadError as error:
        return Fate("unknown", "unknown", "unread", str(error))
    finally:
        lookup.forget(releases)


def _may_decide(dependency: ReleaseFile, release: ReleaseFile) -> bool:
    """A vendor's libraries count only for a package that has to do with GPUs itself."""
    if dependency.wheel is None or dependency.link.filename.endswith("-any.whl"):
        return False
    return not known.is_vendors(dependency.project) or known.named(release.project) is not known.UNLISTED


def _obstacles(releases: Iterable[ReleaseFile], lookup: Lookup, question: Question, *, in_full: bool) -> Iterator[Fate]:
    """GPU code that fails whatever is installed beside it."""
    for release in releases if question.require != "partial" and not question.waivers.globs else ():
        assert release.wheel is not None
        wheel = lookup.known(release.wheel)
        if wheel is None and not in_full:
            yield from (_stopped_by(row, sampled=True) for row in lookup.sampled(release, question.gpus))
        # What has come whole is read now, so that it never has to come again.
        if wheel or in_full or release.wheel.has_arrived:
            rows = _failing_alone(lookup.whole(release.wheel), question)
            yield from (_stopped_by(row, sampled=False) for row in rows)


def _failing_alone(wheel: WheelRecord, question: Question) -> list[Judgement]:
    records = wheel.records
    if MOVED_CODE in wheel.open_ends:
        return []
    rivals = (own for gpu in question.gpus for own in alternatives.find(records, vendor_of(gpu)))
    chosen_by_runtime = {library for own in rivals for library in own.members}
    failing = [
        (row, row.origin)
        for row in judge(records, question.gpus)
        if isinstance(row.grounds, Containers) and isinstance(row.origin, LibraryRecord)
        if row.verdict in ("none", "partial") and not (row.aside or in_tables(row.origin, row.gpu))
    ]
    failing.sort(key=lambda pair: -sum(container.stored_bytes for container in pair[1].containers))
    return [row for row, library in failing if not (library.is_set or library in chosen_by_runtime)]


def _stopped_by(row: Judgement, *, sampled: bool) -> Fate:
    told = wording.explained(row)
    reason = f"{wording.library_name(row.origin.location)}: {told.why}"
    return Fate(row.verdict, "fails", told.row.cause, reason, sampled)


def _judged(records: Records, question: Question) -> Fate:
    result, _ = answer(records, judge(records, question.gpus, question.waivers), question)
    verdicts: list[Loads] = [whole.verdict for whole in result.gpus] or ["native"]
    verdict = min(verdicts, key=RANKS.__getitem__)
    if result.passed:
        return Fate(verdict, "works", None, "it passes check, with its dependencies", check=result)
    if not result.findings:
        return Fate("unknown", "unknown", "damaged", str(result.problems[0]))
    first = min(result.findings, key=lambda finding: finding.status != "fails")
    cause: str = first.cause
    if first.cause == "damaged" and (sources := [one for one in result.problems if one.message == FROM_SOURCE]):
        return Fate("unknown", "unknown", "source-dependency", f"it needs {sources[0]}")
    if first.cause in ("no-code", "wrong-vendor") and not any(row.has for row in result.rows):
        cause = "no-gpu-code"
    return Fate(verdict, first.status, cause, first.reason, mend=first.command)
