"""From an opened input to its records. All that judging needs is decoded here."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

from msgspec import structs

from gpubin import registry
from gpubin.hosts.elf import format as elf
from gpubin.inventory import linkage
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.memory.facts import remembered
from gpubin.inventory.objects import CodeObject, Container, Part, entry_of, kind_of, without_link_input
from gpubin.inventory.select import targets_of
from gpubin.loading import compilers, groups, records, runtimes, survey
from gpubin.loading.groups import Group, LibraryGroup
from gpubin.loading.origins import Origins
from gpubin.loading.records import ContainerRecord, Damage, ImageRecord, LibraryRecord, Records
from gpubin.loading.samples import Samples, smallest_of_each_kind
from gpubin.model import Location
from gpubin.vendors.history import History, Step
from gpubin.vendors.interface import Image, Vendor
from gpubin.vendors.tools import Obstacle


def vendors_in(inventory: Inventory) -> list[Vendor]:
    holders = (part for part in inventory.parts() if part.containers)
    present = {name for part in holders for name in remembered(part, "vendors", partial(_vendors_of, part))}
    present |= {part.moved_to.vendor for part in inventory.parts() if part.moved_to}
    return [vendor for vendor in registry.VENDORS if vendor.name in present]


def _vendors_of(part: Part) -> set[str | None]:
    return {image.vendor for image in part.objects}


class Reader:
    """What a caller has decoded for its own ends can go to `samples` first, and is then not decoded again."""

    def __init__(self, inventory: Inventory, *, every_kernel: bool = False) -> None:
        """With `every_kernel` it keeps all the names in each image that is decoded, as `holdings` needs them."""
        self.inventory = inventory
        self.samples = Samples(inventory, every_kernel=every_kernel)
        self.origins = Origins(inventory)
        self._images: dict[ImageRecord, ImageRecord] = {}
        self._final: dict[Container, ContainerRecord] = {}
        """Descriptions of containers about which there is no more to learn."""
        self.objects: dict[ContainerRecord, list[CodeObject]] = {}
        """The code object behind each image of a record."""

    def read(self) -> Records:
        libraries = tuple(map(self._library, self.libraries))
        files, origins = [part.location for part in self.inventory.parts()], self.origins
        return Records(
            version=records.VERSION,
            first_input=records.Provenance(**origins.fields(Location(next(iter(self.inventory.titles()), "")))),
            folders=tuple(self.inventory.folders()),
            vendors=tuple(vendor.name for vendor in vendors_in(self.inventory)),
            libraries=libraries,
            runtimes=tuple(runtimes.installed(self.inventory, origins)),
            support=tuple(
                records.SupportRecord(vendor=vendor.name, support=one, **origins.fields(one.location, one.location))
                for vendor in registry.VENDORS
                for one in (*vendor.support(files), *self.inventory.moved_support(vendor.name))
            ),
            compiler_users=tuple(compilers.users(self.inventory, origins)),
            # Last, since the rest decodes.
            damage=tuple(self._damage()),
        )

    def look_closer(self, containers: Iterable[ContainerRecord], in_full_if: Callable[[str], bool]) -> bool:
        """Open these, and name every kernel of those whose first ones all pass. True if `read` now knows more."""
        wanted = [self.objects[container] for container in containers]
        is_new = self.samples.look_into(wanted, data_too=False)
        likely = (
            images for images in wanted if (first := self.samples.first_kernels(images)) and all(map(in_full_if, first))
        )
        return self.samples.learn((image for images in likely for image in images), every_kernel=True) or is_new

    @cached_property
    def libraries(self) -> list[LibraryGroup]:
        """With all decoded that their records need."""
        found = groups.outlines(self.inventory)
        floors = survey.survey(self.samples, self.origins, found)
        survey.look_for_instructions(self.samples, survey.above_their_packages(self.origins, floors))
        return found

    def _library(self, library: LibraryGroup) -> LibraryRecord:
        stamps = {
            image.kind: ImageRecord(
                kind=image.kind, target=image.target, version=known.version, toolkit=known.toolkit, vendor=image.vendor
            )
            for image in smallest_of_each_kind(image for group in library.loadable for image in group.objects)
            if (known := self.samples.learned.get(image))
        }
        versions = {kind: stamp.version for kind, stamp in stamps.items()}
        stored = ((_obstacle(part, container), container) for part in library.parts for container in part.containers)
        obstacles = {image: obstacle for obstacle, container in stored if obstacle for image in container.objects}
        containers, unlinked = (
            tuple(self._container(group, versions, obstacles) for group in own)
            for own in (library.loadable, library.unlinked)
        )
        return LibraryRecord(
            **self._surroundings(library, (*containers, *unlinked)),
            parts=tuple(part.location for part in library.parts),
            file_count=len({part.library for part in library.parts}),
            containers=containers,
            unlinked=unlinked,
            is_set=library.is_set,
            is_cache=library.is_cache,
            stamps=tuple(stamps.values()),
        )

    def _surroundings(self, library: LibraryGroup, containers: Iterable[ContainerRecord]) -> dict[str, Any]:
        """The fields of its record that do not come from its GPU code."""
        is_changed = any(container.history for container in containers)
        first_file = library.parts[0].location if library.is_set else None
        fields = self.origins.fields(library.location, first_file, is_changed=is_changed)
        linked, is_on_disk = linkage.dependencies(library.parts[0]), os.path.exists(library.location.file)
        return fields | {"own_name": linked.own_name, "needed": linked.needed, "is_on_disk": is_on_disk}

    def describe(self, containers: Sequence[Container]) -> list[ContainerRecord]:
        """Each as it is stored, with its link input, for a command that rewrites them."""
        unsettled = (container for container in containers if container not in self._final)
        whole = {one: Group(one.objects, ContainerRecord(history=one.history)) for one in unsettled}
        survey.learn_versions(self.samples, list(whole.values()))
        found = {container: self._container(group, {}, {}) for container, group in whole.items()}
        self._final |= {one: found[one] for one in found if all(image in self.samples.learned for image in one.objects)}
        return [found.get(container) or self._final[container] for container in containers]

    def _container(
        self, group: Group, versions: dict[Any, str | None], obstacles: dict[CodeObject, Obstacle]
    ) -> ContainerRecord:
        """`versions` has, by kind, the format version of machine code that stands in for what was not decoded."""
        objects, record, samples = group.objects, group.record, self.samples
        toolkit, learned = samples.toolkit(objects), [samples.learned.get(image) for image in objects]
        if any(learned):
            versions = versions | {one.kind: own.version for one, own in zip(objects, learned, strict=True) if own}
        images = []
        for image, known in zip(objects, learned, strict=True):
            entry, kind = entry_of(image), kind_of(image)
            is_jit, has_toolkit = kind.role == "jit", kind.toolkit_from_start is not None
            stand_in = None if is_jit else versions.get(image.kind)
            described = ImageRecord(
                kind=image.kind,
                target=(target := samples.target(image)),
                label=None if target == image.target else image.target,
                version=None if has_toolkit else (known and known.version) or entry.version or stand_in,
                toolkit=(known.toolkit if known else toolkit) if has_toolkit else None,
                codec=entry.stream.codec,
                grouped=entry.start is not None and entry.stream.codec != "none",
                packaging=entry.packaging or self.origins.packagings.get(image),
                registered=record.registered,
                vendor=image.vendor,
                options=entry.options if is_jit else None,
                obstacle=obstacles.get(image) if is_jit else None,
            )
            images.append(self._images.setdefault(described, described))
        record = structs.replace(
            record,
            images=tuple(images),
            sizes=tuple([image.decoded_bytes for image in objects]),
            stored_bytes=sum([image.stored_bytes for image in objects]),
            is_small=survey.is_small(group),
        )
        # Most containers of a large library have not been opened.
        if record.history or any(learned) or not samples.needs.keys().isdisjoint(objects):
            names = [known.every_kernel for known in learned if known]
            is_named = None not in names and all(image in samples.learned for image in objects)
            record = structs.replace(
                record,
                is_empty=survey.is_empty(samples, group),
                may_have_kernels=not samples.lacks(objects, data_too=False),
                kernels=self.samples.first_kernels(objects),
                needs_more_than=self._needs(objects, record.history),
                every_kernel=tuple(dict.fromkeys(name for own in names for name in own or ())) if is_named else None,
            )
        self.objects[record] = objects
        return record

    def _needs(self, images: Sequence[CodeObject], history: History | None) -> tuple[str, ...] | None:
        found = [self.samples.needs[image] for image in images if image in self.samples.needs]
        # What is left of a changed container may be for a later target, and use more.
        return (
            history.needs_more_than
            if history and (found or history.needs_more_than)
            else max(found, key=len, default=None)
        )

    def history_after(self, step: Step, container: Container) -> History:
        """What a container must say of its original, for when it no longer has the images that would answer."""
        objects, samples = container.objects, self.samples
        if earlier := container.history:
            return structs.replace(earlier, steps=(*earlier.steps, step))
        loadable = without_link_input(objects) or objects
        samples.look_into([loadable], data_too=True)
        samples.learn_toolkits([objects])
        kinds, is_empty = sorted({image.kind for image in objects}), samples.lacks(loadable, data_too=True)
        built = [Image(image.kind, samples.target(image)) for image in objects]
        return History(
            steps=(step,),
            had=tuple((kind, targets_of(image for image in built if image.kind == kind)) for kind in kinds),
            toolkit=samples.toolkit(objects),
            needs_more_than=self._needs(objects, None) or (),
            is_empty=is_empty,
            is_small=is_empty and survey.is_small(Group(loadable)),
        )

    def _damage(self) -> Iterator[Damage]:
        problems = self.inventory.problems()
        homes = {part.location.path: part.library.location for part in self.inventory.parts() if problems}
        homes |= {part.location.path: library.location for library in self.libraries for part in library.parts}
        for problem in problems:
            yield Damage(problem=problem, **self.origins.fields(homes.get(problem.location.path, problem.location)))


def _obstacle(part: Part, container: Container) -> Obstacle | None:
    if container.format is None or container.format.rewrite is None:
        return "bare"
    if container.found_by == "search":
        return "searched"
    if part.host not in (None, elf.FORMAT):
        return "host"
    return None if part.can_be_written else "archive"
