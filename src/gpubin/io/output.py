"""Outputs: what they may replace, and how they appear whole or not at all, while runs that share them take turns."""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import BinaryIO, Self

from gpubin.deferred import hashlib, tempfile
from gpubin.errors import GpubinError, OutputError, UsageError, cause
from gpubin.io.source import CHUNK, Buffer

StrPath = str | os.PathLike[str]
LEFTOVER = re.compile(r"\.gpubin-[0-9a-f]{16}\.(new|journal|tmp)")
"""The name of what a run of gpubin writes before it renames, and leaves if it is killed."""
_UNSAFE = re.compile(r"[^A-Za-z0-9_.+=,@-]")


def path_list(given: StrPath | Iterable[StrPath]) -> list[str]:
    """An argument that may be one path or several."""
    return [os.fspath(path) for path in ([given] if isinstance(given, str | os.PathLike) else given)]


@contextlib.contextmanager
def writing(path: StrPath) -> Iterator[None]:
    """Report a failure of the file system as an error about the output `path`."""
    try:
        yield
    except OSError as error:
        raise OutputError(f"{os.fspath(path)}: cannot write: {cause(error)}") from None


def refuse_irregular(path: StrPath) -> None:
    # Renaming over a device such as /dev/null would replace it.
    if os.path.exists(path) and not os.path.isfile(path):
        raise OutputError(f"{os.fspath(path)}: cannot write: it exists and is not a regular file")


def refuse_inputs(path: StrPath, inputs: Iterable[StrPath | int]) -> None:
    """`inputs` are paths or descriptors. They are not gone through unless something is at `path`."""
    if os.path.exists(path) and any(same_file(path, given) for given in inputs):
        raise UsageError(f"{os.fspath(path)} is an input, and inputs are never changed")


def refuse_replacing(path: StrPath, kind: str, is_earlier: Callable[[str], bool], *, force: bool) -> None:
    """Let an output file take the place only of an empty file, or of one that `is_earlier` knows as a `kind`.

    `is_earlier` is asked only about a regular file. If it cannot read the file, that is a no.
    """
    name = os.fspath(path)
    refuse_irregular(name)
    if force or not os.path.lexists(name):
        return
    with contextlib.suppress(OSError, GpubinError):
        if os.path.isfile(name) and (not os.lstat(name).st_size or is_earlier(name)):
            return
    raise OutputError(f"{name} exists and is not an earlier {kind}; choose another name, or give --force")


def read_bytes(path: StrPath, size: int = -1) -> bytes:
    with open(path, "rb") as file:
        return file.read(size)


def file_chunks(path: StrPath) -> Iterator[bytes]:
    with open(path, "rb") as file:
        yield from iter(lambda: file.read(CHUNK), b"")


def file_sha256(path: StrPath) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def discard(*paths: str) -> None:
    for path in filter(os.path.lexists, paths):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


def absolute(path: str) -> str:
    """One spelling from any working folder. A link keeps its own name."""
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


@contextlib.contextmanager
def scratch_folder() -> Iterator[str]:
    with writing("a temporary file"), tempfile.TemporaryDirectory(prefix="gpubin-") as folder:
        yield folder


def read_or_empty(path: StrPath, size: int = -1) -> bytes:
    try:
        return read_bytes(path, size)
    except OSError:
        return b""


def same_file(one: StrPath, other: StrPath | int) -> bool:
    try:
        return os.path.samefile(one, other)
    except OSError:
        return False


def is_within(path: str, root: str) -> bool:
    return os.path.join(path, "").startswith(os.path.join(root, ""))


def safe_name(name: str) -> str:
    """A name from an input, made fit to be part of a file name on any system."""
    return _UNSAFE.sub("_", name).strip(".-") or "_"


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
    def open(self, path: StrPath, *, durable: bool = True, private: bool = False) -> Iterator[BinaryIO]:
        """`durable` also guards against a power cut, at the cost of waiting for the disk. `private` is for its user."""
        refuse_irregular(path)
        with writing(path):
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            with open(self.temporary(path), "xb+", opener=partial(os.open, mode=0o600 if private else 0o666)) as file:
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
def atomic_file(path: StrPath, *, durable: bool = True, private: bool = False) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only if the block ends without an error."""
    with PendingFiles() as pending:
        with pending.open(path, durable=durable, private=private) as file:
            yield file
        pending.commit()


def write_file(path: StrPath, data: Buffer, *, durable: bool = True, private: bool = False) -> None:
    with atomic_file(path, durable=durable, private=private) as file:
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
