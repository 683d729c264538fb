"""Reading the changed files again, to see that they hold what the plan says and nothing else."""

import contextlib
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from gpubin.analysis.check.check import literal_verdicts
from gpubin.analysis.check.evidence import Evidence
from gpubin.analysis.check.gpus import oldest_level
from gpubin.analysis.check.verdicts import RANKS, Verdict
from gpubin.errors import RefusedError
from gpubin.inventory import decoding
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import CodeObject, entry_of
from gpubin.inventory.parts import Part
from gpubin.io.output import writing
from gpubin.model import Gpu, Problem
from gpubin.parallel.threads import ordered_map
from gpubin.rewrite.plan import Plan

# A wheel's data folder has the version in its name, which a local label changes.
_VERSIONED = re.compile(r"[^/!]+(?=\.data/)")
_Key = tuple[object, ...]


def refusal(why: str, problems: Sequence[Problem] = ()) -> RefusedError:
    error = RefusedError(f"nothing was written, because {why}")
    for problem in problems[:20]:
        error.add_note(f"  {problem}".replace("\n", "\\n"))
    return error


@contextlib.contextmanager
def mirror(names: Mapping[str, str], solid: Mapping[str, str]) -> Iterator[str]:
    """A folder of links that gives each file its true name, since names decide how files are read and judged.

    The `solid` ones belong to folders that are read as one archive, where symbolic links are not followed.
    """
    with contextlib.ExitStack() as stack:
        with writing("a temporary folder"):
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="gpubin-"))
            for name, path in {**names, **solid}.items():
                link = os.path.join(folder, name)
                os.makedirs(os.path.dirname(link), exist_ok=True)
                with contextlib.suppress(OSError):
                    # On Windows a symbolic link needs a privilege.
                    (os.link if name in solid or os.name == "nt" else os.symlink)(os.path.abspath(path), link)
                if not os.path.exists(link):
                    shutil.copyfile(path, link)
        yield folder


def verify(
    old: Inventory,
    new: Inventory,
    plan: Plan,
    kept: Sequence[Part],
    gone: set[CodeObject],
    gpus: Sequence[Gpu],
    before: Sequence[Verdict],
    driver: int | None,
) -> None:
    """`kept` are the parts of `old` that `new` should have. The result may need any driver up to `driver`."""
    evidence = Evidence(new)
    staying = [each for part in kept for each in part.objects if each not in gone]
    unmatched = _by_stored_bytes(old, [each for each in staying if each not in plan.altered])
    fresh = []
    for key, images in _by_stored_bytes(new, list(new.objects())).items():
        twins = unmatched.get(key, []) if key else []
        fresh += images[len(twins) :]
        del twins[: len(images)]
    fresh.sort(key=lambda each: each.id)
    expected = _hashes(old, sorted((each for rest in unmatched.values() for each in rest), key=lambda each: each.id))
    expected.update((*_identity(old, each), plan.altered[each]) for each in staying if each in plan.altered)
    for part in kept:
        place = _place(old, part.location.file, part.location.member)
        expected.update((*place, *image) for each in part.containers for image in plan.added.get(each, ()))
    found = _hashes(new, fresh)
    evidence.learn(fresh)
    after = literal_verdicts(new, gpus, evidence) if gpus else []

    # The archives that hold a library's moved code are not among the changed files.
    moved = {part.location for part in new.parts() if part.moved_to and not part.problems}
    if problems := [problem for problem in new.problems() if problem.location not in moved]:
        raise refusal("the result does not read back cleanly, which is a fault in gpubin", problems)
    if expected != found:
        raise refusal("the result does not hold exactly the kept code, which is a fault in gpubin")
    skipped = {_place(new, location.file, location.member) for location in moved}
    now = {(row.gpu, row.gpu_target, _place(new, row.file, row.member)): row for row in after if row.has}
    at_hand = {gpu.name: oldest_level(gpu) for gpu in gpus}
    for row in before:
        place = _place(old, row.file, row.member)
        result, name = (
            row if place in skipped else now.get((row.gpu, row.gpu_target, place), row),
            row.member or row.file,
        )
        if RANKS[result.verdict] < RANKS[row.verdict]:
            raise refusal(f"{name} would go from {row.verdict} to {result.verdict} on {row.gpu}")
        allowed = max(row.min_driver or 0, driver or 0, at_hand[row.gpu])
        if row.min_driver and RANKS[row.verdict] >= RANKS["jit"] and (result.min_driver or 0) > allowed:
            raise refusal(f"{name} would need driver {result.min_driver} on {row.gpu}, where {allowed} does now")


def _place(inventory: Inventory, file: str, member: str | None) -> _Key:
    return file.removeprefix(inventory.titles()[0]).lstrip(os.sep), member and _VERSIONED.sub("", member)


def _identity(inventory: Inventory, image: CodeObject) -> _Key:
    location = image.location
    return *_place(inventory, location.file, location.member), image.kind, image.target


def _hashes(inventory: Inventory, wanted: Iterable[CodeObject]) -> Counter[_Key]:
    return Counter((*_identity(inventory, each), digest) for each, digest in inventory.map(wanted, decoding.sha256))


def _by_stored_bytes(inventory: Inventory, images: list[CodeObject]) -> dict[_Key, list[CodeObject]]:
    """Equal stored bytes decode alike. Images that share a compressed stream have none, and get the empty key."""
    import hashlib

    def key(image: CodeObject) -> _Key:
        entry, digest = entry_of(image), hashlib.sha256()
        stream = entry.stream
        if entry.problem or image.stored_estimated:
            return ()
        for chunk in (stream.span if entry.start is None else stream.span.sub(entry.start, entry.size)).chunks():
            digest.update(chunk)
        storage = stream.codec, entry.decoded_size, stream.md5_prefix, entry.flags
        return *_identity(inventory, image), *storage, digest.digest()

    groups: dict[_Key, list[CodeObject]] = {}
    keys = ordered_map(key, images, inventory.jobs, lambda image: image.stored_bytes)
    for image, found in zip(images, keys, strict=True):
        groups.setdefault(found, []).append(image)
    return groups
