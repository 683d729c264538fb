"""NVIDIA, as the registry sees it."""

from typing import TYPE_CHECKING

from msgspec import structs

from gpubin.deferred import deferred
from gpubin.io import codecs
from gpubin.io.limits import Meter
from gpubin.io.span import Span
from gpubin.model import Location
from gpubin.vendors import tables
from gpubin.vendors.bare import GpuElf
from gpubin.vendors.entry import Entry, payload_kind
from gpubin.vendors.interface import Bare, CodeKind, Finder, RuntimeNames, Vendor, signature
from gpubin.vendors.nvidia import compat, fatbin, nvrtc, optixir, ptxtext, targets

if TYPE_CHECKING:
    from gpubin.vendors import debugdata
    from gpubin.vendors.nvidia import buildinfo, cubin, driver, local, occupancy, ptx, ptxstrings, tools
else:
    [debugdata] = deferred("vendors", "debugdata")
    buildinfo, cubin, driver, local, occupancy = deferred("vendors.nvidia", "buildinfo cubin driver local occupancy")
    ptx, ptxstrings, tools = deferred("vendors.nvidia", "ptx ptxstrings tools")

# In relocatable cubins, global, local and shared memory have section types of their own, which hold no bytes.
_EMPTY_SECTION_TYPES = frozenset({0x70000007, 0x70000009, 0x7000000A, 0x70000015})


def _compressed_cubin(span: Span, meter: Meter) -> Bare | None:
    stored, size = codecs.zstd_frame(span, meter)
    meter.spend(stored)
    stream = codecs.Stream(span.sub(0, stored), "zstd", size or 0)
    if not size or payload_kind(codecs.decode_start(stream, 20)) != "cubin":
        return None
    meter.limits.check_unit(span.location(), size)
    target = cubin.read_target(Span.of(codecs.Decoder().decode(stream), Location("")))
    return Bare(Entry("cubin", target, stream))


def _ptx_file(span: Span, _: bytes, __: Meter) -> Bare | None:
    if (found := ptxtext.sniff(span)) and not ptxtext.holds_several(span):
        return Bare(Entry("ptx", found[1], codecs.Stream.plain(span), version=found[0]))
    return None


def _starts_as_cubin(start: bytes) -> bool:
    return payload_kind(start) == "cubin" if len(start) >= 20 else start.startswith(b"\x7fELF")


_CUBIN = GpuElf("cubin", lambda span, _: (cubin.read_target(span), None), _EMPTY_SECTION_TYPES)
_PTX_START = signature(b".version", rb"[ \t]{1,16}\d{1,3}\.\d{1,3}\s*(?:\.target|/[/*])")
_RELOCATABLE_PTX = CodeKind(
    name="relocatable-ptx",
    role="link",
    extension="ptx",
    read=ptx.read,
    build=buildinfo.ptx_build,
    debug=buildinfo.ptx_debug,
    strip=buildinfo.ptx_stripped,
    starts_well=lambda start: start[:1].isspace() or start[:1] in (b".", b"/"),
    is_text=True,
    listing=tools.ptx_listing,
)
_KINDS = (
    CodeKind(
        name="cubin",
        role="machine",
        extension="cubin",
        read=cubin.read,
        build=buildinfo.cubin_build,
        debug=buildinfo.cubin_debug,
        strip=lambda span, meter: debugdata.stripped(span, meter, _EMPTY_SECTION_TYPES),
        as_file=_CUBIN.as_file,
        extent=_CUBIN.extent,
        finders=(_CUBIN.finder, Finder(signature(codecs.ZSTD_MAGIC), _compressed_cubin, deep=True)),
        starts_well=_starts_as_cubin,
        toolkit_from_start=cubin.toolkit_from_start,
        too_new_for=cubin.too_new_for,
        listing=tools.cubin_listing,
    ),
    structs.replace(
        _RELOCATABLE_PTX,
        name="ptx",
        role="jit",
        as_file=_ptx_file,
        finders=(Finder(_PTX_START, ptxstrings.read, lead_in=ptxstrings.lead_in),),
        too_new_for=ptxtext.too_new_for,
        own_target=ptxtext.own_target,
        refusal="a PTX JIT compilation failed",
        refusal_code="CUDA_ERROR_INVALID_PTX",
    ),
    _RELOCATABLE_PTX,
    CodeKind(name="ltoir", role="link", extension="ltoir", undecodable=True),
    CodeKind(name="tileir", role="other", extension="tileir"),
    CodeKind(name="optixir", role="other", extension="optixir", as_file=optixir.as_file),
)

NVIDIA: Vendor = Vendor(
    name="nvidia",
    title="NVIDIA",
    platform="CUDA",
    runtime_names=RuntimeNames(
        library="cudart",
        compiler="nvrtc",
        companions="cublas|cublaslt|cusparse|cusolver|cufft|curand|cupti|nvrtc|nvjitlink",
        package=r"nvidia-cuda-runtime(-cu\d+)?|cuda-cudart.*|cudatoolkit|libcudart[\d.]+",
        tag="cuda|cu",
    ),
    kinds=_KINDS,
    containers=(fatbin.FORMAT,),
    target_pattern=targets.PATTERN,
    kind_for=lambda target: "ptx" if target.startswith("compute_") else "ltoir" if "lto_" in target else "cubin",
    target_order=targets.order,
    architecture=targets.architecture,
    generation=targets.generation,
    is_newer=targets.is_newer,
    home_gpu=targets.home_gpu,
    own_target=lambda device: f"sm_{targets.number(device)}",
    built_targets=targets.built_targets,
    conflict=targets.conflict,
    catalogue=lambda: tables.catalogue("nvidia"),
    gpu_target=targets.gpu_target,
    brands=("nvidia", "geforce", "tesla", "jetson", "grid", "quadro(?!rtx)"),
    families=("kepler", "maxwell", "pascal", "volta", "turing", "ampere", "ada", "hopper", "blackwell", "orin", "thor"),
    local_gpus=lambda: local.local_gpus(NVIDIA),
    driver=driver.access,
    fit=compat.image_fit,
    is_specific=lambda target: target.endswith(("a", "f")),
    tie_break=lambda target: not target.endswith("a"),
    software=compat.DRIVER,
    occupancy=occupancy.occupancy,
    remoteness=targets.remoteness,
    advice=compat.advice,
    build_flags=compat.build_flags,
    other_build=compat.other_build,
    no_image=compat.no_image,
    support=nvrtc.compilers,
    support_findings=nvrtc.findings,
    compiled_at_run_time=nvrtc.of_caller,
    compiles_twice=nvrtc.asks_only_for_ptx,
    precompiler=tools.precompiler,
)
