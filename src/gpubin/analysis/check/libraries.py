"""Grouping the inventory into what `check` gives one verdict for, and into what a runtime picks one image from."""

import os
import re
from collections.abc import Iterable

from msgspec import Struct

from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import CodeObject
from gpubin.inventory.parts import Container, Part
from gpubin.model import Location

# A device link consumes these. No runtime loads them.
LINK_ONLY_KINDS = ("ltoir", "relocatable-ptx", "bitcode")
_FROM_TARGET_FOLDER = re.compile(r"(?:^|[/\\])[^/\\]*(?:gfx\d|sm_?\d\d|compute_\d\d)[^/\\]*(?:[/\\].*)?$", re.DOTALL)


class Unit(Struct, eq=False):
    """Images of which one is loaded."""

    objects: list[CodeObject]
    searched: bool = False
    pooled: bool = False
    """Objects for one architecture each, among which the program itself chooses."""


class Library(Struct, eq=False):
    location: Location
    parts: list[Part] = []
    units: list[Unit] = []
    has_link_only_code: bool = False


def _one_architecture(objects: Iterable[CodeObject]) -> bool:
    return len({re.sub(r"^[a-z]+_|(?<=\d)[af]$|:.*", "", each.target or "") for each in objects}) == 1


def _set_location(part: Part, folders: list[str]) -> Location | None:
    """The folder whose set this part belongs to, if it is a loose object. Folders named after targets count as one."""
    loose = part.format == "gpu" and all(
        each.format in ("bare", "kpack") or (each.format != "fatbin" and _one_architecture(each.objects))
        for each in part.containers
    )
    location = part.location
    if not loose or part.library is not part:
        return None
    if location.member is not None:
        archive, mark, name = location.member.rpartition("!")
        folder = _FROM_TARGET_FOLDER.sub("", name.rpartition("/")[0])
        return Location(location.file, (archive + mark + folder).removesuffix("!") or None)
    for root in folders:
        if location.file.startswith(os.path.join(root, "")):
            inner = _FROM_TARGET_FOLDER.sub("", os.path.dirname(location.file[len(os.path.join(root, "")) :]))
            return Location(os.path.join(root, inner) if inner else root)
    return None


def libraries(inventory: Inventory) -> list[Library]:
    parts = list(inventory.parts())
    folders = inventory.folders()
    moved = {part: inventory.moved_containers(part) for part in parts if part.moved_to}
    claimed = {container for containers in moved.values() for container in containers}
    found: dict[Part | Location, Library] = {}
    pools: dict[tuple[Library, bool], Unit] = {}
    for part in parts:
        own = [container for container in part.containers if container not in claimed]
        if not own and part not in moved:
            continue
        folder = _set_location(part, folders)
        library = found.setdefault(folder or part.library, Library(part.library.location))
        library.parts.append(part)
        if folder is not None and len(library.parts) > 1:
            library.location = folder
        library.units += _merged_by_key(moved.get(part, []))
        for container in own:
            loadable = [each for each in container.objects if each.kind not in LINK_ONLY_KINDS]
            if container.relocatable or not loadable:
                library.has_link_only_code |= bool(container.objects)
                continue
            searched = container.found_by == "search"
            if folder is None and not (searched and _one_architecture(loadable)):
                library.units.append(Unit(loadable, searched))
            elif (library, searched) in pools:
                pools[library, searched].objects += loadable
                pools[library, searched].pooled = True
            else:
                pools[library, searched] = Unit(loadable, searched)
                library.units.append(pools[library, searched])
    return _lone_objects_together(found, folders)


def _lone_objects_together(found: dict[Part | Location, Library], folders: list[str]) -> list[Library]:
    """Triton gives each object its own folder. Neighbours built for the same targets get one verdict between them."""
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
    """One bundle's images can be spread over several kpack archives."""
    by_key: dict[str | None, Unit] = {}
    for container in archived:
        by_key.setdefault(container.entries[0].label, Unit([])).objects += container.objects
    return list(by_key.values())
