"""What has been learned from inside the images, at a small part of the cost of decoding them all."""

import sys
from collections.abc import Iterable, Sequence
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

from gpubin import registry
from gpubin.errors import ReadError
from gpubin.inventory import payloads
from gpubin.inventory.inventory import Inventory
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
        self._targets: dict[CodeObject, str] = {}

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

    def verify(self, images: Iterable[CodeObject]) -> None:
        """Decode them only for the problems that this meets, so that no record depends on what was verified."""
        for _ in self._inventory.parsed(sorted(images, key=lambda image: image.id), partial(_learn, False)):
            pass

    def known(self, images: Objects) -> list[Learned]:
        return [known for image in images if (known := self.learned.get(image))]

    def first_kernels(self, images: Objects) -> tuple[str, ...]:
        opened = self.known(sorted(images, key=size_of))
        return next((known.first_kernels for known in opened if known.first_kernels), ())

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
        from_start = kind_of(image).toolkit_from_start
        # LZ4 is decoded in Python, and the whole image costs no more than 4 kB of that.
        start = b"" if image.compression == "lz4" else self._start(image, 4096)
        return from_start(start) if from_start and start else None

    def _start(self, image: CodeObject, size: int) -> bytes:
        """Empty if it cannot be had cheaply."""
        entry = entry_of(image)
        if entry.start is not None or entry.problem or image.compression not in ("none", "zstd", "lz4"):
            return b""
        try:
            return decode_start(entry.stream, size)
        except ReadError as error:
            self._inventory.report(error.problem)
            return b""

    def target(self, image: CodeObject) -> str | None:
        """The one that a loader goes by, which is not always its label."""
        if not image.target or (own_target := kind_of(image).own_target) is None:
            return image.target
        if image not in self._targets:
            self._targets[image] = own_target(image.target, partial(self._start, image))
        return self._targets[image]

    def learn_needs(self, containers: Iterable[Objects]) -> None:
        """Search each for instructions that the GPUs before its oldest target lack, until one image has shown that."""
        asked = [(_telling_images(images), min(map(_before, images), key=len)) for images in containers]
        for turn in range(max((len(images) for images, _ in asked), default=0)):
            steps = {
                image: partial(_lacking, gpus)
                for images, gpus in asked
                if gpus and not any(self.needs.get(other) == gpus for other in images)
                for image in images[turn : turn + 1]
                if kind_of(image).too_new_for
            }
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


def outgrows_sample(images: Iterable[CodeObject]) -> bool:
    return sum(_COST_OF_AN_OBJECT + size_of(image) for image in images if has_readable_kernels(image)) > _SAMPLE_BYTES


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


def _telling_images(images: Objects) -> list[CodeObject]:
    """The oldest machine code, which is quick to search, and the oldest portable code, which shows more.

    Last comes code for one GPU's features, beside which the others often have only empty kernels.
    """
    vendors, ordered = registry.index().vendors, sorted(images, key=lambda image: len(_before(image)))
    machine, portable = ([image for image in ordered if kind_of(image).role == role] for role in ("machine", "jit"))
    specific = [
        image for image in machine[1:] if image.vendor and vendors[image.vendor].is_specific(image.target or "")
    ]
    return machine[:1] + portable[:1] + specific[:1]


def _before(image: CodeObject) -> tuple[str, ...]:
    return older_gpus(image.vendor, image.target) if image.vendor and image.target else ()


@cache
def older_gpus(vendor: str, target: str) -> tuple[str, ...]:
    """Their targets, oldest first."""
    own = registry.index().vendors[vendor]
    return tuple(gpu.target for gpu in distinct_gpus([own]) if own.is_newer(target, gpu.target))


def _lacking(gpus: Sequence[str], payload: Payload) -> tuple[str, ...]:
    find = registry.index().kinds[payload.entry.kind].too_new_for
    return tuple(find(payload.span, gpus)) if find else ()
