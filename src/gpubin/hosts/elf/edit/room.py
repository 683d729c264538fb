"""Making room for one more program header in a linked ELF file.

The table cannot move, because GNU strip and older kernels expect it where it is. So it grows over the sections that
follow it, and those move. Linkers put the loader's own tables there, which only headers and dynamic tags point at.
"""

import struct

from msgspec import Struct

from gpubin.hosts.elf import read as elf
from gpubin.hosts.elf.edit.draft import Draft, NotProvedError
from gpubin.io.pieces import overwrite

_WORD = struct.Struct("<Q")
# HASH, STRTAB, SYMTAB, RELA, JMPREL, RELR, GNU_HASH, VERSYM, VERDEF and VERNEED.
_TABLE_TAGS = (4, 5, 6, 7, 23, 36, 0x6FFFFEF5, 0x6FFFFFF0, 0x6FFFFFFC, 0x6FFFFFFE)
# DT_RELA and DT_JMPREL can describe one run of relocations, and a static program finds its own by address.
_RELOCATION_TAGS = (7, 23)
_STT_SECTION = 3
# The program headers that describe sections which can move.
_DESCRIBING = (elf.PT_INTERP, elf.PT_NOTE, elf.PT_GNU_PROPERTY)
_NO_ROOM = "there is no spare program header"


class Place(Struct, frozen=True, kw_only=True):
    """Unused bytes that a readable loadable segment will map. They may lie past the end of the file."""

    offset: int
    address: int
    size: int


def make_room(draft: Draft, place: Place) -> int:
    """Let the caller add one entry to `draft.segments`. Returns how many bytes at the start of `place` were used.

    Nothing has changed if this raises `NotProvedError`.
    """
    if spare := _spare(draft):
        draft.segments.remove(spare)
        return 0
    table, size = draft.header.e_phoff, (len(draft.segments) + 1) * elf.SEGMENT64.size
    if not any(load.p_offset <= table and table + size <= load.end for load in draft.loads):
        raise NotProvedError(f"{_NO_ROOM}, and their table is not inside a loadable segment")
    if not draft.sections or table <= draft.header.e_shoff < table + size:
        raise NotProvedError(f"{_NO_ROOM}, and it is not known what follows their table")
    used = _move(draft, indexes, place) if (indexes := _in_the_way(draft, table + size)) else 0
    for number, segment in enumerate(draft.segments):
        if segment.p_type == elf.PT_PHDR:
            draft.segments[number] = segment._replace(p_filesz=size, p_memsz=size)
    return used


def _spare(draft: Draft) -> elf.Segment | None:
    """A program header that loading does not need. The notes that one describes stay, with their sections."""
    segments = draft.segments
    properties = {segment.p_offset for segment in segments if segment.p_type == elf.PT_GNU_PROPERTY}
    notes = [segment for segment in segments if segment.p_type == elf.PT_NOTE]
    # An 8-aligned note holds the CET or BTI marks. It can go only if PT_GNU_PROPERTY also points at them.
    choices = [segment for segment in segments if segment.p_type == elf.PT_NULL]
    choices += [note for note in notes if note.p_offset in properties]
    choices += [note for note in notes if _note_alignment(draft, note) < 8]
    # lld describes the program headers in a library too. GNU ld does not: loaders find them in the first segment.
    table_end = draft.header.e_phoff + len(segments) * elf.SEGMENT64.size
    is_program = draft.header.e_entry or draft.has_interpreter
    if not is_program and any(first.p_offset == 0 and table_end <= first.end for first in draft.loads[:1]):
        choices += [segment for segment in segments if segment.p_type == elf.PT_PHDR]
    return choices[0] if choices else None


def _note_alignment(draft: Draft, note: elf.Segment) -> int:
    """patchelf gives each note a header with the alignment that all of them shared, so the sections know better."""
    alignments = (section.sh_addralign for section in draft.sections if note.holds(section.sh_offset))
    return min(note.p_align, max(alignments, default=note.p_align))


def _tags(draft: Draft) -> list[tuple[int, int, int]]:
    """The file offset, tag and value of each dynamic entry that holds the address of a table."""
    found = []
    for table in (segment for segment in draft.elf.segments() if segment.p_type == elf.PT_DYNAMIC):
        data = draft.elf.whole_rows(elf.DYNAMIC64, table.p_offset, table.p_filesz, "dynamic table").view()
        for number, (tag, value) in enumerate(elf.DYNAMIC64.iter_unpack(data)):
            if tag in _TABLE_TAGS:
                found.append((table.p_offset + number * elf.DYNAMIC64.size, tag, value))
    return found


def _in_the_way(draft: Draft, table_end: int) -> list[int]:
    """The sections that must move, in file order."""
    tags = _tags(draft)
    following = sorted(
        (section.sh_offset, index)
        for index, section in enumerate(draft.sections)
        if section.has_bytes and section.end > draft.header.e_phoff
    )
    # patchelf adds a header for each note and one of its own. It takes the section table to be in file order, so it
    # would not see what it overwrites once the first section has moved. Leave it room.
    slack = (2 + sum(row.sh_type == elf.SHT_NOTE for row in draft.sections)) * elf.SEGMENT64.size if tags else 0
    tables = {value for _, tag, value in tags if tag not in _RELOCATION_TAGS}
    is_in_order = [index for _, index in following] == sorted(index for _, index in following)
    limit = table_end if is_in_order and all(offset >= table_end for offset, _ in following) else table_end + slack
    found: list[int] = []
    for offset, index in following:
        if offset >= limit:
            break
        section = draft.sections[index]
        ends = [segment.end for segment in draft.segments if segment.p_type in _DESCRIBING and segment.holds(offset)]
        if not (section.is_loaded and (ends or section.sh_type == elf.SHT_NOTE or section.sh_addr in tables)):
            if offset >= table_end and _suits_patchelf(draft, found, offset):
                break
            raise NotProvedError(f"{_NO_ROOM}, and the section after their table cannot move")
        # What one header describes moves as a whole.
        limit = max([limit, *ends])
        found.append(index)
    return found


def _suits_patchelf(draft: Draft, moving: list[int], offset: int) -> bool:
    """Whether the table that patchelf makes of this one, with a header for each note, still ends before `offset`."""
    notes = sum(draft.sections[index].sh_type == elf.SHT_NOTE for index in moving)
    return draft.header.e_phoff + (len(draft.segments) + 2 + notes) * elf.SEGMENT64.size <= offset


def _move(draft: Draft, indexes: list[int], place: Place) -> int:
    """Move the sections as one block, which keeps the distances between them and the alignment of section."""
    moving = [draft.sections[index] for index in indexes]
    first, size = moving[0], max(section.end for section in moving) - moving[0].sh_offset
    padding = (first.sh_addr - place.address) % max(8, *(section.sh_addralign for section in moving))
    if padding + size > place.size:
        raise NotProvedError(f"{_NO_ROOM}, and making one takes more room than was freed")
    if len({section.sh_addr - section.sh_offset for section in moving}) > 1:
        raise NotProvedError(f"{_NO_ROOM}, and the sections after their table are in several segments")
    in_file, in_memory = place.offset + padding - first.sh_offset, place.address + padding - first.sh_addr
    addresses = {section.sh_addr for section in moving}
    pointers = _symbols_in(draft, indexes) + [(at + 8, value) for at, _, value in _tags(draft) if value in addresses]
    draft.patches += [overwrite(at, _WORD.pack(value + in_memory)) for at, value in pointers]
    draft.copy(first.sh_offset, size, first.sh_offset + in_file)
    for index, old in zip(indexes, moving, strict=True):
        draft.sections[index] = old._replace(sh_offset=old.sh_offset + in_file, sh_addr=old.sh_addr + in_memory)
    for number, segment in enumerate(draft.segments):
        if segment.p_type in _DESCRIBING and 0 <= segment.p_offset - first.sh_offset < size:
            offset, address = segment.p_offset + in_file, segment.p_vaddr + in_memory
            draft.segments[number] = segment._replace(p_offset=offset, p_vaddr=address, p_paddr=address)
    return padding + size


def _symbols_in(draft: Draft, indexes: list[int]) -> list[tuple[int, int]]:
    """The file offset and value of each symbol's address in these sections."""
    found = []
    for table in draft.elf.section_headers():
        if table.sh_type in (elf.SHT_SYMTAB, elf.SHT_DYNSYM):
            symbols = draft.elf.symbols(table.sh_offset, table.sh_size)
            for number, (_, info, _, section, value, _) in enumerate(symbols):
                # Linkers give `__ehdr_start` the first section's index, though it lies before that section.
                if section not in indexes or value < draft.sections[section].sh_addr:
                    continue
                if info >> 4 and info & 15 != _STT_SECTION:
                    raise NotProvedError(f"{_NO_ROOM}, and a global symbol names what follows their table")
                found.append((table.sh_offset + number * elf.SYMBOL64.size + 8, value))
    return found
