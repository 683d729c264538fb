"""Making sure of all the code that some GPUs would load, where reading has decoded only a sample."""

from collections.abc import Iterable, Sequence

from gpubin.inventory.memory import facts
from gpubin.inventory.objects import CodeObject, PackedContainers, Part
from gpubin.iterables import collected
from gpubin.loading.hashes import Hashes
from gpubin.loading.recall import RecallingReader
from gpubin.loading.records import LibraryRecord
from gpubin.loading.samples import outgrows_sample, size_of
from gpubin.loading.select import load, relink, settings
from gpubin.model import Gpu


class Verifier:
    def __init__(self, reader: RecallingReader) -> None:
        self._reader, self._hashes = reader, Hashes(reader.inventory, reader.origins.owners)

    def look_ahead(self, gpus: Sequence[Gpu]) -> None:
        """Hashing is a quarter of a first run's work, and can fill the gaps in the rest."""
        vendors = {gpu.vendor for gpu in gpus}
        files = (part for part in self._reader.inventory.parts() if part.containers and _is_installed(part))
        fresh = (part for part in files if part.host and not isinstance(part.containers, PackedContainers))
        self._hashes.start(one for one in fresh if outgrows_sample(own for own in one.objects if own.vendor in vendors))

    def finds_damage(self, used: Iterable[tuple[LibraryRecord, Gpu]]) -> bool:
        """True if the inventory now knows of more problems."""
        reader = self._reader
        doubtful = {library: gpus for library, gpus in collected(used).items() if not reader.is_decoded(library)}
        # One hash answers for every GPU, now and from the cache.
        whole = {one: first.library for one in doubtful if not (first := reader.parts_of(one)[0]).moved_to}
        installed = {
            library: file for library, file in whole.items() if library.file_count == 1 and _is_installed(file)
        }
        hashed = self._hashes.as_recorded(installed.values())
        left = {library: gpus for library, gpus in doubtful.items() if installed.get(library) not in hashed}
        return self._verify({library: gpus for library, gpus in left.items() if not self._was_sound(library, gpus)})

    def _verify(self, doubtful: dict[LibraryRecord, list[Gpu]]) -> bool:
        reader, inventory = self._reader, self._reader.inventory
        reader.survey(doubtful)
        loaded = {one: {image for gpu in gpus for image in self._loaded(one, gpu)} for one, gpus in doubtful.items()}
        wanted = set[CodeObject]().union(*loaded.values()).difference(reader.samples.learned)
        parts = reader.holders_of(doubtful)
        unread = collected((part.library, image) for part in parts for image in part.objects if image in wanted)
        # A file's hash takes every target's bytes, and decoding only one's.
        large = (part for part, images in unread.items() if sum(map(size_of, images)) > part.size)
        sound, before = self._hashes.as_recorded(large), inventory.problems()
        reader.samples.verify(image for part, images in unread.items() if part not in sound for image in images)
        for library, gpus in doubtful.items():
            if key := reader.key_of(library):
                trusted = {part.location: sound[part] for part in sound if not loaded[library].isdisjoint(unread[part])}
                facts.keep(reader.parts_of(library)[0], _kind(gpus), trusted, (key, repr(gpus)))
        return inventory.problems() != before

    def _was_sound(self, library: LibraryRecord, gpus: list[Gpu]) -> bool:
        """The files that were taken on trust then must still have the same records."""
        key = self._reader.key_of(library)
        trusted = facts.recall(self._reader.parts_of(library)[0], _kind(gpus), (key, repr(gpus))) if key else None
        return trusted is not None and all(self._hashes.claim(file) == listed for file, listed in trusted.items())

    def _loaded(self, library: LibraryRecord, gpu: Gpu) -> Iterable[CodeObject]:
        objects = self._reader.objects
        for container in library.counted(gpu.vendor):
            for setting in settings(gpu, container.images):
                if chosen := load(container.images, setting).chosen:
                    pairs = zip(container.images, objects[container], strict=True)
                    # A set has many objects for the target that is chosen.
                    yield from (stored for image, stored in pairs if image.target == chosen.image.target)
                elif container.device_linked and (outcome := relink(library.unlinked, setting)):
                    yield from (objects[source][place] for source, place in outcome.relinked)


def _kind(gpus: list[Gpu]) -> str:
    return "sound on " + " ".join(gpu.target for gpu in gpus)


def _is_installed(file: Part) -> bool:
    """The record in a wheel or package may be younger than damage from its build, so there decoding comes first."""
    return file.parent is None or bool(file.parent.archive and file.parent.archive.may_be_system)
