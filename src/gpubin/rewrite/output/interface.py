"""The place that a rewrite's result goes to: what is asked of it, how files are written there, and the dry run."""

import contextlib
import filecmp
import hashlib
import os
import shutil
import stat
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial

from gpubin.inventory.inputs import Options
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import Part
from gpubin.inventory.scope import Scope
from gpubin.io.output import file_chunks, refuse_replacing, writing
from gpubin.io.pieces import chunks, hashed
from gpubin.packages import marker
from gpubin.packages.environment import Updated
from gpubin.packages.marker import Run
from gpubin.packages.package import FileChange, FileContents
from gpubin.rewrite.build.changes import Changes
from gpubin.rewrite.request import Original, Request


class Output(ABC):
    path: str | None = None
    """Where the result will be, once that is staged."""

    def __init__(self, request: Request, cleanup: contextlib.ExitStack) -> None:
        """Closing `cleanup` removes whatever was not committed."""
        self._request, self._cleanup = request, cleanup
        self._written: dict[str, FileChange] = {}
        """What becomes of each path of the original."""
        self.scope = self._open()

    def _open(self) -> Scope:
        return Scope(self._request.source)

    @abstractmethod
    def stage(self, original: Original, changes: Changes) -> dict[str, str]:
        """Write the new files under temporary names, and give those by the first path of each old file."""

    def update_records(self, run: Run) -> Updated:
        """Stage the records and receipts that lie on disk. Those inside an archive were built with it."""
        return Updated([], None)

    @abstractmethod
    def commit(self, run: Run) -> None:
        """Give all that was staged its own name."""

    def _write(
        self, original: Original, changes: Changes, waiting: Callable[[str], str], blamed: str | None = None
    ) -> dict[str, str]:
        """As `stage`, with each new path written where `waiting` says. An error names that path, or else `blamed`."""
        for change in changes.files:
            self._written |= dict.fromkeys(change.paths, FileChange(change.old, None, change.lost_targets))
        staged = {}
        for change, pieces in changes.to_write(original.inventory.on_progress):
            (first, *others), model = change.new_paths, change.paths[0] if change.old else None
            with writing(blamed or first):
                staged[change.paths[0]] = written = waiting(first)
                new = write_like(written, chunks(pieces), model)
                for other in others:
                    os.link(written, waiting(other))
            for path in change.new_paths:
                self._written[path] = FileChange(change.old if path in change.paths else None, new, change.lost_targets)
        return staged


def refuse_replacing_other(original: Original, path: str, new: str) -> None:
    """The file `new` may take the place only of its equal, or of what this command made of the same kind of input."""
    request = original.request
    if not original.scope.is_folder and (top := next(original.inventory.parts(), None)):
        is_earlier = partial(_is_earlier_output, request.run.command, top, new, request.options)
        refuse_replacing(path, f"output of {request.run.command}", is_earlier, force=request.force)


def _is_earlier_output(command: str, like: Part, new: str, options: Options, path: str) -> bool:
    if filecmp.cmp(path, new, shallow=False):
        return True
    with contextlib.closing(Inventory([path], options, None)) as inventory:
        for part in inventory.parts():
            if part.parent is None and part.format != like.format:
                return False
            steps = (step for container in part.containers if container.history for step in container.history.steps)
            if part.location.path.endswith(f"/{marker.NAME}") or any(step.command == command for step in steps):
                return True
    return False


class DryRun(Output):
    def stage(self, original: Original, changes: Changes) -> dict[str, str]:
        staged: dict[str, str] = {}
        with writing("a temporary file"):
            folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="gpubin-"))
            for change, pieces in changes.to_write(original.inventory.on_progress):
                staged[change.paths[0]] = os.path.join(folder, str(len(staged)))
                with open(staged[change.paths[0]], "xb") as file:
                    file.writelines(chunks(pieces))
        return staged

    def commit(self, run: Run) -> None:
        pass


_HOLE = bytes(64 << 10)


def write_like(path: str, data: Iterable[bytes], model: str | None) -> FileContents:
    """Write a new file, and wait for the disk. `model` is the file that it will replace."""
    digest = hashlib.sha256()

    size = _write(path, hashed(data, digest), model, durable=True)
    if model is not None:
        copy_attributes(os.path.realpath(model), path)
        os.utime(path)
    return FileContents.of_file(path, size, digest.hexdigest())


def copy_file(old: str, new: str) -> None:
    if _is_sparse(old):
        _write(new, file_chunks(old), old, durable=False)
    else:
        os.close(os.open(new, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        shutil.copyfile(old, new)
    copy_attributes(old, new)


def copy_attributes(old: str, new: str) -> None:
    """The owner comes first, because changing it clears set-id bits and capabilities."""
    was = os.lstat(old)
    if hasattr(os, "lchown"):
        for owner in (was.st_uid, -1):
            with contextlib.suppress(OSError):
                os.lchown(new, owner, was.st_gid)
                break
    if stat.S_ISLNK(was.st_mode):
        return
    now, mode = os.lstat(new), stat.S_IMODE(was.st_mode)
    # Under another owner these bits would hand out that owner's rights.
    unsafe = (stat.S_ISUID if now.st_uid != was.st_uid else 0) | (stat.S_ISGID if now.st_gid != was.st_gid else 0)
    if mode & unsafe:
        os.chmod(new, mode & ~unsafe)
        os.utime(new, ns=(was.st_atime_ns, was.st_mtime_ns))
    else:
        shutil.copystat(old, new)


def _is_sparse(path: str) -> bool:
    status = os.stat(path)
    return getattr(status, "st_blocks", status.st_size) * 512 + len(_HOLE) <= status.st_size


def _write(path: str, data: Iterable[bytes], model: str | None, *, durable: bool) -> int:
    sparse = model is not None and _is_sparse(model)
    # Until it has its model's mode, nobody else may read it.
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if model else 0o666)) as file:
        for chunk in data:
            blocks = (chunk[at : at + len(_HOLE)] for at in range(0, len(chunk), len(_HOLE))) if sparse else [chunk]
            for block in blocks:
                if sparse and _HOLE.startswith(block):
                    file.seek(len(block), os.SEEK_CUR)
                else:
                    file.write(block)
        size = file.truncate()
        file.flush()
        if durable:
            os.fsync(file.fileno())
    return size
