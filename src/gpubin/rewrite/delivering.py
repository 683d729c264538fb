"""The three ways in which new files reach the disk: as a copy, in place, or for a trial."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from gpubin.io.output import temporary_name, writing
from gpubin.io.pieces import Piece, chunks
from gpubin.rewrite import files, replacing, staging
from gpubin.rewrite.files import Digest
from gpubin.rewrite.records import Changes, Marker, Records


class Change(NamedTuple):
    """One file of the input."""

    paths: Sequence[str]
    """The real path of each hard link to it."""
    new_paths: Sequence[str]
    pieces: Sequence[Piece] | None
    """None if it is removed."""
    lost: dict[str, str] | None
    """The targets that it loses. None for a package, which has its marker inside."""


class Delivery(NamedTuple):
    written: dict[str, str]
    """Where each new file can be read for now, by the first path of the old one."""
    warnings: list[str]


Progress = Callable[[str], object]


def _new_files(changes: Sequence[Change], progress: Progress) -> Iterator[tuple[Change, Iterator[bytes]]]:
    for number, change in enumerate(changes, 1):
        if change.pieces is not None:
            progress(f"writing {number} of {len(changes)}: {change.paths[0]}")
            yield change, chunks(change.pieces)


def _model(change: Change) -> str | None:
    """The file whose owner and mode the new one takes. A new layer of an image replaces none."""
    return change.paths[0] if os.path.exists(change.paths[0]) else None


def _lost(changes: Sequence[Change]) -> dict[str, dict[str, str]]:
    return {path: change.lost for change in changes if change.lost is not None for path in change.paths}


@contextlib.contextmanager
def as_trial(changes: Sequence[Change], progress: Progress) -> Iterator[Delivery]:
    with contextlib.ExitStack() as stack:
        written: dict[str, str] = {}
        with writing("a temporary file"):
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="gpubin-"))
            for change, data in _new_files(changes, progress):
                written[change.paths[0]] = os.path.join(folder, str(len(written)))
                with open(written[change.paths[0]], "xb") as file:
                    file.writelines(data)
        yield Delivery(written, [])


@contextlib.contextmanager
def in_place(root: str, changes: Sequence[Change], marker: Marker | None, progress: Progress) -> Iterator[Delivery]:
    with contextlib.closing(replacing.Replacement(root)) as replacement:
        digests: Changes = {path: None for change in changes for path in change.paths}
        written = {}
        for change, data in _new_files(changes, progress):
            first, *others = change.new_paths
            digests |= dict.fromkeys(change.new_paths, replacement.write(first, data, _model(change)))
            written[change.paths[0]] = replacing.waiting_name(first)
            for other in others:
                replacement.link(other, first)
        for path in (path for path, digest in digests.items() if digest is None):
            replacement.remove(path)
        yield Delivery(written, list(Records(digests, _lost(changes), marker, replacement.write).update(None)))
        replacement.commit()


@contextlib.contextmanager
def as_copy(
    source: str, path: str, changes: Sequence[Change], marker: Marker | None, progress: Progress
) -> Iterator[Delivery]:
    root = os.path.realpath(source)
    temporary = temporary_name(os.path.join(os.path.realpath(os.path.dirname(path)), ""))

    def copied(old: str) -> str:
        return os.path.normpath(os.path.join(temporary, os.path.relpath(old, root))) if is_folder else temporary

    def rewrite(file: str, data: Iterable[bytes]) -> Digest:
        with writing(path):
            os.makedirs(os.path.dirname(file), exist_ok=True)
            digest = files.write_like(waiting := temporary_name(file), data, file if os.path.exists(file) else None)
            os.replace(waiting, file)
        return digest

    is_folder, written, warnings = os.path.isdir(root), {}, []
    try:
        with writing(path):
            os.makedirs(os.path.dirname(temporary), exist_ok=True)
            progress(f"copying {source}")
            folders = staging.copy_tree(root, temporary, {old for change in changes for old in change.paths})
            digests: Changes = {copied(old): None for change in changes for old in change.paths}
            for change, data in _new_files(changes, progress):
                first, *others = names = list(map(copied, change.new_paths))
                digests |= dict.fromkeys(names, files.write_like(first, data, _model(change)))
                written[change.paths[0]] = first
                for other in others:
                    os.link(first, other)
            if is_folder:
                for script, text in staging.moved_scripts(temporary, source, path):
                    digests[script] = rewrite(script, [text])
                lost = {copied(old): targets for old, targets in _lost(changes).items()}
                warnings = list(Records(digests, lost, marker, rewrite).update(temporary))
            for old, new in folders:
                files.copy_attributes(old, new)
        yield Delivery(written, warnings)
        with writing(path):
            os.replace(temporary, path)
    finally:
        staging.remove(temporary)
