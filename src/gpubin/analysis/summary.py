"""The few facts that people want first about a package."""

from collections import Counter
from collections.abc import Iterable

from msgspec import Struct

from gpubin.analysis.check.check import read_and_judge
from gpubin.analysis.check.judgement import Judgement
from gpubin.analysis.check.result import GpuVerdict, by_gpu
from gpubin.analysis.check.wording import explained
from gpubin.inventory.binary import Binary, Inputs, opened
from gpubin.inventory.objects import CodeObject, unpacked_size
from gpubin.inventory.select import targets_of
from gpubin.iterables import grouped
from gpubin.loading.gpus import common_gpus
from gpubin.loading.reader import Reader, vendors_in
from gpubin.model import Contents, Debug, Detail, Kind, Problem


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
    """The verdict of `check` on each common GPU."""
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


def summary(source: Inputs | Binary) -> Summary:
    with opened(source) as inventory:
        decoded = inventory.contents(inventory.objects(), Detail(resources=False, build=True))
        return summarize(Reader(inventory), decoded)[0]


def summarize(reader: Reader, decoded: Iterable[tuple[CodeObject, Contents]]) -> tuple[Summary, list[Judgement]]:
    """The summary, and the judgements on the common GPUs. The caller decodes, so that it can use the kernels too."""
    kernels: Counter[CodeObject] = Counter()
    names: set[int] = set()
    levels: dict[CodeObject, Debug | None] = {}
    inventory = reader.inventory
    for found, contents in decoded:
        reader.samples.note(found, contents)
        kernels[found] = len(contents.kernels)
        levels[found] = contents.debug
        names.update([hash(kernel.name) for kernel in contents.kernels])

    def unreadable(objects: list[CodeObject]) -> int:
        return sum(code not in kernels for code in objects)

    def built_with(level: Debug, objects: list[CodeObject]) -> int:
        return sum(levels.get(code) == level for code in objects)

    def count(number: int, objects: list[CodeObject]) -> int | None:
        return None if not number and unreadable(objects) else number

    holders = grouped((part for part in inventory.parts() if part.objects), lambda part: part.library)
    by_library = {library: [found for part in parts for found in part.objects] for library, parts in holders.items()}
    libraries = [
        LibrarySummary(
            file=library.location.file,
            member=library.location.member,
            bytes=library.size,
            gpu_bytes=min(sum(code.stored_bytes for code in found), library.size),
            objects=len(found),
            kernels=count(sum(kernels[code] for code in found), found),
            unreadable_objects=unreadable(found),
            debug_objects=built_with("full", found),
            lineinfo_objects=built_with("lineinfo", found),
            targets=targets_of(found),
        )
        for library, found in by_library.items()
    ]
    everything, vendors = list(inventory.objects()), vendors_in(inventory)
    gpus = common_gpus(vendors)
    judgements = read_and_judge(reader, gpus)[1]
    whole = Summary(
        vendors=tuple(vendor.name for vendor in vendors),
        targets=targets_of(everything),
        runs_on=by_gpu([explained(judgement).row for judgement in judgements], gpus),
        kinds=dict(Counter(code.kind for code in everything).most_common()),
        objects=len(everything),
        searched_objects=sum(code.found_by == "search" for code in everything),
        kernels=count(kernels.total(), everything),
        unreadable_objects=unreadable(everything),
        debug_objects=built_with("full", everything),
        lineinfo_objects=built_with("lineinfo", everything),
        kernel_names=count(len(names), everything),
        bytes=unpacked_size(inventory.parts()),
        gpu_bytes=sum(library.gpu_bytes for library in libraries),
        libraries=tuple(sorted(libraries, key=lambda library: -library.gpu_bytes)),
        problems=tuple(inventory.problems()),
    )
    return whole, judgements
