"""A checked view of bytes that knows where it came from."""

import io
import struct
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from msgspec import Struct, structs

from gpubin.errors import DamageError, ReadError, cause
from gpubin.io.source import CHUNK, Buffer, Source
from gpubin.model import Location

Holder = Callable[[Iterable[bytes]], Source]


class Span(Struct, eq=False, gc=False):
    """A range of a source. Where a Python slice would shorten silently, a span raises.

    `what` names the thing being read, for the error message.
    """

    source: Source
    start: int
    size: int
    _origin: Location
    _origin_start: int

    @classmethod
    def whole(cls, source: Source, origin: Location) -> "Span":
        return cls(source, 0, source.size, origin, 0)

    @classmethod
    def of(cls, data: Buffer, origin: Location) -> "Span":
        return cls.whole(Source(data), origin)

    @classmethod
    def of_file(cls, path: str, origin: Location) -> "Span":
        try:
            return cls.whole(Source.from_path(path), origin)
        except OSError as error:
            raise ReadError(origin, f"cannot open: {cause(error)}") from None

    @classmethod
    def of_stream(cls, chunks: Iterable[bytes], origin: Location, hold: Holder = Source.from_chunks) -> "Span":
        try:
            return cls.whole(hold(chunks), origin)
        except OSError as error:
            raise ReadError(origin, f"cannot unpack to a temporary file: {cause(error)} (set TMPDIR)") from None

    def __reduce__(self) -> tuple[object, ...]:
        """Another process gets the file if it can open it, and otherwise a copy of this range alone."""
        if not self.source.can_be_reopened:
            return Span.of, (self.read(), self.location())
        return Span, structs.astuple(self)

    def location(self, offset: int = 0) -> Location:
        return self._origin.moved(self.start - self._origin_start + offset)

    def damage(self, message: str, offset: int = 0) -> DamageError:
        return DamageError(self.location(offset), message)

    def overrun(self, what: str, offset: int, size: int) -> DamageError:
        room = max(self.size - offset, 0)
        message = f"{what} declares {size:,} bytes but {room:,} remain"
        return DamageError(self.location(self.size - room), message, room)

    def check(self, offset: int, size: int, what: str) -> None:
        if offset < 0 or size < 0:
            raise self.damage(f"{what} has a negative offset or size")
        if offset > self.size:
            message = f"{what} starts at byte {offset:,}, but there are only {self.size:,}"
            raise DamageError(self.location(), message, self.size)
        if offset + size > self.size:
            raise self.overrun(what, offset, size)

    def sub(self, offset: int, size: int | None = None, what: str = "range") -> "Span":
        if size is None:
            size = max(self.size - offset, 0)
        if not 0 <= offset <= offset + size <= self.size:
            self.check(offset, size, what)
        return Span(self.source, self.start + offset, size, self._origin, self._origin_start)

    def relocated(self, origin: Location) -> "Span":
        """The same bytes, with offsets counted from `origin`."""
        return Span(self.source, self.start, self.size, origin, self.start)

    def as_section(self, name: str) -> "Span":
        return self.relocated(structs.replace(self.location(), section=name, section_offset=0))

    def read(self, offset: int = 0, size: int | None = None, what: str = "data") -> bytes:
        if size is None:
            size = max(self.size - offset, 0)
        # An environment takes a million ranges, and the call costs more than the test.
        if not 0 <= offset <= offset + size <= self.size:
            self.check(offset, size, what)
        try:
            return self.source.read(self.start + offset, size)
        except OSError as error:
            raise ReadError(self.location(offset), f"cannot read: {cause(error)}") from None

    def peek(self, size: int, offset: int = 0) -> bytes:
        """Up to `size` bytes, for telling formats apart."""
        return self.read(offset, min(size, self.size - offset)) if offset < self.size else b""

    def view(self) -> memoryview:
        """All the bytes, without a copy when they are already in memory."""
        memory = self.source.memory
        return memoryview(self.read()) if memory is None else memory[self.start : self.start + self.size]

    def loaded(self) -> "Span":
        """The same bytes in memory, for a parser that makes many small reads."""
        return self if self.source.memory is not None else Span.of(self.read(), self.location())

    def unpack(self, layout: struct.Struct, offset: int, what: str) -> tuple[Any, ...]:
        return layout.unpack(self.read(offset, layout.size, what))

    def chunks(self, size: int = CHUNK) -> Iterator[bytes]:
        for offset in range(0, self.size, size):
            yield self.peek(size, offset)

    def skip_zeros(self, offset: int) -> int:
        """The first offset from `offset` on that holds a non-zero byte, or the span's size."""
        step = 512
        while chunk := self.peek(step, offset):
            if chunk != bytes(len(chunk)):
                return offset + len(chunk) - len(chunk.lstrip(b"\0"))
            offset += len(chunk)
            step = min(step * 8, CHUNK)
        return self.size


def text(raw: bytes) -> str:
    """A name from an input. Invalid UTF-8 becomes `\\xNN`, so that every writer can encode the result."""
    return raw.decode("utf-8", "backslashreplace")


def escaped(name: str) -> str:
    """As `text`, for a path or name in which Python's surrogates stand for the bytes that are not UTF-8."""
    return name if name.isascii() else text(name.encode("utf-8", sys.getfilesystemencodeerrors()))


def saved_text(data: bytes, errors: str = "replace") -> str:
    """A file as an editor or a shell saved it: UTF-8 or UTF-16, with any line endings."""
    import json

    # JSON's rules for telling the encodings apart hold for any text that starts with ASCII.
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()


def align_up(value: int, alignment: int) -> int:
    return -(-value // alignment) * alignment if alignment > 1 else value
