"""Grouping the inventory into what `check` gives one verdict for, and into what a runtime picks one image from."""

import os
import re
from collections.abc import Iterable

from msgspec import Struct

from gpubin import registry
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import CodeObject, kind_of
from gpubin.inventory.parts import Container, Part
from gpubin.loading.caches import cache_folders
from gpubin.model import Kind, Location
from gpubin.vendors.history import History


class Unit(Struct, eq=False):
    """Images of which one is loaded."""

    objects: list[CodeObject]
    searched: bool = False
    pooled: bool = False
    """Objects for one architecture each, among which the program itself chooses."""
    registered: bool = False
    """In a section of a library, whose runtime registers it. That section also shows that it awaits no link."""
    device_linked: bool = False
    is_string: bool = False
    """A module that the library keeps as text among its data."""
    is_bare: bool = False
    """In no container, so the program hands it to the driver itself."""
    history: History | None = None

    def built_for(self, vendor: str) -> list[tuple[Kind, str]]:
        """The kind and target of each image that a runtime could load before gpubin changed the container."""
        if self.history is None:
            return [(image.kind, image.target) for image in self.objects if image.vendor == vendor and image.target]
        index = registry.index()
        loadable = ((kind, target) for kind, target in self.history.images if index.kinds[kind].role != "link")
        return [(kind, target) for kind, target in loadable if index.vendor_of(target, kind) is index.vendors[vendor]]


class Library(Struct, eq=False):
    location: Location
    parts: list[Part] = []
    units: list[Unit] = []
    has_link_only_code: bool = False
    changed_link_input: list[Unit] = []
    """Those of its containers that await a link, and have a history."""
    is_set: bool = False
    """Files for one architecture each, among which a program chooses."""
    is_cache: bool = False
    """A compiler's cache, which is filled again on a miss, and so stops no GPU."""


def _one_architecture(objects: Iterable[CodeObject], history: History | None = None) -> bool:
    index = registry.index()
    targets = {target for _, target in history.images} if history else {found.target or "" for found in objects}
    owners = {target: index.vendor_of(target) for target in targets}
    return len({vendor.architecture(target) if vendor else target for target, vendor in owners.items()}) == 1


def above_target_folders(folder: str) -> str:
    return re.sub(rf"(?s)(?:^|[/\\])[^/\\]*(?:{registry.index().any_target})[^/\\]*(?:[/\\].*)?$", "", folder)


def _is_loose(container: Container) -> bool:
    if container.format is None or container.is_outsourced:
        return True
    return container.format.comes_in_sets and _one_architecture(container.objects, container.history)


def _set_location(part: Part, folders: list[str]) -> Location | None:
    """The folder whose set this part belongs to, if it is a loose object. Folders named after targets count as one."""
    loose = part.is_gpu_file and all(map(_is_loose, part.containers))
    location = part.location
    if not loose or part.library is not part:
        return None
    if location.member is not None:
        archive, mark, name = location.member.rpartition("!")
        folder = above_target_folders(name.rpartition("/")[0])
        return Location(location.file, (archive + mark + folder).removesuffix("!") or None)
    for root in folders:
        if location.file.startswith(os.path.join(root, "")):
            inner = above_target_folders(os.path.dirname(location.file[len(os.path.join(root, "")) :]))
            return Location(os.path.join(root, inner) if inner else root)
    return None


def libraries(inventory: Inventory) -> list[Library]:
    parts = list(inventory.parts())
    folders = inventory.folders()
    moved = {part: inventory.moved_containers(part) for part in parts if part.moved_to}
    claimed = {container for containers in moved.values() for container in containers}
    found: dict[Part | Location, Library] = {}
    pools: dict[tuple[Library, bool], Unit] = {}
    caches = cache_folders(parts, folders)
    cached: dict[Location, Library] = {}
    for part in parts:
        own = [container for container in part.containers if container not in claimed]
        if not own and part not in moved:
            continue
        if folder := caches.get(part):
            library = cached.setdefault(folder, Library(folder, is_cache=True))
        else:
            folder = _set_location(part, folders)
            library = found.setdefault(
                folder or part.library, Library(part.library.location, is_set=folder is not None)
            )
        library.parts.append(part)
        if folder is not None and len(library.parts) > 1:
            library.location = folder
        library.units += _merged_by_key(moved.get(part, []))
        was_linked = any(container.relocatable for container in own)
        for container in own:
            loadable = [each for each in container.objects if kind_of(each).role != "link"]
            if container.relocatable or not loadable:
                library.has_link_only_code |= bool(container.objects)
                if container.history:
                    library.changed_link_input.append(Unit(container.objects, history=container.history))
                continue
            searched, is_bare, history = container.found_by == "search", container.format is None, container.history
            if searched and is_bare and kind_of(loadable[0]).is_text:
                if not container.entries[0].is_probe:
                    library.units.append(Unit(loadable, searched, is_string=True, is_bare=True))
            elif folder is None and not (searched and _one_architecture(loadable, history)):
                registered = container.found_by == "section"
                # A device link leaves its inputs in the file, and makes machine code only.
                linked = registered and was_linked and all(kind_of(image).role == "machine" for image in loadable)
                unit = Unit(
                    loadable, searched, registered=registered, device_linked=linked, is_bare=is_bare, history=history
                )
                library.units.append(unit)
            elif (library, searched) in pools:
                pools[library, searched].objects += loadable
                pools[library, searched].pooled, pools[library, searched].history = True, None
            else:
                pools[library, searched] = Unit(loadable, searched, is_bare=is_bare, history=history)
                library.units.append(pools[library, searched])
    return [*_lone_objects_together(found, folders), *cached.values()]


def _lone_objects_together(found: dict[Part | Location, Library], folders: list[str]) -> list[Library]:
    """Objects may have a folder each. Neighbours built for the same targets get one verdict between them."""
    together: dict[object, Library] = {}
    for place, library in found.items():
        parent = _parent(place, folders) if isinstance(place, Location) and len(library.parts) == 1 else None
        if parent is None:
            together[place] = library
            continue
        targets = frozenset(each.target for unit in library.units for each in unit.objects)
        first = together.setdefault((parent, targets), library)
        if first is not library:
            first.location = parent
            first.parts += library.parts
            first.units += library.units
    return list(together.values())


def _parent(folder: Location, inputs: list[str]) -> Location | None:
    if folder.member is not None:
        return Location(folder.file, folder.member.rpartition("/")[0]) if "/" in folder.member else None
    inside = any(folder.file.startswith(os.path.join(root, "")) for root in inputs) and folder.file not in inputs
    return Location(os.path.dirname(folder.file)) if inside and os.path.isdir(folder.file) else None


def _merged_by_key(archived: list[Container]) -> list[Unit]:
    """One bundle's images can be spread over several archives."""
    by_key: dict[str | None, Unit] = {}
    for container in archived:
        by_key.setdefault(container.entries[0].label, Unit([])).objects += container.objects
    return list(by_key.values())
