"""Which code stays for some GPUs or targets. `prune` acts on this, and `size` foretells it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from gpubin import registry
from gpubin.analysis.check.judgement import Judgement
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import CodeObject, Container, Part, kind_of, without_link_input
from gpubin.inventory.select import targets_of
from gpubin.loading.gpus import oldest_level, vendor_of
from gpubin.loading.reader import Reader
from gpubin.loading.records import ImageRecord, LibraryRecord
from gpubin.loading.select import Candidate, fits, settings
from gpubin.model import Gpu

Images = tuple[ImageRecord, ...]


class Wanted(NamedTuple):
    gpus: Sequence[Gpu]
    targets: Callable[[str | None], bool]
    all_ptx: bool
    driver: int | None = None


class Thinning(NamedTuple):
    removed: set[Part]
    """Files and members that go altogether."""
    kept: dict[Container, set[CodeObject]]
    """For each other container that can be changed."""


def choose(reader: Reader, wanted: Wanted, is_linked_to: Callable[[Part], bool]) -> Thinning:
    inventory = reader.inventory
    removed = {part for part in _for_other_gpus(reader, wanted, is_linked_to) if _can_be_written(part, inventory)}
    going = {container for part in removed for container in part.containers}
    containers = [container for container in prunable(inventory) if container not in going]
    found = asked_for(reader, containers, wanted)
    return Thinning(removed, {container: _kept_images(container, own, wanted) for container, own in found.items()})


def asked_for(reader: Reader, containers: Sequence[Container], wanted: Wanted) -> dict[Container, set[CodeObject]]:
    shapes = [record.images for record in reader.describe(containers)]
    useful = {images: useful_places(images, wanted) for images in set(shapes)}
    pairs = zip(containers, shapes, strict=True)
    return {container: {container.objects[place] for place in useful[images]} for container, images in pairs}


def unserved(libraries: Iterable[LibraryRecord], judgements: Sequence[Judgement], wanted: Wanted) -> Iterator[Gpu]:
    """The GPUs on which nothing in these libraries runs."""
    shapes = {one.images for library in libraries for one in (*library.containers, *library.unlinked)}
    for gpu in wanted.gpus:
        fits = any(useful_places(images, wanted._replace(gpus=[gpu])) for images in shapes)
        if not fits or all(row.verdict == "none" for row in judgements if row.gpu == gpu):
            yield gpu


def prunable(inventory: Inventory) -> list[Container]:
    parts = (part for part in inventory.parts() if part.containers and _can_be_written(part, inventory))
    return [container for part in parts for container in part.containers if _is_prunable(container)]


def _can_be_written(part: Part, inventory: Inventory) -> bool:
    """What lies in an archive that cannot be written is left alone, unless that archive is the input itself."""
    outer = part.parent
    if outer is None:
        return True
    is_input = outer.parent is None and outer.location.file in inventory.titles()
    return (is_input or bool(outer.archive and outer.archive.repack)) and _can_be_written(outer, inventory)


def _is_prunable(container: Container) -> bool:
    """Nothing says what refers to code that was found by search, or how its owner reads it."""
    form = container.format
    if form is None or form.rewrite is None or container.found_by == "search" or not container.objects:
        return False
    return not form.selects_by_label or all(entry.label for entry in container.entries)


def useful_places(images: Images, wanted: Wanted) -> set[int]:
    """The places of the images that were asked for. There may be none."""
    found = {place for place, image in enumerate(images) if wanted.targets(image.target)}
    for setting in (setting for gpu in wanted.gpus for setting in settings(gpu, images)):
        candidates = fits(images, setting)
        found.update(one.place for one in _for_gpu(candidates, setting))
        found.update(one.place for one in _for_older_drivers(candidates, setting, wanted.driver))
    return found


def _kept_images(container: Container, useful: set[CodeObject], wanted: Wanted) -> set[CodeObject]:
    images = container.objects
    found = useful | {one for one in images if one.vendor is None or (wanted.all_ptx and kind_of(one).role == "jit")}
    # What a runtime does with an empty container is not documented. It does know what to do with a wrong image.
    for vendor in {image.vendor for image in images} - {None}:
        own = [stored for stored in images if stored.vendor == vendor]
        if found.isdisjoint(loadable := without_link_input(own) or own):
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


def _for_other_gpus(reader: Reader, wanted: Wanted, is_linked_to: Callable[[Part], bool]) -> set[Part]:
    """The files that go from the sets in which a program keeps one for each architecture.

    It chooses among them by name, and two need not hold the same kernels. So a file that may run stays, even beside one
    that fits better.
    """
    inventory, parts = reader.inventory, list(reader.inventory.parts())
    going, staying = set[Part](), set[Part]()
    for members in _sets(reader, parts):
        unused = _unused(members, wanted, reader)
        going |= unused
        # An archive of code can serve several libraries.
        staying |= members - unused
    titles = inventory.titles()
    # A link can lend one GPU's file to another.
    staying |= {part for part in going if is_linked_to(part.shipped) or part.shipped.location.path in titles}
    going -= staying
    files = {part.shipped for part in going}
    files |= {part for part in _indexes(parts, going, staying) if not is_linked_to(part)}
    return {part for part in parts if part.shipped in files}


def _sets(reader: Reader, parts: list[Part]) -> Iterator[set[Part]]:
    owners = {image: part for part in parts if part.is_gpu_file for image in part.objects}
    if not owners:
        return
    for library in (library for library in reader.libraries if not library.is_cache):
        pools = (group for group in library.loadable if group.record.pooled and not group.record.searched)
        if members := {owners[image] for group in pools for image in group.objects if image in owners}:
            yield members
    for part in parts:
        moved = reader.inventory.moved_containers(part)
        suffixes = {one.format.outsourcing.manifest_suffix for one in moved if one.format and one.format.outsourcing}
        paths = part.moved_to.search_paths if part.moved_to else ()
        # A manifest would go on naming the archives that went.
        if moved and not any(path.endswith(tuple(suffixes)) for path in paths):
            yield {owners[image] for container in moved for image in container.objects if image in owners}


def _unused(members: set[Part], wanted: Wanted, reader: Reader) -> set[Part]:
    containers = [container for part in members for container in part.containers]
    objects = [image for container in containers for image in container.objects]
    images = tuple(image for record in reader.describe(containers) for image in record.images)
    named = [image for image in objects if wanted.targets(image.target)]
    vendors = {image.vendor for image in objects}
    gpus = [gpu for gpu in wanted.gpus if gpu.vendor in vendors]
    if not gpus and not named:
        return set()
    needed = set(named)
    for gpu in [*gpus, *set(filter(None, map(_home, named)))]:
        candidates = fits(images, gpu)
        if gpu in gpus and not any(candidate.fit.runs for candidate in candidates):
            return set()
        needed.update(objects[place] for place, _, fit in candidates if fit.runs is not False)
    roles = ("link", "jit") if wanted.all_ptx else ("link",)
    needed.update(image for image in objects if None in (image.vendor, image.target) or kind_of(image).role in roles)
    return {part for part in members if needed.isdisjoint(part.objects)}


def _home(image: CodeObject) -> Gpu | None:
    vendor = registry.index().vendor_of(image.target)
    return Gpu(image.target, vendor.name, vendor.home_gpu(image.target)) if vendor and image.target else None


def _place(part: Part) -> tuple[str, str]:
    location = part.shipped.location
    return location.path.removesuffix(location.name), location.name


def _architectures(parts: set[Part]) -> set[tuple[str, str]]:
    """Each folder, with each architecture that these files in it have code for."""
    targets = ((_place(part)[0], target) for part in parts for target in targets_of(part.objects))
    return {(folder, registry.index().architecture(target)) for folder, target in targets}


def _indexes(parts: list[Part], going: set[Part], staying: set[Part]) -> set[Part]:
    """The files that only describe an architecture whose code has all gone from their folder."""
    gone = _architectures(going) - _architectures(staying)
    others = ((part, *_place(part)) for part in parts if gone and not part.containers)
    described = ((part, folder, one.index_target(name)) for part, folder, name in others for one in registry.VENDORS)
    return {part for part, folder, target in described if (folder, target) in gone}
