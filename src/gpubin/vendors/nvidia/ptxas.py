"""Compiling PTX with ptxas, as the driver would at first use."""

import re
from collections.abc import Callable, Sequence

from gpubin.hosts.elf.read import Elf
from gpubin.io.limits import Limits
from gpubin.io.span import Span
from gpubin.model import Location, Version
from gpubin.vendors.entry import Addition
from gpubin.vendors.interface import Image
from gpubin.vendors.nvidia import drivers, targets
from gpubin.vendors.nvidia.tools import cuda_tool
from gpubin.vendors.precompiler import Order, Precompiler, Release

# Stored options come from the input, and ptxas has some that read and write files. Only these, which shape the code or
# the messages, are passed on. Each is listed by its long and its short name.
_WITH_VALUE = """
    opt-level O Ofast-compile Ofc maxrregcount fmad def-load-cache dlcm def-store-cache dscm force-load-cache flcm
    force-store-cache fscm allow-expensive-optimizations maxntid minnctapersm register-usage-level regUsageLevel
    device-function-maxrregcount func-maxrregcount position-independent-code pic split-compile machine m entry e
    sanitize abi-compile abi
"""
_SWITCHES = """
    verbose v device-debug g generate-line-info lineinfo dont-merge-basicblocks no-bb-merge return-at-end ret-end
    disable-optimizer-constants disable-optimizer-consts disable-warnings w warning-as-error Werror
    warn-on-spills warn-spills warn-on-local-memory-usage warn-lmem-usage warn-on-double-precision-use warn-double-usage
    suppress-stack-size-warning suppress-double-demote-warning suppress-debug-info preserve-relocs sp-bounds-check
    suppress-async-bulk-multicast-advisory-warning suppress-sparse-mma-advisory-info override-directive-values
    legacy-bar-warp-wide-behavior make-errors-visible-at-exit g-tensor-memory-access-check g-tmem-access-check
    gno-tensor-memory-access-check gno-tmem-access-check
"""
_FOR_A_LINK = ("compile-only", "c", "extensible-whole-program", "ewp")
_NEEDS_LINK = "it needs a device link"
# The last release of each major version that has a package name of its own.
_PACKAGES = {(11, 8): "nvidia-cuda-nvcc-cu11", (12, 9): "nvidia-cuda-nvcc-cu12"}


def _target(source: str, device: str, rivals: Sequence[str]) -> str:
    plain = f"sm_{targets.number(device)}"
    if f"{plain}a" in rivals:
        return f"{plain}a"
    return plain + (source[-1] if source.endswith(("a", "f")) else "")


def _level(release: Version) -> int:
    return drivers.need(Image("cubin", None, toolkit=release)).at_least


def _identify(ask: Callable[[str], str]) -> Release | None:
    banner = ask("--version")
    found = re.search(r"(?s)Ptx optimizing assembler.*release (\d+)\.(\d+)", banner)
    if found is None:
        return None
    version = int(found[1]), int(found[2])
    known = frozenset(re.findall(r"'(sm_\d+[af]?)'", ask("--help")))
    return Release(version, known, _level(version), " ".join(banner[found.start(1) :].split()))


def _objection(release: Release, order: Order) -> str | None:
    if release.version < drivers.first_release_for(order.version):
        return f"does not know PTX {order.version}"
    if order.target not in release.targets:
        return f"does not know {order.target}"
    if order.level is not None and order.level < release.level:
        return f"writes code that needs driver {release.level}"
    return None


def _package(order: Order) -> str | None:
    first, last = drivers.toolkits_for(targets.home_gpu(order.target))
    if first is None:
        return None
    # `a` targets came with CUDA 12.0, and `f` targets with 12.9.
    suffix = {"a": (12, 0), "f": (12, 9)}.get(order.target[-1], first)
    oldest = max(first, suffix, drivers.first_release_for(order.version))
    release = next((each for each in _PACKAGES if each >= oldest), oldest)
    if (last and release[0] > last) or (order.level is not None and order.level < _level(release)):
        return None
    return f"{_PACKAGES.get(release, 'nvidia-cuda-nvcc')}=={release[0]}.{release[1]}.*"


def _arguments(options: str | None, target: str) -> list[str] | str:
    flags, words = [], iter((options or "").split())
    for word in words:
        flag, equals, value = re.sub(r"^-([Om])(\d+)$", r"-\1=\2", word).partition("=")
        name = flag.lstrip("-") if flag.startswith("-") else ""
        if name in _FOR_A_LINK:
            return f"{_NEEDS_LINK}: it was built with {flag}"
        if name in ("arch", "gpu-name"):
            value = value or next(words, "")
        elif name in _WITH_VALUE.split():
            flags.append(f"{flag}={value or next(words, '')}")
        elif name in _SWITCHES.split():
            flags.append(flag + equals + value)
        else:
            return f"its stored option {word!r} is not one that gpubin passes to ptxas"
    return [f"-arch={target}", *flags, "in", "-o", "out"]


def _failure(messages: str, succeeded: bool) -> str | None:
    lines = [" ".join(line.split()) for line in messages.splitlines()]
    # For a variable this is only a warning, and the result would have a private copy of it.
    if unresolved := [line for line in lines if "Unresolved extern" in line]:
        return f"{_NEEDS_LINK}: {unresolved[0]}"
    errors = [line for line in lines if re.search(r"\b(error|fatal) ?:", line)] or lines
    return None if succeeded else "ptxas rejects it: " + "; ".join(errors[:3])[:600]


def addition(cubin: bytes, target: str, source_codec: str) -> Addition:
    span = Span.of(cubin, Location("the output of ptxas"))
    sections = Elf(span).sections(Limits().meter(span))
    repeated = [each for each in sections if each.name == ".nv.compat" and int(targets.architecture(target)) >= 100]
    attributes = b"".join(span.read(each.offset, each.size) for each in repeated)
    # Every driver and runtime that reads a compressed entry reads LZ4. The minor version is the ELF's ABI version.
    codec = "none" if source_codec == "none" else "lz4"
    return Addition(target, cubin, (1, cubin[8]), codec, attributes)


def precompiler() -> Precompiler:
    return Precompiler(
        tool=cuda_tool("ptxas"),
        reads="ptx",
        writes="cubin",
        target=_target,
        identify=_identify,
        objection=_objection,
        package=_package,
        arguments=_arguments,
        failure=_failure,
        addition=addition,
    )
