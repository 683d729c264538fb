"""Reducing inputs to a baseline. It names nothing outside them, so it is the same wherever they lie."""

import os
from collections.abc import Iterator

import msgspec
from msgspec import structs

from gpubin.analysis.check.check import vendors_in, verdicts
from gpubin.analysis.check.evidence import Facts
from gpubin.analysis.check.gpus import VENDOR_NAMES, distinct_gpus
from gpubin.analysis.diff import baseline
from gpubin.analysis.diff.baseline import Baseline, Build, Library, Loading
from gpubin.errors import UsageError
from gpubin.inventory.binary import Binary, Inputs, opened
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import CodeObject
from gpubin.inventory.parts import unpacked_size, zipped_size
from gpubin.inventory.select import target_order, targets_of
from gpubin.io.output import StrPath, write_file
from gpubin.model import Detail, Kernel, Location, Problem


def snapshot(source: Inputs | Binary, path: StrPath) -> tuple[Problem, ...]:
    """Write a baseline for `diff`. Returns the problems met, which the snapshot also keeps."""
    with opened(source) as inventory:
        inventory.refuse_overwriting(path)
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


def _build(kernel: Kernel, target: str) -> Build:
    return Build(
        target,
        kernel.code_hash,
        kernel.code_bytes,
        kernel.registers,
        kernel.stack_bytes,
        kernel.shared_bytes,
        kernel.param_bytes,
        kernel.max_threads,
        kernel.spills,
        kernel.scalar_registers,
        kernel.accumulator_registers,
        bool(kernel.dynamic_stack),
        kernel.required_threads,
        kernel.cluster_size,
    )


def capture(inventory: Inventory) -> Baseline:
    folders = inventory.folders()

    def name_of(location: Location) -> str:
        return relative_name(location, folders, alone=len(inventory.inputs) == 1)

    homes: dict[CodeObject, str] = {}

    def objects() -> Iterator[CodeObject]:
        for part in inventory.parts():
            if part.objects:
                homes.update(dict.fromkeys(part.objects, name_of(part.library.location)))
                yield from part.objects

    facts = Facts(inventory)
    kernels: dict[str, dict[str, list[Build]]] = {}
    for found, contents in inventory.contents(objects(), Detail(code_hash=True)):
        facts.note(found, contents)
        own = kernels.setdefault(homes[found], {})
        for kernel in contents.kernels:
            own.setdefault(kernel.name, []).append(_build(kernel, found.target or "unknown"))

    by_library: dict[str, list[CodeObject]] = {}
    for found, name in homes.items():
        by_library.setdefault(name, []).append(found)
    libraries = [_library(name, by_library[name], kernels.get(name, {}), facts) for name in sorted(by_library)]

    loading: dict[str, Loading] = {}
    for row in verdicts(inventory, distinct_gpus(vendors_in(inventory)), facts)[0]:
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
        stored_bytes=unpacked_size(parts),
        download_bytes=zipped_size(parts),
        gpus={gpu.target: gpu.name for gpu in distinct_gpus(VENDOR_NAMES)},
        problems=tuple(problems),
        loading=tuple(loading[name] for name in sorted(loading)),
        libraries=tuple(libraries),
    )


def _library(name: str, objects: list[CodeObject], kernels: dict[str, list[Build]], facts: Facts) -> Library:
    versions = {version for each in objects if each.kind == "ptx" and (version := facts.ptx_version(each))}
    order = {target: target_order(target) for target in {each.target or "unknown" for each in objects}}

    def ordered(builds: list[Build]) -> tuple[Build, ...]:
        return tuple(sorted(builds, key=lambda build: (order[build.target], msgspec.json.encode(build))))

    return Library(
        name,
        targets_of(objects),
        max(versions, key=lambda version: tuple(map(int, version.split("."))), default=None),
        tuple((kernel, ordered(kernels[kernel])) for kernel in sorted(kernels)),
    )
