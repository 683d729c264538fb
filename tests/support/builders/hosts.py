"""ELF, PE, COFF, ar and zip files."""

import io
import struct
import zipfile
from typing import NamedTuple

from .raw import Strings, pad

SYMTAB, STRTAB, NOTE, NOBITS = 2, 3, 7, 8


class Section(NamedTuple):
    name: str | bytes
    data: bytes = b""
    type: int = 1
    link: int = 0
    info: int = 0
    flags: int = 2
    size: int | None = None
    """The size to declare, when it is not that of `data`."""
    alias: bool = False
    """Point at the previous section's bytes."""


def elf(sections, *, bits=64, order="<", machine=62, type=3, osabi=0, abi=0, flags=0, table=True, extended=False):
    """`sections`, a list or a name-to-bytes dict, are numbered from 1. `extended` keeps the count in section 0."""
    if isinstance(sections, dict):
        sections = [Section(name, data) for name, data in sections.items()]
    word = "Q" if bits == 64 else "I"
    header = struct.Struct(f"{order}4sBBBBB7xHHI3{word}I6H")
    entry = struct.Struct(f"{order}II4{word}II2{word}")
    names = Strings()
    name_offsets = [names.add(name) for name in [*(section.name for section in sections), ".shstrtab"]]
    sections = [*sections, Section(".shstrtab", bytes(names.data), STRTAB, flags=0)]
    count, names_index = len(sections) + 1, len(sections)
    entries = [entry.pack(0, 0, 0, 0, 0, count, names_index, 0, 0, 0) if extended else bytes(entry.size)]
    body = bytearray(64)
    for name, section in zip(name_offsets, sections, strict=True):
        if not section.alias:
            offset = len(body)
            body += pad(section.data, 8)
        size = len(section.data) if section.size is None else section.size
        width = 24 if section.type == SYMTAB else 0
        entries.append(
            entry.pack(name, section.type, section.flags, 0, offset, size, section.link, section.info, 4, width)
        )
    table_offset = len(body)
    if not table:
        table_offset, count, names_index, entries = 0, 0, 0, []
    elif extended:
        count, names_index = 0, 0xFFFF
    ident = (b"\x7fELF", bits // 32, 1 if order == "<" else 2, 1, osabi, abi)
    sizes = (header.size, 0, 0, entry.size, count, names_index)
    header.pack_into(body, 0, *ident, type, machine, 1, 0, 0, table_offset, flags, *sizes)
    return bytes(body) + b"".join(entries)


def symbol(name_offset, section, *, size=0, value=0, info=0x12, other=0):
    """An ELF64 symbol; a global function by default."""
    return struct.pack("<IBBHQQ", name_offset, info, other, section, value, size)


def pe(sections, *, bits=64, fill=b"\0"):
    """A DLL. Names are cut to 8 bytes, and raw data is padded with `fill` beyond the virtual size."""
    optional = struct.pack("<H30xII", 0x20B if bits == 64 else 0x10B, 0x1000, 512).ljust(112 + 2 * bits, b"\0")
    machine = 0x8664 if bits == 64 else 0x14C
    head = b"MZ".ljust(60, b"\0") + struct.pack("<I", 64) + b"PE\0\0"
    head += struct.pack("<HHIIIHH", machine, len(sections), 0, 0, 0, len(optional), 0x2022) + optional
    start = len(pad(head + bytes(40 * len(sections)), 512))
    body, address = b"", 0x1000
    for name, data in sections.items():
        raw = pad(data, 512, fill)
        head += struct.pack("<8sIIII12xI", name.encode(), len(data), address, len(raw), start + len(body), 0x40000040)
        body += raw
        address += len(pad(raw, 0x1000))
    return pad(head, 512) + body


def coff(sections):
    """An x86-64 object file. Names over 8 bytes go through the string table."""
    start = 20 + 40 * len(sections)
    table = body = strings = b""
    for name, data in sections.items():
        field = name.encode()
        if len(field) > 8:
            field, strings = b"/%d" % (4 + len(strings)), strings + field + b"\0"
        table += struct.pack("<8sIIII12xI", field, 0, 0, len(data), start + len(body), 0x40000040)
        body += data
    head = struct.pack("<HHIIIHH", 0x8664, len(sections), 0, start + len(body), 1, 0, 0)
    feature_symbol = struct.pack("<8sIhHBB", b"@feat.00", 0, -1, 0, 3, 0)
    return head + table + body + feature_symbol + struct.pack("<I", 4 + len(strings)) + strings


def _items(members):
    return list(members.items() if isinstance(members, dict) else members)


def _ar_member(name, data):
    return pad(b"%-16s%-12d%-6d%-6d%-8d%-10d`\n" % (name, 0, 0, 0, 644, len(data)) + data, 2, b"\n")


def ar(members, style="gnu"):
    """An archive in the `gnu`, `bsd` or `windows` style, each with its own symbol index and long names."""
    body = long_names = b""
    for name, data in _items(members):
        field = name if isinstance(name, bytes) else name.encode()
        if style == "bsd":
            if len(field) > 16 or b" " in field:
                field = pad(field, 4)
                field, data = b"#1/%d" % len(field), field + data
        elif len(field) > 15 or b"/" in field:
            ending = b"\0" if style == "windows" else b"/\n"
            field, long_names = b"/%d" % len(long_names), long_names + field + ending
        else:
            field += b"/"
        body += _ar_member(field, data)
    index = {"gnu": [(b"/", 4)], "windows": [(b"/", 4), (b"/", 8)], "bsd": [(b"__.SYMDEF", 8)]}[style]
    head = b"".join(_ar_member(name, bytes(size)) for name, size in index)
    return b"!<arch>\n" + head + (_ar_member(b"//", long_names) if long_names else b"") + body


def zipped(members, method=zipfile.ZIP_DEFLATED, *, zip64=False):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in _items(members):
            info = zipfile.ZipInfo(name)
            info.compress_type = method
            with archive.open(info, "w", force_zip64=zip64) as member:
                member.write(data)
    return buffer.getvalue()


def wheel(members):
    """The bytes of `demo-1.0-py3-none-any.whl`, without a RECORD."""
    metadata = {
        "demo-1.0.dist-info/METADATA": b"Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n",
        "demo-1.0.dist-info/WHEEL": b"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-any\n",
    }
    return zipped({**members, **metadata})
