"""Which images to decode so that the records can answer for any GPU, and what those show about their containers."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from msgspec import structs

from gpubin import registry
from gpubin.inventory import linkage
from gpubin.inventory.names import is_boilerplate
from gpubin.inventory.objects import CodeObject, entry_of, kind_of
from gpubin.iterables import collected, grouped
from gpubin.loading import groups
from gpubin.loading.gpus import distinct_gpus, vendor_of
from gpubin.loading.groups import Group, LibraryGroup
from gpubin.loading.linking import known
from gpubin.loading.origins import Origins
from gpubin.loading.records import ImageRecord
from gpubin.loading.samples import MAYBE_EMPTY, Samples, older_gpus, probe, size_of
from gpubin.loading.select import fit
from gpubin.model import Gpu, Kind
from gpubin.vendors.history import History

# A container smaller than this is mostly tables, and its kernels tell people little.
TELLING_BYTES = 8192
_OPENED_FOR_A_NAME = 8
# Finding an instruction means decoding, and a library that needs one uses it nearly everywhere.
_SEARCHED_FOR_INSTRUCTIONS = 7


class Floor(NamedTuple):
    vendor: str | None
    older: int
    """How many of its GPUs are older than all of a library's code."""


def survey(samples: Samples, origins: Origins, libraries: list[LibraryGroup]) -> dict[LibraryGroup, Floor | None]:
    """All that depends on no other library. Each step takes all of them at once, to keep the cores busy."""
    for library in libraries:
        groups.fill(library)
    samples.sample([group.objects for group in library.loadable] for library in libraries)
    _find_unlinked(samples, libraries)
    loadable = [group for library in libraries for group in library.loadable]
    samples.look_into([group.objects for group in loadable if is_small(group)], data_too=True)
    strings = (image for group in loadable if group.record.is_string for image in group.objects)
    samples.learn(strings, every_kernel=True)
    learn_versions(samples, loadable)
    _open_some_that_fail_alike(samples, libraries)
    _find_whole_programs(samples, libraries)
    return _look_for_purposes(samples, origins, libraries)


def learn_versions(samples: Samples, wanted: Sequence[Group]) -> None:
    samples.learn(one for own in wanted for one in own.objects if _must_be_decoded(one, own.record.history))
    samples.learn_toolkits(group.objects for group in wanted)


def is_empty(samples: Samples, group: Group) -> bool:
    history = group.record.history
    return history.is_empty if history else samples.lacks(group.objects, data_too=True)


def _find_unlinked(samples: Samples, libraries: list[LibraryGroup]) -> None:
    """Only a container outside any section has nothing but its images to say that it awaits a device link."""
    probes = {
        group: image
        for library in libraries
        if not any(group.record.registered for group in library.loadable)
        for group in library.loadable
        if not group.record.pooled and (image := probe(group.objects, "machine"))
    }
    samples.learn(probes.values())
    waiting = {group for group, image in probes.items() for one in samples.known([image]) if one.relocatable}
    for library in libraries:
        library.unlinked += [group for group in library.loadable if group in waiting]
        library.loadable = [group for group in library.loadable if group not in waiting]


def _open_some_that_fail_alike(samples: Samples, libraries: list[LibraryGroup]) -> None:
    """One of them must show that they hold something, and best a kernel to name."""

    def likeness(group: Group) -> Hashable:
        entries = map(entry_of, group.objects)
        stored = ((one.kind, one.target, one.version, one.stream.codec, one.packaging) for one in entries)
        return group.record.searched, samples.toolkit(group.objects), *stored

    shapes = [
        sorted((group.objects for group in alike), key=lambda images: size_of(images[0]) < TELLING_BYTES)
        for library in libraries
        for alike in grouped(library.loadable, likeness).values()
    ]
    count = 1
    while shapes:
        samples.look_into([images for alike in shapes for images in alike[:count]], data_too=True)
        shapes = [alike for alike in shapes if len(alike) > count and not _is_enough(samples, alike[:count])]
        count *= 2


def _is_enough(samples: Samples, opened: list[list[CodeObject]]) -> bool:
    if len(opened) >= _OPENED_FOR_A_NAME:
        return any(samples.shows(images, data_too=True) for images in opened)
    return any(not is_boilerplate(name) for images in opened for name in samples.first_kernels(images))


def _find_whole_programs(samples: Samples, libraries: list[LibraryGroup]) -> None:
    """Not all machine code beside the input of a device link is its result. That has the input's kernels."""
    linked = {one: own for one in libraries if (own := [group for group in one.loadable if group.record.device_linked])}
    inputs = {one: [image for group in one.unlinked if (image := probe(group.objects))] for one in linked}
    samples.learn(chain(*inputs.values()), every_kernel=True)
    samples.look_into([group.objects for group in chain(*linked.values())], data_too=False)
    for library in (library for library in linked if inputs[library]):
        names = {name for one in samples.known(inputs[library]) for name in one.every_kernel or ()}
        for group in linked[library]:
            if (first := samples.first_kernels(group.objects)) and names.isdisjoint(first):
                group.record = structs.replace(group.record, device_linked=False)


def _look_for_purposes(
    samples: Samples, origins: Origins, libraries: list[LibraryGroup]
) -> dict[LibraryGroup, Floor | None]:
    """The kernels and instructions of a container may show that it leaves some GPUs out on purpose."""
    shapes = {library: grouped(_judged(samples, library), _built) for library in libraries}
    choosing = {library for library in libraries if chooses_code(origins, library)}
    narrow = [(group, one in choosing) for one in libraries for group in _narrow(shapes[one], one in choosing)]
    samples.look_into([group.objects for group, _ in narrow], data_too=True)
    wanted = [one for one, is_known in narrow if is_known or not known.are_tuned(samples.first_kernels(one.objects))]
    samples.learn_needs(group.objects for group in wanted if not group.record.pooled)
    return {
        library: Floor(library.loadable[0].objects[0].vendor, min(map(_floor, own))) if own else None
        for library, own in shapes.items()
    }


def above_their_packages(origins: Origins, floors: Mapping[LibraryGroup, Floor | None]) -> set[LibraryGroup]:
    """The libraries that leave out old GPUs which another of their package serves."""
    owned = ((one, floor, origins.owner(one.location)) for one, floor in floors.items() if floor)
    alike = collected(((owner, floor.vendor), (one, floor.older)) for one, floor, owner in owned if owner)
    lowest = {key: min(older for _, older in own) for key, own in alike.items()}
    return {one for key, own in alike.items() for one, older in own if older > lowest[key]}


def look_for_instructions(samples: Samples, libraries: Iterable[LibraryGroup]) -> None:
    """For those that are above their packages, whose code may need newer GPUs."""
    judged = (_judged(samples, library) for library in libraries)
    spread = (group for own in judged for group in own[:: -(-len(own) // _SEARCHED_FOR_INSTRUCTIONS) or 1])
    samples.learn_needs(group.objects for group in spread if not group.record.pooled)


def chooses_code(origins: Origins, library: LibraryGroup) -> bool:
    owner, name = origins.owner(library.location), linkage.dependencies(library.parts[0]).own_name
    return known.chooses_code(library.location, name, owner.name if owner else None)


def _judged(samples: Samples, library: LibraryGroup) -> list[Group]:
    counted = (group for group in library.loadable if not (is_small(group) and is_empty(samples, group)))
    return [group for group in counted if not (group.record.searched and (group.record.pooled or group.record.is_bare))]


def is_small(group: Group) -> bool:
    if group.record.history:
        return group.record.history.is_small
    return all(size_of(image) <= MAYBE_EMPTY for image in group.objects) and probe(group.objects) is not None


def _must_be_decoded(image: CodeObject, history: History | None) -> bool:
    """Whether no other image can say which driver it needs. After `precompile` a container has two toolkits' code."""
    if kind_of(image).toolkit_from_start:
        return history is not None and any(step.command == "precompile" for step in history.steps)
    return image.version is None and kind_of(image).role == "jit"


def _built(group: Group) -> frozenset[ImageRecord]:
    history = group.record.history
    return _as_images(*history.images if history else [(image.kind, image.target or "") for image in group.objects])


@lru_cache(maxsize=1024)
def _as_images(*built: tuple[Kind, str]) -> frozenset[ImageRecord]:
    images = (ImageRecord(kind=kind, target=target) for kind, target in built)
    return frozenset(image for image in images if image.role != "link")


def _floor(shape: frozenset[ImageRecord]) -> int:
    """How many GPUs are older than all of it."""
    vendors = ((registry.index().vendor_of(image.target, image.kind), image.target) for image in shape)
    return min((len(older_gpus(vendor.name, target)) for vendor, target in vendors if vendor and target), default=0)


@lru_cache(maxsize=1024)
def _served(shape: frozenset[ImageRecord]) -> frozenset[Gpu]:
    vendors = {registry.index().vendor_of(image.target, image.kind) for image in shape}
    gpus = distinct_gpus(filter(None, vendors))
    return frozenset(gpu for gpu in gpus if any(fit(vendor_of(gpu), image, gpu.target).runs for image in shape))


def _narrow(shapes: dict[frozenset[ImageRecord], list[Group]], is_choosing: bool) -> Iterator[Group]:
    """The containers that leave out a GPU which others of their library serve, unless that needs no explaining."""
    served = frozenset[Gpu]().union(*map(_served, shapes)) if len(shapes) > 1 else None
    for shape, alike in shapes.items():
        if served is None or _served(shape) == served or all(map(_is_specific, shape)):
            continue
        is_hole = not alike[1:] and any(shape < other and groups.one_architecture(other - shape) for other in shapes)
        yield from alike if is_hole or not is_choosing else ()


def _is_specific(image: ImageRecord) -> bool:
    vendor = registry.index().vendor_of(image.target, image.kind)
    return vendor is not None and vendor.is_specific(image.target or "")
