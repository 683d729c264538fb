"""Members of wheels and other zip files.

`zipfile` reads the directory. The members are read here, by position, so that threads can inflate several at once.
"""

import re
import struct
import zipfile
from collections.abc import Iterator
from functools import partial
from typing import IO, cast

from zlib_ng import zlib_ng

from gpubin.archives.interface import Member, Reading
from gpubin.archives.zip import LOCAL_MAGIC
from gpubin.deferred import bz2, lzma
from gpubin.errors import DamageError, UnsupportedError
from gpubin.io.codecs import Inflater
from gpubin.io.limits import MemberMeter
from gpubin.io.source import CHUNK
from gpubin.io.span import Span
from gpubin.io.streams import SpanReader
from gpubin.model import Location, Problem

LOCAL_HEADER = struct.Struct("<4sHHHHHIIIHH")
_ENCRYPTED, _SIZES_FOLLOW = 0x1, 0x8
_LARGEST_IN_MEMORY = 4 << 20
# A directory entry, with the member's size, and the lengths of its name, extra field and comment.
_ENTRY = re.compile(rb"PK\x01\x02(?=.{20}(.{10}))", re.DOTALL)
_LENGTHS = struct.Struct("<IHHH")
# The local header, the data descriptor, the directory entry, and an empty deflate stream.
_HEADER_BYTES = 30 + 16 + 46 + 2


class _SeekableSpan(SpanReader):
    """A span as the seekable file that `zipfile` wants."""

    def __init__(self, span: Span, meter: MemberMeter | None) -> None:
        super().__init__(span)
        self._meter = meter

    def tell(self) -> int:
        return self.position

    def seek(self, offset: int, whence: int = 0) -> int:
        position = (0, self.position, self.span.size)[whence] + offset
        if position < 0:
            raise OSError("seek before the start")
        self.position = position
        return position

    def read(self, size: int = -1) -> bytes:
        data = super().read(self.span.size if size < 0 else size)
        if self._meter and _ENTRY.match(data):
            # Charged here, because `zipfile` parses the whole directory before it says how long it is.
            for entry in _ENTRY.finditer(data):
                member_size, *lengths = _LENGTHS.unpack(entry[1])
                _charge(self._meter, self.location, member_size, 2 * sum(lengths))
        return data


def _charge(meter: MemberMeter, location: Location, size: int, text_bytes: int) -> None:
    """A zip does not compress its headers, so those of an empty member would otherwise pay for it."""
    meter.spend(location, bare=1, padding=0 if size else _HEADER_BYTES + text_bytes)


def members(span: Span, reading: Reading) -> Iterator[Member | Problem]:
    try:
        infos = directory(span, reading.budget.members)
    except DamageError as error:
        yield error.problem
        infos = _salvage(span, reading.budget.members)
    infos = [info for info in infos if info.file_size or not info.filename.endswith("/")]
    overlapping = _overlapping(infos)
    for info in infos:
        opener = partial(open_member, span, info)
        member = Member(info.filename, info.file_size, info.header_offset, opener, info.compress_size)
        if info in overlapping:
            member = member._replace(packed_size=0, damage="zip member overlaps another one, as in a zip bomb")
        yield member


def directory(span: Span, meter: MemberMeter | None = None) -> list[zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(cast(IO[bytes], _SeekableSpan(span, meter))) as archive:
            return archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError, OverflowError, struct.error) as error:
        raise span.damage(f"zip directory is missing or corrupt, as in a cut-off download ({error})") from None


def _salvage(span: Span, meter: MemberMeter) -> list[zipfile.ZipInfo]:
    """The members that can be found from the front of a zip with no usable directory."""
    found, offset = [], 0
    while len(header := span.peek(LOCAL_HEADER.size, offset)) == LOCAL_HEADER.size:
        magic, _, flags, method, _, _, crc, stored, size, name_size, extra_size = LOCAL_HEADER.unpack(header)
        if magic != LOCAL_MAGIC or flags & _SIZES_FOLLOW or 0xFFFFFFFF in (stored, size):
            break
        _charge(meter, span.location(), size, name_size + extra_size)
        info = zipfile.ZipInfo(span.peek(name_size, offset + LOCAL_HEADER.size).decode("utf-8", "backslashreplace"))
        info.flag_bits, info.compress_type, info.CRC = flags, method, crc
        info.compress_size, info.file_size, info.header_offset = stored, size, offset
        found.append(info)
        offset += LOCAL_HEADER.size + name_size + extra_size + stored
    return found


def _overlapping(infos: list[zipfile.ZipInfo]) -> set[zipfile.ZipInfo]:
    """Members whose bytes belong to an earlier one, which is how a small zip claims terabytes."""
    found, end = set(), 0
    for info in sorted(infos, key=lambda info: info.header_offset):
        if info.header_offset < end:
            found.add(info)
        else:
            end = info.header_offset + LOCAL_HEADER.size + info.compress_size
    return found


def stored_data(span: Span, info: zipfile.ZipInfo, location: Location) -> Span:
    try:
        magic, *_, name_size, extra_size = span.unpack(LOCAL_HEADER, info.header_offset, "zip member header")
        if magic != LOCAL_MAGIC:
            raise span.damage("zip member header is corrupt")
        start = info.header_offset + LOCAL_HEADER.size + name_size + extra_size
        return span.sub(start, info.compress_size, "zip member").relocated(location)
    except DamageError as error:
        raise DamageError(location, error.problem.message, error.problem.room) from None


def open_member(span: Span, info: zipfile.ZipInfo, location: Location) -> Span:
    """The member's checked contents. Unless it is stored plainly, they have a new source, which the caller closes."""
    if info.flag_bits & _ENCRYPTED:
        raise UnsupportedError(location, "zip member is encrypted")
    stored = stored_data(span, info, location)
    chunks = _checked(_decoded(stored, info, location), info, location)
    if info.compress_type == zipfile.ZIP_STORED:
        for _ in chunks:
            pass
        return stored
    if info.file_size <= _LARGEST_IN_MEMORY:
        return Span.of(b"".join(chunks), location)
    return Span.of_stream(chunks, location)


def contents(span: Span, info: zipfile.ZipInfo, location: Location) -> Iterator[bytes]:
    return _checked(_decoded(stored_data(span, info, location), info, location), info, location)


def _decoded(stored: Span, info: zipfile.ZipInfo, location: Location) -> Iterator[bytes]:
    if info.compress_type == zipfile.ZIP_STORED:
        return stored.chunks()
    if info.compress_type == zipfile.ZIP_DEFLATED:
        return iter(Inflater(stored, raw=True))
    if info.compress_type in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
        return _decode_rare(stored, info.compress_type)
    raise UnsupportedError(location, f"zip member uses compression method {info.compress_type}")


def _decode_rare(stored: Span, method: int) -> Iterator[bytes]:
    # zipfile reads these too, but with no bound on how much one read expands to.
    decoder: bz2.BZ2Decompressor | lzma.LZMADecompressor
    try:
        if method == zipfile.ZIP_BZIP2:
            decoder = bz2.BZ2Decompressor()
        else:
            # Four bytes of zip header, then LZMA's own properties; its usual header adds an unknown length.
            decoder = lzma.LZMADecompressor(lzma.FORMAT_ALONE, memlimit=256 << 20)
            decoder.decompress(stored.read(4, 5, "LZMA header") + b"\xff" * 8)
            stored = stored.sub(9)
        for chunk in stored.chunks():
            while not decoder.eof and (chunk or not decoder.needs_input):
                yield decoder.decompress(chunk, CHUNK)
                chunk = b""
    except (OSError, lzma.LZMAError) as error:
        raise stored.damage(f"compressed data is corrupt ({error})") from None


def _checked(chunks: Iterator[bytes], info: zipfile.ZipInfo, location: Location) -> Iterator[bytes]:
    size = crc = 0
    for chunk in chunks:
        size += len(chunk)
        if size > info.file_size:
            break
        crc = zlib_ng.crc32(chunk, crc)
        yield chunk
    if size != info.file_size:
        found = "more" if size > info.file_size else f"{size:,}"
        raise DamageError(location, f"zip member declares {info.file_size:,} bytes but holds {found}")
    if crc != info.CRC:
        raise DamageError(location, "zip member fails its CRC check")
