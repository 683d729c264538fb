"""AMDGPU code objects: ELF files whose notes describe the kernels, and whose `.comment` and DWARF describe the build.

Specification: https://llvm.org/docs/AMDGPUUsage.html#elf-code-object
"""

import re
import struct
from collections.abc import Iterator, Sequence
from functools import lru_cache

from gpubin.hosts import dwarf
from gpubin.hosts.elf import read as elf
from gpubin.io.limits import Meter
from gpubin.io.span import Span, text
from gpubin.model import BuildInfo, Contents, Debug, Detail, Kernel, Mix, Param
from gpubin.vendors.amd import metadata, targets
from gpubin.vendors.debugdata import DebugSections
from gpubin.vendors.entry import EM_AMDGPU, Entry, code_hash, payload_kind

_HSA = 64
_METADATA, _V2_METADATA, _ISA_NAME = (b"AMDGPU", 32), (b"AMD", 10), (b"AMD", 11)
# Code object v2 gave kernels a symbol type of their own.
_WANTED_SYMBOLS = {elf.STT_OBJECT, elf.STT_FUNC, 10}
_DESCRIPTOR = struct.Struct("<III44xH6x")
_WAVE32 = 1 << 10

# The opcode of `s_getpc_b64`, by generation.
_GETPC = {6: 0x1F, 7: 0x1F, 8: 0x1C, 9: 0x1C, 10: 0x1F, 11: 0x47, 12: 0x47}
_ADD_LOW, _ADD_HIGH, _ADD_BOTH, _ADD_BOTH_WIDE = 0x8000FF00, 0x8200FF00, 0xA980FF00, 0xA980FE00
# gfx11 and gfx12 put waits and a sign extension in between.
_REACH = 10

_CLANG = re.compile(r"(.{0,40}clang) version (\S+)")
_ROCM = re.compile(r"\broc-(\d+(?:\.\d+)+)")


# The section index, address and size of a symbol.
Place = tuple[int, int, int]


def _open(span: Span) -> elf.Elf:
    file = elf.Elf(span)
    if file.header.e_machine != EM_AMDGPU:
        raise span.damage(f"not an AMD code object: its ELF machine is {file.header.e_machine}")
    file.check_tables()
    return file


def _notes(file: elf.Elf, sections: list[elf.SectionHeader], meter: Meter) -> Iterator[tuple[tuple[bytes, int], Span]]:
    ranges = [(section.sh_offset, section.sh_size) for section in sections if section.sh_type == elf.SHT_NOTE]
    ranges = ranges or [(each.p_offset, each.p_filesz) for each in file.segments() if each.p_type == elf.PT_NOTE]
    for offset, size in dict.fromkeys(ranges):
        section = file.span.sub(offset, size, "note section")
        meter.spend(size)
        if size and section.skip_zeros(0) >= size:
            raise section.damage("a note section is zeroed")
        for owner, note_type, body in elf.notes(section.loaded()):
            meter.spend_record()
            yield (owner, note_type), body


def _identify(
    file: elf.Elf, sections: list[elf.SectionHeader], record: type[metadata.TargetNote], meter: Meter
) -> tuple[str | None, str | None, list[metadata.KernelNote]]:
    """The target, the code object version, and as much about the kernels as `record` has room for."""
    noted = isa_name = None
    described: list[metadata.KernelNote] = []
    # A device link can leave several notes, each with some of the kernels.
    for kind, body in _notes(file, sections, meter):
        if kind == _METADATA:
            note = metadata.unpack(body, record, "metadata note")
            noted = noted or note.target
            described += note.kernels if isinstance(note, metadata.Note) else ()
        elif kind == _V2_METADATA and issubclass(record, metadata.Note):
            described += metadata.unpack_v2(body)
        elif kind == _ISA_NAME:
            isa_name = text(body.peek(256).rstrip(b"\0"))
    header = file.header
    hsa = header.ei_osabi == _HSA
    flagged = targets.from_flags(header.e_flags, with_features=hsa and header.ei_abiversion >= 2)
    # The ISA name comes last: v2 calls gfx906 with xnack "gfx907".
    target = (noted and targets.from_id(noted)) or flagged or (isa_name and targets.from_id(isa_name)) or None
    # Hand-written notes misstate the version, so the header decides that.
    return target, str(header.ei_abiversion + 2) if hsa else None, described


def read_target(span: Span, meter: Meter) -> tuple[str | None, str | None]:
    """The target and the code object version, without decoding the kernels' metadata."""
    file = _open(span)
    return _identify(file, file.section_headers(), metadata.TargetNote, meter)[:2]


def _check_symbols(file: elf.Elf, sections: Sequence[elf.SectionHeader], meter: Meter) -> None:
    """The notes alone would still list every kernel, but a runtime finds them by their symbols."""
    for table in sections:
        if table.sh_type not in elf.SYMBOL_TABLES or table.sh_size < 2 * elf.SYMBOL64.size:
            continue
        meter.spend_record()
        # Only the first symbol is meant to be blank.
        for index in (1, table.sh_size // elf.SYMBOL64.size - 1):
            if not any(file.symbol_bytes(table.sh_offset, index)):
                raise file.span.damage("a symbol table is zeroed, in whole or in part", table.sh_offset)
        if table.sh_link < len(sections):
            names = file.contents(sections[table.sh_link], "symbol names")
            if names.size != 1 and not any(names.peek(64)):
                raise names.damage("the symbols' names are zeroed or missing")


class _Symbols:
    def __init__(self, file: elf.Elf, sections: Sequence[elf.SectionHeader], meter: Meter, *, everything: bool) -> None:
        self.code: dict[str, Place] = {}
        self.descriptors: dict[str, Place] = {}
        self.has_data = False
        self._span, self._sections = file.span, sections
        # The dynamic table has every kernel and is several times smaller. Only the full one has device functions.
        order = (elf.SHT_SYMTAB, elf.SHT_DYNSYM) if everything else (elf.SHT_DYNSYM, elf.SHT_SYMTAB)
        table = next((section for wanted in order for section in sections if section.sh_type == wanted), None)
        if table is None:
            return
        if table.sh_link >= len(sections):
            raise file.span.damage("the symbol table refers to a string table that does not exist")
        names = file.contents(sections[table.sh_link], "symbol names").read() + b"\0"
        code, find, spent = self.code, names.find, 0
        for start, info, _, section, value, size in file.symbols(table):
            if not section or info & 15 not in _WANTED_SYMBOLS:
                continue
            name = names[start : find(0, start)]
            if (spent := spent + len(name)) > meter.left:
                break
            if info & 15 != elf.STT_OBJECT:
                code[name.decode("utf-8", "backslashreplace")] = (section, value, size)
            elif name[-3:] != b".kd":
                # The compiler marks every object with this variable, whether or not there is any code.
                self.has_data = self.has_data or not name.startswith(b"__hip_cuid_")
            elif everything:
                self.descriptors[text(name[:-3])] = (section, value, _DESCRIPTOR.size)
        meter.spend(spent)

    def bytes_at(self, place: Place) -> Span:
        index, address, size = place
        if index >= len(self._sections):
            raise self._span.damage(f"a symbol refers to section {index}, which does not exist")
        section = self._sections[index]
        return self._span.sub(section.sh_offset + address - section.sh_addr, size, "symbol")


def read(span: Span, detail: Detail, meter: Meter) -> Contents:
    # In a large compressed bundle the kind was inferred from the id. The bytes have the last word.
    if payload_kind(span.peek(20)) in ("bitcode", "spirv"):
        return Contents(None, [], has_data=True)
    file = _open(span.loaded() if detail.code_hash or detail.mix else span)
    sections = file.section_headers()
    _check_symbols(file, sections, meter)
    record = metadata.NoteWithArguments if detail.params else metadata.Note
    target, version, described = _identify(file, sections, record, meter)
    symbols = _Symbols(file, sections, meter, everything=detail.functions or not described)
    if not described:
        described = [_from_descriptor(name, symbols.bytes_at(place)) for name, place in symbols.descriptors.items()]
    processor = (target or "").partition(":")[0]
    kernels = [_kernel(note, True, processor, symbols, detail, meter) for note in described]
    if detail.functions:
        taken = {name for note in described for name in (note.name, _code_symbol(note))}
        others = [metadata.KernelNote(name) for name in symbols.code if name not in taken]
        kernels += [_kernel(note, False, processor, symbols, detail, meter) for note in others]
    return Contents(target, kernels, symbols.has_data, version)


def _from_descriptor(name: str, descriptor: Span) -> metadata.KernelNote:
    """What can be known of a kernel that no note describes."""
    shared, stack, arguments, properties = descriptor.unpack(_DESCRIPTOR, 0, "kernel descriptor")
    return metadata.KernelNote(
        name,
        group_segment_fixed_size=shared,
        private_segment_fixed_size=stack,
        kernarg_segment_size=arguments or None,
        wavefront_size=32 if properties & _WAVE32 else 64,
    )


def _code_symbol(note: metadata.KernelNote) -> str:
    return note.symbol.removesuffix(".kd") if note.symbol else note.name


def _mix(code: memoryview, note: metadata.KernelNote, is_kernel: bool, processor: str) -> Mix | None:
    # NumPy takes longer to import than most commands take to run.
    from gpubin.vendors.amd import mix

    # Nothing records the stack of a device function, which uses its caller's.
    has_stack = not is_kernel or bool(note.private_segment_fixed_size or note.uses_dynamic_stack)
    return mix.count(code, processor, is_kernel=is_kernel, has_stack=has_stack)


def _kernel(
    note: metadata.KernelNote, is_kernel: bool, processor: str, symbols: _Symbols, detail: Detail, meter: Meter
) -> Kernel:
    place = symbols.code.get(note.name) or symbols.code.get(_code_symbol(note))
    # Assembly may have no .size directive.
    place = place if place and place[2] else None
    params = digest = masked_digest = mix = None
    if detail.params and isinstance(note, metadata.KernelNoteWithArguments):
        params = tuple(
            Param(each.offset, each.size, each.value_kind.startswith("hidden_"), each.name, each.value_kind or None)
            for each in note.args
        )
    if place and (detail.code_hash or detail.mix):
        meter.spend(place[2])
        code = symbols.bytes_at(place).view()
        if detail.code_hash:
            digest = code_hash(code)
            if getpc := getpc_pattern(processor):
                masked_digest = code_hash(blanked) if (blanked := masked(code, getpc)) else digest
        if detail.mix:
            mix = _mix(code, note, is_kernel, processor)
    vector, scalar = note.vgpr_spill_count, note.sgpr_spill_count
    return Kernel(
        name=note.name,
        is_kernel=is_kernel,
        registers=note.vgpr_count,
        scalar_registers=note.sgpr_count,
        accumulator_registers=note.agpr_count,
        stack_bytes=note.private_segment_fixed_size,
        dynamic_stack=note.uses_dynamic_stack,
        shared_bytes=note.group_segment_fixed_size,
        spills=None if vector is None and scalar is None else (vector or 0) + (scalar or 0),
        scalar_spills=scalar,
        param_bytes=note.kernarg_segment_size,
        code_bytes=place[2] if place else None,
        max_threads=note.max_flat_workgroup_size,
        required_threads=note.reqd_workgroup_size,
        cluster_size=note.cluster_dims,
        wavefront_size=note.wavefront_size,
        params=params,
        code_hash=digest,
        static_shared_bytes=note.group_segment_fixed_size,
        masked_hash=masked_digest,
        mix=mix,
    )


@lru_cache(256)
def getpc_pattern(processor: str) -> re.Pattern[bytes] | None:
    """None for a generation whose encoding is not known."""
    match = re.fullmatch(r"gfx(\d\d?)(?:\d[0-9a-f]|(?:-\d)?-generic)", processor)
    opcode = _GETPC.get(int(match[1])) if match else None
    # A search is fastest when it starts at a rare byte, so it starts at the opcode: the instruction's second byte.
    return re.compile(rb"\x%02x[\x80-\xff]\xbe" % opcode) if opcode else None


def _distance_words(words: tuple[int, ...], register: int) -> list[int]:
    """Which of the dwords after `s_getpc_b64` hold the distance, low half first."""
    low, high = register * 0x10001, (register + 1) * 0x10001
    for at, word in enumerate(words[:-2]):
        if word == _ADD_LOW | low:
            carry = next((n for n in range(at + 2, len(words) - 1) if words[n] == _ADD_HIGH | high), None)
            return [at + 1] if carry is None else [at + 1, carry + 1]
        if word == _ADD_BOTH | low:
            return [at + 1]
        if word == _ADD_BOTH_WIDE | low:
            return [at + 1, at + 2]
    return []


def masked(code: memoryview, getpc: re.Pattern[bytes]) -> bytearray | None:
    """A copy without the operands that only say where other code and data were placed, or None when there are none.

    Code reaches them with `s_getpc_b64`, and then adds a distance to the two halves of the result. The distance changes
    whenever anything in between grows.
    """
    copy, size = None, len(code)
    for match in getpc.finditer(code):
        after = match.end()
        if after % 4 or code[after - 4]:
            continue
        words = struct.unpack_from(f"<{min(_REACH, (size - after) // 4)}I", code, after)
        places = _distance_words(words, code[after - 2] & 0x7F)
        # A long branch is written the same way, but stays in the function, and where it goes is part of the code.
        if not places or (after + words[places[0]]) & 0xFFFFFFFF < size:
            continue
        copy = copy or bytearray(code)
        for place in places:
            struct.pack_into("<I", copy, after + 4 * place, 0)
    return copy


def debug(span: Span, _: Entry, meter: Meter) -> tuple[Debug | None, int]:
    file = elf.Elf(span)
    if b".debug_line\0" not in file.section_names():
        return "none", 0
    sections = DebugSections(file, meter)
    # Stripping leaves the sections empty.
    if not sections.size():
        return "none", 0
    if abbreviations := sections.get(".debug_abbrev"):
        return "full" if dwarf.describes_variables(abbreviations) else "lineinfo", sections.size()
    is_compressed = b".debug_abbrev\0" in file.section_names()
    return None if is_compressed else "lineinfo", sections.size()


def build(span: Span, entry: Entry, meter: Meter) -> BuildInfo:
    sections = DebugSections(elf.Elf(span), meter)
    level, size = debug(span, entry, meter)
    return BuildInfo(
        toolkit=_compiler(_strings(sections.get(".comment"))),
        build_flags="; ".join(_strings(sections.get(".GCC.command.line"))) or None,
        debug=level,
        sources=sections.sources(),
        debug_bytes=size,
    )


def _strings(section: Span | None) -> list[str]:
    return [text(each) for each in section.read().split(b"\0") if each] if section else []


def _compiler(comments: list[str]) -> str | None:
    """Linked device libraries may add the names of their own compilers, in no fixed order, so all are given."""
    found = []
    for comment in comments:
        if clang := _CLANG.match(comment):
            rocm = _ROCM.search(comment)
            found.append(f"{clang[1]} {clang[2]}" + (f" (ROCm {rocm[1]})" if rocm else ""))
    return "; ".join(sorted(set(found))) or None
