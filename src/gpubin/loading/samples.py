"""What `check` has to learn from inside the images, at a small part of the cost of decoding them all."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from itertools import islice, takewhile
from typing import NamedTuple

from msgspec import structs

from gpubin.errors import ReadError
from gpubin.inventory import decoding
from gpubin.inventory.decoding import Payload
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.names import is_boilerplate
from gpubin.inventory.objects import CodeObject, entry_of, has_readable_kernels, kind_of
from gpubin.inventory.select import targets_of
from gpubin.io.codecs import decode_start
from gpubin.loading.groups import Library, Unit
from gpubin.model import Contents, Detail, Version
from gpubin.vendors.history import History, Step

# How much of a library is decoded in full, smallest images first. Most libraries fit, and so are checked throughout.
_SAMPLE_BYTES = 32 << 20
_COST_OF_AN_OBJECT = 64 << 10
# An image with nothing in it is a few kilobytes of tables.
_MAYBE_EMPTY = 16 << 10
KERNELS_NAMED = 4


class Learned(NamedTuple):
    first_kernels: tuple[str, ...]
    has_data: bool
    version: str | None
    toolkit: Version | None
    relocatable: bool


class Evidence:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._learned: dict[CodeObject, Learned | None] = {}
        self._stand_ins: dict[Unit, CodeObject] = {}
        self._kernel_names: dict[Unit, set[str]] = {}
        self._toolkits: dict[Unit, Version | None] = {}
        self._needs: dict[CodeObject, dict[str, bool]] = {}

    def note(self, found: CodeObject, contents: Contents) -> None:
        """Keep what matters of an image that has been decoded for any reason."""
        self._learned[found] = _essentials(contents)

    def learn(self, objects: Iterable[CodeObject]) -> None:
        wanted = sorted({each for each in objects if each not in self._learned}, key=lambda each: each.id)
        if wanted:
            self._learned |= dict.fromkeys(wanted)
            self._learned.update(self._inventory.parsed(wanted, _learn))

    def sample(self, libraries: Sequence[Library]) -> None:
        # All at once, since one library's sample is too little to keep every core busy.
        probes = {library: set(filter(None, map(_probe, library.units))) for library in libraries}
        self.learn(found for library in libraries for found in _sample_of(library, probes[library]))
        for library in libraries:
            self._follow_up(library, probes[library])

    def _follow_up(self, library: Library, probes: set[CodeObject]) -> None:
        smallest = min(probes, key=lambda probe: (probe.decoded_bytes or 0, probe.id), default=None)
        self._stand_ins |= {unit: smallest for unit in library.units if smallest}

        # Only a container outside any section has nothing but its images to say that it awaits a device link.
        has_sections = any(unit.registered for unit in library.units)
        asked = {} if has_sections else {unit: _probe(unit, "machine") for unit in library.units if not unit.pooled}
        self.learn(filter(None, asked.values()))
        waiting = {
            unit for unit, probe in asked.items() if probe and (known := self._learned[probe]) and known.relocatable
        }
        library.units = [unit for unit in library.units if unit not in waiting]
        library.has_link_only_code |= bool(waiting)

        # An image with nothing in it does not speak for its neighbours, since code can be conditional on the target.
        self.learn(
            image for unit in library.units if _is_small(unit) and not self._holds(unit) for image in unit.objects
        )

    def _holds(self, unit: Unit, *, data_too: bool = True) -> bool:
        """Whether any image that has been decoded so far has something in it, or could not be read."""
        if unit.history and data_too:
            return not unit.history.is_empty
        learned = [self._learned[image] for image in unit.objects if image in self._learned]
        return any(known is None or known.first_kernels or (data_too and known.has_data) for known in learned)

    def counts(self, unit: Unit) -> bool:
        """Whether there may be anything in it to load. The answer does not depend on what else has been decoded."""
        return not _is_small(unit) or self._holds(unit)

    def _holds_on_a_closer_look(self, unit: Unit, *, data_too: bool) -> bool:
        for image in sorted(unit.objects, key=lambda image: image.decoded_bytes or 0):
            if not self._holds(unit, data_too=data_too):
                self.learn([image])
        return self._holds(unit, data_too=data_too)

    def holds_anything(self, unit: Unit) -> bool:
        return self._holds_on_a_closer_look(unit, data_too=True)

    def has_kernels(self, unit: Unit) -> bool:
        return self._holds_on_a_closer_look(unit, data_too=False)

    def empty_before_the_first_full(self, units: Iterable[Unit]) -> list[Unit]:
        """Looks no further than it takes to find that some unit holds something."""
        return list(takewhile(lambda unit: not self.holds_anything(unit), units))

    def likeness(self, unit: Unit) -> Hashable:
        """Equal for containers that load alike on every GPU, whatever kernels they hold."""
        images = []
        for image in unit.objects:
            known, entry = self._learned.get(image), entry_of(image)
            if known is None or unit.searched:
                return unit
            inside = known.version, known.toolkit, bool(known.first_kernels), known.has_data
            images.append(
                (
                    image.kind,
                    image.target,
                    image.version,
                    entry.stream.codec,
                    entry.start is None,
                    entry.packaging,
                    inside,
                )
            )
        return unit.registered, unit.history, tuple(images)

    def shows_need(self, unit: Unit, device: str) -> bool:
        """Whether its code uses what the GPU of this target lacks."""
        if unit.history and device in unit.history.needs_more_than:
            return True
        for image in unit.objects:
            if uses_newer := kind_of(image).uses_newer:
                known = self._needs.setdefault(image, {})
                if device not in known:
                    [(_, result)] = self._inventory.map([image], partial(_uses, uses_newer, device))
                    known[device] = bool(result)
                return known[device]
        return False

    def history_after(self, step: Step, unit: Unit) -> History:
        """All that has been asked about a container so far, for when it no longer has the images that would answer."""
        needs = {device for image in unit.objects for device, shown in self._needs.get(image, {}).items() if shown}
        if earlier := unit.history:
            needs_more_than = tuple(sorted(needs.union(earlier.needs_more_than)))
            return structs.replace(earlier, steps=(*earlier.steps, step), needs_more_than=needs_more_than)
        loadable = Unit([image for image in unit.objects if kind_of(image).role != "link"] or unit.objects)
        machine = next((image for image in unit.objects if kind_of(image).toolkit_from_start), None)
        kinds = sorted({image.kind for image in unit.objects})
        is_empty = not self.holds_anything(loadable)
        return History(
            steps=(step,),
            had=tuple((kind, targets_of(image for image in unit.objects if image.kind == kind)) for kind in kinds),
            toolkit=self.toolkit(machine, unit) if machine else None,
            needs_more_than=tuple(sorted(needs)),
            is_empty=is_empty,
            is_small=is_empty and _is_small(loadable),
        )

    def first_kernels(self, unit: Unit) -> tuple[str, ...]:
        self.learn(filter(None, [_probe(unit)]))
        probe = _probe(unit)
        if probe and (known := self._learned[probe]) and known.first_kernels:
            return known.first_kernels
        return next(
            (
                known.first_kernels
                for image in unit.objects
                if (known := self._learned.get(image)) and known.first_kernels
            ),
            (),
        )

    def all_kernels(self, units: list[Unit]) -> dict[Unit, set[str]]:
        names: dict[Unit, set[str]] = {unit: set() for unit in units if unit not in self._kernel_names}
        owners = {each: unit for unit in names for each in unit.objects}
        for found, contents in self._inventory.contents(owners, Detail(resources=False)):
            names[owners[found]].update(kernel.name for kernel in contents.kernels)
        self._kernel_names |= names
        return {unit: self._kernel_names[unit] for unit in units}

    def version(self, found: CodeObject) -> str | None:
        if found.version is None:
            self.learn([found])
        known = self._learned.get(found)
        return (known and known.version) or found.version

    def sampled_version(self, found: CodeObject, unit: Unit, *, exactly: bool) -> str | None:
        """The format version of machine code. Its container's cheapest image stands in, or else its library's."""
        stand_in = _probe(unit, "machine") if exactly else self._stand_ins.get(unit)
        return found.version or (self.version(stand_in) if stand_in and stand_in.kind == found.kind else None)

    def toolkit(self, found: CodeObject, unit: Unit) -> Version | None:
        """The toolkit that made a cubin. For one that was not sampled, another from the same compile stands in."""
        if unit.history and any(step.command == "precompile" for step in unit.history.steps):
            self.learn([found])
        if known := self._learned.get(found):
            return known.toolkit
        if unit not in self._toolkits:
            self._toolkits[unit] = self._unit_toolkit(found, unit)
        return self._toolkits[unit]

    def _unit_toolkit(self, found: CodeObject, unit: Unit) -> Version | None:
        if sampled := [known.toolkit for each in unit.objects if (known := self._learned.get(each)) and known.toolkit]:
            return max(sampled)
        entry, from_start = entry_of(found), kind_of(found).toolkit_from_start
        try:
            if entry.start is None and not entry.problem and found.compression in ("none", "zstd"):
                start = (
                    entry.stream.span.peek(4096) if found.compression == "none" else decode_start(entry.stream, 4096)
                )
                if from_start and (toolkit := from_start(start)):
                    return toolkit
        except ReadError as error:
            self._inventory.report(error.problem)
        smallest = min(
            (each for each in unit.objects if each.kind == found.kind), key=lambda each: each.decoded_bytes or 0
        )
        self.learn([smallest])
        known = self._learned[smallest]
        return known.toolkit if known else None


def _essentials(contents: Contents) -> Learned:
    # One more than a failure names, to tell whether there are more.
    own = (kernel.name for kernel in contents.kernels if not is_boilerplate(kernel.name))
    names = tuple(islice(own, KERNELS_NAMED + 1)) or tuple(kernel.name for kernel in contents.kernels[:1])
    return Learned(names, contents.has_data, contents.version, contents.toolkit, contents.relocatable)


def _learn(payload: Payload) -> Learned:
    return _essentials(decoding.contents(Detail(resources=False), payload))


def _sample_of(library: Library, probes: set[CodeObject]) -> set[CodeObject]:
    wanted = {probe for probe in probes if (probe.decoded_bytes or 0) <= _MAYBE_EMPTY}
    readable = [each for unit in library.units for each in unit.objects if has_readable_kernels(each)]
    left, streams = _SAMPLE_BYTES, set()
    for found in sorted(readable, key=lambda each: (each not in probes, entry_of(each).stream.size)):
        stream = entry_of(found).stream
        cost = _COST_OF_AN_OBJECT + (0 if stream in streams else stream.size)
        if cost <= left:
            left -= cost
            streams.add(stream)
            wanted.add(found)
    return wanted


def _probe(unit: Unit, role: str | None = None) -> CodeObject | None:
    """The cheapest image that can stand for the unit."""
    readable = (image for image in unit.objects if has_readable_kernels(image) and role in (None, kind_of(image).role))
    return min(readable, key=lambda image: image.decoded_bytes or 0, default=None)


def _is_small(unit: Unit) -> bool:
    if unit.history:
        return unit.history.is_small
    return all((image.decoded_bytes or 0) <= _MAYBE_EMPTY for image in unit.objects) and _probe(unit) is not None


def _uses(uses_newer: Callable[[memoryview, str], bool], device: str, payload: Payload) -> bool:
    return uses_newer(payload.span.view(), device)
