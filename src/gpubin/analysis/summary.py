"""The few facts that people want first about a package."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

from msgspec import Struct

from gpubin.analysis.cached import opened_with_cache
from gpubin.analysis.check.judgement import Judgement
from gpubin.analysis.check.result import GpuVerdict, by_gpu
from gpubin.analysis.check.rounds import read_and_judge
from gpubin.analysis.check.wording import explained
from gpubin.inventory import linkage
from gpubin.inventory.binary import Binary, Inputs
from gpubin.inventory.memory import facts
from gpubin.inventory.objects import CodeObject, Part, unpacked_size
from gpubin.inventory.select import targets_of
from gpubin.io.output import StrPath
from gpubin.iterables import collected
from gpubin.loading.gpus import common_gpus, distinct_gpus
from gpubin.loading.reader import Reader, vendors_in
from gpubin.loading.recall import RecallingReader
from gpubin.loading.records import Records
from gpubin.model import Contents, Debug, Detail, FoundBy, Gpu, Kind, Problem
from gpubin.vendors.interface import Image, Vendor

_GENERAL_BUILD = 4
"""Code for this many of a vendor's common GPUs was not built with the rarer ones in mind."""
_MOST_UNNAMED = 4
_ARM64 = "elf-2-1-183"


class LibrarySummary(Struct, frozen=True, kw_only=True):
    file: str
    member: str | None
    bytes: int
    gpu_bytes: int
    objects: int
    kernels: int | None
    targets: tuple[str, ...]
    unreadable_objects: int
    debug_objects: int
    lineinfo_objects: int


class Summary(Struct, frozen=True, kw_only=True):
    vendors: tuple[str, ...]
    targets: tuple[str, ...]
    runs_on: tuple[GpuVerdict, ...]
    """The verdict of `check` on each common GPU, and on the rarer ones that the code was built for."""
    kinds: dict[Kind, int]
    """How many objects there are of each kind."""
    objects: int
    searched_objects: int
    kernels: int | None
    """One for each kernel in each object, as `kernels` lists them. None if only unreadable objects may have any."""
    kernel_names: int | None
    bytes: int
    """With wheels and zips unpacked."""
    gpu_bytes: int
    libraries: tuple[LibrarySummary, ...]
    """Those with GPU code, most first."""
    problems: tuple[Problem, ...]
    unreadable_objects: int
    """Those whose kernels cannot be read, for their kind or for damage. With any, `kernels` is a lower bound."""
    debug_objects: int
    """Those built with full debug information."""
    lineinfo_objects: int
    """Those with line tables only."""


class Tally(NamedTuple):
    """What decoding shows of one part."""

    objects: dict[tuple[str | None, Kind, str | None, FoundBy], int]
    """How many there are for each vendor, kind and target, found in each way."""
    stored_bytes: int
    kernels: int
    unreadable: int
    debug: dict[Debug | None, int]
    names: bytes
    """A hash of each kernel's name."""


def summary(source: Inputs | Binary, *, cache: bool = True, cache_dir: StrPath | None = None) -> Summary:
    with opened_with_cache(source, cache, cache_dir) as inventory:
        reader = RecallingReader(inventory, in_full=True)
        tallies = {part: facts.recall(part, "tally") for part in inventory.parts() if part.containers}
        stale = {part.library for part, tally in tallies.items() if tally is None}
        fresh = [part for part in tallies if part.library in stale]
        wanted = chain.from_iterable(inventory.by_library(fresh))
        tallies |= tallied(reader, fresh, inventory.contents(wanted, Detail(resources=False, build=True)))
        for part in (part for part in fresh if part.root.facts is not None and inventory.are_faultless([part])):
            facts.keep(part, "tally", tallies[part])
        return summarize(reader, tallies)[0]


def tallied(reader: Reader, parts: list[Part], decoded: Iterable[tuple[CodeObject, Contents]]) -> dict[Part, Tally]:
    """The caller decodes, so that it can use the kernels too."""
    homes, hashed = {found: part for part in parts for found in part.objects}, lru_cache(1 << 14)(_hashed)
    seen: dict[CodeObject, tuple[int, Debug | None]] = {}
    names: dict[Part, set[bytes]] = {part: set() for part in parts}
    for found, contents in decoded:
        reader.samples.note(found, contents)
        kernels = [] if found.relocatable_copy else contents.kernels
        seen[found] = len(kernels), contents.debug
        names[homes[found]].update([hashed(kernel.name) for kernel in kernels])

    def tally(part: Part) -> Tally:
        objects = part.objects
        read = [seen[found] for found in objects if found in seen]
        return Tally(
            objects=dict(Counter((found.vendor, found.kind, found.target, found.found_by) for found in objects)),
            stored_bytes=sum(found.stored_bytes for found in objects),
            kernels=sum(count for count, _ in read),
            unreadable=sum(not (found in seen or found.relocatable_copy) for found in objects),
            debug=dict(Counter(level for _, level in read)),
            names=b"".join(names[part]),
        )

    return {part: tally(part) for part in parts}


def _hashed(name: str) -> bytes:
    """Python's own hash differs from run to run."""
    return hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest()


def _targets(tallies: Iterable[Tally], vendor: str | None = None) -> tuple[str, ...]:
    kinds = (key for tally in tallies for key in tally.objects)
    return targets_of(Image(kind, target) for own, kind, target, _ in kinds if vendor in (None, own))


def _rarer_gpus(vendor: Vendor, tallies: Mapping[Part, Tally]) -> list[Gpu]:
    """Those that the code's targets are named after. One with no product goes by its target."""
    targets = _targets(tallies.values(), vendor.name)
    homes = {vendor.gpu_target(vendor.architecture(vendor.home_gpu(target))): None for target in targets}
    common = {gpu.target for gpu in common_gpus([vendor])}
    hosts = [part for part in tallies if part.host]
    # A general build has Thor's code even on x86, so only on Arm, or with no host code, does that say anything.
    is_general = len(common.intersection(homes)) >= _GENERAL_BUILD
    if is_general and hosts and all(linkage.dependencies(part).machine != _ARM64 for part in hosts):
        return []
    known = {gpu.target: gpu for gpu in distinct_gpus([vendor])}
    unnamed = [Gpu(home, vendor.name, home) for home in homes if home and home not in known]
    return [gpu for home, gpu in known.items() if home in homes and home not in common] + unnamed[:_MOST_UNNAMED]


def _totals(tallies: Collection[Tally]) -> dict[str, Any]:
    """The fields that a library has in common with the whole."""
    objects, kernels = sum(sum(one.objects.values()) for one in tallies), sum(one.kernels for one in tallies)
    unreadable = sum(tally.unreadable for tally in tallies)
    return {
        "objects": objects,
        "targets": _targets(tallies),
        "kernels": None if unreadable and not kernels else kernels,
        "unreadable_objects": unreadable,
        "debug_objects": sum(tally.debug.get("full", 0) for tally in tallies),
        "lineinfo_objects": sum(tally.debug.get("lineinfo", 0) for tally in tallies),
    }


def summarize(reader: Reader, tallies: Mapping[Part, Tally]) -> tuple[Summary, Records, list[Judgement]]:
    """The summary, and the judgements on its GPUs."""
    inventory, tallies = reader.inventory, {part: tally for part, tally in tallies.items() if tally.objects}
    libraries = [
        LibrarySummary(
            file=library.location.file,
            member=library.location.member,
            bytes=library.size,
            gpu_bytes=min(sum(tally.stored_bytes for tally in own), library.size),
            **_totals(own),
        )
        for library, own in collected((part.library, tally) for part, tally in tallies.items()).items()
    ]
    kinds, searched, names = Counter[Kind](), 0, set[int]()
    for tally in tallies.values():
        names.update(memoryview(tally.names).cast("Q"))
        for (_, kind, _, found_by), count in tally.objects.items():
            kinds[kind] += count
            searched += count if found_by == "search" else 0
    totals, vendors = _totals(tallies.values()), vendors_in(inventory)
    gpus = [gpu for vendor in vendors for gpu in (*common_gpus([vendor]), *_rarer_gpus(vendor, tallies))]
    records, judgements = read_and_judge(reader, gpus)
    whole = Summary(
        vendors=tuple(vendor.name for vendor in vendors),
        runs_on=tuple(by_gpu([explained(judgement).row for judgement in judgements], gpus)),
        kinds=dict(kinds.most_common()),
        searched_objects=searched,
        kernel_names=None if totals["kernels"] is None else len(names),
        bytes=unpacked_size(inventory.parts()),
        gpu_bytes=sum(library.gpu_bytes for library in libraries),
        libraries=tuple(sorted(libraries, key=lambda library: -library.gpu_bytes)),
        problems=tuple(inventory.problems()),
        **totals,
    )
    return whole, records, judgements
