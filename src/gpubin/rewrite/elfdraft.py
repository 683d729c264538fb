"""An ELF file that is being changed: its tables as they will be, and the edits to its other bytes.

Every offset is one of the old file. `edits` closes the gaps at the very end, so that steps need not know of each other.
"""

from collections.abc import Sequence
from functools import cached_property

from gpubin.errors import RefusedError
from gpubin.hosts.elf import HEADER64, PT_LOAD, SECTION64, SEGMENT64, SHT_NOBITS, Elf
from gpubin.io.pieces import Edit, Piece, Zeros, edited, length, overwrite
from gpubin.io.span import Span
from gpubin.rewrite.packing import NotProvedError

PT_NULL, PT_INTERP, PT_PHDR, PT_GNU_PROPERTY = 0, 3, 6, 0x6474E553


class Draft:
    """Only 64-bit little-endian files can be written."""

    def __init__(self, span: Span, gpu_sections: Sequence[Span] = ()) -> None:
        self.elf = Elf(span)
        self.gpu_offsets = {each.start - span.start for each in gpu_sections}
        """Where the sections of GPU code start. Their bytes hold no host address."""
        self.header = self.elf.header
        self.sections = self.elf.section_headers()
        self.segments = self.elf.segments()
        self.patches: list[Edit] = []
        """Edits that keep their length. Those in a range that is copied follow it; those in one that is freed go."""
        self._old_tables = (list(self.sections), list(self.segments))
        self._copies: list[tuple[int, int, int]] = []
        self._freed: list[tuple[int, int, int]] = []
        self._appended: list[tuple[int, Sequence[Piece]]] = []

    def copy(self, offset: int, size: int, destination: int) -> None:
        """The destination is a range that nothing else writes, or lies past the end of the file."""
        self._copies.append((offset, size, destination))

    def append(self, offset: int, pieces: Sequence[Piece]) -> None:
        """Put these at an offset past the end of the file."""
        self._appended.append((offset, pieces))

    def end(self) -> int:
        """The first offset past the file and all that has been appended."""
        return max([self.elf.span.size, *(offset + length(pieces) for offset, pieces in self._appended)])

    def free(self, start: int, end: int, cut: int) -> None:
        """Zero a range, and take its last `cut` bytes out of the file."""
        self._freed.append((start, end, cut))

    @cached_property
    def appended_at(self) -> int | None:
        """Where data starts that no header describes. It may be found by its offset, or from the end."""
        elf = self.elf
        ends = [
            elf.header.e_shoff + elf.section_table().size,
            *(each.p_offset + each.p_filesz for each in elf.segments()),
        ]
        ends += [elf.header.e_phoff + elf.header.e_phnum * elf.header.e_phentsize]
        end = max(
            ends + [each.sh_offset + each.sh_size for each in elf.section_headers() if each.sh_type != SHT_NOBITS]
        )
        return end if end > elf.span.size or elf.span.skip_zeros(end) < elf.span.size else None

    def require_nothing_appended(self) -> None:
        if self.appended_at is not None:
            raise NotProvedError(f"the data appended at offset {self.appended_at:#x} has to stay where it is")

    def has_late_program_headers(self, offset: int) -> bool:
        """Linux before 5.18 takes the address of a program's headers to be its load address plus their file offset."""
        return self.header.e_phoff >= offset and any(each.p_type == PT_INTERP for each in self.segments)

    def edits(self) -> list[Edit]:
        span, patches, appended, edits = self.elf.span, self.patches, list(self._appended), []
        for start, size, destination in self._copies:
            inside = [each._replace(offset=each.offset - start) for each in patches if 0 <= each.offset - start < size]
            patches = [each for each in patches if not 0 <= each.offset - start < size]
            pieces = edited(span.sub(start, size, "section"), inside)
            if destination < span.size:
                edits.append(Edit(destination, size, pieces))
            else:
                appended.append((destination, pieces))
        for start, end, cut in self._freed:
            patches = [each for each in patches if not start <= each.offset < end]
            edits.append(Edit(start, end - start, [Zeros(end - start - cut)]))
        position = span.size
        for offset, added in sorted(appended, key=lambda item: item[0]):
            edits.append(Edit(span.size, 0, [Zeros(offset - position), *added]))
            position = offset + length(added)
        return [*edits, *patches, *self._table_edits()]

    def _table_edits(self) -> list[Edit]:
        if not self._freed and (self.sections, self.segments) == self._old_tables:
            return []

        def moved(offset: int) -> int:
            # An empty section can sit inside the freed range.
            return offset - sum(min(max(offset - end + cut, 0), cut) for _, end, cut in self._freed)

        for each in (each for each in self.segments if each.p_type == PT_LOAD and each.p_filesz):
            shift, end = each.p_offset - moved(each.p_offset), each.p_offset + each.p_filesz
            if end - moved(end) != shift or shift % max(each.p_align, 1):
                where = f"{self.elf.span.location().path} would load other bytes at {each.p_vaddr:#x}"
                raise RefusedError(f"nothing was written, because {where}, which is a fault in gpubin")

        header = self.header
        new_header = header._replace(
            e_phoff=moved(header.e_phoff),
            e_shoff=moved(header.e_shoff),
            e_phnum=len(self.segments),
            e_shnum=header.e_shnum and len(self.sections),
        )
        sections = b"".join(SECTION64.pack(*each._replace(sh_offset=moved(each.sh_offset))) for each in self.sections)
        segments = b"".join(SEGMENT64.pack(*each._replace(p_offset=moved(each.p_offset))) for each in self.segments)
        tables = ((16, HEADER64.pack(*new_header)[16:]), (header.e_shoff, sections), (header.e_phoff, segments))
        return [overwrite(offset, data) for offset, data in tables if data]
