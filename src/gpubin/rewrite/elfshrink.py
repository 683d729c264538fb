"""Cutting the freed end of a section out of an ELF file. No address outside the section changes."""

from collections.abc import Sequence
from typing import NamedTuple

from gpubin.hosts import elf as elves
from gpubin.hosts.elf import Elf, SectionHeader, Segment
from gpubin.io.pieces import Edit, Zeros, length, overwrite
from gpubin.io.span import Span
from gpubin.rewrite import coderefs, packing
from gpubin.rewrite.elfrefs import References
from gpubin.rewrite.packing import NotProvedError, Slot

_PT_NULL, _PT_INTERP, _PT_PHDR, _PT_GNU_PROPERTY = 0, 3, 6, 0x6474E553
# The largest page that each machine's Linux uses for ordinary mappings.
_PAGE = {coderefs.X86_64: 4 << 10, coderefs.AARCH64: 64 << 10}


class Shrunk(NamedTuple):
    edits: list[Edit]
    doubts: list[str]
    """Why some sections kept their size."""


def shrink(span: Span, changed: Sequence[tuple[Span, Sequence[Slot]]]) -> Shrunk:
    """`changed` has each section that loses something, with all of its containers."""
    file = _File(span)
    result = Shrunk([], [])
    # There may be only one spare program header, so the largest saving goes first.
    for section, slots in sorted(changed, key=lambda item: sum(length(slot.pieces) - slot.size for slot in item[1])):
        try:
            result.edits.extend(file.shrink(section.start - span.start, section.size, slots))
        except NotProvedError as doubt:
            result.edits.extend(packing.in_place(slots))
            result.doubts.append(f"{section.location().section}: {doubt}")
    result.edits.extend(file.table_edits())
    return result


class _File:
    """The tables, which keep their old file offsets until `table_edits` closes the gaps."""

    def __init__(self, span: Span) -> None:
        self._elf = Elf(span)
        self._sections = self._elf.section_headers()
        self._segments = self._elf.segments()
        self._new_sizes: dict[int, int] = {}
        self._cuts: list[tuple[int, int]] = []

    def shrink(self, offset: int, size: int, slots: Sequence[Slot]) -> list[Edit]:
        holders = [
            index
            for index, each in enumerate(self._sections)
            if each.sh_type != elves.SHT_NOBITS
            and each.sh_size
            and each.sh_offset < offset + size
            and offset < each.sh_offset + each.sh_size
        ]
        if len(holders) != 1:
            raise NotProvedError("another section shares its bytes")
        section = self._sections[holders[0]]
        layout = packing.packed(slots, offset, section.sh_addralign)
        edits = References(self._elf, self._sections, holders[0], layout).edits()
        freed = size - layout.size
        later = max([8, *(each.sh_addralign for each in self._sections if each.sh_offset >= offset + size)])
        if self._segments and section.sh_flags & elves.SHF_ALLOC:
            cut = self._split_segment(section, layout.size, later)
        else:
            cut = freed - freed % max(
                [later, *(each.p_align for each in self._segments if each.p_offset >= offset + size)]
            )
        self._new_sizes[holders[0]] = layout.size
        self._cuts.append((offset + size, cut))
        return [*edits, Edit(offset, size, [*layout.pieces, Zeros(freed - cut)])]

    def _split_segment(self, section: SectionHeader, new_size: int, section_alignment: int) -> int:
        """Stop mapping the freed range, and say how much of it can leave the file."""
        start, end = section.sh_offset + new_size, section.sh_offset + section.sh_size
        segments = list(self._segments)
        covering = [
            each for each in segments if each.p_offset < end and section.sh_offset < each.p_offset + each.p_filesz
        ]
        if (
            len(covering) != 1
            or covering[0].p_type != elves.PT_LOAD
            or covering[0].p_offset + covering[0].p_filesz < end
        ):
            raise NotProvedError("it is not inside exactly one loadable segment")
        if self._elf.header.e_phoff >= end and any(each.p_type == _PT_INTERP for each in segments):
            # Linux before 5.18 takes this table's address to be the load address plus its file offset.
            raise NotProvedError("the executable's program headers come after it")

        # A segment's offset and address must stay equal modulo its alignment. Many are aligned to 2 MiB for no need.
        # The load address must still suit every section, including those before this one.
        mapped = [each.sh_addralign for each in self._sections if each.sh_flags & elves.SHF_ALLOC]
        step = max(_PAGE[self._elf.header.e_machine], section_alignment, *mapped)
        step = min(step, max(each.p_align for each in segments if each.p_type == elves.PT_LOAD)) or step
        cut = (end - start) // step * step
        if cut < _PAGE[coderefs.X86_64]:
            raise NotProvedError("less than a page was freed")

        whole = covering[0]
        agrees = whole.p_vaddr - whole.p_offset == section.sh_addr - section.sh_offset
        if not agrees or max(whole.p_vaddr, whole.p_paddr) + whole.p_memsz >> 64 or whole.p_memsz < whole.p_filesz:
            raise NotProvedError("its segment's addresses or sizes are impossible")
        halves = [whole._replace(p_filesz=start - whole.p_offset, p_memsz=start - whole.p_offset)]
        if whole.p_memsz > end - whole.p_offset:
            segments.remove(_spare(self._elf, segments))
            following = [
                each.sh_addr
                for each in self._sections
                if each.sh_flags & elves.SHF_ALLOC and each.sh_addr >= section.sh_addr + section.sh_size
            ]
            skip = min(min(following, default=whole.p_vaddr + end - whole.p_offset) - whole.p_vaddr, whole.p_filesz)
            moved = {name: getattr(whole, name) + skip for name in ("p_offset", "p_vaddr", "p_paddr")}
            halves.append(whole._replace(**moved, p_filesz=whole.p_filesz - skip, p_memsz=whole.p_memsz - skip))
        place = segments.index(whole)
        segments[place : place + 1] = halves
        lower = any(each.p_type == elves.PT_LOAD and cut % max(each.p_align, 1) for each in segments)
        self._segments = [
            each._replace(p_align=min(each.p_align, step)) if lower and each.p_type == elves.PT_LOAD else each
            for each in segments
        ]
        return cut

    def table_edits(self) -> list[Edit]:
        if not self._cuts:
            return []

        def moved(offset: int) -> int:
            # An empty section can sit inside the freed range.
            return offset - sum(min(max(offset - end + cut, 0), cut) for end, cut in self._cuts)

        header = self._elf.header
        sections = [
            each._replace(sh_offset=moved(each.sh_offset), sh_size=self._new_sizes.get(index, each.sh_size))
            for index, each in enumerate(self._sections)
        ]
        segments = [each._replace(p_offset=moved(each.p_offset)) for each in self._segments]
        new_header = header._replace(e_phoff=moved(header.e_phoff), e_shoff=moved(header.e_shoff))
        edits = [
            overwrite(16, elves.HEADER64.pack(*new_header)[16:]),
            overwrite(header.e_shoff, b"".join(elves.SECTION64.pack(*each) for each in sections)),
        ]
        return edits + [overwrite(header.e_phoff, b"".join(elves.SEGMENT64.pack(*each) for each in segments))] * bool(
            segments
        )


def _spare(elf: Elf, segments: list[Segment]) -> Segment:
    """A program header that loading does not need. The notes that one describes stay, with their sections."""
    properties = {each.p_offset for each in segments if each.p_type == _PT_GNU_PROPERTY}
    notes = [each for each in segments if each.p_type == elves.PT_NOTE]
    # An 8-aligned note holds the CET or BTI marks. It can go only if PT_GNU_PROPERTY also points at them.
    choices = [each for each in segments if each.p_type == _PT_NULL]
    choices += [each for each in notes if each.p_offset in properties] + [each for each in notes if each.p_align < 8]
    # lld describes the program headers in a library too. GNU ld does not: loaders find them in the first segment.
    first = next(each for each in segments if each.p_type == elves.PT_LOAD)
    table_end = elf.header.e_phoff + len(segments) * elves.SEGMENT64.size
    is_program = elf.header.e_entry or any(each.p_type == _PT_INTERP for each in segments)
    if not is_program and first.p_offset == 0 and table_end <= first.p_filesz:
        choices += [each for each in segments if each.p_type == _PT_PHDR]
    if not choices:
        raise NotProvedError("there is no spare program header")
    return choices[0]
