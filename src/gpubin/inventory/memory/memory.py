"""The files of one inventory as an earlier run found them, each valid while its stamp is the same."""

import contextlib
import errno
import threading
from collections.abc import Callable, Hashable, Iterable
from functools import cache, partial

from gpubin.inventory import inputs
from gpubin.inventory.inputs import DiskFile
from gpubin.inventory.memory import trees
from gpubin.inventory.memory.packing import pack, unpack
from gpubin.inventory.objects import Facts, Part, is_plain, plain_part
from gpubin.io.source import Source

# A file's stamp, its parts unless it holds nothing of note, and its facts if it has any.
_Known = tuple[Hashable, bytes | None, Facts | None]
# A full disk or a lack of memory says nothing about the file.
_PASSING = ("unreadable", "limit")


class Memory:
    def __init__(self, stored: bytes | None) -> None:
        self._known: dict[str, _Known] = {}
        # Whatever is wrong with the bytes, they cost only time.
        with contextlib.suppress(Exception):
            self._known = dict(unpack(stored)) if stored else {}
        self._recalled: dict[str, Part] = {}
        self._fresh: list[tuple[DiskFile, list[Part]]] = []
        self._folder, self._walking = inputs.working_folder(), threading.RLock()

    def knows(self, file: DiskFile) -> bool:
        return (known := self._known.get(file.path)) is not None and known[0] == file.stamp

    def recall(self, file: DiskFile, walk: Callable[[], Iterable[Part]]) -> list[Part]:
        """The parts of a file that it knows. `walk` reads the file after all, if a member's bytes are needed."""
        _, data, facts = self._known[file.path]
        tree = [plain_part(file, self._folder)]
        if data is not None and (span := tree[0].span):
            tree = trees.unpacked(data, span.source, partial(self._sources, cache(partial(_walked, file, walk))))
        root = self._recalled[file.path] = tree[0]
        root.facts = dict(facts or {})
        return tree

    def _sources(self, walked: Callable[[], list[Source] | None]) -> list[Source]:
        with self._walking:
            if (found := walked()) is None:
                raise OSError(errno.EIO, "the file changed while it was being read, or could not be unpacked")
        return found

    def note(self, file: DiskFile, tree: list[Part]) -> None:
        """The parts of a file that has just been read."""
        if file.stamp and _is_lasting(tree):
            tree[0].facts = {}
            self._fresh.append((file, tree))

    def changed(self) -> bytes | None:
        """What the next run should be given, unless that is what this one was."""
        known = {path: (*self._known[path][:2], root.facts or None) for path, root in self._recalled.items()}
        # The stamp is from before the file was opened, and its name may have led to another since.
        for file, tree in (fresh for fresh in self._fresh if inputs.is_unchanged(fresh[0])):
            with contextlib.suppress(KeyError):
                data = None if is_plain(tree[0], file) else trees.packed(tree)
                known[file.path] = file.stamp, data, tree[0].facts or None
        return None if known == self._known else pack(known)


def _is_lasting(tree: list[Part]) -> bool:
    return not any(problem.kind in _PASSING for part in trees.with_hidden(tree) for problem in part.problems)


def _walked(file: DiskFile, walk: Callable[[], Iterable[Part]]) -> list[Source] | None:
    tree = list(walk())
    return trees.sources(tree) if _is_lasting(tree) and inputs.is_unchanged(file) else None
