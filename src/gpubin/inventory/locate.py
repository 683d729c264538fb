"""Finding the containers in one file that is not an archive."""

import bisect
import re

from msgspec import Struct

from gpubin.errors import ReadError
from gpubin.hosts import elf, pe
from gpubin.hosts.section import Section
from gpubin.inventory import containers, search
from gpubin.inventory.parts import Container, Part
from gpubin.io.codecs import Stream
from gpubin.io.limits import Limits, Meter
from gpubin.io.span import Span
from gpubin.model import Problem
from gpubin.vendors.amd import bundle, kpack
from gpubin.vendors.entry import Entry, payload_kind
from gpubin.vendors.nvidia import ptxtext

# PE images cut section names to 8 bytes.
_LOADED_SECTIONS = {".nv_fatbin", ".nv_fatb", ".hip_fatbin", ".hip_fat"}
_RELOCATABLE_SECTIONS = {"__nv_relfatbin", "__nv_rel", ".llvm.offloading", ".llvm.of"}
_KPACK_SECTIONS = {".rocm_kpack_ref", ".kpackrf"}
_HIP_WRAPPER_SECTIONS = {".hipFatBinSegment", ".hipFatB"}
_IMAGE_SECTION_PREFIX = bundle.MAGIC.decode()
_GPU_TRIPLE = re.compile(rb"amdgcn-amd-amd|nvptx(?:64)?-nvidia-")


class Options(Struct, frozen=True):
    search: bool = True
    deep_search: bool = False
    limits: Limits = Limits()
    follow_links: bool = True
    report_packed: bool = True
    """Whether it is a problem that a named input is a tarball or the like."""


def scan(part: Part, span: Span, options: Options) -> None:
    """Fill in the part's format, containers and problems."""
    meter = options.limits.meter(span)
    try:
        head = span.peek(64)
        if _read_gpu_file(part, span, head, meter):
            part.format = "gpu"
            if options.search and head.startswith(elf.MAGIC):
                _search_after_bare_object(part, span, meter)
        else:
            sections = _sections(part, span, head, meter)
            known = _read_sections(part, span, sections, meter)
            if options.search or options.deep_search:
                _search_between(part, span, sections, known, meter, options.deep_search)
    except ReadError as error:
        part.problems.append(error.problem)
    part.containers.sort(key=lambda container: container.span.start)
    for container in part.containers:
        for entry in container.entries:
            if entry.kind == "fatbin":
                message = "a fatbinary inside this entry was not looked into; extract it, and give gpubin that file"
                entry.kind = "unknown"
                part.problems.append(Problem(entry.stream.span.location(), "unsupported", message))


def _search_after_bare_object(part: Part, span: Span, meter: Meter) -> None:
    """A file that starts with a code object may be several of them, one after another."""
    from gpubin.vendors.nvidia import cubin

    try:
        end = elf.Elf(span).extent(meter, cubin.EMPTY_SECTION_TYPES)
    except ReadError:
        # Reading the object itself reports it.
        return
    if more := search.search(span.sub(end), meter, part.problems, found_by="search", signatures=search.USUAL):
        part.containers = [containers.bare_object(span.sub(0, end), "file", meter), *more]


def _read_gpu_file(part: Part, span: Span, head: bytes, meter: Meter) -> bool:
    kind = payload_kind(head)
    form = containers.format_of(head)
    # Text can start with a magic number that is made of letters. A real header has zeros close behind it.
    if form is not None and (b"\0" in head or len(head) < 8 or not head.isascii()):
        _read_run(part, span, "file", meter)
    elif kind in ("cubin", "amdgpu"):
        part.containers.append(containers.bare_object(span, "file", meter))
    elif kind == "spirv" or (kind == "bitcode" and _is_gpu_bitcode(span)):
        part.containers.append(Container("bare", span, "file", [Entry(kind, None, Stream.plain(span))], True))
    elif found := ptxtext.sniff(span):
        entry = Entry("ptx", found[1], Stream.plain(span), version=found[0])
        part.containers.append(Container("bare", span, "file", [entry]))
    else:
        return False
    return True


def _is_gpu_bitcode(span: Span) -> bool:
    # The triple is bit-packed at the front, but the string table at the end repeats it as text.
    return _GPU_TRIPLE.search(span.peek(1 << 20, max(span.size - (1 << 20), 0))) is not None


def _read_run(part: Part, span: Span, found_by: str, meter: Meter) -> list[Container]:
    found, stopped = containers.read_run(span, found_by, meter, part.problems)
    if stopped < span.size:
        # After damage, the containers further on can still be found by their signatures.
        found += search.search(span.sub(stopped), meter, part.problems, found_by=found_by, signatures=search.CONTAINERS)
    part.containers += found
    part.gpu_sections.append(span)
    return found


def _sections(part: Part, span: Span, head: bytes, meter: Meter) -> list[Section]:
    try:
        if head.startswith(elf.MAGIC):
            part.format = "elf"
            return elf.Elf(span).sections(meter)
        if pe.file_header_offset(span) is not None or pe.is_coff(head, span.size):
            part.format = "pe" if head.startswith(b"MZ") else "coff"
            return pe.sections(span, meter)
    except ReadError as error:
        part.problems.append(error.problem)
    return []


def _read_sections(part: Part, span: Span, sections: list[Section], meter: Meter) -> list[Section]:
    """Read the sections that are known to hold GPU code, and return them in file order."""
    code_moved = _read_kpack_reference(part, span, sections)
    wanted = {
        section
        for section in sections
        if section.name in _LOADED_SECTIONS | _RELOCATABLE_SECTIONS or section.name.startswith(_IMAGE_SECTION_PREFIX)
    }
    known: list[Section] = []
    images: dict[bool, list[Entry]] = {}
    for section in sorted(
        (each for each in wanted if each.size), key=lambda each: (each.offset, -each.size, each.name)
    ):
        if known and section.offset < known[-1].offset + known[-1].size:
            if section[1:] != known[-1][1:]:
                message = f"section {section.name} overlaps {known[-1].name}; their shared bytes were read once"
                part.problems.append(span.damage(message, known[-1].offset).problem)
            continue
        if section.offset + section.size > span.size:
            remaining = max(span.size - section.offset, 0)
            message = f"section {section.name} declares {section.size:,} bytes but {remaining:,} remain"
            part.problems.append(span.damage(message, min(section.offset, span.size)).problem)
            if not remaining:
                continue
            section = section._replace(size=remaining)
        known.append(section)
        data = span.sub(section.offset, section.size).as_section(section.name)
        if section.name.startswith(_IMAGE_SECTION_PREFIX):
            entry_id = section.name.removeprefix(_IMAGE_SECTION_PREFIX)
            if not entry_id.startswith("host-"):
                entry = bundle.describe(entry_id, data.peek(64), Stream.plain(data))
                images.setdefault(entry.kind == "sycl", []).append(entry)
        elif not (code_moved and section.name.startswith(".hip_fat")):
            for container in _read_run(part, data, "section", meter):
                container.relocatable |= section.name in _RELOCATABLE_SECTIONS
    for is_sycl, entries in images.items():
        part.containers.append(Container("sections", entries[0].stream.span, "section", entries, not is_sycl))
    return known


def _read_kpack_reference(part: Part, span: Span, sections: list[Section]) -> bool:
    """Whether the bundles were moved to an archive, which leaves only scraps in their section."""
    marker = next((section for section in sections if section.name in _KPACK_SECTIONS), None)
    if marker is None:
        return False
    wrappers = [section for section in sections if section.name in _HIP_WRAPPER_SECTIONS]
    if wrappers and span.peek(4, wrappers[0].offset) == b"FPIH":
        # The runtime still registers the bundles in this file.
        return False
    try:
        part.moved_to = kpack.read_reference(span.sub(marker.offset, marker.size, marker.name).as_section(marker.name))
    except ReadError as error:
        part.problems.append(error.problem)
    return True


def _search_between(
    part: Part, span: Span, sections: list[Section], known: list[Section], meter: Meter, deep: bool
) -> None:
    ordered = sorted((section for section in sections if section.size), key=lambda section: section.offset)
    offsets = [section.offset for section in ordered]

    def in_section(hit: Span) -> Span:
        offset = hit.start - span.start
        index = bisect.bisect_right(offsets, offset) - 1
        if index < 0 or offset >= ordered[index].offset + ordered[index].size:
            return hit
        return span.sub(offsets[index]).as_section(ordered[index].name).sub(offset - offsets[index], hit.size)

    signatures = search.DEEP if deep else search.USUAL
    starts = [0, *(section.offset + section.size for section in known)]
    for start, end in zip(starts, [*(section.offset for section in known), span.size], strict=True):
        gap = span.sub(start, end - start)
        part.containers += search.search(
            gap, meter, part.problems, found_by="search", signatures=signatures, place=in_section
        )
