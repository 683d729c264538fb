"""Where bytes live: in memory, in a file, or in a temporary file.

Files are read by position and never mapped. Memory use then does not grow with the file, and a file that shrinks
meanwhile gives an error where a mapping would kill the process.
"""

import errno
import io
import os
import threading
from collections.abc import Iterable, Iterator

Buffer = bytes | bytearray | memoryview
CHUNK = 1 << 20

_KEPT_FILES = 32
_KEPT_MEMORY = 64 << 20
# A single read returns at most 2 GiB.
_LARGEST_READ = 1 << 30
_seek_lock = threading.Lock()


def _read_at(file: io.FileIO, offset: int, size: int) -> bytes:
    if hasattr(os, "pread") and size <= _LARGEST_READ:
        return os.pread(file.fileno(), size, offset)
    with _seek_lock:
        file.seek(offset)
        return b"".join(file.read(min(_LARGEST_READ, size - done)) for done in range(0, size, _LARGEST_READ))


def _temporary_file() -> io.FileIO:
    import tempfile

    return tempfile.TemporaryFile(buffering=0)


def _append(file: io.FileIO, chunks: Iterable[Buffer]) -> None:
    for chunk in chunks:
        view = memoryview(chunk)
        while view:
            with _seek_lock:
                file.seek(0, os.SEEK_END)
                view = view[file.write(view) :]


def _identity(file: io.FileIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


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
            _append(source._file, chunks)
        except BaseException:
            source.close()
            raise
        source.size = source._file.tell()
        return source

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
            raise OSError(errno.EIO, "the file changed while it was being read")
        return data

    def chunks(self) -> Iterator[bytes]:
        for offset in range(0, self.size, CHUNK):
            yield self.read(offset, min(CHUNK, self.size - offset))

    def rest(self) -> None:
        """Give up the descriptor of a file that can be opened again by name."""
        if self._path is not None and self._file is not None:
            self._file.close()
            self._file = None

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self.memory = self._file = self._path = None


class Shelf:
    """Keeps sources readable for later, with bounded memory and open files however many there are."""

    def __init__(self) -> None:
        self._sources: list[Source] = []
        self._files = 0
        self._memory = 0
        self._spool: io.FileIO | None = None

    def keep(self, source: Source) -> None:
        self._sources.append(source)
        if source._file is None and source.memory is None:
            return
        if source.memory is not None and self._memory + source.size <= _KEPT_MEMORY:
            self._memory += source.size
        elif source.memory is None and self._files < _KEPT_FILES:
            self._files += 1
        elif source._path is not None:
            source.rest()
        else:
            own_file = source._file
            self._spool = self._spool or _temporary_file()
            base = os.fstat(self._spool.fileno()).st_size
            _append(self._spool, source.chunks())
            source._base, source._file, source.memory = base, self._spool, None
            if own_file is not None:
                own_file.close()

    def close(self) -> None:
        for source in self._sources:
            source.close()
        self._sources.clear()
