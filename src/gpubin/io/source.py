"""Where bytes live: in memory, in a file, or in a temporary file.

Files are read by position and never mapped. Memory use then does not grow with the file, and a file that shrinks
meanwhile gives an error where a mapping would kill the process.
"""

import errno
import io
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from gpubin.deferred import tempfile, zstandard

Buffer = bytes | bytearray | memoryview
CHUNK = 1 << 20
CHANGED = "the file changed while it was being read"

_KEPT_FILES = 32
_KEPT_MEMORY = 64 << 20
# A single read returns at most 2 GiB.
_LARGEST_READ = 1 << 30
_CAN_READ_AT = hasattr(os, "pread")
_OWN_DESCRIPTORS = "/proc/self/fd"
_CAN_SHARE_DESCRIPTORS = sys.platform == "linux" and os.path.isdir(_OWN_DESCRIPTORS)
_seek_lock = threading.Lock()
_PLAIN_BYTES = 32 << 20
_PACKED_BYTES = 192 << 20


def _read_at(file: io.FileIO, offset: int, size: int) -> bytes:
    if _CAN_READ_AT and size <= _LARGEST_READ:
        return os.pread(file.fileno(), size, offset)
    with _seek_lock:
        file.seek(offset)
        return b"".join(file.read(min(_LARGEST_READ, size - done)) for done in range(0, size, _LARGEST_READ))


def _temporary_file() -> io.FileIO:
    return tempfile.TemporaryFile(buffering=0)


def _write(file: io.FileIO, chunk: Buffer) -> None:
    view = memoryview(chunk)
    while view:
        view = view[file.write(view) :]


def _identity(file: io.FileIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def _inode(file: io.FileIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_dev, status.st_ino


def by_name(path: str | None, identity: tuple[int, int]) -> "Source":
    """The file is opened for each read, which fails if it has changed."""
    source = Source()
    source._path, source._identity, source.size = path, identity, identity[0]
    return source


def _reopened(path: str, inode: tuple[int, int], base: int, size: int, *name: Any) -> "Source":
    source = by_name(*name)
    source._file, source._base, source.size = io.FileIO(path), base, size
    if _inode(source._file) != inode:
        source.close()
        raise OSError(errno.ESTALE, "the file has been replaced")
    return source


class Source:
    """Bytes that any thread can read by position. Failures are `OSError`s."""

    __slots__ = ("_base", "_file", "_identity", "_path", "memory", "size")

    def __init__(self, memory: Buffer | None = None) -> None:
        self.memory = None if memory is None else memoryview(memory)
        self.size = 0 if memory is None else len(memory)
        self._file: io.FileIO | None = None
        self._base = 0
        self._path: str | None = None
        self._identity = (0, 0)

    @classmethod
    def from_path(cls, path: str) -> "Source":
        source = cls()
        source._file, source._path = io.FileIO(path), os.path.abspath(path)
        source._identity = _identity(source._file)
        source.size = source._identity[0]
        return source

    @classmethod
    def from_chunks(cls, chunks: Iterable[Buffer]) -> "Source":
        """Hold a stream in a temporary file that has no name, so that a kill leaves nothing behind."""
        source = cls()
        source._file = _temporary_file()
        try:
            for chunk in chunks:
                _write(source._file, chunk)
        except BaseException:
            source.close()
            raise
        source.size = source._file.tell()
        return source

    @property
    def has_name(self) -> bool:
        return self._path is not None

    @property
    def can_be_reopened(self) -> bool:
        """Whether it can be pickled. On Linux another process can open even a nameless file, through our descriptor."""
        return self._path is not None or (self._file is not None and _CAN_SHARE_DESCRIPTORS)

    def __reduce__(self) -> tuple[object, ...]:
        """A source that holds its file open arrives holding the same file, or raises `OSError` as it is unpickled."""
        if self._file is None or self._file.closed:
            if self._path is None:
                raise OSError(errno.EBADF, "the input has been closed")
            return by_name, (self._path, self._identity)
        path = self._path or f"{os.path.realpath(_OWN_DESCRIPTORS)}/{self._file.fileno()}"
        return _reopened, (path, _inode(self._file), self._base, self.size, self._path, self._identity)

    def read(self, offset: int, size: int) -> bytes:
        if self.memory is not None:
            return self.memory[offset : offset + size].tobytes()
        if self._file is not None and not self._file.closed:
            data = _read_at(self._file, self._base + offset, size)
        elif self._path is not None:
            with io.FileIO(self._path) as file:
                data = _read_at(file, offset, size) if _identity(file) == self._identity else b""
        else:
            raise OSError(errno.EBADF, "the input has been closed")
        if len(data) != size:
            raise OSError(errno.EIO, CHANGED)
        return data

    def make_ready(self) -> None:
        """Do now, where Ctrl-C can stop it, any long work that a thread's first read would need."""

    def release_descriptor(self) -> None:
        """Give up the descriptor of a file that can be opened again by name."""
        if self._path is not None and self._file is not None:
            self._file.close()
            self._file = None

    def drop_memory(self) -> None:
        self.memory = None

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self.drop_memory()
        self._file = self._path = None


class KeptSources:
    """Keeps sources readable for later, with bounded memory and open files however many there are."""

    def __init__(self) -> None:
        self._sources: list[Source] = []
        self._files = self._memory = 0
        self._spool: io.FileIO | None = None

    def keep(self, source: Source) -> None:
        self._sources.append(source)
        if source.memory is not None and self._memory + source.size <= _KEPT_MEMORY:
            self._memory += source.size
        elif source._file is not None and self._files < _KEPT_FILES:
            self._files += 1
        elif source._path is not None:
            source.release_descriptor()
        else:
            own_file = source._file
            self._spool = self._spool or _temporary_file()
            base = os.fstat(self._spool.fileno()).st_size
            for offset in range(0, source.size, CHUNK):
                chunk = source.read(offset, min(CHUNK, source.size - offset))
                # Other threads may be reading the spool.
                with _seek_lock:
                    self._spool.seek(0, os.SEEK_END)
                    _write(self._spool, chunk)
            source._base, source._file = base, self._spool
            source.drop_memory()
            if own_file is not None:
                own_file.close()

    def close(self) -> None:
        for source in self._sources:
            source.close()
        self._sources.clear()


class _PackedSource(Source):
    """Blocks of `CHUNK` bytes, compressed in memory. Host code packs to about a third of its size."""

    __slots__ = ("_blocks", "_latest")

    def __init__(self, blocks: list[bytes], size: int) -> None:
        super().__init__()
        self.size, self._blocks = size, blocks
        self._latest = -1, b""

    def _block(self, index: int) -> bytes:
        latest = self._latest
        if latest[0] != index:
            latest = self._latest = index, zstandard.decompress(self._blocks[index])
        return latest[1]

    def read(self, offset: int, size: int) -> bytes:
        if not self._blocks:
            return super().read(offset, size)
        indexes = range(offset // CHUNK, (offset + size - 1) // CHUNK + 1) if size else ()
        return b"".join(self._block(n)[max(offset - n * CHUNK, 0) : offset + size - n * CHUNK] for n in indexes)

    def drop_memory(self) -> None:
        super().drop_memory()
        self._blocks, self._latest = [], (-1, b"")


def hold(chunks: Iterable[bytes], is_promising: Callable[[bytes], bool]) -> Source:
    """Make a stream readable by position. A large one goes to disk only at its first promising chunk.

    Every chunk but the last has `CHUNK` bytes.
    """
    remaining, start = iter(chunks), list[bytes]()
    for chunk in remaining:
        start.append(chunk)
        if len(start) * CHUNK > _PLAIN_BYTES:
            break
    else:
        return Source(b"".join(start))

    def unheld() -> Iterator[bytes]:
        while start:
            yield start.pop(0)

    packer, blocks, size, packed_size = zstandard.ZstdCompressor(-1), list[bytes](), 0, 0
    remaining = chain(unheld(), remaining)
    for chunk in remaining:
        if packed_size > _PACKED_BYTES or is_promising(chunk):
            return Source.from_chunks(chain(map(zstandard.decompress, blocks), [chunk], remaining))
        # The compressor's result keeps the room that it reserved, and a copy does not.
        blocks.append(bytes(memoryview(packer.compress(chunk))))
        size, packed_size = size + len(chunk), packed_size + len(blocks[-1])
    return _PackedSource(blocks, size)
