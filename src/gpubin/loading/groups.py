"""Grouping the inventory into what gets one verdict, and into what a runtime picks one image from."""

import os
import posixpath
import re
from collections.abc import Iterable, Sequence

from msgspec import Struct, structs

from gpubin import registry
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import CodeObject, Container, Part, kind_of, without_link_input
from gpubin.io.output import is_within
from gpubin.iterables import collected, grouped
from gpubin.loading.records import ContainerRecord
from gpubin.model import Location
from gpubin.vendors.history import History
from gpubin.vendors.interface import Image

_FEW = 64


class Group(Struct, eq=False):
    """Images of which one is loaded."""

    objects: list[CodeObject]
    record: ContainerRecord = ContainerRecord()
    """With only what the headers say of the whole."""


class LibraryGroup(Struct, eq=False):
    location: Location
    parts: list[Part] = []
    loadable: list[Group] = []
    unlinked: list[Group] = []
    is_set: bool = False
    is_cache: bool = False
    has_moved_code: bool = False
    waiting: list[tuple[list[Container], list[Container]]] = []
    """For `fill`: each part's own containers, and those that were moved out of it."""


def one_architecture(objects: Iterable[CodeObject | Image], history: History | None = None) -> bool:
    targets = {target for _, target in history.images} if history else {found.target or "" for found in objects}
    return len(set(map(registry.index().architecture, targets))) == 1


def above_target_folders(folder: str) -> str:
    return re.sub(rf"(?s)(?:^|[/\\])[^/\\]*(?:{registry.index().any_target})[^/\\]*(?:[/\\].*)?$", "", folder)


def _is_loose(container: Container) -> bool:
    if container.format is None or container.is_outsourced:
        return True
    return container.format.comes_in_sets and one_architecture(container.objects, container.history)


def _set_location(part: Part, folders: list[str]) -> Location | None:
    """The folder whose set this part belongs to, if it is a loose object. Folders named after targets count as one."""
    location = part.shipped.location
    if not part.is_gpu_file or part.library is not part or not all(map(_is_loose, part.containers)):
        return None
    if archive := location.root:
        folder = above_target_folders(posixpath.dirname(location.inner))
        return archive.inside(folder) if folder else archive
    for root in folders:
        if is_within(location.file, root):
            inner = above_target_folders(os.path.dirname(location.file[len(os.path.join(root, "")) :]))
            return Location(os.path.join(root, inner) if inner else root)
    return None


def _sets(parts: Sequence[Part], folders: list[str]) -> dict[Part, Location]:
    """The folder of each member of a set."""
    found = {part: folder for part in parts if part.containers and (folder := _set_location(part, folders))}
    own = grouped((part for part in found if part.objects), lambda part: (found[part], part.objects[0].vendor))
    fixed = {part for (folder, vendor), files in own.items() if vendor for part in _with_fixed_names(files, folder)}
    return {part: folder for part, folder in found.items() if part not in fixed}


# As in `fp16` and `128x64`. No architecture has such a number.
_WIDTH = re.compile(r"(?<!\d)(?:16|32|64|128|256|512|1024)(?!\d)")
_NUMBER_OR_HASH = re.compile(r"\d[._]?\d|[0-9a-f]{8}")
_FALLBACK_WORDS = frozenset({"default", "generic", "fallback", "base"})


def _with_fixed_names(files: list[Part], folder: Location) -> list[Part]:
    """Among files that are named after their targets, those that a program opens whatever the GPU.

    Calling a member fixed would fail every other GPU, so any sign that the program chooses keeps a file in the set.
    """
    index, start = registry.index(), len(folder.path)
    vendor, target = index.vendors[files[0].objects[0].vendor or ""], re.compile(rf"(?:{index.any_target})[0-9a-z]*")
    paths = {part: part.shipped.location.path[start:].lower() for part in files}
    named = {part for part, path in paths.items() if target.search(path)}

    def words(part: Part) -> frozenset[str]:
        untargeted = target.sub(" ", paths[part])
        return frozenset(re.findall(r"[a-z]+", re.sub(r"(?:\.[a-z]\w*){1,2}$", "", untargeted))) - _FALLBACK_WORDS

    # Code that is compiled at first use serves later GPUs too, so it needs no target in its name to be their member.
    others = [
        part for part in files if part not in named and all(kind_of(image).role == "machine" for image in part.objects)
    ]
    if not others or len(others) > len(named) or not one_architecture(one for part in others for one in part.objects):
        return []
    stems = set(map(words, named))
    return [
        part
        for part in others
        if words(part) not in stems
        and words(part).isdisjoint(vendor.families)
        and not _NUMBER_OR_HASH.search(_WIDTH.sub(" ", paths[part]))
        and not any(container.is_outsourced for container in part.containers)
        and not any(vendor.is_specific(image.target or "") for image in part.objects)
    ]


def has_moved_code(part: Part) -> bool:
    """Whether code was moved out of it, or into it."""
    return bool(part.moved_to) or (part.is_gpu_file and any(one.is_outsourced for one in part.containers))


def outlines(inventory: Inventory) -> list[LibraryGroup]:
    """Which files get one verdict. That needs no container of a library, so its groups are left for `fill`."""
    parts = list(inventory.parts())
    folders = inventory.folders()
    moved = {part: inventory.moved_containers(part) for part in parts if part.moved_to}
    claimed = {container for containers in moved.values() for container in containers}
    found: dict[Part | Location, LibraryGroup] = {}
    caches, sets = _cache_folders(parts, folders), _sets(parts, folders)
    cached: dict[Location, LibraryGroup] = {}
    for part in parts:
        own = [one for one in part.containers if one not in claimed] if claimed else part.containers
        if not own and part not in moved:
            continue
        if folder := caches.get(part):
            library = cached.setdefault(folder, LibraryGroup(folder, is_cache=True))
        else:
            folder = sets.get(part)
            new = LibraryGroup(part.library.location, is_set=folder is not None)
            library = found.setdefault(folder or part.library, new)
        library.parts.append(part)
        library.waiting.append((own, moved.get(part, [])))
        library.has_moved_code |= has_moved_code(part)
        if folder is not None and len(library.parts) > 1:
            library.location = folder
    return [*_lone_objects_together(found, folders), *cached.values()]


def fill(library: LibraryGroup) -> None:
    """Sort its containers into groups, unless that has been done."""
    if not library.waiting:
        return
    pools: dict[bool, Group] = {}
    has_inputs = any(container.relocatable for own, _ in library.waiting for container in own)
    for own, moved in library.waiting:
        # One bundle's images can be spread over several archives.
        archived = collected((one.entries[0].label, image) for one in moved for image in one.objects)
        library.loadable += map(Group, archived.values())
        # A few containers beside a library's own are each for a purpose. Many are a catalogue, with some for each GPU.
        is_catalogue = (count := sum(one.found_by == "search" for one in own)) > _FEW or count == len(own)
        for container in own:
            loadable = [] if container.relocatable else without_link_input(container.objects)
            searched, is_bare, history = container.found_by == "search", container.format is None, container.history
            if len(loadable) < len(container.objects):
                unlinked = [image for image in container.objects if image not in loadable]
                library.unlinked.append(Group(unlinked, ContainerRecord(history=None if loadable else history)))
            if not loadable:
                continue
            record = ContainerRecord(searched=searched, is_bare=is_bare, history=history)
            if searched and is_bare and kind_of(loadable[0]).is_text:
                if not container.entries[0].is_probe:
                    library.loadable.append(Group(loadable, structs.replace(record, is_string=True)))
            elif not (library.is_set or library.is_cache) and not (
                searched and (is_bare or is_catalogue) and one_architecture(loadable, history)
            ):
                registered = container.found_by == "section"
                # A device link leaves its inputs in the file, and makes machine code only.
                linked = registered and has_inputs and all(kind_of(image).role == "machine" for image in loadable)
                record = structs.replace(record, registered=registered, device_linked=linked)
                library.loadable.append(Group(loadable, record))
            elif pool := pools.get(searched):
                pool.objects += loadable
                pool.record = structs.replace(pool.record, pooled=True, history=None)
            else:
                pools[searched] = Group(loadable, record)
                library.loadable.append(pools[searched])
    library.waiting = []
    if not library.is_cache:
        library.loadable = [own for group in library.loadable for own in _for_each_vendor(group)]


def _for_each_vendor(group: Group) -> list[Group]:
    """A set may serve several vendors, and what is said of one's GPUs must not name another's kernels."""
    vendors = sorted({image.vendor for image in group.objects if image.vendor}) if group.record.pooled else []
    own = (Group([one for one in group.objects if one.vendor in (name, None)], group.record) for name in vendors)
    return list(own) or [group]


def _lone_objects_together(found: dict[Part | Location, LibraryGroup], folders: list[str]) -> list[LibraryGroup]:
    """Objects may have a folder each. Neighbours built for the same targets get one verdict between them."""
    together: dict[object, LibraryGroup] = {}
    for place, library in found.items():
        parent = _parent(place, folders) if isinstance(place, Location) and len(library.parts) == 1 else None
        if parent is None:
            together[place] = library
            continue
        fill(library)
        targets = frozenset(image.target for group in library.loadable for image in group.objects)
        first = together.setdefault((parent, targets), library)
        if first is not library:
            first.location = parent
            first.parts += library.parts
            first.has_moved_code |= library.has_moved_code
            first.loadable += library.loadable
            first.unlinked += library.unlinked
    return list(together.values())


def _parent(folder: Location, inputs: list[str]) -> Location | None:
    if folder.member is not None:
        return Location(folder.file, folder.member.rpartition("/")[0]) if "/" in folder.member else None
    inside = any(is_within(folder.file, root) for root in inputs) and folder.file not in inputs
    return Location(os.path.dirname(folder.file)) if inside and os.path.isdir(folder.file) else None


# Triton has spelled its keys as MD5 and SHA-256 in hexadecimal, and as SHA-256 in base 64 and base 32.
_KEY = re.compile(r"[0-9a-f]{32}|[0-9a-f]{64}|[A-Z2-7]{52}|(?=.*[A-Z])(?=.*[a-z])[\w-]{43}")
_STAGES = (".ttir", ".ttgir", ".llir", ".ptx", ".amdgcn", ".source")
# TorchInductor keeps one Triton cache for each device.
_DEVICE = re.compile(r"(?<=triton)[/\\]\d+$")


def _cache_folders(parts: Sequence[Part], inputs: Sequence[str]) -> dict[Part, Location]:
    """The cache of Triton or TorchInductor that each file is in, by its layout: `KEY/NAME.cubin` and `NAME.json`."""
    loose = [part for part in parts if part.is_gpu_file and part.library is part]
    paths = {part.location.path for part in parts} if loose else set()
    return {part: _cache_of(part.location, inputs) for part in loose if _is_cached(part.location.path, paths)}


def _is_cached(path: str, paths: set[str]) -> bool:
    stem = os.path.splitext(path)[0]
    if f"{stem}.json" not in paths:
        return False
    cache, key, name = ["", "", *re.split(r"[/\\!]", stem)][-3:]
    has_group = f"{stem.removesuffix(name)}__grp__{name}.json" in paths
    if not (has_group or any(stem + stage in paths for stage in _STAGES)):
        return False
    # Packages ship the same files for kernels compiled ahead of time, in folders that are named after the kernels.
    return _KEY.fullmatch(key) is not None or cache.lower().endswith("cache")


def _cache_of(file: Location, inputs: Sequence[str]) -> Location:
    if archive := file.root:
        folder = _DEVICE.sub("", "/".join(file.inner.split("/")[:-2]))
        return archive.inside(folder) if folder else archive
    folder = _DEVICE.sub("", os.path.dirname(os.path.dirname(file.file)))
    # The input may be a part of the cache.
    roots = (root for root in inputs if is_within(file.file, root) and len(root) >= len(folder))
    return Location(next(roots, folder or os.curdir))
