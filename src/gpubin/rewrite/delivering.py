"""The three ways in which new files reach the disk: as a copy, in place, or for a trial."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpubin.io.atomic import temporary_name
from gpubin.io.output import writing
from gpubin.io.pieces import Piece, chunks
from gpubin.packages.marker import Run
from gpubin.packages.package import Contents, FileChange
from gpubin.packages.tree import Folder, tree_path
from gpubin.packages.update import Updated, update
from gpubin.rewrite import files, journal, staging
from gpubin.rewrite.scope import Scope


class Change(NamedTuple):
    """One file of the input."""

    paths: Sequence[str]
    """The real path of each hard link to it."""
    new_paths: Sequence[str]
    old: Contents | None
    """None for a new layer of an image."""
    pieces: Sequence[Piece] | None
    """None if it is removed."""
    removed: Mapping[str, str]
    """The targets that it loses. A package has its receipt inside, and none here."""


class Delivery(NamedTuple):
    written: dict[str, str]
    """Where each new file can be read for now, by the first path of the old one."""
    records: Updated = Updated([], None)


Progress = Callable[[str], object]


def _write_all(
    changes: Sequence[Change],
    write: Callable[[str, Iterable[bytes], str | None], Contents],
    link: Callable[[str, str], None],
    progress: Progress,
) -> dict[str, FileChange]:
    """Returns what becomes of each path. `write` is also given the file whose owner and mode the new one takes."""
    found: dict[str, FileChange] = {}
    for number, change in enumerate(changes, 1):
        found |= dict.fromkeys(change.paths, FileChange(change.old, None, change.removed))
        if change.pieces is not None:
            progress(f"writing {number} of {len(changes)}: {change.paths[0]}")
            first, *others = change.new_paths
            new = write(first, chunks(change.pieces), change.paths[0] if change.old else None)
            for other in others:
                link(other, first)
            for path in change.new_paths:
                found[path] = FileChange(change.old if path in change.paths else None, new, change.removed)
    return found


@contextlib.contextmanager
def as_trial(changes: Sequence[Change], progress: Progress) -> Iterator[Delivery]:
    with contextlib.ExitStack() as stack:
        written: dict[str, str] = {}
        with writing("a temporary file"):
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="gpubin-"))
            for number, change in enumerate(changes, 1):
                if change.pieces is not None:
                    progress(f"writing {number} of {len(changes)}: {change.paths[0]}")
                    written[change.paths[0]] = os.path.join(folder, str(number))
                    with open(written[change.paths[0]], "xb") as file:
                        file.writelines(chunks(change.pieces))
        yield Delivery(written)


@contextlib.contextmanager
def in_place(root: str, changes: Sequence[Change], run: Run, progress: Progress) -> Iterator[Delivery]:
    with contextlib.closing(journal.Replacement(journal.name_for(root))) as replacement:
        outcome = _write_all(changes, replacement.write, replacement.link, progress)
        for path in (path for path, change in outcome.items() if change.new is None):
            replacement.remove(path)
        written = {
            change.paths[0]: journal.waiting_name(change.new_paths[0])
            for change in changes
            if change.pieces is not None
        }
        yield Delivery(written, replacement.update_records(outcome, run))
        replacement.commit(outcome, run)


@contextlib.contextmanager
def as_copy(
    source: str,
    scope: Scope,
    path: str,
    changes: Sequence[Change],
    run: Run,
    progress: Progress,
    may_replace: Callable[[str], None],
) -> Iterator[Delivery]:
    """`may_replace` is given the new file, and raises if that must not take the place of what is at `path`."""
    temporary = temporary_name(os.path.join(os.path.realpath(os.path.dirname(path)), ""))

    def copied(old: str) -> str:
        return (
            os.path.normpath(os.path.join(temporary, os.path.relpath(old, scope.root)))
            if scope.is_folder
            else temporary
        )

    def final(text: str) -> str:
        return text.replace(tree_path(temporary), os.path.abspath(path))

    def put(file: str, data: bytes | None) -> None:
        if data is None:
            return os.unlink(file)
        os.makedirs(os.path.dirname(file), exist_ok=True)
        files.write_like(waiting := temporary_name(file), [data], file if os.path.exists(file) else None)
        os.replace(waiting, file)

    try:
        with writing(path):
            os.makedirs(os.path.dirname(temporary), exist_ok=True)
            progress(f"copying {source}")
            left_out = {old for change in changes for old in change.paths}
            folders = [] if scope.root in left_out else staging.copy_tree(os.path.realpath(source), temporary, left_out)
            outcome = _write_all(
                changes,
                lambda new, data, model: files.write_like(copied(new), data, model),
                lambda other, first: os.link(copied(first), copied(other)),
                progress,
            )
            delivery = Delivery(
                {change.paths[0]: copied(change.new_paths[0]) for change in changes if change.pieces is not None}
            )
            if scope.is_folder:
                in_copy = {tree_path(copied(old)): change for old, change in outcome.items()}
                for script, old_text, text in staging.moved_scripts(temporary, source, path):
                    put(script, text)
                    in_copy[tree_path(script)] = FileChange(
                        Contents.of_bytes(old_text), Contents.of_bytes(text), is_code=False
                    )
                records = update(Folder(put, temporary), in_copy, run, shown_as=final)
                warnings = [final(warning) for warning in records.warnings]
                delivery = delivery._replace(records=records._replace(warnings=warnings))
            for old, new in folders:
                files.copy_attributes(old, new)
        may_replace(temporary)
        yield delivery
        with writing(path):
            os.replace(temporary, path)
    finally:
        staging.remove(temporary)
