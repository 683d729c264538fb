"""Cutting the freed end of a section out of an ELF file. No address of the program's code or data changes."""

from collections.abc import Sequence

from gpubin.hosts.elf import PT_LOAD, SHF_ALLOC, SHT_NOBITS, SectionHeader
from gpubin.io.pieces import Edit, length
from gpubin.io.span import Span, align_up
from gpubin.rewrite import coderefs, packing
from gpubin.rewrite.elfdraft import Draft
from gpubin.rewrite.elfrefs import References
from gpubin.rewrite.elfroom import Place, make_room
from gpubin.rewrite.packing import NotProvedError, Slot

# The largest page that each machine's Linux uses for ordinary mappings.
PAGE = {coderefs.X86_64: 4 << 10, coderefs.AARCH64: 64 << 10}


def shrink(draft: Draft, changed: Sequence[tuple[Span, Sequence[Slot]]]) -> list[str]:
    """`changed` has each section that loses something, with all of its containers. Returns why some kept their size."""
    doubts = []
    # Room for program headers can run out, so the largest saving goes first.
    for section, slots in sorted(changed, key=lambda item: sum(length(slot.pieces) - slot.size for slot in item[1])):
        try:
            _shrink_section(draft, section.start - draft.elf.span.start, section.size, slots)
        except NotProvedError as doubt:
            draft.patches += packing.in_place(slots)
            doubts.append(f"{section.location().section}: {doubt}")
    return doubts


def section_holding(draft: Draft, offset: int, size: int) -> int:
    holders = [
        index
        for index, each in enumerate(draft.sections)
        if each.sh_type != SHT_NOBITS
        and each.sh_size
        and each.sh_offset < offset + size
        and offset < each.sh_offset + each.sh_size
    ]
    if len(holders) != 1:
        raise NotProvedError("another section shares its bytes")
    return holders[0]


def _shrink_section(draft: Draft, offset: int, size: int, slots: Sequence[Slot]) -> None:
    draft.require_nothing_appended()
    index = section_holding(draft, offset, size)
    section = draft.sections[index]
    layout = packing.packed(slots, offset, section.sh_addralign)
    edits = References(draft, index, layout, section.sh_addr).edits()
    release(draft, section, layout.size)
    draft.sections[index] = section._replace(sh_size=layout.size)
    draft.patches += [*edits, Edit(offset, layout.size, layout.pieces)]


def release(draft: Draft, section: SectionHeader, kept: int) -> None:
    """Give up all but the first `kept` bytes of a section. Nothing has changed if this raises `NotProvedError`."""
    offset, size = section.sh_offset, section.sh_size
    freed, used = size - kept, 0
    later = max([8, *(each.sh_addralign for each in draft.sections if each.sh_offset >= offset + size)])
    if draft.segments and section.sh_flags & SHF_ALLOC:
        used, cut = _split_segment(draft, section, kept, later)
    else:
        cut = freed - freed % max([later, *(each.p_align for each in draft.segments if each.p_offset >= offset + size)])
    draft.free(offset + kept + used, offset + size, cut)


def _split_segment(draft: Draft, section: SectionHeader, new_size: int, section_alignment: int) -> tuple[int, int]:
    """Stop mapping the freed range, and say how much of it other sections now use, and how much can leave the file."""
    start, end = section.sh_offset + new_size, section.sh_offset + section.sh_size
    segments = list(draft.segments)
    covering = [each for each in segments if each.p_offset < end and section.sh_offset < each.p_offset + each.p_filesz]
    if len(covering) != 1 or covering[0].p_type != PT_LOAD or covering[0].p_offset + covering[0].p_filesz < end:
        raise NotProvedError("it is not inside exactly one loadable segment")
    if draft.has_late_program_headers(end):
        raise NotProvedError("the executable's program headers come after it")

    # A segment's offset and address must stay equal modulo its alignment. Many are aligned to 2 MiB for no need.
    # The load address must still suit every section, including those before this one.
    mapped = [each.sh_addralign for each in draft.sections if each.sh_flags & SHF_ALLOC]
    step = max(PAGE[draft.elf.header.e_machine], section_alignment, *mapped)
    step = min(step, max(each.p_align for each in segments if each.p_type == PT_LOAD)) or step
    least = align_up(PAGE[coderefs.X86_64], step)
    if end - start < least:
        raise NotProvedError("less than a page was freed")

    whole = covering[0]
    agrees = whole.p_vaddr - whole.p_offset == section.sh_addr - section.sh_offset
    if not agrees or max(whole.p_vaddr, whole.p_paddr) + whole.p_memsz >> 64 or whole.p_memsz < whole.p_filesz:
        raise NotProvedError("its segment's addresses or sizes are impossible")
    used, rest = 0, []
    if whole.p_memsz > end - whole.p_offset:
        used = make_room(draft, Place(start, section.sh_addr + new_size, end - start - least))
        following = [
            each.sh_addr
            for each in draft.sections
            if each.sh_flags & SHF_ALLOC and each.sh_addr >= section.sh_addr + section.sh_size
        ]
        skip = min(min(following, default=whole.p_vaddr + end - whole.p_offset) - whole.p_vaddr, whole.p_filesz)
        moved = {name: getattr(whole, name) + skip for name in ("p_offset", "p_vaddr", "p_paddr")}
        rest.append(whole._replace(**moved, p_filesz=whole.p_filesz - skip, p_memsz=whole.p_memsz - skip))
    cut, kept = (end - start - used) // step * step, start + used - whole.p_offset
    segments = list(draft.segments)
    place = segments.index(whole)
    segments[place : place + 1] = [whole._replace(p_filesz=kept, p_memsz=kept), *rest]
    lower = any(each.p_type == PT_LOAD and cut % max(each.p_align, 1) for each in segments)
    draft.segments = [
        each._replace(p_align=min(each.p_align, step)) if lower and each.p_type == PT_LOAD else each
        for each in segments
    ]
    return used, cut
