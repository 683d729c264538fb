"""Which images of a container stay."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from gpubin.inventory.objects import CodeObject, kind_of
from gpubin.inventory.parts import Container
from gpubin.loading.gpus import oldest_level, vendor_of
from gpubin.loading.records import ImageRecord
from gpubin.loading.select import Candidate, fits, settings
from gpubin.model import Gpu

Images = tuple[ImageRecord, ...]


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


def useful(images: Images, wanted: Wanted) -> set[int]:
    """The places of the images that were asked for. There may be none."""
    found = {place for place, image in enumerate(images) if wanted.targets(image.target)}
    for setting in (setting for gpu in wanted.gpus for setting in settings(gpu, images)):
        candidates = fits(images, setting)
        found.update(one.place for one in _for_gpu(candidates, setting))
        found.update(one.place for one in _for_older_drivers(candidates, setting, wanted.driver))
    return found


def kept(container: Container, images: Images, asked_for: set[int], wanted: Wanted) -> set[CodeObject]:
    pairs = list(zip(container.objects, images, strict=True))
    found = {container.objects[place] for place in asked_for}
    found |= {stored for stored, image in pairs if image.vendor is None or (wanted.all_ptx and image.role == "jit")}
    # What a runtime does with an empty container is not documented. It does know what to do with a wrong image.
    for vendor in {image.vendor for image in images} - {None}:
        own = [stored for stored in container.objects if stored.vendor == vendor]
        loadable = [stored for stored in own if kind_of(stored).role != "link"] or own
        if found.isdisjoint(loadable):
            found.add(min(loadable, key=lambda stored: stored.stored_bytes))
    return found


def _for_older_drivers(candidates: Sequence[Candidate], gpu: Gpu, driver: int | None) -> Iterator[Candidate]:
    """What a driver that is too old for the best image has to fall back on."""
    software, oldest = vendor_of(gpu).software, oldest_level(gpu, driver)
    usable = [one for one in candidates if one.fit.runs and one.image.role != "link"]
    if software and usable:
        floor = software.need(usable[0].image).at_least
        for one in usable[1:]:
            if floor > oldest and (need := software.need(one.image).at_least) < floor:
                yield one
                floor = need


def _for_gpu(candidates: Sequence[Candidate], gpu: Gpu) -> Iterator[Candidate]:
    loaded = [one for one in candidates if one.image.role != "link"]
    doubtful = [one for one in loaded if one.fit.runs is None]
    if sure := _best((one for one in loaded if one.image.role != "jit"), gpu):
        yield from sure + _nearer(doubtful, sure, gpu)
    else:
        # Where the rules do not say, whatever might have run still might.
        yield from _best(loaded, gpu) + doubtful
    for kind in {one.image.kind for one in candidates if one.image.role == "link"}:
        yield from _best((one for one in candidates if one.image.kind == kind), gpu)


def _nearer(doubtful: list[Candidate], sure: list[Candidate], gpu: Gpu) -> list[Candidate]:
    """Machine code that may run, and that the runtime would then pick before what surely does."""

    def remoteness(one: Candidate) -> tuple[int, int]:
        return vendor_of(gpu).remoteness(one.image.target or "", gpu.target)

    if any(one.fit.distance == 0 for one in sure):
        return []
    return [one for one in doubtful if one.image.role == "machine" and remoteness(one) <= max(map(remoteness, sure))]


def _best(candidates: Iterable[Candidate], gpu: Gpu) -> list[Candidate]:
    """The nearest plain image, and every specific one, since the driver's choice among those is not documented."""
    usable = [one for one in candidates if one.fit.runs]
    specific = [one for one in usable if vendor_of(gpu).is_specific(one.image.target or "")]
    nearest = min((one.fit.distance for one in usable if one not in specific), default=None)
    return [one for one in usable if one in specific or one.fit.distance == nearest]
