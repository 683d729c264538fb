"""Carrying out a plan: rebuild, write under temporary names, read back, update the records, rename."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from msgspec import structs

from gpubin.analysis.check.evidence import Evidence
from gpubin.analysis.check.packages import Packages
from gpubin.analysis.check.pruned import Losses
from gpubin.analysis.check.verdicts import Verdict
from gpubin.errors import ReadError, UnreadableInputError, UsageError
from gpubin.inventory import paths
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.locate import Options
from gpubin.inventory.objects import CodeObject, kind_of
from gpubin.inventory.parts import Part, package_size, unpacked_size
from gpubin.inventory.select import targets_of
from gpubin.io.output import StrPath, is_within, refuse_replacing, writing
from gpubin.io.pieces import Piece, length
from gpubin.io.source import KeptSources
from gpubin.io.span import escaped
from gpubin.io.units import counted, listed
from gpubin.model import Gpu
from gpubin.packages import names
from gpubin.packages.marker import Run
from gpubin.packages.package import Contents, FileChange
from gpubin.packages.tree import Folder, tree_path
from gpubin.packages.update import refuse_damage
from gpubin.parallel.threads import ordered_map
from gpubin.rewrite import delivering, downloads, naming, readback, rebuild, repacking, staging, turns
from gpubin.rewrite.changes import changes_on_disk, folder_changes, read_back
from gpubin.rewrite.delivering import Change
from gpubin.rewrite.plan import Plan
from gpubin.rewrite.readback import refusal
from gpubin.rewrite.scope import Scope, root_of


class Job(NamedTuple):
    """With no output, and not in place, it is a dry run."""

    source: str
    options: Options
    run: Run
    tags: naming.Tags
    output: StrPath | None
    in_place: bool
    force: bool


class Applied(NamedTuple):
    path: str | None
    files: dict[Part, rebuild.Rebuilt]
    sizes: dict[Part, int]
    """The new size of each file, member and archive that changes. One that is removed has 0."""
    gone: set[CodeObject]
    old_bytes: int
    new_bytes: int
    old_download_bytes: int
    new_download_bytes: int
    download_estimated: bool
    """The download is measured only for pruning, and is otherwise 0."""
    warnings: list[str]
    verified: tuple[str, ...]
    reinstall: str | None


@contextlib.contextmanager
def opened(job: Job, jobs: int | None, progress: Callable[[str], object] | None) -> Iterator[tuple[Inventory, Scope]]:
    """The input. A job in place first finishes any that was cut short."""
    if job.in_place and job.output is not None:
        raise UsageError("choose between an output and rewriting in place")
    paths.check_input(job.source)
    if job.output is not None:
        staging.destination(
            job.source, job.output, names.labelled_wheel(os.path.basename(job.source), job.run.local_version)
        )
    root, options = root_of(job.source, in_place=job.in_place), structs.replace(job.options, report_packed=False)
    with (
        turns.taken_over(job.source, root, job.run)
        if job.in_place
        else contextlib.nullcontext(Scope(job.source, root)) as scope,
        contextlib.closing(Inventory([job.source], options, jobs, scope.admits)) as inventory,
    ):
        if job.output is not None and (unfinished := [path for path in scope.leftovers if path.endswith(".journal")]):
            raise refusal(f"a run in place was cut short, and left {unfinished[0]}; run it again to finish")
        inventory.on_progress = progress or inventory.on_progress
        try:
            yield inventory, scope
        except UnreadableInputError:
            raise
        except ReadError as error:
            raise refusal("it has problems", [error.problem]) from None


@contextlib.contextmanager
def applied(
    old: Inventory,
    scope: Scope,
    plan: Plan,
    job: Job,
    evidence: Evidence,
    gpus: Sequence[Gpu],
    before: Sequence[Verdict],
) -> Iterator[Applied]:
    """The checked result, which takes its place when the block ends well. Until then `old` can still be read.

    `before` has the literal verdicts for `gpus`, which must not get worse.
    """
    touched = [p for p in old.parts() if p in plan.removed or any(each in plan.containers for each in p.containers)]
    evidence.learn(each for part in touched for each in part.objects)
    refuse_if_damaged(old)
    rebuilt = dict(_rebuilt(old, plan))
    gone = plan.dropped.union(*(file.dropped for file in rebuilt.values()))
    run = structs.replace(job.run, targets=list(targets_of(set(old.objects()) - gone)), removed=_targets(gone))
    recording = repacking.Recording(run, _removed_from(old, gone), job.tags.retag, [*scope.notes, *plan.warnings])
    warnings = recording.warnings
    with contextlib.ExitStack() as stack:
        with writing("a temporary file"):
            kept_sources = stack.enter_context(contextlib.closing(KeptSources()))
            pieces = {part: file.pieces for part, file in rebuilt.items()}
            contents = repacking.rebuild_archives(old, pieces, recording, kept_sources, plan.removed)
            folders = repacking.rebuild_folders(old, contents, recording, kept_sources, plan.removed)
        changed: dict[Part, Sequence[Piece] | None] = {part: None for part in plan.removed if part.parent is None}
        for part in (part for part in contents if part.parent is None):
            # An image's archive also grows if another platform keeps a layer that it shared.
            if length(contents[part]) <= part.size or plan.added or part in recording.relabelled | recording.retagged:
                changed[part] = contents[part]
            else:
                warnings.append(f"{part.location.path} would have come out larger, so it is left as it was")
        inside = [part for part in old.parts() if _root(part) in changed or _root(part) in folders]
        gone &= {each for part in inside for each in part.objects}
        rebuilt = {part: file for part, file in rebuilt.items() if _root(part) in changed or _root(part) in folders}
        sizes = {part: length(contents.get(part, ())) for part in inside if part in contents or part in plan.removed}
        warnings += _costs_of_editing(rebuilt)

        changes = changes_on_disk(scope, changed, recording, in_place=job.in_place)
        in_folders = {part: folder_changes(scope, part, new) for part, new in folders.items()}
        everything = [*changes.values(), *(each for own in in_folders.values() for each in own)]
        with writing(job.source):
            vouched = recording.vouched + _vouched_for(everything, old.jobs)
        if job.output is not None:
            _refuse_leaving_a_marker_behind(old, scope, evidence)
        path, way = _way(old, scope, job, recording, everything)
        delivery = stack.enter_context(way)

        with read_back(old, scope, job.source, job.options, changes, in_folders, delivery.written) as (new, reread):
            kept = [part for part in old.parts() if _root(part) in reread]
            readback.verify(old, new, plan, kept, gone, gpus, before, run.driver)
            totals = _totals(old, new, reread | changed.keys(), with_download=run.command == "prune")
        verified = tuple(_verified(gpus, vouched, run)) if everything else ()
        yield Applied(
            path,
            rebuilt,
            sizes,
            gone,
            *totals,
            [escaped(warning) for warning in (*warnings, *delivery.records.warnings)],
            verified,
            delivery.records.reinstall,
        )
        # Windows cannot replace a file that is open.
        old.close()


def _targets(images: Iterable[CodeObject]) -> dict[str, str]:
    """As a receipt lists them: each target with its kind of code. What no runtime loads is left out."""
    return dict(sorted({(each.target, each.kind) for each in images if each.target and kind_of(each).role != "link"}))


def _removed_from(inventory: Inventory, gone: set[CodeObject]) -> dict[Part, dict[str, str]]:
    by_library: dict[Part, list[CodeObject]] = {}
    for part in inventory.parts():
        by_library.setdefault(part.library, []).extend(gone.intersection(part.objects))
    return {library: _targets(images) for library, images in by_library.items() if images}


def _refuse_leaving_a_marker_behind(inventory: Inventory, scope: Scope, evidence: Evidence) -> None:
    """A library that has a marker of version 1 is judged by that, since it holds no history of that pruning."""
    files = [part for part in inventory.parts() if part.parent is None]
    losses = Losses(Packages(inventory), evidence, {part.location: part.size for part in files})
    for part in (part for part in files if part.containers or part.is_library_archive):
        for marker in losses.markers_of_version_1(part.location):
            if not is_within(os.path.realpath(marker), scope.root):
                why = f"an earlier release pruned {part.location.path}, and a copy would lack its marker, {marker}"
                raise refusal(f"{why}; use --in-place, or start from the original")


def _vouched_for(changes: Sequence[Change], jobs: int) -> int:
    olds = [change.old for change in changes if change.old]
    # Records, receipts and the journal all ask for these hashes, and one at a time.
    list(ordered_map(Contents.hash, olds, jobs, lambda old: old.size))
    return refuse_damage(
        Folder(), {tree_path(path): FileChange(change.old, None) for change in changes for path in change.paths}
    )


def _verified(gpus: Sequence[Gpu], vouched: int, run: Run) -> Iterator[str]:
    yield "the new files read back with exactly the planned code"
    if gpus:
        driver = f"a driver newer than {run.driver} or than before" if run.driver else "a newer driver"
        yield f"no library gets a worse verdict or needs {driver} on {listed((gpu.name for gpu in gpus), 5)}"
    if vouched:
        yield f"{counted(vouched, 'original')} had the hash that its package records"


def _way(
    old: Inventory, scope: Scope, job: Job, recording: repacking.Recording, changes: Sequence[Change]
) -> tuple[str | None, contextlib.AbstractContextManager[delivering.Delivery]]:
    """Where the result goes, and how."""
    run, top = recording.run, next(old.parts(), None)
    label = run.local_version if recording.relabelled and not scope.is_folder else None
    renamed = names.labelled_wheel(os.path.basename(scope.root if job.in_place else job.source), label)

    def may_replace(path: str, new: str) -> None:
        if top and not scope.is_folder:
            is_earlier = partial(naming.is_earlier_output, run.command, top, new, job.options)
            refuse_replacing(path, f"output of {run.command}", is_earlier, force=job.force)

    if job.output is not None:
        path = staging.destination(job.source, job.output, renamed)
        if not scope.is_folder:
            naming.refuse_misnamed_wheel(path, job.source, (part for part in old.parts() if part.parent is top), label)
        recording.warnings += staging.nesting_warning(job.source, job.output, path)
        return path, delivering.as_copy(
            job.source, scope, path, changes, run, old.on_progress, partial(may_replace, path)
        )
    if not job.in_place:
        return None, delivering.as_trial(changes, old.on_progress)
    path = job.source
    if renamed:
        may_replace(new_path := os.path.join(os.path.dirname(scope.root), renamed), scope.root)
        path = os.path.join(os.path.dirname(job.source), renamed) if not os.path.islink(job.source) else new_path
    return path, delivering.in_place(scope.root, changes, run, old.on_progress)


def refuse_if_damaged(inventory: Inventory) -> None:
    if problems := inventory.problems():
        if next(inventory.objects(), None) is None:
            raise UnreadableInputError(problems[0].location, f"{problems[0].message}; nothing was written")
        raise refusal("it has problems", problems)


def _root(part: Part) -> Part:
    return part if part.parent is None else _root(part.parent)


def _rebuilt(inventory: Inventory, plan: Plan) -> Iterator[tuple[Part, rebuild.Rebuilt]]:
    for part in inventory.parts():
        planned = any(each in plan.containers for each in part.containers)
        if part.span and part not in plan.removed and (planned or (plan.strip and part.host and part.can_be_written)):
            inventory.on_progress(f"rebuilding {part.location.path}")
            try:
                file = rebuild.rebuild_file(part, part.span, plan)
            except ReadError:
                # A file that was only to be stripped, and is too odd for that, stays as it is.
                if planned:
                    raise
                continue
            if planned or length(file.pieces) < part.size:
                yield part, file


def _costs_of_editing(rebuilt: Mapping[Part, rebuild.Rebuilt]) -> Iterator[str]:
    for part, file in rebuilt.items():
        yield from (f"{part.location.path} keeps {why}" for why in file.unstripped)
        if part.host and part.span and (cost := part.host.cost_of_editing(part.span)):
            yield f"{part.location.path} was changed, so {cost}"


def _totals(
    old: Inventory, new: Inventory, replaced: set[Part], *, with_download: bool
) -> tuple[int, int, int, int, bool]:
    same = [part for part in old.parts() if _root(part) not in replaced]
    on_disk = unpacked_size(old.parts()), unpacked_size(same) + unpacked_size(new.parts())
    if not with_download:
        return *on_disk, 0, 0, True
    old.on_progress("estimating the download")
    exact = package_size(old.parts())
    unchanged, was, now = (
        downloads.estimate((part for part in parts if part.parent is None), old.jobs)
        for parts in (same, [part for part in old.parts() if part in replaced], new.parts())
    )
    return *on_disk, unchanged + was, unchanged + now, exact is None
