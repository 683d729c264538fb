"""AMDGPU code objects: ELF files whose notes describe the kernels."""

import struct
from collections.abc import Iterator, Sequence

from gpubin.hosts import elf as elves
from gpubin.hosts.elf import Elf, SectionHeader
from gpubin.io.limits import Meter
from gpubin.io.span import Span, text
from gpubin.model import Contents, Detail, Kernel, Param
from gpubin.vendors.amd import metadata, targets
from gpubin.vendors.entry import EM_AMDGPU, code_hash

_HSA = 64
_METADATA, _V2_METADATA, _ISA_NAME = (b"AMDGPU", 32), (b"AMD", 10), (b"AMD", 11)
# Code object v2 gave kernels a symbol type of their own.
_WANTED_SYMBOLS = {elves.STT_OBJECT, elves.STT_FUNC, 10}
_DESCRIPTOR = struct.Struct("<III44xH6x")
_WAVE32 = 1 << 10

# The section index, address and size of a symbol.
Place = tuple[int, int, int]


def _open(span: Span) -> Elf:
    elf = Elf(span)
    if elf.header.e_machine != EM_AMDGPU:
        raise span.damage(f"not an AMD code object: its ELF machine is {elf.header.e_machine}")
    return elf


def _notes(elf: Elf, sections: Sequence[SectionHeader], meter: Meter) -> Iterator[tuple[tuple[bytes, int], Span]]:
    ranges = [(section.sh_offset, section.sh_size) for section in sections if section.sh_type == elves.SHT_NOTE]
    ranges = ranges or [(each.p_offset, each.p_filesz) for each in elf.segments() if each.p_type == elves.PT_NOTE]
    for offset, size in dict.fromkeys(ranges):
        notes = elf.span.sub(offset, size, "note section")
        meter.spend(size)
        for owner, note_type, body in elves.notes(notes.loaded()):
            meter.spend_record()
            yield (owner, note_type), body


def _identify(elf: Elf, noted: str | None, isa_name: str | None) -> tuple[str | None, str | None]:
    """The target and the code object version. Hand-written notes misstate the version, so the header decides that."""
    header = elf.header
    hsa = header.ei_osabi == _HSA
    flagged = targets.from_flags(header.e_flags, with_features=hsa and header.ei_abiversion >= 2)
    # The ISA name comes last: v2 calls gfx906 with xnack "gfx907".
    target = (noted and targets.from_id(noted)) or flagged or (isa_name and targets.from_id(isa_name)) or None
    return target, str(header.ei_abiversion + 2) if hsa else None


def read_target(span: Span, meter: Meter) -> tuple[str | None, str | None]:
    """The target and the code object version, without decoding the kernels' metadata."""
    elf = _open(span)
    noted = isa_name = None
    for kind, body in _notes(elf, elf.section_headers(), meter):
        if kind == _METADATA:
            noted = noted or metadata.unpack(body, metadata.TargetNote, "metadata note").target
        elif kind == _ISA_NAME:
            isa_name = text(body.peek(256).rstrip(b"\0"))
    return _identify(elf, noted, isa_name)


class _Symbols:
    def __init__(self, elf: Elf, sections: Sequence[SectionHeader], meter: Meter, *, everything: bool) -> None:
        self.code: dict[str, Place] = {}
        self.descriptors: dict[str, Place] = {}
        self.has_data = False
        self._span, self._sections = elf.span, sections
        # The dynamic table has every kernel and is several times smaller. Only the full one has device functions.
        order = (elves.SHT_SYMTAB, elves.SHT_DYNSYM) if everything else (elves.SHT_DYNSYM, elves.SHT_SYMTAB)
        table = next((section for wanted in order for section in sections if section.sh_type == wanted), None)
        if table is None:
            return
        if table.sh_link >= len(sections):
            raise elf.span.damage("the symbol table refers to a string table that does not exist")
        strings = sections[table.sh_link]
        names = elf.span.read(strings.sh_offset, strings.sh_size, "symbol names") + b"\0"
        code, find, spent = self.code, names.find, 0
        for start, info, _, section, value, size in elf.symbols(table.sh_offset, table.sh_size):
            if not section or info & 15 not in _WANTED_SYMBOLS:
                continue
            name = names[start : find(0, start)]
            if (spent := spent + len(name)) > meter.left:
                break
            if info & 15 != elves.STT_OBJECT:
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
    elf = _open(span.loaded() if detail.code_hash else span)
    sections = elf.section_headers()
    noted = isa_name = None
    described: list[metadata.KernelNote] = []
    # A device link can leave several notes, each with some of the kernels.
    for kind, body in _notes(elf, sections, meter):
        if kind == _METADATA:
            record = metadata.NoteWithArguments if detail.params else metadata.Note
            note = metadata.unpack(body, record, "metadata note")
            noted = noted or note.target
            described += note.kernels
        elif kind == _V2_METADATA:
            described += metadata.unpack_v2(body)
        elif kind == _ISA_NAME:
            isa_name = text(body.peek(256).rstrip(b"\0"))

    symbols = _Symbols(elf, sections, meter, everything=detail.functions or not described)
    if not described:
        described = [_from_descriptor(name, symbols.bytes_at(place)) for name, place in symbols.descriptors.items()]
    kernels = [_kernel(note, True, symbols, detail, meter) for note in described]
    if detail.functions:
        taken = {name for note in described for name in (note.name, _code_symbol(note))}
        others = [metadata.KernelNote(name) for name in symbols.code if name not in taken]
        kernels += [_kernel(note, False, symbols, detail, meter) for note in others]
    target, version = _identify(elf, noted, isa_name)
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


def _kernel(note: metadata.KernelNote, is_kernel: bool, symbols: _Symbols, detail: Detail, meter: Meter) -> Kernel:
    place = symbols.code.get(note.name) or symbols.code.get(_code_symbol(note))
    if place and not place[2]:
        # Assembly with no .size directive.
        place = None
    params = digest = None
    if detail.params and isinstance(note, metadata.KernelNoteWithArguments):
        params = tuple(
            Param(each.offset, each.size, each.value_kind.startswith("hidden_"), each.name, each.value_kind or None)
            for each in note.args
        )
    if detail.code_hash and place:
        meter.spend(place[2])
        digest = code_hash(symbols.bytes_at(place).view())
    vector, scalar = note.vgpr_spill_count, note.sgpr_spill_count
    return Kernel(
        note.name,
        is_kernel,
        note.vgpr_count,
        note.sgpr_count,
        note.agpr_count,
        note.private_segment_fixed_size,
        note.uses_dynamic_stack,
        note.group_segment_fixed_size,
        None if vector is None and scalar is None else (vector or 0) + (scalar or 0),
        scalar,
        note.kernarg_segment_size,
        place[2] if place else None,
        note.max_flat_workgroup_size,
        note.reqd_workgroup_size,
        note.cluster_dims,
        None,
        note.wavefront_size,
        None,
        None,
        params,
        digest,
    )
