"""What a rewrite asks of the place that its result goes to, and the simplest such place."""

import contextlib
import filecmp
import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

from gpubin.inventory.binary import Inventory
from gpubin.inventory.inputs import Options
from gpubin.inventory.objects import Part
from gpubin.io.output import refuse_replacing, writing
from gpubin.io.pieces import chunks
from gpubin.packages import marker
from gpubin.packages.environment import Updated
from gpubin.packages.marker import Run
from gpubin.packages.package import FileChange
from gpubin.rewrite.build.changes import Changes
from gpubin.rewrite.output import files
from gpubin.rewrite.request import Original, Request
from gpubin.rewrite.scope import Scope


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
                new = files.write_like(written, chunks(pieces), model)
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
