"""Where a file came from: the package that pip, conda or dpkg records it in, and the receipts of earlier prunings.

A container carries its own history. Receipts speak only for what cannot: files that were removed whole, and libraries
that were pruned before they had one.
"""

import os
import posixpath
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property
from itertools import islice
from typing import Any, NamedTuple

from gpubin import registry
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import CodeObject, Part
from gpubin.io.span import escaped
from gpubin.iterables import grouped
from gpubin.loading.groups import above_target_folders
from gpubin.loading.records import Removal
from gpubin.model import Location
from gpubin.packages import dpkg, marker
from gpubin.packages.dpkg import DPKG
from gpubin.packages.environment import managers_for, reinstall_command
from gpubin.packages.marker import Receipt, Version1
from gpubin.packages.package import Manager, Package
from gpubin.packages.pip import PIP
from gpubin.packages.tree import names_in, read_file, tree_path

_ESCAPE = re.compile(r"\\x([89a-f][0-9a-f])")


class Root(NamedTuple):
    """What lies under a folder on disk or in an archive, as a tree to read records from."""

    owners: "Owners"
    top: Location

    def names(self, folder: str) -> list[str]:
        return self.owners.names(below(self.top, folder))

    def read(self, path: str) -> bytes | None:
        return self.owners.read(below(self.top, path))


class Owner(NamedTuple):
    root: Root
    package: Package


def _spelled(path: str, manager: Manager) -> str:
    """A file that dpkg listed under /lib is found under /usr/lib."""
    return path.removeprefix("usr/") if manager is DPKG else path


class _Listing:
    def __init__(self, packages: Iterable[Package]) -> None:
        self.packages = list(packages)
        self._modules = {package.path(f"{module}/"): package for package in self.packages for module in package.modules}
        self._owners = {
            _spelled(escaped(posixpath.normpath(own.path(path)) if own.base else path), own.manager): own
            for own in self.packages
            for path in own.paths or ()
        }
        self._paths = sorted(self._owners)

    def of(self, path: str) -> Package | None:
        """A folder has an owner if all that is recorded in it has the same one."""
        # "0" is the character after "/".
        inside = self._paths[bisect_left(self._paths, f"{path}/") : bisect_left(self._paths, f"{path}0")]
        owners = {self._owners.get(each) for each in inside or [path]}
        whole = (package for folder, package in self._modules.items() if f"{path}/".startswith(folder))
        return (owners.pop() if len(owners) == 1 else None) or next(whole, None)


class Owners:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._listing = cache(lambda root, manager: _Listing(manager.installed(Root(self, root), "")))
        self.of = cache(self._find)
        """The owner of a file or a folder."""

    def packages(self, root: Location, manager: Manager) -> list[Package]:
        """Those whose records lie in a folder."""
        return self._listing(root, manager).packages

    def all_of(self, location: Location) -> Iterator[Owner]:
        """A package that lists it from each folder above that has one, nearest first."""
        for root, path in roots(location):
            for manager in managers_for(path):
                if found := self._listing(root, manager).of(_spelled(path, manager)):
                    yield Owner(Root(self, root), found)

    def _find(self, location: Location) -> Owner | None:
        if found := next(self.all_of(location), None):
            return found
        if (archive := location.root) is None:
            return self._wheel(location) if location.file.endswith(".whl") else None
        return self._wheel(location) or self._wheel(archive) or self.of(archive)

    def _wheel(self, archive: Location) -> Owner | None:
        top = archive.inside("")
        found = [wheel for wheel in self.packages(top, PIP) if wheel.record.endswith("/RECORD") and not wheel.base]
        return Owner(Root(self, top), found[0]) if len(found) == 1 else None

    @cached_property
    def _members(self) -> dict[str, set[str]]:
        """The names in each folder of each archive, by the folder's path with a final `/` or `!`."""
        found: dict[str, set[str]] = {}
        for part in self._inventory.parts():
            if part.parent is not None:
                folder = part.parent.location.path + "!"
                for name in part.location.path.removeprefix(folder).split("/"):
                    found.setdefault(folder, set()).add(name)
                    folder += name + "/"
        return found

    @cached_property
    def _with_text(self) -> dict[Location, Part]:
        return {part.location: part for part in self._inventory.parts() if part.packed_text}

    def names(self, folder: Location) -> list[str]:
        return names_in(folder.file) if folder.member is None else sorted(self._members.get(below(folder, "").path, ()))

    def read(self, file: Location) -> bytes | None:
        if file.member is None:
            return read_file(file.file)
        return self._with_text[file].kept_text() if file in self._with_text else None


def roots(location: Location) -> Iterator[tuple[Location, str]]:
    """Each folder above a location, nearest first, with the path from there. An archive's top has an empty name."""
    if archive := location.root:
        steps = location.inner.split("/")
        for depth in reversed(range(len(steps))):
            yield archive.inside("/".join(steps[:depth])), "/".join(steps[depth:])
    elif file := next(filter(os.path.lexists, (location.file, unescaped(location.file))), None):
        yield from _above_on_disk(path := os.path.abspath(file))
        yield from _above_on_disk(real) if (real := os.path.realpath(file)) != path else ()


def _above_on_disk(path: str) -> Iterator[tuple[Location, str]]:
    """With pathlib this took a second for a set of 10,000 files."""
    folder, inner = os.path.split(path)
    while inner:
        yield Location(folder), escaped(tree_path(path[len(folder) :]).lstrip("/"))
        folder, inner = os.path.split(folder)


def unescaped(path: str) -> str:
    """A location shows a byte that is not UTF-8 as an escape."""
    return _ESCAPE.sub(lambda found: chr(0xDC00 + int(found[1], 16)), path) if "\\x" in path else path


def below(folder: Location, path: str) -> Location:
    if folder.member is None:
        return Location(os.path.join(folder.file, path))
    return Location(folder.file, folder.member + ("" if folder.member[-1:] in ("", "!", "/") else "/") + path)


class _Found(NamedTuple):
    receipt: Receipt
    file: Location
    root: Root
    package: Package | None
    base: str
    path: str
    """Of the library, from the folder that the receipt's paths start in."""


class Origins:
    def __init__(self, inventory: Inventory) -> None:
        self.owners, self._inventory = Owners(inventory), inventory
        self._in = cache(self._read_all)
        self._said, self._in_control = cache(self._packaging_said), cache(dpkg.depends_in)
        self._reinstall = cache(lambda owner: reinstall_command(owner.root, [owner.package]))

    def owner(self, location: Location) -> Package | None:
        found = self.owners.of(location)
        return found.package if found else None

    def fields(self, location: Location, in_set: Location | None = None, *, is_changed: bool = False) -> dict[str, Any]:
        """Those of a `Provenance`. Receipts list the files of a set and not its folder, so a set names one."""
        listed = self._shipped.get(in_set, in_set) if in_set else location
        removals = self._removals(listed, location.name, is_set=in_set is not None)
        owner = self.owners.of(location)
        return {
            "location": location,
            "removals": removals,
            "project": owner and escaped(owner.package.name),
            "version": escaped(owner.package.version) if owner else "",
            "reinstall": self._reinstall(owner) if owner and (is_changed or removals) else None,
        }

    @cached_property
    def packagings(self) -> dict[CodeObject, str]:
        found = ((part, self.packaging_of(part)) for part in self._inventory.parts() if part.containers)
        return {image: own[image.vendor] for part, own in found if own for image in part.objects if image.vendor in own}

    def packaging_of(self, part: Part) -> dict[str | None, str]:
        """By vendor, for a file of a Debian package whose runtime has rules of its own."""
        file = part.library.shipped
        if file.parent and file.parent.control:
            return self._said(self._in_control(file.parent.control), None)
        owner = self.owners.of(file.location)
        return self._said(owner.package.depends, owner.root.top) if owner and owner.package.depends else {}

    def _packaging_said(self, depends: str, top: Location | None) -> dict[str | None, str]:
        installed = {one.name: one.version for one in self.owners.packages(top, DPKG)} if top else {}
        answers = ((one, one.dpkg_packaging(dpkg.oldest_needed(depends), installed)) for one in registry.VENDORS)
        return {vendor.name: packaging for vendor, packaging in answers if packaging}

    @cached_property
    def _shipped(self) -> Mapping[Location, Location]:
        return {part.location: part.shipped.location for part in self._inventory.parts() if part.is_gpu_file}

    def _removals(self, location: Location, listed_as: str, *, is_set: bool) -> tuple[Removal, ...]:
        of_the_set = (*self._above(location), *self._beside(location)) if is_set else ()
        found = list(filter(None, map(_removed_files, of_the_set)))
        for _, first, removed in self._of_version_1(location):
            gaps = None if first.in_part is None else first.in_part.get(listed_as, {})
            wanted, served = tuple(first.gpus or first.keep), tuple(first.gpus.values())
            found.append(Removal(wanted=wanted, removed=removed and dict(removed), served=served, gaps=gaps))
        return tuple(found)

    def markers_of_version_1(self, location: Location) -> list[str]:
        """The paths of those that a verdict on this file may depend on."""
        speaking = self._of_version_1(location)
        return [file.path for file, first, _ in speaking if first.in_part is None or location.name in first.in_part]

    def _of_version_1(self, location: Location) -> Iterator[tuple[Location, Version1, dict[str, str] | None]]:
        """Those that speak for the library as it is now, each with what it removed, if it says."""
        for receipt, file, _, package, _, path in self._above(location):
            if (first := receipt.version_1) is None:
                continue
            owner, entry = self.owner(location), (first.files or {}).get(path)
            if first.files is None and owner and package and owner.title == package.title:
                yield file, first, first.removed
            # A file of another size has been installed again since.
            elif entry and entry.removed and self._sizes.get(location) == entry.bytes:
                yield file, first, entry.removed

    @cached_property
    def _sizes(self) -> Mapping[Location, int]:
        return {part.location: part.size for part in self._inventory.parts()}

    def _above(self, location: Location) -> Iterator[_Found]:
        places, owner, settled = list(roots(location)), self.owner(location), set[Manager]()
        for top, path in places:
            for manager in (manager for manager in managers_for(path) if manager not in settled):
                # A folder further up would only list the same packages again.
                settled.update([manager] if owner in self.owners.packages(top, manager) else [])
                for found in self._in(top, manager):
                    yield found._replace(path=posixpath.relpath(f"/{path}", f"/{found.base}"))
        for top, path in (*places, *([(location, "")] if location.member is None else [])):
            yield from (found._replace(path=path) for found in self._in(top, None))

    def _beside(self, location: Location) -> Iterator[_Found]:
        """A set may have a folder for each target, and the receipt of one that was emptied lies in that."""
        for top, path in islice(roots(location), 2):
            for name in () if _set_of(posixpath.dirname(path)) else self.owners.names(top):
                yield from () if "." in name or _set_of(name) else self._in(below(top, name), None)

    def _read_all(self, top: Location, manager: Manager | None) -> list[_Found]:
        """Those of a manager's packages in one folder, or the folder's own."""
        root = Root(self.owners, top)
        own = [(package, package.receipt) for package in self.owners.packages(top, manager)] if manager else None
        return [
            _Found(receipt, below(top, name), root, package, package.base if package else "", "")
            for package, name in ([(None, marker.NAME)] if own is None else own)
            if name and (receipt := marker.read(root, name)) != Receipt()
        ]


def _removed_files(found: _Found) -> Removal | None:
    receipt, path = found.receipt, found.path
    runs = [run for run in (receipt.version_1, *receipt.runs) if run and run.removed]
    folders, removed = {_set_of(posixpath.dirname(path)), _set_of(path)}, dict[str, str]()
    files = ((receipt.version_1 and receipt.version_1.files) or {}) | receipt.files
    gone = {name: file for name, file in files.items() if runs and file.bytes is None}
    for folder, names in grouped(gone, posixpath.dirname).items():
        if _set_of(folder) in folders:
            present = set(found.root.names(posixpath.join(found.base, folder)))
            for name in (name for name in names if posixpath.basename(name) not in present):
                removed |= gone[name].removed
    wanted = tuple(runs[-1].gpus or runs[-1].keep) if runs else ()
    return Removal(wanted=wanted, removed=removed, of_whole_files=True) if removed else None


def _set_of(folder: str) -> str:
    """A file that dpkg listed under /lib is found under /usr/lib."""
    return above_target_folders(folder).removeprefix("usr/")
