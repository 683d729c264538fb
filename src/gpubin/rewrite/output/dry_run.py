"""An output that is checked like any other, and then thrown away."""

import os
import tempfile

from gpubin.io.output import writing
from gpubin.io.pieces import chunks
from gpubin.packages.marker import Run
from gpubin.packages.update import Updated
from gpubin.rewrite.build.changes import Changes
from gpubin.rewrite.output.interface import Output
from gpubin.rewrite.request import Original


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

    def update_records(self, run: Run) -> Updated:
        return Updated([], None)

    def commit(self, run: Run) -> None:
        pass
