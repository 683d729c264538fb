"""The little that package records need of a folder or an archive. Paths have `/` between their steps."""

import os
import posixpath
from collections.abc import Callable, Hashable, Iterator
from functools import cache
from typing import Protocol

from gpubin.io.output import is_within, read_bytes

_LARGEST_RECORD = 256 << 20


class Readable(Protocol):
    def names(self, folder: str) -> list[str]: ...

    def read(self, path: str) -> bytes | None:
        """With what has been written. None if there is no such file, or it cannot be read."""


class Tree(Readable, Protocol):
    def key(self, path: str) -> Hashable:
        """The same for all spellings of one file. A symbolic link is not its file."""

    def behind(self, path: str) -> str | None:
        """Where a symbolic link leads, in one step."""

    def write(self, path: str, data: bytes, like: str) -> None:
        """A new file in an archive takes the place and owner of the file `like`."""

    def remove(self, path: str) -> None: ...

    def may_write(self, path: str, base: str) -> bool:
        """False if a link to a folder takes the path out of `base`."""


def folders_above(path: str) -> Iterator[str]:
    """The nearest first."""
    while (folder := posixpath.dirname(path)) != path:
        yield (path := folder)


def tree_path(path: str) -> str:
    return path.replace(os.sep, "/")


def read_text(tree: Readable, path: str) -> str:
    return (tree.read(path) or b"").decode("utf-8-sig", "surrogateescape")


def write_text(tree: Tree, path: str, text: str) -> None:
    tree.write(path, text.encode("utf-8", "surrogateescape"), path)


def read_file(path: str) -> bytes | None:
    try:
        return read_bytes(path) if os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_RECORD else None
    except (OSError, ValueError):
        return None


def names_in(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (OSError, ValueError):
        return []


class Folder:
    """The disk, by absolute paths. `put` does any writing. It gets each new file, or None for one that goes."""

    def __init__(self, put: Callable[[str, bytes | None], object] | None = None, top: str | None = None) -> None:
        """Nothing above `top` is seen."""
        self._put, self._top = put, top
        self._real = cache(lambda folder: os.path.realpath(f"{folder}/".replace("\0", "?")))
        self._written: dict[str, bytes | None] = {}

    def key(self, path: str) -> str:
        folder, name = posixpath.split(path)
        return os.path.join(self._real(folder), name)

    def names(self, folder: str) -> list[str]:
        return names_in(self._real(folder)) if self._top is None or is_within(self._real(folder), self._top) else []

    def read(self, path: str) -> bytes | None:
        return self._written[key] if (key := self.key(path)) in self._written else read_file(key)

    def behind(self, path: str) -> str | None:
        key = self.key(path)
        return tree_path(os.path.join(os.path.dirname(key), os.readlink(key))) if os.path.islink(key) else None

    def write(self, path: str, data: bytes | None, like: str) -> None:
        self._written[self.key(path)] = data
        if self._put:
            self._put(self.key(path), data)

    def remove(self, path: str) -> None:
        self.write(path, None, path)

    def may_write(self, path: str, base: str) -> bool:
        return is_within(self.key(path), self._real(base))
