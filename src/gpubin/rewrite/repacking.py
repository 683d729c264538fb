"""New contents for the archives around the files that change."""

import os
from collections.abc import Mapping, Sequence, Set

from gpubin.archives.interface import FolderChanges, Repacking
from gpubin.errors import RefusedError
from gpubin.inventory import paths
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.parts import Part
from gpubin.io.pieces import Piece
from gpubin.io.source import KeptSources

Contents = Mapping[Part, Sequence[Piece]]


def rebuild_archives(
    inventory: Inventory,
    files: Contents,
    note: bytes | None,
    kept_sources: KeptSources,
    *,
    removed: Set[Part] = frozenset(),
    local_version: str | None = None,
) -> dict[Part, Sequence[Piece]]:
    """The new contents of these files and of every archive around them, but for those that are folders."""
    contents, members = dict(files), _members(inventory)
    # Backwards, each archive comes after its members.
    for part in reversed(members):
        repacking = _repacking(inventory, part, members[part], contents, note, kept_sources, removed)
        if repacking is None or _is_folder(part):
            continue
        inventory.on_progress(f"packing {part.location.path}")
        cannot_remove = repacking.removed and (part.is_library_archive or (part.archive and part.archive.inner_head))
        if part.span is None or part.archive is None or part.archive.repack is None or cannot_remove:
            what = "remove members from" if cannot_remove else "write"
            why = f"{part.location.path} is a {part.format} archive, which gpubin cannot {what}"
            raise RefusedError(f"nothing was written, because {why}")
        # A package inside another archive keeps its file name, and so its version.
        label = local_version if part.parent is None else None
        contents[part] = part.archive.repack(part.span, repacking._replace(local_version=label))
    return contents


def rebuild_folders(
    inventory: Inventory,
    contents: Contents,
    note: bytes | None,
    kept_sources: KeptSources,
    *,
    removed: Set[Part] = frozenset(),
) -> dict[Part, FolderChanges]:
    """The changes to each folder that is one archive. `contents` is what `rebuild_archives` gave."""
    changes = {}
    for part, members in _members(inventory).items():
        if not (_is_folder(part) and part.archive and part.archive.repack_folder):
            continue
        if repacking := _repacking(inventory, part, members, contents, note, kept_sources, removed):
            inventory.on_progress(f"packing {part.location.path}")
            folder = part.location.file
            found = [
                each.path for each in paths.files(folder, set(), follow_links=False) if isinstance(each, paths.File)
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
    contents: Contents,
    note: bytes | None,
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
    return Repacking(new, note, kept_sources, inventory.limits, inventory.jobs, gone, platform=inventory.platform)
