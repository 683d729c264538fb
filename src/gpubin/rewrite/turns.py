"""Letting runs in place take turns wherever they could touch the same file or record."""

import contextlib
import os
import sys
from collections.abc import Iterator

from gpubin.errors import RefusedError
from gpubin.io.atomic import LEFTOVER
from gpubin.io.output import writing
from gpubin.packages.environment import Installed
from gpubin.packages.marker import Run
from gpubin.packages.tree import Folder, folders_above, names_in, tree_path
from gpubin.rewrite import journal
from gpubin.rewrite.scope import Scope


def journals_above(root: str) -> list[str]:
    """Anyone can put a file in a folder such as /tmp, so only ours and those of the input's owner count."""
    paths = (
        os.path.join(os.path.realpath(f"{folder}/"), name)
        for folder in folders_above(tree_path(root))
        for name in names_in(f"{folder}/")
        if name.endswith(".journal") and LEFTOVER.fullmatch(name)
    )
    owners, found = {os.lstat(root).st_uid, os.geteuid() if hasattr(os, "geteuid") else 0}, []
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            found += [path] if os.lstat(path).st_uid in owners else []
    return found


@contextlib.contextmanager
def _locked(home: str) -> Iterator[None]:
    """Nobody else holds this folder, one in it, or one above it. Taking them from the top rules out a deadlock."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            for folder in (*reversed(list(folders_above(home))), home):
                # Some folders cannot be opened, and some network file systems have no locks.
                with contextlib.suppress(OSError):
                    descriptor = os.open(folder, os.O_RDONLY)
                    stack.callback(os.close, descriptor)
                    fcntl.flock(descriptor, fcntl.LOCK_EX if folder == home else fcntl.LOCK_SH)
        yield


@contextlib.contextmanager
def taken_over(source: str, root: str, run: Run) -> Iterator[Scope]:
    """Wait for other runs, and clear up after any that was cut short."""
    own = os.path.dirname(journal.name_for(root))
    home = min([own, *Installed(Folder()).folders_with_records(tree_path(os.path.join(own, "file")))], key=len)
    while True:
        with _locked(home):
            with writing(source):
                above = journals_above(root)
                # The run that we waited for may have been killed, with more to finish than we hold.
                if (wider := min([home, *map(os.path.dirname, above)], key=len)) != home:
                    home = wider
                    continue
                scope = Scope(source, root)
                if journals := above + [path for path in scope.leftovers if path.endswith(".journal")]:
                    for path in journals:
                        journal.finish(path, root, run)
                    scope = Scope(source, root)
                    scope.notes.append(f"a run was cut short here, and is now settled: {journals[0]}")
                    if not os.path.lexists(root):
                        raise RefusedError(
                            f"finishing a run that was cut short gave {source} its new name; nothing more was done"
                        )
                waiting = [path for path in scope.leftovers if path.endswith(".new")]
                for path in (
                    *waiting,
                    journal.waiting_name(journal.name_for(root)),
                    *([] if scope.is_folder else [journal.waiting_name(root)]),
                ):
                    journal.discard(path)
            yield scope
            return
