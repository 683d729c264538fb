"""The few facts that people want first about a package."""

from collections import Counter
from collections.abc import Iterable

from msgspec import Struct

from gpubin.analysis.check.check import GpuVerdict, by_gpu, vendors_in, verdicts
from gpubin.analysis.check.evidence import Facts
from gpubin.analysis.check.gpus import common_gpus
from gpubin.analysis.check.verdicts import Verdict
from gpubin.inventory.binary import Binary, Inputs, opened
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import CodeObject
from gpubin.inventory.parts import Part, unpacked_size
from gpubin.inventory.select import targets_of
from gpubin.model import Contents, Detail, Problem


class LibrarySummary(Struct, frozen=True):
    file: str
    member: str | None
    bytes: int
    gpu_bytes: int
    objects: int
    kernels: int
    targets: tuple[str, ...]


class Summary(Struct, frozen=True):
    vendors: tuple[str, ...]
    targets: tuple[str, ...]
    runs_on: tuple[GpuVerdict, ...]
    """The verdict of `check` on each common GPU."""
    kinds: dict[str, int]
    """How many objects there are of each kind."""
    objects: int
    searched_objects: int
    kernels: int
    """One for each kernel in each object, as `kernels` lists them."""
    kernel_names: int
    bytes: int
    """With wheels and zips unpacked."""
    gpu_bytes: int
    libraries: tuple[LibrarySummary, ...]
    """Those with GPU code, most first."""
    problems: tuple[Problem, ...]


def summary(source: Inputs | Binary) -> Summary:
    with opened(source) as inventory:
        return summarize(inventory, inventory.contents(inventory.objects(), Detail(resources=False)))[1]


def summarize(inventory: Inventory, decoded: Iterable[tuple[CodeObject, Contents]]) -> tuple[list[Verdict], Summary]:
    """The verdicts on the common GPUs, and the summary. The caller decodes, so that it can use the kernels too."""
    kernels: Counter[CodeObject] = Counter()
    names: set[int] = set()
    facts = Facts(inventory)
    for found, contents in decoded:
        facts.note(found, contents)
        kernels[found] = len(contents.kernels)
        names.update([hash(kernel.name) for kernel in contents.kernels])

    by_library: dict[Part, list[CodeObject]] = {}
    for part in inventory.parts():
        if part.objects:
            by_library.setdefault(part.library, []).extend(part.objects)
    libraries = [
        LibrarySummary(
            file=library.location.file,
            member=library.location.member,
            bytes=library.size,
            gpu_bytes=min(sum(each.stored_bytes for each in found), library.size),
            objects=len(found),
            kernels=sum(kernels[each] for each in found),
            targets=targets_of(found),
        )
        for library, found in by_library.items()
    ]
    everything, vendors = list(inventory.objects()), vendors_in(inventory)
    rows = verdicts(inventory, common_gpus(vendors), facts)[0]
    return rows, Summary(
        vendors=tuple(vendors),
        targets=targets_of(everything),
        runs_on=tuple(by_gpu(rows)),
        kinds=dict(Counter(each.kind for each in everything).most_common()),
        objects=len(everything),
        searched_objects=sum(each.found_by == "search" for each in everything),
        kernels=kernels.total(),
        kernel_names=len(names),
        bytes=unpacked_size(inventory.parts()),
        gpu_bytes=sum(library.gpu_bytes for library in libraries),
        libraries=tuple(sorted(libraries, key=lambda library: -library.gpu_bytes)),
        problems=tuple(inventory.problems()),
    )
