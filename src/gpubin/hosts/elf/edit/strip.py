"""Taking debug sections and the static symbol table out of a linked ELF file. No allocated byte changes."""

from collections.abc import Sequence

from gpubin.hosts.elf import read as elf
from gpubin.hosts.elf.edit.draft import Draft
from gpubin.hosts.interface import is_debug_section
from gpubin.io.span import text

_SHT_PROGBITS, _SHT_STRTAB, _SHF_INFO_LINK, _SHN_LORESERVE = 1, 3, 0x40, 0xFF00
# POWER, x86-64, aarch64 and RISC-V. GPU runtimes read the symbol tables of their own ELF files.
_HOST_MACHINES = (21, 62, 183, 243)

Range = tuple[int, int]


def is_linked_host(file: elf.Elf) -> bool:
    header = file.header
    is_writable = file.wide and header.ei_data == 1
    return is_writable and header.e_type in (elf.ET_EXEC, elf.ET_DYN) and header.e_machine in _HOST_MACHINES


def strip(draft: Draft, protected: Sequence[Range]) -> None:
    """`protected` has the start and end of each range that must stay. The file must pass `is_linked_host`."""
    header = draft.header
    if not 0 < header.e_shstrndx < header.e_shnum or _is_debug_file(draft):
        return
    mapped = [(segment.p_offset, segment.end) for segment in draft.segments]
    going = _unneeded(draft, [*protected, *mapped])
    if not going or draft.appended_at is not None:
        return
    ranges = _joined([draft.sections[index] for index in going])
    if ranges and draft.has_late_program_headers(ranges[0][0]):
        return
    _remove_headers(draft, going)
    if (count := len(draft.sections)) < header.e_shnum:
        row = elf.SECTION64.size
        ranges.append((header.e_shoff + count * row, header.e_shoff + header.e_shnum * row))
    for start, end in ranges:
        # patchelf puts loadable segments after the debug sections.
        later = [segment.p_align for segment in draft.segments if segment.p_offset >= end]
        later += [section.sh_addralign for section in draft.sections if section.sh_offset >= end]
        # patchelf also puts the section table inside a segment, whose other bytes must keep their addresses.
        is_mapped = any(first < end and start < last for first, last in mapped)
        draft.free(start, end, 0 if is_mapped else end - start - (end - start) % max([8, *later]))


def _is_debug_file(draft: Draft) -> bool:
    """A separate debug file has the headers of the loaded sections, but not their bytes."""
    return all(section.sh_type in (elf.SHT_NOBITS, elf.SHT_NOTE) for section in draft.sections if section.is_loaded)


def _unneeded(draft: Draft, kept: Sequence[Range]) -> set[int]:
    def is_free(section: elf.SectionHeader) -> bool:
        return not (section.is_loaded or any(start < section.end and section.sh_offset < end for start, end in kept))

    sections, names, going = draft.sections, draft.elf.section_names(), set()
    for index, section in enumerate(sections):
        if section.sh_type == elf.SHT_SYMTAB and section.sh_link < len(sections):
            going |= {index, section.sh_link} if sections[section.sh_link].sh_type == _SHT_STRTAB else {index}
        if is_debug_section(text(elf.string_at(names, section.sh_name))):
            going.add(index)
    going = {index for index in going - {0, draft.header.e_shstrndx} if is_free(sections[index])}
    # The relocations that --emit-relocs leaves need the symbols. Those of a static program only name the table.
    links = {index: section.sh_link for index, section in enumerate(sections) if not section.is_loaded}
    while needed := going & {link for index, link in links.items() if index not in going}:
        going -= needed
    return going


def _joined(sections: Sequence[elf.SectionHeader]) -> list[Range]:
    ranges: list[Range] = []
    for section in sorted(sections, key=lambda section: section.sh_offset):
        if section.has_bytes:
            start = ranges.pop()[0] if ranges and ranges[-1][1] == section.sh_offset else section.sh_offset
            ranges.append((start, section.end))
    return ranges


def _remove_headers(draft: Draft, going: set[int]) -> None:
    """A section that a staying symbol names keeps its index: an empty header stands in for any that goes before."""
    highest = 0
    for index, table in enumerate(draft.elf.section_headers()):
        if table.sh_type in elf.SYMBOL_TABLES and index not in going:
            data = draft.elf.whole_rows(elf.SYMBOL64, table.sh_offset, table.sh_size, "symbol table")
            highest = max([highest, *(used for used in set(data.view().cast("H")[3::12]) if used < _SHN_LORESERVE)])
    staying = [index for index in range(len(draft.sections)) if index not in going or index <= highest]
    numbers = {old: new for new, old in enumerate(staying) if old not in going}

    def renumbered(index: int) -> elf.SectionHeader:
        section = draft.sections[index]
        if index in going:
            return elf.SectionHeader(0, _SHT_PROGBITS, 0, 0, section.sh_offset, 0, 0, 0, 1, 0)
        names_section = section.sh_type in (elf.SHT_REL, elf.SHT_RELA) or section.sh_flags & _SHF_INFO_LINK
        info = numbers.get(section.sh_info, 0) if names_section else section.sh_info
        return section._replace(sh_link=numbers.get(section.sh_link, 0), sh_info=info)

    draft.sections = [renumbered(index) for index in staying]
    draft.header = draft.header._replace(e_shstrndx=numbers[draft.header.e_shstrndx])
