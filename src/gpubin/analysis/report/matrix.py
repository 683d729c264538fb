"""The report's table of verdicts, each explained in the words of `check`."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from gpubin import registry
from gpubin.analysis.check import stories
from gpubin.analysis.check.judgement import Judgement
from gpubin.analysis.check.result import Explanation, GpuVerdict, by_gpu
from gpubin.analysis.check.wording import explained, offer_command
from gpubin.inventory.select import targets_of
from gpubin.loading.records import LibraryRecord, images_in
from gpubin.loading.select import loads
from gpubin.model import Location

Namer = Callable[[Location], str]


class _Line(NamedTuple):
    label: str
    text: str
    role: Literal["fact", "advice", "code"] = "fact"
    """Advice and code can be copied."""


def matrix(
    gpus: Sequence[GpuVerdict], judgements: Sequence[Judgement], unlinked: Sequence[Location], name_of: Namer
) -> dict[str, object]:
    """`cells` has every row, and each GPU's `stories` has the places there of the libraries to blame."""
    explanations = list(map(explained, judgements))
    cells = [
        {
            "library": name_of(judgement.origin.location),
            "gpu": told.row.gpu,
            "verdict": told.row.verdict,
            "decides": told.row.decides,
            "package": told.row.package,
            "lines": _lines(judgement, told, name_of),
        }
        for judgement, told in zip(judgements, explanations, strict=True)
    ]
    places = {told: place for place, told in enumerate(explanations)}
    return {
        "gpus": [_whole(gpu, places) for gpu in gpus],
        "cells": cells,
        "unlinked": sorted(set(map(name_of, unlinked)).difference(cell["library"] for cell in cells)),
    }


def _whole(gpu: GpuVerdict, places: dict[Explanation, int]) -> dict[str, object]:
    deciding = [told for told in places if told.row.gpu == gpu.gpu and told.row.decides]
    # Where all else loads, the libraries that are compiled at first use are what there is to explain.
    trouble = [told for told in deciding if stories.is_worth_telling(told) or told.row.verdict == gpu.verdict == "jit"]
    return {
        "gpu": gpu.gpu,
        "target": gpu.gpu_target,
        "verdict": gpu.verdict,
        "headline": stories.headline(gpu, deciding),
        "stories": [
            [places[told] for own in sorted(story, key=stories.stake) for told in own]
            for story in stories.stories_of(trouble)
        ],
    }


def _lines(judgement: Judgement, told: Explanation, name_of: Namer) -> list[_Line]:
    """The cause and the ways out lead, so that a phone shows them without scrolling."""
    row, details = told.row, {label: text or "" for label, (text,) in stories.details([told]).items()}
    # The GPU may need a newer driver than the code does.
    [alone] = by_gpu([row], [judgement.gpu])
    lines = [
        _Line("verdict", stories.with_needs(alone, [told]) if loads(row.verdict) else ""),
        _Line("why", details.pop("why")),
        _Line("PTX", _why_no_jit(judgement)),
        _Line("to run", details.pop("to run"), "advice"),
        # The input is named as the rest of the page names it, which keeps its folder private.
        _Line("", offer_command(told.offer, name_of(Location(row.file))) if told.offer else "", "code"),
        _Line("to fix", details.pop("to fix"), "advice"),
        _Line("", told.flags or "", "code"),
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
    return text and f"{text} does not count, because it is relocatable: only a device link reads it"
