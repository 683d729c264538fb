"""An ELF file that is being changed: its tables as they will be, and the edits to its other bytes.

Every offset is one of the old file. `edits` closes the gaps at the very end, so that steps need not know of each other.
"""

from collections.abc import Sequence
from functools import cached_property

from gpubin.errors import refusal
from gpubin.hosts.elf.read import HEADER64, PT_INTERP, PT_LOAD, SECTION64, SEGMENT64, SHT_NOBITS, Elf, Segment
from gpubin.io.pieces import Edit, Piece, Zeros, edited, length, overwrite
from gpubin.io.span import Span


class NotProvedError(Exception):
    """It is not certain that an edit is safe. The message says why."""


class Draft:
    """Only 64-bit little-endian files can be written."""

    def __init__(self, span: Span) -> None:
        self.elf = Elf(span)
        self.header = self.elf.header
        self.sections = self.elf.section_headers()
        self.segments = self.elf.segments()
        self.patches: list[Edit] = []
        """Edits that keep their length. Those in a range that is copied follow it; those in one that is freed go."""
        self._old_tables = (list(self.sections), list(self.segments))
        self._copies: list[tuple[int, int, int]] = []
        self._freed: list[tuple[int, int, int]] = []
        self._appended: list[tuple[int, Sequence[Piece]]] = []

    @property
    def loads(self) -> list[Segment]:
        return [segment for segment in self.segments if segment.p_type == PT_LOAD]

    @property
    def has_interpreter(self) -> bool:
        return any(segment.p_type == PT_INTERP for segment in self.segments)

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
        elf, header, (sections, segments) = self.elf, self.elf.header, self._old_tables
        ends = [header.e_shoff + elf.section_table().size, header.e_phoff + header.e_phnum * header.e_phentsize]
        ends += [segment.end for segment in segments]
        end = max(ends + [section.end for section in sections if section.sh_type != SHT_NOBITS])
        return end if end > elf.span.size or elf.span.skip_zeros(end) < elf.span.size else None

    def has_late_program_headers(self, offset: int) -> bool:
        """Linux before 5.18 takes the address of a program's headers to be its load address plus their file offset."""
        return self.header.e_phoff >= offset and self.has_interpreter

    def edits(self) -> list[Edit]:
        span, patches, appended, edits = self.elf.span, self.patches, list(self._appended), []
        for start, size, destination in self._copies:
            inside = [edit._replace(offset=edit.offset - start) for edit in patches if 0 <= edit.offset - start < size]
            patches = [edit for edit in patches if not 0 <= edit.offset - start < size]
            pieces = edited(span.sub(start, size, "section"), inside)
            if destination < span.size:
                edits.append(Edit(destination, size, pieces))
            else:
                appended.append((destination, pieces))
        for start, end, cut in self._freed:
            patches = [edit for edit in patches if not start <= edit.offset < end]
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

        for load in (load for load in self.loads if load.p_filesz):
            shift = load.p_offset - moved(load.p_offset)
            if load.end - moved(load.end) != shift or shift % max(load.p_align, 1):
                where = f"{self.elf.span.location().path} would load other bytes at {load.p_vaddr:#x}"
                raise refusal(f"{where}, which is a fault in gpubin")

        header = self.header
        new_header = header._replace(
            e_phoff=moved(header.e_phoff),
            e_shoff=moved(header.e_shoff),
            e_phnum=len(self.segments),
            e_shnum=header.e_shnum and len(self.sections),
        )
        sections = b"".join(SECTION64.pack(*row._replace(sh_offset=moved(row.sh_offset))) for row in self.sections)
        segments = b"".join(SEGMENT64.pack(*row._replace(p_offset=moved(row.p_offset))) for row in self.segments)
        tables = ((16, HEADER64.pack(*new_header)[16:]), (header.e_shoff, sections), (header.e_phoff, segments))
        return [overwrite(offset, data) for offset, data in tables if data]
