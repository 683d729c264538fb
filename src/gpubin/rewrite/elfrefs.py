"""Finding every reference into a section of an ELF file, and updating it for containers that move.

Anything that points into the section other than at a container's first byte, or that cannot be updated, ends the
attempt with `NotProvedError`.
"""

import struct
from collections.abc import Iterator

from gpubin.hosts.elf import (
    ET_REL,
    PT_LOAD,
    SHF_ALLOC,
    SHT_DYNSYM,
    SHT_NOBITS,
    SHT_NOTE,
    SHT_REL,
    SHT_RELA,
    SHT_SYMTAB,
    SYMBOL64,
    Elf,
    SectionHeader,
    string_at,
)
from gpubin.io.pieces import Edit, overwrite
from gpubin.rewrite import coderefs
from gpubin.rewrite.elfdraft import Draft
from gpubin.rewrite.packing import NotProvedError, Packed

_RELA = struct.Struct("<QIIq")
_WORD = struct.Struct("<Q")
_SHT_RELR = 19
# Relocation tables in encodings that are not read here: REL, CREL, and Android's packed forms.
_OTHER_RELOCATIONS = (SHT_REL, 0x40000014, 0x60000001, 0x60000002, 0x6FFFFF00)
# For each machine, the relocation types that store base + addend, symbol + addend, and a symbol's address in the GOT.
_TYPES = {coderefs.X86_64: (8, 1, 6), coderefs.AARCH64: (1027, 257, 1025)}
_WRAPPER_MAGICS = (b"\xb1\x43\x62\x46", b"FPIH")
_WRAPPER = struct.Struct("<4sIQ8x")
_ET_EXEC, _DEVICE_LINK = 2, 2
_UNWIND_TABLES = (b".eh_frame", b".eh_frame_hdr")
# Sections whose small numbers can look like an address. The last six are the loader's string, hash and version tables.
_NOT_PROGRAM_DATA = (SHT_NOBITS, SHT_DYNSYM, SHT_RELA, SHT_NOTE, 3, 5, 0x6FFFFFF6, 0x6FFFFFFD, 0x6FFFFFFE, 0x6FFFFFFF)


def require_known_machine(elf: Elf) -> None:
    if not elf.wide or elf.header.ei_data != 1 or elf.header.e_machine not in _TYPES:
        raise NotProvedError("only 64-bit x86 and Arm files are rearranged")


def device_links(elf: Elf) -> set[int] | None:
    """The offset of each container that a linked file's wrappers mark as a device link. None if one is not known."""
    sections, names = elf.section_headers(), elf.section_names()
    places = [
        (section.sh_addr + _WRAPPER.size * number + 8, pointer)
        for section in sections
        if string_at(names, section.sh_name) == b".nvFatBinSegment"
        for data in [elf.span.read(section.sh_offset, section.sh_size - section.sh_size % _WRAPPER.size, "wrappers")]
        for number, (magic, version, pointer) in enumerate(_WRAPPER.iter_unpack(data))
        if magic == _WRAPPER_MAGICS[0] and version == _DEVICE_LINK
    ]
    pointers = dict(places)
    # Some linkers store a pointer only in its relocation.
    for table in (section for section in sections if section.sh_type == SHT_RELA and section.sh_flags & SHF_ALLOC):
        if not all(pointers.values()):
            data = elf.span.read(table.sh_offset, table.sh_size - table.sh_size % _RELA.size, "relocations")
            pointers |= {
                place: addend
                for place, _, symbol, addend in _RELA.iter_unpack(data)
                if place in pointers and not symbol
            }
    loads = [segment for segment in elf.segments() if segment.p_type == PT_LOAD]
    offsets = {
        pointer: each.p_offset + pointer - each.p_vaddr
        for pointer in pointers.values()
        for each in loads
        if 0 <= pointer - each.p_vaddr < each.p_filesz
    }
    return set(offsets.values()) if pointers and offsets.keys() == set(pointers.values()) else None


class References:
    def __init__(self, draft: Draft, index: int, layout: Packed, address: int) -> None:
        """`address` is where the section will be."""
        elf, sections = draft.elf, draft.elf.section_headers()
        require_known_machine(elf)
        self._gpu_offsets = draft.gpu_offsets
        self._elf, self._sections, self._index, self._layout = elf, sections, index, layout
        self._linked = elf.header.e_type != ET_REL
        self._base = sections[index].sh_addr if self._linked else 0
        self._new_base = address if self._linked else 0
        self._size = sections[index].sh_size
        self._loads = [segment for segment in elf.segments() if segment.p_type == PT_LOAD]
        self._edits: dict[int, bytes] = {}

    def edits(self) -> list[Edit]:
        tables = (SHT_SYMTAB, SHT_DYNSYM)
        inside = {index: self._symbols(each) for index, each in enumerate(self._sections) if each.sh_type in tables}
        for section in self._sections:
            if section.sh_type == SHT_RELA and section.sh_size:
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
            if address := coderefs.find(self._elf, self._sections, moved, self._base):
                raise NotProvedError(f"code at {address:#x} refers to a container directly")
            if self._elf.header.e_type == _ET_EXEC:
                self._absolute_pointers(moved)
        return [overwrite(offset, data) for offset, data in self._edits.items()]

    def _holds(self, address: int) -> bool:
        return 0 <= address - self._base < self._size

    def _new(self, address: int, what: str) -> int:
        offset = address - self._base
        if offset and offset not in self._layout.moves:
            raise NotProvedError(f"{what} points into the middle of a container, at {address:#x}")
        return self._new_base + self._layout.moves.get(offset, 0)

    def _symbols(self, table: SectionHeader) -> dict[int, int]:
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
            self._edits[table.sh_offset + number * SYMBOL64.size + 8] = struct.pack("<QQ", new, new_size)
        return found

    def _new_size(self, offset: int, size: int) -> int:
        """A symbol that covered the section, or its container, still does."""
        if size == self._size:
            return self._layout.size
        container = self._layout.sizes.get(offset, 0)
        return container if size >= self._layout.old_sizes.get(offset, 0) else min(size, container)

    def _relocations(self, table: SectionHeader, symbols: dict[int, int]) -> None:
        relative, absolute, got = _TYPES[self._elf.header.e_machine]
        data = self._elf.span.read(table.sh_offset, table.sh_size - table.sh_size % _RELA.size, "relocations")
        low, high = self._base, self._base + self._size if self._linked else 0
        for number, (place, kind, symbol, addend) in enumerate(_RELA.iter_unpack(data)):
            if low <= place < high and table.sh_flags & SHF_ALLOC:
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
            self._edits[table.sh_offset + number * _RELA.size + 16] = struct.pack("<q", new_addend)
            # Some linkers also store the value in place, and tools read it there.
            if self._linked and (offset := self._offset_of(place)) is not None and self._word_at(offset) == old:
                self._edits[offset] = _WORD.pack(new)

    def _packed_relocations(self, table: SectionHeader) -> None:
        for place in _relr_places(
            self._elf.span.read(table.sh_offset, table.sh_size - table.sh_size % 8, "relocations")
        ):
            offset = self._offset_of(place)
            if offset is None or self._holds(place):
                raise NotProvedError("a packed relocation is in an unexpected place")
            if self._holds(value := self._word_at(offset)):
                self._edits[offset] = _WORD.pack(self._new(value, "a relocation"))

    def _absolute_pointers(self, moved: list[int]) -> None:
        """A fixed-address executable has pointers with no relocation. Only those in wrappers are surely pointers."""
        names = self._elf.section_names()
        for section in self._sections:
            if section.sh_offset in self._gpu_offsets or string_at(names, section.sh_name) in _UNWIND_TABLES:
                continue
            if not section.sh_flags & SHF_ALLOC or section.sh_type in _NOT_PROGRAM_DATA:
                continue
            data = self._elf.span.read(section.sh_offset, section.sh_size, "section")
            for address in moved:
                position = -1
                while (position := data.find(_WORD.pack(address)[:4], position + 1)) >= 0:
                    if position < 8 or data[position - 8 : position - 4] not in _WRAPPER_MAGICS:
                        raise NotProvedError(f"the word at {section.sh_addr + position:#x} may point at a container")
                    self._edits[section.sh_offset + position] = _WORD.pack(self._new(address, "a wrapper"))

    def _offset_of(self, address: int) -> int | None:
        for segment in self._loads:
            if 0 <= address - segment.p_vaddr <= segment.p_filesz - _WORD.size:
                return segment.p_offset + address - segment.p_vaddr
        return None

    def _word_at(self, offset: int) -> int:
        return int(self._elf.span.unpack(_WORD, offset, "pointer")[0])


def _relr_places(table: bytes) -> Iterator[int]:
    """An even word is an address. An odd one is a bitmap of the 63 words that follow the last."""
    following = 0
    for (word,) in _WORD.iter_unpack(table):
        if word & 1:
            yield from (following + 8 * bit for bit in range(63) if word >> bit + 1 & 1)
            following += 8 * 63
        else:
            yield word
            following = word + 8
