"""Which installed package a file belongs to, from the records of pip, conda and dpkg."""

import codecs
import contextlib
import csv
import os
import posixpath
import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import msgspec

from gpubin.inventory.inventory import Inventory
from gpubin.inventory.parts import Part
from gpubin.model import Location

_LARGEST_RECORD = 256 << 20
_PYTHON_METADATA = re.compile(r"(.+?)(?:-(\d[^-]*)(?:-.*)?)?\.(dist|egg)-info")
# Every path has the root above it, and reading dpkg's lists is worth it only where dpkg installs.
_SYSTEM_PATH = re.compile(r"(usr(?!/local/lib/python)|opt|lib\w*|s?bin)/")

_Claims = Iterator[tuple[str, list[str]]]
"""Packages, each with the paths of its files."""


class _CondaRecord(msgspec.Struct):
    name: str
    version: str
    files: list[str]


def _on_disk(location: Location) -> bytes | None:
    with contextlib.suppress(OSError, ValueError):
        if location.member is None and os.path.isfile(location.file):
            return Path(location.file).read_bytes() if os.path.getsize(location.file) <= _LARGEST_RECORD else None
    return None


class _Owners:
    def __init__(self, claims: _Claims) -> None:
        self._owners = {path: package for package, paths in claims for path in paths}
        self._paths = sorted(self._owners)

    def of(self, path: str) -> str | None:
        """A folder has an owner if all that is recorded in it has the same one."""
        # "0" is the character after "/".
        inside = self._paths[bisect_left(self._paths, f"{path}/") : bisect_left(self._paths, f"{path}0")]
        owners = {self._owners.get(each) for each in inside or [path]}
        return owners.pop() if len(owners) == 1 else None


class Packages:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._answers: dict[Location, str | None] = {}
        self._records: dict[tuple[Location, bool], _Owners] = {}

    def owner(self, location: Location) -> str | None:
        """The name and version, as in `torch 2.14.1`. The location may be a folder."""
        if location not in self._answers:
            self._answers[location] = self._find(location)
        return self._answers[location]

    def _find(self, location: Location) -> str | None:
        for root, path in roots(location):
            for system in (False, True) if _SYSTEM_PATH.match(path) else (False,):
                if (root, system) not in self._records:
                    self._records[root, system] = _Owners(self._dpkg(root) if system else self._environment(root))
                if found := self._records[root, system].of(path.removeprefix("usr/") if system else path):
                    return found
        if location.member is None:
            return self._wheel(location) if location.file.endswith(".whl") else None
        archive = Location(location.file, location.member.rpartition("!")[0] or None)
        return self._wheel(location) or self._wheel(archive) or self.owner(archive)

    def _wheel(self, archive: Location) -> str | None:
        names = [name for name in self._members.get(archive.path + "!", ()) if name.endswith(".dist-info")]
        return python_package(names[0]) if len(names) == 1 else None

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
        if folder.member is not None:
            return sorted(self._members.get(below(folder, "").path, ()))
        try:
            return sorted(os.listdir(folder.file))
        except (OSError, ValueError):
            return []

    def text(self, file: Location) -> str:
        member = self._with_text.get(file) if file.member is not None else None
        data = (member.kept_text() if member else _on_disk(file)) or b""
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if wide else "utf-8-sig", "backslashreplace")

    def _environment(self, root: Location) -> _Claims:
        names = self.names(root)
        if "conda-meta" in names:
            yield from self._conda(below(root, "conda-meta"))
        if "lib" in names:
            # Some wheels install libraries outside site-packages.
            for python in self.names(below(root, "lib")):
                if python.startswith("python"):
                    yield from self._python(root, f"lib/{python}/site-packages")
        yield from self._python(root, "")

    def _python(self, root: Location, site: str) -> _Claims:
        folder = below(root, site) if site else root
        for name in self.names(folder):
            if not name.endswith("-info") or not (package := python_package(name)):
                continue
            if name.endswith(".dist-info"):
                base, paths = site, list(map(_first_field, self.text(below(folder, f"{name}/RECORD")).splitlines()))
            else:
                base = posixpath.join(site, name)
                paths = self.text(below(folder, f"{name}/installed-files.txt")).splitlines()
                modules = [] if paths else self.text(below(folder, f"{name}/top_level.txt")).split()
                # Distributions leave out the list of files, and record only the top folders.
                paths += [f"../{path}" for module in modules for path in self._files_under(folder, module)]
            yield package, [_normal(base, path) for path in paths if path.strip()]

    def _files_under(self, folder: Location, module: str) -> list[str]:
        prefix = below(below(folder, module), "").path
        paths = (
            os.path.abspath(each.location.file) if each.parent is None else each.location.path
            for each in self._inventory.parts()
            if each.containers
        )
        return [f"{module}/{path.removeprefix(prefix)}" for path in paths if path.startswith(prefix)]

    def _conda(self, folder: Location) -> _Claims:
        for name in self.names(folder):
            if name.endswith(".json"):
                with contextlib.suppress(msgspec.DecodeError, RecursionError):
                    record = msgspec.json.decode(self.text(below(folder, name)), type=_CondaRecord)
                    yield f"{record.name} {record.version}", [_normal("", path) for path in record.files]

    def _dpkg(self, root: Location) -> _Claims:
        """The paths lack `usr/`, since a file that was listed under /lib is found under /usr/lib."""
        info = below(root, "var/lib/dpkg/info")
        lists = set(self.names(info))
        for stanza in re.split(r"\r?\n\r?\n", self.text(below(root, "var/lib/dpkg/status")) if lists else ""):
            fields = dict(re.findall(r"(?m)^(Package|Version|Architecture): *(\S+)", stanza))
            name = fields.get("Package")
            for listed in lists & {f"{name}.list", f"{name}:{fields.get('Architecture')}.list"}:
                paths = self.text(below(info, listed)).splitlines()
                package = f"{name} {fields.get('Version', '')}".strip()
                yield package, [path.removeprefix("/").removeprefix("usr/") for path in paths]


def roots(location: Location) -> Iterator[tuple[Location, str]]:
    """Each folder above a location, nearest first, with the path from there. An archive's top has an empty name."""
    if location.member is not None:
        archive, mark, name = location.member.rpartition("!")
        steps = name.split("/")
        for depth in reversed(range(len(steps))):
            yield Location(location.file, archive + mark + "/".join(steps[:depth])), "/".join(steps[depth:])
    elif os.path.lexists(location.file):
        for path in dict.fromkeys(map(Path, (os.path.abspath(location.file), os.path.realpath(location.file)))):
            for folder in path.parents:
                yield Location(str(folder)), path.relative_to(folder).as_posix()


def below(folder: Location, path: str) -> Location:
    if folder.member is None:
        return Location(os.path.join(folder.file, path))
    return Location(folder.file, folder.member + ("" if folder.member[-1:] in ("", "!", "/") else "/") + path)


def python_package(folder_name: str) -> str | None:
    match = _PYTHON_METADATA.fullmatch(folder_name)
    return f"{match[1].replace('_', '-')} {match[2] or ''}".strip() if match else None


def _first_field(line: str) -> str:
    if line.startswith('"'):
        with contextlib.suppress(csv.Error):
            return next(csv.reader([line]))[0]
    return line.partition(",")[0]


def _normal(base: str, path: str) -> str:
    path = path.strip().replace("\\", "/")
    return posixpath.normpath(posixpath.join(base, path)) if base or "./" in path else path
