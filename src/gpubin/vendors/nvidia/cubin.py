"""Cubins: ELF files of NVIDIA machine code, with one `.text.NAME` section for each function."""

import re
from collections.abc import Sequence
from functools import lru_cache

from gpubin.errors import UnsupportedError
from gpubin.hosts.elf import ET_REL, SHF_EXECINSTR, SHT_NOTE, SHT_REL, SHT_RELA, SHT_SYMTAB, Elf
from gpubin.io.limits import Meter
from gpubin.io.span import Span
from gpubin.model import ConstantBank, Contents, Detail, Kernel
from gpubin.vendors.entry import EM_CUDA, code_hash
from gpubin.vendors.nvidia import attributes

_OLD_ABI, _NEW_ABI = 0x33, 0x41
_INFO, _COMPAT = 0x70000000, 0x70000086
# In relocatable cubins, global, local and shared memory have section types of their own, which hold no bytes.
EMPTY_SECTION_TYPES = frozenset({0x70000007, 0x70000009, 0x7000000A, 0x70000015})
_RELOCATIONS = (SHT_RELA, SHT_REL)
_MERCURY = 0x10000000
_ENTRY_SYMBOL = 0x10
_UNKNOWN_STACK = 0xFFFFFFFF
_SYMBOL_MASK = 0xFFFFFF

_DATA_SECTION = re.compile(rb"\.nv\.(?:constant(\d{1,3})|global)")
_ARCH_OPTION = re.compile(rb"-arch[ =]sm_(\d{1,4})([af])\b")
_RELEASE = re.compile(rb"release (\d{1,3})\.(\d{1,2})")

# The fields of a kernel on either side of its code size.
_NINE_UNKNOWN, _SEVEN_UNKNOWN = (None,) * 9, (None,) * 7
_NOTE_TYPES = (SHT_NOTE, _COMPAT)
# The type, offset and size of a section.
Note = tuple[int, int, int]


def read_target(span: Span) -> str | None:
    elf = _open(span)
    return _identify(elf, [(row[1], row[3], row[4]) for row in elf.brief_sections() if row[1] in _NOTE_TYPES])[0]


def _open(span: Span) -> Elf:
    elf = Elf(span)
    if elf.header.e_machine != EM_CUDA:
        raise span.damage(f"not a cubin: its ELF machine is {elf.header.e_machine}")
    if elf.header.ei_osabi not in (_OLD_ABI, _NEW_ABI):
        raise UnsupportedError(span.location(), f"cubin has an unknown header layout (OS ABI {elf.header.ei_osabi:#x})")
    return elf


def _identify(elf: Elf, notes: Sequence[Note]) -> tuple[str | None, tuple[int, int] | None]:
    """The target, and the version of the toolkit."""
    flags, version = elf.header.e_flags, elf.header.e_version
    if elf.header.ei_osabi == _OLD_ABI:
        sm = flags & 0xFF
        # Some sm_50 cubins set this bit without being architecture-specific.
        suffix = "a" if flags & 0x800 and sm >= 90 else ""
        return f"sm_{sm}{suffix}" if sm else None, _old_toolkit(version)

    sm, suffix, releases = flags >> 8 & 0xFF, "a" if flags & 8 else "", []
    for section_type, offset, size in notes[:8]:
        section = elf.span.sub(offset, min(size, 1 << 16), "section")
        view = section.view()
        if section_type == _COMPAT:
            found = attributes.records(view, 0, len(view), section)
            if any(attribute == attributes.ARCH_SPECIFIC and value == 1 for attribute, value, _ in found):
                suffix = "a"
            continue
        # No field tells sm_100f from sm_100. Only the note that records the assembler's options does.
        if (option := _ARCH_OPTION.search(view)) and int(option[1]) == sm:
            suffix = suffix or option[2].decode()
        releases += [(int(major), int(minor)) for major, minor in _RELEASE.findall(view)]
    return f"sm_{sm}{suffix}" if sm else None, max(releases, default=None)


def _old_toolkit(version: int) -> tuple[int, int] | None:
    return divmod(version, 10) if 10 <= version < 1000 else None


def toolkit_from_start(start: bytes) -> tuple[int, int] | None:
    """The toolkit's major version at least, from a cubin's first few kilobytes."""
    if len(start) >= 24 and start[7] == _OLD_ABI:
        return _old_toolkit(int.from_bytes(start[20:24], "little"))
    if release := _RELEASE.search(start):
        return int(release[1]), int(release[2])
    # The section names come first, and CUDA 13 renamed this one.
    return (13, 0) if b".note.nv.cuinfo\0" in start else (12, 8) if b".note.nv.cuver\0" in start else None


class _Sections:
    """One pass over the section table, sorted by what each section says about which function."""

    def __init__(self, elf: Elf, names: bytes, meter: Meter) -> None:
        self.code: list[tuple[int, int, int, int, int]] = []
        self.info: dict[int, tuple[int, int]] = {}
        self.shared: dict[int, int] = {}
        self.banks: dict[int, tuple[ConstantBank, ...]] = {}
        self.module_info: dict[tuple[int, int], None] = {}
        self.notes: list[Note] = []
        self.symbols = (0, 0)
        self.has_data = False

        code, info, shared, banks = self.code, self.info, self.shared, self.banks
        spent, limit = 0, elf.span.size
        for index, (name, section_type, flags, offset, size, owner) in enumerate(elf.brief_sections()):
            # Mercury sections are a second copy of the code and its tables, in another encoding.
            if flags & _MERCURY or section_type in _RELOCATIONS:
                continue
            if section_type == _INFO:
                if offset + size > limit:
                    elf.span.check(offset, size, "attribute section")
                if owner:
                    info[owner] = (offset, offset + size)
                    spent += size
                else:
                    self.module_info[offset, offset + size] = None
            elif flags & SHF_EXECINSTR:
                code.append((index, name, offset, size, owner))
            elif (prefix := names[name : name + 14]) == b".nv.constant0." and owner and owner not in banks:
                banks[owner] = _parameter_bank(size)
            elif prefix[:11] == b".nv.shared.":
                shared[owner] = size
            elif prefix[:6] == b".text.":
                code.append((index, name, offset, size, owner))
            elif section_type == SHT_SYMTAB:
                self.symbols = (offset, size)
            elif section_type in _NOTE_TYPES:
                self.notes.append((section_type, offset, size))
            elif match := _DATA_SECTION.match(names, name):
                if not owner:
                    self.has_data = self.has_data or size > 0
                elif match[1]:
                    banks[owner] = (*banks.get(owner, ())[:31], ConstantBank(int(match[1]), size))
        meter.spend(spent + sum(end - start for start, end in self.module_info))


@lru_cache(maxsize=1024)
def _parameter_bank(size: int) -> tuple[ConstantBank, ...]:
    return (ConstantBank(0, size),)


def read(span: Span, detail: Detail, meter: Meter) -> Contents:
    span = span.loaded()
    view, elf = span.view(), _open(span)
    if not elf.header.e_shoff:
        raise span.damage("cubin has no section table, so its kernels cannot be found")
    names = elf.section_names()
    sections = _Sections(elf, names, meter)
    visibility = elf.symbol_others(*sections.symbols)
    registers: dict[int, int] = {}
    stacks: dict[int, int] = {}
    for start, end in sections.module_info if detail.resources else ():
        attributes.read_module(view, start, end, span, registers, stacks)

    kernels = []
    for index, name_offset, offset, size, word in sections.code:
        symbol = word & _SYMBOL_MASK
        if symbol >= len(visibility) or name_offset >= len(names) or offset + size > span.size:
            raise span.damage(f"code section {index} refers to a symbol, name or bytes that do not exist")
        is_kernel = visibility[symbol] & _ENTRY_SYMBOL != 0
        if not (is_kernel or detail.functions):
            continue
        name = names[name_offset : names.find(0, name_offset)].removeprefix(b".text.")
        meter.spend(len(name) + size)
        digest = code_hash(view[offset : offset + size]) if detail.code_hash else None
        if not detail.resources:
            kernels.append(
                Kernel(
                    name.decode("utf-8", "backslashreplace"),
                    is_kernel,
                    *_NINE_UNKNOWN,
                    size,
                    *_SEVEN_UNKNOWN,
                    None,
                    digest,
                )
            )
            continue
        start, end = sections.info.get(index, (0, 0))
        param_bytes, threads, required, cluster, rank = attributes.read_launch(view, start, end, span)
        params = None
        if detail.params or (is_kernel and param_bytes is None):
            params = attributes.read_params(view, start, end, span)
            if is_kernel and param_bytes is None:
                param_bytes = max((param.offset + param.size for param in params), default=0)
        stack = stacks.get(symbol, 0)
        kernels.append(
            Kernel(
                name.decode("utf-8", "backslashreplace"),
                is_kernel,
                registers.get(symbol, word >> 24 or None),
                None,
                None,
                None if stack == _UNKNOWN_STACK else stack,
                True if stack == _UNKNOWN_STACK else None,
                sections.shared.get(index, 0),
                None,
                None,
                param_bytes,
                size,
                threads,
                required,
                cluster,
                rank,
                32,
                sections.banks.get(index, ()),
                None,
                params if detail.params else None,
                digest,
            )
        )
    target, toolkit = _identify(elf, sections.notes)
    return Contents(target, kernels, sections.has_data, toolkit=toolkit, relocatable=elf.header.e_type == ET_REL)
