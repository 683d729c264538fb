"""Reading with the records that an earlier run made of each library.

A record is kept as the survey leaves it, which is the same for every question, and only if nothing in the library was
at fault. All that it takes from outside the library's bytes is worked out each time, and is either part of its key or
put in afterwards. A question that needs more of a library has it surveyed again, and goes on as with no cache.
"""

from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from typing import NamedTuple

from msgspec import structs

from gpubin.inventory.inventory import Inventory
from gpubin.inventory.memory import facts
from gpubin.inventory.objects import CodeObject, Part, has_readable_kernels
from gpubin.loading import groups, survey
from gpubin.loading.groups import LibraryGroup
from gpubin.loading.reader import Reader
from gpubin.loading.records import ContainerRecord, LibraryRecord


class Surveyed(NamedTuple):
    record: LibraryRecord
    floor: survey.Floor | None
    is_above: bool
    """Whether other libraries of its package served older GPUs."""
    is_decoded: bool


class _Objects(dict[ContainerRecord, list[CodeObject]]):
    def __init__(self, survey_homes_of: Callable[[set[ContainerRecord]], None]) -> None:
        self._survey_homes_of = survey_homes_of

    def __missing__(self, container: ContainerRecord) -> list[CodeObject]:
        self._survey_homes_of({container})
        return self.get(container) or []


class RecallingReader(Reader):
    """Nothing may be put in its samples from outside, unless it reads `in_full`, and so decodes every image anyway."""

    def __init__(self, inventory: Inventory, *, in_full: bool = False) -> None:
        super().__init__(inventory)
        self.objects = _Objects(self._survey_homes_of)
        self._in_full, self._kind = in_full, "records in full" if in_full else "records"
        self._recalled: dict[LibraryGroup, Surveyed] = {}
        self._floors: dict[LibraryGroup, survey.Floor | None] = {}
        self._above: set[LibraryGroup] = set()
        self._keys: dict[LibraryGroup, Hashable] = {}
        """Of the libraries whose records are still as the survey left them."""
        self._to_keep: set[LibraryGroup] = set()
        self._homes: dict[LibraryRecord, LibraryGroup] = {}

    @cached_property
    def libraries(self) -> list[LibraryGroup]:
        """Those that were recalled have their parts, and no groups."""
        found = groups.outlines(self.inventory)
        self._keys = {library: key for library in found if (key := self._key(library))}
        recalled = ((one, facts.recall(one.parts[0], self._kind, key)) for one, key in self._keys.items())
        self._recalled = {library: known for library, known in recalled if known}
        self._floors = {library: known.floor for library, known in self._recalled.items()}
        fresh = self._survey([library for library in found if library not in self._recalled])
        self._above = survey.above_their_packages(self.origins, self._floors)
        fresh += self._survey([one for one, known in self._recalled.items() if known.is_above != (one in self._above)])
        survey.look_for_instructions(self.samples, [library for library in fresh if library in self._above])
        self._to_keep = set(fresh)
        return found

    def _key(self, library: LibraryGroup) -> Hashable:
        """None if the cache cannot keep one of its files."""
        parts, moved = self._holders(library), self._moved[1] if library.has_moved_code else None
        if any(part.root.facts is None for part in parts):
            return None
        files = tuple((part.location, part.root.stamp, *self.origins.packaging_of(part).items()) for part in parts)
        own = library.location, library.is_set, library.is_cache, survey.chooses_code(self.origins, library)
        return files, len(library.parts), moved, own

    def _holders(self, library: LibraryGroup) -> list[Part]:
        return [*library.parts, *self._moved[0]] if library.has_moved_code else library.parts

    @cached_property
    def _moved(self) -> tuple[list[Part], Hashable]:
        """The files that code was moved out of or into, and which code each finds."""
        parts = [part for part in self.inventory.parts() if groups.has_moved_code(part)]
        reached = (self.inventory.moved_containers(part) for part in parts)
        return parts, tuple(tuple((one.span.location(), one.entries[0].label) for one in own) for own in reached)

    def _survey(self, libraries: list[LibraryGroup]) -> list[LibraryGroup]:
        """Returns all that it took. Libraries can share moved code, and with it what has been learned of that."""
        if any(library.has_moved_code for library in libraries):
            libraries = [*libraries, *(one for one in self._recalled if one.has_moved_code and one not in libraries)]
        for library in libraries:
            self._recalled.pop(library, None)
        if self._in_full:
            self.samples.learn(image for library in libraries for image in self._images_of(library))
        self._floors |= survey.survey(self.samples, self.origins, libraries)
        return libraries

    def _images_of(self, library: LibraryGroup) -> Iterable[CodeObject]:
        moved = (container for part in library.parts for container in self.inventory.moved_containers(part))
        containers = (*moved, *(container for part in library.parts for container in part.containers))
        return (image for container in containers for image in container.objects)

    def _survey_homes_of(self, wanted: set[ContainerRecord]) -> None:
        before = dict(self._recalled) if wanted else {}
        homes = [library for library, known in before.items() if not wanted.isdisjoint(_all_of(known.record))]
        opened = self._survey(homes)
        survey.look_for_instructions(self.samples, [library for library in opened if library in self._above])
        for library in opened:
            own = (group.objects for group in (*library.loadable, *library.unlinked))
            # A file that has changed during this run may give other groups.
            self.objects |= zip(_all_of(before[library].record), own, strict=False)

    def survey(self, libraries: Iterable[LibraryRecord]) -> None:
        """Before their `objects` are asked for, since one at a time would leave cores idle."""
        self._survey_homes_of({container for library in libraries for container in library.containers[:1]})

    def look_closer(self, containers: Iterable[ContainerRecord], in_full_if: Callable[[str], bool]) -> bool:
        self._survey_homes_of(wanted := set(containers))
        for record, library in self._homes.items() if wanted else ():
            if library.has_moved_code or not wanted.isdisjoint(_all_of(record)):
                self._keys.pop(library, None)
        return super().look_closer(wanted, in_full_if)

    def _library(self, library: LibraryGroup) -> LibraryRecord:
        if known := self._recalled.get(library):
            record = structs.replace(known.record, **self._surroundings(library, _all_of(known.record)))
        else:
            record = super()._library(library)
        self._homes[record] = library
        if library in self._to_keep and (key := self.key_of(record)):
            self._to_keep.remove(library)
            known = Surveyed(record, self._floors[library], library in self._above, self.is_decoded(record))
            facts.keep(library.parts[0], self._kind, known, key)
        return record

    def parts_of(self, library: LibraryRecord) -> list[Part]:
        return self._homes[library].parts

    def holders_of(self, libraries: Iterable[LibraryRecord]) -> list[Part]:
        """The parts that their code may lie in."""
        return list(dict.fromkeys(part for library in libraries for part in self._holders(self._homes[library])))

    def is_decoded(self, library: LibraryRecord) -> bool:
        """Whether no image is left in which damage could show."""
        if known := self._recalled.get(home := self._homes[library]):
            return known.is_decoded
        return all(image in self.samples.learned for image in self._images_of(home) if has_readable_kernels(image))

    def key_of(self, library: LibraryRecord) -> Hashable:
        """All that its record follows from. None if nothing may be kept of it, as when it has a fault."""
        key = self._keys.get(self._homes[library])
        return key if key and self.inventory.are_faultless(self.holders_of([library])) else None


def _all_of(library: LibraryRecord) -> tuple[ContainerRecord, ...]:
    return *library.containers, *library.unlinked
