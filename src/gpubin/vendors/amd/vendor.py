"""AMD, as the registry sees it. The code object parser is imported on first use, to keep `list` quick to start."""

import re
from collections.abc import Iterable, Sequence

from gpubin.io.limits import Meter
from gpubin.io.span import Span
from gpubin.model import BuildInfo, Contents, Debug, Detail, Gpu, Kernel, Location, Occupancy
from gpubin.vendors import tables
from gpubin.vendors.amd import bundle, ccob, compat, kpack, offload, releases, targets
from gpubin.vendors.entry import Entry, payload_kind
from gpubin.vendors.gpuelf import GpuElf
from gpubin.vendors.interface import CodeKind, Finding, RuntimeNames, Vendor
from gpubin.vendors.listing import Listing, Run


def _read(span: Span, detail: Detail, meter: Meter) -> Contents:
    from gpubin.vendors.amd import codeobject

    return codeobject.read(span, detail, meter)


def _build(span: Span, entry: Entry, meter: Meter) -> BuildInfo:
    from gpubin.vendors.amd import buildinfo

    return buildinfo.build(span, entry, meter)


def _debug(span: Span, entry: Entry, meter: Meter) -> tuple[Debug | None, int]:
    from gpubin.vendors.amd import buildinfo

    return buildinfo.debug(span, entry, meter)


def _strip(span: Span, meter: Meter) -> bytes | str | None:
    from gpubin.vendors import debugstrip

    return debugstrip.stripped(span, meter)


def _index_target(name: str) -> str | None:
    from gpubin.vendors.amd import tensile

    return tensile.index_target(name)


def _identify(span: Span, meter: Meter) -> tuple[str | None, str | None]:
    from gpubin.vendors.amd import codeobject

    return codeobject.read_target(span, meter)


def _occupancy(kernel: Kernel, target: str, block: int | None, dynamic_shared: int) -> Occupancy | None:
    from gpubin.vendors.amd.occupancy import occupancy

    return occupancy(kernel, target, block, dynamic_shared)


def _listing(span: Span, kernel: Kernel, target: str | None, run: Run) -> Listing:
    from gpubin.vendors.amd.listing import listing

    return listing(span, kernel, target, run)


def _local_gpus() -> tuple[list[Gpu], str]:
    from gpubin.vendors.amd.local import local_gpus

    return local_gpus()


def _file_findings(files: Sequence[Location], gpu: Gpu) -> Iterable[Finding]:
    from gpubin.vendors.amd import tensile

    return tensile.findings(files, gpu)


_ELF = GpuElf("amdgpu", _identify)
_CODE_OBJECT = CodeKind(
    name="amdgpu",
    role="machine",
    extension="hsaco",
    read=_read,
    build=_build,
    debug=_debug,
    strip=_strip,
    as_file=_ELF.as_file,
    extent=_ELF.extent,
    finders=(_ELF.finder,),
    starts_well=lambda start: payload_kind(start) is not None,
    listing=_listing,
)
AMD = Vendor(
    name="amd",
    title="AMD",
    platform="ROCm",
    runtime_names=RuntimeNames(
        library="amdhip",
        companions="(hip|roc)(blas|blaslt|sparse|solver|fft|rand)|hiprtc",
        package=r"rocm-sdk-core|hip-runtime-amd.*|libamdhip64-\d+",
        tag="rocm|hip",
    ),
    kinds=(_CODE_OBJECT,),
    containers=(bundle.FORMAT, ccob.FORMAT, offload.FORMAT, kpack.FORMAT),
    target_pattern=targets.PATTERN,
    kind_for=lambda target: "spirv" if target == compat.SPIRV else "amdgpu",
    target_order=targets.order,
    architecture=lambda target: targets.split(target)[0],
    generation=lambda target: targets.split(target)[0],
    built_targets=lambda word: (
        [targets.join(*targets.split(word))] if re.fullmatch(r"gfx\d[\w:+-]+|amdgcnspirv", word) else []
    ),
    conflict=targets.conflict,
    catalogue=lambda: tables.catalogue("amd"),
    gpu_target=targets.gpu_target,
    brands=("amd", "instinct", "radeon", "firepro", "pro(?=[wv])"),
    spellings=lambda: [name for name in targets.PROCESSORS.values() if "generic" not in name],
    local_gpus=_local_gpus,
    fit=compat.image_fit,
    settings=compat.settings,
    occupancy=_occupancy,
    remoteness=targets.remoteness,
    advice=compat.advice,
    workaround=compat.workaround,
    no_image=releases.no_image,
    software=releases.ROCM,
    file_findings=_file_findings,
    interference=releases.interference,
    index_target=_index_target,
    pruning_caveat=releases.pruning_caveat,
)
