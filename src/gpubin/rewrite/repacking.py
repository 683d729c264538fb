"""New contents for the archives around the files that change."""

import os
from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial

from msgspec import Struct

from gpubin.archives.interface import FolderChanges, Repacking
from gpubin.archives.membertree import MemberTree
from gpubin.errors import RefusedError
from gpubin.inventory import paths
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.parts import Part
from gpubin.io.pieces import Piece, chunks, length
from gpubin.io.source import KeptSources
from gpubin.packages import pip
from gpubin.packages.environment import RECORDS
from gpubin.packages.marker import Run
from gpubin.packages.package import Contents, FileChange
from gpubin.packages.update import refuse_damage, update

NewContents = Mapping[Part, Sequence[Piece]]


class Recording(Struct):
    """What the records inside archives are told, and what comes of that."""

    run: Run
    removed_from: Mapping[Part, Mapping[str, str]]
    """The targets that each file or member loses."""
    retag: Callable[[str], str]
    warnings: list[str] = []
    vouched: int = 0
    relabelled: set[Part] = set()
    retagged: set[Part] = set()

    def new_tag(self, archive: Part, old: str) -> str:
        while archive.parent is not None:
            archive = archive.parent
        self.retagged.add(archive)
        return self.retag(old)

    def update(self, archive: Part, members: list[Part], tree: MemberTree) -> None:
        by_position, changed = {member.position: member for member in members}, tree.changed()
        outcomes = {
            position: self._change(by_position[position], tree.contents.get(position)) for position in changed.values()
        }
        changes, place = {path: outcomes[position] for path, position in changed.items()}, f"{archive.location.path}!"
        if not changes:
            return
        self.vouched += refuse_damage(tree, changes, place)
        self.warnings += [
            place + warning for warning in update(tree, changes, self.run, is_package=tree.is_package).warnings
        ]
        # A package inside another archive keeps its file name, and so its version.
        if self.run.local_version and tree.is_wheel and archive.parent is None:
            for wheel in (package for package in pip.PIP.installed(tree, "") if package.receipt and not package.base):
                tree.renamed = pip.relabel(tree, wheel, self.run.local_version)
                self.relabelled.add(archive)

    def _change(self, member: Part, pieces: Sequence[Piece] | None) -> FileChange:
        old = Contents(member.size, member.span.chunks if member.span else None)
        new = None if pieces is None else Contents(length(pieces), partial(chunks, pieces))
        return FileChange(old, new, self.removed_from.get(member, {}))


def rebuild_archives(
    inventory: Inventory, files: NewContents, recording: Recording, kept_sources: KeptSources, removed: Set[Part]
) -> dict[Part, Sequence[Piece]]:
    """The new contents of these files and of every archive around them, but for those that are folders."""
    contents, members = dict(files), _members(inventory)
    # Backwards, each archive comes after its members.
    for part in reversed(members):
        repacking = _repacking(inventory, part, members[part], contents, recording, kept_sources, removed)
        if repacking is None or _is_folder(part):
            continue
        inventory.on_progress(f"packing {part.location.path}")
        cannot_remove = repacking.removed and (part.is_library_archive or (part.archive and part.archive.inner_head))
        if part.span is None or part.archive is None or part.archive.repack is None or cannot_remove:
            what = "remove members from" if cannot_remove else "write"
            why = f"{part.location.path} is a {part.format} archive, which gpubin cannot {what}"
            raise RefusedError(f"nothing was written, because {why}")
        contents[part] = part.archive.repack(part.span, repacking)
    return contents


def rebuild_folders(
    inventory: Inventory, contents: NewContents, recording: Recording, kept_sources: KeptSources, removed: Set[Part]
) -> dict[Part, FolderChanges]:
    """The changes to each folder that is one archive. `contents` is what `rebuild_archives` gave."""
    changes = {}
    for part, members in _members(inventory).items():
        if not (_is_folder(part) and part.archive and part.archive.repack_folder):
            continue
        if repacking := _repacking(inventory, part, members, contents, recording, kept_sources, removed):
            inventory.on_progress(f"packing {part.location.path}")
            folder = part.location.file
            found = [
                file.path for file in paths.plain_files(folder) if isinstance(file, paths.File) and not file.is_leftover
            ]
            changes[part] = part.archive.repack_folder(found, folder, repacking)
    return changes


def _is_folder(part: Part) -> bool:
    return part.parent is None and part.span is None and os.path.isdir(part.location.file)


def _members(inventory: Inventory) -> dict[Part, list[Part]]:
    members: dict[Part, list[Part]] = {}
    for part in inventory.parts():
        if part.archive is not None:
            members[part] = []
        if part.parent is not None:
            members.setdefault(part.parent, []).append(part)
    return members


def _is_at_hand(part: Part | None) -> bool:
    return part is None or ((part.span is not None or _is_folder(part)) and _is_at_hand(part.parent))


def _repacking(
    inventory: Inventory,
    part: Part,
    members: list[Part],
    contents: NewContents,
    recording: Recording,
    kept_sources: KeptSources,
    removed: Set[Part],
) -> Repacking | None:
    """None if nothing in the archive changes."""
    gone = frozenset(member.position for member in members if member in removed)
    new = {member.position: contents[member] for member in members if member in contents and member not in removed}
    if part.hidden and _is_at_hand(part):
        # A hidden file is emptied and not removed, so that links to it and whiteouts of it still find it.
        new |= {tree[0].position: [] for tree in part.hidden}
    if not new and not gone:
        return None
    records = RECORDS.search, partial(recording.update, part, members), partial(recording.new_tag, part)
    return Repacking(new, *records, kept_sources, inventory.limits, inventory.jobs, gone, inventory.platform)
