"""What a runtime does with one container on one GPU."""

from functools import lru_cache
from typing import NamedTuple

from gpubin.analysis.check.evidence import Facts
from gpubin.analysis.check.libraries import Unit
from gpubin.inventory.objects import CodeObject
from gpubin.model import Fit, Gpu
from gpubin.vendors.amd import compat as amd
from gpubin.vendors.nvidia import compat as cuda

_JIT_KINDS = ("ptx", "spirv")


class Outcome(NamedTuple):
    result: str
    """`native`, `jit`, `fails` or `unknown`."""
    image: CodeObject | None = None
    """The image that the runtime picks, even if the driver then refuses it."""
    need: cuda.DriverNeed | None = None
    why: tuple[str, ...] = ()


@lru_cache(maxsize=4096)
def _fit(kind: str, target: str | None, vendor: str, device: str, toolkit: tuple[int, int] | None) -> Fit:
    if target is None:
        return Fit(None, f"{kind} code has an unknown target")
    if vendor == "nvidia" and kind in ("cubin", "ptx"):
        return cuda.fit(target, device, toolkit)
    if vendor == "amd" and kind in ("amdgpu", "spirv"):
        return amd.fit(target, device)
    return Fit(None, f"{target} is {kind} code, which has no published load rule")


def fits(unit: Unit, gpu: Gpu, facts: Facts) -> list[tuple[CodeObject, Fit]]:
    """Every image for the GPU's vendor, in the runtime's order of preference: machine code first, then nearest."""
    found = []
    for image in unit.objects:
        if image.vendor in (gpu.vendor, None):
            fit = _fit(image.kind, image.target, gpu.vendor, gpu.target, None)
            if fit.runs is None and image.kind == "cubin":
                fit = _fit(image.kind, image.target, gpu.vendor, gpu.target, facts.toolkit(image, unit))
            found.append((image, fit))
    return sorted(found, key=lambda pair: cuda.preference(pair[0].target, pair[1], jit=is_jit(pair[0])))


def is_jit(image: CodeObject) -> bool:
    return image.kind in _JIT_KINDS


def _need(image: CodeObject, unit: Unit, facts: Facts) -> cuda.DriverNeed:
    return cuda.driver_need(
        ptx_version=facts.ptx_version(image) if image.kind == "ptx" else None,
        toolkit=facts.toolkit(image, unit) if image.kind == "cubin" else None,
        codec=image.compression,
        grouped=image.decoded_offset is not None,
    )


def load(unit: Unit, gpu: Gpu, facts: Facts) -> Outcome:
    candidates = fits(unit, gpu, facts)
    usable = [image for image, fit in candidates if fit.runs]
    if not usable:
        doubts = [fit.why for _, fit in candidates if fit.runs is None]
        return Outcome("unknown" if doubts else "fails", why=tuple(doubts or (fit.why for _, fit in candidates)))
    image = usable[0]
    result = "jit" if is_jit(image) else "native"
    if gpu.vendor != "nvidia":
        return Outcome(result, image)

    need = _need(image, unit, facts)
    if gpu.driver is None or (need.exact and gpu.driver >= need.at_least):
        return Outcome(result, image, need)
    if gpu.driver >= need.at_least:
        return Outcome("unknown", image, need, (f"it is not known which driver {need.cause} needs",))
    why = f"{need.cause} needs driver {need.at_least} or newer, not {gpu.driver}"
    if any(_need(other, unit, facts).at_least <= gpu.driver for other in usable[1:]):
        return Outcome(
            "unknown", image, need, (why, "it is not documented whether the driver then tries another image")
        )
    return Outcome("fails", image, need, (why,))
