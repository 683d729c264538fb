"""Which images of a container stay."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpubin.analysis.check.evidence import Facts
from gpubin.analysis.check.libraries import LINK_ONLY_KINDS, Unit
from gpubin.analysis.check.loading import fits, is_jit
from gpubin.analysis.check.verdicts import settings
from gpubin.inventory.objects import CodeObject, entry_of
from gpubin.inventory.parts import Container
from gpubin.model import Fit, Gpu
from gpubin.vendors.amd import compat as amd
from gpubin.vendors.nvidia import compat as cuda


class Wanted(NamedTuple):
    gpus: Sequence[Gpu]
    targets: Callable[[str | None], bool]
    all_ptx: bool


def is_prunable(container: Container) -> bool:
    """Nothing says what refers to code that was found by search, or how its owner reads it."""
    if container.format in ("bundle", "ccob") and not all(entry_of(each).label for each in container.objects):
        return False
    return (
        container.format in ("fatbin", "bundle", "ccob") and container.found_by != "search" and bool(container.objects)
    )


def useful(container: Container, wanted: Wanted, facts: Facts) -> set[CodeObject]:
    """What was asked for. It may be nothing."""
    found = {each for each in container.objects if wanted.targets(each.target)}
    unit = Unit(container.objects)
    for gpu in wanted.gpus:
        for setting in settings(gpu, [unit]):
            found |= _for_gpu(unit, setting, facts)
    return found


def kept(container: Container, wanted: Wanted, facts: Facts) -> set[CodeObject]:
    found = useful(container, wanted, facts)
    found |= {each for each in container.objects if each.vendor is None or (wanted.all_ptx and is_jit(each))}
    # What a runtime does with an empty container is not documented. It does know what to do with a wrong image.
    return found or {min(container.objects, key=lambda each: each.stored_bytes)}


def _for_gpu(unit: Unit, gpu: Gpu, facts: Facts) -> set[CodeObject]:
    candidates = fits(unit, gpu, facts)
    loaded = [(image, fit) for image, fit in candidates if image.kind not in LINK_ONLY_KINDS]
    found = _best([pair for pair in loaded if not is_jit(pair[0])])
    if not found:
        # Where the rules do not say, whatever might have run still might.
        found = _best([pair for pair in loaded if is_jit(pair[0])]) | {
            image for image, fit in loaded if fit.runs is None
        }
    for kind in LINK_ONLY_KINDS:
        found |= _best(
            [(image, _link_fit(image, gpu)) for image, _ in candidates if image.kind == kind and image.target]
        )
    return found


def _link_fit(image: CodeObject, gpu: Gpu) -> Fit:
    """Intermediate code links for the GPUs that PTX of its target would run on."""
    target = image.target or ""
    return (
        cuda.fit(target.replace("lto_", "compute_"), gpu.target)
        if gpu.vendor == "nvidia"
        else amd.fit(target, gpu.target)
    )


def _best(candidates: list[tuple[CodeObject, Fit]]) -> set[CodeObject]:
    """The nearest plain image, and every `a` or `f` image, since the driver's choice among those is not documented."""
    usable = [(image, fit) for image, fit in candidates if fit.runs]
    specific = {image for image, _ in usable if image.vendor == "nvidia" and (image.target or "").endswith(("a", "f"))}
    nearest = min((fit.distance for image, fit in usable if image not in specific), default=None)
    return specific | {image for image, fit in usable if image not in specific and fit.distance == nearest}
