"""Replacing the files of the input where they are, so that a kill at any moment loses nothing.

Each new file waits beside the old one. Once all are checked, a journal lists their hashes, and they are renamed. The
next run on any of them settles the journal, and works out the package records anew from what is then on disk. Runs take
turns wherever they could touch the same file or record.
"""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

import msgspec
from msgspec import Struct, structs

from gpubin.errors import OutputError, RefusedError, refusal
from gpubin.inventory.inputs import Options
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.scope import Scope, root_of
from gpubin.io.output import LEFTOVER, absolute, discard, file_sha256, is_within, locked, writing
from gpubin.packages import pip
from gpubin.packages.environment import Installed, Updated, update
from gpubin.packages.marker import Run
from gpubin.packages.package import FileChange, FileContents
from gpubin.packages.tree import Folder, folders_above, names_in, read_file, tree_path
from gpubin.rewrite.build.changes import Changes
from gpubin.rewrite.output.interface import Output, refuse_replacing_other, write_like
from gpubin.rewrite.request import Original


class InPlace(Output):
    def _open(self) -> Scope:
        source = self._request.source
        root = root_of(source, in_place=True)
        above = self._cleanup.enter_context(_turn(source, root))
        with writing(source):
            scope = _settled(source, root, above, self._request.run)
        self._replacement = self._cleanup.enter_context(contextlib.closing(Replacement(name_for(root))))
        return scope

    def stage(self, original: Original, changes: Changes) -> dict[str, str]:
        source, root = self._request.source, self.scope.root
        self.path = source
        if renamed := pip.labelled_wheel(os.path.basename(root), changes.label):
            refuse_replacing_other(original, os.path.join(os.path.dirname(root), renamed), root)
            self.path = os.path.join(os.path.dirname(root if os.path.islink(source) else source), renamed)
        staged = self._write(original, changes, self._replacement.add)
        for path in (path for path, change in self._written.items() if change.new is None):
            self._replacement.remove(path)
        return staged

    def update_records(self, run: Run) -> Updated:
        return self._replacement.update_records(self._written, run)

    def commit(self, run: Run) -> None:
        self._replacement.commit(self._written, run)


@contextlib.contextmanager
def _turn(source: str, root: str) -> Iterator[list[str]]:
    """Wait for other runs. Gives the journals above the input, which no other run can touch while this one lasts."""
    own = os.path.dirname(name_for(root))
    home = min([own, *Installed(Folder()).folders_with_records(tree_path(os.path.join(own, "file")))], key=len)
    while True:
        with contextlib.ExitStack() as locks:
            # Nobody else may hold this folder, one in it, or one above it. Going from the top rules out a deadlock.
            for folder in (*reversed(list(folders_above(home))), home):
                locks.enter_context(locked(folder, shared=folder != home))
            with writing(source):
                above = _journals_above(root)
            # The run that we waited for may have been killed, with more to finish than we hold.
            if (wider := min([home, *map(os.path.dirname, above)], key=len)) == home:
                yield above
                return
        home = wider


def _journals_above(root: str) -> list[str]:
    """Anyone can put a file in a folder such as /tmp, so only ours and those of the input's owner count."""
    above = ((folder, name) for folder in folders_above(tree_path(root)) for name in names_in(f"{folder}/"))
    paths = (absolute(f"{top}/{name}") for top, name in above if name.endswith(".journal") and LEFTOVER.fullmatch(name))
    owners, found = {os.lstat(root).st_uid, os.geteuid() if hasattr(os, "geteuid") else 0}, []
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            found += [path] if os.lstat(path).st_uid in owners else []
    return found


def _settled(source: str, root: str, journals_above: list[str], run: Run) -> Scope:
    """The input, after clearing up behind any run that was cut short."""
    scope = Scope(source, root)
    if journals := journals_above + scope.left_over(".journal"):
        for path in journals:
            finish(path, root, run)
        if not os.path.lexists(root):
            raise RefusedError(f"finishing a run that was cut short gave {source} its new name; nothing more was done")
        scope = Scope(source, root)
        scope.notes.append(f"a run was cut short here, and is now settled: {journals[0]}")
    own = [name_for(root), *([] if scope.is_folder else [root])]
    discard(*scope.left_over(".new"), *map(waiting_name, own))
    return scope


_VERSION = 2
# All that a journal of version 1 names outside its folder: the records of packages, and markers.
_RECORD = re.compile(r".*(\.dist-info/RECORD|/gpubin-prune\.json|/conda-meta/(gpubin/)?[^/]+\.json)")


class _File(Struct, frozen=True, kw_only=True):
    bytes: int
    sha256: str


class _Step(Struct, kw_only=True):
    path: str
    """Relative to the journal, so that a folder can be moved between two runs."""
    was: tuple[int, int] | None
    old: _File | None
    new: _File | None
    removed: Mapping[str, str]


class _Journal(Struct, kw_only=True):
    format: Literal["gpubin-journal"]
    version: Literal[2]
    run: Run
    steps: list[_Step]
    records: list[str]
    """Those that wait too. They are worked out anew, since other runs may have changed them."""


class _StepOfVersion1(Struct, kw_only=True):
    path: str
    was: tuple[int, int] | None
    remove: bool


def _beside(path: str, ending: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".gpubin-{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}.{ending}")


def waiting_name(path: str) -> str:
    return _beside(path, "new")


def name_for(root: str) -> str:
    return _beside(os.path.join(root, "folder") if os.path.isdir(root) else root, "journal")


def _state(path: str) -> tuple[int, int] | None:
    """Whole seconds and no inode, since an image's layer keeps no more."""
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        return None
    return status.st_size, int(status.st_mtime)


def _sync_folders(paths: Iterable[str]) -> None:
    for folder in set(map(os.path.dirname, paths)):
        # Not every system can open or flush a folder.
        with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
            opened.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            os.fsync(descriptor)


def _described(contents: FileContents | None) -> _File | None:
    return _File(bytes=contents.size, sha256=contents.hash()) if contents else None


class Replacement:
    """Changes that happen together or not at all. Paths are real."""

    def __init__(self, journal: str) -> None:
        self._journal = journal
        self._states: dict[str, tuple[int, int] | None] = {}
        self._going: set[str] = set()

    def add(self, path: str) -> str:
        """Returns where to write the new file."""
        self._states[path] = _state(path)
        discard(waiting_name(path))
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return waiting_name(path)

    def remove(self, path: str) -> None:
        self.add(path)
        self._going.add(path)

    def update_records(self, changes: Mapping[str, FileChange], run: Run) -> Updated:
        def put(path: str, data: bytes | None) -> None:
            if data is None:
                return self.remove(path)
            with writing(path):
                write_like(self.add(path), [data], path if os.path.exists(path) else None)

        return update(Folder(put), {tree_path(path): change for path, change in changes.items()}, run, shown_as=str)

    def commit(self, changes: Mapping[str, FileChange], run: Run) -> None:
        """`changes` has all but the records."""
        if not changes:
            return
        home = os.path.dirname(self._journal)
        steps = []
        for path, change in sorted(changes.items(), key=lambda item: item[1].new is None):
            name, old, new = os.path.relpath(path, home), _described(change.old), _described(change.new)
            steps.append(_Step(path=name, was=self._states[path], old=old, new=new, removed=change.removed))
        for path in (path for path, state in self._states.items() if _state(path) != state):
            raise refusal(f"{path} changed while it was being read")
        with writing(home):
            _sync_folders(self._states)
            records = [os.path.relpath(path, home) for path in self._states if path not in changes]
            journal = _Journal(format="gpubin-journal", version=2, run=run, steps=steps, records=records)
            write_like(waiting_name(self._journal), [json.dumps(msgspec.to_builtins(journal)).encode()], None)
            os.replace(waiting_name(self._journal), self._journal)
            _sync_folders([self._journal])
        self.rename()

    def rename(self) -> None:
        # Removals come last, so that a renamed file always has a name.
        for path in sorted(self._states, key=self._going.__contains__):
            with writing(path):
                discard(path) if path in self._going else os.replace(waiting_name(path), path)
        _sync_folders(self._states)
        os.unlink(self._journal)

    def close(self) -> None:
        """What a journal lists is left for the next run."""
        if not os.path.exists(self._journal):
            for path in (*self._states, self._journal):
                with contextlib.suppress(OSError):
                    os.unlink(waiting_name(path))


def finish(journal: str, root: str, run: Run) -> None:
    """Settle a journal for a new run on `root`. A file that still waits is renamed only if this run wants the same."""
    try:
        document = json.loads(read_file(journal) or b"")
        if isinstance(document, dict) and isinstance(version := document.get("version"), int) and version > _VERSION:
            raise OutputError(f"{journal}: a newer gpubin was cut short here; run that one again to finish")
        found = msgspec.convert(document, _Journal | list[_StepOfVersion1])
        with writing(journal):
            _finish(journal, found, root, run) if isinstance(found, _Journal) else _finish_version_1(journal, found)
    except (ValueError, RecursionError):
        raise OutputError(f"{journal}: not a journal that gpubin wrote; delete it and run again") from None


def _resolved(journal: str, written: str, *, may_be_record: bool = False) -> str:
    path, name = absolute(os.path.join(os.path.dirname(journal), written)), os.path.basename(written)
    is_record = may_be_record and _RECORD.fullmatch(tree_path(path))
    if name in ("", ".", "..") or not (is_within(path, os.path.dirname(journal)) or is_record):
        raise OutputError(f"{journal}: it names {path}, which is not a file of the input; delete it and run again")
    return path


def _holds(path: str, file: _File | None) -> bool:
    if file is None or not os.path.isfile(path):
        return file is None and not os.path.lexists(path)
    return os.path.getsize(path) == file.bytes and file_sha256(path) == file.sha256


def _finish(journal: str, found: _Journal, root: str, run: Run) -> None:
    # An installer that links to its cache puts back the very same file, so no hash shows that a run was undone.
    done, may_go_on = {}, structs.replace(found.run, targets=[], removed={}) == run
    for path, step in [(_resolved(journal, step.path), step) for step in found.steps]:
        if not _holds(path, step.new):
            # Later steps rely on earlier ones: an index on its layers, and a removal on the file's new name.
            may_go_on = may_go_on and (journal == name_for(root) or is_within(path, root))
            is_untouched = _state(path) == step.was and (step.old is None or _holds(path, step.old))
            may_go_on = may_go_on and is_untouched and (step.new is None or _holds(waiting_name(path), step.new))
            if not may_go_on:
                discard(waiting_name(path))
                continue
            os.replace(waiting_name(path), path) if step.new else os.unlink(path)
        discard(waiting_name(path))
        old = FileContents(step.old.bytes, None, step.old.sha256) if step.old else None
        new = FileContents.of_file(path, step.new.bytes, step.new.sha256) if step.new else None
        done[path] = FileChange(old, new, step.removed)
    _sync_folders(done)
    discard(*(waiting_name(os.path.join(os.path.dirname(journal), record)) for record in found.records))
    records = Replacement(journal)
    records.update_records(done, found.run)
    records.rename()


def _finish_version_1(journal: str, steps: list[_StepOfVersion1]) -> None:
    """It has no hashes, so a waiting file is read again. It also lists the records, which wait with the rest."""
    paths, is_whole = [_resolved(journal, step.path, may_be_record=not step.remove) for step in steps], True
    pairs = list(zip(paths, steps, strict=True))
    has_begun = any(_state(path) != step.was and not os.path.lexists(waiting_name(path)) for path, step in pairs)
    for path, step in pairs:
        # Otherwise the step is done, or something has installed another file since.
        if has_begun and _state(path) == step.was:
            if step.remove and is_whole:
                discard(path)
            elif not step.remove and os.path.lexists(waiting_name(path)):
                if _reads_cleanly(waiting_name(path)):
                    os.replace(waiting_name(path), path)
                else:
                    is_whole = False
        discard(waiting_name(path))
    _sync_folders(paths)
    os.unlink(journal)


def _reads_cleanly(path: str) -> bool:
    with contextlib.closing(Inventory([path], Options(search=False, report_packed=False), 1)) as inventory:
        return os.path.getsize(path) > 0 and not inventory.problems()
