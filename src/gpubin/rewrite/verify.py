"""Reading the changed files again, to see that they hold what the plan says and nothing else."""

import contextlib
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from gpubin.analysis.check.judgement import Judgement
from gpubin.analysis.check.passes import judge
from gpubin.errors import refusal
from gpubin.inventory import payloads
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import CodeObject, Part, entry_of, unpacked_size
from gpubin.io.output import is_within, writing
from gpubin.io.pieces import digest_of
from gpubin.io.units import counted, listed
from gpubin.iterables import collected
from gpubin.loading.gpus import oldest_level
from gpubin.loading.reader import Reader
from gpubin.loading.select import RANKS, loads
from gpubin.model import Location
from gpubin.parallel.threads import ordered_map
from gpubin.rewrite.build.changes import Changes
from gpubin.rewrite.plan import Plan
from gpubin.rewrite.request import Original

# A wheel's data folder has the version in its name, which a local label changes.
_VERSIONED = re.compile(r"[^/!]+(?=\.data/)")
_Key = tuple[object, ...]


class Verified(Struct, frozen=True, kw_only=True):
    claims: tuple[str, ...]
    """What was shown to hold, in words."""
    replaced: set[Part]
    """The files of the original that went, or that `new_parts` stand for."""
    new_parts: list[Part]
    new_bytes: int
    """Of the whole result, unpacked."""


def verify(original: Original, plan: Plan, changes: Changes, staged: Mapping[str, str]) -> Verified:
    """`staged` is what `Output.stage` gave."""
    old, gpus = original.inventory, original.request.gpus
    new, reread = _read_back(original, changes, staged)
    expected, fresh = _unmatched(old, new, plan, [part for part in old.parts() if part.root in reread], changes.gone)
    found, reader = _hashes(new, fresh), Reader(new)
    reader.samples.learn(fresh)
    # The records that say which runtime loads a file are not among the changed files.
    said = {(_place(old, one.location), one.vendor): own for one, own in original.reader.origins.packagings.items()}
    places = ((one, (_place(new, one.location), one.vendor)) for one in (new.objects() if said else ()))
    reader.origins.packagings = {one: said[place] for one, place in places if place in said}
    verdicts = judge(reader.read(), gpus, strict=True) if gpus else []

    # The archives that hold a library's moved code are not among the changed files.
    moved = {part.location for part in new.parts() if part.moved_to and not part.problems}
    if problems := [problem for problem in new.problems() if problem.location not in moved]:
        raise refusal("the result does not read back cleanly, which is a fault in gpubin", problems)
    if expected != found:
        raise refusal("the result does not hold exactly the kept code, which is a fault in gpubin")
    _refuse_worse_verdicts(original, new, verdicts, {_place(new, place) for place in moved})

    replaced = reread | changes.on_disk.keys()
    return Verified(
        claims=tuple(_claims(original, changes)) if changes.files else (),
        replaced=replaced,
        new_parts=list(new.parts()),
        new_bytes=unpacked_size(part for part in old.parts() if part.root not in replaced) + unpacked_size(new.parts()),
    )


def _claims(original: Original, changes: Changes) -> Iterator[str]:
    yield "the new files read back with exactly the planned code"
    if gpus := original.request.gpus:
        driver = f"a driver newer than {changes.run.driver} or than before" if changes.run.driver else "a newer driver"
        yield f"no library gets a worse verdict or needs {driver} on {listed((gpu.name for gpu in gpus), 5)}"
    if changes.vouched:
        yield f"{counted(changes.vouched, 'original')} had the hash that its package records"


def _read_back(original: Original, changes: Changes, staged: Mapping[str, str]) -> tuple[Inventory, set[Part]]:
    """The new files, and the old ones that they stand for.

    They are read through a folder of links, since a file's true name decides how it is read and judged.
    """
    old, scope, own_name = original.inventory, original.scope, os.path.basename(original.request.source)
    reread = set[Part]()
    with writing("a temporary folder"):
        folder = original.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="gpubin-"))
        for part, name, path in _to_read(original, changes, staged):
            link = os.path.join(folder, os.path.relpath(name, scope.root) if scope.is_folder else own_name)
            os.makedirs(os.path.dirname(link), exist_ok=True)
            with contextlib.suppress(OSError):
                # A folder that is one archive follows no symbolic link, and on Windows one needs a privilege.
                (os.link if part in changes.folders or os.name == "nt" else os.symlink)(os.path.abspath(path), link)
            if not os.path.exists(link):
                shutil.copyfile(path, link)
            reread.add(part)
    top = folder if scope.is_folder or not reread else os.path.join(folder, own_name)
    new = original.cleanup.enter_context(contextlib.closing(Inventory([top], original.request.options, old.jobs)))
    new.on_progress = lambda text: old.on_progress("checking: " + text.replace(folder + os.sep, ""))
    return new, reread


def _to_read(original: Original, changes: Changes, staged: Mapping[str, str]) -> Iterator[tuple[Part, str, str]]:
    """Each file's part, its path in the original, and where its new contents are."""
    scope, thinned = original.scope, set[str]()
    for part, own in changes.on_disk.items():
        if part in changes.folders:
            files = {path: path for path in scope.files if is_within(path, scope.real(part.location.file))}
            new = {change.paths[0]: staged.get(change.paths[0]) for change in own}
            yield from ((part, name, path) for name, path in {**files, **new}.items() if path)
        elif own[0].pieces is None:
            thinned.add(os.path.dirname(part.location.file))
        else:
            yield part, scope.as_walked(part, own[0].paths), staged[own[0].paths[0]]
    # A set that loses members is judged with the rest.
    with_code = (part.shipped for part in original.inventory.parts() if part.containers)
    same = (part for part in with_code if not part.parent and part not in changes.on_disk)
    rest = [part for part in same if os.path.dirname(part.location.file) in thinned]
    yield from ((part, paths[0], paths[0]) for part, paths in scope.paths_of(rest).items())


def _unmatched(
    old: Inventory, new: Inventory, plan: Plan, kept: list[Part], gone: set[CodeObject]
) -> tuple[Counter[_Key], list[CodeObject]]:
    """The new images that are not stored just as an old one is, after the hashes that they should have.

    `kept` are the parts of `old` that `new` should have.
    """
    staying = [image for part in kept for image in part.objects if image not in gone]
    unmatched = _by_stored_bytes(old, [image for image in staying if image not in plan.altered])
    fresh = []
    for key, images in _by_stored_bytes(new, list(new.objects())).items():
        twins = unmatched.get(key, []) if key else []
        fresh += images[len(twins) :]
        del twins[: len(images)]
    expected = _hashes(old, (image for rest in unmatched.values() for image in rest))
    expected.update((*_identity(old, image), plan.altered[image]) for image in staying if image in plan.altered)
    for part in kept:
        place = _place(old, part.location)
        added = (image for container in part.containers for image in plan.added.get(container, ()))
        expected.update((*place, image.kind, image.target, image.sha256) for image in added)
    return expected, sorted(fresh, key=lambda image: image.id)


def _refuse_worse_verdicts(original: Original, new: Inventory, after: list[Judgement], skipped: set[_Key]) -> None:
    now = {(row.gpu, _place(new, row.origin.location)): row for row in after if row.has}
    for row in original.judgements:
        gpu, location = row.gpu, row.origin.location
        place, name = _place(original.inventory, location), location.member or location.file
        result = row if place in skipped else now.get((gpu, place), row)
        if RANKS[result.verdict] < RANKS[row.verdict]:
            raise refusal(f"{name} would go from {row.verdict} to {result.verdict} on {gpu.name}")
        allowed = max(row.driver or 0, oldest_level(gpu), original.request.run.driver or 0)
        if row.driver and loads(row.verdict) and (result.driver or 0) > allowed:
            raise refusal(f"{name} would need driver {result.driver} on {gpu.name}, where {allowed} does now")


def _place(inventory: Inventory, location: Location) -> _Key:
    file = location.file.removeprefix(inventory.titles()[0]).lstrip(os.sep)
    return file, location.member and _VERSIONED.sub("", location.member)


def _identity(inventory: Inventory, image: CodeObject) -> _Key:
    return *_place(inventory, image.location), image.kind, image.target


def _hashes(inventory: Inventory, wanted: Iterable[CodeObject]) -> Counter[_Key]:
    digests = inventory.map(sorted(wanted, key=lambda image: image.id), payloads.sha256)
    return Counter((*_identity(inventory, image), digest) for image, digest in digests)


def _by_stored_bytes(inventory: Inventory, images: list[CodeObject]) -> dict[_Key, list[CodeObject]]:
    """Equal stored bytes decode alike. Images that share a compressed stream have none, and get the empty key."""

    def key(image: CodeObject) -> _Key:
        entry, stream = entry_of(image), entry_of(image).stream
        if entry.problem or image.stored_estimated:
            return ()
        stored = stream.span if entry.start is None else stream.span.sub(entry.start, entry.size)
        storage = stream.codec, entry.decoded_size, stream.md5_prefix, entry.flags
        return *_identity(inventory, image), *storage, digest_of(stored.chunks())

    keys = ordered_map(key, images, inventory.jobs, lambda image: image.stored_bytes)
    return collected(zip(keys, images, strict=True))
