"""The file systems that environments lie in: this machine's, one under a folder, an archive's, and a planned one."""

import contextlib
import os
import posixpath
import stat
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping
from functools import cache

from gpubin import registry
from gpubin.archives.filetree import FileTree
from gpubin.errors import ReadError
from gpubin.inventory.objects import Part
from gpubin.io.span import Span, escaped
from gpubin.io.stamps import stamp_of
from gpubin.model import Location
from gpubin.packages.tree import names_in, read_file, tree_path

_MOST_LINKS = 40


class Files(ABC):
    """Paths are absolute, and a link never leads out."""

    def __init__(self, inputs: Mapping[str, Part]) -> None:
        self.inputs = inputs
        """The files that were given to be read."""
        self.real_folder = cache(self.real)

    def real(self, path: str) -> str:
        done, pending, links = "/", path.split("/")[::-1], 0
        while pending:
            step = pending.pop()
            here = posixpath.dirname(done) if step == ".." else posixpath.join(done, step) if step.strip(".") else done
            if links < _MOST_LINKS and (target := self._link(here)) is not None:
                here, links = "/" if target.startswith("/") else done, links + 1
                pending += target.split("/")[::-1]
            done = here
        return done

    def place(self, path: str) -> str:
        """The same name, in a folder with no link in its path."""
        return posixpath.join(self.real_folder(posixpath.dirname(path)), posixpath.basename(path))

    @abstractmethod
    def _link(self, path: str) -> str | None: ...

    @abstractmethod
    def names(self, folder: str) -> list[str]: ...

    @abstractmethod
    def read(self, path: str) -> bytes | None: ...

    @abstractmethod
    def status(self, path: str) -> tuple[Hashable, int] | None:
        """The identity and size of a regular file."""

    @abstractmethod
    def opened(self, path: str) -> contextlib.AbstractContextManager[Part | None]: ...

    def stamp(self, path: str) -> Hashable:
        """It is another after any change to the file, and when that comes or goes. None if that cannot be promised."""
        return None


def identity_of(part: Part) -> Hashable:
    return part.identity or part


class Disk(Files):
    def __init__(self, inputs: Mapping[str, Part], root: str = "") -> None:
        super().__init__(inputs)
        self._root = root
        remembered = (part for part in inputs.values() if part.host and part.facts is not None)
        self._hosts: dict[Hashable, Part] = {part.identity: part for part in remembered}

    def real(self, path: str) -> str:
        path = path.replace("\0", "?")
        return super().real(path) if self._root else tree_path(os.path.realpath(path))

    def _link(self, path: str) -> str | None:
        try:
            return os.readlink(self._root + path) if path != "/" else None
        except OSError:
            return None

    def _on_disk(self, path: str) -> str:
        return self._root + self.real(path) if self._root else path.replace("\0", "?")

    def names(self, folder: str) -> list[str]:
        return names_in(self._on_disk(folder))

    def read(self, path: str) -> bytes | None:
        return read_file(self._on_disk(path))

    def status(self, path: str) -> tuple[Hashable, int] | None:
        try:
            found = os.stat(self._on_disk(path))
        except (OSError, ValueError):
            return None
        return ((found.st_dev, found.st_ino), found.st_size) if stat.S_ISREG(found.st_mode) else None

    def stamp(self, path: str) -> Hashable:
        try:
            return stamp_of(os.stat(self._on_disk(path)))
        except (OSError, ValueError) as error:
            return str(error)

    @contextlib.contextmanager
    def opened(self, path: str) -> Iterator[Part | None]:
        with contextlib.ExitStack() as stack:
            status = self.status(path)
            # An input comes with what the cache knows of it.
            part = self._hosts.get(status[0]) if status else None
            with contextlib.suppress(ReadError):
                if status and not part:
                    span = Span.of_file(self._on_disk(path), Location(escaped(path)))
                    stack.callback(span.source.close)
                    host = registry.host_format(span, span.peek(64))
                    part = Part(span.location(), span.size, host=host, span=span)
            yield part


class Members(Files):
    def __init__(self, inputs: Mapping[str, Part], tree: FileTree) -> None:
        super().__init__(inputs)
        self._tree, self._parts = tree, {part.position: part for part in inputs.values()}

    def _link(self, path: str) -> str | None:
        return node if isinstance(node := self._tree.node(escaped(path)), str) else None

    def _part(self, path: str) -> Part | None:
        position = self._tree.position_of(escaped(path), links=_MOST_LINKS)
        return None if position is None else self._parts.get(position)

    def names(self, folder: str) -> list[str]:
        return self._tree.names(escaped(folder))

    def read(self, path: str) -> bytes | None:
        return part.kept_text() if (part := self._part(path)) else None

    def status(self, path: str) -> tuple[Hashable, int] | None:
        return (part, part.size) if (part := self._part(path)) else None

    def opened(self, path: str) -> contextlib.AbstractContextManager[Part | None]:
        return contextlib.nullcontext(self._part(path))

    def stamp(self, path: str) -> Hashable:
        return part.root.stamp if (part := self._part(path)) else "none"


class Planned(Files):
    """The members of wheels, where an installer would put them. `around` has the rest of the system."""

    def __init__(self, inputs: Mapping[str, Part], links: Mapping[str, str], around: Files) -> None:
        super().__init__(inputs)
        self._links, self._around = links, around
        self._folders: dict[str, set[str]] = {}
        for path in (*inputs, *links):
            while (folder := posixpath.dirname(path)) != "/":
                self._folders.setdefault(folder, set()).add(posixpath.basename(path))
                path = folder

    def _link(self, path: str) -> str | None:
        return self._links.get(path) or self._around._link(path)

    def names(self, folder: str) -> list[str]:
        return sorted(self._folders.get(folder, ())) or self._around.names(folder)

    def read(self, path: str) -> bytes | None:
        return part.kept_text() if (part := self.inputs.get(path)) else self._around.read(path)

    def status(self, path: str) -> tuple[Hashable, int] | None:
        return (part, part.size) if (part := self.inputs.get(path)) else self._around.status(path)

    def opened(self, path: str) -> contextlib.AbstractContextManager[Part | None]:
        part = self.inputs.get(path)
        return contextlib.nullcontext(part) if part else self._around.opened(path)
