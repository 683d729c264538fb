"""The debug sections of a GPU's ELF file, which both vendors fill with DWARF."""

from gpubin.hosts import dwarf
from gpubin.hosts.elf.read import Elf
from gpubin.hosts.interface import is_debug_section
from gpubin.io.limits import Meter
from gpubin.io.span import Span

_SHF_COMPRESSED = 0x800


class DebugSections:
    def __init__(self, elf: Elf, meter: Meter) -> None:
        self._span, self._meter = elf.span, meter
        self._all = elf.sections(meter)
        flags = (row[2] for row in elf.brief_sections())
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
