"""kpack archives, into which ROCm's packaging moves a library's code objects, and the reference left behind."""

import struct
from collections.abc import Iterator

from msgspec import Struct

from gpubin.errors import DamageError, UnsupportedError
from gpubin.io.codecs import Stream
from gpubin.io.limits import Meter
from gpubin.io.span import Span
from gpubin.vendors.amd import metadata, targets
from gpubin.vendors.amd.metadata import Count
from gpubin.vendors.entry import Entry, payload_kind

MAGIC = b"KPAK"
_HEADER = struct.Struct("<4sIQ")
_LENGTH = struct.Struct("<I")


class Reference(Struct, frozen=True):
    kernel_name: str
    kpack_search_paths: tuple[str, ...] = ()

    def owns(self, key: str) -> bool:
        """Whether an archive's key, `NAME` or `NAME#N` for the library's Nth bundle, is this library's."""
        return self.kernel_name in (key, key.rpartition("#")[0])


class _Item(Struct):
    ordinal: Count
    original_size: Count | None = None


class _Blob(Struct):
    offset: Count
    size: Count


class _Table(Struct):
    toc: dict[str, dict[str, _Item]]
    compression_scheme: str = "none"
    blobs: tuple[_Blob, ...] = ()
    zstd_offset: Count = 0


def read_reference(span: Span) -> Reference:
    data = span.peek(1 << 20)
    # The section may be padded. The record ends in a string, never in a zero.
    return metadata.unpack(span.sub(0, len(data.rstrip(b"\0"))), Reference, "kpack reference")


def extent(span: Span, meter: Meter) -> int:
    return span.size


def entries(span: Span, meter: Meter) -> Iterator[Entry]:
    _, version, table_offset = span.unpack(_HEADER, 0, "kpack header")
    if version != 1:
        raise UnsupportedError(span.location(), f"kpack archive has unknown version {version}")
    table = metadata.unpack(span.sub(table_offset, None, "kpack table"), _Table, "kpack table")
    if table.compression_scheme not in ("none", "zstd-per-kernel"):
        codec, blobs = "unsupported", []
    elif table.compression_scheme == "none":
        codec, blobs = "none", list(table.blobs)
    else:
        codec, blobs = "zstd", _frames(span, table.zstd_offset)

    for key, items in table.toc.items():
        for name, item in items.items():
            entry = Entry("amdgpu", targets.from_id(name), Stream(span.sub(0, 0), codec, 0), label=key)
            try:
                if codec == "unsupported":
                    raise UnsupportedError(span.location(), f"kpack archive uses scheme {table.compression_scheme!r}")
                if item.ordinal >= len(blobs):
                    raise span.damage(f"kpack entry {key} for {name} has no data", table_offset)
                stored = span.sub(blobs[item.ordinal].offset, blobs[item.ordinal].size, f"kpack entry {key}")
            except (DamageError, UnsupportedError) as error:
                entry.problem = error.problem
            else:
                meter.spend(stored.size)
                entry.stream = (
                    Stream.plain(stored) if codec == "none" else Stream(stored, codec, item.original_size or 0)
                )
                entry.kind = (codec == "none" and payload_kind(stored.peek(20))) or entry.kind
            yield entry


def _frames(span: Span, offset: int) -> list[_Blob]:
    (count,) = span.unpack(_LENGTH, offset, "kpack frame count")
    frames, offset = list[_Blob](), offset + _LENGTH.size
    while len(frames) < count and offset + _LENGTH.size <= span.size:
        (size,) = span.unpack(_LENGTH, offset, "kpack frame")
        if not size:
            break
        frames.append(_Blob(offset + _LENGTH.size, size))
        offset += _LENGTH.size + size
    return frames
