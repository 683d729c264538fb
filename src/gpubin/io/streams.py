"""Compressed files whose decoded size is not declared, read and written front to back in bounded memory."""

import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from gpubin.deferred import bz2, lzma, zlib_ng, zstandard
from gpubin.errors import DamageError, LimitError, ReadError
from gpubin.io.codecs import ZSTD_MAGIC
from gpubin.io.source import CHUNK
from gpubin.io.span import Span
from gpubin.model import Location

_MAGICS = {b"\x1f\x8b\x08": "gzip", b"\xfd7zXZ\0": "xz", ZSTD_MAGIC: "zstd"}
_MAGICS |= {b"BZh%d" % n: "bzip2" for n in range(1, 10)}
# A parallel zstd writer starts with a frame that decoders skip.
_MAGICS |= {bytes([0x50 + n]) + b"\x2a\x4d\x18": "zstd" for n in range(16)}
_ANY_MAGIC = tuple(_MAGICS)
_DECODER_MEMORY = 1 << 31
_INPUT_STEP = 64 << 10
# zstd's decoder has no limit on what one call returns, and can expand 32,000 times.
_ZSTD_INPUT_STEP = 2 << 10
# bzip2 gives nothing until it has a whole block.
_HEAD_INPUT = 1 << 20


def codec_of(head: bytes) -> str | None:
    if not head.startswith(_ANY_MAGIC):
        return None
    return next(name for magic, name in _MAGICS.items() if head.startswith(magic))


class SpanReader:
    def __init__(self, span: Span) -> None:
        self.span, self.location, self.position = span, span.location(), 0

    def peek(self, size: int) -> bytes:
        return self.span.peek(size, self.position)

    def read(self, size: int) -> bytes:
        data = self.peek(size)
        self.position += len(data)
        return data

    def skip(self, size: int) -> None:
        self.position = min(self.position + size, self.span.size)

    @property
    def stored_position(self) -> float:
        return self.position


class StreamReader:
    """After a fault it still hands out what came before, and then raises that fault at every read."""

    span = None

    def __init__(self, chunks: Iterable[bytes], location: Location, used: Callable[[], float] | None = None) -> None:
        """`used` says how many stored bytes the chunks so far have taken, if they were compressed."""
        self.location, self.position = location, 0
        self._chunks = iter(chunks)
        self._held, self._offset = deque[bytes](), 0
        self._fault: ReadError | None = None
        self._used = used
        self._pulled, self._stored_rate = 0, 1.0

    def _fill(self, size: int) -> int:
        """Returns how many of `size` bytes there are."""
        if (end := self.position + size) <= self._pulled:
            return size
        start, before = self._pulled, self._used() if self._used else 0
        try:
            while self._pulled < end and self._fault is None and (chunk := next(self._chunks, None)) is not None:
                self._held.append(chunk)
                self._pulled += len(chunk)
        except ReadError as error:
            self._fault = error
        if self._used and self._pulled > start:
            self._stored_rate = (self._used() - before) / (self._pulled - start)
        return min(size, self._pulled - self.position)

    def peek(self, size: int) -> bytes:
        """Gigabytes pass through several readers, so each copies them at most once, and a whole chunk not at all."""
        start, end, pieces = self._offset, self._offset + self._fill(size), list[memoryview]()
        for chunk in self._held:
            if end <= len(chunk) and not pieces:
                return chunk[start:end]
            pieces.append(memoryview(chunk)[start:end])
            start, end = 0, end - len(chunk)
            if end <= 0:
                break
        return b"".join(pieces)

    def read(self, size: int) -> bytes:
        """Fewer only at the end."""
        data = self.peek(size)
        if len(data) < size and self._fault is not None:
            raise self._fault
        self.position += len(data)
        self._offset += len(data)
        while self._held and self._offset >= len(self._held[0]):
            self._offset -= len(self._held.popleft())
        return data

    def skip(self, size: int) -> None:
        while size > 0 and (data := self.read(min(size, CHUNK))):
            size -= len(data)

    @property
    def stored_position(self) -> float:
        """About how many bytes of the file have been used, before any decoding."""
        return self._used() - (self._pulled - self.position) * self._stored_rate if self._used else self.position


ByteReader = SpanReader | StreamReader
"""Bytes that are read once, front to back. Its `span` is all of them, if they can also be read in any order."""
Decoding = Iterator[tuple[bytes, float]]
"""Decoded chunks, each with the stored position that it reaches."""


def chunks_of(reader: ByteReader) -> Iterator[bytes]:
    return iter(lambda: reader.read(CHUNK), b"")


def read_some(reader: ByteReader, size: int) -> bytes:
    """As `read`, but the bytes before a fault come first, and the fault at the next call."""
    try:
        return reader.read(size)
    except ReadError:
        if before := reader.peek(size):
            return reader.read(len(before))
        raise


class _Gzip:
    """zlib's decoder, with the interface of those of bz2 and lzma."""

    def __init__(self) -> None:
        self._inflater = zlib_ng.decompressobj(31)
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, most: int) -> bytes:
        decoded = self._inflater.decompress(data or self._inflater.unconsumed_tail, most)
        self.eof, self.unused_data = self._inflater.eof, self._inflater.unused_data
        self.needs_input = not self._inflater.unconsumed_tail and len(decoded) < most
        return decoded


class _Zstd:
    def __init__(self) -> None:
        self._decoder = zstandard.ZstdDecompressor(max_window_size=_DECODER_MEMORY).decompressobj()
        self._pending = memoryview(b"")
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, most: int) -> bytes:
        self._pending, pieces, size = self._pending or memoryview(data), [], 0
        while self._pending and size < most and not self._decoder.eof:
            pieces.append(self._decoder.decompress(self._pending[:_ZSTD_INPUT_STEP]))
            self._pending, size = self._pending[_ZSTD_INPUT_STEP:], size + len(pieces[-1])
        self.needs_input, self.eof = not self._pending, self._decoder.eof
        self.unused_data = self._decoder.unused_data + self._pending if self.eof else b""
        return b"".join(pieces)


def _decoder(codec: str) -> tuple[Callable[[], Any], type[Exception]]:
    """How to make one, and what it raises."""
    if codec == "gzip":
        return _Gzip, zlib_ng.error  # type: ignore[return-value]  # The stub does not say that it is an exception.
    if codec == "zstd":
        return _Zstd, zstandard.ZstdError
    if codec == "xz":
        return lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ, memlimit=_DECODER_MEMORY), lzma.LZMAError
    return bz2.BZ2Decompressor, OSError


def _decoded_chunks(stored: ByteReader, codec: str, most: int) -> Iterator[bytes]:
    """Several streams may follow one another, as parallel compressors write them, with zeros between and after."""
    new_decoder, corrupt = _decoder(codec)
    decoder, data = new_decoder(), b""
    while True:
        if decoder.eof:
            data = decoder.unused_data.lstrip(b"\0")
            while not data and (more := stored.read(_INPUT_STEP)):
                data = more.lstrip(b"\0")
            if not data:
                return
            decoder = new_decoder()
        elif decoder.needs_input and not (data := read_some(stored, _INPUT_STEP)):
            place = stored.location.moved(stored.position)
            raise DamageError(place, f"{codec} data ends early, as in a cut-off download")
        try:
            chunk, data = decoder.decompress(data, most), b""
        except corrupt as error:
            raise DamageError(stored.location.moved(stored.position), f"{codec} data is corrupt ({error})") from None
        except MemoryError:
            raise LimitError(stored.location, f"not enough memory to decode this {codec} data") from None
        # zstd can give far more than was asked for, and what comes before a limit must still be read.
        for start in range(0, len(chunk), most):
            yield chunk[start : start + most]


def decoded(
    stored: ByteReader, spend: Callable[[Location, int], None], through: Callable[[Decoding], Decoding] = iter
) -> ByteReader:
    """The same bytes if they are not compressed. `spend` is told of every decoded byte, and may raise.

    `through` can move the decoding to another thread. `spend` stays on the reader's.
    """
    codec = codec_of(stored.peek(8))
    if codec is None:
        return stored
    start, used = stored.location, stored.stored_position

    def decoding() -> Decoding:
        try:
            for chunk in chain(_decoded_chunks(stored, codec, CHUNK), [b""]):
                yield chunk, stored.stored_position
        except ReadError:
            # As at the end, stored bytes were used that gave nothing.
            yield b"", stored.stored_position
            raise

    def charged() -> Iterator[bytes]:
        nonlocal used
        for chunk, reached in through(decoding()):
            used = reached
            spend(start, len(chunk))
            yield chunk

    origin = Location(start.file, start.member, offset=start.offset or 0, decoded_offset=0)
    return StreamReader(charged(), origin, lambda: used)


def decoded_head(stored: ByteReader, size: int) -> bytes:
    """Up to `size` bytes as `decoded` would give them, leaving the reader where it is. Empty if they cannot be had."""
    codec = codec_of(stored.peek(8))
    if codec is None:
        return stored.peek(size)
    needed = _HEAD_INPUT if codec in ("bzip2", "zstd") else 2 * _INPUT_STEP
    start = SpanReader(Span.of(stored.peek(needed), stored.location))
    return StreamReader(_decoded_chunks(start, codec, size), stored.location).peek(size)


def deflater(window_bits: int, *, hard: bool) -> Any:
    """zlib-ng is several times faster, and zlib at its best level packs a little tighter."""

    return zlib.compressobj(9, wbits=window_bits) if hard else zlib_ng.compressobj(7, wbits=window_bits)


def encoded(chunks: Iterable[bytes], codec: str, jobs: int, *, hard: bool) -> Iterator[bytes]:
    if codec == "gzip":
        encoder = deflater(31, hard=hard)
    elif codec == "zstd":
        # With one worker or more, the bytes do not depend on how many there are.
        level, workers = (19 if hard else 10), min(max(jobs, 1), 4)
        encoder = zstandard.ZstdCompressor(level, write_checksum=True, threads=workers).compressobj()
    elif codec == "xz":
        # CRC32 is the one check that every xz decoder has.
        encoder = lzma.LZMACompressor(check=lzma.CHECK_CRC32, preset=8 | lzma.PRESET_EXTREME if hard else 6)
    else:
        encoder = bz2.BZ2Compressor(9)
    yield from map(encoder.compress, chunks)
    yield encoder.flush()
