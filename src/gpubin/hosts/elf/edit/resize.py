"""Giving a section of an ELF file a new length. No address of the program's code or data changes.

One that shrinks has its end cut out. One that grows moves to the end of the file, and a loaded one to a new segment.

Either may need one more program header. Their table cannot move, because GNU strip and older kernels expect it where it
is. So it grows over the sections that follow it, and those move. Linkers put the loader's own tables there, which only
headers and dynamic tags point at.
"""

import math
import struct
from collections.abc import Sequence

from msgspec import Struct

from gpubin.errors import RefusedError
from gpubin.hosts.elf import read as elf
from gpubin.hosts.elf.edit.draft import Draft, NotProvedError
from gpubin.hosts.elf.edit.references import AARCH64, X86_64, Pointers, References
from gpubin.hosts.slots import Packed, Slot, in_place, packed
from gpubin.io.pieces import Edit, length, overwrite
from gpubin.io.span import Span, align_up

# The largest page that each machine's Linux uses for ordinary mappings.
_PAGE = {X86_64: 4 << 10, AARCH64: 64 << 10}
_PF_R = 4
# No Linux gives a process more addresses than this unless it asks.
_ADDRESS_SPACE = 1 << 47
# A huge page. Alignment is paid for in padding, so a damaged field must not be believed.
_MOST_ALIGNMENT = 2 << 20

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


def resize(draft: Draft, changed: Sequence[tuple[Span, Sequence[Slot]]], pointers: Pointers) -> list[str]:
    """`changed` has each section with all of its containers. Returns why some that could shrink kept their size."""
    doubts = []
    # Room for program headers can run out, so what must grow goes first, and then the largest saving.
    for section, slots in sorted(changed, key=lambda item: -math.inf if _grows(item[1]) else _change(item[1])):
        try:
            index = _index_of(draft, section)
            (_grow if _grows(slots) else _shrink)(draft, index, slots, pointers)
        except NotProvedError as doubt:
            place = section.location()
            if _grows(slots):
                raise RefusedError(f"{place.path}: {place.section} cannot grow, because {doubt}") from None
            draft.patches += in_place(slots)
            doubts.append(f"{place.section}: {doubt}")
    return doubts


def _grows(slots: Sequence[Slot]) -> bool:
    return any(length(slot.pieces) > slot.size for slot in slots)


def _change(slots: Sequence[Slot]) -> int:
    return sum(length(slot.pieces) - slot.size for slot in slots)


def _index_of(draft: Draft, section: Span) -> int:
    """Of a section that is to be resized, in a file that allows it."""
    if not draft.elf.wide or draft.header.ei_data != 1 or draft.header.e_machine not in _PAGE:
        raise NotProvedError("only 64-bit x86 and Arm files are rearranged")
    if draft.appended_at is not None:
        raise NotProvedError(f"the data appended at offset {draft.appended_at:#x} has to stay where it is")
    start = section.start - draft.elf.span.start
    end, rows = start + section.size, enumerate(draft.sections)
    holders = [index for index, row in rows if row.has_bytes and row.sh_offset < end and start < row.end]
    if len(holders) != 1:
        raise NotProvedError("another section shares its bytes")
    return holders[0]


def _shrink(draft: Draft, index: int, slots: Sequence[Slot], pointers: Pointers) -> None:
    section = draft.sections[index]
    layout = packed(slots, section.sh_offset, section.sh_addralign)
    edits = References(draft.elf, index, layout, section.sh_addr, pointers).edits()
    _release(draft, section, layout.size)
    draft.sections[index] = section._replace(sh_size=layout.size)
    draft.patches += [*edits, Edit(section.sh_offset, layout.size, layout.pieces)]


def _grow(draft: Draft, index: int, slots: Sequence[Slot], pointers: Pointers) -> None:
    old = draft.sections[index]
    if old.sh_addralign > _MOST_ALIGNMENT:
        raise NotProvedError(f"it asks for an alignment of {old.sh_addralign} bytes")
    layout = packed(slots, old.sh_offset, old.sh_addralign)
    if draft.header.e_type != elf.ET_REL and old.is_loaded:
        new = _move_to_new_segment(draft, index, layout)
    else:
        new = old._replace(sh_offset=align_up(draft.end(), max(8, old.sh_addralign)), sh_size=layout.size)
        draft.sections[index] = new
        draft.append(new.sh_offset, layout.pieces)
        _release(draft, old, 0)
    draft.patches += References(draft.elf, index, layout, new.sh_addr, pointers).edits()


def _move_to_new_segment(draft: Draft, index: int, layout: Packed) -> elf.SectionHeader:
    old = draft.sections[index]
    loads = draft.loads
    holder = next((load for load in loads if load.holds(old.sh_offset)), None)
    if holder is None:
        raise NotProvedError("it is in no loadable segment")
    # A page is enough even where other segments ask for 2 MiB. The sizes in memory include .bss.
    page = max(_PAGE[draft.header.e_machine], old.sh_addralign)
    address = align_up(max(load.p_vaddr + load.p_memsz for load in loads), page)
    place = Place(offset=align_up(draft.end(), page), address=address, size=_ADDRESS_SPACE)
    if place.address + layout.size > _ADDRESS_SPACE:
        raise NotProvedError("no addresses are left after its segments")

    # A section that has grown before gives its program header back. Any other may need one to be cut out, and the
    # new segment has the first claim.
    is_last = holder.p_offset + holder.p_memsz == old.end
    if is_last:
        _vacate(draft, old)
        _end_segment_at(draft, holder, old.sh_offset)
    used = make_room(draft, place)
    start = align_up(used, max(8, old.sh_addralign))
    new = old._replace(sh_offset=place.offset + start, sh_addr=place.address + start, sh_size=layout.size)
    draft.sections[index] = new
    draft.append(new.sh_offset, layout.pieces)
    size, alignment = start + layout.size, min(page, max(load.p_align for load in loads))
    last = max(number for number, segment in enumerate(draft.segments) if segment.p_type == elf.PT_LOAD)
    segment = elf.Segment(elf.PT_LOAD, _PF_R, place.offset, place.address, place.address, size, size, alignment)
    draft.segments.insert(last + 1, segment)
    if not is_last:
        _vacate(draft, old)
    return new


def _vacate(draft: Draft, old: elf.SectionHeader) -> None:
    """Cut the section's old bytes out of the file, or else zero them, so that no search finds the old containers."""
    try:
        _release(draft, old, 0)
    except NotProvedError:
        draft.free(old.sh_offset, old.end, 0)
    draft.segments = [segment for segment in draft.segments if segment.p_type != elf.PT_LOAD or segment.p_memsz]


def _end_segment_at(draft: Draft, segment: elf.Segment, offset: int) -> None:
    """Stop mapping a range that was too small to cut: GNU strip complains of a segment that holds no section."""
    if segment in draft.segments:
        number, kept = draft.segments.index(segment), offset - segment.p_offset
        draft.segments[number : number + 1] = [segment._replace(p_filesz=kept, p_memsz=kept)] if kept else []


def _release(draft: Draft, section: elf.SectionHeader, kept: int) -> None:
    """Give up all but the first `kept` bytes of a section. Nothing has changed if this raises `NotProvedError`."""
    freed, used = section.sh_size - kept, 0
    later = max([8, *(other.sh_addralign for other in draft.sections if other.sh_offset >= section.end)])
    if draft.segments and section.is_loaded:
        used, cut = _split_segment(draft, section, kept, later)
    else:
        alignments = (segment.p_align for segment in draft.segments if segment.p_offset >= section.end)
        cut = freed - freed % max([later, *alignments])
    draft.free(section.sh_offset + kept + used, section.end, cut)


def _split_segment(draft: Draft, section: elf.SectionHeader, new_size: int, section_alignment: int) -> tuple[int, int]:
    """Stop mapping the freed range, and say how much of it other sections now use, and how much can leave the file."""
    start, end = section.sh_offset + new_size, section.end
    covering = [segment for segment in draft.segments if segment.p_offset < end and section.sh_offset < segment.end]
    if len(covering) != 1 or covering[0].p_type != elf.PT_LOAD or covering[0].end < end:
        raise NotProvedError("it is not inside exactly one loadable segment")
    if draft.has_late_program_headers(end):
        raise NotProvedError("the executable's program headers come after it")

    # A segment's offset and address must stay equal modulo its alignment. Many are aligned to 2 MiB for no need.
    # The load address must still suit every section, including those before this one.
    mapped = [other.sh_addralign for other in draft.sections if other.is_loaded]
    step = max(_PAGE[draft.header.e_machine], section_alignment, *mapped)
    step = min(step, max(load.p_align for load in draft.loads)) or step
    least = align_up(_PAGE[X86_64], step)
    if end - start < least:
        raise NotProvedError("less than a page was freed")

    whole = covering[0]
    agrees = whole.p_vaddr - whole.p_offset == section.sh_addr - section.sh_offset
    if not agrees or max(whole.p_vaddr, whole.p_paddr) + whole.p_memsz >> 64 or whole.p_memsz < whole.p_filesz:
        raise NotProvedError("its segment's addresses or sizes are impossible")
    used, rest = 0, []
    if whole.p_memsz > end - whole.p_offset:
        used = make_room(draft, Place(offset=start, address=section.sh_addr + new_size, size=end - start - least))
        after = section.sh_addr + section.sh_size
        following = [other.sh_addr for other in draft.sections if other.is_loaded and other.sh_addr >= after]
        skip = min(min(following, default=whole.p_vaddr + end - whole.p_offset) - whole.p_vaddr, whole.p_filesz)
        moved = {name: getattr(whole, name) + skip for name in ("p_offset", "p_vaddr", "p_paddr")}
        rest.append(whole._replace(**moved, p_filesz=whole.p_filesz - skip, p_memsz=whole.p_memsz - skip))
    cut, kept = (end - start - used) // step * step, start + used - whole.p_offset
    place = draft.segments.index(whole)
    draft.segments[place : place + 1] = [whole._replace(p_filesz=kept, p_memsz=kept), *rest]
    if any(cut % max(load.p_align, 1) for load in draft.loads):
        for number, segment in enumerate(draft.segments):
            if segment.p_type == elf.PT_LOAD:
                draft.segments[number] = segment._replace(p_align=min(segment.p_align, step))
    return used, cut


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
    """Move the sections as one block, which keeps the distances between them and the alignment of each."""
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
        if table.sh_type in elf.SYMBOL_TABLES:
            for number, (_, info, _, section, value, _) in enumerate(draft.elf.symbols(table)):
                # Linkers give `__ehdr_start` the first section's index, though it lies before that section.
                if section not in indexes or value < draft.sections[section].sh_addr:
                    continue
                if info >> 4 and info & 15 != _STT_SECTION:
                    raise NotProvedError(f"{_NO_ROOM}, and a global symbol names what follows their table")
                found.append((table.sh_offset + number * elf.SYMBOL64.size + 8, value))
    return found
