"""Reducing inputs to a baseline. It names nothing outside them, so it is the same wherever they lie."""

import os
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType, structs

from gpubin import registry
from gpubin.analysis.check.passes import each_library
from gpubin.analysis.check.policy.alternatives import never_chosen
from gpubin.analysis.snapshot import file
from gpubin.analysis.snapshot.file import Loading, Record, Snapshot, StoredLibrary, StoredPackage
from gpubin.errors import UsageError
from gpubin.fields import COMPARED_FIELDS, KERNEL_FIELDS, is_record
from gpubin.inventory.binary import Binary, Inputs, opened
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.names import stable_name
from gpubin.inventory.objects import CodeObject, Part, kind_of, package_size, unpacked_size
from gpubin.inventory.select import target_order, targets_of
from gpubin.io.output import StrPath, write_file
from gpubin.iterables import grouped
from gpubin.loading.gpus import distinct_gpus
from gpubin.loading.holdings import UNNAMED, Holding, Namer, holdings, namer
from gpubin.loading.reader import Reader, vendors_in
from gpubin.loading.records import LibraryRecord
from gpubin.model import Detail, Gpu, Kernel, Location, Problem


def snapshot(source: Inputs | Binary, path: StrPath, *, force: bool = False) -> tuple[Problem, ...]:
    """Write a baseline for `diff`. Returns the problems met, which the snapshot also keeps."""
    with opened(source) as inventory:
        inventory.check_output(path, "snapshot", file.is_earlier, force=force)
        for given in inventory.inputs:
            # It holds no GPU code, so the result would be an empty baseline.
            if isinstance(given, str) and file.load(given, inventory.limits):
                raise UsageError(f"{given} is already a snapshot; give the build that it describes")
        write_file(path, file.encode(capture(inventory)))
        return tuple(inventory.problems())


_compared_values = attrgetter(*COMPARED_FIELDS)
_TYPES = {place: KERNEL_FIELDS[name].type for place, name in enumerate(COMPARED_FIELDS, 1)}
_FLAG_PLACES = [place for place, kind in _TYPES.items() if kind is bool]
_RECORD_PLACES = [place for place, kind in _TYPES.items() if is_record(kind)]


def _record(kernel: Kernel, found: CodeObject) -> Record:
    values: list[Any] = [found.target or "unknown", *_compared_values(kernel), found.relocatable_copy or None]
    for place in _FLAG_PLACES:
        # A flag that the code does not mention is not set.
        values[place] = bool(values[place])
    for place in _RECORD_PLACES:
        values[place] = values[place] and structs.astuple(values[place])
    return tuple(values)


def capture(inventory: Inventory) -> Snapshot:
    name_of, parts = namer(inventory), list(inventory.parts())
    homes = {found: name_of(part.library.location) for part in parts for found in part.objects}
    reader = Reader(inventory, every_kernel=True)
    debug: dict[str, set[object]] = {}
    kernels: dict[str, dict[str, list[Record]]] = {}
    for found, contents in inventory.contents(
        inventory.objects(), Detail(code_hash=True, mix=True, occupancy=True, build=True)
    ):
        reader.samples.note(found, contents)
        own = kernels.setdefault(homes[found], {})
        debug.setdefault(homes[found], set()).add(contents.debug)
        for kernel in contents.kernels:
            own.setdefault(kernel.name, []).append(_record(kernel, found))

    by_library = grouped(homes, homes.__getitem__)
    records = reader.read()
    held = holdings(reader, records, never_chosen(records), set(), stable_name)
    libraries = [
        _library(held[name], by_library[name], kernels.get(name, {}), debug.get(name, set()), reader)
        for name in sorted(by_library)
    ]
    loading = _loading(records.libraries, distinct_gpus(vendors_in(inventory)), name_of)
    problems = [
        structs.replace(each, location=structs.replace(each.location, file=name_of(Location(each.location.file))))
        for each in inventory.problems()
    ]
    hosts = {name_of(part.library.location) for part in parts if part.host and not part.moved_to}
    return file.Baseline(
        fields=(*COMPARED_FIELDS, file.COPY_FIELD),
        stored_bytes=unpacked_size(parts),
        download_bytes=package_size(parts),
        packages=_packages(parts, inventory.titles()) if len(inventory.inputs) > 1 else UNSET,
        gpus={gpu.target: gpu.name for gpu in distinct_gpus(registry.VENDORS)},
        problems=tuple(problems),
        host_only=tuple(sorted(hosts - by_library.keys())),
        loading=tuple(loading),
        libraries=tuple(libraries),
    )


def _packages(parts: list[Part], named: list[str]) -> tuple[StoredPackage, ...] | UnsetType:
    """Those that were named, and whose names tell them apart."""
    files = grouped(parts, lambda part: part.location.file)
    roots = [own for file, own in files.items() if own[0].unpacks and file in named]
    names = [os.path.basename(own[0].location.file) for own in roots]
    unique = ((name, own) for name, own in zip(names, roots, strict=True) if names.count(name) == 1)
    found = [StoredPackage(name, unpacked_size(own), package_size(own)) for name, own in unique]
    return tuple(sorted(found, key=lambda each: each.name)) or UNSET


def _loading(libraries: Sequence[LibraryRecord], gpus: Sequence[Gpu], name_of: Namer) -> list[Loading]:
    """As `--strict` judges. Packages ship thousands of libraries that were built alike, and one stands for the rest."""

    def likeness(library: LibraryRecord) -> object:
        if any(container.searched for container in library.containers):
            return library
        return frozenset((container.images, container.is_empty, container.counts) for container in library.containers)

    alike = grouped(libraries, likeness)
    on_each = each_library([own[0] for own in alike.values()], gpus, strict=True)
    found: dict[str, Loading] = {}
    for own in alike.values():
        rows = [rows[own[0]] for rows in on_each.values() if own[0] in rows]
        verdicts = {row.gpu.target: row.verdict for row in rows}
        drivers = {row.gpu.target: row.driver for row in rows if row.driver}
        names = [name_of(library.location) for library in own if rows]
        found |= {name: Loading(name, verdicts, drivers) for name in names}
    return [found[name] for name in sorted(found)]


def _library(
    holding: Holding, objects: list[CodeObject], kernels: dict[str, list[Record]], debug: set[object], reader: Reader
) -> StoredLibrary[Record]:
    text = [image for image in objects if kind_of(image).role == "jit"]
    versions = {known.version for known in reader.samples.known(text)} | {image.version for image in text}
    order = {target: target_order(target) for target in {image.target or "unknown" for image in objects}}

    def ordered(builds: list[Record]) -> tuple[Record, ...]:
        return tuple(sorted(builds, key=lambda build: (order[build[0]], msgspec.json.encode(build))))

    keys = {name: stable_name(name) for name in kernels}
    held = {name: (holding.kernels.get(key, ()), holding.unlinked.get(key, ())) for name, key in keys.items()}
    places = {copies: place for place, copies in enumerate(sorted(set(held.values()), key=str))}
    return StoredLibrary(
        name=holding.name,
        targets=targets_of(objects),
        ptx_version=max(filter(None, versions), key=lambda version: tuple(map(int, version.split("."))), default=None),
        debug=next((level for level in file.DEBUG_LEVELS[::-1] if level in debug), None),
        is_loose=holding.is_loose,
        is_unused=holding.is_unused,
        containers=holding.containers,
        unnamed=holding.kernels.get(UNNAMED, ()),
        copies=tuple(places),
        kernels=tuple(file.KernelLine(name, ordered(kernels[name]), places[held[name]]) for name in sorted(kernels)),
    )
