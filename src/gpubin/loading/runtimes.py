"""The libraries of a vendor's runtime: which ones a library needs, and which are among the inputs."""

import re
from collections.abc import Iterator
from itertools import product

from gpubin import registry
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.linkage import dependencies
from gpubin.loading.origins import Origins
from gpubin.loading.records import InstalledRuntime, Soname
from gpubin.model import Location, Version
from gpubin.packages.package import Package
from gpubin.vendors.interface import RuntimeNames

# auditwheel and delvewheel add a hash to the name of each library that they copy into a wheel.
_FILE_NAME = re.compile(r"(?:lib)?(.+?)(?:64)?(?:_(\d{1,9})(?:_\d+)?)?(?:-[0-9a-f]{8,})*\.(?:dll|so((?:\.\d{1,9})*))")


def soname(name: str) -> Soname | None:
    match = _FILE_NAME.fullmatch(name.lower())
    if match is None:
        return None
    number = match[3].split(".")[1] if match[3] else match[2]
    return Soname(match[1], int(number) if number else None)


def runtime_among(needed: tuple[str, ...], names: RuntimeNames) -> dict[Soname, str]:
    """The runtime library, or failing that its companions, each with its file name."""
    known = {library: name for name in needed if (library := soname(name))}
    for pattern in (names.library, names.companions):
        if found := {library: name for library, name in known.items() if re.fullmatch(pattern, library.stem)}:
            return found
    return {}


def installed(inventory: Inventory, origins: Origins) -> Iterator[InstalledRuntime]:
    hosts = [part for part in inventory.parts() if part.host and not re.search(r"[/\\]stubs[/\\]", part.location.path)]
    for vendor, part in product(registry.VENDORS, hosts):
        names, name = vendor.runtime_names, soname(part.location.name)
        if names and name and re.fullmatch(f"{names.library}|{names.companions}", name.stem):
            # PyTorch's ROCm wheels leave the versions out of their file names.
            name = (name.major is None and soname(dependencies(part).own_name or "")) or name
            owner = origins.owner(part.location) if re.fullmatch(names.library, name.stem) else None
            yield InstalledRuntime(vendor=vendor.name, name=name, release=_release_of(part.location, owner, names))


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


def _release_of(runtime: Location, owner: Package | None, names: RuntimeNames) -> Version | None:
    """A file name with under three numbers is only a soname."""
    project, version = (owner.name, owner.version) if owner else ("", "")
    match = re.search(r"\.so\.(\d{1,4})\.(\d{1,4})\.\d", runtime.name)
    if match is None and re.fullmatch(names.package, project.lower()):
        match = re.match(r"(\d{1,4})\.(\d{1,4})", version)
    return (int(match[1]), int(match[2])) if match else tagged_release(version, names)
