"""What has been learned from inside the images, at a small part of the cost of decoding them all."""

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from gpubin import registry
from gpubin.errors import ReadError
from gpubin.inventory import payloads
from gpubin.inventory.binary import Inventory
from gpubin.inventory.names import is_boilerplate
from gpubin.inventory.objects import CodeObject, entry_of, has_readable_kernels, kind_of
from gpubin.inventory.payloads import Payload
from gpubin.io.codecs import decode_start
from gpubin.loading.gpus import distinct_gpus
from gpubin.model import Contents, Detail, Version

# How much of a library is decoded in full, smallest images first. Most libraries fit, and so are checked throughout.
_SAMPLE_BYTES = 32 << 20
_COST_OF_AN_OBJECT = 64 << 10
# An image with nothing in it is a few kilobytes of tables.
MAYBE_EMPTY = 16 << 10
KERNELS_NAMED = 4

Objects = Sequence[CodeObject]
"""The images of one container."""


class Learned(NamedTuple):
    first_kernels: tuple[str, ...]
    has_data: bool
    version: str | None
    toolkit: Version | None
    relocatable: bool
    every_kernel: tuple[str, ...] | None


def size_of(image: CodeObject) -> int:
    return entry_of(image).decoded_size


def probe(images: Objects, role: str | None = None) -> CodeObject | None:
    """The cheapest image that can stand for its container."""
    readable = (image for image in images if has_readable_kernels(image) and role in (None, kind_of(image).role))
    return min(readable, key=size_of, default=None)


class Samples:
    def __init__(self, inventory: Inventory, *, every_kernel: bool) -> None:
        self._inventory, self._every_kernel = inventory, every_kernel
        self.learned: dict[CodeObject, Learned | None] = {}
        """None for an image that could not be read."""
        self._toolkits: dict[tuple[CodeObject, ...], Version | None] = {}
        self.needs: dict[CodeObject, tuple[str, ...]] = {}
        """The GPUs that lack instructions which an image uses."""

    def note(self, image: CodeObject, contents: Contents) -> None:
        """Keep what matters of an image that has been decoded for any reason."""
        self._keep(image, _essentials(contents, self._every_kernel))

    def _keep(self, image: CodeObject, known: Learned) -> None:
        # Each target's image repeats the names.
        names = known.every_kernel and tuple(map(sys.intern, known.every_kernel))
        self.learned[image] = known._replace(every_kernel=names) if names else known

    def learn(self, images: Iterable[CodeObject], *, every_kernel: bool = False) -> bool:
        """Returns whether there was anything new to decode."""

        def is_new(image: CodeObject) -> bool:
            known = self.learned.get(image)
            return every_kernel and known.every_kernel is None if known else image not in self.learned

        if wanted := sorted(set(filter(is_new, images)), key=lambda image: image.id):
            self.learned.update(dict.fromkeys(wanted))
            for image, known in self._inventory.parsed(wanted, partial(_learn, every_kernel or self._every_kernel)):
                self._keep(image, known)
        return bool(wanted)

    def known(self, images: Objects) -> list[Learned]:
        return [known for image in images if (known := self.learned.get(image))]

    def shows(self, images: Objects, *, data_too: bool) -> bool:
        """Whether any image that has been decoded so far has kernels, or data, or could not be read."""
        learned = (self.learned[image] for image in images if image in self.learned)
        return any(known is None or known.first_kernels or (data_too and known.has_data) for known in learned)

    def lacks(self, images: Objects, *, data_too: bool) -> bool:
        """An empty image does not speak for its neighbours, since code can be conditional on the target."""
        return all(image in self.learned for image in images) and not self.shows(images, data_too=data_too)

    def look_into(self, containers: Sequence[Objects], *, data_too: bool) -> bool:
        """Decode enough of each to tell whether it holds anything. Returns whether there was anything new."""
        first = self.learn(min(images, key=size_of) for images in containers if not self.shows(images, data_too=False))
        unsure = (images for images in containers if not self.shows(images, data_too=data_too))
        return self.learn(image for images in unsure for image in images) or first

    def sample(self, libraries: Iterable[Sequence[Objects]]) -> None:
        # All at once, since one library's sample is too little to keep every core busy.
        self.learn(image for containers in libraries for image in _sample_of(containers))

    def learn_toolkits(self, containers: Iterable[Objects]) -> None:
        """An image that has been decoded says, or the start of the smallest may. Failing that, it is decoded."""
        unknown: dict[CodeObject, tuple[CodeObject, ...]] = {}
        for images in (images for images in map(tuple, containers) if images not in self._toolkits):
            own = [image for image in images if kind_of(image).toolkit_from_start]
            toolkit = max((known.toolkit for known in self.known(own) if known.toolkit), default=None)
            if own and not toolkit and (smallest := min(own, key=size_of)) not in self.learned:
                toolkit = self._toolkit_from_start(smallest)
                unknown |= {} if toolkit else {smallest: images}
            self._toolkits[images] = toolkit
        self.learn(unknown)
        self._toolkits |= {own: known.toolkit for image, own in unknown.items() for known in self.known([image])}

    def toolkit(self, images: Objects) -> Version | None:
        """What made a container's machine code."""
        return self._toolkits.get(tuple(images))

    def _toolkit_from_start(self, image: CodeObject) -> Version | None:
        entry, from_start = entry_of(image), kind_of(image).toolkit_from_start
        if not from_start or entry.start is not None or entry.problem or image.compression not in ("none", "zstd"):
            return None
        try:
            is_plain = image.compression == "none"
            return from_start(entry.stream.span.peek(4096) if is_plain else decode_start(entry.stream, 4096))
        except ReadError as error:
            self._inventory.report(error.problem)
            return None

    def learn_needs(self, questions: Iterable[tuple[Objects, Iterable[str]]]) -> None:
        """For each container, search the first image that shows its instructions for what these GPUs lack."""
        asked: dict[CodeObject, set[str]] = {}
        for images, gpus in questions:
            if image := next((image for image in images if kind_of(image).find_newer), None):
                asked.setdefault(image, set()).update(gpus)
        steps: dict[CodeObject, Callable[[Payload], tuple[str, ...]]] = {}
        for image, own in asked.items():
            vendor, find = registry.index().vendors[image.vendor or ""], kind_of(image).find_newer
            known = (gpu.target for gpu in distinct_gpus([vendor]) if gpu.target in own)
            if find and (older := [gpu for gpu in known if vendor.is_newer(image.target or "", gpu)]):
                steps[image] = partial(_lacking, find, older)
        wanted = sorted(steps.items(), key=lambda step: step[0].id)
        self.needs |= {image: gpus or () for image, gpus in self._inventory.run(wanted, parses=True)}


def _essentials(contents: Contents, every_kernel: bool) -> Learned:
    names = tuple(kernel.name for kernel in contents.kernels)
    # One more than a failure names, to tell whether there are more.
    first = tuple(islice((name for name in names if not is_boilerplate(name)), KERNELS_NAMED + 1)) or names[:1]
    facts = contents.has_data, contents.version, contents.toolkit, contents.relocatable
    return Learned(first, *facts, names if every_kernel else None)


def _learn(every_kernel: bool, payload: Payload) -> Learned:
    return _essentials(payloads.contents(Detail(resources=False), payload), every_kernel)


def _sample_of(containers: Sequence[Objects]) -> set[CodeObject]:
    probes = set(filter(None, map(probe, containers)))
    readable = [image for images in containers for image in images if has_readable_kernels(image)]
    wanted = {image for image in probes if size_of(image) <= MAYBE_EMPTY} | set(smallest_of_each_kind(readable))
    left, streams = _SAMPLE_BYTES, set()
    for image in sorted(readable, key=lambda image: (image not in probes, entry_of(image).stream.size)):
        stream = entry_of(image).stream
        cost = _COST_OF_AN_OBJECT + (0 if stream in streams else stream.size)
        if cost <= left:
            left -= cost
            streams.add(stream)
            wanted.add(image)
    return wanted


def smallest_of_each_kind(images: Iterable[CodeObject]) -> list[CodeObject]:
    by_size = sorted(filter(has_readable_kernels, images), key=size_of, reverse=True)
    return list({image.kind: image for image in by_size}.values())


def _lacking(find: Callable[[memoryview, str], int | None], gpus: list[str], payload: Payload) -> tuple[str, ...]:
    """The GPUs come oldest first, and each has the instructions of those before it. So one pass serves them all."""
    rest = payload.span.view()
    for count, gpu in enumerate(gpus):
        if (start := find(rest, gpu)) is None:
            return tuple(gpus[:count])
        rest = rest[start:]
    return tuple(gpus)
