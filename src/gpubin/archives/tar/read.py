"""The entries of a tar stream as they arrive, and the members that they leave. `tarfile` parses the headers."""

import posixpath
import tarfile
from collections.abc import Iterator
from functools import partial
from typing import IO, Literal, NamedTuple, cast

from gpubin.archives.filetree import FileTree, TreeEntry
from gpubin.archives.interface import Member, Reading, Settled
from gpubin.errors import DamageError, LimitError, ReadError
from gpubin.io import streams
from gpubin.io.limits import Budget, MemberMeter
from gpubin.io.source import CHUNK
from gpubin.io.span import Span
from gpubin.io.streams import ByteReader, SpanReader, StreamReader, read_some
from gpubin.model import Location, Problem

BLOCK = 512
_LARGEST_HEADER = 1 << 20
_LONGEST_NAME = 4096
# A member's header, and a pax header with one block of records.
_ORDINARY_BLOCKS = 3


class TarEntry(NamedTuple):
    name: str
    """As installed: with no leading `/`, and no `.` or `..`."""
    kind: Literal["file", "folder", "symlink", "hardlink", "other"]
    size: int = 0
    target: str = ""
    data: ByteReader | None = None
    """A file's bytes. Unless it has a span, they are gone once the next entry is asked for."""
    stored_start: float = 0
    """About where it starts in the compressed file."""
    place: tuple[int, int, int] = (0, 0, 0)
    """In the tar: where its headers start, where its data starts, and where its padding ends."""


def installed_name(name: str) -> str:
    return posixpath.normpath("/" + name).lstrip("/")


class _ForwardFile:
    """What `tarfile` reads its headers from."""

    def __init__(self, reader: ByteReader) -> None:
        self._reader = reader
        self.allowance = _LARGEST_HEADER
        self.last_read = b""

    def tell(self) -> int:
        return self._reader.position

    def seek(self, position: int) -> None:
        if position < self._reader.position:
            raise tarfile.ReadError("a header gives a negative size")
        self._reader.skip(position - self._reader.position)

    def read(self, size: int) -> bytes:
        self.allowance -= size
        if size < 0 or self.allowance < 0:
            raise LimitError(self._reader.location.moved(self.tell()), "tar member has over a megabyte of headers")
        self.last_read = self._reader.read(size)
        return self.last_read


def entries(reader: ByteReader, budget: Budget, *, may_lack_end: bool = False) -> Iterator[TarEntry]:
    """`may_lack_end` allows a tar that stops after a member, where something else proves that it is whole."""
    file, archive, last = _ForwardFile(reader), None, "its first header"
    # The input's own meter trusts its whole size at once, and so is late to stop a long run of empty members.
    so_far = MemberMeter(budget.limits)
    # A tar that is larger than the input was compressed by what holds it.
    shrinkage = min(budget.members.size / reader.span.size, 1) if reader.span and reader.span.size else 1
    while True:
        file.allowance, file.last_read, start = _LARGEST_HEADER, b"", archive.offset if archive else 0
        try:
            if archive is None:
                archive = tarfile.TarFile(fileobj=cast(IO[bytes], file), encoding="utf-8", errors="backslashreplace")
            reader.skip(start - reader.position)
            stored_start = reader.stored_position
            info = archive.next() if reader.position >= start else None
        except (tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError) as error:
            if file.last_read or start:
                raise DamageError(reader.location.moved(start), f"tar header is corrupt ({error})") from None
            info = None
        if info is None or archive is None:
            return _check_end(reader, file.last_read, start, last, may_lack_end)
        # `tarfile` remembers every header, for lookups that are never made here.
        archive.members.clear()  # type: ignore[attr-defined]
        budget.spend_member(reader.location)
        if info.size < 0 or max(len(info.name), len(info.linkname)) > _LONGEST_NAME:
            raise DamageError(reader.location.moved(start), "tar member has an impossible size or name")
        last = installed_name(info.name)
        so_far.size, has_contents = reader.stored_position * shrinkage, _is_file(info) and info.size > 0
        extra = _extra_members(last, _LARGEST_HEADER - file.allowance, len(archive.pax_headers))
        for meter in (so_far, budget.members):
            meter.spend(reader.location, files=has_contents, bare=extra + (not has_contents))
        place = start, info.offset_data, archive.offset
        yield _entry(info, last, reader, budget)._replace(stored_start=stored_start, place=place)
        if _is_file(info) and reader.position < (end := info.offset_data + sum(size for _, size in _extents(info))):
            reader.skip(end - reader.position)
            if reader.position < end:
                raise _cut(reader, last)


def _extra_members(name: str, header_bytes: int, global_records: int) -> int:
    """How many more members take as long as this one's many headers and folders, and the records that apply to all."""
    return max(header_bytes // BLOCK - _ORDINARY_BLOCKS, 0) + name.count("/") // 32 + global_records // 64


def _is_file(info: tarfile.TarInfo) -> bool:
    # POSIX says that a type which the reader does not know is a regular file.
    return info.isreg() or info.type not in tarfile.SUPPORTED_TYPES


def _extents(info: tarfile.TarInfo) -> list[tuple[int, int]]:
    """The parts of a file that are stored. The rest of a sparse one is zeros."""
    sparse = cast(list[tuple[int, int]] | None, info.sparse)
    return [(0, info.size)] if sparse is None else [extent for extent in sparse if extent[1] > 0]


def _cut(reader: ByteReader, where: str) -> DamageError:
    return DamageError(reader.location.moved(reader.position), f"tar is cut short at {where}, as in a cut-off download")


def _check_end(reader: ByteReader, block: bytes, start: int, last: str, may_lack_end: bool) -> None:
    place = reader.location.moved(start)
    if block.strip(b"\0"):
        if len(block) < BLOCK:
            raise _cut(reader, f"the header after {last}")
        raise DamageError(place, f"the tar header after {last} is corrupt; the rest was not read")
    if not block and not may_lack_end:
        raise _cut(reader, f"the end of {last}")
    # Reading on also checks the compressed stream's checksum, which comes last.
    while rest := reader.read(CHUNK):
        if b"ustar" in rest:
            raise DamageError(place, "more members follow the end of the tar, and were not read")


def _entry(info: tarfile.TarInfo, name: str, reader: ByteReader, budget: Budget) -> TarEntry:
    if info.isdir():
        return TarEntry(name, "folder")
    if info.issym():
        return TarEntry(name, "symlink", target=info.linkname)
    if info.islnk():
        return TarEntry(name, "hardlink", target=installed_name(info.linkname))
    if not _is_file(info):
        return TarEntry(name, "other")
    location = Location(reader.location.file, reader.location.member).inside(name)
    span = reader.span
    if span is not None and info.sparse is None and info.offset_data + info.size <= span.size:
        data: ByteReader = SpanReader(span.sub(info.offset_data, info.size).relocated(location))
    else:
        data = StreamReader(_contents(info, name, reader, budget), location, lambda: reader.stored_position)
    return TarEntry(name, "file", info.size, data=data)


def _contents(info: tarfile.TarInfo, name: str, reader: ByteReader, budget: Budget) -> Iterator[bytes]:
    done = 0
    for offset, size in [*_extents(info), (info.size, 0)]:
        if offset < done or offset + size > info.size:
            raise DamageError(reader.location.moved(info.offset), f"the sparse map of {name} is corrupt")
        budget.spend(reader.location, offset - done)
        for start in range(done, offset, CHUNK):
            yield bytes(min(CHUNK, offset - start))
        for start in range(0, size, CHUNK):
            wanted = min(CHUNK, size - start)
            yield (chunk := read_some(reader, wanted))
            if len(chunk) < wanted:
                # The reader's own fault, if it has one, says more.
                reader.read(1)
                raise _cut(reader, name)
        done = offset + size


class Unpacking:
    """Numbers the files of one archive, however many tars they come from."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._packed_sizes: list[int] = []
        self.changes: list[TreeEntry] = []

    def files_of(self, tarball: Member) -> Iterator[Member | Problem]:
        """The members of a tar that is part of a package."""
        location, budget = self._reading.location.inside(tarball.name), self._reading.budget
        try:
            if tarball.damage:
                raise DamageError(location, tarball.damage)
            budget.spend(location, tarball.size)
            reader = streams.decoded(SpanReader(tarball.open(location)), budget.spend)
            for entry in entries(reader, budget):
                yield from self.member(entry, self.changes, reader)
        except ReadError as error:
            yield error.problem

    def settled(self) -> Settled:
        """What is left of the tars that `files_of` has read."""
        return self.settled_as(list(FileTree(self.changes).files()), self.changes, None)

    def member(self, entry: TarEntry, changes: list[TreeEntry], reader: ByteReader | None) -> Iterator[Member]:
        """Adds the entry to `changes`, and yields it if it is a file. `reader` is what it came from."""
        if entry.data is None:
            changes.append(TreeEntry(entry.name, entry.kind, entry.target or None, entry.place))
            return
        position = len(self._packed_sizes)
        changes.append(TreeEntry(entry.name, entry.kind, position, entry.place))
        self._packed_sizes.append(entry.size)
        yield Member(entry.name, entry.size, position, partial(self._opened, entry.data))
        if reader is not None and entry.data.span is None:
            self._packed_sizes[position] = max(round(reader.stored_position - entry.stored_start), 0)

    def _opened(self, data: ByteReader, location: Location) -> Span:
        return self._reading.held(data, location) if data.span is None else data.span.relocated(location)

    def settled_as(self, visible: list[tuple[int, str]], changes: list[TreeEntry], remark: str | None) -> Settled:
        """The files of `changes` that are not visible are hidden."""
        files = {change.value for change in changes if isinstance(change.value, int)}
        hidden = sorted(files - {position for position, _ in visible})
        return Settled(visible, hidden, self._packed_sizes, remark, _linked_to(changes))


def _linked_to(changes: list[TreeEntry]) -> frozenset[int]:
    links = [change.name for change in changes if change.kind == "symlink"]
    tree = FileTree(changes if links else ())
    return frozenset(position for link in links if (position := tree.position_of(link, links=8)) is not None)
