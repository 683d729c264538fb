"""Finding every reference into a section of an ELF file, and updating it for containers that move.

Anything that points into the section other than at a container's first byte, or that cannot be updated, ends the
attempt with `NotProvedError`.
"""

import struct
from collections.abc import Collection, Iterator

from msgspec import Struct

from gpubin.hosts.elf import read as elf
from gpubin.hosts.elf.edit import instructions
from gpubin.hosts.elf.edit.draft import NotProvedError
from gpubin.hosts.slots import Packed
from gpubin.io.pieces import Edit, overwrite

_WORD = struct.Struct("<Q")
_SHT_RELR = 19
# Relocation tables in encodings that are not read here: REL, CREL, and Android's packed forms.
_OTHER_RELOCATIONS = (elf.SHT_REL, 0x40000014, 0x60000001, 0x60000002, 0x6FFFFF00)
# For each machine, the relocation types that store base + addend, symbol + addend, and a symbol's address in the GOT.
_TYPES = {instructions.X86_64: (8, 1, 6), instructions.AARCH64: (1027, 257, 1025)}
_UNWIND_TABLES = (b".eh_frame", b".eh_frame_hdr")
# The loader's string, hash and version tables.
_LOADER_TABLES = (3, 5, 0x6FFFFFF6, 0x6FFFFFFD, 0x6FFFFFFE, 0x6FFFFFFF)
# Sections whose small numbers can look like an address.
_NOT_PROGRAM_DATA = (elf.SHT_NOBITS, elf.SHT_DYNSYM, elf.SHT_RELA, elf.SHT_NOTE, *_LOADER_TABLES)


class Pointers(Struct, frozen=True, kw_only=True):
    """What the caller knows of pointers that have no relocation."""

    absent: Collection[int]
    """The offsets of sections that hold none."""
    marks: Collection[bytes]
    """Magic numbers of four bytes. The word eight bytes after one is surely a pointer."""


class References:
    def __init__(self, file: elf.Elf, index: int, layout: Packed, address: int, pointers: Pointers) -> None:
        """`address` is where the section will be."""
        self._elf, self._index, self._layout, self._pointers = file, index, layout, pointers
        self._sections, self._segments = file.section_headers(), file.segments()
        self._linked = file.header.e_type != elf.ET_REL
        self._base, self._new_base = (self._sections[index].sh_addr, address) if self._linked else (0, 0)
        self._size = self._sections[index].sh_size
        self._edits: dict[int, bytes] = {}

    def edits(self) -> list[Edit]:
        tables = (elf.SHT_SYMTAB, elf.SHT_DYNSYM)
        inside = {index: self._symbols(row) for index, row in enumerate(self._sections) if row.sh_type in tables}
        for section in self._sections:
            if section.sh_type == elf.SHT_RELA and section.sh_size:
                if section.sh_info == self._index:
                    raise NotProvedError("the section has relocations of its own")
                self._relocations(section, inside.get(section.sh_link, {}))
            elif section.sh_type == _SHT_RELR:
                self._packed_relocations(section)
            elif section.sh_type in _OTHER_RELOCATIONS and section.sh_size:
                raise NotProvedError("it has relocations in a form that gpubin does not read")
        moves = self._layout.moves.items()
        moved = [self._base + old for old, new in moves if self._base + old != self._new_base + new]
        if self._linked and moved:
            if address := instructions.find(self._elf, self._sections, moved, self._base):
                raise NotProvedError(f"code at {address:#x} refers to a container directly")
            if self._elf.header.e_type == elf.ET_EXEC:
                self._absolute_pointers(moved)
        return [overwrite(offset, data) for offset, data in self._edits.items()]

    def _holds(self, address: int) -> bool:
        return 0 <= address - self._base < self._size

    def _new(self, address: int, what: str) -> int:
        offset = address - self._base
        if offset and offset not in self._layout.moves:
            raise NotProvedError(f"{what} points into the middle of a container, at {address:#x}")
        return self._new_base + self._layout.moves.get(offset, 0)

    def _symbols(self, table: elf.SectionHeader) -> dict[int, int]:
        """Update the symbols in the section, and return their old values by symbol index."""
        found = {}
        if self._index >= 0xFF00:
            raise NotProvedError("it has too many sections")
        for number, (*_, section, value, size) in enumerate(self._elf.symbols(table.sh_offset, table.sh_size)):
            if section != self._index:
                continue
            found[number], offset = value, value - self._base
            # A label may also mark the end of the section, or of a container.
            new = self._new_base + self._layout.size if offset == self._size else self._new(value, "a symbol")
            new_size = self._new_size(offset, size)
            self._edits[table.sh_offset + number * elf.SYMBOL64.size + 8] = struct.pack("<QQ", new, new_size)
        return found

    def _new_size(self, offset: int, size: int) -> int:
        """A symbol that covered the section, or its container, still does."""
        if size == self._size:
            return self._layout.size
        container = self._layout.sizes.get(offset, 0)
        return container if size >= self._layout.old_sizes.get(offset, 0) else min(size, container)

    def _relocations(self, table: elf.SectionHeader, symbols: dict[int, int]) -> None:
        relative, absolute, got = _TYPES[self._elf.header.e_machine]
        low, high = self._base, self._base + self._size if self._linked else 0
        for number, (place, kind, symbol, addend) in enumerate(self._elf.rows(elf.RELA64, table, "relocations")):
            if low <= place < high and table.is_loaded:
                raise NotProvedError("the section has relocations of its own")
            if kind == relative and low <= addend < high:
                old = addend
                new = new_addend = self._new(addend, "a relocation")
            elif symbol in symbols:
                value = symbols[symbol]
                if not self._holds(value) or (kind not in (absolute, got) and -8 <= addend <= 0):
                    # Relative to the code, and aimed at the symbol itself, which has been updated.
                    continue
                if kind not in (absolute, got):
                    raise NotProvedError(f"a relocation of type {kind} points into the section")
                old, new = value + addend, self._new(value + addend, "a relocation")
                new_addend = new - self._new(value, "a symbol")
            else:
                continue
            self._edits[table.sh_offset + number * elf.RELA64.size + 16] = struct.pack("<q", new_addend)
            # Some linkers also store the value in place, and tools read it there.
            offset = elf.offset_of(place, self._segments, _WORD.size) if self._linked else None
            if offset is not None and self._word_at(offset) == old:
                self._edits[offset] = _WORD.pack(new)

    def _packed_relocations(self, table: elf.SectionHeader) -> None:
        for place in _relr_places(self._elf, table):
            offset = elf.offset_of(place, self._segments, _WORD.size)
            if offset is None or self._holds(place):
                raise NotProvedError("a packed relocation is in an unexpected place")
            if self._holds(value := self._word_at(offset)):
                self._edits[offset] = _WORD.pack(self._new(value, "a relocation"))

    def _absolute_pointers(self, moved: list[int]) -> None:
        """A fixed-address executable has pointers with no relocation. Only the marked ones are surely pointers."""
        names = self._elf.section_names()
        for section in self._sections:
            if section.sh_offset in self._pointers.absent or elf.string_at(names, section.sh_name) in _UNWIND_TABLES:
                continue
            if not section.is_loaded or section.sh_type in _NOT_PROGRAM_DATA:
                continue
            data = self._elf.span.read(section.sh_offset, section.sh_size, "section")
            for address in moved:
                position = -1
                while (position := data.find(_WORD.pack(address)[:4], position + 1)) >= 0:
                    if position < 8 or data[position - 8 : position - 4] not in self._pointers.marks:
                        raise NotProvedError(f"the word at {section.sh_addr + position:#x} may point at a container")
                    self._edits[section.sh_offset + position] = _WORD.pack(self._new(address, "a wrapper"))

    def _word_at(self, offset: int) -> int:
        return int(self._elf.span.unpack(_WORD, offset, "pointer")[0])


def _relr_places(file: elf.Elf, table: elf.SectionHeader) -> Iterator[int]:
    """An even word is an address. An odd one is a bitmap of the 63 words that follow the last."""
    following = 0
    for (word,) in file.rows(_WORD, table, "relocations"):
        if word & 1:
            yield from (following + 8 * bit for bit in range(63) if word >> bit + 1 & 1)
            following += 8 * 63
        else:
            yield word
            following = word + 8
