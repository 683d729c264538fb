"""Clang offload bundles: a table of entry ids, and one image for each.

Specification: https://clang.llvm.org/docs/ClangOffloadBundler.html
"""

import contextlib
import math
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpubin.errors import DamageError, ReadError
from gpubin.io.codecs import Stream
from gpubin.io.limits import Meter
from gpubin.io.pieces import Piece, Zeros, length
from gpubin.io.span import Span, align_up, text
from gpubin.iterables import grouped
from gpubin.model import Problem
from gpubin.vendors import history
from gpubin.vendors.amd import targets
from gpubin.vendors.entry import FATBIN_MAGIC, Entry, Revision, payload_kind
from gpubin.vendors.interface import ContainerFormat, signature

MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"
PAGE = 4096
# PE images cut section names to 8 bytes.
SECTIONS = (".hip_fatbin", ".hip_fat")
_COUNT = struct.Struct("<Q")
_ROW = struct.Struct("<QQQ")
_LONGEST_ID = 4096
# Values of `Entry.packaging`. HIP looks a plain bundle's entries up by stricter rules than a compressed one's.
OPENMP_ENTRY, LONG_TABLE, ODD_TRIPLE = "OpenMP entry", "long table", "odd triple"
_ODD_TRIPLES = ("hipv4-amdgcn-amd-amdhsa-gfx", "hipv4-amdgcn-amd-amdhsa-unknown-", "hip-amdgcn-amd-amdhsa-unknown-")


class Row(NamedTuple):
    id: str
    offset: int
    size: int
    table_end: int

    @property
    def is_host(self) -> bool:
        return self.id.startswith("host-")


def table(span: Span, meter: Meter) -> Iterator[Row]:
    if span.peek(len(MAGIC)) != MAGIC:
        raise span.damage("not an offload bundle")
    (count,) = span.unpack(_COUNT, len(MAGIC), "bundle header")
    position = len(MAGIC) + _COUNT.size
    for index in range(count):
        offset, size, id_size = span.unpack(_ROW, position, "bundle table")
        if not 0 < id_size <= _LONGEST_ID:
            raise span.damage(f"bundle entry {index + 1} of {count:,} declares an id of {id_size:,} bytes", position)
        meter.spend(_ROW.size + id_size)
        entry_id = text(span.read(position + _ROW.size, id_size, "bundle entry id").rstrip(b"\0"))
        position += _ROW.size + id_size
        yield Row(entry_id, offset, size, position)


def extent(span: Span, meter: Meter) -> int:
    """No total size is stored: the bundle ends where its furthest entry does. An entry that is too long is ignored."""
    ends = [len(MAGIC) + _COUNT.size]
    try:
        for row in table(span, meter):
            ends += [row.table_end, row.offset + row.size if row.offset + row.size <= span.size else 0]
    except DamageError:
        # `entries` reports it, after yielding the rows that come before.
        return span.size
    return max(ends)


def entries(span: Span, meter: Meter) -> Iterator[Entry]:
    table_size = _header_bytes(span, meter)
    return with_history(_entries(span, meter, table_size), span, table_size)


def with_history(listed: Iterator[Entry], span: Span, table_size: int) -> Iterator[Entry]:
    """It lies between the table and the first image, where there is usually padding."""
    for number, entry in enumerate(listed):
        if not number and span.peek(len(history.MAGIC), table_size) == history.MAGIC:
            entry.read_history(span.peek(history.LONGEST, table_size))
        yield entry


def _entries(span: Span, meter: Meter, table_size: int) -> Iterator[Entry]:
    for row in table(span, meter):
        if row.is_host:
            continue
        try:
            image = span.sub(row.offset, row.size, f"bundle entry {row.id}")
        except DamageError as error:
            entry = describe(row.id, None, Stream(span.sub(0, 0), "none", 0))
            entry.problem = error.problem
            yield entry
            continue
        if row.size:
            meter.spend(row.size)
            entry = describe(row.id, image.peek(64), Stream.plain(image))
            entry.packaging = _packaging(row.id, table_size) if entry.kind in ("amdgpu", "spirv") else None
            yield entry


def _packaging(entry_id: str, table_size: int) -> str | None:
    if entry_id.startswith("openmp-"):
        return OPENMP_ENTRY
    if table_size > PAGE:
        return LONG_TABLE
    return ODD_TRIPLE if entry_id.startswith(_ODD_TRIPLES) else None


def describe(entry_id: str, head: bytes | None, stream: Stream) -> Entry:
    """An entry from its id and first bytes. Without those bytes, the kind is the one that the id implies."""
    entry = Entry("unknown", targets.from_id(entry_id), stream, label=entry_id)
    kind = None if head is None else payload_kind(head)
    if entry_id.startswith("sycl-") and kind not in ("amdgpu", "cubin"):
        entry.kind, entry.target = "sycl", entry.target or entry_id.split("-")[1] or None
    elif head and head.startswith(FATBIN_MAGIC):
        # LLVM's containers can wrap a whole fatbinary, where they target NVIDIA.
        entry.nested = True
    elif kind is not None:
        entry.kind = kind
    elif "nvptx" in entry_id and head and head.lstrip().startswith((b"//", b".version")):
        entry.kind, entry.target = "ptx", entry.target and entry.target.replace("sm_", "compute_")
    elif head is None:
        entry.kind = "spirv" if "spirv" in entry_id else "amdgpu" if "amdgcn" in entry_id else "unknown"
    if entry.kind == "unknown" and not entry.nested:
        entry.problem = Problem(stream.span.location(), "unsupported", f"entry {entry_id} is of an unknown kind")
    return entry


def write(images: Sequence[tuple[str, Piece]], alignment: int = PAGE, after_table: bytes = b"") -> list[Piece]:
    """A bundle of (id, image) pairs. The runtime expects an empty host entry first."""
    ids = [entry_id.encode() for entry_id, _ in images]
    position = len(MAGIC) + _COUNT.size + sum(_ROW.size + len(each) for each in ids) + len(after_table)
    head, body = MAGIC + _COUNT.pack(len(images)), list[Piece]()
    for entry_id, (_, image) in zip(ids, images, strict=True):
        start, size = align_up(position, alignment), length([image])
        head += _ROW.pack(start, size, len(entry_id)) + entry_id
        body += [Zeros(start - position), image]
        position = start + size
    return [head + after_table, *body]


def rewrite(span: Span, listed: Sequence[Entry], revision: Revision, meter: Meter) -> list[Piece]:
    """The host entry stays, and images are aligned as they were."""
    ids = {entry.label for entry, stays in zip(listed, revision.keep, strict=True) if stays}
    new: dict[str | None, Piece] = {listed[index].label: image for index, image in revision.replaced.items()}
    rows = list(table(span, meter))
    staying = [row for row in rows if row.is_host or row.id in ids]
    images = [(row.id, new.get(row.id) or span.sub(row.offset, row.size)) for row in staying]
    images += [(f"hipv4-amdgcn-amd-amdhsa--{each.target}", each.image) for each in revision.added]
    return write(images, math.gcd(PAGE, *(row.offset for row in rows if row.size)), history.encode(revision.history))


def _header_bytes(span: Span, meter: Meter) -> int:
    size = 0
    with contextlib.suppress(ReadError):  # The walk has reported it.
        for row in table(span, meter):
            size = row.table_end
    return size


def _from_image_sections(sections: Sequence[tuple[str, Span]]) -> Iterator[tuple[list[Entry], bool]]:
    """SYCL's images are loaded as they are. All others await a device link."""
    own = (describe(name, data.peek(64), Stream.plain(data)) for name, data in sections if not name.startswith("host-"))
    return ((group, awaits_link) for awaits_link, group in grouped(own, lambda entry: entry.kind != "sycl").items())


FORMAT = ContainerFormat(
    name="bundle",
    magic=MAGIC,
    extent=extent,
    entries=entries,
    loaded_sections=SECTIONS,
    signature=signature(MAGIC, rb"..\0{6}"),
    alignment=PAGE,
    header_bytes=_header_bytes,
    rewrite=rewrite,
    selects_by_label=True,
    comes_in_sets=True,
    image_section_prefix=MAGIC.decode(),
    from_image_sections=_from_image_sections,
)
