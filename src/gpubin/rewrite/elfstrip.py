"""Taking debug sections and the static symbol table out of a linked ELF file. No allocated byte changes."""

from collections.abc import Sequence

from gpubin.hosts.elf import (
    ET_DYN,
    SECTION64,
    SHF_ALLOC,
    SHT_DYNSYM,
    SHT_NOBITS,
    SHT_NOTE,
    SHT_REL,
    SHT_RELA,
    SHT_SYMTAB,
    SYMBOL64,
    Elf,
    SectionHeader,
    string_at,
)
from gpubin.hosts.interface import is_debug_section
from gpubin.io.span import text
from gpubin.rewrite.elfdraft import Draft

_ET_EXEC, _SHT_PROGBITS, _SHT_STRTAB, _SHF_INFO_LINK, _SHN_LORESERVE = 2, 1, 3, 0x40, 0xFF00
# POWER, x86-64, aarch64 and RISC-V. GPU runtimes read the symbol tables of their own ELF files.
_HOST_MACHINES = (21, 62, 183, 243)

Range = tuple[int, int]


def is_linked_host(elf: Elf) -> bool:
    header = elf.header
    is_writable = elf.wide and header.ei_data == 1
    return is_writable and header.e_type in (_ET_EXEC, ET_DYN) and header.e_machine in _HOST_MACHINES


def strip(draft: Draft, protected: Sequence[Range]) -> None:
    """`protected` has the start and end of each range that must stay."""
    header = draft.header
    if not is_linked_host(draft.elf) or not 0 < header.e_shstrndx < header.e_shnum or _is_debug_file(draft):
        return
    mapped = [(each.p_offset, each.p_offset + each.p_filesz) for each in draft.segments]
    going = _unneeded(draft, [*protected, *mapped])
    if not going or draft.appended_at is not None:
        return
    ranges = _joined([draft.sections[index] for index in going])
    if ranges and draft.has_late_program_headers(ranges[0][0]):
        return
    old_count = len(draft.sections)
    _remove_headers(draft, going)
    if len(draft.sections) < old_count:
        ranges.append(
            (header.e_shoff + len(draft.sections) * SECTION64.size, header.e_shoff + old_count * SECTION64.size)
        )
    for start, end in ranges:
        # patchelf puts loadable segments after the debug sections.
        later = [each.p_align for each in draft.segments if each.p_offset >= end]
        later += [each.sh_addralign for each in draft.sections if each.sh_offset >= end]
        # patchelf also puts the section table inside a segment, whose other bytes must keep their addresses.
        is_mapped = any(first < end and start < last for first, last in mapped)
        draft.free(start, end, 0 if is_mapped else end - start - (end - start) % max([8, *later]))


def _is_debug_file(draft: Draft) -> bool:
    """A separate debug file has the headers of the loaded sections, but not their bytes."""
    loaded = [each for each in draft.sections if each.sh_flags & SHF_ALLOC]
    return all(each.sh_type in (SHT_NOBITS, SHT_NOTE) for each in loaded)


def _unneeded(draft: Draft, protected: Sequence[Range]) -> set[int]:
    sections, names = draft.sections, draft.elf.section_names()
    going = {index for index, each in enumerate(sections) if is_debug_section(text(string_at(names, each.sh_name)))}
    for index, each in enumerate(sections):
        if each.sh_type == SHT_SYMTAB and each.sh_link < len(sections):
            going |= {index, each.sh_link} if sections[each.sh_link].sh_type == _SHT_STRTAB else {index}
    going = {
        index
        for index in going - {0, draft.header.e_shstrndx}
        for each in [sections[index]]
        if not each.sh_flags & SHF_ALLOC
        and not any(start < each.sh_offset + each.sh_size and each.sh_offset < end for start, end in protected)
    }
    # The relocations that --emit-relocs leaves need the symbols. Those of a static program only name the table.
    while needed := going & {
        each.sh_link for index, each in enumerate(sections) if index not in going and not each.sh_flags & SHF_ALLOC
    }:
        going -= needed
    return going


def _joined(sections: Sequence[SectionHeader]) -> list[Range]:
    ranges: list[Range] = []
    for each in sorted(sections, key=lambda each: each.sh_offset):
        if each.sh_size and each.sh_type != SHT_NOBITS:
            start = ranges.pop()[0] if ranges and ranges[-1][1] == each.sh_offset else each.sh_offset
            ranges.append((start, each.sh_offset + each.sh_size))
    return ranges


def _remove_headers(draft: Draft, going: set[int]) -> None:
    """A section that a staying symbol names keeps its index: an empty header stands in for any that goes before."""
    highest = 0
    for index, each in enumerate(draft.elf.section_headers()):
        if each.sh_type in (SHT_SYMTAB, SHT_DYNSYM) and index not in going:
            table = draft.elf.span.sub(each.sh_offset, each.sh_size - each.sh_size % SYMBOL64.size, "symbol table")
            highest = max([highest, *(used for used in set(table.view().cast("H")[3::12]) if used < _SHN_LORESERVE)])
    staying = [index for index in range(len(draft.sections)) if index not in going or index <= highest]
    numbers = {old: new for new, old in enumerate(staying) if old not in going}

    def renumbered(index: int) -> SectionHeader:
        each = draft.sections[index]
        if index in going:
            return SectionHeader(0, _SHT_PROGBITS, 0, 0, each.sh_offset, 0, 0, 0, 1, 0)
        names_section = each.sh_type in (SHT_REL, SHT_RELA) or each.sh_flags & _SHF_INFO_LINK
        info = numbers.get(each.sh_info, 0) if names_section else each.sh_info
        return each._replace(sh_link=numbers.get(each.sh_link, 0), sh_info=info)

    draft.sections = [renumbered(index) for index in staying]
    draft.header = draft.header._replace(e_shstrndx=numbers[draft.header.e_shstrndx])
