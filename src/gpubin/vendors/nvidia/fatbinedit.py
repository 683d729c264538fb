"""Rewriting a fatbinary. An entry that nothing is asked of is copied as it is stored."""

from gpubin.io import codecs
from gpubin.io.limits import Meter
from gpubin.io.pieces import Piece, Zeros, joined, split
from gpubin.io.span import Span, align_up
from gpubin.vendors import history
from gpubin.vendors.nvidia import fatbin
from gpubin.vendors.nvidia.fatbin import ENTRY, GROUP, GROUP_TABLE, LZ4, ZSTD, EntryHeader
from gpubin.vendors.revision import Revision


def rewrite(span: Span, revision: Revision, meter: Meter) -> list[Piece]:
    pieces: list[Piece] = []
    # New images go first, ahead of any for the same target that the driver cannot load.
    for new in revision.added:
        pieces += fatbin.write_entry(new.image, new.target, new.version, compat=new.attributes, codec=new.codec)
    first = 0
    for header, record in fatbin.records(span, meter):
        members = fatbin.group_table(header, record) if header.kind == GROUP else [header]
        header, record = (header, record) if first else _without_history(header, record)
        staying = {index: member for index, member in enumerate(members, first) if revision.keep[index]}
        if staying and header.kind != GROUP:
            pieces += _entry(header, record, revision.replaced.get(first), revision.codecs.get(first))
        elif len(staying) == len(members) and staying.keys().isdisjoint(revision.replaced):
            pieces += _entry(header, record, None, revision.codecs.get(first) if members else None)
        elif staying:
            pieces += _group(header, record, staying, revision)
        first += len(members)
    return fatbin.write(_with_history(pieces, history.encode(revision.history)))


def _without_history(header: EntryHeader, record: Span) -> tuple[EntryHeader, Span]:
    start = fatbin.history_start(header, record)
    if start == header.header_size:
        return header, record
    plain = header._replace(header_size=start)
    kept: list[Piece] = [ENTRY.pack(*plain), record.sub(ENTRY.size, start - ENTRY.size), record.sub(header.header_size)]
    return plain, Span.of(joined(kept), record.location())


def _with_history(pieces: list[Piece], record: bytes) -> list[Piece]:
    """It goes at the end of the first entry's header."""
    if not pieces or not record:
        return pieces
    header = EntryHeader._make(ENTRY.unpack(joined(split(pieces, ENTRY.size)[0])))
    opening, rest = split(pieces, header.header_size)
    longer = header._replace(header_size=header.header_size + len(record))
    return [ENTRY.pack(*longer), *split(opening, ENTRY.size)[1], record, *rest]


def _entry(header: EntryHeader, record: Span, image: bytes | None, codec: str | None) -> list[Piece]:
    if image is None and codec is None:
        return [record]
    stream = fatbin.payload(header, record)[0]
    new_codec = codec or stream.codec
    if image is not None:
        stored = codecs.encode_within(image, new_codec, header.payload_size, hard=codec is not None)
    elif tighter := codecs.tighten(codecs.Decoder().decode(stream), new_codec, header.payload_size - 7):
        stored = tighter
    else:
        return [record]
    header = _holding(header, stored, new_codec, stream.size if image is None else len(image))
    rest = record.sub(ENTRY.size, header.header_size - ENTRY.size)
    return [ENTRY.pack(*header), rest, stored, Zeros(-len(stored) % 8)]


def _holding(header: EntryHeader, stored: bytes, codec: str, decoded_size: int) -> EntryHeader:
    compressed = codec != "none"
    return header._replace(
        payload_size=align_up(len(stored), 8),
        compressed_size=len(stored) if compressed else 0,
        flags=header.flags & ~(LZ4 | ZSTD) | {"lz4": LZ4, "zstd": ZSTD}.get(codec, 0),
        decoded_size=decoded_size if compressed else 0,
    )


def _group(header: EntryHeader, record: Span, members: dict[int, EntryHeader], revision: Revision) -> list[Piece]:
    stream = fatbin.payload(header, record)[0]
    decoded = codecs.Decoder().decode(stream)
    table, data = bytearray(), bytearray()
    for index, member in members.items():
        image = revision.replaced.get(index) or decoded[member.header_size : member.header_size + member.payload_size]
        table += ENTRY.pack(*member._replace(header_size=len(data), payload_size=len(image)))
        data += image
        data += bytes(-len(data) % 8)
    hard = not members.keys().isdisjoint(revision.codecs)
    stored = codecs.encode_within(data, stream.codec, header.payload_size, hard=hard)
    header = _holding(header, stored, stream.codec, len(data))._replace(
        header_size=ENTRY.size + GROUP_TABLE.size + len(table),
        options_offset=ENTRY.size,
        identifier_offset=0,
        identifier_size=0,
    )
    opening = ENTRY.pack(*header) + GROUP_TABLE.pack(len(members), GROUP_TABLE.size + len(table)) + table
    return [opening, stored, Zeros(-len(stored) % 8)]
