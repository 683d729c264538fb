"""Which containers hold each kernel of a library: all that it takes to say which GPUs a change loses."""

import os
import posixpath
from collections import Counter
from collections.abc import Collection, Iterable, Set
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from msgspec import Struct

from gpubin import registry
from gpubin.inventory.names import stable_name
from gpubin.inventory.objects import CodeObject, Container, has_readable_kernels
from gpubin.iterables import grouped
from gpubin.loading.reader import Reader
from gpubin.loading.records import ContainerRecord, ImageRecord, LibraryRecord, Records
from gpubin.loading.select import as_built
from gpubin.model import Location, Version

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
    """One file. Kernels go by their stable names."""

    name: str
    kernels: dict[str, Copies]
    unlinked: dict[str, Copies]
    containers: Census
    is_loose: bool
    """It is judged with the rest of its folder."""
    is_unused: bool
    """It is a build that its environment never chooses."""


def relative_name(location: Location, folders: Iterable[str], *, alone: bool) -> str:
    """A name that is the same wherever the inputs lie."""
    inside = os.path.join(location.file, "")
    folder = next((folder for folder in folders if inside.startswith(os.path.join(folder, ""))), None)
    file = os.path.relpath(location.file, folder) if folder else os.path.basename(location.file)
    file = file.replace(os.sep, "/")
    if location.member is None:
        return file
    return location.member if alone and folder is None else f"{file}!{location.member}"


def is_loose(name: str, judged: Collection[str]) -> bool:
    """`judged` has the names of what gets a verdict."""
    return name not in judged and (posixpath.dirname(name) or ".") in judged


def holdings(
    reader: Reader, records: Records, unused: Set[LibraryRecord], gone: Set[CodeObject] = frozenset()
) -> dict[str, Holding]:
    """By name. With `gone`, as they will be once pruning has taken those images."""
    inventory = reader.inventory
    reader.samples.learn(inventory.objects(), every_kernel=True)

    def name_of(location: Location) -> str:
        return relative_name(location, records.folders, alone=len(inventory.inputs) == 1)

    files: dict[str, list[Container]] = {}
    homes = {}
    for part in (part for part in inventory.parts() if set(part.objects) - gone):
        homes[part.location] = name_of(part.library.location)
        files.setdefault(homes[part.location], []).extend(part.containers)
    judged = {name_of(library.location) for library in records.libraries if library.containers}
    never_chosen = {homes.get(part) for library in unused for part in library.parts}
    unlinked = {image for library in reader.libraries for group in library.unlinked for image in group.objects}

    # No container can speak for the files that were removed whole, so the first that is left of their set does.
    removed: dict[str | None, Counter[Shape]] = {}
    for library, group in zip(records.libraries, reader.libraries, strict=True):
        codes = [
            Code(kind, target)
            for one in library.removals
            if one.of_whole_files
            for target, kind in (one.removed or {}).items()
        ]
        went = (part for part in group.parts if library.is_set and part.location not in homes)
        codes += [Code(image.kind, image.target) for part in went for image in part.objects if image.target]
        first = next(filter(None, map(homes.get, library.parts)), None)
        removed.setdefault(first, Counter()).update({(code,) for code in codes})

    found = {}
    for name, containers in files.items():
        loaded, waiting = _Tally(), _Tally()
        for container, record in zip(containers, reader.describe(containers), strict=True):
            for tally in (loaded, waiting) if record.counts else ():
                own = [image for image in container.objects if (image in unlinked) == (tally is waiting)]
                tally.add(reader, record, own, gone)
        census = loaded.census or waiting.census
        census.update({(had, ()): count for had, count in removed.get(name, {}).items()})
        if loaded.shapes and not (loaded.kernels or waiting.kernels):
            loaded.kernels[UNNAMED] = loaded.shapes
        found[name] = Holding(
            name=name,
            kernels=loaded.copies(),
            unlinked=waiting.copies(),
            containers=tuple(sorted(((*shapes, count) for shapes, count in census.items()), key=str)),
            is_loose=is_loose(name, judged),
            is_unused=name in never_chosen,
        )
    return found


class _Tally:
    def __init__(self) -> None:
        self.kernels: dict[str, Counter[Shape]] = {}
        self.census = Counter[tuple[Shape, Shape]]()
        self.shapes = Counter[Shape]()

    def add(self, reader: Reader, record: ContainerRecord, images: list[CodeObject], gone: Set[CodeObject]) -> None:
        if not images:
            return
        described = dict(zip(reader.objects[record], record.images, strict=True))
        staying = [image for image in images if image not in gone]
        has_link_input = any(described[image].role == "link" for image in images)
        had = [image for image in as_built(record) if has_link_input or image.role != "link"]
        has = _shape(tuple(map(described.__getitem__, staying)))
        self.shapes.update([has] if has else [])
        self.census.update([] if record.is_empty else [(_shape(tuple(had or map(described.__getitem__, images))), has)])

        def names_in(image: CodeObject) -> tuple[str, ...] | None:
            known = reader.samples.learned.get(image)
            return known.every_kernel if known else None

        # Most often every image has the same kernels.
        by_names = grouped(staying, names_in)
        # Portable code whose kernels cannot be read is taken to have the same ones as its neighbours.
        opaque = [
            one for one in by_names.pop(None, ()) if described[one].role == "jit" and not has_readable_kernels(one)
        ]
        places: dict[str, tuple[int, ...]] = {}
        for place, names in enumerate(by_names):
            for name in map(stable_name, names or ()):
                places[name] = (*places.get(name, ()), place)

        def shape(holding: tuple[int, ...]) -> Shape:
            sides: tuple[list[CodeObject], list[CodeObject]] = [*opaque], []
            for place, alike in enumerate(by_names.values()):
                sides[place not in holding].extend(alike)
            return _shape(*(tuple(map(described.__getitem__, side)) for side in sides))

        shapes = {own: shape(own) for own in set(places.values())}
        for name, own in places.items():
            self.kernels.setdefault(name, Counter())[shapes[own]] += 1

    def copies(self) -> dict[str, Copies]:
        in_order: dict[Copies, Copies] = {}
        found = {}
        for name, counts in self.kernels.items():
            if (own := tuple(counts.items())) not in in_order:
                in_order[own] = tuple(sorted(own, key=str))
            found[name] = in_order[own]
        return found


@lru_cache(maxsize=1 << 12)
def _shape(images: tuple[ImageRecord, ...], lacking: tuple[ImageRecord, ...] = ()) -> Shape:
    marked = [*((image, False) for image in images), *((image, True) for image in lacking)]
    codes = {Code(one.kind, one.target, one.toolkit, one.packaging, lacks) for one, lacks in marked if one.target}
    return tuple(sorted(codes, key=str))


def code_for(target: str) -> Code | None:
    """For a snapshot that records only targets."""
    vendor = registry.index().vendor_of(target)
    return Code(vendor.kind_for(target) or vendor.kinds[0].name, target) if vendor else None
