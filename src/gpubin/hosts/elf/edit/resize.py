"""Giving a section of an ELF file a new length. No address of the program's code or data changes.

One that shrinks has its end cut out. One that grows moves to the end of the file, and a loaded one to a new segment.
"""

import math
from collections.abc import Sequence

from gpubin.errors import RefusedError
from gpubin.hosts.elf.edit.draft import Draft, NotProvedError
from gpubin.hosts.elf.edit.instructions import AARCH64, X86_64
from gpubin.hosts.elf.edit.references import Pointers, References
from gpubin.hosts.elf.edit.room import Place, make_room
from gpubin.hosts.elf.read import ET_REL, PT_LOAD, SectionHeader, Segment
from gpubin.hosts.slots import Packed, Slot, in_place, packed
from gpubin.io.pieces import Edit, length
from gpubin.io.span import Span, align_up

# The largest page that each machine's Linux uses for ordinary mappings.
_PAGE = {X86_64: 4 << 10, AARCH64: 64 << 10}
_PF_R = 4
# No Linux gives a process more addresses than this unless it asks.
_ADDRESS_SPACE = 1 << 47
# A huge page. Alignment is paid for in padding, so a damaged field must not be believed.
_MOST_ALIGNMENT = 2 << 20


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
    if draft.header.e_type != ET_REL and old.is_loaded:
        new = _move_to_new_segment(draft, index, layout)
    else:
        new = old._replace(sh_offset=align_up(draft.end(), max(8, old.sh_addralign)), sh_size=layout.size)
        draft.sections[index] = new
        draft.append(new.sh_offset, layout.pieces)
        _release(draft, old, 0)
    draft.patches += References(draft.elf, index, layout, new.sh_addr, pointers).edits()


def _move_to_new_segment(draft: Draft, index: int, layout: Packed) -> SectionHeader:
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
    last = max(number for number, segment in enumerate(draft.segments) if segment.p_type == PT_LOAD)
    segment = Segment(PT_LOAD, _PF_R, place.offset, place.address, place.address, size, size, alignment)
    draft.segments.insert(last + 1, segment)
    if not is_last:
        _vacate(draft, old)
    return new


def _vacate(draft: Draft, old: SectionHeader) -> None:
    """Cut the section's old bytes out of the file, or else zero them, so that no search finds the old containers."""
    try:
        _release(draft, old, 0)
    except NotProvedError:
        draft.free(old.sh_offset, old.end, 0)
    draft.segments = [segment for segment in draft.segments if segment.p_type != PT_LOAD or segment.p_memsz]


def _end_segment_at(draft: Draft, segment: Segment, offset: int) -> None:
    """Stop mapping a range that was too small to cut: GNU strip complains of a segment that holds no section."""
    if segment in draft.segments:
        number, kept = draft.segments.index(segment), offset - segment.p_offset
        draft.segments[number : number + 1] = [segment._replace(p_filesz=kept, p_memsz=kept)] if kept else []


def _release(draft: Draft, section: SectionHeader, kept: int) -> None:
    """Give up all but the first `kept` bytes of a section. Nothing has changed if this raises `NotProvedError`."""
    freed, used = section.sh_size - kept, 0
    later = max([8, *(other.sh_addralign for other in draft.sections if other.sh_offset >= section.end)])
    if draft.segments and section.is_loaded:
        used, cut = _split_segment(draft, section, kept, later)
    else:
        alignments = (segment.p_align for segment in draft.segments if segment.p_offset >= section.end)
        cut = freed - freed % max([later, *alignments])
    draft.free(section.sh_offset + kept + used, section.end, cut)


def _split_segment(draft: Draft, section: SectionHeader, new_size: int, section_alignment: int) -> tuple[int, int]:
    """Stop mapping the freed range, and say how much of it other sections now use, and how much can leave the file."""
    start, end = section.sh_offset + new_size, section.end
    covering = [segment for segment in draft.segments if segment.p_offset < end and section.sh_offset < segment.end]
    if len(covering) != 1 or covering[0].p_type != PT_LOAD or covering[0].end < end:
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
            if segment.p_type == PT_LOAD:
                draft.segments[number] = segment._replace(p_align=min(segment.p_align, step))
    return used, cut
