"""The files of one inventory as an earlier run found them, each valid while its stamp is the same."""

import contextlib
import errno
import threading
from collections.abc import Callable, Hashable, Iterable
from functools import cache, partial

from gpubin.deferred import zstandard
from gpubin.inventory import inputs
from gpubin.inventory.inputs import DiskFile
from gpubin.inventory.memory import trees
from gpubin.inventory.memory.packing import pack, unpack
from gpubin.inventory.objects import Facts, Part, is_plain, plain_part
from gpubin.io.source import CHANGED, Source

# A file's stamp, its parts unless it holds nothing of note, and its facts if it has any.
_Known = tuple[Hashable, bytes | None, Facts | None]
# A full disk or a lack of memory says nothing about the file.
_PASSING = ("unreadable", "limit")


class FileMemory:
    def __init__(self, stored: bytes | None) -> None:
        self._known: dict[str, _Known] = {}
        # Whatever is wrong with the bytes, they cost only time.
        with contextlib.suppress(Exception):
            self._known = dict(unpack(zstandard.decompress(stored))) if stored else {}
        self._met: list[tuple[DiskFile, bytes | None, Part]] = []
        self._folder, self._walking = inputs.working_folder(), threading.RLock()

    def knows(self, file: DiskFile) -> bool:
        return (known := self._known.get(file.path)) is not None and known[0] == file.stamp

    def recall(self, file: DiskFile, walk: Callable[[DiskFile], Iterable[Part]]) -> list[Part]:
        """The parts of a file that it knows. `walk` reads the file after all, if a member's bytes are needed."""
        _, data, facts = self._known[file.path]
        tree = [plain_part(file, self._folder)]
        if data is not None and (span := tree[0].span):
            walked = cache(partial(_walked, inputs.anchored(file, self._folder), walk))
            tree = trees.unpacked(data, span.source, partial(self._sources, walked))
        tree[0].facts = dict(facts or {})
        self._met.append((file, data, tree[0]))
        return tree

    def _sources(self, walked: Callable[[], list[Source] | str]) -> list[Source]:
        with self._walking:
            if isinstance(found := walked(), str):
                raise OSError(errno.EIO, found)
        return found

    def note(self, file: DiskFile, tree: list[Part]) -> None:
        """The parts of a file that has just been read."""
        if file.stamp and not _passing_fault(tree):
            with contextlib.suppress(KeyError, RecursionError):
                self._met.append((file, None if is_plain(tree[0], file) else trees.packed(tree), tree[0]))
                tree[0].facts = {}

    def changed(self) -> bytes | None:
        """What the next run should be given, unless that is what this one was."""
        known = {}
        for file, data, root in self._met:
            now = file.stamp, data, root.facts or None
            # The stamp is from before anything was read, and the file's name may have led to another since.
            if now == self._known.get(file.path) or inputs.is_unchanged(file):
                known[file.path] = now
        return None if known == self._known else zstandard.compress(pack(known), 1)


def _passing_fault(tree: list[Part]) -> str | None:
    problems = (problem for part in trees.with_hidden(tree) for problem in part.problems)
    return next((problem.message for problem in problems if problem.kind in _PASSING), None)


def _walked(file: DiskFile, walk: Callable[[DiskFile], Iterable[Part]]) -> list[Source] | str:
    """Or why they are not those of the parts that were recalled."""
    tree = list(walk(file))
    return (_passing_fault(tree) or trees.sources(tree)) if inputs.is_unchanged(file) else CHANGED
