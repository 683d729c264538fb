"""Shared libraries that need others."""

import struct

from . import hosts
from .raw import Strings, patch


def elf(sections, *needed, soname=None):
    """A 64-bit library whose dynamic table follows the rest of the file, with its names and program headers."""
    body, names = hosts.elf(sections), Strings()
    entries = [(1, names.add(name)) for name in needed] + ([(14, names.add(soname))] if soname else [])
    base, start, size = 0x10000, len(body), 16 * (len(entries) + 2)
    body += b"".join(struct.pack("<QQ", *each) for each in [*entries, (5, base + start + size), (0, 0)]) + names.data
    segments = struct.pack("<II6Q", 1, 4, 0, base, base, len(body), len(body), 8)
    segments += struct.pack("<II6Q", 2, 4, start, base + start, base + start, size, size, 8)
    return patch(patch(bytes(body), 32, "<Q", len(body)), 54, "<HH", 56, 2) + segments


def dll(sections, *needed, bits=64):
    """The import table is the first section, at address 0x1000."""
    table, names = b"", b""
    for name in needed:
        table += struct.pack("<12xI4x", 0x1000 + 20 * (len(needed) + 1) + len(names))
        names += name.encode() + b"\0"
    image = hosts.pe({".idata": table + bytes(20) + names, **sections}, bits=bits)
    return patch(image, 88 + (120 if bits == 64 else 104), "<II", 0x1000, len(table) + 20)
