"""One snapshot for several packages: putting it together, taking it apart, and finding each package's part."""

import os
import posixpath
from collections.abc import Callable, Mapping, Sequence

from msgspec import structs

from gpubin.analysis.diff.pairing import PACKAGE_KEYS, pair_by, pair_libraries
from gpubin.analysis.gate.candidates import LOOSE, GateInput
from gpubin.analysis.gate.config import Config
from gpubin.analysis.snapshot import file
from gpubin.analysis.snapshot.file import Snapshot, StoredPackage
from gpubin.errors import InputError
from gpubin.io.limits import Limits
from gpubin.io.span import escaped
from gpubin.io.units import listed
from gpubin.model import Problem

UNKNOWN_SIZE = -1
"""The `stored_bytes` of a part of a snapshot that holds only totals."""
_UPDATE = "`gpubin gate --update`"


def _renamed(snapshot: Snapshot, rename: Callable[[str], str | None]) -> Snapshot:
    """What is given no name is left out."""
    libraries = [structs.replace(held, name=name) for held in snapshot.libraries if (name := rename(held.name))]
    loading = [structs.replace(held, name=name) for held in snapshot.loading if (name := rename(held.name))]
    host_only = tuple(filter(None, map(rename, snapshot.host_only)))
    return structs.replace(snapshot, libraries=tuple(libraries), loading=tuple(loading), host_only=host_only)


def _name_of(problem: Problem) -> str:
    return problem.location.member or problem.location.file


def names_in(snapshot: Snapshot) -> set[str]:
    libraries = {library.name for library in snapshot.libraries} | {library.name for library in snapshot.loading}
    return libraries.union(snapshot.host_only, map(_name_of, snapshot.problems))


def without(snapshot: Snapshot, names: frozenset[str]) -> Snapshot:
    problems = tuple(problem for problem in snapshot.problems if _name_of(problem) not in names)
    return structs.replace(_renamed(snapshot, lambda name: None if name in names else name), problems=problems)


def joined(parts: Mapping[str, Snapshot]) -> Snapshot:
    """What `gpubin snapshot` writes for all of these together."""
    first, *others = parts.values()
    if not others:
        return first
    named = [_inside(package, part) if package != LOOSE else part for package, part in parts.items()]
    downloads, packages = [part.download_bytes for part in named], sorted(parts.keys() - {LOOSE})
    return structs.replace(
        first,
        stored_bytes=sum(part.stored_bytes for part in named),
        download_bytes=None if None in downloads else sum(filter(None, downloads)),
        packages=tuple(StoredPackage(name, parts[name].stored_bytes, parts[name].download_bytes) for name in packages),
        problems=tuple(problem for part in named for problem in part.problems),
        host_only=tuple(sorted(name for part in named for name in part.host_only)),
        loading=tuple(sorted((held for part in named for held in part.loading), key=lambda held: held.name)),
        libraries=tuple(sorted((held for part in named for held in part.libraries), key=lambda held: held.name)),
    )


def _inside(package: str, part: Snapshot) -> Snapshot:
    def moved(problem: Problem) -> Problem:
        return structs.replace(problem, location=structs.replace(problem.location, file=package))

    # Loose objects at the top of a package go by its name.
    renamed = _renamed(part, lambda name: package if name == posixpath.basename(package) else f"{package}!{name}")
    return structs.replace(renamed, problems=tuple(map(moved, part.problems)))


def _split(whole: Snapshot) -> dict[str, Snapshot]:
    """By package. A snapshot of one input does not name it, and is returned as `LOOSE`."""
    packages = {package.name: package for package in whole.packages or ()}
    if not packages and all(".whl!" in library.name for library in whole.libraries):
        # An older snapshot of several wheels, or one of their folder.
        names = (library.name.partition("!")[0] for library in whole.libraries)
        packages = {name: StoredPackage(name, UNKNOWN_SIZE, None) for name in names if name.endswith(".whl")}
    if not packages:
        return {LOOSE: whole}

    def part(package: str, stored: int, download: int | None) -> Snapshot:
        def own_name(name: str) -> str | None:
            holder, _, member = name.partition("!")
            if holder not in packages:
                return name if package == LOOSE else None
            return (member or posixpath.basename(holder)) if holder == package else None

        problems = tuple(problem for problem in whole.problems if own_name(problem.location.file))
        sizes = {"stored_bytes": stored, "download_bytes": download}
        return structs.replace(_renamed(whole, own_name), problems=problems, **sizes)

    parts = {name: part(name, held.stored_bytes, held.download_bytes) for name, held in packages.items()}
    rest = part(LOOSE, whole.stored_bytes - sum(held.stored_bytes for held in packages.values()), None)
    return parts | ({LOOSE: rest} if rest.libraries else {})


def _share_a_library(one: Snapshot, other: Snapshot) -> bool:
    old, new = ([library.name for library in side.libraries] for side in (one, other))
    return any(None not in pair for pair in pair_libraries(old, new))


class BaselineFile:
    """The baseline's file, and which part of it each candidate is compared with."""

    def __init__(self, config: Config, found: Sequence[GateInput], limits: Limits) -> None:
        self.path = config.beside(config.settings.baseline or "")
        self._name = escaped(self.path)
        self._fault = f"{self._name} does not exist; write it with {_UPDATE}, and commit it"
        self.parts: dict[str, Snapshot] = {}
        try:
            if whole := file.load(self.path, limits, made_with=_UPDATE):
                self.parts = _split(whole)
            elif os.path.lexists(self.path):
                self._fault = f"{self._name} is not a snapshot, or is damaged; write it again with {_UPDATE}"
        except InputError as error:
            self._fault = str(error)
        stored, built = list(self.parts), [candidate.name for candidate in found]
        # Never a guess between several.
        pairs = [(stored[0], built[0])] if len(stored) == len(built) == 1 else pair_by(PACKAGE_KEYS, stored, built)
        self._pairs = {new: old for old, new in pairs if old is not None and new is not None}

    def part_for(self, candidate: GateInput, new: Snapshot) -> Snapshot | None:
        # A snapshot of one wheel serves that wheel's builds for every Python.
        if list(self.parts) == [LOOSE] and _share_a_library(self.parts[LOOSE], new):
            self._pairs[candidate.name] = LOOSE
        return self.parts[self._pairs[candidate.name]] if candidate.name in self._pairs else None

    def title_for(self, candidate: GateInput) -> str:
        return self._pairs[candidate.name] or self._name

    def why_lacking(self) -> str:
        held = f", only for {listed(names, 2)}" if (names := list(filter(None, self.parts))) else ""
        return f"{self._name} has no record for it{held}; add it with {_UPDATE}" if self.parts else self._fault

    def unused(self, *, dropped: bool) -> list[str]:
        left = [name or "files outside any package" for name in self.parts if name not in self._pairs.values()]
        if not left or list(self.parts) == [LOOSE]:
            return []
        return [f"{self._name} {'no longer records' if dropped else 'also records, with no input'}: {listed(left, 3)}"]
