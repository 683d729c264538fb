"""Moving a section that has outgrown its place to the end of an ELF file, and in a linked file to a new segment."""

from collections.abc import Sequence

from gpubin.errors import RefusedError
from gpubin.hosts.elf import ET_REL, PT_LOAD, SHF_ALLOC, SectionHeader, Segment
from gpubin.io.span import Span, align_up
from gpubin.rewrite import elfshrink, packing
from gpubin.rewrite.elfdraft import Draft
from gpubin.rewrite.elfrefs import References, require_known_machine
from gpubin.rewrite.elfroom import Place, make_room
from gpubin.rewrite.packing import NotProvedError, Packed, Slot

_PF_R = 4
# No Linux gives a process more addresses than this unless it asks.
_ADDRESS_SPACE = 1 << 47
# A huge page. Alignment is paid for in padding, so a damaged field must not be believed.
_MOST_ALIGNMENT = 2 << 20


def grow(draft: Draft, changed: Sequence[tuple[Span, Sequence[Slot]]]) -> None:
    """`changed` has each section in which a container gets longer, with all of its containers."""
    for section, slots in changed:
        try:
            _move_section(draft, section.start - draft.elf.span.start, section.size, slots)
        except NotProvedError as doubt:
            place = section.location()
            raise RefusedError(f"{place.path}: {place.section} cannot grow, because {doubt}") from None


def _move_section(draft: Draft, offset: int, size: int, slots: Sequence[Slot]) -> None:
    require_known_machine(draft.elf)
    draft.require_nothing_appended()
    index = elfshrink.section_holding(draft, offset, size)
    old = draft.sections[index]
    if old.sh_addralign > _MOST_ALIGNMENT:
        raise NotProvedError(f"it asks for an alignment of {old.sh_addralign} bytes")
    layout = packing.packed(slots, offset, old.sh_addralign)
    if draft.header.e_type != ET_REL and old.sh_flags & SHF_ALLOC:
        new = _move_to_new_segment(draft, index, layout)
    else:
        new = old._replace(sh_offset=align_up(draft.end(), max(8, old.sh_addralign)), sh_size=layout.size)
        draft.sections[index] = new
        draft.append(new.sh_offset, layout.pieces)
        elfshrink.release(draft, old, 0)
    draft.patches += References(draft, index, layout, new.sh_addr).edits()


def _move_to_new_segment(draft: Draft, index: int, layout: Packed) -> SectionHeader:
    old = draft.sections[index]
    loads = [each for each in draft.segments if each.p_type == PT_LOAD]
    holder = next((each for each in loads if 0 <= old.sh_offset - each.p_offset < each.p_filesz), None)
    if holder is None:
        raise NotProvedError("it is in no loadable segment")
    # A page is enough even where other segments ask for 2 MiB. The sizes in memory include .bss.
    page = max(elfshrink.PAGE[draft.header.e_machine], old.sh_addralign)
    place = Place(
        align_up(draft.end(), page),
        align_up(max(each.p_vaddr + each.p_memsz for each in loads), page),
        _ADDRESS_SPACE,
    )
    if place.address + layout.size > _ADDRESS_SPACE:
        raise NotProvedError("no addresses are left after its segments")

    # A section that has grown before gives its program header back. Any other may need one to be cut out, and the
    # new segment has the first claim.
    is_last = holder.p_offset + holder.p_memsz == old.sh_offset + old.sh_size
    if is_last:
        _vacate(draft, old)
        _end_segment_at(draft, holder, old.sh_offset)
    used = make_room(draft, place)
    start = align_up(used, max(8, old.sh_addralign))
    new = old._replace(sh_offset=place.offset + start, sh_addr=place.address + start, sh_size=layout.size)
    draft.sections[index] = new
    draft.append(new.sh_offset, layout.pieces)
    size, alignment = start + layout.size, min(page, max(each.p_align for each in loads))
    last = max(number for number, each in enumerate(draft.segments) if each.p_type == PT_LOAD)
    segment = Segment(PT_LOAD, _PF_R, place.offset, place.address, place.address, size, size, alignment)
    draft.segments.insert(last + 1, segment)
    if not is_last:
        _vacate(draft, old)
    return new


def _vacate(draft: Draft, old: SectionHeader) -> None:
    """Cut the section's old bytes out of the file, or else zero them, so that no search finds the old containers."""
    try:
        elfshrink.release(draft, old, 0)
    except NotProvedError:
        draft.free(old.sh_offset, old.sh_offset + old.sh_size, 0)
    draft.segments = [each for each in draft.segments if each.p_type != PT_LOAD or each.p_memsz]


def _end_segment_at(draft: Draft, segment: Segment, offset: int) -> None:
    """Stop mapping a range that was too small to cut: GNU strip complains of a segment that holds no section."""
    if segment in draft.segments:
        number, kept = draft.segments.index(segment), offset - segment.p_offset
        draft.segments[number : number + 1] = [segment._replace(p_filesz=kept, p_memsz=kept)] if kept else []
