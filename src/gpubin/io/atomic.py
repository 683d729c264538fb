"""Outputs appear whole or not at all, and runs that could write the same ones take turns."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from typing import BinaryIO, Self

from gpubin.io.output import StrPath, refuse_irregular, writing
from gpubin.io.source import Buffer

LEFTOVER = re.compile(r"\.gpubin-[0-9a-f]{16}\.(new|journal|tmp)")
"""The name of what a run of gpubin writes before it renames, and leaves if it is killed."""


def temporary_name(path: StrPath) -> str:
    """A hidden name beside `path`, since a rename is atomic only within one file system."""
    return os.path.join(os.path.dirname(path), f".gpubin-{os.urandom(8).hex()}.tmp")


class PendingFiles:
    """Files under temporary names, which take their own at `commit`, in order. Closing removes those that have not."""

    def __init__(self, folder: str | None = None) -> None:
        """They wait in `folder`, or else each beside its own name."""
        self._folder = folder
        self._temporaries: dict[StrPath, str] = {}

    def temporary(self, path: StrPath) -> str:
        """Where to write what is to become `path`."""
        beside = path if self._folder is None else os.path.join(self._folder, "")
        return self._temporaries.setdefault(path, temporary_name(beside))

    @contextlib.contextmanager
    def open(self, path: StrPath, *, durable: bool = True) -> Iterator[BinaryIO]:
        """`durable` also guards against a power cut, at the cost of waiting for the disk."""
        refuse_irregular(path)
        with writing(path):
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            with open(self.temporary(path), "xb+") as file:
                yield file
                file.flush()
                if durable:
                    os.fsync(file.fileno())

    def commit(self) -> None:
        for path in list(self._temporaries):
            with writing(path):
                os.replace(self._temporaries[path], path)
            del self._temporaries[path]

    def close(self) -> None:
        while self._temporaries:
            with contextlib.suppress(OSError):
                os.unlink(self._temporaries.popitem()[1])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@contextlib.contextmanager
def atomic_file(path: StrPath, *, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only if the block ends without an error."""
    with PendingFiles() as pending:
        with pending.open(path, durable=durable) as file:
            yield file
        pending.commit()


def write_file(path: StrPath, data: Buffer, *, durable: bool = True) -> None:
    with atomic_file(path, durable=durable) as file:
        file.write(data)


@contextlib.contextmanager
def locked(path: str, *, shared: bool = False, wait: bool = True) -> Iterator[None]:
    """Hold a file or a folder that exists. Without `wait`, raises `BlockingIOError` if another process holds it.

    `filelock` cannot lock a folder, and needs files of its own, which would be left among the user's.
    """
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            try:
                # NFS grants an exclusive lock only on a file that is open for writing.
                descriptor = os.open(path, os.O_RDONLY if shared or os.path.isdir(path) else os.O_RDWR)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                raise
            except OSError:
                pass  # Some folders cannot be opened, and some network file systems have no locks.
        yield
