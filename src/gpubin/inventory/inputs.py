"""What can be given to be read (paths, bytes, a pipe or a process), and the regular files that it stands for."""

import contextlib
import os
import re
import stat
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any, BinaryIO, NamedTuple, TypeAlias, TypedDict

from msgspec import Struct, structs

from gpubin.errors import InputError, ReadError, cause
from gpubin.io.limits import Limits
from gpubin.io.output import LEFTOVER, read_bytes
from gpubin.io.source import CHUNK
from gpubin.io.span import escaped, saved_text
from gpubin.io.stamps import stamp_of
from gpubin.model import Location, Problem, Progress

_MAPPING = re.compile(rb"(?m)^([0-9a-f]+)-([0-9a-f]+) (\S+) \S+ \S+ (\d+) +(/.*?)( \(deleted\))?$")
_REPLACED = "it was deleted or replaced after the process mapped it"
_NOT_FILES = ("/dev/", "/SYSV", "/[", "/anon_hugepage")


class Piped(NamedTuple):
    """A stream that can be read once."""

    file: BinaryIO


class Process(NamedTuple):
    pid: int


class Found(NamedTuple):
    """A file that the user did not name. It is read as it would be with the rest of its folder."""

    path: str
    inner_path: str
    name: str | None = None
    """What to call it, if its path would mean nothing to them."""


Admits = Callable[[str, bool], bool]
"""Whether to go into a folder or through a link, given its path and whether it is a link."""
Given: TypeAlias = str | bytes | Piped | Process | Found
STANDARD_INPUT = "-"


class Options(Struct, frozen=True, kw_only=True):
    search: bool = True
    deep_search: bool = False
    limits: Limits = Limits()
    report_packed: bool = True
    """Whether an archive that is not read is a problem even if the user did not name it."""
    platform: str | None = None
    """Which image to read from an index of several."""
    keep_host_files: bool = False
    """Whether an archive's programs and libraries stay readable though they hold no GPU code, to be stripped."""
    keep_linkage: bool = False
    """Whether any archive's members keep what an environment's loader would need of them."""


class ReadingOptions(TypedDict, total=False):
    """What the functions that take only paths have in common with `gpubin.open`, and how they show progress."""

    platform: str | None
    search: bool
    deep_search: bool
    limits: Limits | None
    jobs: int | None
    progress: Progress | None


def options_in(reading: ReadingOptions, **more: bool) -> Options:
    """Raises `TypeError` for any other keyword, as a function that spelled them out would."""
    for name in reading.keys() - ReadingOptions.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {name!r}")
    given: dict[str, Any] = {**reading, **more, "limits": reading.get("limits") or Limits()}
    return Options(**{name: value for name, value in given.items() if name not in ("jobs", "progress")})


class DiskFile(Struct, frozen=True, gc=False):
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
    stamp: Hashable = None
    """It is another after any change to the file. None if that cannot be promised."""

    def location(self) -> Location:
        return Location(escaped(self.name or self.path))


def working_folder() -> str:
    """Empty if it has been deleted, which does not stand in the way of absolute paths."""
    try:
        return os.getcwd()
    except OSError:
        return ""


def anchored(file: DiskFile, folder: str) -> DiskFile:
    """The same file under the same name, whatever the working folder is by the time that it is read."""
    path, *contents = (os.path.join(folder, path) for path in (file.path, *file.contents))
    return structs.replace(file, path=path, contents=tuple(contents), name=file.name or file.path)


def is_unchanged(file: DiskFile) -> bool:
    if file.marker:
        first = next(_as_one(file.path, file.identity, file.marker))
        return isinstance(first, DiskFile) and first.stamp == file.stamp
    try:
        return stamp_of(os.stat(file.path)) == file.stamp
    except OSError:
        return False


def title(given: Given) -> str:
    """What messages and rows call an input."""
    if isinstance(given, str | Found):
        return escaped(given if isinstance(given, str) else given.name or given.path)
    if isinstance(given, Process):
        return f"process {given.pid}"
    return STANDARD_INPUT if isinstance(given, Piped) else "<bytes>"


def chunks(file: BinaryIO) -> Iterator[bytes]:
    is_empty = True
    try:
        while chunk := file.read(CHUNK):
            is_empty = False
            yield chunk
    except OSError as error:
        raise ReadError(Location(STANDARD_INPUT), f"cannot read: {cause(error)}") from None
    if is_empty:
        raise InputError("standard input is empty; did the command before the pipe fail?")


def mappings(pid: int) -> bytes:
    """A Linux process is only read about, in /proc, and never stopped or traced."""
    if not os.path.isdir("/proc/self"):
        raise InputError("--pid needs Linux's /proc")
    try:
        found = read_bytes(f"/proc/{pid}/maps")
    except FileNotFoundError:
        raise InputError(f"there is no process {pid}") from None
    except OSError as error:
        advice = "run as its user, or as root"
        raise InputError(f"process {pid}: cannot read its mappings: {cause(error)}; {advice}") from None
    if not found:
        raise InputError(f"process {pid} maps nothing: it has ended, or is a kernel thread")
    return found


def mapped_files(pid: int, seen: set[tuple[int, int]]) -> Iterator[DiskFile | Problem]:
    """In name order, each under the name that the process knows it by."""
    files: dict[tuple[str, int], tuple[str, bool, bool]] = {}
    for start, end, access, inode, path, deleted in _MAPPING.findall(mappings(pid)):
        key = os.fsdecode(path).replace("\\012", "\n"), int(inode)
        was_code = key in files and files[key][2]
        files[key] = f"{int(start, 16):x}-{int(end, 16):x}", bool(deleted), was_code or b"x" in access
    for (name, inode), (addresses, deleted, is_code) in sorted(files.items()):
        is_file = name.startswith("/dev/shm/") or not name.startswith(_NOT_FILES)
        if not is_file or ((deleted or name.startswith("/memfd:")) and not is_code):
            continue
        found = _reachable(pid, name, inode, addresses, deleted)
        if found is None:
            why = _REPLACED if deleted else "it cannot be reached from here"
            yield Problem(Location(escaped(name)), "unreadable", f"{why}; root can read the mapped copy")
        elif stat.S_ISREG(found[1].st_mode) and (identity := (found[1].st_dev, found[1].st_ino)) not in seen:
            seen.add(identity)
            yield DiskFile(found[0], found[1].st_size, (found[1].st_mtime_ns, found[1].st_ctime_ns), identity, name)


def _reachable(pid: int, name: str, inode: int, addresses: str, deleted: bool) -> tuple[str, os.stat_result] | None:
    """The mapped file itself if we may see it, else the same inode by name, else that name under the process's root."""
    rooted = f"/proc/{pid}/root{name}"
    # An overlay file system can give the mapping and the name different inode numbers.
    ways = [(rooted, True), (name, True), (f"/proc/{pid}/map_files/{addresses}", False), (rooted, deleted)]
    for path, must_be_same in ways:
        try:
            status = os.stat(path)
        except OSError:
            continue
        if not must_be_same or status.st_ino == inode:
            return path, status
    return None


def check_input(path: str) -> None:
    try:
        if stat.S_ISDIR(mode := os.stat(path).st_mode):
            os.scandir(path).close()
        elif stat.S_ISREG(mode):
            os.close(os.open(path, os.O_RDONLY))
        else:
            raise OSError("not a regular file or a folder")
    except OSError as error:
        raise cannot_open(path, error) from None
    except ValueError as error:
        raise InputError(f"{path!r}: cannot open: {error}") from None


@contextlib.contextmanager
def opening(path: str) -> Iterator[None]:
    """Report a failure of the file system as an error about the input `path`."""
    try:
        yield
    except OSError as error:
        raise cannot_open(path, error) from None


def cannot_open(path: str, error: OSError) -> InputError:
    refused = InputError(str(problem := unreadable(path, error)))
    refused.problem = problem
    return refused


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
        if ".gpubin-" in current and current != path and LEFTOVER.fullmatch(os.path.basename(current)):
            yield DiskFile(current, is_leftover=True)
            continue
        if status.st_ino and identity in seen:
            continue
        seen.add(identity)
        if stat.S_ISREG(status.st_mode):
            times = status.st_mtime_ns, status.st_ctime_ns
            yield DiskFile(current, status.st_size, times, identity, stamp=stamp_of(status))
        elif stat.S_ISDIR(status.st_mode) and (current == path or admits is None or admits(current, False)):
            try:
                with os.scandir(current) as listing:
                    children = sorted([(child.path, child.is_symlink()) for child in listing])
            except OSError as error:
                yield unreadable(current, error)
                continue
            if marker := next((name for name in markers if (os.path.join(current, name), False) in children), None):
                yield from _as_one(current, identity, marker)
                continue
            pending += [child for child, is_link in reversed(children) if not is_link]
            inner = (child for child, is_link in children if is_link and not _leads_to_a_process(child))
            links += [child for child in inner if admits is None or admits(child, True)]


def _leads_to_a_process(link: str) -> bool:
    """A system's root has such links in /dev, and they would lead to gpubin's own open files."""
    with contextlib.suppress(OSError):
        return os.readlink(link).startswith("/proc/self/")
    return False


def plain_files(folder: str) -> Iterator[DiskFile | Problem]:
    """A link in it could lead anywhere, and no part of an input chooses a path on disk."""
    return files(folder, set(), admits=lambda _, is_link: not is_link)


def _as_one(folder: str, identity: tuple[int, int], marker: str) -> Iterator[DiskFile | Problem]:
    found = list(plain_files(folder))
    yield from (each for each in found if isinstance(each, Problem) or each.is_leftover)
    inside = [each for each in found if isinstance(each, DiskFile) and not each.is_leftover]
    times = max((file.times for file in inside), key=lambda times: times[1], default=(0, 0))
    size, contents = sum(file.size for file in inside), tuple(file.path for file in inside)
    stamps = {file.path.removeprefix(folder): file.stamp for file in inside}
    stamp = tuple(stamps.items()) if all(stamps.values()) else None
    yield DiskFile(folder, size, times, identity, marker=marker, contents=contents, stamp=stamp)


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
