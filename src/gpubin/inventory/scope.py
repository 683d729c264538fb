"""Which files of an input may be changed: its own, and none that other environments share."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property

from gpubin.errors import UsageError, refusal
from gpubin.inventory.objects import Part
from gpubin.io.output import LEFTOVER, absolute, is_within, writing
from gpubin.io.span import escaped
from gpubin.io.units import listed
from gpubin.packages.environment import Installed
from gpubin.packages.tree import Folder, folders_above, names_in, tree_path

_MOST_LINKS = 40


def _is_shared(folder: str) -> bool:
    """conda's package cache and its other environments, and uv's cache."""
    parent, name = os.path.split(folder)
    if name == "pkgs" and any(os.path.exists(os.path.join(folder, mark)) for mark in ("urls.txt", "urls", "../envs")):
        return True
    if name in ("pkgs", "envs"):
        return os.path.isdir(os.path.join(parent, "conda-meta"))
    return name.startswith("archive-v") and os.path.exists(os.path.join(parent, "CACHEDIR.TAG"))


def _belongs_to(path: str, root: str) -> bool:
    between = (folder for folder in folders_above(tree_path(path)) if len(folder) > len(root))
    return is_within(path, root) and not any(map(_is_shared, between))


def _environment_around(path: str) -> str | None:
    """The environment that a path goes through, as it is spelled."""
    listings = {folder: names_in(f"{folder}/") for folder in folders_above(tree_path(os.path.abspath(path)))}
    prefixes = [folder for folder, names in listings.items() if "pyvenv.cfg" in names or "conda-meta" in names]
    sites = [folder for folder, names in listings.items() if any(name.endswith(".dist-info") for name in names)]
    return next(iter(prefixes + sites), None)


def root_of(source: str, *, in_place: bool = False) -> str:
    """The real path of the input. A link to a file is followed only as far as it stays in its environment or folder."""
    around = _environment_around(source)
    home = around and os.path.realpath(f"{around}/")
    path = os.path.realpath(source) if os.path.isdir(source) else absolute(source)
    has_link = home and path != os.path.normpath(os.path.join(home, os.path.relpath(source, around)))
    if in_place and home and has_link and not _belongs_to(path, home):
        raise UsageError(f"{source} leads out of the environment {home} by a link; to change {path}, name that")
    for _ in range(_MOST_LINKS):
        if not os.path.islink(path):
            break
        target = absolute(os.path.join(os.path.dirname(path), os.readlink(path)))
        if not _belongs_to(target, home or os.path.dirname(path)):
            break
        path = target
    return path


class Scope:
    def __init__(self, source: str, root: str | None = None) -> None:
        root = root or root_of(source)
        self._source, self.root = source, root
        self.is_folder = os.path.isdir(root)
        self.files: list[str] = [] if self.is_folder else [root]
        """Every name of a file that may be replaced."""
        self._leftovers: list[str] = []
        self._left_alone: list[str] = []
        self.notes: list[str] = []
        links = list(self._walk()) if self.is_folder else []
        # Installers can link each file to their cache. Such a link stands for a file of the environment.
        outward = [link for link in links if os.path.isfile(link) and not _belongs_to(os.path.realpath(link), root)]
        installed = Installed(Folder()).regular_files(map(tree_path, outward))
        self._standing_in = {link for link in outward if link in installed}
        self.files += self._standing_in
        self.files.sort(key=lambda path: path.split(os.sep))
        self._links = [link for link in links if link not in self._standing_in]
        if self._left_alone:
            shared = listed(self._left_alone, 3)
            self.notes.append(f"left alone, since other environments use them: {shared}; name one to change it")

    def _walk(self) -> Iterator[str]:
        """Yields the symbolic links."""
        for folder, inner, names in os.walk(self.root):
            shared = [name for name in inner if _is_shared(os.path.join(folder, name))]
            self._left_alone += [os.path.join(folder, name) for name in sorted(shared)]
            inner[:] = [name for name in inner if name not in shared and not LEFTOVER.fullmatch(name)]
            for name in names:
                if os.path.islink(path := os.path.join(folder, name)):
                    yield path
                else:
                    (self._leftovers if LEFTOVER.fullmatch(name) else self.files).append(path)

    def real(self, walked: str) -> str:
        """Of a path as the walk of the input spells it."""
        return os.path.normpath(os.path.join(self.root, os.path.relpath(walked, self._source)))

    def paths_of(self, files: Sequence[Part]) -> dict[Part, list[str]]:
        """The real path of each hard link. The walk knows only one name for a file, and only as text to show."""
        if not self.is_folder:
            return {part: [self.root] for part in files}
        found: dict[Part, list[str]] = {part: [] for part in files}
        by_identity = {part.identity: part for part in files}
        with writing(self.root):
            for path in self.files if files else ():
                status = os.stat(path)
                if part := by_identity.get((status.st_dev, status.st_ino)):
                    found[part].append(path)
        for part in (part for part, own in found.items() if not own):
            raise refusal(f"{part.location.path} changed while it was being read")
        return found

    def as_walked(self, part: Part, own: Sequence[str]) -> str:
        """Of a file's paths, the one that it was read under."""
        return next((path for path in own if escaped(path) == escaped(self.real(part.location.file))), own[0])

    def left_over(self, ending: str) -> list[str]:
        return [path for path in self._leftovers if path.endswith(ending)]

    def admits(self, walked: str, is_link: bool) -> bool:
        return self.real(walked) in self._standing_in if is_link else self.real(walked) not in self._left_alone

    def is_linked_to(self, part: Part) -> bool:
        return part.is_linked_to or (part.identity is not None and part.identity in self._linked_to)

    @cached_property
    def _linked_to(self) -> set[tuple[int, int]]:
        """The device and inode of each file that a link needs: one in the input, beside it, or in its environment."""
        folder, around = os.path.dirname(self.root), _environment_around(self.root)
        links = self._links + [path for name in names_in(folder) if os.path.islink(path := os.path.join(folder, name))]
        links += Scope(around, around)._links if around else ()
        found = (os.stat(link) for link in links if link != self.root and os.path.isfile(link))
        return {(status.st_dev, status.st_ino) for status in found}
