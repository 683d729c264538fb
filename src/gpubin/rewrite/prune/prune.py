"""Making a library, wheel or folder smaller by dropping the code for other GPUs."""

import os
from collections.abc import Iterable, Iterator
from typing import Unpack

from msgspec import Struct, structs

from gpubin.analysis.check.policy.alternatives import never_chosen
from gpubin.analysis.pruning import Wanted, prunable, unserved
from gpubin.analysis.size.attribution import deflated_size
from gpubin.errors import UsageError, refusal
from gpubin.inventory.inputs import ReadingOptions
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import CodeObject, Part, package_size, unpacked_size
from gpubin.inventory.select import Patterns, split_list, target_matcher, targets_of
from gpubin.io.output import StrPath
from gpubin.iterables import grouped
from gpubin.loading.gpus import Drivers, distinct_gpus, oldest_driver, resolve
from gpubin.loading.holdings import holdings
from gpubin.loading.lost import Blur, moves
from gpubin.loading.reader import vendors_in
from gpubin.packages.marker import Run
from gpubin.packages.pip import parse_label
from gpubin.parallel.threads import ordered_map
from gpubin.rewrite.build.changes import Changes
from gpubin.rewrite.plan import Plan
from gpubin.rewrite.prune.plan import plan_pruning
from gpubin.rewrite.request import Original, Request, Tags
from gpubin.rewrite.run import Rewritten, rewrite
from gpubin.rewrite.verify import Verified
from gpubin.version import __version__

_DOWNLOAD_SAMPLES = 1024


class PrunedLibrary(Struct, frozen=True, kw_only=True):
    file: str
    member: str | None
    old_bytes: int
    new_bytes: int
    kept: tuple[str, ...]
    removed: tuple[str, ...]
    """Targets of which nothing is left."""
    in_place: str | None
    """Why some or all of the freed bytes are zeros on disk, so that only the download shrinks."""


class Pruned(Rewritten, frozen=True, kw_only=True):
    rows: tuple[PrunedLibrary, ...]
    old_bytes: int
    new_bytes: int
    old_download_bytes: int
    new_download_bytes: int
    download_estimated: bool
    lost_gpus: tuple[str, ...]
    searched_bytes: int
    """Code found by search, which is left alone."""
    unprunable_bytes: int
    """Other code that is left alone, such as loose objects."""


def prune(
    source: StrPath,
    output: StrPath | None = None,
    *,
    gpu: Patterns = None,
    keep: Patterns = None,
    keep_ptx: bool = False,
    in_place: bool = False,
    strip: bool = False,
    compress: bool = False,
    driver: Drivers = None,
    allow_empty: bool = False,
    local_version: str | None = None,
    tag: str | None = None,
    force: bool = False,
    **reading: Unpack[ReadingOptions],
) -> Pruned:
    """Keep only the code for these GPUs, or the targets in `keep`. With no output or `in_place` it is a dry run."""
    if (gpu is None) == (keep is None):
        raise UsageError("name either the GPUs to prune for or the targets to keep")
    gpus, patterns, branch = [] if gpu is None else resolve(gpu), split_list(keep), oldest_driver(driver)
    run = Run(
        command="prune",
        gpubin_version=__version__,
        gpus={named.name: named.target for named in gpus},
        keep=patterns,
        keep_ptx=keep_ptx,
        strip=strip,
        compress=compress,
        driver=branch,
        local_version=parse_label(local_version),
    )
    path, tags = os.fspath(source), Tags(tag, run.gpus or patterns)
    request = Request(
        source=path, output=output, in_place=in_place, force=force, run=run, gpus=gpus, tags=tags, reading=reading
    )

    def plan(original: Original) -> Plan:
        old, wanted = original.inventory, Wanted(gpus, target_matcher(keep), keep_ptx, branch)
        if allow_empty and next(old.objects(), None) is None:
            return Plan()
        _refuse_if_useless(original, wanted)
        # Losses are counted by kernel, and damage must not be sealed into a new container.
        original.reader.samples.learn(old.objects())
        return plan_pruning(original, wanted)

    return rewrite(request, plan, _report)


def _report(original: Original, changes: Changes, verified: Verified, done: Rewritten) -> Pruned:
    old, replaced = original.inventory, verified.replaced
    staying, editable = set(old.objects()) - changes.gone, set(prunable(old))
    others = (container for part in old.parts() for container in part.containers if container not in editable)
    alone = [image for container in others for image in container.objects if image in staying]
    old.on_progress("estimating the download")
    same = _download_size((part for part in old.parts() if part not in replaced), old.jobs)
    return Pruned(
        **structs.asdict(done),
        rows=tuple(_libraries(old, changes, staying)),
        old_bytes=unpacked_size(old.parts()),
        new_bytes=verified.new_bytes,
        old_download_bytes=same + _download_size((part for part in old.parts() if part in replaced), old.jobs),
        new_download_bytes=same + _download_size(verified.new_parts, old.jobs),
        download_estimated=package_size(old.parts()) is None,
        lost_gpus=_lost_gpus(original, changes.gone),
        searched_bytes=sum(image.stored_bytes for image in alone if image.found_by == "search"),
        unprunable_bytes=sum(image.stored_bytes for image in alone if image.found_by != "search"),
    )


def _lost_gpus(original: Original, gone: set[CodeObject]) -> tuple[str, ...]:
    reader, records = original.reader, original.records
    unused = never_chosen(records)
    before, after = (holdings(reader, records, unused, taken, spelled=str) for taken in (set(), gone))
    pairs = [(holding, after.get(name)) for name, holding in before.items()]
    found = moves(pairs, distinct_gpus(vendors_in(original.inventory)), Blur())
    return tuple(gpu.name for gpu, libraries in found if any(library.lost for library in libraries))


def _download_size(parts: Iterable[Part], jobs: int) -> int:
    """A fixed number of samples lie at even steps through the files, so a small one stands for those stepped over."""
    roots = [part for part in parts if part.parent is None]
    exact = sum(part.size for part in roots if part.archive and part.archive.is_package)
    spans = [part.span for part in roots if part.span and not (part.archive and part.archive.is_package)]
    step = sum(span.size for span in spans) // _DOWNLOAD_SAMPLES + 1
    chosen, passed = [], 0
    for span in spans:
        if span.size >= step:
            chosen.append((span, span.size))
        elif (passed := passed + span.size) >= step:
            chosen.append((span, step))
            passed -= step

    def share(index: int) -> int:
        span, weight = chosen[index]
        return deflated_size(span, [(0, span.size)], max(weight // step, 2)) * weight // span.size

    return exact + sum(ordered_map(share, range(len(chosen)), jobs, lambda index: chosen[index][1]))


def _refuse_if_useless(original: Original, wanted: Wanted) -> None:
    inventory, patterns = original.inventory, original.request.run.keep
    present = targets_of(inventory.objects())
    has = f"it has {' '.join(present)}" if present else "it has no GPU code (--allow-empty accepts that)"
    for gpu in unserved(original.records.libraries, original.judgements, wanted):
        raise refusal(f"nothing in {inventory.inputs[0]!s} runs on {gpu.name} ({gpu.target}); {has}")
    # A mistyped target would otherwise drop the very code that was meant to stay.
    for pattern in patterns or ([] if wanted.gpus else [""]):
        if not any(map(target_matcher(pattern), present)):
            raise refusal(f"nothing in {inventory.inputs[0]!s} is for {pattern!r}; {has}")


def _libraries(inventory: Inventory, changes: Changes, staying: set[CodeObject]) -> Iterator[PrunedLibrary]:
    members = grouped(inventory.parts(), lambda part: part.library)
    for library, parts in {part.library: members[part.library] for part in changes.sizes if not part.unpacks}.items():
        everything = [image for part in parts for image in part.objects]
        kept = targets_of(image for image in everything if image in staying)
        doubts = dict.fromkeys(doubt for part in parts for doubt in changes.doubts.get(part, ()))
        yield PrunedLibrary(
            file=library.location.file,
            member=library.location.member,
            old_bytes=library.size,
            new_bytes=changes.sizes[library],
            kept=kept,
            removed=tuple(target for target in targets_of(everything) if target not in kept),
            in_place="; ".join(doubts) or None,
        )
