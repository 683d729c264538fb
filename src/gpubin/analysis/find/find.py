"""Which is the newest version that works on that GPU? Each is tried in turn, since any one release can be broken."""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Unpack

from msgspec import Struct
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gpubin.analysis.check import wording
from gpubin.analysis.check.answer import Question, answer
from gpubin.analysis.check.check import required
from gpubin.analysis.check.ignore import Waivers
from gpubin.analysis.check.judgement import Containers, Judgement
from gpubin.analysis.check.passes import judge
from gpubin.analysis.check.policy import alternatives
from gpubin.analysis.check.policy.extras import in_tables
from gpubin.analysis.check.result import Check, Status
from gpubin.analysis.find.lookup import FROM_SOURCE, IndexOptions, Lookup
from gpubin.analysis.find.wheels import MOVED_CODE, WheelRecord
from gpubin.errors import InputError, ReadError, RefusedError, UsageError
from gpubin.inventory.select import Patterns
from gpubin.io.span import escaped
from gpubin.iterables import grouped
from gpubin.loading import gpus as known_gpus
from gpubin.loading.gpus import Drivers, vendor_of, with_software
from gpubin.loading.linking import known
from gpubin.loading.records import LibraryRecord, Records
from gpubin.loading.select import RANKS
from gpubin.model import Loads
from gpubin.packages.index import requirements
from gpubin.packages.index.addresses import host_of, without_secrets
from gpubin.packages.index.index import Indexes, Release
from gpubin.packages.index.requirements import Wish
from gpubin.packages.index.resolve import UnresolvableError, resolve

# After so many versions in a row that say nothing about the GPU, older ones are unlikely to, and each costs a download.
_PATIENCE = 6
_NOT_ABOUT_THE_GPU = (
    "unread",
    "source-dependency",
    "cpu-build",
    "no-gpu-code",
    "missing-library",
    "unreachable-library",
)


class Attempt(Struct, frozen=True, kw_only=True):
    """One build of one version, with its dependencies."""

    version: str
    verdict: Loads
    reason: str
    status: Status
    cause: str | None
    file: str
    index: str
    """The host that lists it."""
    sampled: bool
    """Whether it was ruled out by the start of a library."""
    mend: str | None
    """A command that would make it work once it is installed."""
    fetched_bytes: int


class Newest(Struct, frozen=True, kw_only=True):
    package: str
    version: str | None
    command: str | None
    target: str
    """The Python and the platform that wheels were chosen for."""
    is_complete: bool
    """False if a version that might be the answer could not be read or was not tried."""
    untried: str | None
    """A requirement for the versions at which the search gave up."""
    fetched_bytes: int
    rows: tuple[Attempt, ...]
    check: Check | None
    """Of the version that works."""


class _Outcome(NamedTuple):
    verdict: Loads
    status: Status
    cause: str | None
    reason: str
    sampled: bool = False
    mend: str | None = None
    check: Check | None = None


def find(
    requirement: str,
    gpu: Patterns = "local",
    *,
    driver: Drivers = None,
    cuda: str | None = None,
    rocm: str | None = None,
    require: str = "jit",
    ignore: Patterns = None,
    **options: Unpack[IndexOptions],
) -> Newest:
    """The newest version that would pass `check` on all the GPUs, with the dependencies that pip would choose."""
    if (wanted := requirements.parse(requirement)).url:
        raise UsageError(f"{wanted.name}: that is one file, with no versions to search; give it to `gpubin check`")
    gpus = with_software(known_gpus.resolve(gpu), driver, {"cuda": cuda, "rocm": rocm})
    for one in gpus:
        if (software := vendor_of(one).software) and (mismatch := software.mismatch(one)):
            raise RefusedError(f"nothing works on {one.name} with that driver: {mismatch.reason}")
    wanted.marker, name = None, canonicalize_name(wanted.name)
    wish, question = Wish(requirements=[wanted]), Question(gpus, Waivers(ignore), (), required(require), are_named=True)
    rows, found, untried = list[Attempt](), None, None
    with Lookup(wish, question.waivers, **options) as lookup:
        indexes, spent = lookup.indexes, 0
        for release in _builds(indexes, wish):
            recent = [row for row in rows if row.cause != "source"][-_PATIENCE:]
            if sum(row.cause in _NOT_ABOUT_THE_GPU for row in recent) == _PATIENCE:
                untried = _spelled(
                    wanted, ",".join(filter(None, [str(wanted.specifier), f"<={release.version.public}"]))
                )
                break
            if (outcome := _tried(release, wish, lookup, question)) is None:
                continue
            rows.append(_row(release, outcome, indexes.client.fetched_bytes - spent))
            spent = indexes.client.fetched_bytes
            if outcome.status == "works":
                found = release, _command(release, wish, indexes), outcome.check
                break
    if not rows:
        raise InputError(indexes.why_none(name, wanted.specifier))
    is_doubtful = not found and any(row.status == "unknown" and row.cause != "source" for row in rows)
    is_doubtful |= all(row.cause == "source" for row in rows) or any(row.cause == "unread" for row in rows)
    return Newest(
        package=_spelled(wanted, ""),
        version=str(found[0].version) if found else None,
        command=found[1] if found else None,
        target=lookup.target.title,
        is_complete=not (untried or is_doubtful),
        untried=untried,
        fetched_bytes=indexes.client.fetched_bytes,
        rows=tuple(rows),
        check=found[2] if found else None,
    )


def _builds(indexes: Indexes, wish: Wish) -> list[Release]:
    """The best file of each version on each index, newest first. Source code counts where there is no wheel."""
    name, specifier = canonicalize_name((wanted := wish.requirements[0]).name), wanted.specifier
    for constraint in wish.constraints:
        if canonicalize_name(constraint.name) == name and (
            not constraint.marker or constraint.marker.evaluate(indexes.target.markers)
        ):
            specifier &= constraint.specifier
    versions = grouped(indexes.matching(name, specifier), lambda release: release.version)
    found = []
    for _, own in sorted(versions.items(), reverse=True):
        wheels = [release for release in own if release.wheel] or own[:1]
        best = (first for first, *_ in grouped(wheels, lambda release: release.place).values())
        # Mirrors list the same file.
        found += [same[0] for same in grouped(best, lambda release: release.digest or release).values()]
    return found


def _row(release: Release, outcome: _Outcome, fetched_bytes: int) -> Attempt:
    return Attempt(
        version=str(release.version),
        file=escaped(release.link.filename),
        index=escaped(host_of(release.place) or release.place),
        fetched_bytes=fetched_bytes,
        **{name: value for name, value in outcome._asdict().items() if name != "check"},
    )


def _tried(release: Release, wish: Wish, lookup: Lookup, question: Question) -> _Outcome | None:
    """None for a wheel that turns out to be for another Python. The cheapest way to rule it out comes first."""
    if release.wheel is None:
        return _Outcome("unknown", "unknown", "source", f"it has no wheel, and {FROM_SOURCE}")
    releases = [release]
    try:
        if not lookup.indexes.suits_python(release):
            return None
        if early := next(_obstacles([release], lookup, question, in_full=False), None):
            return early
        releases = resolve(lookup.indexes, wish, release)
        others = [one for one in reversed(releases) if one is not release and _may_decide(one, release, lookup)]
        early = next(_obstacles(others, lookup, question, in_full=False), None)
        if early := early or next(_obstacles([release, *others], lookup, question, in_full=True), None):
            return early
        return _judged(lookup.records(releases, wish, release.title, question.gpus), question)
    except UnresolvableError as error:
        return _Outcome("none", "fails", "unresolvable", f"it cannot be installed: {error}")
    except ReadError as error:
        return _Outcome("unknown", "unknown", "unread", str(error))
    finally:
        lookup.forget(releases)


def _may_decide(dependency: Release, release: Release, lookup: Lookup) -> bool:
    """A vendor's libraries count only for a package that has to do with GPUs itself."""
    if dependency.wheel is None or dependency.link.filename.endswith("-any.whl"):
        return False
    return not known.is_vendors(dependency.project) or known.named(release.project) is not known.UNLISTED


def _obstacles(releases: Iterable[Release], lookup: Lookup, question: Question, *, in_full: bool) -> Iterator[_Outcome]:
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


def _stopped_by(row: Judgement, *, sampled: bool) -> _Outcome:
    told = wording.explained(row)
    reason = f"{wording.library_name(row.origin.location)}: {told.why}"
    return _Outcome(row.verdict, "fails", told.row.cause, reason, sampled)


def _judged(records: Records, question: Question) -> _Outcome:
    result, _ = answer(records, judge(records, question.gpus, question.waivers), question)
    verdicts: list[Loads] = [whole.verdict for whole in result.gpus] or ["native"]
    verdict = min(verdicts, key=RANKS.__getitem__)
    if result.passed:
        return _Outcome(verdict, "works", None, "it passes check, with its dependencies", check=result)
    if not result.findings:
        return _Outcome("unknown", "unknown", "damaged", str(result.problems[0]))
    first = min(result.findings, key=lambda finding: finding.status != "fails")
    cause: str = first.cause
    if first.cause == "damaged" and (sources := [one for one in result.problems if one.message == FROM_SOURCE]):
        return _Outcome("unknown", "unknown", "source-dependency", f"it needs {sources[0]}")
    if first.cause in ("no-code", "wrong-vendor") and not any(row.has for row in result.rows):
        cause = "no-gpu-code"
    return _Outcome(verdict, first.status, cause, first.reason, mend=first.command)


def _spelled(wanted: Requirement, specifier: str) -> str:
    return wanted.name + f"[{','.join(sorted(wanted.extras))}]" * bool(wanted.extras) + specifier


def _command(release: Release, wish: Wish, indexes: Indexes) -> str:
    """One that makes pip take this very file."""
    wanted, version = wish.requirements[0], release.version
    ahead = [one for one in indexes.releases(release.project) if one.rank >= release.rank and one is not release]
    if any(one.version == version and not _is_same(one, release) for one in ahead):
        word = _spelled(wanted, f" @ {without_secrets(release.link.url_without_fragment)}")
    else:
        # `==` also matches a version with a label, such as +cu128.
        is_outranked = not version.local and any(
            one.version.local and one.version.public == str(version) for one in ahead
        )
        word = _spelled(wanted, f"{'===' if is_outranked else '=='}{version}")
    words = ["pip", "install", word, *wish.places.flags()]
    return escaped(_joined(words, is_windows=indexes.target.is_windows))


def _is_same(one: Release, other: Release) -> bool:
    return one.digest == other.digest if one.digest and other.digest else False


def _joined(words: Sequence[str], *, is_windows: bool) -> str:
    if not is_windows:
        return shlex.join(words)
    return " ".join(word if re.fullmatch(r"[\w.:/=+-]+", word) else f'"{word}"' for word in words)
