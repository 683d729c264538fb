"""Which images of a container stay."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpubin.analysis.check.result import settings
from gpubin.inventory.objects import CodeObject, kind_of
from gpubin.inventory.parts import Container
from gpubin.loading.gpus import oldest_level, vendor_of
from gpubin.loading.groups import Unit
from gpubin.loading.samples import Evidence
from gpubin.loading.select import described, fits, is_jit
from gpubin.model import Fit, Gpu
from gpubin.vendors.interface import Vendor


class Wanted(NamedTuple):
    gpus: Sequence[Gpu]
    targets: Callable[[str | None], bool]
    all_ptx: bool
    driver: int | None = None


def is_prunable(container: Container) -> bool:
    """Nothing says what refers to code that was found by search, or how its owner reads it."""
    form = container.format
    if form is None or form.rewrite is None or container.found_by == "search" or not container.objects:
        return False
    return not form.selects_by_label or all(entry.label for entry in container.entries)


def useful(container: Container, wanted: Wanted, evidence: Evidence) -> set[CodeObject]:
    """What was asked for. It may be nothing."""
    found = {each for each in container.objects if wanted.targets(each.target)}
    unit = Unit(container.objects, history=container.history)
    for gpu in wanted.gpus:
        for setting in settings(gpu, [unit]):
            found |= _for_gpu(unit, setting, evidence) | _for_older_drivers(unit, setting, wanted.driver, evidence)
    return found


def kept(container: Container, wanted: Wanted, evidence: Evidence) -> set[CodeObject]:
    found = useful(container, wanted, evidence)
    found |= {each for each in container.objects if each.vendor is None or (wanted.all_ptx and is_jit(each))}
    # What a runtime does with an empty container is not documented. It does know what to do with a wrong image.
    for vendor in {each.vendor for each in container.objects} - {None}:
        own = [each for each in container.objects if each.vendor == vendor]
        loadable = [each for each in own if kind_of(each).role != "link"] or own
        if found.isdisjoint(loadable):
            found.add(min(loadable, key=lambda each: each.stored_bytes))
    return found


def _for_older_drivers(unit: Unit, gpu: Gpu, driver: int | None, evidence: Evidence) -> set[CodeObject]:
    """What a driver that is too old for the best image has to fall back on."""
    software, oldest = vendor_of(gpu).software, oldest_level(gpu, driver)
    usable = [image for image, fit in fits(unit, gpu, evidence) if fit.runs and kind_of(image).role != "link"]
    if software is None or len(usable) < 2:
        return set()
    found, floor = set(), software.need(described(usable[0], unit, gpu, evidence)).at_least
    for image in usable[1:]:
        if floor > oldest and (need := software.need(described(image, unit, gpu, evidence)).at_least) < floor:
            found.add(image)
            floor = need
    return found


def _for_gpu(unit: Unit, gpu: Gpu, evidence: Evidence) -> set[CodeObject]:
    candidates, vendor = fits(unit, gpu, evidence), vendor_of(gpu)
    loaded = [(image, fit) for image, fit in candidates if kind_of(image).role != "link"]
    found = _best([pair for pair in loaded if not is_jit(pair[0])], vendor)
    if found:
        found |= _nearer_in_doubt(loaded, found, gpu)
    else:
        # Where the rules do not say, whatever might have run still might.
        found = _best([pair for pair in loaded if is_jit(pair[0])], vendor)
        found |= {image for image, fit in loaded if fit.runs is None}
    for kind in {image.kind for image, _ in candidates if kind_of(image).role == "link"}:
        found |= _best([pair for pair in candidates if pair[0].kind == kind], vendor)
    return found


def _nearer_in_doubt(loaded: list[tuple[CodeObject, Fit]], sure: set[CodeObject], gpu: Gpu) -> set[CodeObject]:
    """Machine code that may run, and that the runtime would then pick before what surely does."""
    if any(image in sure and fit.distance == 0 for image, fit in loaded):
        return set()
    remoteness = vendor_of(gpu).remoteness
    furthest = max(remoteness(image.target or "", gpu.target) for image in sure)
    doubtful = (image for image, fit in loaded if fit.runs is None and kind_of(image).role == "machine")
    return {image for image in doubtful if remoteness(image.target or "", gpu.target) <= furthest}


def _best(candidates: list[tuple[CodeObject, Fit]], vendor: Vendor) -> set[CodeObject]:
    """The nearest plain image, and every specific one, since the driver's choice among those is not documented."""
    usable = [(image, fit) for image, fit in candidates if fit.runs]
    specific = {image for image, _ in usable if vendor.is_specific(image.target or "")}
    nearest = min((fit.distance for image, fit in usable if image not in specific), default=None)
    return specific | {image for image, fit in usable if image not in specific and fit.distance == nearest}
