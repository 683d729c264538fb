"""Sections of Windows files: PE images (DLLs, executables) and COFF objects.

Specification: https://learn.microsoft.com/en-us/windows/win32/debug/pe-format
"""

import struct

from gpubin.hosts.elf.read import string_at
from gpubin.hosts.interface import Dependencies, HostFormat, Section, file_name_at
from gpubin.io.limits import Meter
from gpubin.io.pieces import Edit, chunks, edited, overwrite
from gpubin.io.span import Span, text

_FILE_HEADER = struct.Struct("<HHIIIHH")
_BIG_HEADER = struct.Struct("<HHHHI16s16xIII")
_BIG_CLASS = bytes.fromhex("c7a1bad1eebaa94baf20faf66aa4dcb8")
_CHECKSUM_OFFSET = 64
_SECTION = struct.Struct("<8sIIII16x")
_IMPORT = struct.Struct("<12xI4x")
_MOST_IMPORTS = 4096
_IMPORTS, _CERTIFICATES = 1, 4
# x86, x86-64, ARM, ARM64, ARM64EC and ARM64X.
_MACHINES = {0x14C, 0x8664, 0x1C4, 0xAA64, 0xA641, 0xA64E}


def _file_header_offset(span: Span) -> int | None:
    """Where a PE image's file header is, or None if this is not one."""
    head = span.peek(64)
    if len(head) < 64 or not head.startswith(b"MZ"):
        return None
    offset: int = struct.unpack_from("<I", head, 60)[0]
    return offset + 4 if span.peek(4, offset) == b"PE\0\0" else None


def _is_coff(head: bytes, size: int) -> bool:
    """COFF has no magic number, so its header has to be believable."""
    if head[12:28] == _BIG_CLASS:
        return head.startswith(b"\0\0\xff\xff")
    if len(head) < _FILE_HEADER.size:
        return False
    machine, count, _, _, _, optional_size, _ = _FILE_HEADER.unpack_from(head)
    named = head[20:21] in (b".", b"/", b"_") or head[20:21].isalpha()
    return machine in _MACHINES and not optional_size and named and 0 < count * _SECTION.size <= size


def sections(span: Span, meter: Meter) -> list[Section]:
    image_header = _file_header_offset(span)
    if image_header is None and span.peek(16, 12) == _BIG_CLASS:
        *_, count, symbols_offset, symbol_count = span.unpack(_BIG_HEADER, 0, "COFF header")
        table_offset, symbol_size = _BIG_HEADER.size, 20
    else:
        start = image_header or 0
        _, count, _, symbols_offset, symbol_count, optional_size, _ = span.unpack(_FILE_HEADER, start, "COFF header")
        table_offset, symbol_size = start + _FILE_HEADER.size + optional_size, 18

    strings = None
    found = []
    table = span.read(table_offset, count * _SECTION.size, "section table")
    for name, virtual_size, _, size, offset in _SECTION.iter_unpack(table):
        name = name.rstrip(b"\0")
        if name.startswith(b"/") and name[1:].isdigit() and symbols_offset:
            strings = strings or _string_table(span, symbols_offset + symbol_count * symbol_size)
            name = string_at(strings, int(name[1:]))
            meter.spend(len(name))
        if image_header is not None and virtual_size:
            # An image pads its raw size to the file alignment.
            size = min(size, virtual_size)
        found.append(Section(text(name), offset, size if offset else 0))
    return found


def _string_table(span: Span, offset: int) -> bytes:
    size = int.from_bytes(span.read(offset, 4, "string table"), "little")
    return span.read(offset, size, "string table")


def dependencies(span: Span) -> Dependencies:
    """The DLLs that an image imports. Those that it loads with a delay may never be needed, and are left out."""
    optional = _optional_header(span)
    imports = int.from_bytes(_directory(optional, _IMPORTS)[:4], "little")
    if not imports:
        return Dependencies()
    count = span.unpack(_FILE_HEADER, _file_header_offset(span) or 0, "COFF header")[1]
    table = span.read(optional.start - span.start + optional.size, count * _SECTION.size, "section table")
    # The format allows an image 96 sections.
    ranges = [row[2:] for row in _SECTION.iter_unpack(table[: 96 * _SECTION.size])]

    def offset_of(address: int) -> int:
        for start, size, offset in ranges:
            if 0 <= address - start < size:
                return int(offset + address - start)
        raise span.damage(f"the import table refers to address {address:#x}, which lies in no section")

    first, needed = offset_of(imports), []
    for index in range(_MOST_IMPORTS):
        [name] = span.unpack(_IMPORT, first + index * _IMPORT.size, "import table")
        if not name:
            break
        needed.append(file_name_at(span, offset_of(name)))
    return Dependencies(needed=tuple(needed))


def _directory(optional: Span, number: int) -> bytes:
    """The address and size of a data directory. A 64-bit header is 16 bytes longer before them."""
    return optional.peek(8, (112 if optional.peek(2) == b"\x0b\x02" else 96) + 8 * number)


def _optional_header(span: Span) -> Span:
    start = _file_header_offset(span) or 0
    return span.sub(start + _FILE_HEADER.size, span.unpack(_FILE_HEADER, start, "COFF header")[5], "optional header")


def _with_checksum(span: Span, edits: list[Edit]) -> list[Edit]:
    """The edits to an image, and one more that keeps its checksum true."""
    optional = _optional_header(span)
    if optional.size < _CHECKSUM_OFFSET + 4:
        return edits
    place = optional.start - span.start + _CHECKSUM_OFFSET
    total = size = 0
    for chunk in chunks(edited(span, [*edits, overwrite(place, bytes(4))])):
        # Adding 16-bit words with an end-around carry gives the remainder by 65,535 of the bytes read as one number.
        total += int.from_bytes(chunk, "little") % 0xFFFF << 8 * (size % 2)
        size += len(chunk)
    return [*edits, overwrite(place, struct.pack("<I", ((total % 0xFFFF or 0xFFFF) + size) & 0xFFFFFFFF))]


def _lost_signature(span: Span) -> str:
    is_signed = any(_directory(_optional_header(span), _CERTIFICATES))
    return "its signature no longer holds" if is_signed else "any catalogue signature of it no longer holds"


IMAGE = HostFormat(
    name="pe",
    sniff=lambda span, head: head.startswith(b"MZ") and _file_header_offset(span) is not None,
    sections=sections,
    dependencies=dependencies,
    finish_edits=_with_checksum,
    cost_of_editing=_lost_signature,
)
OBJECT = HostFormat(name="coff", sniff=lambda span, head: _is_coff(head, span.size), sections=sections)
