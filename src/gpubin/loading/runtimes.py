"""The libraries of a vendor's runtime: which ones a library needs, and which are among the inputs."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from gpubin.errors import ReadError
from gpubin.hosts.interface import Dependencies
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.parts import Part
from gpubin.loading.owners import Owners
from gpubin.model import Location, Version
from gpubin.vendors.interface import RuntimeNames

# auditwheel and delvewheel add a hash to the name of each library that they copy into a wheel.
_FILE_NAME = re.compile(r"(?:lib)?(.+?)(?:64)?(?:_(\d{1,9})(?:_\d+)?)?(?:-[0-9a-f]{8,})*\.(?:dll|so((?:\.\d{1,9})*))")


class Soname(NamedTuple):
    """A shared library, whichever of its names it goes by: `libcudart.so.12` is also `libcudart.so.12.4.127`."""

    stem: str
    major: int | None


def soname(name: str) -> Soname | None:
    match = _FILE_NAME.fullmatch(name.lower())
    if match is None:
        return None
    number = match[3].split(".")[1] if match[3] else match[2]
    return Soname(match[1], int(number) if number else None)


def dependencies(part: Part) -> Dependencies:
    """Empty if they cannot be read, which rules out no library."""
    try:
        return part.host.dependencies(part.span) if part.host and part.span else Dependencies()
    except ReadError:
        return Dependencies()


def runtime_among(needed: tuple[str, ...], names: RuntimeNames) -> dict[Soname, str]:
    """The runtime library, or failing that its companions, each with its file name."""
    known = {library: name for name in needed if (library := soname(name))}
    for pattern in (names.library, names.companions):
        if found := {library: name for library, name in known.items() if re.fullmatch(pattern, library.stem)}:
            return found
    return {}


def installed(inventory: Inventory, names: RuntimeNames) -> Iterator[tuple[Soname, Location]]:
    wanted = re.compile(f"{names.library}|{names.companions}")
    for part in inventory.parts():
        library = soname(part.location.name) if part.host else None
        if library and wanted.fullmatch(library.stem) and not re.search(r"[/\\]stubs[/\\]", part.location.path):
            # PyTorch's ROCm wheels leave the versions out of their file names.
            own_name = dependencies(part).own_name if library.major is None else None
            yield soname(own_name or "") or library, part.location


def tag_pattern(names: RuntimeNames) -> str:
    return rf"(?<![a-z])(?:{names.tag})[-_]?v?(\d{{1,4}})(?:[._-](\d{{1,2}})(?!\d))?"


def tagged_release(text: str, names: RuntimeNames) -> Version | None:
    """The release in `cuda128`, `rocm714` or `rocm6.2`. None for a tag that gives only the major version."""
    tags = re.findall(tag_pattern(names), text.lower())
    major, minor = tags[-1] if tags else ("", "")
    width = 2 if major.startswith("1") else 1
    if len(major) > width:
        major, minor = major[:width], major[width:]
    return (int(major), int(minor)) if minor else None


def release_of(runtime: Location, name: Soname, names: RuntimeNames, owners: Owners) -> Version | None:
    """The release of an installed runtime library. A file name with under three numbers is only a soname."""
    owner = owners.of(runtime) if re.fullmatch(names.library, name.stem) else None
    project, version = (owner.package.name, owner.package.version) if owner else ("", "")
    match = re.search(r"\.so\.(\d{1,4})\.(\d{1,4})\.\d", runtime.name)
    if match is None and re.fullmatch(names.package, project.lower()):
        match = re.match(r"(\d{1,4})\.(\d{1,4})", version)
    return (int(match[1]), int(match[2])) if match else tagged_release(version, names)
