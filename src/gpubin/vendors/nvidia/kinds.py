"""NVIDIA's kinds of code. Their parsers are imported on first use: they would take a fifth of `list`'s start-up."""

from gpubin.hosts.elf.read import Elf
from gpubin.io import codecs
from gpubin.io.limits import Meter
from gpubin.io.span import Span
from gpubin.model import BuildInfo, Contents, Debug, Detail, Kernel, Location, Version
from gpubin.vendors.entry import Entry, payload_kind
from gpubin.vendors.gpuelf import GpuElf
from gpubin.vendors.interface import Bare, CodeKind, Finder, signature
from gpubin.vendors.listing import Listing, Run
from gpubin.vendors.nvidia import features, optixir, ptxtext

# In relocatable cubins, global, local and shared memory have section types of their own, which hold no bytes.
_EMPTY_SECTION_TYPES = frozenset({0x70000007, 0x70000009, 0x7000000A, 0x70000015})


def _read_cubin(span: Span, detail: Detail, meter: Meter) -> Contents:
    from gpubin.vendors.nvidia import cubin

    return cubin.read(span, detail, meter)


def _identify_cubin(span: Span, _: Meter) -> tuple[str | None, None]:
    from gpubin.vendors.nvidia import cubin

    return cubin.read_target(span), None


def _toolkit_from_start(start: bytes) -> Version | None:
    from gpubin.vendors.nvidia import cubin

    return cubin.toolkit_from_start(start)


def _read_ptx(span: Span, detail: Detail, meter: Meter) -> Contents:
    from gpubin.vendors.nvidia import ptx

    return ptx.read(span, detail, meter)


def _cubin_build(span: Span, entry: Entry, meter: Meter) -> BuildInfo:
    from gpubin.vendors.nvidia import buildinfo

    return buildinfo.cubin_build(span, entry, meter)


def _cubin_debug(span: Span, entry: Entry, meter: Meter) -> tuple[Debug | None, int]:
    from gpubin.vendors.nvidia import buildinfo

    return buildinfo.cubin_debug(span, entry, meter)


def _strip_cubin(span: Span, meter: Meter) -> bytes | str | None:
    from gpubin.vendors import debugstrip

    names = Elf(span).section_names()
    if b".nv_debug_info_reg_sass\0" in names:
        return "built with -G"
    # A driver can translate Mercury code again, and nothing says what it then reads.
    if b".nv.merc.debug_line\0" in names or b".nv.merc.nv_debug_line_sass\0" in names:
        return "with line tables for Mercury code"
    return debugstrip.stripped(span, meter, _EMPTY_SECTION_TYPES)


def _ptx_build(span: Span, entry: Entry, meter: Meter) -> BuildInfo:
    from gpubin.vendors.nvidia import buildinfo

    return buildinfo.ptx_build(span, entry, meter)


def _ptx_debug(span: Span, entry: Entry, meter: Meter) -> tuple[Debug | None, int]:
    from gpubin.vendors.nvidia import buildinfo

    return buildinfo.ptx_debug(span, entry, meter)


def _compressed_cubin(span: Span, meter: Meter) -> Bare | None:
    stored, size = codecs.zstd_frame(span, meter)
    meter.spend(stored)
    stream = codecs.Stream(span.sub(0, stored), "zstd", size or 0)
    if not size or payload_kind(codecs.decode_start(stream, 20)) != "cubin":
        return None
    meter.limits.check_unit(span.location(), size)
    target, _ = _identify_cubin(Span.of(codecs.Decoder().decode(stream), Location("")), meter)
    return Bare(Entry("cubin", target, stream))


def _ptx_file(span: Span, _: bytes, __: Meter) -> Bare | None:
    if found := ptxtext.sniff(span):
        if ptxtext.holds_several(span):
            return None
        return Bare(Entry("ptx", found[1], codecs.Stream.plain(span), version=found[0]))
    return None


def _ptx_string(span: Span, meter: Meter) -> Bare | None:
    from gpubin.vendors.nvidia import ptxstrings

    return ptxstrings.read(span, meter)


def _ptx_lead_in(before: bytes, is_all: bool) -> int | None:
    from gpubin.vendors.nvidia import ptxstrings

    return ptxstrings.lead_in(before, is_all)


def _list_cubin(span: Span, kernel: Kernel, target: str | None, run: Run) -> Listing:
    from gpubin.vendors.nvidia import listing

    return listing.cubin_listing(span, kernel, target, run)


def _list_ptx(span: Span, kernel: Kernel, target: str | None, run: Run) -> Listing:
    from gpubin.vendors.nvidia import listing

    return listing.ptx_listing(span, kernel, target, run)


def _starts_as_cubin(start: bytes) -> bool:
    return payload_kind(start) == "cubin" if len(start) >= 20 else start.startswith(b"\x7fELF")


def _starts_as_ptx(start: bytes) -> bool:
    return start[:1].isspace() or start[:1] in (b".", b"/")


_CUBIN = GpuElf("cubin", _identify_cubin, _EMPTY_SECTION_TYPES)
_PTX_START = signature(b".version", rb"[ \t]{1,16}\d{1,3}\.\d{1,3}\s*(?:\.target|/[/*])")
KINDS = (
    CodeKind(
        name="cubin",
        role="machine",
        extension="cubin",
        read=_read_cubin,
        build=_cubin_build,
        debug=_cubin_debug,
        strip=_strip_cubin,
        as_file=_CUBIN.as_file,
        extent=_CUBIN.extent,
        finders=(_CUBIN.finder, Finder(signature(codecs.ZSTD_MAGIC), _compressed_cubin, deep=True)),
        starts_well=_starts_as_cubin,
        toolkit_from_start=_toolkit_from_start,
        listing=_list_cubin,
    ),
    CodeKind(
        name="ptx",
        role="jit",
        extension="ptx",
        read=_read_ptx,
        build=_ptx_build,
        debug=_ptx_debug,
        as_file=_ptx_file,
        finders=(Finder(_PTX_START, _ptx_string, lead_in=_ptx_lead_in),),
        uses_newer=features.uses_newer_instructions,
        refusal="a PTX JIT compilation failed",
        starts_well=_starts_as_ptx,
        is_text=True,
        listing=_list_ptx,
    ),
    CodeKind(
        name="relocatable-ptx",
        role="link",
        extension="ptx",
        read=_read_ptx,
        build=_ptx_build,
        debug=_ptx_debug,
        starts_well=_starts_as_ptx,
        is_text=True,
        listing=_list_ptx,
    ),
    CodeKind(name="ltoir", role="link", extension="ltoir", undecodable=True),
    CodeKind(name="tileir", role="other", extension="tileir"),
    CodeKind(name="optixir", role="other", extension="optixir", as_file=optixir.as_file),
)
