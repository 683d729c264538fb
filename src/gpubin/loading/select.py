"""What a runtime does with one container on one GPU."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from gpubin import registry
from gpubin.inventory.objects import CodeObject, entry_of, kind_of
from gpubin.loading.gpus import vendor_of
from gpubin.loading.groups import Unit
from gpubin.loading.samples import Evidence
from gpubin.model import Fit, Gpu, Kind, Loads, Version
from gpubin.vendors.interface import DriverNeed, Image, Software, Vendor


class Outcome(NamedTuple):
    result: Loads
    image: CodeObject | None = None
    """The image that the runtime picks, even if the driver then refuses it."""
    need: DriverNeed | None = None
    why: tuple[str, ...] = ()


@lru_cache(maxsize=4096)
def _fit(
    vendor: Vendor, kind: Kind, target: str | None, packaging: str | None, device: str, toolkit: Version | None
) -> Fit:
    if target is None:
        return Fit(None, f"{kind} code has an unknown target")
    return vendor.fit(Image(kind, target, toolkit=toolkit, packaging=packaging), device)


def fits(unit: Unit, gpu: Gpu, evidence: Evidence) -> list[tuple[CodeObject, Fit]]:
    """Every image for the GPU's vendor, in the runtime's order of preference."""
    found, vendor = [], vendor_of(gpu)
    for image in unit.objects:
        if image.vendor in (gpu.vendor, None):
            fit = _fit(vendor, image.kind, image.target, entry_of(image).packaging, gpu.target, None)
            if fit.runs is None and kind_of(image).toolkit_from_start:
                fit = _fit(
                    vendor,
                    image.kind,
                    image.target,
                    entry_of(image).packaging,
                    gpu.target,
                    evidence.toolkit(image, unit),
                )
            found.append((image, fit))
    return sorted(found, key=lambda pair: vendor.preference(kind_of(pair[0]), pair[0].target, pair[1]))


def chance(candidates: Iterable[Fit]) -> int:
    """Nothing runs, something may, or something does: 0, 1 or 2."""
    return max(((False, None, True).index(fit.runs) for fit in candidates), default=0)


def pruned_away(unit: Unit, gpu: Gpu, evidence: Evidence) -> list[str]:
    """The targets that the original had for the GPU, if pruning has left it a worse chance."""
    if unit.history is None or unit.history.is_empty:
        return []
    index, vendor, packaging = registry.index(), vendor_of(gpu), entry_of(unit.objects[0]).packaging
    has_link_input = any(kind_of(image).role == "link" for image in unit.objects)
    own = [(kind, target) for kind, target in unit.history.images if index.vendor_of(target, kind) is vendor]
    had = [
        (target, _fit(vendor, kind, target, packaging, gpu.target, unit.history.toolkit))
        for kind, target in (own if has_link_input else unit.built_for(gpu.vendor))
    ]
    now = chance(fit for _, fit in fits(unit, gpu, evidence))
    return [target for target, fit in had if chance([fit]) > now]


def is_jit(image: CodeObject) -> bool:
    return kind_of(image).role == "jit"


def described(image: CodeObject, unit: Unit, gpu: Gpu, evidence: Evidence) -> Image:
    toolkit = version = None
    if kind_of(image).toolkit_from_start:
        toolkit = evidence.toolkit(image, unit)
    elif is_jit(image):
        version = evidence.version(image)
    else:
        version = evidence.sampled_version(image, unit, exactly=gpu.release is not None)
    grouped, packaging = image.decoded_offset is not None, entry_of(image).packaging
    return Image(image.kind, image.target, version, toolkit, image.compression, grouped, packaging, unit.registered)


def _newest_level(gpu: Gpu, software: Software) -> tuple[int | None, str]:
    """The newest driver or runtime that the GPU can have, and a clause that says so."""
    if (level := software.installed(gpu)) is not None:
        return level, f"not {software.spell(level)}"
    last = software.supporting(gpu.target)[1]
    return last, f"and this GPU's last is {software.spell(last or 0)}"


def load(unit: Unit, gpu: Gpu, evidence: Evidence) -> Outcome:
    candidates = fits(unit, gpu, evidence)
    usable = [image for image, fit in candidates if fit.runs]
    if not usable:
        doubts = [fit.why for _, fit in candidates if fit.runs is None]
        return Outcome("unknown" if doubts else "none", why=tuple(doubts or (fit.why for _, fit in candidates)))
    image, software = usable[0], vendor_of(gpu).software
    result: Loads = "jit" if is_jit(image) else "native"
    if software is None:
        return Outcome(result, image)

    need = software.need(described(image, unit, gpu, evidence))
    level, limit = _newest_level(gpu, software)
    if level is None or (level >= need.at_least and (need.exact or software.installed(gpu) is None)):
        return Outcome(result, image, need)
    if level >= need.at_least:
        return Outcome("unknown", image, need, (f"it is not known which {software.name} {need.cause} needs",))
    why = f"{need.cause} needs {software.name} {software.spell(need.at_least)} or newer, {limit}"
    if doubt := software.doubt(gpu):
        return Outcome("unknown", image, need, (why, doubt))
    if any(software.need(described(other, unit, gpu, evidence)).at_least <= level for other in usable[1:]):
        doubt = f"it is not documented whether {'the ' * software.is_driver}{software.name} then tries another image"
        return Outcome("unknown", image, need, (why, doubt))
    return Outcome("none", image, need, (why,))


def refused_runtime(unit: Unit, gpu: Gpu, evidence: Evidence) -> DriverNeed | None:
    """What the runtime that registers the unit needs, if the machine has less. It then fails before anything loads."""
    software = vendor_of(gpu).software
    level = _newest_level(gpu, software)[0] if software else None
    own = [image for image in unit.objects if image.vendor == gpu.vendor]
    if software is None or level is None or not own:
        return None
    need = software.runtime_need(described(min(own, key=is_jit), unit, gpu, evidence))
    return need if need and need.at_least > level else None
