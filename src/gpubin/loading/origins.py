"""Where a file came from: its package, and what the receipts of earlier prunings say about it.

A container carries its own history. Receipts speak only for what cannot: files that were removed whole, and libraries
that were pruned before they had one.
"""

import posixpath
from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from itertools import islice
from typing import Any, NamedTuple

from gpubin.inventory.binary import Inventory
from gpubin.io.span import escaped
from gpubin.iterables import grouped
from gpubin.loading.groups import above_target_folders
from gpubin.loading.owners import Owners, Root, below, roots
from gpubin.loading.records import Removal
from gpubin.model import Location
from gpubin.packages import marker
from gpubin.packages.environment import managers_for, reinstall_command
from gpubin.packages.marker import Receipt, Version1
from gpubin.packages.package import Manager, Package


class _Found(NamedTuple):
    receipt: Receipt
    file: Location
    root: Root
    package: Package | None
    path: str
    """Of the library, from the folder that the receipt's paths start in."""


class Origins:
    def __init__(self, inventory: Inventory) -> None:
        self._owners, self._inventory = Owners(inventory), inventory
        self._in = cache(self._read_all)
        self._reinstall = cache(lambda owner: reinstall_command(owner.root, [owner.package]))

    def owner(self, location: Location) -> Package | None:
        found = self._owners.of(location)
        return found.package if found else None

    def fields(self, location: Location, in_set: Location | None = None, *, is_changed: bool = False) -> dict[str, Any]:
        """Those of a `Provenance`. Receipts list the files of a set and not its folder, so a set names one."""
        removals = self._removals(in_set or location, location.name, is_set=in_set is not None)
        fields: dict[str, Any] = {"location": location, "removals": removals}
        if owner := self._owners.of(location):
            fields |= {"project": escaped(owner.package.name), "version": escaped(owner.package.version)}
            fields["reinstall"] = self._reinstall(owner) if is_changed or removals else None
        return fields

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
        for receipt, file, _, package, path in self._above(location):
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
                settled.update([manager] if owner in self._owners.packages(top, manager) else [])
                for found in self._in(top, manager):
                    yield found._replace(path=posixpath.relpath(f"/{path}", f"/{_base(found)}"))
        for top, path in (*places, *([(location, "")] if location.member is None else [])):
            yield from (found._replace(path=path) for found in self._in(top, None))

    def _beside(self, location: Location) -> Iterator[_Found]:
        """A set may have a folder for each target, and the receipt of one that was emptied lies in that."""
        for top, path in islice(roots(location), 2):
            for name in () if _set_of(posixpath.dirname(path)) else self._owners.names(top):
                yield from () if "." in name or _set_of(name) else self._in(below(top, name), None)

    def _read_all(self, top: Location, manager: Manager | None) -> list[_Found]:
        """Those of a manager's packages in one folder, or the folder's own."""
        root = Root(self._owners, top)
        own = [(package, package.receipt) for package in self._owners.packages(top, manager)] if manager else None
        return [
            _Found(receipt, below(top, name), root, package, "")
            for package, name in ([(None, marker.NAME)] if own is None else own)
            if name and (receipt := marker.read(root, name)) != Receipt()
        ]


def _base(found: _Found) -> str:
    return found.package.base if found.package else ""


def _removed_files(found: _Found) -> Removal | None:
    receipt, path = found.receipt, found.path
    runs = [run for run in (receipt.version_1, *receipt.runs) if run and run.removed]
    folders, removed = {_set_of(posixpath.dirname(path)), _set_of(path)}, dict[str, str]()
    gone = {name: file for name, file in receipt.all_files.items() if runs and file.bytes is None}
    for folder, names in grouped(gone, posixpath.dirname).items():
        if _set_of(folder) in folders:
            present = set(found.root.names(posixpath.join(_base(found), folder)))
            for name in (name for name in names if posixpath.basename(name) not in present):
                removed |= gone[name].removed
    wanted = tuple(runs[-1].gpus or runs[-1].keep) if runs else ()
    return Removal(wanted=wanted, removed=removed, of_whole_files=True) if removed else None


def _set_of(folder: str) -> str:
    """A file that dpkg listed under /lib is found under /usr/lib."""
    return above_target_folders(folder).removeprefix("usr/")
