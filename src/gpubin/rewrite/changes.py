"""From the parts that change to the files on disk that they are, and back again to read the result."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence

from msgspec import structs

from gpubin.archives.interface import FolderChanges
from gpubin.inventory import paths
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.locate import Options
from gpubin.inventory.parts import Part
from gpubin.io.output import is_within, writing
from gpubin.io.pieces import Piece
from gpubin.packages import names
from gpubin.packages.package import Contents
from gpubin.rewrite import readback, repacking
from gpubin.rewrite.delivering import Change
from gpubin.rewrite.readback import refusal
from gpubin.rewrite.scope import Scope


def _names(scope: Scope, wanted: Sequence[Part]) -> dict[Part, list[str]]:
    """The real paths of these files. The walk knows only one name for each, and only as text to show."""
    if not scope.is_folder:
        return {part: [scope.root] for part in wanted}
    found: dict[Part, list[str]] = {part: [] for part in wanted}
    by_identity = {part.identity: part for part in wanted}
    with writing(scope.root):
        for path in scope.files if wanted else ():
            status = os.stat(path)
            if part := by_identity.get((status.st_dev, status.st_ino)):
                found[part].append(path)
    for part in (part for part, own in found.items() if not own):
        raise refusal(f"{part.location.path} changed while it was being read")
    return found


def changes_on_disk(
    scope: Scope, changed: Mapping[Part, Sequence[Piece] | None], recording: repacking.Recording, *, in_place: bool
) -> dict[Part, Change]:
    found = {}
    for part, own in _names(scope, list(changed)).items():
        label = recording.run.local_version if part in recording.relabelled else None
        new = [
            os.path.join(folder, names.labelled_wheel(name, label) or name) for folder, name in map(os.path.split, own)
        ]
        if taken := [path for path in new if scope.is_folder and path not in own and os.path.lexists(path)]:
            raise refusal(
                f"{part.location.path} would be renamed to {taken[0]}, another file of the input; move that away"
            )
        if new != own and scope.is_linked_to(part) and (scope.is_folder or in_place):
            raise refusal(f"{part.location.path} would be renamed, and a symbolic link leads to it")
        found[part] = Change(
            own, new, Contents.of_file(own[0], part.size), changed[part], recording.removed_from.get(part, {})
        )
    return found


def folder_changes(scope: Scope, part: Part, new: FolderChanges) -> list[Change]:
    """The files of a folder that is one archive."""
    named = {
        os.path.normpath(os.path.join(scope.real(part.location.file), name)): pieces for name, pieces in new.items()
    }
    return [
        Change(
            [path], [path], Contents.of_file(path, os.path.getsize(path)) if os.path.exists(path) else None, pieces, {}
        )
        for path, pieces in named.items()
    ]


@contextlib.contextmanager
def read_back(
    old: Inventory,
    scope: Scope,
    source: str,
    options: Options,
    changes: Mapping[Part, Change],
    in_folders: Mapping[Part, list[Change]],
    written: Mapping[str, str],
) -> Iterator[tuple[Inventory, set[Part]]]:
    """The new files, and the old ones that they stand for. A set that loses members is judged with the rest."""
    thinned = {os.path.dirname(part.location.file) for part, change in changes.items() if change.pieces is None}
    rest = [p for p in old.parts() if p.containers and not p.parent and os.path.dirname(p.location.file) in thinned]
    places = {part: (own[0], own[0]) for part, own in _names(scope, [p for p in rest if p not in changes]).items()}
    places |= {
        part: (_as_walked(part, each.paths, scope), written[each.paths[0]])
        for part, each in changes.items()
        if each.pieces
    }
    own_name = os.path.basename(source)
    mirrored = {
        os.path.relpath(name, scope.root) if scope.is_folder else own_name: path for name, path in places.values()
    }
    layouts: dict[str, str] = {}
    for part, own in in_folders.items():
        new_files = {change.paths[0]: written.get(change.paths[0]) for change in own}
        every = {path: path for path in scope.files if is_within(path, scope.real(part.location.file))} | new_files
        layouts |= {os.path.relpath(name, scope.root): path for name, path in every.items() if path}
    with readback.mirror(mirrored, layouts) as folder:
        top = folder if scope.is_folder or not mirrored else os.path.join(folder, own_name)
        with contextlib.closing(Inventory([top], structs.replace(options, report_packed=False), old.jobs)) as new:
            new.on_progress = lambda text: old.on_progress("checking: " + text.replace(folder + os.sep, ""))
            yield new, {*places, *in_folders}


def _as_walked(part: Part, own: Sequence[str], scope: Scope) -> str:
    """Of a file's names, the one that it was read under."""
    return next((path for path in own if paths.shown(path) == paths.shown(scope.real(part.location.file))), own[0])
