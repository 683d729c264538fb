"""Replacing many files where they are, so that a kill at any moment loses nothing.

Each new file waits beside the old one. Once all are checked, a journal lists them, and they are renamed. The next run
finishes a journal that it finds. Without one, it deletes what was waiting.
"""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator

import msgspec

from gpubin.errors import OutputError
from gpubin.io.output import writing
from gpubin.rewrite import files
from gpubin.rewrite.files import Digest

LEFTOVER = re.compile(r"\.gpubin-[0-9a-f]{16}\.(new|journal)")
# All that is ever written outside the input: the records of the packages that own it, and markers.
_RECORD = re.compile(r".*(\.dist-info/RECORD|/gpubin-prune\.json|/conda-meta/(gpubin/)?[^/]+\.json)")


class _Step(msgspec.Struct):
    path: str
    """Relative to the journal, so that a folder can be moved between two runs."""
    was: tuple[int, int] | None
    remove: bool


def _beside(path: str, ending: str) -> str:
    import hashlib

    folder, name = os.path.split(path)
    return os.path.join(folder, f".gpubin-{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}.{ending}")


def waiting_name(path: str) -> str:
    return _beside(path, "new")


def _journal(root: str) -> str:
    return _beside(os.path.join(root, "folder") if os.path.isdir(root) else root, "journal")


def _state(path: str) -> tuple[int, int] | None:
    """Whole seconds and no inode, since an image's layer keeps no more."""
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        return None
    return status.st_size, int(status.st_mtime)


def _discard(path: str) -> None:
    if os.path.lexists(path):
        os.unlink(path)


@contextlib.contextmanager
def taken_over(root: str) -> Iterator[None]:
    """Wait for any other run on this file or folder, and clear up after one that was cut short."""
    with contextlib.ExitStack() as stack:
        with writing(root):
            if sys.platform != "win32":
                import fcntl

                descriptor = os.open(os.path.dirname(_journal(root)), os.O_RDONLY)
                stack.callback(os.close, descriptor)
                # Some network file systems have no locks.
                with contextlib.suppress(OSError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
            if os.path.exists(_journal(root)):
                _finish(root)
            stale = [path for path in files.under(root) if LEFTOVER.fullmatch(os.path.basename(path))]
            for path in (*stale, waiting_name(_journal(root)), *([] if os.path.isdir(root) else [waiting_name(root)])):
                _discard(path)
        yield


def _finish(root: str) -> None:
    journal = _journal(root)
    home = os.path.dirname(journal)
    try:
        with open(journal, "rb") as file:
            steps = msgspec.convert(json.load(file), list[_Step])
    except (ValueError, RecursionError, msgspec.ValidationError):
        raise OutputError(f"{journal}: not a journal that this gpubin wrote; delete it and run again") from None
    for step in steps:
        folder, name = os.path.split(os.path.join(home, step.path))
        path = os.path.join(os.path.realpath(folder), name)
        if not files.is_within(path, home) and (step.remove or not _RECORD.fullmatch(path.replace(os.sep, "/"))):
            raise OutputError(f"{journal}: it names {path}, which is outside the input; delete it and run again")
        # Otherwise the step is done, or something has installed another file since.
        if _state(path) == step.was:
            if step.remove:
                _discard(path)
            elif os.path.lexists(waiting_name(path)):
                os.replace(waiting_name(path), path)
        _discard(waiting_name(path))
    _sync_folders(os.path.join(home, step.path) for step in steps)
    os.unlink(journal)


def _sync_folders(paths: Iterable[str]) -> None:
    for folder in set(map(os.path.dirname, paths)):
        # Not every system can open or flush a folder.
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


class Replacement:
    """Changes to the files of `root`, a real path, that happen together or not at all."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._steps: dict[str, _Step] = {}

    def _add(self, path: str, *, remove: bool = False) -> str:
        self._steps[path] = _Step(os.path.relpath(path, os.path.dirname(_journal(self._root))), _state(path), remove)
        _discard(waiting_name(path))
        return waiting_name(path)

    def write(self, path: str, data: Iterable[bytes], model: str | None = None) -> Digest:
        with writing(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            return files.write_like(self._add(path), data, model or (path if os.path.exists(path) else None))

    def link(self, path: str, written: str) -> None:
        with writing(path):
            os.link(waiting_name(written), self._add(path))

    def remove(self, path: str) -> None:
        self._add(path, remove=True)

    def commit(self) -> None:
        if self._steps:
            journal = _journal(self._root)
            # Removals come last, so that a renamed file always has a name.
            steps = sorted(self._steps.values(), key=lambda step: step.remove)
            with writing(self._root):
                _sync_folders(self._steps)
                files.write_like(waiting_name(journal), [json.dumps(msgspec.to_builtins(steps)).encode()], None)
                os.replace(waiting_name(journal), journal)
                _sync_folders([journal])
                _finish(self._root)

    def close(self) -> None:
        """What a journal lists is left for the next run."""
        if not os.path.exists(journal := _journal(self._root)):
            for path in (*self._steps, journal):
                with contextlib.suppress(OSError):
                    os.unlink(waiting_name(path))
