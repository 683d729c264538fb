"""Turning the paths that a user gave into regular files."""

import os
import stat
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from gpubin.errors import InputError, cause
from gpubin.io.atomic import LEFTOVER
from gpubin.io.span import escaped, saved_text
from gpubin.model import Location, Problem

Admits = Callable[[str, bool], bool]
"""Whether to go into a folder or through a link, given its path and whether it is a link."""


class DiskFile(NamedTuple):
    path: str
    size: int = 0
    times: tuple[int, int] = (0, 0)
    """When its contents, and its inode, last changed. The second cannot be set back."""
    identity: tuple[int, int] = (0, 0)
    name: str | None = None
    """What to call it, if not by its path."""
    marker: str | None = None
    """For a folder that is read as one archive: the file in it that says so."""
    contents: tuple[str, ...] = ()
    is_leftover: bool = False


def check_input(path: str) -> None:
    try:
        mode = os.stat(path).st_mode
        if stat.S_ISDIR(mode):
            os.scandir(path).close()
        elif stat.S_ISREG(mode):
            os.close(os.open(path, os.O_RDONLY))
        else:
            raise InputError(f"{escaped(path)}: cannot open: not a regular file or a folder")
    except OSError as error:
        raise cannot_open(path, error) from None
    except ValueError as error:
        raise InputError(f"{path!r}: cannot open: {error}") from None


def cannot_open(path: str, error: OSError) -> InputError:
    return InputError(str(unreadable(path, error)))


def unreadable(path: str, error: OSError) -> Problem:
    return Problem(Location(escaped(path)), "unreadable", f"cannot open: {cause(error)}")


def files(
    path: str, seen: set[tuple[int, int]], *, admits: Admits | None = None, markers: Collection[str] = ()
) -> Iterator[DiskFile | Problem]:
    """The regular files at or under `path`, in name order, less those in `seen`.

    Links are followed last, so a file that has both a real name and a link to it goes by the real name.
    """
    pending, links = [path], list[str]()
    while pending or links:
        if not pending:
            pending, links = links[::-1], []
        current = pending.pop()
        try:
            status = os.stat(current)
        except OSError as error:
            # A dangling or looping link holds nothing.
            if not os.path.islink(current) or isinstance(error, PermissionError):
                yield unreadable(current, error)
            continue
        identity = (status.st_dev, status.st_ino)
        if current != path and LEFTOVER.fullmatch(os.path.basename(current)):
            yield DiskFile(current, is_leftover=True)
            continue
        if status.st_ino and identity in seen:
            continue
        seen.add(identity)
        if stat.S_ISREG(status.st_mode):
            yield DiskFile(current, status.st_size, (status.st_mtime_ns, status.st_ctime_ns), identity)
        elif stat.S_ISDIR(status.st_mode) and (current == path or admits is None or admits(current, False)):
            try:
                with os.scandir(current) as listing:
                    children = sorted((child.path, child.is_symlink()) for child in listing)
            except OSError as error:
                yield unreadable(current, error)
                continue
            if marker := next((name for name in markers if (os.path.join(current, name), False) in children), None):
                yield from _as_one(current, identity, marker)
                continue
            pending += [child for child, is_link in reversed(children) if not is_link]
            links += [child for child, is_link in children if is_link and (admits is None or admits(child, True))]


def plain_files(folder: str) -> Iterator[DiskFile | Problem]:
    """A link in it could lead anywhere, and no part of an input chooses a path on disk."""
    return files(folder, set(), admits=lambda _, is_link: not is_link)


def _as_one(folder: str, identity: tuple[int, int], marker: str) -> Iterator[DiskFile | Problem]:
    found = list(plain_files(folder))
    yield from (each for each in found if isinstance(each, Problem) or each.is_leftover)
    inside = [each for each in found if isinstance(each, DiskFile) and not each.is_leftover]
    times = max((file.times for file in inside), key=lambda times: times[1], default=(0, 0))
    yield DiskFile(
        folder, sum(file.size for file in inside), times, identity, None, marker, tuple(file.path for file in inside)
    )


def from_list(data: bytes, name: str) -> list[str]:
    """The paths in a list file, however it was saved. Blank lines and `#` comments are skipped."""
    try:
        lines = saved_text(data, "surrogateescape").split("\n")
    except UnicodeDecodeError as error:
        raise InputError(f"{escaped(name)}: not a list of paths: {error}") from None
    if binary := [number for number, line in enumerate(lines, 1) if "\0" in line]:
        raise InputError(f"{escaped(name)}: not a list of paths: line {binary[0]:,} holds a NUL")
    # Spaces around a path are an editor's, unless the file is really called that.
    return [line if os.path.lexists(line) else line.strip() for line in lines if line.strip()[:1] not in ("", "#")]
