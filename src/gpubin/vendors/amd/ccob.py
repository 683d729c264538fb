"""Compressed offload bundles (CCOB): a short header, then a whole bundle as one stream.

Specification: https://clang.llvm.org/docs/ClangOffloadBundler.html#compression-and-decompression
"""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import structs

from gpubin.deferred import hashlib
from gpubin.errors import UnsupportedError
from gpubin.io import codecs
from gpubin.io.limits import Meter
from gpubin.io.pieces import Piece, joined
from gpubin.io.span import Span
from gpubin.model import Problem
from gpubin.vendors.amd import bundle
from gpubin.vendors.entry import Entry, Revision, unsupported
from gpubin.vendors.interface import ContainerFormat, signature

MAGIC = b"CCOB"
_START = struct.Struct("<4sHH")
_SIZES = {1: struct.Struct("<I8s"), 2: struct.Struct("<II8s"), 3: struct.Struct("<QQ8s")}
_CODECS = {0: "zlib", 1: "zstd"}
# The table is at the front, so listing a large bundle decodes only this much. A small one is checked in full.
_TABLE_BYTES = 128 << 10
_SMALL = 1 << 20


class CcobHeader(NamedTuple):
    version: int
    method: int
    size: int = 0
    """0 for a version that we do not know."""
    total_size: int | None = None
    plain_size: int = 0
    hash: bytes = b""

    @property
    def codec(self) -> str:
        return _CODECS.get(self.method, "unsupported") if self.size else "unsupported"

    def stream(self, span: Span) -> codecs.Stream:
        return codecs.Stream(span.sub(self.size), self.codec, self.plain_size, self.hash)


def header(span: Span) -> CcobHeader:
    _, version, method = span.unpack(_START, 0, "CCOB header")
    if version not in _SIZES:
        return CcobHeader(version, method)
    *total, plain_size, digest = span.unpack(_SIZES[version], _START.size, "CCOB header")
    size = _START.size + _SIZES[version].size
    return CcobHeader(version, method, size, total[0] if total else None, plain_size, digest)


def extent(span: Span, meter: Meter) -> int:
    found = header(span)
    if found.total_size is not None:
        if found.total_size < found.size:
            raise span.damage(f"CCOB declares a total size of {found.total_size} bytes, less than its header")
        return found.total_size
    # Version 1 stores no length, so the stream itself has to show where it ends.
    if found.codec == "zstd":
        size = codecs.zstd_frame(span.sub(found.size), meter)[0]
        meter.spend(size)
        return found.size + size
    if found.codec == "zlib":
        meter.limits.check_unit(span.location(), found.plain_size)
        inflater, decoded = codecs.Inflater(span.sub(found.size)), 0
        for chunk in inflater:
            decoded += len(chunk)
            meter.spend(len(chunk) // 64)
            if decoded > found.plain_size:
                raise span.damage(f"zlib data declares {found.plain_size:,} decoded bytes but holds more")
        return found.size + inflater.consumed
    return span.size


def entries(span: Span, meter: Meter) -> Iterator[Entry]:
    found = header(span)
    if found.codec == "unsupported":
        what = f"compression method {found.method}" if found.size else f"version {found.version}"
        stream = codecs.Stream(span, "unsupported", found.plain_size)
        yield unsupported(stream, span, f"CCOB has unknown {what}", found.method)
        return

    stream = found.stream(span)
    # The walk applies the limits later, so thousands of small bombs must cost only their tables here.
    small = stream.size <= min(_SMALL, meter.limits.max_unit_bytes, span.size * meter.limits.max_ratio)
    start = codecs.Decoder().decode(stream) if small else codecs.decode_start(stream, _TABLE_BYTES)
    plain = Span.of(start, structs.replace(stream.span.location(), decoded_offset=0))
    table = list(bundle.table(plain, meter))
    rows = [row for row in table if row.size and not row.is_host]
    meter.limits.meter(plain, stream.size).spend(sum(min(row.size, stream.size) for row in rows))
    yield from bundle.with_history(_described(rows, plain, stream, found), plain, table[-1].table_end if table else 0)


def _described(rows: list[bundle.Row], plain: Span, stream: codecs.Stream, found: CcobHeader) -> Iterator[Entry]:
    first_head = None
    for row in rows:
        head = plain.peek(min(row.size, 64), row.offset) if row.offset + min(row.size, 64) <= plain.size else None
        if "amdgcn-" in row.id:
            # One compile gives one kind of image, so the first stands for those that were not decoded.
            head = first_head = head or first_head
        entry = bundle.describe(row.id, head, stream)
        entry.start, entry.size, entry.packaging = row.offset, row.size, f"CCOB v{found.version}"
        if row.offset + row.size > stream.size:
            message = f"bundle entry {row.id} ends at byte {row.offset + row.size:,} of {stream.size:,}"
            entry.problem = Problem(plain.location(), "damaged", message)
        yield entry


def write(plain: bytes, version: int) -> list[Piece]:
    """Compress a finished bundle."""
    return _around(plain, codecs.encode(plain, "zstd"), version, "zstd")


def _around(plain: bytes, stored: bytes, version: int, codec: str) -> list[Piece]:
    total = [] if version == 1 else [_START.size + _SIZES[version].size + len(stored)]
    digest = hashlib.md5(plain, usedforsecurity=False).digest()[:8]
    method = next(number for number, name in _CODECS.items() if name == codec)
    return [_START.pack(MAGIC, version, method) + _SIZES[version].pack(*total, len(plain), digest), stored]


def rewrite(span: Span, listed: Sequence[Entry], revision: Revision, meter: Meter) -> list[Piece]:
    """As `bundle.rewrite`, in the same version and codec, so that the same runtimes read it."""
    found = header(span)
    if not found.size:
        raise UnsupportedError(span.location(), "CCOB has an unknown version")
    stream = found.stream(span)
    plain = Span.of(codecs.Decoder().decode(stream), span.location())
    new = joined(bundle.rewrite(plain, listed, revision, meter))
    if all(revision.keep) and not revision.replaced and not revision.added:
        tighter = codecs.tighten(memoryview(new), found.codec, stream.span.size)
        return _around(new, tighter, found.version, found.codec) if tighter else [span]
    stored = codecs.encode_within(new, found.codec, stream.span.size, hard=bool(revision.codecs))
    return _around(new, stored, found.version, found.codec)


FORMAT = ContainerFormat(
    name="CCOB",
    magic=MAGIC,
    extent=extent,
    entries=entries,
    signature=signature(MAGIC, rb"[\x01-\x03]\0[\0\x01]\0"),
    alignment=bundle.PAGE,
    rewrite=rewrite,
    selects_by_label=True,
    comes_in_sets=True,
)
