"""What `check` has to learn from inside the images, at a small part of the cost of decoding them all."""

from collections.abc import Iterable
from typing import NamedTuple

from gpubin.analysis.check.libraries import Library, Unit
from gpubin.errors import ReadError
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import CodeObject, entry_of, has_readable_kernels
from gpubin.io.codecs import decode_start
from gpubin.model import Contents, Detail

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
    toolkit: tuple[int, int] | None
    relocatable: bool


class Facts:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._learned: dict[CodeObject, Learned | None] = {}
        self._toolkits: dict[Unit, tuple[int, int] | None] = {}

    def note(self, found: CodeObject, contents: Contents) -> None:
        """Keep what matters of an image that has been decoded for any reason."""
        # One more than a failure names, to tell whether there are more.
        names = tuple(kernel.name for kernel in contents.kernels[: KERNELS_NAMED + 1])
        self._learned[found] = Learned(
            names, contents.has_data, contents.version, contents.toolkit, contents.relocatable
        )

    def learn(self, objects: Iterable[CodeObject]) -> None:
        wanted = sorted({each for each in objects if each not in self._learned}, key=lambda each: each.id)
        self._learned |= dict.fromkeys(wanted)
        for found, contents in self._inventory.contents(wanted, Detail(resources=False)):
            self.note(found, contents)

    def sample(self, library: Library) -> None:
        probes = {probe for unit in library.units if (probe := _probe(unit))}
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
        self.learn(wanted)
        # A fatbinary in a file of its own has no section name to say that it awaits a device link.
        waiting = {
            unit
            for unit in library.units
            if not unit.pooled
            and any((known := self._learned.get(each)) and known.relocatable for each in unit.objects)
        }
        library.units = [unit for unit in library.units if unit not in waiting]
        library.has_link_only_code |= bool(waiting)

    def counts(self, unit: Unit) -> bool:
        """Whether there is anything in it to load. An image that was too large to sample is taken to hold something."""
        probe = _probe(unit)
        if probe is None or self._learned.get(probe) is None:
            return True
        learned = [self._learned.get(each) for each in unit.objects]
        unseen = any(
            known is None and (each.decoded_bytes or 0) > _MAYBE_EMPTY
            for each, known in zip(unit.objects, learned, strict=True)
        )
        return unseen or any(known and (known.first_kernels or known.has_data) for known in learned)

    def first_kernels(self, unit: Unit) -> tuple[str, ...]:
        self.learn(filter(None, [_probe(unit)]))
        return next(
            (
                known.first_kernels
                for each in unit.objects
                if (known := self._learned.get(each)) and known.first_kernels
            ),
            (),
        )

    def all_kernels(self, units: list[Unit]) -> dict[Unit, set[str]]:
        owners = {each: unit for unit in units for each in unit.objects}
        names: dict[Unit, set[str]] = {unit: set() for unit in units}
        for found, contents in self._inventory.contents(owners, Detail(resources=False)):
            names[owners[found]].update(kernel.name for kernel in contents.kernels)
        return names

    def ptx_version(self, found: CodeObject) -> str | None:
        if found.version is None:
            self.learn([found])
        known = self._learned.get(found)
        return (known and known.version) or found.version

    def toolkit(self, found: CodeObject, unit: Unit) -> tuple[int, int] | None:
        """The toolkit that made a cubin. For one that was not sampled, another from the same compile stands in."""
        if known := self._learned.get(found):
            return known.toolkit
        if unit not in self._toolkits:
            self._toolkits[unit] = self._unit_toolkit(found, unit)
        return self._toolkits[unit]

    def _unit_toolkit(self, found: CodeObject, unit: Unit) -> tuple[int, int] | None:
        from gpubin.vendors.nvidia import cubin

        if sampled := [known.toolkit for each in unit.objects if (known := self._learned.get(each)) and known.toolkit]:
            return max(sampled)
        entry = entry_of(found)
        try:
            if entry.start is None and not entry.problem and found.compression in ("none", "zstd"):
                start = (
                    entry.stream.span.peek(4096) if found.compression == "none" else decode_start(entry.stream, 4096)
                )
                if toolkit := cubin.toolkit_from_start(start):
                    return toolkit
        except ReadError as error:
            self._inventory.report(error.problem)
        smallest = min(
            (each for each in unit.objects if each.kind == "cubin"), key=lambda each: each.decoded_bytes or 0
        )
        self.learn([smallest])
        known = self._learned[smallest]
        return known.toolkit if known else None


def _probe(unit: Unit) -> CodeObject | None:
    """The cheapest image that can stand for the unit."""
    return min(filter(has_readable_kernels, unit.objects), key=lambda each: each.decoded_bytes or 0, default=None)
