"""Finding every reference into a section of an ELF file, and updating it for containers that move.

Anything that points into the section other than at a container's first byte, or that cannot be updated, ends the
attempt with `NotProvedError`. So does machine code that takes a container's address relative to itself, which leaves no
relocation. The code is searched, not disassembled. A false hit costs the saving on disk, or keeps a section from
growing.
"""

import bisect
import itertools
import re
import struct
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from gpubin.hosts.elf import read as elf
from gpubin.hosts.elf.edit.draft import NotProvedError
from gpubin.hosts.slots import Packed
from gpubin.io.pieces import Edit, overwrite

if TYPE_CHECKING:
    from numpy.typing import NDArray

X86_64, AARCH64 = 62, 183
_WORD = struct.Struct("<Q")
_SHT_RELR = 19
# Relocation tables in encodings that are not read here: REL, CREL, and Android's packed forms.
_OTHER_RELOCATIONS = (elf.SHT_REL, 0x40000014, 0x60000001, 0x60000002, 0x6FFFFF00)
# For each machine, the relocation types that store base + addend, symbol + addend, and a symbol's address in the GOT.
_TYPES = {X86_64: (8, 1, 6), AARCH64: (1027, 257, 1025)}
_UNWIND_TABLES = (b".eh_frame", b".eh_frame_hdr")
# The loader's string, hash and version tables.
_LOADER_TABLES = (3, 5, 0x6FFFFFF6, 0x6FFFFFFD, 0x6FFFFFFE, 0x6FFFFFFF)
# Sections whose small numbers can look like an address.
_NOT_PROGRAM_DATA = (elf.SHT_NOBITS, elf.SHT_DYNSYM, elf.SHT_RELA, elf.SHT_NOTE, *_LOADER_TABLES)

_SHT_DYNAMIC, _DT_PLTGOT = 6, 3
_WINDOW = 4 << 20
# Compilers fold a small offset, such as that of the first entry, into the address.
_REACH = 256
# lea, mov and movzx with a RIP-relative operand.
_X86 = re.compile(rb"(?s)[\x8d\x8b\xb6\xb7][\x05\x0d\x15\x1d\x25\x2d\x35\x3d](?=....)")
# Reads that a compiler folds into another instruction: cmp with a constant, cmp with a register, and SSE loads.
_X86_COMPARE = re.compile(rb"(?s)[\x80\x81\x83]\x3d(?=....)")
_X86_READ = re.compile(rb"(?s)(?:[\x38-\x3b]|\x0f[\x10\x28\x6f\xbe\xbf])[\x05\x0d\x15\x1d\x25\x2d\x35\x3d](?=....)")
# movabs of a small number. The medium and large code models reach data by its distance from the GOT.
_X86_FAR = re.compile(rb"(?s)[\x48\x49][\xb8-\xbf](?=....(?:\0\0\0\0|\xff\xff\xff\xff))")
# The top byte of adr and adrp.
_ARM = re.compile(rb"[\x10\x30\x50\x70\x90\xb0\xd0\xf0]")
# How many bytes of code may lie between an adrp and the instruction that completes its address.
_ARM_LOOKAHEAD = 1024
_INT = struct.Struct("<i")

# An instruction's address, and the lowest and highest address at which a container that it uses could start.
Use = tuple[int, int, int]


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
        inside = {at: self._symbols(row) for at, row in enumerate(self._sections) if row.sh_type in elf.SYMBOL_TABLES}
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
            if address := _direct_use(self._elf, self._sections, moved, self._base):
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
        for number, (*_, section, value, size) in enumerate(self._elf.symbols(table)):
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
            data = self._elf.contents(section, "section").read()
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


def _x86_suspects(code: bytes, base: int, got: int | None, starts: Sequence[int]) -> list[int]:
    """Where four bytes follow an operand byte, and as a distance lead near a container.

    Matching the patterns only there is some 15 times faster than over all the code.
    """
    import numpy as np

    if len(code) < 5:
        return []
    before = np.frombuffer(code, np.uint8, len(code) - 4)
    distances = np.ndarray((len(code) - 4,), "<i4", code, offset=1, strides=(1,))
    # Addresses are kept relative to the code, so that they fit the array's integers.
    wanted = np.array([*(start - base for start in starts if abs(start - base) < 1 << 40), 1 << 62])

    def near(places: "NDArray[np.intp]", origins: "NDArray[np.intp] | int") -> list[int]:
        targets = distances[places].astype(np.int64) + origins
        found: list[int] = (places[wanted[np.searchsorted(wanted, targets - _REACH)] <= targets + 4] + 1).tolist()
        return found

    relative = np.flatnonzero(before & 0xC7 == 5)
    if got is None:
        return near(relative, relative + 5)
    far = np.flatnonzero(before & 0xF8 == 0xB8)
    # A distance of 2 GiB or more does not show in four bytes, so then every such instruction is suspect.
    if abs(got - base) >> 40 or any(abs(start - got) >> 31 for start in (starts[0], starts[-1])):
        return near(relative, relative + 5) + [int(place) + 1 for place in far]
    return near(relative, relative + 5) + near(far, got - base)


def _x86_uses(code: bytes, base: int, got: int | None, floor: int, starts: Sequence[int]) -> Iterator[Use]:
    for place in _x86_suspects(code, base, got, starts):
        yield from _x86_uses_between(code, max(place - 3, 0), place + 8, base, got)


def _x86_uses_between(code: bytes, first: int, last: int, base: int, got: int | None) -> Iterator[Use]:
    for match in itertools.chain(*(form.finditer(code, first, last) for form in (_X86, _X86_COMPARE, _X86_READ))):
        start, end = match.span()
        # The distance is from the end of the instruction, which is after any constant.
        constant = {0x80: 1, 0x83: 1, 0x81: 2 if code[start - 1] == 0x66 else 4}.get(code[start], 0)
        target = base + end + 4 + constant + _INT.unpack_from(code, end)[0]
        # Only 64-bit forms are rare enough among other bytes to be given a reach. A read is of the header's size field.
        reach = 0 if code[start - 1] not in b"\x48\x4c" else _REACH if code[start] == 0x8D else 8
        yield base + start, target - reach, target
    if got is not None:
        for match in _X86_FAR.finditer(code, first, last):
            target = got + int.from_bytes(code[match.end() : match.end() + 8], "little", signed=True)
            yield base + match.start(), target, target


def _arm_uses(code: bytes, base: int, got: int | None, floor: int, starts: Sequence[int]) -> Iterator[Use]:
    for match in _ARM.finditer(code[3::4]):
        address, (word,) = base + 4 * match.start(), _INT.unpack_from(code, 4 * match.start())
        distance = (word >> 3 & 0x1FFFFC | word >> 29 & 3) - (word >> 2 & 0x200000)
        if word < 0:
            page = (address & ~0xFFF) + (distance << 12)
            # The section's first page also holds the end of other data, which code has every reason to address.
            if page < floor <= page + 0xFFF and (offsets := _arm_page_offsets(code, 4 * match.start() + 4, word & 31)):
                yield from ((address, page + offset - _REACH, page + offset) for offset in offsets)
            else:
                yield address, page - _REACH, page + 0xFFF
        else:
            yield address, address + distance - _REACH, address + distance


def _arm_page_offsets(code: bytes, start: int, register: int) -> list[int]:
    """What the instructions after an adrp add to the page in its register, until that is seen to hold another value."""
    offsets = []
    for position in range(start, min(start + _ARM_LOOKAHEAD, len(code) - 3), 4):
        (word,) = _INT.unpack_from(code, position)
        is_add, is_access = word >> 22 & 0x3FF == 0x244, word & 0x3B000000 == 0x39000000
        is_vector, is_adrp = word >> 26 & 1, word & 0x9F000000 == 0x90000000
        if (is_add or is_access) and word >> 5 & 31 == register:
            scale = 0 if is_add else 4 if is_vector and word >> 23 & 1 else word >> 30 & 3
            offsets.append((word >> 10 & 0xFFF) << scale)
        is_load = is_access and not is_vector and word >> 22 & 3
        if (is_add or is_load or is_adrp) and word & 31 == register:
            break
    return offsets


_SCANNERS = {X86_64: _x86_uses, AARCH64: _arm_uses}


def _direct_use(file: elf.Elf, sections: list[elf.SectionHeader], addresses: list[int], floor: int) -> int | None:
    """The address of an instruction that may refer to one of these containers, whose section starts at `floor`."""
    starts, uses = sorted(addresses), _SCANNERS[file.header.e_machine]
    dynamic = next((section for section in sections if section.sh_type == _SHT_DYNAMIC), None)
    tags = file.rows(elf.DYNAMIC64, dynamic, "dynamic section") if dynamic else ()
    got = next((value for tag, value in tags if tag == _DT_PLTGOT), None)
    for section in sections:
        if not section.sh_flags & elf.SHF_EXECINSTR or section.sh_type == elf.SHT_NOBITS:
            continue
        code = file.contents(section, "code section")
        for offset in range(0, code.size, _WINDOW):
            window = code.peek(_WINDOW + 16, offset)
            for address, lowest, highest in uses(window, section.sh_addr + offset, got, floor, starts):
                if lowest <= starts[-1] and starts[bisect.bisect_left(starts, lowest)] <= highest:
                    return address
    return None
