"""The debug sections of a GPU's ELF file, which both vendors fill with DWARF: reading them, and emptying them."""

import math
import re

from gpubin.hosts import dwarf
from gpubin.hosts.elf import read as elf
from gpubin.hosts.elf.edit.draft import Draft
from gpubin.hosts.interface import is_debug_section
from gpubin.io.limits import Meter
from gpubin.io.pieces import edited, joined
from gpubin.io.span import Span

_SHF_COMPRESSED = 0x800
_DEBUG_NAME = re.compile(rb"(?:\.nv\.merc)?(?:\.rela?)?\.(?:z|nv_)?debug_")
_Range = tuple[int, int]


class DebugSections:
    def __init__(self, file: elf.Elf, meter: Meter) -> None:
        self._span, self._meter = file.span, meter
        self._all = file.sections(meter)
        flags = (row[2] for row in file.brief_sections())
        self._plain = {each.name: each for each, f in zip(self._all, flags, strict=True) if not f & _SHF_COMPRESSED}

    def get(self, name: str) -> Span | None:
        """None if it is missing or compressed."""
        found = self._plain.get(name)
        return None if found is None else self._span.sub(found.offset, found.size, name)

    def size(self) -> int:
        """Without `.debug_frame`, which release builds have too. Sections that share their bytes count once."""
        ranges = {
            (each.offset, each.size)
            for each in self._all
            if (is_debug_section(each.name.removeprefix(".nv.merc")) or ".nv_debug_" in each.name)
            and not each.name.endswith(".debug_frame")
        }
        return min(sum(size for _, size in ranges), self._span.size)

    def sources(self) -> tuple[str, ...]:
        lines = self.get(".debug_line")
        if lines is None:
            return ()
        strings = {form: found.read() for form, name in dwarf.STRING_SECTIONS.items() if (found := self.get(name))}
        relocated = ".rela.debug_line" not in self._plain
        return tuple(dict.fromkeys(dwarf.source_files(lines, strings if relocated else None, self._meter)))


def stripped(span: Span, meter: Meter, empty_types: frozenset[int] = frozenset()) -> bytes | str | None:
    """As `CodeKind.strip`. The sections stay in the table, so that nothing is renumbered.

    `empty_types` are further section types that hold no bytes.
    """
    file = elf.Elf(span)
    names = file.section_names()
    if names.count(b"debug_") == names.count(b"debug_frame"):
        return None
    headers = file.section_headers()
    meter.spend(len(headers))
    debug = {index for index, each in enumerate(headers) if _is_debug(elf.string_at(names, each.sh_name))}
    if not any(headers[index].sh_size for index in debug):
        return None
    if span.peek(2, 4) != b"\x02\x01" or any(headers[index].is_loaded for index in debug):
        return "with an unusual layout"

    header, segments, no_bytes = file.header, file.segments(), {0, elf.SHT_NOBITS, *empty_types}
    used = [(s.sh_offset, s.sh_size) for i, s in enumerate(headers) if i not in debug and s.sh_type not in no_bytes]
    used += [(0, header.e_ehsize), (header.e_shoff, file.section_table().size), (span.size, 1)]
    used += [(header.e_phoff, len(segments) * elf.SEGMENT64.size), *((s.p_offset, s.p_filesz) for s in segments)]
    alignments = [(s.sh_offset, s.sh_addralign) for s in headers] + [(s.p_offset, s.p_align) for s in segments]
    gaps = _gaps(used, [(headers[i].sh_offset, headers[i].sh_size) for i in debug], alignments)
    draft = Draft(span)
    for index in debug:
        draft.sections[index] = headers[index]._replace(sh_size=0)
    for gap in gaps:
        draft.free(*gap)
    return joined(edited(span, draft.edits()))


def _is_debug(name: bytes) -> bool:
    """With their relocations, and the copies for Mercury code. Release builds have `.debug_frame` too."""
    return bool(_DEBUG_NAME.match(name)) and not name.endswith(b".debug_frame")


def _gaps(used: list[_Range], debug: list[_Range], alignments: list[_Range]) -> list[tuple[int, int, int]]:
    """The start and end of each unused range with debug data, and how much can go with all that follows aligned."""
    gaps, end = [], 0
    for start, size in sorted(each for each in used if each[1]):
        if any(end <= offset < start for offset, length in debug if length):
            step = math.lcm(8, *(alignment for offset, alignment in alignments if alignment and offset >= start))
            gaps.append((end, start, (start - end) // step * step))
        end = max(end, start + size)
    return gaps
