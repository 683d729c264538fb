"""Which source is compiled for which target, and what each output is called."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from gpubin.errors import InputError, OutputError, UsageError
from gpubin.inventory.inputs import check_input
from gpubin.inventory.select import Patterns, split_list
from gpubin.io.output import absolute, same_file
from gpubin.vendors.amd import targets

LAYOUTS = ("plain", "tensile")
_NVIDIA = re.compile(r"(?:sm|compute)_[1-9]\d{1,2}[af]?")
_AMD = re.compile(r"gfx\d[0-9a-z]*(?:-[0-9a-z]+)*(?::(?:xnack|sramecc)[+-])*")
_OWN_VENDOR = {".hip": "amd", ".cu": "nvidia", ".ptx": "nvidia"}


class CompileJob(NamedTuple):
    source: str
    target: str
    path: str

    def __str__(self) -> str:
        return f"{self.source} for {self.target}"


def vendor_of(target: str) -> str:
    return "amd" if target.startswith("gfx") else "nvidia"


def is_ptx(source: str) -> bool:
    return source.endswith(".ptx")


def parse_targets(arch: Patterns) -> list[str]:
    """Each target once, with its features in clang's order. CMake's lists, joined by `;`, are taken too."""
    found = [_parse_target(each) for item in split_list(arch) for each in split_list(item.split(";"))]
    if not found:
        raise UsageError("name at least one target, such as gfx942, sm_90 or compute_90")
    return list(dict.fromkeys(found))


def _parse_target(written: str) -> str:
    target = re.sub(r"-(?=xnack|sramecc)", ":", written.lower()) if ":" not in written else written.lower()
    if _NVIDIA.fullmatch(target):
        return target
    if not _AMD.fullmatch(target):
        raise UsageError(f"{written!r} is not a target; write it like gfx942, gfx90a:xnack+, sm_90a or compute_90")
    processor, features = targets.split(target)
    if len(features) < len(set(target.split(":")[1:])):
        raise UsageError(f"{written} turns one feature both on and off")
    return targets.join(processor, features)


def _name(stem: str, target: str, layout: str) -> str | None:
    """None where Tensile has no use for this source on this target."""
    if vendor_of(target) == "nvidia":
        return stem + (".cubin" if target.startswith("sm_") else ".ptx")
    processor, features = targets.split(target)
    # The loaders that probe for these files know of no other feature.
    xnack = f"-xnack{features['xnack']}" if "xnack" in features else ""
    if layout == "plain":
        return f"{stem}{xnack}.hsaco"
    if "TensileLibrary" not in stem:
        return f"{stem}.so-000-{processor}{xnack}.hsaco"
    if "fallback" in stem:
        return f"{stem}_{processor}{xnack}.hsaco"
    return f"{stem}{xnack}.hsaco" if processor + xnack in stem + xnack else None


def plan(sources: Sequence[str], wanted: Sequence[str], folder: str, layout: str) -> tuple[list[CompileJob], list[str]]:
    """The compiles in the order given, and a note for each that is skipped."""
    if layout not in LAYOUTS:
        raise UsageError(f"unknown layout {layout!r}; the layouts are {', '.join(LAYOUTS)}")
    if not sources:
        raise UsageError("name at least one source")
    distinct: dict[str, str] = {}
    for source in sources:
        if os.path.exists(source) and not os.path.isfile(source):
            raise InputError(f"{source}: cannot open: not a regular file")
        check_input(source)
        distinct.setdefault(absolute(source), source)
    suffixes = {os.path.splitext(source)[1] for source in sources}
    divided = set(map(_OWN_VENDOR.get, suffixes)) >= {"amd", "nvidia"} and len(set(map(vendor_of, wanted))) > 1

    jobs: dict[str, CompileJob] = {}
    notes = []
    for source in distinct.values():
        stem, suffix = os.path.splitext(os.path.basename(source))
        if is_ptx(source) and not any(target.startswith("sm_") for target in wanted):
            raise UsageError(f"{source} is PTX, which is assembled only for sm_ targets; name one, such as sm_90")
        for target in wanted:
            if divided and _OWN_VENDOR.get(suffix) not in (None, vendor_of(target)):
                continue
            if is_ptx(source) and not target.startswith("sm_"):
                notes.append(f"skipped {source} for {target}: PTX is assembled only for sm_ targets")
                continue
            name = _name(stem, target, layout)
            if name is None:
                notes.append(f"skipped {source} for {target}: this TensileLibrary is named for another architecture")
                continue
            job = CompileJob(source, target, os.path.join(folder, target.partition(":")[0], name))
            if (other := jobs.setdefault(job.path, job)) is not job:
                why = "file names keep no feature but xnack" if other.source == source else "the sources share a stem"
                raise UsageError(f"{other} and {job} would both be written to {job.path}: {why}")
    return list(jobs.values()), notes


def check_outputs(paths: Sequence[str], sources: Sequence[str]) -> None:
    """Find before any compile what would otherwise go wrong after the last."""
    seen = set()
    for path in paths:
        if absolute(path) in seen:
            raise UsageError(f"two outputs would both be written to {path}")
        seen.add(absolute(path))
        if os.path.exists(path) and any(same_file(path, source) for source in sources):
            raise UsageError(f"{path} is a source, and inputs are never changed; choose another output")
        if not os.path.basename(path) or (os.path.exists(path) and not os.path.isfile(path)):
            raise OutputError(f"{path}: cannot write: it is not a regular file")
        parent = os.path.dirname(path)
        while parent and not os.path.lexists(parent) and parent != os.path.dirname(parent):
            parent = os.path.dirname(parent)
        if parent and not os.path.isdir(parent):
            raise OutputError(f"{path}: cannot write: {parent} is not a folder")
