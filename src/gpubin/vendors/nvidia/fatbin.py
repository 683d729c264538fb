"""Fatbinaries: a header and a chain of entries, each one image of the same code for one target.

NVIDIA publishes no specification. The layout is that of the files which its `fatbinary` tool writes.
"""

import contextlib
import re
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpubin.errors import DamageError, ReadError
from gpubin.io.codecs import Decoder, Stream, encode, encode_within, tighten
from gpubin.io.limits import Meter
from gpubin.io.pieces import Piece, Zeros, joined, length, split
from gpubin.io.span import Span, align_up, text
from gpubin.model import Kind, Problem
from gpubin.vendors import history
from gpubin.vendors.entry import FATBIN_MAGIC, Entry, Revision, unsupported
from gpubin.vendors.interface import ContainerFormat, Image, signature

MAGIC = FATBIN_MAGIC
HEADER = struct.Struct("<4sHHQ")
ENTRY = struct.Struct("<HHIQIIHHIIIQQQ")
_GROUP_TABLE = struct.Struct("<II")
_OPTIONS = struct.Struct("<II")

ENTRY_VERSION = 0x0101
PTX, CUBIN, _RELOCATABLE_PTX, GROUP = 1, 2, 64, 256
# The name of each kind, and how its targets are spelled.
_KINDS: dict[int, tuple[Kind, str]] = {
    PTX: ("ptx", "compute"),
    CUBIN: ("cubin", "sm"),
    8: ("ltoir", "lto"),
    _RELOCATABLE_PTX: ("relocatable-ptx", "compute"),
    128: ("tileir", "tile"),
}
LZ4, ZSTD, SCRAMBLED, ARCH_SPECIFIC, FAMILY_SPECIFIC = 0x2000, 0x8000, 0x10000, 0x100000, 0x200000
_WIDE, _DEBUG, _LINUX, _MERCURY = 0x1, 0x2, 0x10, 0x1000000
_DEBUG_OPTION = re.compile(rb"(?<!\S)--?(?:g|device-debug|lineinfo|generate-line-info)(?![^\s\0])")
# The first toolkits that are known to write each codec. 12.8 brought `--compress-mode`.
_FIRST_TOOLKITS = {"zstd": (12, 8), "lz4": (10, 0)}


class EntryHeader(NamedTuple):
    kind: int
    version: int
    header_size: int
    """In a group's table: where the member starts in the decoded payload."""
    payload_size: int
    compressed_size: int
    options_offset: int
    minor: int
    major: int
    sm: int
    identifier_offset: int
    identifier_size: int
    flags: int
    key: int
    decoded_size: int


_BLANK = EntryHeader._make(ENTRY.unpack(bytes(ENTRY.size)))._replace(version=ENTRY_VERSION)


def extent(span: Span, meter: Meter) -> int:
    _, version, header_size, size = span.unpack(HEADER, 0, "fatbinary header")
    if header_size < HEADER.size:
        raise span.damage(f"fatbinary of version {version} declares a header of {header_size} bytes")
    return int(header_size + size)


def records(span: Span, meter: Meter) -> Iterator[tuple[EntryHeader, Span]]:
    """Each entry's header, and its bytes from that header to the end of its padding."""
    offset = span.unpack(HEADER, 0, "fatbinary header")[2]
    while offset < span.size:
        meter.spend(ENTRY.size)
        header = EntryHeader._make(span.unpack(ENTRY, offset, "entry header"))
        if header.header_size < ENTRY.size:
            message = f"entry declares a header of {header.header_size} bytes; {span.size - offset:,} were not read"
            raise span.damage(message, offset)
        yield header, span.sub(offset, header.header_size + header.payload_size, "entry")
        offset += header.header_size + header.payload_size


def entries(span: Span, meter: Meter) -> Iterator[Entry]:
    version = span.unpack(HEADER, 0, "fatbinary header")[1]
    if version != 1:
        yield unsupported(Stream.plain(span), span, f"fatbinary has unknown version {version}")
        return
    for number, (header, record) in enumerate(records(span, meter)):
        found = record_entries(header, record)
        if found and not number and (start := _history_start(header, record)) < header.header_size:
            found[0].read_history(record.read(start, header.header_size - start))
        yield from found


def _history_start(header: EntryHeader, record: Span) -> int:
    """Where NVIDIA's part of an entry's header ends. Readers find the payload by the header's size, which varies."""
    start = max(ENTRY.size, header.header_size - history.LONGEST)
    size = header.header_size - start
    found = record.read(start, size).find(history.MAGIC) if size > ENTRY.size else -1
    return header.header_size if found < 0 else start + found


def record_entries(header: EntryHeader, record: Span) -> list[Entry]:
    """The objects in one entry: several for a group, otherwise one."""
    stream, problem = payload(header, record)
    if header.version != ENTRY_VERSION:
        return [unsupported(stream, record, f"entry has unknown version {header.version:#06x}", header.flags)]
    if header.kind != GROUP:
        entry = _entry(header, stream, record)
        entry.problem = problem or entry.problem
        if header.identifier_size:
            entry.identifier = _header_text(header, record, header.identifier_offset, header.identifier_size)
        # A cubin has binary attributes in the place of options.
        if header.kind != CUBIN and ENTRY.size <= header.options_offset <= header.header_size - _OPTIONS.size:
            entry.options = _header_text(header, record, *record.unpack(_OPTIONS, header.options_offset, "options"))
        return [entry]

    members = []
    try:
        for member in _group_table(header, record):
            entry = _entry(member, stream, record)
            entry.start, entry.size, entry.opaque = member.header_size, member.payload_size, False
            entry.problem = problem or entry.problem
            if entry.start + entry.size > stream.size:
                entry.problem = record.damage("a group member lies outside the group's payload").problem
            members.append(entry)
        if sum(entry.size for entry in members if not entry.problem) > stream.size:
            raise record.damage("the members of a group overlap")
    except DamageError as error:
        return [Entry("unknown", None, stream, flags=header.flags, opaque=True, problem=error.problem)]
    return members


def _header_text(header: EntryHeader, record: Span, offset: int, size: int) -> str | None:
    if not size or not ENTRY.size <= offset <= header.header_size - size:
        return None
    return text(record.read(offset, size).partition(b"\0")[0]).strip() or None


def _group_table(header: EntryHeader, record: Span) -> list[EntryHeader]:
    room = record.sub(0, header.header_size)
    count, _ = room.unpack(_GROUP_TABLE, header.options_offset, "group table")
    table = room.read(header.options_offset + _GROUP_TABLE.size, count * ENTRY.size, "group table")
    return [EntryHeader._make(row) for row in ENTRY.iter_unpack(table)]


def payload(header: EntryHeader, record: Span) -> tuple[Stream, Problem | None]:
    stored = record.sub(header.header_size)
    codec = {LZ4: "lz4", ZSTD: "zstd"}.get(header.flags & (LZ4 | ZSTD))
    if not (header.flags & (LZ4 | ZSTD) or header.compressed_size):
        if header.decoded_size <= stored.size:
            return Stream.plain(stored), None
    elif header.compressed_size > stored.size:
        message = f"entry declares {header.compressed_size:,} compressed bytes but holds {stored.size:,}"
        return Stream(stored, codec or "unsupported", header.decoded_size), record.damage(message).problem
    stored = stored.sub(0, header.compressed_size or stored.size)
    if codec is None:
        message = f"entry is compressed with an unknown codec (flags {header.flags:#x})"
        return Stream(stored, "unsupported", header.decoded_size), Problem(record.location(), "unsupported", message)
    return Stream(stored, codec, header.decoded_size), None


def _entry(header: EntryHeader, stream: Stream, record: Span) -> Entry:
    if header.kind not in _KINDS:
        return unsupported(stream, record, f"entry has unknown kind {header.kind}", header.flags)
    kind, prefix = _KINDS[header.kind]
    suffix = "a" if header.flags & ARCH_SPECIFIC else "f" if header.flags & FAMILY_SPECIFIC else ""
    entry = Entry(kind, f"{prefix}_{header.sm}{suffix}" if header.sm else None, stream, flags=header.flags)
    if header.major and prefix == "compute":
        entry.version = f"{header.major}.{header.minor}"
    entry.opaque = kind == "ltoir" or bool(header.flags & SCRAMBLED)
    if entry.opaque and kind != "ltoir":
        entry.problem = Problem(record.location(), "unsupported", f"entry is scrambled (flags {header.flags:#x})")
    return entry


def write_entry(
    image: bytes, target: str, version: tuple[int, int], *, compat: bytes = b"", codec: str = "none"
) -> list[Piece]:
    """An entry for a cubin (`sm_90a`) or for PTX (`compute_90`), laid out as NVIDIA's fatbinary does.

    `compat` is the `.nv.compat` section of a cubin for sm_100 or later, which the entry's header repeats.
    """
    prefix, _, number = target.partition("_")
    kind, sm = PTX if prefix == "compute" else CUBIN, int(number.rstrip("af"))
    flags = _WIDE | _LINUX | {"a": ARCH_SPECIFIC, "f": FAMILY_SPECIFIC}.get(number[-1], 0)
    flags |= _MERCURY if kind == CUBIN and sm >= 100 else 0
    if kind == PTX:
        image += b"\0"
    options = b""
    if kind == PTX or compat:
        # The zero byte ends an empty string of options, and is not counted in the length.
        options = struct.pack("<IIx", ENTRY.size + 8, len(compat)) + compat
        options += bytes(-len(options) % 8)
    header = _BLANK._replace(kind=kind, major=version[0], minor=version[1], sm=sm, flags=flags)
    return _laid_out(_followed_by(header, options), options, encode(image, codec), codec, len(image))


def _followed_by(header: EntryHeader, options: bytes) -> EntryHeader:
    """A header that has only these bytes after its fixed part."""
    size, offset = ENTRY.size + len(options), ENTRY.size if options else 0
    return header._replace(header_size=size, options_offset=offset, identifier_offset=0, identifier_size=0)


def _laid_out(header: EntryHeader, rest: Piece, stored: bytes, codec: str, decoded_size: int) -> list[Piece]:
    """An entry around a new payload. `rest` is what follows the fixed part of its header."""
    compressed = codec != "none"
    header = header._replace(
        payload_size=align_up(len(stored), 8),
        compressed_size=len(stored) if compressed else 0,
        flags=header.flags & ~(LZ4 | ZSTD) | {"lz4": LZ4, "zstd": ZSTD}.get(codec, 0),
        decoded_size=decoded_size if compressed else 0,
    )
    return [ENTRY.pack(*header), rest, stored, Zeros(-len(stored) % 8)]


def write(entry_pieces: Sequence[Piece]) -> list[Piece]:
    """A fatbinary around finished entries."""
    return [HEADER.pack(MAGIC, 1, HEADER.size, length(entry_pieces)), *entry_pieces]


def _codecs(images: Sequence[Image]) -> list[str]:
    """A library is linked by a toolkit no older than its newest code, and so has a runtime at least that new."""
    newest = max((image.toolkit for image in images if image.toolkit), default=(0, 0))
    used = {image.codec for image in images}
    return [codec for codec, first in _FIRST_TOOLKITS.items() if codec in used or newest >= first]


def _header_bytes(span: Span, meter: Meter) -> int:
    size = HEADER.size
    with contextlib.suppress(ReadError):  # The walk has reported it.
        for header, _ in records(span, meter):
            size += header.header_size
    return size


def _rewrite(span: Span, _: Sequence[Entry], revision: Revision, meter: Meter) -> list[Piece]:
    """An entry that nothing is asked of is copied as it is stored."""
    pieces: list[Piece] = []
    # New images go first, ahead of any for the same target that the driver cannot load.
    for new in revision.added:
        pieces += write_entry(new.image, new.target, new.version, compat=new.attributes, codec=new.codec)
    first = 0
    for header, record in records(span, meter):
        members = _group_table(header, record) if header.kind == GROUP else [header]
        header, record = (header, record) if first else _without_history(header, record)
        staying = {index: member for index, member in enumerate(members, first) if revision.keep[index]}
        if staying and header.kind != GROUP:
            header, record = _without_source(header, record) if first in revision.stripped else (header, record)
            pieces += _revised_entry(header, record, revision.replaced.get(first), revision.codecs.get(first))
        elif len(staying) == len(members) and staying.keys().isdisjoint(revision.replaced):
            pieces += _revised_entry(header, record, None, revision.codecs.get(first) if members else None)
        elif staying:
            pieces += _revised_group(header, record, staying, revision)
        first += len(members)
    return write(_with_history(pieces, history.encode(revision.history)))


def _without_history(header: EntryHeader, record: Span) -> tuple[EntryHeader, Span]:
    start = _history_start(header, record)
    if start == header.header_size:
        return header, record
    plain = header._replace(header_size=start)
    kept: list[Piece] = [ENTRY.pack(*plain), record.sub(ENTRY.size, start - ENTRY.size), record.sub(header.header_size)]
    return plain, Span.of(joined(kept), record.location())


def _without_source(header: EntryHeader, record: Span) -> tuple[EntryHeader, Span]:
    """The rest of the header stays where it is."""
    head, start, size = bytearray(record.read(0, header.header_size)), header.identifier_offset, header.identifier_size
    # Relocatable PTX has its module's id there.
    if header.kind != _RELOCATABLE_PTX and ENTRY.size <= start <= len(head) - size:
        head[start : start + size] = bytes(size)
        header = header._replace(identifier_offset=0, identifier_size=0)
    is_ptx = header.kind in (PTX, _RELOCATABLE_PTX)
    if is_ptx and ENTRY.size <= header.options_offset <= len(head) - _OPTIONS.size:
        start, size = _OPTIONS.unpack_from(head, header.options_offset)
        options = head[start : start + size]
        head[start : start + size] = _DEBUG_OPTION.sub(lambda found: b" " * len(found[0]), options)
    if is_ptx or header.kind == CUBIN:
        header = header._replace(flags=header.flags & ~_DEBUG)
    pieces: list[Piece] = [ENTRY.pack(*header), bytes(head[ENTRY.size :]), record.sub(header.header_size)]
    return header, Span.of(joined(pieces), record.location())


def _with_history(pieces: list[Piece], record: bytes) -> list[Piece]:
    """It goes at the end of the first entry's header."""
    if not pieces or not record:
        return pieces
    header = EntryHeader._make(ENTRY.unpack(joined(split(pieces, ENTRY.size)[0])))
    opening, rest = split(pieces, header.header_size)
    longer = header._replace(header_size=header.header_size + len(record))
    return [ENTRY.pack(*longer), *split(opening, ENTRY.size)[1], record, *rest]


def _revised_entry(header: EntryHeader, record: Span, image: bytes | None, codec: str | None) -> list[Piece]:
    if image is None and codec is None:
        return [record]
    stream = payload(header, record)[0]
    new_codec = codec or stream.codec
    if image is not None:
        stored = encode_within(image, new_codec, header.payload_size, hard=codec is not None)
    elif tighter := tighten(Decoder().decode(stream), new_codec, header.payload_size - 7):
        stored = tighter
    else:
        return [record]
    rest = record.sub(ENTRY.size, header.header_size - ENTRY.size)
    return _laid_out(header, rest, stored, new_codec, stream.size if image is None else len(image))


def _revised_group(header: EntryHeader, record: Span, kept: dict[int, EntryHeader], revision: Revision) -> list[Piece]:
    stream = payload(header, record)[0]
    decoded = Decoder().decode(stream)
    table, data = bytearray(), bytearray()
    for index, member in kept.items():
        image = revision.replaced.get(index) or decoded[member.header_size : member.header_size + member.payload_size]
        # The new header has only the table, and so no names of sources.
        nameless = member._replace(identifier_offset=0, identifier_size=0)
        table += ENTRY.pack(*nameless._replace(header_size=len(data), payload_size=len(image)))
        data += image
        data += bytes(-len(data) % 8)
    hard = not kept.keys().isdisjoint(revision.codecs)
    stored = encode_within(data, stream.codec, header.payload_size, hard=hard)
    options = _GROUP_TABLE.pack(len(kept), _GROUP_TABLE.size + len(table)) + table
    return _laid_out(_followed_by(header, options), options, stored, stream.codec, len(data))


FORMAT = ContainerFormat(
    name="fatbinary",
    magic=MAGIC,
    extent=extent,
    entries=entries,
    # PE images cut section names to 8 bytes.
    loaded_sections=(".nv_fatbin", ".nv_fatb"),
    link_sections=("__nv_relfatbin", "__nv_rel"),
    link_symbol=re.compile(rb"__cudaRegisterLinkedBinary\w+"),
    # The wrapper that registers a linked fatbinary has version 2, and any other has 1.
    link_mark=re.compile(rb"\xb1CbF\x02\0\0\0"),
    signature=signature(MAGIC, rb"\x01\0\x10\0.{5}\0\0\0..\x01\x01"),
    header_bytes=_header_bytes,
    rewrite=_rewrite,
    codecs=_codecs,
    registering_sections=(".nvFatBinSegment", ".nvFatBi"),
)
