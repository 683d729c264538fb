"""Which containers hold each kernel of a library: all that it takes to say which GPUs a change loses."""

import os
import posixpath
from collections import Counter
from collections.abc import Callable, Collection, Set
from functools import cache, lru_cache
from itertools import chain
from typing import NamedTuple, TypeAlias, TypeVar

from msgspec import Struct

from gpubin import registry
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import CodeObject
from gpubin.io.output import is_within
from gpubin.iterables import collected, grouped
from gpubin.loading.reader import Reader
from gpubin.loading.records import ContainerRecord, ImageRecord, LibraryRecord, Records
from gpubin.loading.samples import Learned
from gpubin.loading.select import Candidate, as_built, fits, relink
from gpubin.model import Gpu, Location, Version
from gpubin.packages.tree import tree_path
from gpubin.vendors.interface import Vendor

_T = TypeVar("_T")
Namer = Callable[[Location], str]
UNNAMED = ""
"""Stands for the code of a library in which no kernel can be seen."""


class Code(NamedTuple):
    """What decides which GPUs an image fits."""

    kind: str
    target: str
    toolkit: Version | None = None
    packaging: str | None = None
    lacks: bool = False
    """It lacks the kernel that is in question, which then does not load on a GPU that picks this image."""


Shape: TypeAlias = tuple[Code, ...]
"""The images of one container."""
Copies: TypeAlias = tuple[tuple[Shape, int], ...]
"""How many containers with these images hold a kernel. Few are distinct, so each is judged once."""
Census: TypeAlias = tuple[tuple[Shape, Shape, int], ...]
"""How many containers with something in them were built with these images, and now have those."""


class Holding(Struct, frozen=True, kw_only=True):
    """Of one file."""

    name: str
    kernels: dict[str, Copies]
    unlinked: dict[str, Copies]
    containers: Census
    is_loose: bool
    """It is judged with the rest of its folder."""
    is_unused: bool
    """It is a build that its environment never chooses."""


def namer(inventory: Inventory) -> Namer:
    """Its names are the same wherever the inputs lie."""
    folders, is_alone = inventory.folders(), len(inventory.inputs) == 1

    def name_of(location: Location) -> str:
        folder = next((folder for folder in folders if is_within(location.file, folder)), None)
        file = tree_path(os.path.relpath(location.file, folder) if folder else os.path.basename(location.file))
        return location.member if location.member and is_alone and not folder else Location(file, location.member).path

    return cache(name_of)


def is_loose(name: str, judged: Collection[str]) -> bool:
    """`judged` has the names of what gets a verdict."""
    return name not in judged and (posixpath.dirname(name) or ".") in judged


def holdings(
    reader: Reader, records: Records, unused: Set[LibraryRecord], gone: Set[CodeObject], spelled: Callable[[str], str]
) -> dict[str, Holding]:
    """By name, as they will be once pruning has taken the images in `gone`.

    `spelled` gives the name that a kernel goes by. Within one build the stored name will do, and costs nothing.
    """
    inventory = reader.inventory
    reader.samples.learn(inventory.objects(), every_kernel=True)

    name_of, parts = namer(inventory), [part for part in inventory.parts() if set(part.objects) - gone]
    homes = {part.location: name_of(part.library.location) for part in parts}
    files = collected((homes[part.location], container) for part in parts for container in part.containers)
    judged = {name_of(library.location) for library in records.libraries if library.containers}
    never_chosen = {homes.get(part) for library in unused for part in library.parts}
    unlinked = {image for library in reader.libraries for group in library.unlinked for image in group.objects}

    # No container can speak for the files that were removed whole, so the first that is left of their set does.
    removed: dict[str | None, set[Shape]] = {}
    for library, group in zip(records.libraries, reader.libraries, strict=True):
        recorded = (removal.removed or {} for removal in library.removals if removal.of_whole_files)
        codes = [Code(kind, target) for own in recorded for target, kind in own.items()]
        went = (part for part in group.parts if library.is_set and part.location not in homes)
        codes += [Code(image.kind, image.target) for part in went for image in part.objects if image.target]
        first = next(filter(None, map(homes.get, library.parts)), None)
        removed.setdefault(first, set()).update((code,) for code in codes)

    everything = [container for containers in files.values() for container in containers]
    described, found = dict(zip(everything, reader.describe(everything), strict=True)), {}
    for name, containers in files.items():
        loaded, waiting = _Tally(spelled), _Tally(spelled)
        for container in (container for container in containers if described[container].counts):
            images = zip(container.objects, described[container].images, strict=True)
            for is_unlinked, own in grouped(images, lambda pair: pair[0] in unlinked).items():
                staying = [(image, reader.samples.learned[stored]) for stored, image in own if stored not in gone]
                (waiting if is_unlinked else loaded).add(described[container], [image for _, image in own], staying)
        if loaded.shapes and not (loaded.kernels or waiting.kernels):
            loaded.kernels[UNNAMED] = loaded.shapes
        census = (loaded.census or waiting.census) + [(had, ()) for had in removed.get(name, ())]
        found[name] = Holding(
            name=name,
            kernels={kernel: _counted(*shapes) for kernel, shapes in loaded.kernels.items()},
            unlinked={kernel: _counted(*shapes) for kernel, shapes in waiting.kernels.items()},
            containers=tuple((had, has, count) for (had, has), count in _counted(*census)),
            is_loose=is_loose(name, judged),
            is_unused=name in never_chosen,
        )
    return found


class _Tally(Struct):
    """Each list has an item for each container."""

    spelled: Callable[[str], str]
    kernels: dict[str, list[Shape]] = {}
    census: list[tuple[Shape, Shape]] = []
    shapes: list[Shape] = []

    def add(
        self, record: ContainerRecord, own: list[ImageRecord], staying: list[tuple[ImageRecord, Learned | None]]
    ) -> None:
        has = _shape(tuple(image for image, _ in staying))
        self.shapes += [has] if has else []
        if not record.is_empty:
            awaits_link = any(image.role == "link" for image in own)
            had = [image for image in as_built(record) if image.role != "link" or awaits_link]
            self.census.append((_shape(tuple(had or own)), has))

        by_names = grouped(staying, lambda pair: pair[1].every_kernel if pair[1] else None)
        # Portable code whose kernels cannot be read is taken to have the same ones as its neighbours.
        kinds, unread = registry.index().kinds, by_names.pop(None, ())
        opaque = [image for image, _ in unread if image.role == "jit" and kinds[image.kind].read is None]
        # Most often every image has the same kernels, and there is only one place.
        places = collected((self.spelled(name), place) for place, names in enumerate(by_names) for name in names or ())
        for holding, kernels in grouped(places, lambda name: tuple(places[name])).items():
            having, lacking = [*opaque], list[ImageRecord]()
            for place, alike in enumerate(by_names.values()):
                (having if place in holding else lacking).extend(image for image, _ in alike)
            shape = _shape(tuple(having), tuple(lacking))
            for kernel in kernels:
                self.kernels.setdefault(kernel, []).append(shape)


@lru_cache(maxsize=1 << 12)
def _counted(*items: _T) -> tuple[tuple[_T, int], ...]:
    """In an order that does not depend on the file's."""
    return tuple(sorted(Counter(items).items(), key=str))


@lru_cache(maxsize=1 << 12)
def _shape(images: tuple[ImageRecord, ...], lacking: tuple[ImageRecord, ...] = ()) -> Shape:
    marked = [*((image, False) for image in images), *((image, True) for image in lacking)]
    codes = {Code(one.kind, one.target, one.toolkit, one.packaging, lacks) for one, lacks in marked if one.target}
    return tuple(sorted(codes, key=str))


def link_inputs(holding: Holding, *, has_containers: bool) -> tuple[Shape, ...]:
    """The distinct objects of its device link. A snapshot that has no containers makes them one."""
    shapes = sorted({shape for copies in set(holding.unlinked.values()) for shape, _ in copies}, key=str)
    return tuple(shapes) if has_containers or not shapes else (tuple(sorted(set(chain(*shapes)), key=str)),)


@lru_cache(maxsize=1 << 12)
def links_again(inputs: tuple[Shape, ...], vendor: Vendor, gpu_target: str) -> bool:
    objects = (ContainerRecord(images=_images(_own(shape, vendor), vendor)) for shape in inputs)
    return relink(objects, Gpu(gpu_target, vendor.name, gpu_target)) is not None


def preferred(shape: Shape, vendor: Vendor, gpu_target: str) -> list[tuple[Code, Candidate]]:
    """A container's images for that vendor, as its runtime prefers them."""
    own = _own(shape, vendor)
    return [(own[one.place], one) for one in fits(_images(own, vendor), Gpu(gpu_target, vendor.name, gpu_target))]


def _own(shape: Shape, vendor: Vendor) -> list[Code]:
    index = registry.index()
    own = (one for one in shape if one.kind in index.kinds and index.vendor_of(one.target, one.kind) is vendor)
    # Among images that the runtime likes equally well, one with the kernel comes first.
    return sorted(own, key=lambda code: code.lacks)


def _images(codes: list[Code], vendor: Vendor) -> tuple[ImageRecord, ...]:
    kinds = registry.index().kinds
    return tuple(
        ImageRecord(kind=kinds[kind].name, target=target, toolkit=toolkit, packaging=packaging, vendor=vendor.name)
        for kind, target, toolkit, packaging, _ in codes
    )


def code_for(target: str) -> Code | None:
    """For a snapshot that records only targets."""
    vendor = registry.index().vendor_of(target)
    return Code(vendor.kind_for(target) or vendor.kinds[0].name, target) if vendor else None
