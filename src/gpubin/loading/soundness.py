"""Making sure of all the code that some GPUs would load, where reading has decoded only a sample."""

import contextlib
import posixpath
from collections.abc import Callable, Iterable
from functools import cache

from gpubin.errors import ReadError
from gpubin.inventory.binary import Inventory
from gpubin.inventory.memory import facts
from gpubin.inventory.objects import CodeObject, Part
from gpubin.io.pieces import digest_of
from gpubin.io.span import Span
from gpubin.iterables import collected
from gpubin.loading.origins import Owners, roots
from gpubin.loading.recall import RecallingReader
from gpubin.loading.records import LibraryRecord
from gpubin.loading.samples import size_of
from gpubin.loading.select import load, relink, settings
from gpubin.model import Gpu, Location
from gpubin.packages.package import Listed

Claims = Callable[[Location], Listed | None]
# Small enough to stay in the processor's cache between being read and being hashed.
_HASHED_AT_ONCE = 256 << 10


def start_verifying(reader: RecallingReader, used: Iterable[tuple[LibraryRecord, Gpu]]) -> Callable[[], bool]:
    """Gives what finishes it, which returns True if the inventory then knows of more problems."""
    claim = _claims(reader.origins.owners)
    doubtful = {library: gpus for library, gpus in collected(used).items() if not reader.is_decoded(library)}
    # One hash answers for every GPU, now and from the cache.
    installed = {one: part for one in doubtful if (part := _installed_file(reader, one))}
    hashing = _start_hashing(reader.inventory, installed.values(), claim)

    def finish() -> bool:
        hashed = hashing()
        return _finds_damage(
            reader, {one: doubtful[one] for one in doubtful if installed.get(one) not in hashed}, claim
        )

    return finish


def _finds_damage(reader: RecallingReader, doubtful: dict[LibraryRecord, list[Gpu]], claim: Claims) -> bool:
    inventory = reader.inventory
    doubtful = {library: gpus for library, gpus in doubtful.items() if not _was_sound(reader, library, gpus, claim)}
    if not doubtful:
        return False

    loaded = {one: {image for gpu in gpus for image in _loaded(reader, one, gpu)} for one, gpus in doubtful.items()}
    wanted = set[CodeObject]().union(*loaded.values()).difference(reader.samples.learned)
    parts = reader.holders_of(doubtful)
    unread = collected((part.library, image) for part in parts for image in part.objects if image in wanted)
    # A file's hash takes every target's bytes, and decoding only one's.
    large = (part for part, images in unread.items() if sum(map(size_of, images)) > part.size)
    sound, before = _start_hashing(inventory, large, claim)(), inventory.problems()
    reader.samples.verify(image for part, images in unread.items() if part not in sound for image in images)
    for library, gpus in doubtful.items():
        if key := reader.key_of(library):
            trusted = {part.location: sound[part] for part in sound if not loaded[library].isdisjoint(unread[part])}
            facts.keep(reader.parts_of(library)[0], _kind(gpus), trusted, (key, repr(gpus)))
    return inventory.problems() != before


def _kind(gpus: list[Gpu]) -> str:
    return "sound on " + " ".join(gpu.target for gpu in gpus)


def _was_sound(reader: RecallingReader, library: LibraryRecord, gpus: list[Gpu], claim: Claims) -> bool:
    """The files that were taken on trust then must still have the same records."""
    key = reader.key_of(library)
    trusted = facts.recall(reader.parts_of(library)[0], _kind(gpus), (key, repr(gpus))) if key else None
    return trusted is not None and all(claim(location) == listed for location, listed in trusted.items())


def _installed_file(reader: RecallingReader, library: LibraryRecord) -> Part | None:
    """The one file that has all its code. A package's own record may be younger than the damage in it."""
    parts = reader.parts_of(library)
    file, outer = parts[0].library, parts[0].library.parent
    is_packed = outer is not None and not (outer.archive and outer.archive.may_be_system)
    return None if is_packed or library.file_count > 1 or parts[0].moved_to else file


def _loaded(reader: RecallingReader, library: LibraryRecord, gpu: Gpu) -> Iterable[CodeObject]:
    containers = library.counted(gpu.vendor)
    for container in containers:
        for setting in settings(gpu, container.images):
            if chosen := load(container.images, setting).chosen:
                pairs = zip(container.images, reader.objects[container], strict=True)
                # A set has many objects for the target that is chosen.
                yield from (stored for image, stored in pairs if image.target == chosen.image.target)
            elif container.device_linked and (outcome := relink(library.unlinked, setting)):
                yield from (reader.objects[source][place] for source, place in outcome.relinked)


def _claims(owners: Owners) -> Claims:
    listing = cache(lambda owner: owner.package.manager.listed(owner.root, owner.package))

    def claim(location: Location) -> Listed | None:
        owner = owners.of(location)
        for top, path in roots(location):
            if owner and top == owner.root.top:
                listed: Listed | None = listing(owner).get(posixpath.relpath(f"/{path}", f"/{owner.package.base}"))
                if listed and listed.digest:
                    return listed
        return None

    return claim


def _start_hashing(inventory: Inventory, parts: Iterable[Part], claim: Claims) -> Callable[[], dict[Part, Listed]]:
    """Gives what waits for those that have the hash which their package records."""
    claims = {part: listed for part in parts if (listed := claim(part.location)) and listed.size in (None, part.size)}
    digests = {part: facts.recall(part, listed.algorithm) for part, listed in claims.items()}
    # The largest first, so that the cores finish together.
    unknown = sorted((part for part in claims if not digests[part]), key=lambda part: -part.size)
    tasks = [(part.span, claims[part].algorithm) for part in unknown]
    results = inventory.meanwhile(_digest, tasks, lambda task: task[0].size if task[0] else 0)

    def finish() -> dict[Part, Listed]:
        for part, digest in zip(unknown, results(), strict=True):
            digests[part] = digest
            facts.keep(part, claims[part].algorithm, digest)
        return {part: listed for part, listed in claims.items() if digests[part] and listed.has_digest(digests[part])}

    return finish


def _digest(task: tuple[Span | None, str]) -> str:
    """Empty if the file cannot be read. Decoding then says where."""
    span, algorithm = task
    with contextlib.suppress(ReadError):
        return digest_of(span.chunks(_HASHED_AT_ONCE), algorithm) if span else ""
    return ""
