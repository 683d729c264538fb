"""The files that a Linux process has mapped. It is only read about, in /proc, and never stopped or traced."""

import os
import re
import stat
from collections.abc import Iterator

from gpubin.errors import InputError, cause
from gpubin.inventory.paths import File, shown
from gpubin.model import Location, Problem

_MAPPING = re.compile(rb"(?m)^([0-9a-f]+)-([0-9a-f]+) (\S+) \S+ \S+ (\d+) +(/.*?)( \(deleted\))?$")
_NOT_FILES = ("/dev/", "/SYSV", "/[", "/anon_hugepage")


def mappings(pid: int) -> bytes:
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


def mapped_files(pid: int, seen: set[tuple[int, int]]) -> Iterator[File | Problem]:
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
            yield Problem(Location(shown(name)), "unreadable", f"{why}; root can read the mapped copy")
        elif stat.S_ISREG(found[1].st_mode) and (identity := (found[1].st_dev, found[1].st_ino)) not in seen:
            seen.add(identity)
            yield File(found[0], found[1].st_size, (found[1].st_mtime_ns, found[1].st_ctime_ns), identity, name)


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
