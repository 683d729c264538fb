"""What can be given to be read besides a path, and the options for reading it."""

import os
import re
import stat
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple, TypeAlias

from msgspec import Struct

from gpubin.errors import InputError, ReadError, cause
from gpubin.inventory.paths import DiskFile
from gpubin.io.limits import Limits
from gpubin.io.source import CHUNK
from gpubin.io.span import escaped
from gpubin.model import Location, Problem

_MAPPING = re.compile(rb"(?m)^([0-9a-f]+)-([0-9a-f]+) (\S+) \S+ \S+ (\d+) +(/.*?)( \(deleted\))?$")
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


def title(given: Given) -> str:
    """What messages and rows call an input that is not a path."""
    if isinstance(given, Found):
        return escaped(given.path)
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
        with open(f"/proc/{pid}/maps", "rb") as file:
            found = file.read()
    except FileNotFoundError:
        raise InputError(f"there is no process {pid}") from None
    except OSError as error:
        raise InputError(
            f"process {pid}: cannot read its mappings: {cause(error)}; run as its user, or as root"
        ) from None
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
            why = (
                "it was deleted or replaced after the process mapped it"
                if deleted
                else "it cannot be reached from here"
            )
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
