"""The files that are left once tar entries have been applied in order. Nothing here touches the disk.

The rules for layers are those of https://github.com/opencontainers/image-spec/blob/main/layer.md
"""

import posixpath
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Literal, NamedTuple, TypeAlias

from gpubin.io.pieces import Piece, joined
from gpubin.io.span import escaped

WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_MOST_LINKS, _LINKS_TO_A_FILE = 40, 8

Node: TypeAlias = "dict[str, Node] | int | str | None"
"""A folder, the position of a file, the target of a symbolic link, or anything else."""


ByPosition = Mapping[int, Sequence[Piece]]
Form = Literal["plain", "layers", "package", "wheel"]


class TreeEntry(NamedTuple):
    name: str
    kind: str
    """As in `TarEntry`."""
    value: int | str | None = None
    """A file's position, or a link's target."""
    place: tuple[int, int, int] = (0, 0, 0)


class FileTree:
    def __init__(self, changes: Iterable[TreeEntry] = ()) -> None:
        self._root: dict[str, Node] = {}
        self.apply(changes)

    def apply_layer(self, changes: list[TreeEntry]) -> None:
        """A whiteout hides only what lower layers have, wherever it stands in its own."""
        additions = []
        for change in changes:
            folder, _, name = change.name.rpartition("/")
            if not name.startswith(WHITEOUT):
                additions.append(change)
                # A folder replaces a link at once, or the whiteouts in it would reach what the link led to.
                parent = self._folder(folder) if change.kind == "folder" else None
                if parent and isinstance(parent.get(name), str):
                    parent[name] = {}
            elif (parent := self._folder(folder)) is not None:
                if name == _OPAQUE:
                    parent.clear()
                else:
                    parent.pop(name.removeprefix(WHITEOUT), None)
        self.apply(additions)

    def apply(self, changes: Iterable[TreeEntry]) -> None:
        for path, kind, value, _ in changes:
            folder, _, name = path.rpartition("/")
            parent = self._folder(folder, create=True)
            if parent is None or not name:
                continue
            if kind == "hardlink":
                linked = self.node(str(value))
                parent[name] = None if isinstance(linked, dict) else linked
            elif kind != "folder":
                parent[name] = value
            elif not isinstance(parent.get(name), dict):
                parent[name] = {}

    def _folder(self, path: str, *, create: bool = False) -> dict[str, Node] | None:
        """Symbolic links on the way are followed, inside the tree, as when /lib leads to /usr/lib."""
        trail, pending, links = [self._root], path.split("/")[::-1], 0
        while pending:
            step = pending.pop()
            node = trail[-1].get(step)
            if step == "..":
                trail = trail[:-1] or trail
            elif step in ("", "."):
                continue
            elif isinstance(node, str) and links < _MOST_LINKS:
                trail, links = trail[:1] if node.startswith("/") else trail, links + 1
                pending += node.split("/")[::-1]
            elif isinstance(node, dict):
                trail.append(node)
            elif create:
                fresh: dict[str, Node] = {}
                trail[-1][step] = fresh
                trail.append(fresh)
            else:
                return None
        return trail[-1]

    def node(self, path: str) -> Node:
        folder, _, name = path.rpartition("/")
        return (self._folder(folder) or {}).get(name)

    def position_of(self, path: str, *, links: int = 0) -> int | None:
        """Of the file that has this name, if one has, after following up to this many symbolic links."""
        node = self.node(path)
        if links and isinstance(node, str):
            return self.position_of(posixpath.join(posixpath.dirname(path), node), links=links - 1)
        return node if isinstance(node, int) else None

    def names(self, folder: str) -> list[str]:
        return sorted(self._folder(folder) or ())

    def files(self, *, every_name: bool = False) -> Iterator[tuple[int, str]]:
        """Each file's position and name, in the order in which a folder is read. Hard links go by their first name."""
        seen: set[int] = set()
        pending: list[tuple[str, Node]] = [("", self._root)]
        while pending:
            path, node = pending.pop()
            if isinstance(node, dict):
                pending += [(f"{path}/{name}" if path else name, node[name]) for name in sorted(node, reverse=True)]
            elif isinstance(node, int) and (every_name or node not in seen):
                seen.add(node)
                yield node, path


class MemberTree:
    """The files of a zip or of some tars, for the code that keeps package records, and what that code changes."""

    def __init__(
        self, files: FileTree, old_text: Callable[[int], bytes | None], new: ByPosition, removed: Set[int], form: Form
    ) -> None:
        self._files, self._old_text = files, old_text
        self.is_wheel, self.is_package = form == "wheel", form in ("wheel", "package")
        """Whether all of it belongs to one package, whose record is at its top."""
        self.contents, self.removed = dict(new), set(removed)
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
        target = self._files.node(escaped(path))
        return posixpath.join(posixpath.dirname(path), target) if isinstance(target, str) else None

    def read(self, path: str) -> bytes | None:
        position = self._files.position_of(escaped(path), links=_LINKS_TO_A_FILE)
        if position is None:
            return self.added[path][0] if path in self.added else None
        return joined(self.contents[position]) if position in self.contents else self._old_text(position)

    def write(self, path: str, data: bytes, like: str) -> None:
        if (position := self._files.position_of(escaped(path), links=_LINKS_TO_A_FILE)) is None:
            self.added[path] = data, like
        else:
            self.contents[position] = [data]

    def remove(self, path: str) -> None:
        if (position := self._files.position_of(escaped(path))) is not None:
            self.removed.add(position)

    def may_write(self, path: str, base: str) -> bool:
        return True
