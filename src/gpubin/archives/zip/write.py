"""Repacking a wheel, or any zip. Unchanged members are copied as stored, which `zipfile` cannot do."""

import copy
import struct
import zipfile
from collections.abc import Iterator, Sequence

from zlib_ng import zlib_ng

from gpubin.archives.filetree import FileTree, MemberTree, TreeEntry
from gpubin.archives.interface import Repacking
from gpubin.archives.zip import LOCAL_MAGIC
from gpubin.archives.zip import read as zip_read
from gpubin.archives.zip.read import LOCAL_HEADER
from gpubin.io import streams
from gpubin.io.pieces import Piece, chunks, length
from gpubin.io.source import CHUNK, Source
from gpubin.io.span import Span
from gpubin.iterables import collected
from gpubin.parallel.threads import ordered_map

_Members = dict[zipfile.ZipInfo, Sequence[Piece] | None]
"""In order, with None for those that are copied as stored."""
_CENTRAL = struct.Struct("<4sBBHHHHHIIIHHHHHII")
_END = struct.Struct("<4s4HIIH")
_END64 = struct.Struct("<4sQHHIIQQQQ")
_LOCATOR64 = struct.Struct("<4sIQI")
_MAX32, _MAX16 = 0xFFFFFFFF, 0xFFFF
_UTF8_NAME, _SIZES_FOLLOW = 0x800, 0x8


def repack(span: Span, repacking: Repacking) -> list[Piece]:
    """Members go by the offsets of their headers."""
    infos = {info.header_offset: info for info in zip_read.directory(span)}
    files = FileTree(TreeEntry(info.filename, "file", position) for position, info in infos.items())

    def read(position: int) -> bytes:
        return b"".join(zip_read.contents(span, infos[position], span.location().inside(infos[position].filename)))

    is_wheel = sum(name.endswith(".dist-info") for name in files.names("")) == 1
    tree = MemberTree(files, read, repacking.replacements, repacking.removed, "wheel" if is_wheel else "plain")
    repacking.update_records(tree)
    beside = collected((tree.key(like), (path, data)) for path, (data, like) in tree.added.items())
    members: _Members = {}
    for position, info in infos.items():
        for path, data in beside.get(position, ()):
            members[_named(info, tree.renamed(path), is_new=True)] = [data]
        if position not in tree.removed:
            members[_named(info, tree.renamed(info.filename))] = tree.contents.get(position)
    pieces = _written(span, members, repacking, hard=False)
    if length(pieces) > span.size:
        pieces = min(pieces, _written(span, members, repacking, hard=True), key=length)
    return pieces


def _written(span: Span, members: _Members, repacking: Repacking, *, hard: bool) -> list[Piece]:
    def packed(info: zipfile.ZipInfo) -> tuple[zipfile.ZipInfo, Source]:
        return compress(info, members[info] or (), hard=hard)

    location, changed, written = span.location(), [info for info in members if members[info] is not None], {}
    for info, (new, source) in zip(changed, ordered_map(packed, changed, repacking.jobs), strict=True):
        written[info] = new, repacking.kept(source, location)
    return write([written.get(info) or (info, zip_read.stored_data(span, info, location)) for info in members])


def _named(info: zipfile.ZipInfo, name: str, *, is_new: bool = False) -> zipfile.ZipInfo:
    new = copy.copy(info)
    if is_new:
        new.external_attr &= ~(0o7111 << 16)
    if name != info.filename:
        new.filename = new.orig_filename = name
    return new


def compress(like: zipfile.ZipInfo, data: Sequence[Piece], *, hard: bool = False) -> tuple[zipfile.ZipInfo, Source]:
    """New contents under an old member's name, mode and date. The caller closes the source."""
    info = copy.copy(like)
    info.CRC = info.file_size = 0
    info.flag_bits &= _UTF8_NAME
    deflater = None if like.compress_type == zipfile.ZIP_STORED else streams.deflater(-15, hard=hard)
    info.compress_type = zipfile.ZIP_DEFLATED if deflater else zipfile.ZIP_STORED

    def stored() -> Iterator[bytes]:
        for chunk in chunks(data):
            info.CRC, info.file_size = zlib_ng.crc32(chunk, info.CRC), info.file_size + len(chunk)
            yield deflater.compress(chunk) if deflater else chunk
        yield deflater.flush() if deflater else b""

    source = Source(b"".join(stored())) if length(data) < CHUNK else Source.from_chunks(stored())
    info.compress_size = source.size
    return info, source


def write(members: Sequence[tuple[zipfile.ZipInfo, Piece]]) -> list[Piece]:
    """A zip of members with their stored bytes. Extra fields, which hold owners and finer dates, are left out."""
    pieces: list[Piece] = []
    directory, offset = bytearray(), 0
    for info, data in members:
        name = info.orig_filename.encode("utf-8" if info.flag_bits & _UTF8_NAME else "cp437")
        wide = max(info.file_size, info.compress_size, offset) >= _MAX32
        year, month, day, hour, minute, second = info.date_time
        common = (
            max(info.extract_version, 45 if wide else 20),
            info.flag_bits & ~_SIZES_FOLLOW,
            info.compress_type,
            hour << 11 | minute << 5 | second // 2,
            (year - 1980) << 9 | month << 5 | day,
            info.CRC,
            _MAX32 if wide else info.compress_size,
            _MAX32 if wide else info.file_size,
            len(name),
        )
        extra = struct.pack("<HHQQ", 1, 16, info.file_size, info.compress_size) if wide else b""
        header = LOCAL_HEADER.pack(LOCAL_MAGIC, *common, len(extra)) + name + extra
        extra = struct.pack("<HHQQQ", 1, 24, info.file_size, info.compress_size, offset) if wide else b""
        tail = (len(extra), 0, 0, info.internal_attr, info.external_attr, _MAX32 if wide else offset)
        directory += _CENTRAL.pack(b"PK\1\2", info.create_version, info.create_system, *common, *tail) + name + extra
        pieces += [header, data]
        offset += len(header) + info.compress_size

    count, size = len(members), len(directory)
    if count >= _MAX16 or offset + size >= _MAX32:
        directory += _END64.pack(b"PK\6\6", _END64.size - 12, 45, 45, 0, 0, count, count, size, offset)
        directory += _LOCATOR64.pack(b"PK\6\7", 0, offset + size, 1)
    count = min(count, _MAX16)
    directory += _END.pack(b"PK\5\6", 0, 0, count, count, min(size, _MAX32), min(offset, _MAX32), 0)
    return [*pieces, bytes(directory)]
