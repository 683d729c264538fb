"""The report's two tables: its kernels, stored by column, and its verdicts, in the words of `check`."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from msgspec import structs

from gpubin import registry
from gpubin.analysis.check import stories
from gpubin.analysis.check.judgement import Judgement
from gpubin.analysis.check.result import Check, Explanation, GpuVerdict, RootCause, beyond_rows, by_gpu
from gpubin.analysis.check.result import explanations as explanations_of
from gpubin.analysis.check.wording import offer_command
from gpubin.fields import KERNEL_FIELDS, MIX_COUNTS, NUMBERS, ROW_FIELDS, WATCHED_FIELDS
from gpubin.inventory.names import readable_name
from gpubin.inventory.objects import CodeObject
from gpubin.inventory.payloads import occupancy_of
from gpubin.inventory.select import target_order, targets_of
from gpubin.loading.holdings import Namer
from gpubin.loading.records import LibraryRecord, images_in
from gpubin.loading.select import loads
from gpubin.model import Kernel, Location

KernelsByObject = list[tuple[str, str, CodeObject, list[Kernel]]]
"""For each code object: its file, its target's label, itself and its kernels."""

_LONGEST_NAME = 2000
_FIELDS = tuple(name for name in ROW_FIELDS if name != "is_kernel" and KERNEL_FIELDS[name].type in (int, bool))
_CURVE_BLOCKS = (*range(32, 256, 32), *range(256, 1025, 64))
# Occupancy depends on none of these, and without them most kernels share their curve with others.
_BESIDE_OCCUPANCY = dict.fromkeys(("code_bytes", "param_bytes", "constant_banks", "mix", "scalar_spills"))
_BESIDE_OCCUPANCY |= dict.fromkeys((*WATCHED_FIELDS["stack"], *WATCHED_FIELDS["spills"]))


def capped(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else name[:_LONGEST_NAME] + "…"


def columns(listed: KernelsByObject, template_of: Callable[[str], str], sets: dict[str, str]) -> dict[str, object]:
    """One list for each field. Text is stored once, in sorted tables, so that the page sorts by index alone."""
    kernels = [kernel for *_, own in listed for kernel in own]
    readable = {name: capped(readable_name(name)) for name in {kernel.name for kernel in kernels}}
    symbols = sorted(readable, key=lambda name: (readable[name].casefold(), name))
    files = sorted({library for library, *_, own in listed if own})
    targets = sorted({target for _, target, _, own in listed if own}, key=lambda label: (target_order(label), label))
    templates = sorted(set(map(template_of, symbols)))
    symbol_at, library_at, target_at, template_at = (
        {text: index for index, text in enumerate(table)} for table in (symbols, files, targets, templates)
    )
    curves: list[object] = []
    curve_of_row = list(_curve_places(listed, curves))
    return {
        "names": [readable[name] for name in symbols],
        "symbols": [capped(name) for name in symbols],
        "libraries": files,
        "tile_of_library": [capped(sets.get(name, name)) for name in files],
        "targets": targets,
        "templates": [capped(name) for name in templates],
        "template_of_name": [template_at[template_of(name)] for name in symbols],
        "curves": curves,
        "columns": {
            "name": [symbol_at[kernel.name] for kernel in kernels],
            "library": [library_at[library] for library, *_, own in listed for _ in own],
            "target": [target_at[target] for _, target, _, own in listed for _ in own],
            "curve": curve_of_row,
            **{field: [getattr(kernel, field) for kernel in kernels] for field in _FIELDS},
            **{field: list(map(NUMBERS[field], kernels)) for field in MIX_COUNTS},
        },
    }


def _curve_places(listed: KernelsByObject, curves: list[object]) -> Iterator[int | None]:
    """Adds each distinct curve to `curves`, and yields every kernel's place there."""
    places: dict[tuple[str | None, Kernel], int] = {}
    for _, _, found, own in listed:
        for kernel in own:
            if kernel.occupancy is None:
                yield None
                continue
            key = found.target, structs.replace(kernel, name="", **_BESIDE_OCCUPANCY)
            if key not in places:
                places[key] = len(curves)
                curves.append(_curve(kernel, found))
            yield places[key]


def _curve(kernel: Kernel, found: CodeObject) -> dict[str, object] | None:
    """Occupancy in percent: at the kernel's own block size, and at each size that it can be launched with."""
    if (own := occupancy_of(kernel, found.target)) is None:
        return None
    others = () if kernel.required_threads else _CURVE_BLOCKS
    blocks = sorted({own.block, *(size for size in others if size <= (kernel.max_threads or size))})
    fits = filter(None, (occupancy_of(kernel, found.target, block) for block in blocks))
    return {
        "percent": round(100 * own.fraction, 1),
        "block": own.block,
        "assumed": own.block_assumed,
        "limited_by": own.limited_by,
        "hint": own.hint,
        "points": [(fit.block, round(100 * fit.fraction, 1)) for fit in fits],
    }


class _Line(NamedTuple):
    label: str
    text: str
    role: Literal["fact", "advice", "code"] = "fact"
    """Advice and code can be copied."""


def matrix(
    result: Check, judgements: Sequence[Judgement], unlinked: Sequence[Location], name_of: Namer
) -> dict[str, object]:
    """`cells` has every row, and each GPU's `stories` has the places there of the libraries to blame."""
    explanations = explanations_of(result)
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
        "gpus": [_whole(gpu, places, result) for gpu in result.gpus],
        "causes": [_cause(finding, result) for finding in beyond_rows(result)],
        "cells": cells,
        "unlinked": sorted(set(map(name_of, unlinked)).difference(cell["library"] for cell in cells)),
    }


def _cause(finding: RootCause, result: Check) -> dict[str, object]:
    """The page gets passed around, so it does not name its author's folder."""
    home = os.path.join(os.path.expanduser("~"), "")
    details = stories.cause_details(finding).items()
    lines = [
        _Line(
            label,
            text.replace(home, "$HOME/") if home != "/" else text,
            "code" if label in ("run", "to find") else "fact",
        )
        for label, text in details
    ]
    verdict = "none" if finding.status == "fails" else "unknown"
    return {
        "title": stories.cause_title(finding, len(result.gpus)),
        "verdict": verdict,
        "gpus": finding.gpus,
        "lines": lines,
    }


def _whole(gpu: GpuVerdict, places: dict[Explanation, int], result: Check) -> dict[str, object]:
    deciding = [told for told in places if told.row.gpu == gpu.gpu and told.row.decides]
    # Where all else loads, the libraries that are compiled at first use are what there is to explain.
    trouble = [told for told in deciding if stories.is_worth_telling(told) or told.row.verdict == gpu.verdict == "jit"]
    return {
        "gpu": gpu.gpu,
        "target": gpu.gpu_target,
        "verdict": gpu.verdict,
        "headline": stories.headline(gpu, deciding, result.packages),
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
        _Line("to find", row.find or "", "code"),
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
    return text and f"{text} does not count, because it is relocatable, and the driver cannot link this library from it"
