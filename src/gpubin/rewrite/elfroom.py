"""Making room for one more program header in a linked ELF file.

The table cannot move, because GNU strip and older kernels expect it where it is. So it grows over the sections that
follow it, and those move. Linkers put the loader's own tables there, which only headers and dynamic tags point at.
"""

import struct
from typing import NamedTuple

from gpubin.hosts.elf import (
    PT_DYNAMIC,
    PT_LOAD,
    PT_NOTE,
    SEGMENT64,
    SHF_ALLOC,
    SHT_DYNSYM,
    SHT_NOBITS,
    SHT_NOTE,
    SHT_SYMTAB,
    SYMBOL64,
    Segment,
)
from gpubin.io.pieces import overwrite
from gpubin.rewrite.elfdraft import PT_GNU_PROPERTY, PT_INTERP, PT_NULL, PT_PHDR, Draft
from gpubin.rewrite.packing import NotProvedError

_TAG = struct.Struct("<QQ")
_WORD = struct.Struct("<Q")
# HASH, STRTAB, SYMTAB, RELA, JMPREL, RELR, GNU_HASH, VERSYM, VERDEF and VERNEED.
_TABLE_TAGS = (4, 5, 6, 7, 23, 36, 0x6FFFFEF5, 0x6FFFFFF0, 0x6FFFFFFC, 0x6FFFFFFE)
# DT_RELA and DT_JMPREL can describe one run of relocations, and a static program finds its own by address.
_RELOCATION_TAGS = (7, 23)
_STT_SECTION = 3
_NO_ROOM = "there is no spare program header"


class Place(NamedTuple):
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
    table, size = draft.header.e_phoff, (len(draft.segments) + 1) * SEGMENT64.size
    loads = [each for each in draft.segments if each.p_type == PT_LOAD]
    if not any(each.p_offset <= table and table + size <= each.p_offset + each.p_filesz for each in loads):
        raise NotProvedError(f"{_NO_ROOM}, and their table is not inside a loadable segment")
    if not draft.sections or table <= draft.header.e_shoff < table + size:
        raise NotProvedError(f"{_NO_ROOM}, and it is not known what follows their table")
    used = 0
    if indexes := _in_the_way(draft, table + size):
        used = _move(draft, indexes, place)
    draft.segments = [
        each._replace(p_filesz=size, p_memsz=size) if each.p_type == PT_PHDR else each for each in draft.segments
    ]
    return used


def _spare(draft: Draft) -> Segment | None:
    """A program header that loading does not need. The notes that one describes stay, with their sections."""
    segments = draft.segments
    properties = {each.p_offset for each in segments if each.p_type == PT_GNU_PROPERTY}
    notes = [each for each in segments if each.p_type == PT_NOTE]
    # An 8-aligned note holds the CET or BTI marks. It can go only if PT_GNU_PROPERTY also points at them.
    choices = [each for each in segments if each.p_type == PT_NULL]
    choices += [each for each in notes if each.p_offset in properties]
    choices += [each for each in notes if _note_alignment(draft, each) < 8]
    # lld describes the program headers in a library too. GNU ld does not: loaders find them in the first segment.
    first = next((each for each in segments if each.p_type == PT_LOAD), None)
    table_end = draft.header.e_phoff + len(segments) * SEGMENT64.size
    is_program = draft.header.e_entry or any(each.p_type == PT_INTERP for each in segments)
    if not is_program and first and first.p_offset == 0 and table_end <= first.p_filesz:
        choices += [each for each in segments if each.p_type == PT_PHDR]
    return choices[0] if choices else None


def _note_alignment(draft: Draft, note: Segment) -> int:
    """patchelf gives each note a header with the alignment that all of them shared, so the sections know better."""
    inside = (each for each in draft.sections if 0 <= each.sh_offset - note.p_offset < note.p_filesz)
    return min(note.p_align, max((each.sh_addralign for each in inside), default=note.p_align))


def _tags(draft: Draft) -> list[tuple[int, int, int]]:
    """The file offset, tag and value of each dynamic entry that holds the address of a table."""
    return [
        (each.p_offset + number * _TAG.size, tag, value)
        for each in draft.elf.segments()
        if each.p_type == PT_DYNAMIC
        for data in [draft.elf.span.read(each.p_offset, each.p_filesz - each.p_filesz % _TAG.size, "dynamic table")]
        for number, (tag, value) in enumerate(_TAG.iter_unpack(data))
        if tag in _TABLE_TAGS
    ]


def _in_the_way(draft: Draft, table_end: int) -> list[int]:
    """The sections that must move, in file order."""
    tags = _tags(draft)
    following = sorted(
        (each.sh_offset, index)
        for index, each in enumerate(draft.sections)
        if each.sh_size and each.sh_type != SHT_NOBITS and each.sh_offset + each.sh_size > draft.header.e_phoff
    )
    # patchelf adds a header for each note and one of its own. It takes the section table to be in file order, so it
    # would not see what it overwrites once the first section has moved. Leave it room.
    slack = (2 + sum(each.sh_type == SHT_NOTE for each in draft.sections)) * SEGMENT64.size if tags else 0
    described = [each for each in draft.segments if each.p_type in (PT_INTERP, PT_NOTE, PT_GNU_PROPERTY)]
    tables = {value for _, tag, value in tags if tag not in _RELOCATION_TAGS}
    if [index for _, index in following] == sorted(index for _, index in following):
        limit = table_end + slack if following and following[0][0] < table_end else table_end
    else:
        limit = table_end + slack
    found: list[int] = []
    for offset, index in following:
        if offset >= limit:
            break
        section = draft.sections[index]
        ends = [each.p_offset + each.p_filesz for each in described if 0 <= offset - each.p_offset < each.p_filesz]
        if not (section.sh_flags & SHF_ALLOC and (ends or section.sh_type == SHT_NOTE or section.sh_addr in tables)):
            if offset >= table_end and _suits_patchelf(draft, found, offset):
                break
            raise NotProvedError(f"{_NO_ROOM}, and the section after their table cannot move")
        # What one header describes moves as a whole.
        limit = max([limit, *ends])
        found.append(index)
    return found


def _suits_patchelf(draft: Draft, moving: list[int], offset: int) -> bool:
    """Whether the table that patchelf makes of this one, with a header for each note, still ends before `offset`."""
    notes = sum(draft.sections[index].sh_type == SHT_NOTE for index in moving)
    return draft.header.e_phoff + (len(draft.segments) + 2 + notes) * SEGMENT64.size <= offset


def _move(draft: Draft, indexes: list[int], place: Place) -> int:
    """Move the sections as one block, which keeps the distances between them and the alignment of each."""
    moving = [draft.sections[index] for index in indexes]
    first, size = moving[0], max(each.sh_offset + each.sh_size for each in moving) - moving[0].sh_offset
    padding = (first.sh_addr - place.address) % max(8, *(each.sh_addralign for each in moving))
    if padding + size > place.size:
        raise NotProvedError(f"{_NO_ROOM}, and making one takes more room than was freed")
    if len({each.sh_addr - each.sh_offset for each in moving}) > 1:
        raise NotProvedError(f"{_NO_ROOM}, and the sections after their table are in several segments")
    in_file, in_memory = place.offset + padding - first.sh_offset, place.address + padding - first.sh_addr
    patches = [overwrite(at, _WORD.pack(value + in_memory)) for at, value in _symbols_in(draft, indexes)]
    patches += [
        overwrite(at + 8, _WORD.pack(value + in_memory))
        for at, _, value in _tags(draft)
        if any(value == each.sh_addr for each in moving)
    ]
    draft.patches += patches
    draft.copy(first.sh_offset, size, first.sh_offset + in_file)
    for index, each in zip(indexes, moving, strict=True):
        draft.sections[index] = each._replace(sh_offset=each.sh_offset + in_file, sh_addr=each.sh_addr + in_memory)
    draft.segments = [
        each._replace(
            p_offset=each.p_offset + in_file, p_vaddr=each.p_vaddr + in_memory, p_paddr=each.p_vaddr + in_memory
        )
        if each.p_type in (PT_INTERP, PT_NOTE, PT_GNU_PROPERTY) and 0 <= each.p_offset - first.sh_offset < size
        else each
        for each in draft.segments
    ]
    return padding + size


def _symbols_in(draft: Draft, indexes: list[int]) -> list[tuple[int, int]]:
    """The file offset and value of each symbol's address in these sections."""
    found = []
    for table in draft.elf.section_headers():
        if table.sh_type in (SHT_SYMTAB, SHT_DYNSYM):
            symbols = draft.elf.symbols(table.sh_offset, table.sh_size)
            for number, (_, info, _, section, value, _) in enumerate(symbols):
                # Linkers give `__ehdr_start` the first section's index, though it lies before that section.
                if section not in indexes or value < draft.sections[section].sh_addr:
                    continue
                if info >> 4 and info & 15 != _STT_SECTION:
                    raise NotProvedError(f"{_NO_ROOM}, and a global symbol names what follows their table")
                found.append((table.sh_offset + number * SYMBOL64.size + 8, value))
    return found
