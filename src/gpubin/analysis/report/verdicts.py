"""The report's verdicts: for each GPU, the answer of `check --gpu`, in its words."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from msgspec import structs

from gpubin import registry
from gpubin.analysis.check import remarks, stories, wording
from gpubin.analysis.check.answer import Question, answer
from gpubin.analysis.check.ignore import NOTHING_WAIVED
from gpubin.analysis.check.judgement import Absence, Judgement
from gpubin.analysis.check.packages.shell import Shell
from gpubin.analysis.check.result import (
    Check,
    Explanation,
    PackageVerdict,
    RootCause,
    are_installed,
    by_gpu,
    explanations,
    other_builds,
)
from gpubin.inventory.select import targets_of
from gpubin.io.units import counted, listed
from gpubin.iterables import collected, grouped
from gpubin.loading.holdings import Namer
from gpubin.loading.records import LibraryRecord, Records, images_in
from gpubin.loading.select import loads
from gpubin.model import Gpu, Location

_Rows = dict[Explanation, Judgement]


class _Line(NamedTuple):
    label: str
    text: str
    role: Literal["fact", "advice", "code"] = "fact"
    """Only code can be copied."""


class _Inputs(NamedTuple):
    """The page gets passed around, so it says neither where the inputs lie nor who wrote it."""

    records: Records
    name_of: Namer

    def argument(self, file: str) -> str:
        inside = (Shell(one, is_private=True).spell_inside(file) for one in self.records.environments)
        return next(filter(None, inside), wording.quoted_argument(self.name_of(Location(file))))

    def environment(self, folder: str) -> str:
        is_image = any(one.is_image for one in self.records.environments)
        return folder if is_image else self.name_of(Location(folder))


def _without_home(text: str) -> str:
    home = os.path.join(os.path.expanduser("~"), "")
    return text if home == "/" else text.replace(home, "$HOME/")


def verdicts(
    records: Records, judgements: Sequence[Judgement], gpus: Sequence[Gpu], name_of: Namer
) -> dict[str, object]:
    """Each GPU is asked about alone, because in an answer for several the first one's words stand for the rest."""
    inputs = _Inputs(records, name_of)
    answers = [answer(records, judgements, Question([gpu], is_private=True)) for gpu in gpus]
    results = {result: dict(zip(explanations(result), own, strict=True)) for result, own in answers if result.gpus}
    is_installed = any(are_installed(result.packages) for result in results)
    has_rows = any(not isinstance(row.grounds, Absence) for rows in results.values() for row in rows.values())
    if not (is_installed or has_rows or records.libraries):
        results = {}
    causes = {
        result: [_cause(finding, rows, inputs) for finding in result.findings] for result, rows in results.items()
    }
    return {
        "is_installed": is_installed,
        "gpus": [_column(result, rows, causes[result], inputs) for result, rows in results.items()],
        "causes": [_block(cause, len(results)) for cause in _together(list(causes.values()))],
        "not_judged": list(_not_judged([result for result, _ in answers], gpus, records)),
    }


def _cause(finding: RootCause, rows: _Rows, inputs: _Inputs) -> RootCause:
    """With the files named as the rest of the page names them."""
    command = finding.command
    for file in {told.row.file for told in rows if told.offer}:
        command = command and command.replace(f" {wording.quoted_argument(file)} ", f" {inputs.argument(file)} ")
    places = (row.origin.location for row in rows.values())
    name = next((inputs.name_of(place) for place in places if place.path == finding.file), None)
    return structs.replace(finding, command=command, file=name or (finding.file and os.path.basename(finding.file)))


def _together(on_each: Sequence[Sequence[RootCause]]) -> list[RootCause]:
    """Every GPU's first cause leads. Among those, one that stops more GPUs does, and then that of a newer GPU."""
    placed = [(place, -age, one) for age, own in enumerate(on_each) for place, one in enumerate(own)]
    same = grouped(placed, lambda found: structs.replace(found[2], gpus=())).values()
    ordered = sorted(same, key=lambda own: (min(place for place, *_ in own), -len(own), own[-1][1]))
    return [structs.replace(own[0][2], gpus=tuple(one.gpus[0] for *_, one in own)) for own in ordered]


def _block(cause: RootCause, gpu_count: int) -> dict[str, object]:
    roles: dict[str, Literal["advice", "code"]] = {"to mend": "advice", "run": "code", "to find": "code"}
    details = stories.cause_details(cause).items()
    return {
        "title": stories.cause_title(cause, gpu_count, cause.file or ""),
        "status": cause.status,
        "lines": [_Line(label, _without_home(text), roles.get(label, "fact")) for label, text in details],
    }


def _column(result: Check, rows: _Rows, causes: Sequence[RootCause], inputs: _Inputs) -> dict[str, object]:
    """Each story has the places in `cells` of the libraries to blame."""
    [whole], is_installed = result.gpus, are_installed(result.packages)
    deciding, places = stories.deciding_on(whole, result), {told: place for place, told in enumerate(rows)}
    # Where all else loads, the libraries that are compiled at first use are what there is to explain.
    worth = [told for told in deciding if stories.is_worth_telling(told) or told.row.verdict == whole.verdict == "jit"]
    # As in the terminal, an installed package's failure is told by its cause, and a wheel's by its libraries.
    told_of = stories.stories_of(told for told in worth if loads(told.row.verdict) or not is_installed)
    shown = [cause for cause in causes if is_installed or not cause.is_of_rows]
    closing = remarks.about_packages(result, everything=not is_installed)
    closing += () if is_installed else remarks.about_libraries(result, told_of, everything=True)
    rivals = _rivals(rows)
    return {
        "gpu": whole.gpu,
        "target": whole.gpu_target,
        "verdict": whole.verdict,
        "headline": stories.headline(whole, deciding, result.packages),
        "packages": [_package(package, result, shown, inputs) for package in result.packages],
        "causes": [_block(cause, 1) for cause in shown],
        "stories": [[places[own] for [own, *_] in sorted(story, key=stories.stake)] for story in told_of],
        "cells": [
            {
                "library": inputs.name_of(judgement.origin.location),
                "verdict": told.row.verdict,
                "decides": told.row.decides,
                "package": told.row.package,
                "lines": _lines(judgement, told, inputs),
                "rivals": [places[other] for other in rivals.get(told, ())],
            }
            for told, judgement in rows.items()
        ],
        "remarks": list(map(_without_home, closing)),
    }


def _package(package: PackageVerdict, result: Check, causes: Sequence[RootCause], inputs: _Inputs) -> dict[str, object]:
    environments = {one.environment for one in result.packages} - {None, "/"}
    folder = package.environment if package.environment in environments and len(environments) > 1 else None
    own = (one for one in causes if package.package in one.packages)
    return {
        "name": package.package + (f" in {inputs.environment(folder)}" if folder else ""),
        "package": package.package,
        "verdict": package.status,
        "remark": stories.package_remark([package]),
        "causes": [causes.index(one) for one in own if not folder or one.environment in (folder, None)],
    }


def _rivals(rows: _Rows) -> dict[Explanation, list[Explanation]]:
    """For a build that counts only because it loads best: those that its package may open instead."""
    counting = {row.origin.location.path: told for told, row in rows.items() if told.row.decides}
    return collected(
        (chosen, told)
        for told, row in rows.items()
        if row.aside and row.aside.why == "alternative"
        for path, chosen in counting.items()
        # The name is a path from the folder that the builds share.
        if path.endswith(row.aside.name) and row.origin.location.path.startswith(path.removesuffix(row.aside.name))
    )


def _not_judged(results: Sequence[Check], gpus: Sequence[Gpu], records: Records) -> Iterator[str]:
    """What has a verdict on none of the GPUs."""
    judged = {Location(row.file, row.member) for result in results for row in result.rows}
    left = {library for library in records.libraries if library.location not in judged}

    def names(libraries: Iterable[LibraryRecord]) -> str:
        return listed(sorted(wording.library_name(library.location) for library in libraries))

    for words, libraries in wording.not_judged(records, gpus, NOTHING_WAIVED):
        if libraries & left:
            yield f"{words}: {names(libraries)}"
        left -= libraries
    for has_code, own in sorted(grouped(left, lambda one: any(each.counts for each in one.containers)).items()):
        what = "code that no common GPU would load" if has_code else "empty containers"
        yield f"{counted(len(own), 'library')} with only {what}: {names(own)}"
    yield from (build for build in other_builds(results[0]) if all(build in other_builds(one) for one in results))


def _lines(judgement: Judgement, told: Explanation, inputs: _Inputs) -> list[_Line]:
    """The cause and the ways out lead, so that a phone shows them without scrolling."""
    row, details = told.row, {label: text or "" for label, (text,) in stories.details([told]).items()}
    # The GPU may need a newer driver than the code does.
    [alone] = by_gpu([row], [judgement.gpu])
    command = wording.offer_command(told.offer, inputs.argument(row.file)) if told.offer else row.command or ""
    way_out = "" if (words := details.pop("to run")) == command else words
    lines = [
        _Line("verdict", stories.with_needs(alone, [told]) if loads(row.verdict) else ""),
        _Line("why", details.pop("why")),
        _Line("PTX", _why_no_jit(judgement)),
        _Line("to run", way_out, "advice"),
        _Line("" if way_out else "to run", command, "code"),
        _Line("to find", row.find or "", "code"),
        _Line("to fix", details.pop("to fix"), "advice"),
        _Line("flags", told.flags or "", "code"),
        _Line("uses", " ".join(row.uses)),
        *(_Line(label, text) for label, text in details.items()),
        _Line("note", told.note),
    ]
    return [line for line in lines if line.text]


def _why_no_jit(row: Judgement) -> str:
    """Names the code that looks as if the driver could compile it."""
    if row.verdict not in ("none", "partial") or not row.has or not isinstance(row.origin, LibraryRecord):
        return ""
    own = (image for image in images_in(row.origin.unlinked) if image.vendor == row.gpu.vendor)
    text = " ".join(targets_of(image for image in own if registry.index().kinds[image.kind].is_text))
    return text and f"{text} does not count, because it is relocatable, and the driver cannot link this library from it"
