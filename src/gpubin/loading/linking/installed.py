"""The packages of an environment: what each requires, and which libraries are really its own."""

import contextlib
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping
from functools import cache

from msgspec import Struct
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gpubin.io.span import escaped
from gpubin.iterables import collected
from gpubin.loading.host import Need
from gpubin.loading.linking import known
from gpubin.loading.linking.files import Files
from gpubin.loading.linking.layouts import PythonLayout
from gpubin.loading.linking.python import NEVER_LOADED
from gpubin.packages.conda import CONDA
from gpubin.packages.package import FileContents, Package, rightful
from gpubin.packages.pip import PIP
from gpubin.packages.tree import read_text

LIBRARY = re.compile(r"(?i)\.(?:so(?:\.\d+)*|dll|pyd)$")
_METADATA = re.compile(r"-packages/[^/]+\.(?:dist|egg)-info(?=/|$)")


class Occupant(Struct, eq=False):
    """A package, while its record is being put together."""

    package: Package
    aliases: list[str] = []
    libraries: dict[str, str] = {}
    """By path: the name that its record lists."""
    gone: list[str] = []
    overwritten: dict[str, str] = {}
    may_be_plugin: bool = False

    @property
    def name(self) -> str:
        return escaped(canonicalize_name(self.package.name) if self.package.manager is PIP else self.package.name)


def packages_in(files: Files, layout: PythonLayout, programs: Collection[str]) -> list[Occupant]:
    """conda lists pip's records among its files. One whose record has gone was replaced through pip."""
    from_pip = {
        files.place(posixpath.dirname(package.record)): package
        for site in layout.sites
        for package in PIP.installed(files, site)
        if package.base == site
    }
    from_conda = []
    for package in CONDA.installed(files, layout.prefix) if layout.prefix else ():
        listed = (path[: found.end()] for path in package.paths or () if (found := _METADATA.search(path)))
        records = {files.place(package.path(path)) for path in listed}
        own = [from_pip.pop(record) for record in sorted(records) if record in from_pip]
        if own or not any(record.endswith(".dist-info") and not files.names(record) for record in records):
            from_conda.append(Occupant(package, [canonicalize_name(one.name) for one in own]))
    return with_libraries(files, [*map(Occupant, from_pip.values()), *from_conda], programs)


def with_libraries(files: Files, occupants: list[Occupant], programs: Collection[str]) -> list[Occupant]:
    """`programs` has the names of files that count although they are not called as libraries are."""
    for occupant in occupants:
        package = occupant.package
        for listed in package.paths or ():
            is_binary = LIBRARY.search(listed) or listed.rpartition("/")[2] in programs
            if is_binary and not NEVER_LOADED.search(listed.rpartition("-packages/")[2]):
                path = files.place(package.path(listed))
                if files.status(path):
                    occupant.libraries[path] = listed
                else:
                    occupant.gone.append(path)
    listings = cache(lambda package: package.manager.listed(files, package))
    for path, owners in collected((path, occupant) for occupant in occupants for path in occupant.libraries).items():
        claims = {owner: listings(owner.package).get(owner.libraries[path]) for owner in owners} if owners[1:] else {}
        if len(set(claims.values()) - {None}) < 2:
            continue
        with files.opened(path) as part:
            fitting = rightful(claims, FileContents(part.size, part.span.chunks if part.span else None)) if part else []
        for loser in (owner for owner, own in claims.items() if fitting and own and owner not in fitting):
            winner = fitting[0]
            del loser.libraries[path]
            if winner.name not in (loser.name, *loser.aliases):
                loser.overwritten[path] = winner.name
    return occupants


def conda_tool(files: Files, prefix: str) -> str:
    """Which of conda, mamba and micromamba last changed the environment."""
    history = read_text(files, posixpath.join(prefix, "conda-meta/history"))
    commands: list[str] = re.findall(r"(?m)^# cmd: \S*?((?:micro)?mamba|conda)\b", history)
    return commands[-1] if commands else CONDA.name


def needs_of(files: Files, package: Package, platform: Mapping[str, str], installed: Collection[str]) -> Iterator[Need]:
    """Of those for extras, only the ones that are installed or are a vendor's."""
    for written in package.manager.requirements(files, package):
        name = canonicalize_name(re.split(r"[^\w.-]", written.strip(), maxsplit=1)[0])
        extras = re.findall(r"""extra\s*==\s*["']([^"']+)""", written)
        if package.manager is not PIP:
            yield Need(written)
        elif not extras or name in installed or known.is_vendors(name):
            with contextlib.suppress(ValueError, KeyError):
                wanted = Requirement(written)
                if not wanted.marker or any(wanted.marker.evaluate({**platform, "extra": on}) for on in extras or [""]):
                    own, asked = (tuple(sorted(map(canonicalize_name, names))) for names in (wanted.extras, extras))
                    yield Need(name, str(wanted.specifier), own, asked)
