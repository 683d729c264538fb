"""From a plan to the files on disk that change, with the archives around them packed again."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from functools import partial

from msgspec import Struct, structs

from gpubin.archives.filetree import MemberTree
from gpubin.archives.interface import FolderChanges, Repacking
from gpubin.errors import ReadError, refusal
from gpubin.inventory.inputs import DiskFile, plain_files
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import CodeObject, Part, without_link_input
from gpubin.inventory.select import targets_of
from gpubin.io.output import writing
from gpubin.io.pieces import Piece, chunks, length
from gpubin.io.source import KeptSources
from gpubin.iterables import collected
from gpubin.model import Progress
from gpubin.packages import pip
from gpubin.packages.environment import RECORDS, refuse_damage, update
from gpubin.packages.marker import Run
from gpubin.packages.package import FileChange, FileContents
from gpubin.packages.tree import Folder, tree_path
from gpubin.parallel.threads import ordered_map
from gpubin.rewrite.build.file import Rebuilt, rebuild_file
from gpubin.rewrite.plan import Plan
from gpubin.rewrite.request import Original


class Repacker(Struct, kw_only=True):
    """Packs archives again, and brings the records inside them up to date."""

    inventory: Inventory
    run: Run
    retag: Callable[[str], str]
    kept_sources: KeptSources
    removed: Set[Part]
    lost_targets: Mapping[Part, Mapping[str, str]] = {}
    contents: dict[Part, Sequence[Piece]] = {}
    """The new files and members. `repack` adds the archives around them."""
    folders: dict[Part, FolderChanges] = {}
    """The changes to each folder that is one archive."""
    warnings: list[str] = []
    vouched: int = 0
    relabelled: set[Part] = set()
    retagged: set[Part] = set()

    def repack(self) -> None:
        members: dict[Part, list[Part]] = {part: [] for part in self.inventory.parts() if part.archive}
        members |= collected((part.parent, part) for part in self.inventory.parts() if part.parent)
        # Backwards, each archive comes after its members.
        for part in reversed(members):
            if not _is_folder(part) and (repacking := self._repacking(part, members[part])):
                self.contents[part] = _repacked(part, repacking)
        for part in filter(_is_folder, members):
            if part.archive and part.archive.repack_folder and (repacking := self._repacking(part, members[part])):
                files = plain_files(part.location.file)
                found = [file.path for file in files if isinstance(file, DiskFile) and not file.is_leftover]
                self.folders[part] = part.archive.repack_folder(found, part.location.file, repacking)

    def _repacking(self, part: Part, members: list[Part]) -> Repacking | None:
        """None if nothing in the archive changes, or all of it goes."""
        inventory, staying = self.inventory, (member for member in members if member not in self.removed)
        gone = frozenset(member.position for member in members if member in self.removed)
        new = {member.position: self.contents[member] for member in staying if member in self.contents}
        if part.hidden and _is_at_hand(part):
            # A hidden file is emptied and not removed, so that links to it and whiteouts of it still find it.
            new |= {tree[0].position: [] for tree in part.hidden}
        if part in self.removed or not (new or gone):
            return None
        inventory.on_progress(f"packing {part.location.path}")
        records = RECORDS.search, partial(self._update_records, part, members), partial(self._new_tag, part)
        return Repacking(new, *records, self.kept_sources, inventory.limits, inventory.jobs, gone, inventory.platform)

    def _new_tag(self, archive: Part, old: str) -> str:
        self.retagged.add(archive.root)
        return self.retag(old)

    def _update_records(self, archive: Part, members: list[Part], tree: MemberTree) -> None:
        by_position, changed = {member.position: member for member in members}, tree.changed()
        outcomes = {place: self._change(by_position[place], tree.contents.get(place)) for place in changed.values()}
        changes, place = {path: outcomes[position] for path, position in changed.items()}, f"{archive.location.path}!"
        if not changes:
            return
        self.vouched += refuse_damage(tree, changes, place)
        updated = update(tree, changes, self.run, is_package=tree.is_package)
        self.warnings += [place + warning for warning in updated.warnings]
        # A package inside another archive keeps its file name, and so its version.
        if self.run.local_version and tree.is_wheel and archive.parent is None:
            for wheel in (package for package in pip.PIP.installed(tree, "") if package.receipt and not package.base):
                tree.renamed = pip.relabel(tree, wheel, self.run.local_version)
                self.relabelled.add(archive)

    def _change(self, member: Part, pieces: Sequence[Piece] | None) -> FileChange:
        old = FileContents(member.size, member.span.chunks if member.span else None)
        new = None if pieces is None else FileContents(length(pieces), partial(chunks, pieces))
        return FileChange(old, new, self.lost_targets.get(member, {}))


def _repacked(part: Part, repacking: Repacking) -> list[Piece]:
    cannot_remove = repacking.removed and part.is_library_archive
    if part.span is None or part.archive is None or part.archive.repack is None or cannot_remove:
        what = "remove members from" if cannot_remove else "write"
        raise refusal(f"{part.location.path} is a {part.format} archive, which gpubin cannot {what}")
    return part.archive.repack(part.span, repacking)


def _is_folder(part: Part) -> bool:
    return part.parent is None and part.span is None and os.path.isdir(part.location.file)


def _is_at_hand(part: Part | None) -> bool:
    return part is None or ((part.span is not None or _is_folder(part)) and _is_at_hand(part.parent))


class DiskChange(Struct, frozen=True, kw_only=True):
    """One file of the input."""

    paths: Sequence[str]
    """The real path of each hard link to it."""
    new_paths: Sequence[str]
    old: FileContents | None
    """None for a new layer of an image."""
    pieces: Sequence[Piece] | None
    """None if it is removed."""
    lost_targets: Mapping[str, str] = {}
    """A package has its receipt inside, and none here."""


class Changes(Struct, frozen=True, kw_only=True):
    run: Run
    """The request's, with the targets that stay and those that go."""
    on_disk: dict[Part, list[DiskChange]]
    """One for a file, and several for each of the `folders` that is one archive."""
    folders: set[Part]
    doubts: dict[Part, list[str]]
    """Why a file or member is as large on disk as it was."""
    sizes: dict[Part, int]
    """The new size of each file, member and archive that changes. One that is removed has 0."""
    gone: set[CodeObject]
    label: str | None
    """What the input's version gains, if it is one wheel."""
    vouched: int
    """How many of the old files have the hash that a package records."""
    warnings: list[str]

    @property
    def files(self) -> list[DiskChange]:
        return [change for own in self.on_disk.values() for change in own]

    def to_write(self, progress: Progress) -> Iterator[tuple[DiskChange, Sequence[Piece]]]:
        for number, change in enumerate(files := self.files, 1):
            if change.pieces is not None:
                progress(f"writing {number} of {len(files)}: {change.paths[0]}")
                yield change, change.pieces


def build(original: Original, plan: Plan) -> Changes:
    old, request = original.inventory, original.request
    touched = {part for part in old.parts() if not plan.containers.keys().isdisjoint(part.containers)}
    original.refuse_if_damaged(part for part in old.parts() if part in touched or part in plan.removed)
    rebuilt = dict(_rebuilt(old, plan, touched))
    gone = plan.dropped.union(*(file.dropped for file in rebuilt.values()))
    packed = Repacker(
        inventory=old,
        run=structs.replace(request.run, targets=list(targets_of(set(old.objects()) - gone)), removed=_targets(gone)),
        retag=request.tags.retag,
        kept_sources=original.cleanup.enter_context(contextlib.closing(KeptSources())),
        removed=plan.removed,
        lost_targets=_lost_targets(old, gone),
        contents={part: file.pieces for part, file in rebuilt.items()},
        warnings=[*original.scope.notes, *plan.warnings],
    )
    with writing("a temporary file"):
        packed.repack()

    files = [part for part in plan.removed if part.parent is None]
    for part in (part for part in packed.contents if part.parent is None):
        # An image's archive also grows if another platform keeps a layer that it shared.
        if length(packed.contents[part]) <= part.size or plan.added or part in packed.relabelled | packed.retagged:
            files.append(part)
        else:
            packed.warnings.append(f"{part.location.path} would have come out larger, so it is left as it was")
    on_disk = {part: [_file(original, part, own, packed)] for part, own in original.scope.paths_of(files).items()}
    for part, new in packed.folders.items():
        on_disk[part] = list(_in_folder(original.scope.real(part.location.file), new))

    inside = [part for part in old.parts() if part.root in on_disk]
    rebuilt = {part: file for part, file in rebuilt.items() if part.root in on_disk}
    new_parts = packed.contents.keys() | plan.removed
    return Changes(
        run=packed.run,
        on_disk=on_disk,
        folders=set(packed.folders),
        doubts={part: file.doubts for part, file in rebuilt.items()},
        sizes={part: length(packed.contents.get(part, ())) for part in inside if part in new_parts},
        gone=gone & {image for part in inside for image in part.objects},
        label=request.run.local_version if packed.relabelled and not original.scope.is_folder else None,
        vouched=packed.vouched + _vouched_for(original, [change for own in on_disk.values() for change in own]),
        warnings=[*packed.warnings, *_costs_of_editing(rebuilt)],
    )


def _rebuilt(inventory: Inventory, plan: Plan, touched: set[Part]) -> Iterator[tuple[Part, Rebuilt]]:
    for part in inventory.parts():
        planned = part in touched
        if part.span and part not in plan.removed and (planned or (plan.strip and part.host and part.can_be_written)):
            inventory.on_progress(f"rebuilding {part.location.path}")
            try:
                file = rebuild_file(part, part.span, plan)
            except ReadError:
                # A file that was only to be stripped, and is too odd for that, stays as it is.
                if planned:
                    raise
                continue
            if planned or length(file.pieces) < part.size:
                yield part, file


def _costs_of_editing(rebuilt: Mapping[Part, Rebuilt]) -> Iterator[str]:
    for part, file in rebuilt.items():
        yield from (f"{part.location.path} keeps {why}" for why in file.unstripped)
        if part.host and part.span and (cost := part.host.cost_of_editing(part.span)):
            yield f"{part.location.path} was changed, so {cost}"


def _targets(images: Iterable[CodeObject]) -> dict[str, str]:
    """As a receipt lists them: each target with its kind of code. What no runtime loads is left out."""
    return dict(sorted({(image.target, image.kind) for image in without_link_input(images) if image.target}))


def _lost_targets(inventory: Inventory, gone: set[CodeObject]) -> dict[Part, dict[str, str]]:
    lost = ((part.library.shipped, image) for part in inventory.parts() for image in part.objects if image in gone)
    return {file: _targets(images) for file, images in collected(lost).items()}


def _file(original: Original, part: Part, paths: list[str], packed: Repacker) -> DiskChange:
    scope, label = original.scope, packed.run.local_version if part in packed.relabelled else None
    new = [os.path.join(home, pip.labelled_wheel(name, label) or name) for home, name in map(os.path.split, paths)]
    if taken := [path for path in new if scope.is_folder and path not in paths and os.path.lexists(path)]:
        raise refusal(f"{part.location.path} would be renamed to {taken[0]}, another file of the input; move that away")
    if new != paths and scope.is_linked_to(part) and (scope.is_folder or original.request.in_place):
        raise refusal(f"{part.location.path} would be renamed, and a symbolic link leads to it")
    old, lost = FileContents.of_file(paths[0], part.size), packed.lost_targets.get(part, {})
    return DiskChange(paths=paths, new_paths=new, old=old, pieces=packed.contents.get(part), lost_targets=lost)


def _in_folder(folder: str, new: FolderChanges) -> Iterator[DiskChange]:
    for path, pieces in {os.path.normpath(os.path.join(folder, name)): pieces for name, pieces in new.items()}.items():
        old = FileContents.of_file(path, os.path.getsize(path)) if os.path.exists(path) else None
        yield DiskChange(paths=[path], new_paths=[path], old=old, pieces=pieces)


def _vouched_for(original: Original, changes: Sequence[DiskChange]) -> int:
    olds = {tree_path(path): FileChange(change.old, None) for change in changes for path in change.paths}
    with writing(original.request.source):
        # Records, receipts and the journal all ask for these hashes, and one at a time.
        contents = [change.old for change in changes if change.old]
        list(ordered_map(FileContents.hash, contents, original.inventory.jobs, lambda old: old.size))
        return refuse_damage(Folder(), olds)
