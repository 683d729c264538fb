"""Which files go from the sets in which a program keeps one file for each architecture.

The program chooses among them by name, and two files need not hold the same kernels. So a file that may run stays, even
beside one that fits better.
"""

from collections.abc import Callable, Iterator

from gpubin import registry
from gpubin.inventory.objects import CodeObject, kind_of
from gpubin.inventory.parts import Part
from gpubin.loading.reader import Reader
from gpubin.loading.select import fits
from gpubin.model import Gpu
from gpubin.rewrite.keep import Wanted


def for_other_gpus(reader: Reader, wanted: Wanted, is_linked_to: Callable[[Part], bool]) -> set[Part]:
    inventory, parts = reader.inventory, list(reader.inventory.parts())
    going, staying = set[Part](), set[Part]()
    for members in _sets(reader, parts):
        unused = _unused(members, wanted, reader)
        going |= unused
        # An archive of code can serve several libraries.
        staying |= members - unused
    titles = inventory.titles()
    # A link can lend one GPU's file to another.
    staying |= {part for part in going if is_linked_to(part) or part.location.path in titles}
    going -= staying
    return going | {part for part in _indexes(parts, going, staying) if not is_linked_to(part)}


def _sets(reader: Reader, parts: list[Part]) -> Iterator[set[Part]]:
    owners = {image: part for part in parts if part.is_gpu_file for image in part.objects}
    if not owners:
        return
    for library in reader.libraries:
        for group in library.loadable:
            if group.record.pooled and not group.record.searched and not library.is_cache:
                yield {owners[image] for image in group.objects if image in owners}
    for part in parts:
        moved = reader.inventory.moved_containers(part)
        suffixes = {
            each.format.outsourcing.manifest_suffix for each in moved if each.format and each.format.outsourcing
        }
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
    for image in objects:
        if None in (image.vendor, image.target) or kind_of(image).role in roles:
            needed.add(image)
    return {part for part in members if needed.isdisjoint(part.objects)}


def _home(image: CodeObject) -> Gpu | None:
    vendor = registry.index().vendor_of(image.target)
    return Gpu(image.target, vendor.name, vendor.home_gpu(image.target)) if vendor and image.target else None


def _place(part: Part) -> tuple[str, str]:
    return part.location.path.removesuffix(part.location.name), part.location.name


def _architectures(parts: set[Part]) -> set[tuple[str, str]]:
    """Each folder, with each architecture that these files in it have code for."""
    return {
        (_place(part)[0], vendor.architecture(image.target))
        for part in parts
        for image in part.objects
        if image.target and (vendor := registry.index().vendor_of(image.target))
    }


def _indexes(parts: list[Part], going: set[Part], staying: set[Part]) -> set[Part]:
    """The files that only describe an architecture whose code has all gone from their folder."""
    gone = _architectures(going) - _architectures(staying)
    folders = {folder for folder, _ in gone}
    places = {part: _place(part) for part in parts if folders and not part.containers}
    return {
        part
        for part, (folder, name) in places.items()
        if folder in folders and any((folder, vendor.index_target(name)) in gone for vendor in registry.VENDORS)
    }
