"""Keeping every record of a tree true when files change, and leaving receipts."""

import posixpath
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpubin.errors import RefusedError
from gpubin.io.span import escaped
from gpubin.packages import marker, pip
from gpubin.packages.dpkg import DPKG
from gpubin.packages.environment import Installed, reinstall_command, relative
from gpubin.packages.marker import Run
from gpubin.packages.package import FileChange, FileContents, Listed, Package
from gpubin.packages.pip import PIP
from gpubin.packages.tree import Tree

_MOST_LINKS = 16


class Updated(NamedTuple):
    warnings: list[str]
    reinstall: str | None
    """The command that restores the packages which changed."""


class _Claim(NamedTuple):
    package: Package
    name: str
    """As the record lists it."""
    key: Hashable
    is_link: bool


def refuse_damage(tree: Tree, changes: Mapping[str, FileChange], place: str = "") -> int:
    """New hashes would hide that a file was damaged. Returns how many files a record vouches for.

    `place` comes before a path in the message.
    """
    installed, by_key = Installed(tree), {tree.key(path): change for path, change in changes.items()}
    claims = [claim for claim in _claims(tree, installed.above(changes), changes) if not claim.is_link]
    wrong, vouched = _compared(claims, installed, by_key)
    for claim, listed in wrong.items():
        if claim.key not in vouched and (old := by_key[claim.key].old) and listed.size == old.size:
            raise RefusedError(
                f"nothing was written, because {place}{claim.package.path(claim.name)} has the size that its package "
                f"records and another hash, so it may be damaged; install or download {claim.package.title} again"
            )
    return len(vouched)


def update(
    tree: Tree,
    changes: Mapping[str, FileChange],
    run: Run,
    *,
    is_package: bool = False,
    shown_as: Callable[[str], str] | None = None,
) -> Updated:
    """`changes` has every name of each file. A tree that `is_package` belongs to the package at its top.

    `shown_as` gives the path that the user will know a folder by, if the tree is on disk.
    """
    installed, by_key = Installed(tree), {tree.key(path): change for path, change in changes.items()}
    packages = installed.above(changes, everywhere=is_package)
    warnings = [
        f"{package.record} cannot be read, and was not updated" for package in packages if package.paths is None
    ]
    claims = list(_claims(tree, packages, changes))
    owned = {claim.key for claim in claims if not claim.is_link}
    loose = [path for path, change in changes.items() if change.is_code and tree.key(path) not in owned]
    if whole := is_package and next(
        (package for package in packages[::-1] if package.paths is not None and not package.base), None
    ):
        claims += [_Claim(whole, path, tree.key(path), False) for path in loose]
    # A record that is wrong where another is right shows which package overwrote which, so it stays wrong. Otherwise a
    # file of another size was changed on purpose, as by patchelf. With no size, that cannot be told from damage.
    wrong, vouched = _compared(claims, installed, by_key)
    claims = [
        claim for claim in claims if claim not in wrong or (claim.key not in vouched and wrong[claim].size is not None)
    ]

    owners: dict[Hashable, Package] = {}
    written: dict[Package, dict[str, FileChange]] = {}
    for package in packages:
        own = {claim.name: by_key[claim.key] for claim in claims if claim.package is package}
        files = {
            claim.name: claim.key
            for claim in claims
            if claim.package is package and not claim.is_link and by_key[claim.key].is_code
        }
        owners |= dict.fromkeys(files.values(), package)
        own |= _records_within(tree, package, written)
        if own and not all(tree.may_write(path or "", package.base) for path in (package.record, package.receipt)):
            warnings.append(f"{package.record} lies behind a link that leaves the environment, and was not updated")
        elif own:
            written[package] = _update_package(tree, package, own, {name: own[name] for name in files}, run)
    if not whole:
        _leave_beside(tree, {path: changes[path] for path in loose}, run)
    return Updated(warnings, reinstall_command(tree, dict.fromkeys(owners.values()), shown_as))


def _claims(tree: Tree, packages: Sequence[Package], changes: Mapping[str, FileChange]) -> Iterator[_Claim]:
    """A link is listed with the hash of its file, which may belong to another package. dpkg gives links none."""
    names, keys = {escaped(posixpath.basename(path)) for path in changes}, set(map(tree.key, changes))
    for package, name in ((owner, listed) for owner in packages for listed in owner.paths or ()):
        path: str | None = package.path(name)
        for links in range(_MOST_LINKS):
            if path is None:
                break
            if escaped(posixpath.basename(path)) in names and (key := tree.key(path)) in keys:
                yield _Claim(package, name, key, links > 0)
                break
            path = None if package.manager is DPKG else tree.behind(path)


def _compared(
    claims: Sequence[_Claim], installed: Installed, changes: Mapping[Hashable, FileChange]
) -> tuple[dict[_Claim, Listed], set[Hashable]]:
    """The claims that give another hash than the file's, and the files that some claim is right about."""
    wrong, vouched = {}, set()
    for claim in claims:
        if listed := installed.listed(claim.package).get(claim.name):
            # A run that was cut short may have written the new hash already.
            if not (listed.is_of(changes[claim.key].old) or listed.is_of(changes[claim.key].new)):
                wrong[claim] = listed
            elif not claim.is_link:
                vouched.add(claim.key)
    return wrong, vouched


def _records_within(
    tree: Tree, package: Package, written: Mapping[Package, Mapping[str, FileChange]]
) -> dict[str, FileChange]:
    """conda and dpkg list pip's RECORD. They must remove its receipt too, or the folder would pass for an install."""
    if package.manager is PIP:
        return {}
    inner = {tree.key(other.record): own for other, own in written.items() if other.manager is PIP}
    found: dict[str, FileChange] = {}
    for name in package.paths or () if inner else ():
        if name.endswith("/RECORD") and (own := inner.get(tree.key(package.path(name)))):
            found |= {posixpath.join(posixpath.dirname(name), file): change for file, change in own.items()}
    return found


def _update_package(
    tree: Tree, package: Package, listed: dict[str, FileChange], files: Mapping[str, FileChange], run: Run
) -> dict[str, FileChange]:
    """Returns the changes to the files in its record's folder, by their names."""

    def now(path: str) -> FileContents | None:
        return None if (data := tree.read(path)) is None else FileContents.of_bytes(data)

    beside, old_record = {}, now(package.record)
    if files and package.receipt:
        old = now(package.receipt)
        _extend_receipt(tree, package.receipt, run, files, package.record)
        if package.manager is PIP:
            beside[relative(package.receipt, package.base)] = FileChange(old, now(package.receipt))
    for name in pip.signatures(tree, package):
        tree.remove(package.path(name))
        beside[name] = FileChange(None, None)
    package.manager.update(tree, package, listed | beside)
    beside[package.record] = FileChange(old_record, now(package.record))
    return {posixpath.basename(name): change for name, change in beside.items()}


def _extend_receipt(tree: Tree, path: str, run: Run, changes: Mapping[str, FileChange], like: str) -> None:
    if (receipt := marker.read(tree, path)).is_too_new:
        raise RefusedError(f"nothing was written, because a newer gpubin wrote {path}; update gpubin")
    tree.write(path, marker.extended(receipt, run, changes), like)


def _leave_beside(tree: Tree, loose: Mapping[str, FileChange], run: Run) -> None:
    by_folder: dict[str, dict[str, FileChange]] = {}
    for path, change in loose.items():
        by_folder.setdefault(posixpath.dirname(path), {})[posixpath.basename(path)] = change
    for folder, own in by_folder.items():
        path = posixpath.join(folder, marker.NAME)
        if any(change.removed for change in own.values()) or tree.read(path):
            like = posixpath.join(folder, next(iter(own)))
            _extend_receipt(tree, path, run, own, like)
