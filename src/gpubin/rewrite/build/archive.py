"""New contents for the archives around the files that change."""

import os
from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial

from msgspec import Struct

from gpubin.archives.filetree import MemberTree
from gpubin.archives.interface import FolderChanges, Repacking
from gpubin.errors import refusal
from gpubin.inventory.binary import Inventory
from gpubin.inventory.inputs import DiskFile, plain_files
from gpubin.inventory.objects import Part
from gpubin.io.pieces import Piece, chunks, length
from gpubin.io.source import KeptSources
from gpubin.iterables import collected
from gpubin.packages import pip
from gpubin.packages.environment import RECORDS, refuse_damage, update
from gpubin.packages.marker import Run
from gpubin.packages.package import FileChange, FileContents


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
        """None if nothing in the archive changes."""
        inventory, staying = self.inventory, (member for member in members if member not in self.removed)
        gone = frozenset(member.position for member in members if member in self.removed)
        new = {member.position: self.contents[member] for member in staying if member in self.contents}
        if part.hidden and _is_at_hand(part):
            # A hidden file is emptied and not removed, so that links to it and whiteouts of it still find it.
            new |= {tree[0].position: [] for tree in part.hidden}
        if not new and not gone:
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
    cannot_remove = repacking.removed and (part.is_library_archive or (part.archive and part.archive.inner_head))
    if part.span is None or part.archive is None or part.archive.repack is None or cannot_remove:
        what = "remove members from" if cannot_remove else "write"
        raise refusal(f"{part.location.path} is a {part.format} archive, which gpubin cannot {what}")
    return part.archive.repack(part.span, repacking)


def _is_folder(part: Part) -> bool:
    return part.parent is None and part.span is None and os.path.isdir(part.location.file)


def _is_at_hand(part: Part | None) -> bool:
    return part is None or ((part.span is not None or _is_folder(part)) and _is_at_hand(part.parent))
