"""Reducing inputs to a baseline. It names nothing outside them, so it is the same wherever they lie."""

import os
from collections.abc import Iterator
from functools import cache
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType, structs

from gpubin import registry
from gpubin.analysis.check.check import literal_verdicts, vendors_in
from gpubin.analysis.diff import baseline
from gpubin.analysis.diff.baseline import DEBUG_LEVELS, Baseline, Loading, Record, StoredLibrary, StoredPackage
from gpubin.errors import UsageError
from gpubin.fields import COMPARED_FIELDS, KERNEL_FIELDS
from gpubin.inventory.binary import Binary, Inputs, opened
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import CodeObject, kind_of
from gpubin.inventory.parts import Part, package_size, unpacked_size
from gpubin.inventory.select import target_order, targets_of
from gpubin.io.atomic import write_file
from gpubin.io.output import StrPath
from gpubin.loading.gpus import distinct_gpus
from gpubin.loading.samples import Evidence
from gpubin.loading.select import is_jit
from gpubin.model import Detail, Kernel, Location, Problem


def snapshot(source: Inputs | Binary, path: StrPath, *, force: bool = False) -> tuple[Problem, ...]:
    """Write a baseline for `diff`. Returns the problems met, which the snapshot also keeps."""
    with opened(source) as inventory:
        inventory.check_output(path, "snapshot", baseline.is_earlier, force=force)
        for given in inventory.inputs:
            # It holds no GPU code, so the result would be an empty baseline.
            if isinstance(given, str) and baseline.load(given, inventory.limits):
                raise UsageError(f"{given} is already a snapshot; give the build that it describes")
        write_file(path, baseline.encode(capture(inventory)))
        return tuple(inventory.problems())


def relative_name(location: Location, folders: list[str], *, alone: bool) -> str:
    folder = next(
        (each for each in folders if os.path.join(location.file, "").startswith(os.path.join(each, ""))), None
    )
    file = os.path.relpath(location.file, folder) if folder else os.path.basename(location.file)
    file = file.replace(os.sep, "/")
    if location.member is None:
        return file
    return location.member if alone and folder is None else f"{file}!{location.member}"


_compared_values = attrgetter(*COMPARED_FIELDS)
_FLAG_PLACES = [1 + place for place, name in enumerate(COMPARED_FIELDS) if KERNEL_FIELDS[name].type is bool]
_RECORD_PLACES = [
    1 + place for place, name in enumerate(COMPARED_FIELDS) if baseline.is_record(KERNEL_FIELDS[name].type)
]


def _record(kernel: Kernel, target: str) -> Record:
    values: list[Any] = [target, *_compared_values(kernel)]
    for place in _FLAG_PLACES:
        # A flag that the code does not mention is not set.
        values[place] = bool(values[place])
    for place in _RECORD_PLACES:
        values[place] = values[place] and structs.astuple(values[place])
    return tuple(values)


def capture(inventory: Inventory) -> Baseline[Record]:
    folders = inventory.folders()

    @cache
    def name_of(location: Location) -> str:
        return relative_name(location, folders, alone=len(inventory.inputs) == 1)

    homes: dict[CodeObject, str] = {}

    relocatable: set[CodeObject] = set()

    def objects() -> Iterator[CodeObject]:
        for part in inventory.parts():
            if part.objects:
                homes.update(dict.fromkeys(part.objects, name_of(part.library.location)))
                relocatable.update(each for held in part.containers if held.relocatable for each in held.objects)
                yield from part.objects

    evidence = Evidence(inventory)
    debug: dict[str, set[str | None]] = {}
    kernels: dict[str, dict[str, list[Record]]] = {}
    unlinked: dict[str, dict[str, list[str]]] = {}
    for found, contents in inventory.contents(objects(), Detail(code_hash=True, mix=True, occupancy=True, build=True)):
        evidence.note(found, contents)
        own = kernels.setdefault(homes[found], {})
        debug.setdefault(homes[found], set()).add(contents.debug)
        for kernel in contents.kernels:
            own.setdefault(kernel.name, []).append(_record(kernel, found.target or "unknown"))
            if found in relocatable or kind_of(found).role == "link":
                unlinked.setdefault(homes[found], {}).setdefault(kernel.name, []).append(found.target or "unknown")

    by_library: dict[str, list[CodeObject]] = {}
    for found, name in homes.items():
        by_library.setdefault(name, []).append(found)
    libraries = [
        structs.replace(
            _library(name, by_library[name], kernels.get(name, {}), unlinked.get(name, {}), evidence),
            debug=next((level for level in DEBUG_LEVELS[::-1] if level in debug.get(name, ())), None),
        )
        for name in sorted(by_library)
    ]

    loading: dict[str, Loading] = {}
    for row in literal_verdicts(inventory, distinct_gpus(vendors_in(inventory)), evidence):
        if row.has or row.verdict == "unknown":
            name = name_of(Location(row.file, row.member))
            entry = loading.setdefault(name, Loading(name, {}, {}))
            entry.verdicts[row.gpu_target] = row.verdict
            if row.min_driver:
                entry.drivers[row.gpu_target] = row.min_driver

    parts = list(inventory.parts())
    problems = [
        structs.replace(each, location=structs.replace(each.location, file=name_of(Location(each.location.file))))
        for each in inventory.problems()
    ]
    return Baseline(
        fields=COMPARED_FIELDS,
        stored_bytes=unpacked_size(parts),
        download_bytes=package_size(parts),
        packages=_packages(parts, inventory.titles()) if len(inventory.inputs) > 1 else UNSET,
        gpus={gpu.target: gpu.name for gpu in distinct_gpus(registry.VENDORS)},
        problems=tuple(problems),
        loading=tuple(loading[name] for name in sorted(loading)),
        libraries=tuple(libraries),
    )


def _packages(parts: list[Part], named: list[str]) -> tuple[StoredPackage, ...] | UnsetType:
    """Those that were named, and whose names tell them apart."""
    files: dict[str, list[Part]] = {}
    for part in parts:
        files.setdefault(part.location.file, []).append(part)
    roots = [own for file, own in files.items() if own[0].unpacks and file in named]
    names = [os.path.basename(own[0].location.file) for own in roots]
    found = [
        StoredPackage(name, unpacked_size(own), package_size(own))
        for name, own in zip(names, roots, strict=True)
        if names.count(name) == 1
    ]
    return tuple(sorted(found, key=lambda each: each.name)) or UNSET


def _library(
    name: str,
    objects: list[CodeObject],
    kernels: dict[str, list[Record]],
    unlinked: dict[str, list[str]],
    evidence: Evidence,
) -> StoredLibrary[Record]:
    versions = {version for each in objects if is_jit(each) and (version := evidence.version(each))}
    order = {target: target_order(target) for target in {each.target or "unknown" for each in objects}}

    def ordered(builds: list[Record]) -> tuple[Record, ...]:
        return tuple(sorted(builds, key=lambda build: (order[build[0]], msgspec.json.encode(build))))

    places: dict[tuple[str, ...], list[int]] = {}
    for place, kernel in enumerate(sorted(kernels)):
        if kernel in unlinked:
            places.setdefault(tuple(sorted(unlinked[kernel])), []).append(place)

    return StoredLibrary(
        name,
        targets_of(objects),
        max(versions, key=lambda version: tuple(map(int, version.split("."))), default=None),
        tuple((kernel, ordered(kernels[kernel])) for kernel in sorted(kernels)),
        tuple((targets, tuple(own)) for targets, own in places.items()),
    )
