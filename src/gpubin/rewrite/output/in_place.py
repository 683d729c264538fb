"""Replacing the files of the input. Runs take turns wherever they could touch the same file or record."""

import contextlib
import os
from collections.abc import Iterator

from gpubin.errors import RefusedError
from gpubin.io.output import LEFTOVER, absolute, discard, locked, writing
from gpubin.packages import pip
from gpubin.packages.environment import Installed, Updated
from gpubin.packages.marker import Run
from gpubin.packages.tree import Folder, folders_above, names_in, tree_path
from gpubin.rewrite.build.changes import Changes
from gpubin.rewrite.output import journal
from gpubin.rewrite.output.interface import Output, refuse_replacing_other
from gpubin.rewrite.request import Original
from gpubin.rewrite.scope import Scope, root_of


class InPlace(Output):
    def _open(self) -> Scope:
        source = self._request.source
        root = root_of(source, in_place=True)
        above = self._cleanup.enter_context(_turn(source, root))
        with writing(source):
            scope = _settled(source, root, above, self._request.run)
        self._replacement = self._cleanup.enter_context(contextlib.closing(journal.Replacement(journal.name_for(root))))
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
    own = os.path.dirname(journal.name_for(root))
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
            journal.finish(path, root, run)
        if not os.path.lexists(root):
            raise RefusedError(f"finishing a run that was cut short gave {source} its new name; nothing more was done")
        scope = Scope(source, root)
        scope.notes.append(f"a run was cut short here, and is now settled: {journals[0]}")
    own = [journal.name_for(root), *([] if scope.is_folder else [root])]
    discard(*scope.left_over(".new"), *map(journal.waiting_name, own))
    return scope
