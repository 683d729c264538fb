"""Which installed package a file belongs to, from the records of pip, conda and dpkg."""

import os
import posixpath
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from gpubin.inventory.binary import Inventory
from gpubin.inventory.objects import Part
from gpubin.io.span import escaped
from gpubin.model import Location
from gpubin.packages.dpkg import DPKG
from gpubin.packages.environment import managers_for
from gpubin.packages.package import Manager, Package
from gpubin.packages.pip import PIP
from gpubin.packages.tree import names_in, read_file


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

    def _find(self, location: Location) -> Owner | None:
        for root, path in roots(location):
            for manager in managers_for(path):
                if found := self._listing(root, manager).of(_spelled(path, manager)):
                    return Owner(Root(self, root), found)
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
    elif file := next(filter(os.path.lexists, (location.file, _unescaped(location.file))), None):
        for path in dict.fromkeys(map(Path, (os.path.abspath(file), os.path.realpath(file)))):
            for folder in path.parents:
                yield Location(str(folder)), escaped(path.relative_to(folder).as_posix())


def _unescaped(path: str) -> str:
    """A location shows a byte that is not UTF-8 as an escape."""
    return re.sub(r"\\x([89a-f][0-9a-f])", lambda found: chr(0xDC00 + int(found[1], 16)), path)


def below(folder: Location, path: str) -> Location:
    if folder.member is None:
        return Location(os.path.join(folder.file, path))
    return Location(folder.file, folder.member + ("" if folder.member[-1:] in ("", "!", "/") else "/") + path)
