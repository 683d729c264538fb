"""Carrying out a plan: rebuild, write under temporary names, read back, update the records, rename."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import structs

from gpubin.analysis.check.evidence import Evidence
from gpubin.analysis.check.markers import removed_targets
from gpubin.analysis.check.verdicts import Verdict
from gpubin.archives import wheel
from gpubin.archives.interface import FolderChanges
from gpubin.errors import ReadError, UnreadableInputError, UsageError
from gpubin.inventory import paths
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.locate import Options
from gpubin.inventory.objects import CodeObject
from gpubin.inventory.parts import Part, package_size, unpacked_size
from gpubin.io.output import StrPath, writing
from gpubin.io.pieces import Piece, length
from gpubin.io.source import KeptSources
from gpubin.model import Gpu
from gpubin.rewrite import delivering, downloads, files, readback, rebuild, repacking, replacing, staging
from gpubin.rewrite.delivering import Change
from gpubin.rewrite.plan import Plan
from gpubin.rewrite.readback import refusal
from gpubin.rewrite.records import Marker


class Job(NamedTuple):
    """With no output, and not in place, it is a dry run."""

    source: str
    options: Options
    output: StrPath | None = None
    in_place: bool = False
    local_version: str | None = None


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
    """The download is measured only for a job that leaves a marker, and is otherwise 0."""
    warnings: list[str]


def parse_label(written: str | None) -> str | None:
    """A local version label, as packaging tools normalise it."""
    if written is None:
        return None
    if not re.fullmatch(r"[A-Za-z0-9]+([._-][A-Za-z0-9]+)*", written):
        raise UsageError(f"{written!r} is not a local version label; use letters, digits and dots")
    return ".".join(str(int(word)) if word.isdigit() else word for word in re.split(r"[._-]", written.lower()))


@contextlib.contextmanager
def opened(job: Job, jobs: int | None, progress: Callable[[str], object] | None) -> Iterator[Inventory]:
    """The input. A job in place first finishes any that was cut short."""
    if job.in_place and job.output is not None:
        raise UsageError("choose between an output and rewriting in place")
    paths.check_input(job.source)
    if job.output is not None:
        staging.destination(job.source, job.output, _labelled(os.path.basename(job.source), job.local_version))
    # A link in a folder stays a link, so what lies behind it is not ours to change.
    options = structs.replace(job.options, follow_links=False, report_packed=False)
    with (
        replacing.taken_over(os.path.realpath(job.source)) if job.in_place else contextlib.nullcontext(),
        contextlib.closing(Inventory([job.source], options, jobs)) as inventory,
    ):
        inventory.on_progress = progress or inventory.on_progress
        try:
            yield inventory
        except UnreadableInputError:
            raise
        except ReadError as error:
            raise refusal("it has problems", [error.problem]) from None


@contextlib.contextmanager
def applied(
    old: Inventory,
    plan: Plan,
    job: Job,
    marker: Callable[[set[CodeObject]], Marker] | None,
    evidence: Evidence,
    gpus: Sequence[Gpu] = (),
    before: Sequence[Verdict] = (),
) -> Iterator[Applied]:
    """The checked result, which takes its place when the block ends well. Until then `old` can still be read.

    `marker` is given the images that go. `before` has the literal verdicts for `gpus`, which must not get worse.
    """
    touched = [p for p in old.parts() if p in plan.removed or any(each in plan.containers for each in p.containers)]
    evidence.learn(each for part in touched for each in part.objects)
    refuse_if_damaged(old)
    rebuilt = dict(_rebuilt(old, plan))
    gone = plan.dropped.union(*(file.dropped for file in rebuilt.values()))
    note, warnings = marker(gone) if marker else None, list(plan.warnings)
    with contextlib.ExitStack() as stack:
        with writing("a temporary file"):
            text, kept_sources = note.text() if note else None, stack.enter_context(contextlib.closing(KeptSources()))
            pieces = {part: file.pieces for part, file in rebuilt.items()}
            contents = repacking.rebuild_archives(
                old, pieces, text, kept_sources, removed=plan.removed, local_version=job.local_version
            )
            folders = repacking.rebuild_folders(old, contents, text, kept_sources, removed=plan.removed)
        changed: dict[Part, Sequence[Piece] | None] = {part: None for part in plan.removed if part.parent is None}
        for part in (part for part in contents if part.parent is None):
            if length(contents[part]) <= part.size or plan.added or _new_name(part.location.file, job):
                changed[part] = contents[part]
            else:
                warnings.append(f"{part.location.path} would have come out larger, so it is left as it was")
        inside = [part for part in old.parts() if _root(part) in changed or _root(part) in folders]
        gone &= {each for part in inside for each in part.objects}
        rebuilt = {part: file for part, file in rebuilt.items() if _root(part) in changed or _root(part) in folders}
        sizes = {part: length(contents.get(part, ())) for part in inside if part in contents or part in plan.removed}
        warnings += _costs_of_editing(rebuilt)

        changes = _changes(job, changed, [part for part in inside if _root(part) in changed], gone)
        in_folders = {part: _folder_changes(job, part, new) for part, new in folders.items()}
        listed, path = [*changes.values(), *(each for own in in_folders.values() for each in own)], None
        renamed = None if os.path.isdir(job.source) or not listed else _new_name(job.source, job)
        if job.output is not None:
            path = staging.destination(job.source, job.output, renamed and os.path.basename(renamed))
            warnings += staging.nesting_warning(job.source, job.output, path)
            way = delivering.as_copy(job.source, path, listed, note, old.on_progress)
        elif job.in_place:
            path = renamed or job.source
            way = delivering.in_place(os.path.realpath(job.source), listed, note, old.on_progress)
        else:
            way = delivering.as_trial(listed, old.on_progress)
        delivery = stack.enter_context(way)

        with _read_back(old, job, changes, in_folders, delivery.written) as (new, reread):
            kept = [part for part in old.parts() if _root(part) in reread]
            readback.verify(old, new, plan, kept, gone, gpus, before)
            totals = _totals(old, new, reread | changed.keys(), with_download=marker is not None)
        yield Applied(path, rebuilt, sizes, gone, *totals, warnings + delivery.warnings)
        # Windows cannot replace a file that is open.
        old.close()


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


def _labelled(name: str, label: str | None) -> str | None:
    """A wheel's name with a local version label. One that it has already is extended."""
    fields = name.split("-")
    if label is None or not name.endswith(".whl") or len(fields) < 5:
        return None
    fields[1] = wheel.labelled(fields[1], label)
    return "-".join(fields)


def _new_name(path: str, job: Job) -> str | None:
    name = _labelled(os.path.basename(path), job.local_version)
    return name and os.path.join(os.path.dirname(path), name)


def _names(job: Job, wanted: Sequence[Part]) -> dict[Part, list[str]]:
    """The real paths of these files. The walk knows only one name for each, and only as text to show."""
    root = os.path.realpath(job.source)
    if not os.path.isdir(root):
        return {part: [root] for part in wanted}
    found: dict[Part, list[str]] = {part: [] for part in wanted}
    by_identity = {part.identity: part for part in wanted}
    with writing(job.source):
        for path in sorted(files.under(root), key=lambda path: path.split(os.sep)) if wanted else ():
            status = os.lstat(path)
            if part := by_identity.get((status.st_dev, status.st_ino)):
                found[part].append(path)
    for part in (part for part, names in found.items() if not names):
        raise refusal(f"{part.location.path} changed while it was being read")
    return found


def _changes(
    job: Job, changed: Mapping[Part, Sequence[Piece] | None], inside: Sequence[Part], gone: set[CodeObject]
) -> dict[Part, Change]:
    lost: dict[Part, list[CodeObject]] = {part: [] for part in changed}
    for part in inside:
        lost[_root(part)] += gone.intersection(part.objects)
    return {
        part: Change(
            names,
            [_new_name(name, job) or name for name in names],
            changed[part],
            None if part.unpacks else removed_targets(lost[part]),
        )
        for part, names in _names(job, list(changed)).items()
    }


def _real_folder(job: Job, part: Part) -> str:
    return os.path.normpath(os.path.join(os.path.realpath(job.source), os.path.relpath(part.location.file, job.source)))


def _folder_changes(job: Job, part: Part, new: FolderChanges) -> list[Change]:
    """The files of a folder that is one archive."""
    named = {os.path.normpath(os.path.join(_real_folder(job, part), name)): pieces for name, pieces in new.items()}
    return [Change([path], [path], pieces, None) for path, pieces in named.items()]


@contextlib.contextmanager
def _read_back(
    old: Inventory,
    job: Job,
    changes: Mapping[Part, Change],
    in_folders: Mapping[Part, list[Change]],
    written: Mapping[str, str],
) -> Iterator[tuple[Inventory, set[Part]]]:
    """The new files, and the old ones that they stand for. A set that loses members is judged with the rest."""
    thinned = {os.path.dirname(part.location.file) for part, change in changes.items() if change.pieces is None}
    rest = [p for p in old.parts() if p.containers and not p.parent and os.path.dirname(p.location.file) in thinned]
    places = {part: (names[0], names[0]) for part, names in _names(job, [p for p in rest if p not in changes]).items()}
    places |= {part: (each.paths[0], written[each.paths[0]]) for part, each in changes.items() if each.pieces}
    root, own_name = os.path.realpath(job.source), os.path.basename(job.source)
    is_folder = os.path.isdir(root)
    names = {os.path.relpath(name, root) if is_folder else own_name: path for name, path in places.values()}
    options = structs.replace(job.options, follow_links=True, report_packed=False)
    layouts: dict[str, str] = {}
    for part, own in in_folders.items():
        new_files = {change.paths[0]: written.get(change.paths[0]) for change in own}
        every = {path: path for path in files.under(_real_folder(job, part))} | new_files
        layouts |= {
            os.path.relpath(name, root): path
            for name, path in every.items()
            if path and not replacing.LEFTOVER.fullmatch(os.path.basename(name))
        }
    with readback.mirror(names, layouts) as folder:
        top = folder if is_folder or not names else os.path.join(folder, own_name)
        with contextlib.closing(Inventory([top], options, old.jobs)) as new:
            new.on_progress = lambda text: old.on_progress("checking: " + text.replace(folder + os.sep, ""))
            yield new, {*places, *in_folders}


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
