"""LLVM offload binaries, which the new offloading driver puts in `.llvm.offloading` until the device link.

Specification: https://clang.llvm.org/docs/ClangOffloadPackager.html
"""

import struct
from collections.abc import Iterator

from gpubin.io.codecs import Stream
from gpubin.io.limits import Meter
from gpubin.io.span import Span, text
from gpubin.vendors.amd import bundle
from gpubin.vendors.entry import Entry, unsupported
from gpubin.vendors.interface import ContainerFormat

MAGIC = b"\x10\xff\x10\xad"
_HEADER = struct.Struct("<4sIQQQ")
_ENTRY = struct.Struct("<HHIQQQQ")
_STRING_RECORDS = {1: struct.Struct("<QQ"), 2: struct.Struct("<QQQ")}
_LONGEST_STRING = 256


def extent(span: Span, meter: Meter) -> int:
    size: int = span.unpack(_HEADER, 0, "offload binary header")[2]
    if size < _HEADER.size:
        raise span.damage(f"offload binary declares a size of {size} bytes, less than its header")
    return size


def entries(span: Span, meter: Meter) -> Iterator[Entry]:
    _, version, _, offset, count = span.unpack(_HEADER, 0, "offload binary header")
    if version not in _STRING_RECORDS:
        yield unsupported(Stream.plain(span), span, f"offload binary has unknown version {version}")
        return
    # In version 1 the last field is the size of the only entry.
    table = span.read(offset, (count if version > 1 else 1) * _ENTRY.size, "offload binary table")
    for _, _, flags, strings_offset, string_count, image_offset, image_size in _ENTRY.iter_unpack(table):
        strings = _strings(span, _STRING_RECORDS[version], strings_offset, string_count, meter)
        image = span.sub(image_offset, image_size, "offload image")
        meter.spend(image_size)
        if image_size:
            # The offload kind's numbers changed between releases with no new version, so the triple decides.
            name = f"offload-{strings.get('triple', '')}--{strings.get('arch', '')}"
            entry = bundle.describe(name, image.peek(64), Stream.plain(image))
            entry.flags, entry.label = flags, None
            yield entry


def _strings(span: Span, record: struct.Struct, offset: int, count: int, meter: Meter) -> dict[str, str]:
    def string_at(position: int, size: int = _LONGEST_STRING) -> str:
        return text(span.peek(min(size, _LONGEST_STRING), position).partition(b"\0")[0])

    table = span.read(offset, count * record.size, "offload string table")
    meter.spend(len(table))
    return {string_at(key): string_at(*value) for key, *value in record.iter_unpack(table)}


FORMAT = ContainerFormat(
    name="offload binary",
    magic=MAGIC,
    extent=extent,
    entries=entries,
    link_sections=(".llvm.offloading", ".llvm.of"),
    link_only=True,
    comes_in_sets=True,
)
