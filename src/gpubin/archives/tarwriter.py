"""Editing a tar as it streams past. What no edit concerns is copied byte for byte."""

import io
import posixpath
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gpubin.archives.filetree import Change
from gpubin.archives.interface import Repacking
from gpubin.archives.recompress import packed_like
from gpubin.archives.tarentries import BLOCK
from gpubin.io import streams
from gpubin.io.pieces import Piece, length
from gpubin.io.source import CHUNK
from gpubin.io.span import Span, align_up

_SIZE, _CHECKSUM, _TYPE = slice(124, 136), slice(148, 156), slice(156, 157)
_LARGEST_OCTAL = 8**11 - 1


class EntryEdit(NamedTuple):
    entry: Change
    contents: Sequence[Piece] | None = None
    remove: bool = False
    target: str | None = None
    """A link's new target."""
    beside: tuple[tuple[str, Sequence[Piece]], ...] = ()
    """New files with the entry's owner and time, by their paths from its folder."""


def edited_tar(stored: Span, edits: Iterable[EntryEdit], repacking: Repacking) -> list[Piece]:
    ordered = list(edits)
    return packed_like(stored, lambda: plain_pieces(stored, ordered), repacking) if ordered else [stored]


def opened(stored: Span) -> streams.Reader:
    # The limits were applied when it was first read.
    return streams.decoded(streams.SpanReader(stored), lambda _location, _size: None)


def plain_pieces(stored: Span, edits: Iterable[EntryEdit]) -> Iterator[Piece]:
    reader = opened(stored)
    for edit in sorted(edits, key=lambda edit: edit.entry.place):
        start, data_start, end = edit.entry.place
        yield from _copied(reader, start)
        header = reader.read(data_start - start)
        while header[_TYPE] == tarfile.XGLTYPE:
            # A global header belongs to all later entries.
            size = BLOCK + align_up(int(header[_SIZE].strip(b" \0") or b"0", 8), BLOCK)
            yield header[:size]
            header = header[size:]
        for name, contents in edit.beside:
            yield from _padded(_written_anew(header, length(contents), beside=name), contents)
        if edit.contents is not None:
            yield from _padded(_resized(header, length(edit.contents)), edit.contents)
        elif edit.target is not None:
            yield _written_anew(header, 0, target=edit.target)
        elif not edit.remove:
            yield header
            continue
        reader.skip(end - reader.position)
    yield from [stored.sub(reader.position)] if reader.span else streams.chunks_of(reader)


def _copied(reader: streams.Reader, end: int) -> Iterator[Piece]:
    if reader.span is not None:
        yield reader.span.sub(reader.position, end - reader.position)
        reader.skip(end - reader.position)
    while chunk := reader.read(min(CHUNK, end - reader.position)):
        yield chunk


def _padded(header: bytes, contents: Sequence[Piece]) -> list[Piece]:
    return [header, *contents, bytes(-length(contents) % BLOCK)]


def _parsed(header: bytes) -> tarfile.TarInfo:
    info = tarfile.TarFile(fileobj=io.BytesIO(header), encoding="utf-8", errors="surrogateescape").next()
    assert info is not None
    return info


def _resized(header: bytes, size: int) -> bytes:
    info = _parsed(header)
    if info.sparse is not None or "size" in info.pax_headers or size > _LARGEST_OCTAL:
        return _written_anew(header, size)
    block = bytearray(header[-BLOCK:])
    block[_SIZE], block[_CHECKSUM] = b"%011o\0" % size, b" " * 8
    block[_CHECKSUM] = b"%06o\0 " % sum(block)
    return header[:-BLOCK] + block


def _written_anew(header: bytes, size: int, *, beside: str | None = None, target: str | None = None) -> bytes:
    info = _parsed(header)
    # dpkg reads GNU's long names and not pax headers, so those are written only where there were some.
    is_pax = bool(info.pax_headers)
    stale = ("size", "path", "linkpath", "GNU.sparse.")
    info.pax_headers = {key: value for key, value in info.pax_headers.items() if not key.startswith(stale)}
    info.size, info.linkname = size, target or ""
    if target is None:
        info.type = tarfile.REGTYPE
    if beside is not None:
        path = posixpath.normpath(posixpath.join(posixpath.dirname(info.name), beside))
        # It is only data, whatever the file beside it may do.
        info.mode &= 0o666
        info.pax_headers = {key: value for key, value in info.pax_headers.items() if ".xattr." not in key}
        info.name = f"./{path}" if info.name.startswith("./") else path
    return info.tobuf(tarfile.PAX_FORMAT if is_pax else tarfile.GNU_FORMAT, "utf-8", "surrogateescape")
