"""The package that each file is charged to."""

import os
import posixpath
from functools import cache
from typing import NamedTuple

from packaging.utils import canonicalize_name

from gpubin.inventory.objects import Part
from gpubin.io.span import escaped
from gpubin.iterables import collected
from gpubin.loading.origins import Owner, Owners, Root, below, roots
from gpubin.model import Location
from gpubin.packages import dpkg
from gpubin.packages.conda import CONDA
from gpubin.packages.package import FileContents, Listed, Manager, Package, rightful
from gpubin.packages.pip import PIP


class Payer(NamedTuple):
    name: str
    version: str | None = None
    place: str | None = None
    """The package's own file, or the folder that it is installed in."""


class Payers:
    def __init__(self, owners: Owners) -> None:
        self._owners = owners
        self._listings, self._installed = cache(_by_path), cache(self._installer)
        self._listed = cache(lambda root, package: package.manager.listed(root, package))
        self.of = cache(self._find)

    def _find(self, part: Part) -> Payer | None:
        """An archive that a package ships is part of that package, whatever it holds."""
        if outer := part.parent and self.of(part.parent):
            return outer
        if named := part.control and dpkg.named_in(part.control):
            return Payer(escaped(named[0]), escaped(named[1]) or None, part.location.path)
        owner = self._owners.of(part.location) or self._source_of_bytecode(part.location)
        if owner is None and part.unpacks:
            top = part.location.inside("")
            packed = (one for one in self._owners.packages(top, CONDA) if one.record.startswith("info/"))
            owner = next((Owner(Root(self._owners, top), package) for package in packed), None)
        return owner and self._installed(self._last_to_write(owner, part) if part.host or part.containers else owner)

    def _source_of_bytecode(self, location: Location) -> Owner | None:
        """Python writes it after the install, and an uninstall removes it with its source."""
        folder, found, name = (location.member or location.file.replace(os.sep, "/")).rpartition("__pycache__/")
        if not found:
            return None
        source = f"{folder}{name.partition('.')[0]}.py"
        return self._owners.of(Location(location.file, source) if location.member else Location(source))

    def _last_to_write(self, owner: Owner, part: Part) -> Owner:
        """Two builds of a library, as for CUDA 12 and 13, often install to the same paths."""
        root, path = owner.root, dict(roots(part.location)).get(owner.root.top)
        rivals = self._listings(root, owner.package.manager).get(path or "", [])
        if len(rivals) < 2:
            return owner
        claims: dict[Package, Listed | None] = {one: self._listed(root, one).get(name) for one, name in rivals}
        fitting = rightful(claims, FileContents(part.size, part.span.chunks if part.span else None))
        return Owner(root, fitting[0]) if fitting else owner

    def _installer(self, owner: Owner) -> Payer:
        """conda and dpkg install pip's records along with the files, as does a package that vendors another."""
        (_, top), package = owner
        if package.manager is PIP:
            for other in self._owners.all_of(below(top, posixpath.dirname(package.record))):
                is_above = len(other.root.top.path) < len(top.path) and other.package.title != package.title
                if is_above or other.package.manager is not PIP:
                    return self._installed(other)
        name = canonicalize_name(package.name) if package.manager is PIP else package.name
        place = below(top, package.base).path if package.base else top.path
        return Payer(escaped(name), escaped(package.version) or None, place.rstrip("!/") or place)


def _by_path(root: Root, manager: Manager) -> dict[str, list[tuple[Package, str]]]:
    """Each package that lists a path, with its name for that."""
    listed = ((package, name) for package in root.owners.packages(root.top, manager) for name in package.paths or ())
    return collected((posixpath.normpath(package.path(name)), (package, name)) for package, name in listed)
