"""All the packages of a tree: which of them list a file, and how to install them again."""

import os
import posixpath
import re
import shlex
from collections.abc import Callable, Iterable, Mapping

from gpubin.packages import dpkg, marker, names, pip
from gpubin.packages.conda import CONDA
from gpubin.packages.dpkg import DPKG
from gpubin.packages.package import Listed, Manager, Package
from gpubin.packages.pip import PIP
from gpubin.packages.tree import Readable, Tree, folders_above

# pip comes first, because the others list its records.
_MANAGERS = (PIP, CONDA, DPKG)
RECORDS = re.compile(f"(?:{'|'.join([*(manager.records for manager in _MANAGERS), re.escape(marker.NAME)])})$")
# For the activated environment, for a named one, and what joins a name to a version.
_REINSTALLERS = {
    "conda": ("conda install --force-reinstall", "conda install --prefix {} --force-reinstall", "="),
    "dpkg": ("apt-get install --reinstall", "apt-get install --reinstall", "="),
    "pip": (
        "pip install --force-reinstall --no-deps",
        "{}/bin/python -m pip install --force-reinstall --no-deps",
        "==",
    ),
    "uv": ("uv pip install --reinstall --no-deps", "uv pip install --python {} --reinstall --no-deps", "=="),
}


def managers_for(path: str) -> list[Manager]:
    """Those that may list a file, given its path from the folder that has their records."""
    return [manager for manager in _MANAGERS if manager is not DPKG or dpkg.SYSTEM_PATH.match(path)]


def relative(path: str, folder: str) -> str:
    return path.removeprefix(posixpath.join(folder, ""))


class Installed:
    """Reads each folder's records once."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._packages: dict[tuple[str, Manager], list[Package]] = {}
        self._listed: dict[Package, Mapping[str, Listed]] = {}

    def above(self, paths: Iterable[str], *, everywhere: bool = False) -> list[Package]:
        """The packages that may list these files, in the order in which their records must be written.

        `everywhere` looks for dpkg's packages even above a path at which it does not usually install.
        """
        places = {
            (folder, manager): None
            for path in paths
            for folder in folders_above(path)
            for manager in (_MANAGERS if everywhere else managers_for(relative(path, folder)))
        }
        found: dict[object, Package] = {}
        for folder, manager in sorted(places, key=lambda place: _MANAGERS.index(place[1])):
            if (folder, manager) not in self._packages:
                packages = manager.installed(self._tree, folder)
                self._packages[folder, manager] = [package for package in packages if package.receipt]
            for package in self._packages[folder, manager]:
                found.setdefault(self._tree.key(package.receipt or ""), package)
        return list(found.values())

    def folders_with_records(self, path: str) -> list[str]:
        """Those above the path that the paths in a record start from, or that hold such a folder."""
        self.above([path])
        return [folder for (folder, _), packages in self._packages.items() if packages]

    def listed(self, package: Package) -> Mapping[str, Listed]:
        if package not in self._listed:
            self._listed[package] = package.manager.listed(self._tree, package) if package.paths else {}
        return self._listed[package]

    def regular_files(self, paths: Iterable[str]) -> set[object]:
        """The keys of all that the packages above these paths installed as regular files."""
        return {self._tree.key(package.path(name)) for package in self.above(paths) for name in self.listed(package)}


def reinstall_command(
    tree: Readable, packages: Iterable[Package], shown_as: Callable[[str], str] | None = None
) -> str | None:
    """One command for all of them. None if there is none, or a name or version is not one that an installer takes.

    With `shown_as` it names each environment by the path that this gives. Without, it is for the activated one.
    """
    wanted: dict[str, dict[str, None]] = {}
    has_local_version = False
    for package in packages:
        version = package.version
        for label in marker.read(tree, package.receipt).labels[::-1] if package.receipt else ():
            version = version.removesuffix(f"+{label}").removesuffix(f".{label}")
        if not names.is_plain(package.name, version):
            return None
        installer = pip.installer(tree, package) if package.manager is PIP else package.manager.name
        activated, named, equals = _REINSTALLERS.get(installer, _REINSTALLERS["pip"])
        prefix = shown_as(found) if shown_as and os.name == "posix" and (found := _prefix_of(tree, package)) else ""
        command = named.format(shlex.quote(prefix)) if prefix and prefix.isprintable() else activated
        build = [package.build] if names.is_plain(package.name, package.build) else []
        wanted.setdefault(command, {})[equals.join([package.name, version, *build])] = None
        has_local_version |= "+" in version and equals == "=="
    command = " && ".join(f"{start} {shlex.join(own)}" for start, own in wanted.items())
    return command + "  # add the --index-url that it came from" * has_local_version or None


def _prefix_of(tree: Readable, package: Package) -> str | None:
    folders = folders_above(package.path("file"))
    return next((folder for folder in folders if {"pyvenv.cfg", "conda-meta"} & set(tree.names(folder))), None)
