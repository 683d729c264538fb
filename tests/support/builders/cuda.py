"""Cubins, PTX and fatbinaries."""

import struct
from typing import NamedTuple

from .hosts import NOBITS, STRTAB, SYMTAB, Section, elf, symbol
from .raw import Strings, compress, pad

MAGIC = struct.pack("<I", 0xBA55ED50)
PTX, CUBIN, LTOIR, RELOCATABLE_PTX, TILEIR, GROUP = 1, 2, 8, 64, 128, 256
CODEC_FLAGS = {"none": 0, "lz4": 0x2000, "zstd": 0x8000}
SUFFIX_FLAGS = {"": 0, "a": 0x100000, "f": 0x200000}
SCRAMBLED = 0x10000
INFO, COMPAT = 0x70000000, 0x70000086


class Function(NamedTuple):
    name: str | bytes = "add_one"
    registers: int | None = 10
    """The attribute record's count."""
    section_registers: int = 0
    """The count in the text section's `sh_info`."""
    shared: int = 1056
    stack: int | None = None
    params: tuple = ((0, 8), (8, 4))
    code: bytes = bytes(16)
    is_kernel: bool = True
    banks: tuple = ()
    """(bank, bytes) pairs."""
    records: bytes = b""
    """Further records for the function's own `.nv.info` section."""


def record(identifier, layout, *values):
    """An attribute record of format 4."""
    return struct.pack("<BBH" + layout, 4, identifier, struct.calcsize("<" + layout), *values)


def _own_records(function):
    total = max((offset + size for offset, size in function.params), default=0)
    records = [struct.pack("<BBH", 3, 0x19, total)] if function.params else []
    for ordinal, (offset, size) in reversed(list(enumerate(function.params))):
        identifier, word = (0x45, size) if total > 4096 else (0x17, size << 18 | 0x1F000)
        records.append(record(identifier, "IHHI", 0, ordinal, offset, word))
    return b"".join(records) + function.records


def cubin(sm=80, functions=None, *, layout=None, arch_specific=False, aliases=0, extra=()):
    """`layout` is `old` or `new`. `aliases` adds that many sections over one run of 2,000 equal records."""
    functions = [Function()] if functions is None else functions
    names, symbols, module, sections = Strings(), [bytes(24)], b"", []
    for index, function in enumerate(functions, 1):
        name = function.name if isinstance(function.name, bytes) else function.name.encode()
        text = 4 + len(sections)
        symbols.append(symbol(names.add(name), text, size=len(function.code), other=0x10 * function.is_kernel))
        info = function.section_registers << 24 | index
        sections.append(Section(b".text." + name, function.code, link=2, info=info, flags=6))
        sections.append(Section(b".nv.info." + name, _own_records(function), INFO, 2, text, 0x40))
        if function.shared:
            sections.append(Section(b".nv.shared." + name, b"", NOBITS, 0, text, 0x43, function.shared))
        for bank, size in function.banks:
            sections.append(Section(b".nv.constant%d." % bank + name, bytes(size), info=text, flags=0x42))
        for identifier, value in ((0x2F, function.registers), (0x12, function.stack)):
            if value is not None:
                module += record(identifier, "II", index, value)
    if aliases:
        sections += [Section(".nv.info", module * 2000, INFO, 2, alias=n > 0) for n in range(aliases)]
    if (layout or ("new" if sm >= 100 else "old")) == "new":
        header = {"osabi": 0x41, "abi": 8, "flags": sm << 8 | 2}
        sections.append(Section(".nv.compat", struct.pack("<BBH", 2, 0x09, arch_specific), COMPAT, flags=0))
    else:
        header = {"osabi": 0x33, "abi": 7, "flags": sm << 16 | 0x500 | 0x800 * arch_specific | sm}
    tables = [
        Section(".strtab", bytes(names.data), STRTAB, flags=0),
        Section(".symtab", b"".join(symbols), SYMTAB, link=1, info=1, flags=0),
        Section(".nv.info", module, INFO, link=2, flags=0),
    ]
    return elf([*tables, *sections, *extra], machine=190, type=2, **header)


def ptx(target="sm_80", body=None):
    if body is None:
        body = (
            ".visible .entry add_one(\n\t.param .u64 output,\n\t.param .u32 value\n)\n{\n"
            "\t.reg .b32 %r<9>;\n\t.reg .b64 %rd<5>;\n\t.shared .align 4 .b8 scratch[32];\n\tret;\n}\n"
        )
    return f".version 8.8\n.target {target}\n.address_size 64\n{body}".encode()


def _header(kind, size, padded, compressed, sm, flags, decoded, version=0x0101, options=0):
    code_version = (8, 8) if kind in (PTX, RELOCATABLE_PTX) else (7, 1)
    fields = (kind, version, size, padded, compressed, options, *code_version, sm, 0, 0, 0x11 | flags, 0, decoded)
    return struct.pack("<HHIQIIHHIIIQQQ", *fields)


def entry(payload=None, sm=80, codec="none", *, kind=CUBIN, suffix="", flags=0, version=0x0101, **false):
    """One entry, by default of a cubin. `stored=` and `decoded=` replace the true stream and decoded size."""
    if payload is None:
        payload = ptx(f"sm_{sm}{suffix}") if kind in (PTX, RELOCATABLE_PTX) else cubin(sm, arch_specific=suffix == "a")
    if kind in (PTX, RELOCATABLE_PTX):
        payload += b"\0"
    stored = false["stored"] if "stored" in false else compress(payload, codec)
    compressed, decoded = (0, 0) if codec == "none" else (len(stored), false.get("decoded", len(payload)))
    flags |= CODEC_FLAGS[codec] | SUFFIX_FLAGS[suffix]
    stored = pad(stored, 8)
    return _header(kind, 64, len(stored), compressed, sm, flags, decoded, version) + stored


def group(members, codec="zstd"):
    """A kind-256 entry of (cubin, SM, suffix) members that share one stream."""
    table = payload = b""
    for code, sm, suffix in members:
        table += _header(CUBIN, len(payload), len(code), 0, sm, SUFFIX_FLAGS[suffix], 0)
        payload += code
    table = struct.pack("<II", len(members), 8 + len(table)) + table
    stored = compress(payload, codec)
    compressed, decoded = (0, 0) if codec == "none" else (len(stored), len(payload))
    stored = pad(stored, 8)
    return _header(GROUP, 64 + len(table), len(stored), compressed, 0, CODEC_FLAGS[codec], decoded, options=64) + (
        table + stored
    )


def fatbin(*entries):
    """A fatbinary; without arguments, of one plain sm_80 cubin."""
    body = b"".join(entries or [entry()])
    return MAGIC + struct.pack("<HHQ", 1, 16, len(body)) + body


def library(*sms, codec="zstd"):
    """A shared library with one fatbinary that holds a cubin for each SM number."""
    return elf({".text": b"\xc3" * 32, ".nv_fatbin": fatbin(*(entry(sm=sm, codec=codec) for sm in sms))})
