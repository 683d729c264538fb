"""From the judgements of the libraries to the whole answer, with a line for each package and each root cause."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec import structs
from packaging.utils import canonicalize_name

from gpubin import registry
from gpubin.analysis.check import stories, wording
from gpubin.analysis.check.ignore import NOTHING_WAIVED, Waivers
from gpubin.analysis.check.judgement import Absence, Aside, Judgement
from gpubin.analysis.check.other_build import find_command
from gpubin.analysis.check.packages.examine import Examiner, examine
from gpubin.analysis.check.packages.judge import Judged, Judges, Line
from gpubin.analysis.check.packages.mends import mend
from gpubin.analysis.check.packages.shell import Shell
from gpubin.analysis.check.packages.troubles import Trouble
from gpubin.analysis.check.packages.wording import words_of
from gpubin.analysis.check.result import Check, Explanation, GpuVerdict, PackageVerdict, RootCause, Status, by_gpu
from gpubin.errors import UsageError
from gpubin.io.span import escaped
from gpubin.io.units import counted, listed
from gpubin.iterables import grouped
from gpubin.loading.linking import known
from gpubin.loading.records import Records
from gpubin.loading.select import RANKS, loads
from gpubin.model import Gpu, Loads, Location

_GPUS_ADVISED = 3


class Question(NamedTuple):
    gpus: Sequence[Gpu]
    waivers: Waivers = NOTHING_WAIVED
    packages: Collection[str] = ()
    require: Loads = "jit"
    strict: bool = False
    is_private: bool = False
    """Whether commands leave out where the environment lies."""
    are_named: bool = False
    """Whether the user chose the GPUs, and so needs all of them to work."""
    index_flags: Sequence[str] = ()
    """What a command needs in order to look for packages where this question did."""
    examine: Examiner = examine
    """A probe's loads the libraries, where the model's predicts."""
    found: Sequence[RootCause] = ()
    """What a probe found outside the packages. One with no file is a fault of the machine."""


class _Case(NamedTuple):
    """One GPU with one driver."""

    gpu: Gpu
    judgements: list[Judgement]
    rows: list[Explanation]
    lines: list[PackageVerdict]
    causes: list[RootCause]


def answer(records: Records, judgements: Sequence[Judgement], question: Question) -> tuple[Check, list[Judgement]]:
    """A pure function, if `question.examine` is. Also gives the judgement behind each row."""
    asked = question.packages
    judges = Judges(records.environments, question.waivers, asked, question.examine)
    cases, wholes, others = list[_Case](), list[GpuVerdict](), dict[str, None]()
    for gpu in {_key(gpu): gpu for gpu in question.gpus}.values():
        own = [row for row in judgements if _key(row.gpu) == _key(gpu)]
        judged = judges.on(gpu.vendor, own)
        own = _narrowed(own, judged, question)
        rows = [_explained(row, judged.lines, question) for row in own]
        found = [structs.replace(one, gpus=(gpu.name,)) for one in question.found if gpu.name in one.gpus]
        causes = [*found, *_of_troubles(judged.lines, gpu, question), *_of_rows(rows, own, judged.lines, question)]
        lines = list(_verdicts(judged.lines, own, rows, gpu, question))
        if any(one.status == "fails" and not one.file for one in found):
            lines = [structs.replace(line, status="fails") for line in lines]
        wholes += _wholes(rows, lines, causes, gpu)
        cases.append(_Case(gpu, own, rows, lines, causes))
        others |= {f"{escaped(one.title)}, {_built_for(vendors)}": None for one, vendors in judged.others.items()}
    findings = (*(one for one in question.found if not one.gpus), *_in_order(cases))
    # Where a GPU has several drivers, its rows and packages are those of the one that fares worst.
    cases = [max(own, key=_badness) for own in grouped(cases, lambda case: _key(case.gpu)[:2]).values()]
    explanations = [told for case in cases for told in case.rows]
    if unknown := [name for name in asked if not judges.has(name) and not _is_in_rows(name, records)]:
        names = listed(judges.names() or filter(None, (library.project for library in records.libraries)))
        raise UsageError(f"no package {unknown[0]!r} here uses a GPU" + f"; those that may are {names}" * bool(names))
    verdicts = tuple(explanation.row for explanation in explanations)
    result = Check(
        rows=verdicts,
        failures=tuple(told.row for told in explanations if _status(told, question) == "fails"),
        problems=tuple(damage.problem for damage in question.waivers.not_covered(records.damage)),
        gpus=tuple(wholes),
        packages=tuple(line for case in cases for line in case.lines),
        findings=findings,
        unmet=(),
        not_judged=(*dict(wording.not_judged(records, question.gpus, question.waivers)), *others),
        _explanations=tuple(explanations),
        _other_builds=tuple(others),
    )
    return result, [row for case in cases for row in case.judgements]


def _explained(row: Judgement, lines: Sequence[Line], question: Question) -> Explanation:
    if not (told := wording.explained(row)).wants_other_build:
        return told
    gpus = [gpu for gpu in question.gpus if gpu.vendor == row.gpu.vendor] if question.are_named else [row.gpu]
    command = find_command(row, lines, gpus, question.index_flags)
    return structs.replace(told, row=structs.replace(told.row, find=command))


def _key(gpu: Gpu) -> tuple[str, str, int | None]:
    return gpu.name, gpu.target, gpu.driver


def _badness(case: _Case) -> tuple[bool, bool]:
    return any(cause.status == "fails" for cause in case.causes), bool(case.causes)


def _in_order(cases: Sequence[_Case]) -> tuple[RootCause, ...]:
    """Only a few are shown, so every GPU's first cause comes before any GPU's second."""
    placed = (pair for case in cases for pair in enumerate(case.causes))
    same = grouped(placed, lambda pair: _same_cause(pair[1])).values()
    ordered = sorted(same, key=lambda pairs: min(place for place, _ in pairs))
    return tuple(_merged([cause for _, cause in pairs]) for pairs in ordered)


def _same_cause(finding: RootCause) -> RootCause:
    """The words about GPU code name the GPU."""
    return structs.replace(
        finding, gpus=(), advice=None, find=None, reason="" if finding.is_of_rows else finding.reason
    )


def _merged(on_each: Sequence[RootCause]) -> RootCause:
    """The first GPU's reason stands for the rest."""
    on_each = [own[0] for own in grouped(on_each, lambda finding: finding.gpus).values()]
    ways = grouped(on_each, lambda finding: finding.advice)
    each = [f"for {listed(one.gpus[0] for one in own)}, {way}" for way, own in ways.items() if way]
    advice = "; ".join(each[:_GPUS_ADVISED]) if len(ways) > 1 else on_each[0].advice
    return structs.replace(on_each[0], gpus=tuple(finding.gpus[0] for finding in on_each), advice=advice)


def _built_for(vendors: Sequence[str]) -> str:
    titles = " and ".join(registry.index().vendors[name].title for name in vendors)
    return f"a build for {titles} GPUs" if vendors else "a CPU build"


def _is_in_rows(name: str, records: Records) -> bool:
    return any(canonicalize_name(library.project or "") == canonicalize_name(name) for library in records.libraries)


def _narrowed(rows: list[Judgement], judged: Judged, question: Question) -> list[Judgement]:
    if asked := set(map(canonicalize_name, question.packages)):
        used = {place for line in judged.lines for place in line.places}
        own = [
            row for row in rows if row.origin.location in used or canonicalize_name(row.origin.project or "") in asked
        ]
        rows = own if own or judged.lines else [row for row in rows if isinstance(row.grounds, Absence)]

    def aside(row: Judgement) -> Aside | None:
        project = canonicalize_name(row.origin.project or "")
        if project in asked and known.is_vendors(project) and row.aside and row.aside.why == "optional":
            return None
        return row.aside or (Aside("unused") if row.origin.location in judged.unused and not asked else None)

    return rows if question.strict else [structs.replace(row, aside=aside(row)) for row in rows]


def _status(told: Explanation, question: Question) -> Status:
    row = told.row
    if not row.decides or (row.verdict != "unknown" and RANKS[row.verdict] >= RANKS[question.require]):
        return "works"
    return "unknown" if row.verdict == "unknown" else "fails"


def _place(told: Explanation) -> Location:
    return Location(told.row.file, told.row.member)


def _of_troubles(lines: Sequence[Line], gpu: Gpu, question: Question) -> Iterator[RootCause]:
    affected = grouped(((trouble, line) for line in lines for trouble in line.troubles), lambda pair: pair[0].root)
    for pairs in affected.values():
        trouble, file = pairs[0][0], pairs[0][0].file
        words, shell = words_of(trouble), Shell(trouble.graph.environment, is_private=question.is_private)
        command, advice = mend(trouble, shell)
        yield RootCause(
            cause=words.cause,
            status="fails" if trouble.is_sure else "unknown",
            packages=tuple(dict.fromkeys(escaped(line.package.title) for _, line in pairs)),
            gpus=(gpu.name,),
            file=(file.location.path if file.location else escaped(file.path)) if file else None,
            reason=escaped(shell.in_prose(words.why)),
            error=words.error and escaped(words.error),
            advice=advice and escaped(advice),
            command=command,
            environment=_environment(pairs[0][1]),
        )


def _environment(line: Line) -> str:
    return escaped(line.graph.environment.prefix or line.package.site)


def _of_rows(
    rows: Sequence[Explanation], judgements: Sequence[Judgement], lines: Sequence[Line], question: Question
) -> Iterator[RootCause]:
    # That there is no code for the GPU needs no saying where a package's build is to blame.
    is_explained = any(trouble.is_sure for line in lines for trouble in line.troubles)
    absent = [told for told, row in zip(rows, judgements, strict=True) if isinstance(row.grounds, Absence)]
    rest = (told for told in rows if not (is_explained and told in absent))
    bad = sorted((told for told in rest if _status(told, question) != "works"), key=lambda told: stories.stake([told]))
    users = {told: [line for line in lines if _place(told) in line.places or told in absent] for told in bad}
    failing = {(told.row.cause, line) for told in bad for line in users[told]}

    def root(told: Explanation) -> tuple[object, ...]:
        """One driver is too old for everything. Otherwise the lowest package that has the same trouble is to blame."""
        cause, own = told.row.cause, users[told]
        below = (
            one for line in own[:1] for one in lines if one is line or one.package in line.graph.requires(line.package)
        )
        first = next((line for line in below if (cause, line) in failing), told.row.package)
        return (cause,) if cause == "driver" else (cause, _status(told, question), first)

    for key, own in grouped(bad, root).items():
        lead = next((told for told in own if isinstance(key[-1], Line) and key[-1] in users[told]), own[0])
        row, blamed = lead.row, [line for line in lines if any(line in users[told] for told in own)]
        more = f" (and {counted(len(own) - 1, 'other library')})" if own[1:] else ""
        why = lead.why + f"; affects {lead.affects}" * bool(row.verdict == "partial" and lead.affects)
        commands = dict.fromkeys(told.row.command for told in own)
        titles = [escaped(line.package.title) for line in blamed] or filter(None, (told.row.package for told in own))
        yield RootCause(
            cause=row.cause or "no-code",
            status=_status(lead, question),
            packages=tuple(dict.fromkeys(titles)),
            gpus=(row.gpu,),
            file=_place(lead).path,
            reason=f"{wording.library_name(_place(lead))}{more}: {why}" if row.has or row.min_driver else why,
            error=row.error,
            advice=lead.way_out if lead.way_out != row.command else None,
            command=" && ".join(filter(None, commands)) if all(commands) else row.command,
            find=row.find,
            environment=_environment(blamed[0]) if blamed else None,
            is_of_rows=True,
        )


def _verdicts(
    lines: Sequence[Line], rows: Sequence[Judgement], explanations: Sequence[Explanation], gpu: Gpu, question: Question
) -> Iterator[PackageVerdict]:
    """A package that is not installed anywhere, such as a wheel, is judged by its rows alone."""
    statuses = {_place(told): bad for told in explanations if (bad := _status(told, question)) != "works"}
    absences = [row.origin.location for row in rows if isinstance(row.grounds, Absence)]

    def status(places: Iterable[Location], troubles: Sequence[Trouble] = ()) -> Status:
        own = {*map(statuses.get, places), *("fails" if trouble.is_sure else "unknown" for trouble in troubles)}
        return "fails" if "fails" in own else "unknown" if "unknown" in own else "works"

    def condition(places: Collection[Location]) -> str | None:
        own = (told for told in explanations if told.condition and told.row.decides and _place(told) in places)
        return next((told.condition for told in own if loads(told.row.verdict)), None)

    def features_off(places: Collection[Location]) -> Iterator[str]:
        return (told.unavailable for told in explanations if told.unavailable and _place(told) in places)

    for line in lines:
        off = features_off(line.places)
        yield PackageVerdict(
            package=escaped(line.package.title),
            gpu=gpu.name,
            status=status([*line.places, *absences], line.troubles),
            unavailable=tuple(dict.fromkeys([*map(escaped, line.own.unavailable), *off])),
            condition=condition(line.places),
            import_first=line.own.import_first,
            outside=tuple(escaped(file.path) for file in line.outside),
            environment=_environment(line),
        )
    judged = {place for line in lines for place in line.places}
    rest = (row for row in rows if row.origin.package and row.origin.location not in judged)
    for title, own in grouped(rest, lambda row: row.origin.package or "").items():
        places = {row.origin.location for row in own}
        if (worst := status(places)) != "works" or not lines:
            lacking = tuple(dict.fromkeys(features_off(places)))
            yield PackageVerdict(
                package=title, gpu=gpu.name, status=worst, unavailable=lacking, condition=condition(places)
            )


def _wholes(
    rows: Sequence[Explanation], packages: Sequence[PackageVerdict], causes: Sequence[RootCause], gpu: Gpu
) -> Iterator[GpuVerdict]:
    """The verdict of the GPU code, unless something else stops a package."""
    statuses = {cause.status for cause in causes if not cause.is_of_rows}
    nothing = GpuVerdict(
        gpu=gpu.name,
        gpu_target=gpu.target,
        driver=gpu.driver,
        verdict="native",
        min_driver=None,
        max_driver=None,
        remark=gpu.remark,
    )
    for whole in list(by_gpu([told.row for told in rows], [gpu])) or [nothing] * bool(packages):
        if "fails" in statuses:
            is_all = all(package.status == "fails" for package in packages)
            whole = structs.replace(whole, verdict="none" if is_all else "partial")
        yield structs.replace(whole, verdict="unknown") if statuses and loads(whole.verdict) else whole
