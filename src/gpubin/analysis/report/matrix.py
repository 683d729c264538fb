"""The report's table of verdicts, each explained in the words of `check`."""

import re
import shlex
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from gpubin import registry
from gpubin.analysis.check import stories as telling
from gpubin.analysis.check.check import GpuVerdict, by_gpu
from gpubin.analysis.check.offer import words_and_command
from gpubin.analysis.check.result import Verdict
from gpubin.analysis.check.wording import cause_and_kernels
from gpubin.inventory.objects import kind_of
from gpubin.inventory.select import targets_of
from gpubin.loading.gpunames import parse_gpu
from gpubin.loading.groups import Library
from gpubin.model import Location

Namer = Callable[[Location], str]
_FLAGS_IN_A_FIX = re.compile(r"\((-[^()]+)\)")


class _Line(NamedTuple):
    label: str
    text: str
    role: Literal["fact", "advice", "code"] = "fact"
    """Advice and code can be copied."""


def matrix(
    gpus: Sequence[GpuVerdict], rows: Sequence[Verdict], libraries: Sequence[Library], name_of: Namer
) -> dict[str, object]:
    """`cells` has every row, and each GPU's `stories` has the places there of the libraries to blame."""
    relocatable = {name_of(each.location): _relocatable_text(each) for each in libraries}
    names = [name_of(Location(row.file, row.member)) for row in rows]
    cells = [
        {
            "library": name,
            "gpu": row.gpu,
            "verdict": row.verdict,
            "decides": row.decides,
            "package": row.package,
            "lines": _lines(row, relocatable.get(name, ()), name_of),
        }
        for name, row in zip(names, rows, strict=True)
    ]
    places = {row: place for place, row in enumerate(rows)}
    return {
        "gpus": [_whole(gpu, places) for gpu in gpus],
        "cells": cells,
        "unlinked": sorted({name_of(each.location) for each in libraries if each.has_link_only_code} - set(names)),
    }


def _whole(gpu: GpuVerdict, places: dict[Verdict, int]) -> dict[str, object]:
    deciding = [row for row in places if row.gpu == gpu.gpu and row.decides]
    # Where all else loads, the libraries that are compiled at first use are what there is to explain.
    told = [row for row in deciding if telling.is_worth_telling(row) or row.verdict == gpu.verdict == "jit"]
    return {
        "gpu": gpu.gpu,
        "target": gpu.gpu_target,
        "verdict": gpu.verdict,
        "headline": telling.headline(gpu, deciding),
        "stories": [
            [places[row] for own in sorted(story, key=telling.stake) for row in own]
            for story in telling.stories_of(told)
        ],
    }


def _lines(row: Verdict, relocatable: Sequence[str], name_of: Namer) -> list[_Line]:
    """The cause and the ways out lead, so that a phone shows them without scrolling."""
    told = {label: text or "" for label, (text,) in telling.details([row]).items()}
    command = words_and_command(row)[1]
    lines = [
        _Line("verdict", _with_needs(row) if row.verdict in ("native", "jit") else ""),
        _Line("why", told.pop("why")),
        _Line("PTX", _why_no_jit(row, relocatable)),
        _Line("to run", told.pop("to run"), "advice"),
        _Line("", _relocated(command, row.file, name_of(Location(row.file))) if command else "", "code"),
        _Line("to fix", told.pop("to fix"), "advice"),
        *(_Line("", flags, "code") for flags in _FLAGS_IN_A_FIX.findall(row.fix or "")),
        _Line("uses", " ".join(row.uses)),
        *(_Line(label, text) for label, text in told.items()),
        _Line("note", _rest_of_reason(row)),
    ]
    return [line for line in lines if line.text]


def _with_needs(row: Verdict) -> str:
    """What `check` would lead with if this library were alone. The GPU may need a newer driver than the code does."""
    [alone] = by_gpu([row], [parse_gpu(row.gpu)])
    return telling.headline(alone, [row]).partition(": ")[2]


def _rest_of_reason(row: Verdict) -> str:
    why, affects = cause_and_kernels(row)
    rest = row.reason.replace(f"; {row.fix}", "").replace(f"; affects {affects}", "")
    return rest.removeprefix(why).removeprefix("; ")


def _why_no_jit(row: Verdict, relocatable: Sequence[str]) -> str:
    vendor_of = registry.index().vendor_of
    own = [target for target in relocatable if vendor_of(target) in map(vendor_of, row.has)]
    if not own or row.verdict not in ("none", "partial"):
        return ""
    return f"{' '.join(own)} does not count, because it is relocatable: only a device link reads it"


def _relocatable_text(library: Library) -> tuple[str, ...]:
    """The targets of code that looks as if the driver could compile it."""
    return targets_of(
        found
        for part in library.parts
        for container in part.containers
        for found in container.objects
        if kind_of(found).is_text and (container.relocatable or kind_of(found).role == "link")
    )


def _relocated(command: str, path: str, name: str) -> str:
    """The command with the input named as the rest of the page names it, which keeps its folder private."""
    name = f"./{name}" if name.startswith("-") else name
    return shlex.join(name if word in (path, f"./{path}") else word for word in shlex.split(command))
