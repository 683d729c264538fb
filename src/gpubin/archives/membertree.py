"""The files of a zip or of some tars, for the code that keeps package records, and what that code changes."""

import posixpath
from collections.abc import Callable, Hashable, Mapping, Sequence, Set

from gpubin.archives.filetree import FileTree
from gpubin.io.pieces import Piece, joined
from gpubin.io.span import escaped

_MOST_LINKS = 8


class MemberTree:
    def __init__(
        self,
        files: FileTree,
        old_text: Callable[[int], bytes | None],
        contents: Mapping[int, Sequence[Piece]],
        removed: Set[int],
        *,
        is_package: bool = False,
        is_wheel: bool = False,
    ) -> None:
        self._files, self._old_text = files, old_text
        self.is_wheel, self.is_package = is_wheel, is_package or is_wheel
        """Whether all of it belongs to one package, whose record is at its top."""
        self.contents, self.removed = dict(contents), set(removed)
        self.added: dict[str, tuple[bytes, str]] = {}
        """By path: the bytes of a new file, and the path of the one to put it beside."""
        self.renamed: Callable[[str], str] = str
        """Only a wheel's writer follows this."""

    def changed(self) -> dict[str, int]:
        """Every name of each file that changes or goes."""
        found = self._files.files(every_name=True)
        return {path: position for position, path in found if position in self.contents or position in self.removed}

    def names(self, folder: str) -> list[str]:
        return self._files.names(escaped(folder))

    def key(self, path: str) -> Hashable:
        position = self._files.position_of(escaped(path))
        return path if position is None else position

    def behind(self, path: str) -> str | None:
        target = self._files.target_of(escaped(path))
        return target and posixpath.join(posixpath.dirname(path), target)

    def read(self, path: str) -> bytes | None:
        position = self._files.position_of(escaped(path), links=_MOST_LINKS)
        if position is None:
            return self.added[path][0] if path in self.added else None
        return joined(self.contents[position]) if position in self.contents else self._old_text(position)

    def write(self, path: str, data: bytes, like: str) -> None:
        if (position := self._files.position_of(escaped(path), links=_MOST_LINKS)) is None:
            self.added[path] = data, like
        else:
            self.contents[position] = [data]

    def remove(self, path: str) -> None:
        if (position := self._files.position_of(escaped(path))) is not None:
            self.removed.add(position)

    def may_write(self, path: str, base: str) -> bool:
        return True
