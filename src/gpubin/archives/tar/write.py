"""Editing a tar as it streams past, and the records in it. What no edit concerns is copied byte for byte."""

import io
import posixpath
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gpubin.archives.filetree import WHITEOUT, FileTree, Form, MemberTree, TreeEntry
from gpubin.archives.interface import Listing, Member, Repacking
from gpubin.archives.tar import CHECKSUM
from gpubin.archives.tar.read import BLOCK
from gpubin.errors import DamageError
from gpubin.io import streams
from gpubin.io.pieces import Piece, length
from gpubin.io.source import CHUNK
from gpubin.io.span import Span, align_up
from gpubin.model import Location, Problem

_SIZE, _TYPE = slice(124, 136), slice(156, 157)
_LARGEST_OCTAL = 8**11 - 1
_LARGEST_RECORD = 64 << 20

Records = dict[int, bytes]
"""What a second reading of an archive keeps: the text of each package record, as zlib packs it, by position."""


class EntryEdit(NamedTuple):
    entry: TreeEntry
    contents: Sequence[Piece] | None = None
    remove: bool = False
    target: str | None = None
    """A link's new target."""
    beside: tuple[tuple[str, Sequence[Piece]], ...] = ()
    """New files with the entry's owner and time, by their paths from its folder."""


def edited_tar(stored: Span, edits: Sequence[EntryEdit], repacking: Repacking) -> list[Piece]:
    return repacking.packed_like(stored, lambda: plain_pieces(stored, edits)) if edits else [stored]


def opened(stored: Span) -> streams.ByteReader:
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


def _copied(reader: streams.ByteReader, end: int) -> Iterator[Piece]:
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
    block[_SIZE], block[CHECKSUM] = b"%011o\0" % size, b" " * 8
    block[CHECKSUM] = b"%06o\0 " % sum(block)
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


def read_records(listing: Listing, location: Location, repacking: Repacking, folder: str = "") -> Records:
    """`folder` is where these members are taken to be."""
    records = {}
    for member in listing:
        if isinstance(member, Problem):
            raise DamageError(member.location, member.message)
        if isinstance(member, Member) and member.size <= _LARGEST_RECORD and repacking.is_record(folder + member.name):
            # Dropping the span closes a temporary file, and leaves the archive's own file open.
            records[member.position] = zlib.compress(member.open(location.inside(member.name)).read(), 1)
    return records


class TreeEdits:
    def __init__(self, tars: Sequence[list[TreeEntry]], records: Records, repacking: Repacking, form: Form) -> None:
        def old_text(position: int) -> bytes | None:
            return zlib.decompress(records[position]) if position in records else None

        self._tree, self._layered = FileTree(), form == "layers"
        for changes in tars:
            (self._tree.apply_layer if self._layered else self._tree.apply)(changes)
        members = MemberTree(self._tree, old_text, repacking.replacements, repacking.removed, form)
        repacking.update_records(members)
        self._contents, self._removed = members.contents, members.removed
        self._added: dict[object, dict[str, Sequence[Piece]]] = {}
        for path, (data, like) in members.added.items():
            folder, name = posixpath.split(f"/{like}")
            self._added.setdefault((members.key(like), name), {})[posixpath.relpath(f"/{path}", folder)] = [data]
        self._visible = {position for position, _ in self._tree.files()}
        everything = [change for changes in tars for change in changes] if self._removed else []
        self._gone_names = {change.name for change in everything if change.value in self._removed}
        self._uses = Counter(posixpath.basename(change.name) for change in everything)

    def of(self, changes: list[TreeEntry]) -> Iterator[EntryEdit]:
        """The edits to one of the tars."""
        dropped: set[str] = set()
        for change in changes:
            if change.kind not in ("file", "hardlink"):
                continue
            own = change.value if isinstance(change.value, int) else None
            final = self._tree.position_of(change.name) if self._removed or self._added else None
            name = posixpath.basename(change.name)
            beside = tuple(self._added.get((final, name), {}).items()) if own in (None, final) else ()
            if self._goes(change, final, dropped):
                dropped.add(change.name)
                # Without a whiteout, a lower layer's file of this name would come back.
                if self._layered and final in self._removed and self._uses[name] > 1:
                    beside += ((WHITEOUT + name, ()),)
                yield EntryEdit(change, remove=True, beside=beside)
                continue
            dropped.discard(change.name)
            contents = None if own is None else self._contents.get(own)
            if contents is not None or beside:
                yield EntryEdit(change, contents, beside=beside)

    def _goes(self, change: TreeEntry, final: int | None, dropped: set[str]) -> bool:
        if change.kind == "hardlink":
            leads_nowhere = final is None and change.value in self._gone_names
            return final in self._removed or change.value in dropped or leads_nowhere
        is_covered = not self._layered and final in self._removed and change.value not in self._visible
        return change.value in self._removed or is_covered
