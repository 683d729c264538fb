"""One snapshot for several packages: putting it together, taking it apart, and finding each package's part."""

import posixpath
from collections.abc import Callable, Mapping, Sequence

from msgspec import structs

from gpubin.analysis.diff.pairing import PACKAGE_KEYS, pair_by, pair_libraries
from gpubin.analysis.gate.candidates import LOOSE
from gpubin.analysis.snapshot.baseline import Baseline, Record, StoredPackage
from gpubin.model import Problem

Snapshot = Baseline[Record]
UNKNOWN_SIZE = -1
"""The `stored_bytes` of a part of a snapshot that holds only totals."""


def _renamed(snapshot: Snapshot, rename: Callable[[str], str | None]) -> Snapshot:
    """What is given no name is left out."""
    libraries = [structs.replace(each, name=name) for each in snapshot.libraries if (name := rename(each.name))]
    loading = [structs.replace(each, name=name) for each in snapshot.loading if (name := rename(each.name))]
    return structs.replace(snapshot, libraries=tuple(libraries), loading=tuple(loading))


def without(snapshot: Snapshot, is_ignored: Callable[[str], bool]) -> Snapshot:
    problems = tuple(each for each in snapshot.problems if not is_ignored(each.location.member or each.location.file))
    return structs.replace(_renamed(snapshot, lambda name: None if is_ignored(name) else name), problems=problems)


def joined(parts: Mapping[str, Snapshot]) -> Snapshot:
    """What `gpubin snapshot` writes for all of these together."""
    first, *others = parts.values()
    if not others:
        return first
    named = [_inside(package, part) if package != LOOSE else part for package, part in parts.items()]
    downloads = [part.download_bytes for part in named]
    return structs.replace(
        first,
        stored_bytes=sum(part.stored_bytes for part in named),
        download_bytes=None if None in downloads else sum(filter(None, downloads)),
        packages=tuple(
            StoredPackage(name, parts[name].stored_bytes, parts[name].download_bytes)
            for name in sorted(parts.keys() - {LOOSE})
        ),
        problems=tuple(each for part in named for each in part.problems),
        loading=tuple(sorted((each for part in named for each in part.loading), key=lambda each: each.name)),
        libraries=tuple(sorted((each for part in named for each in part.libraries), key=lambda each: each.name)),
    )


def _inside(package: str, part: Snapshot) -> Snapshot:
    def moved(problem: Problem) -> Problem:
        return structs.replace(problem, location=structs.replace(problem.location, file=package))

    # Loose objects at the top of a package go by its name.
    renamed = _renamed(part, lambda name: package if name == posixpath.basename(package) else f"{package}!{name}")
    return structs.replace(renamed, problems=tuple(map(moved, part.problems)))


def split(whole: Snapshot) -> dict[str, Snapshot]:
    """By package. A snapshot of one input does not name it, and is returned as `LOOSE`."""
    packages = {each.name: each for each in whole.packages or ()}
    if not packages and all(".whl!" in each.name for each in whole.libraries):
        # An older snapshot of several wheels, or one of their folder.
        names = (each.name.partition("!")[0] for each in whole.libraries)
        packages = {name: StoredPackage(name, UNKNOWN_SIZE, None) for name in names if name.endswith(".whl")}
    if not packages:
        return {LOOSE: whole}

    def part(package: str, stored: int, download: int | None) -> Snapshot:
        def own_name(name: str) -> str | None:
            holder, _, member = name.partition("!")
            if holder not in packages:
                return name if package == LOOSE else None
            return (member or posixpath.basename(holder)) if holder == package else None

        problems = tuple(each for each in whole.problems if own_name(each.location.file))
        sizes = {"stored_bytes": stored, "download_bytes": download}
        return structs.replace(_renamed(whole, own_name), problems=problems, **sizes)

    parts = {name: part(name, each.stored_bytes, each.download_bytes) for name, each in packages.items()}
    rest = part(LOOSE, whole.stored_bytes - sum(each.stored_bytes for each in packages.values()), None)
    return parts | ({LOOSE: rest} if rest.libraries else {})


def counterparts(stored: Sequence[str], built: Sequence[str]) -> dict[str, str]:
    """For each of `built` that has one, the name of its part. Never a guess between several."""
    pairs = [(stored[0], built[0])] if len(stored) == len(built) == 1 else pair_by(PACKAGE_KEYS, stored, built)
    return {new: old for old, new in pairs if old is not None and new is not None}


def share_a_library(one: Snapshot, other: Snapshot) -> bool:
    old, new = ([each.name for each in side.libraries] for side in (one, other))
    return any(None not in pair for pair in pair_libraries(old, new))
