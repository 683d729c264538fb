"""Telling that a file has not changed, without reading it.

No tool can put back the time of a file's last change, as `cp -p` does the time of its last write.
"""

import os
import re
import time
from collections.abc import Hashable
from functools import cache

from gpubin.io.output import read_or_empty

TICK_NS = 10_000_000
"""File times come from a clock that can be one tick, at most this long, behind."""
_MOUNTS = "/proc/self/mountinfo"
# The files that a machine's image came with have whole seconds on these too.
_TRUE_EVEN_IF_ROUND = (b"ext2", b"ext3", b"ext4", b"xfs", b"btrfs", b"zfs", b"lustre", b"gpfs")


def is_settled(changed: int, now: int) -> bool:
    """Whether any change from `now` on would get another time. Whole seconds may have been rounded down by two."""
    return changed + (0 if changed % 10**9 else 2 * 10**9) < now


def stamp_of(status: os.stat_result) -> Hashable:
    """It is another after any change to the file. None if that cannot be promised.

    In place of the time of the last change, Windows gives that of creation. SquashFS, FAT and many FUSE file systems
    give that of the last write, and show it by their round times. tmpfs misses a write through a mapping.
    """
    if os.name == "nt":
        return None
    changed, system = status.st_ctime_ns, _file_systems().get(status.st_dev)
    is_true = system != b"tmpfs" and (changed % TICK_NS or system in _TRUE_EVEN_IF_ROUND)
    if is_true and status.st_ino and is_settled(changed, time.time_ns() - 2 * TICK_NS):
        return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, changed
    return None


@cache
def _file_systems() -> dict[int, bytes]:
    """The type of each, by device. Specification: https://man7.org/linux/man-pages/man5/proc_pid_mountinfo.5.html"""
    found = re.findall(rb"(?m)^\d+ \d+ (\d+):(\d+) .*? - (\S+) ", read_or_empty(_MOUNTS))
    return {os.makedev(int(major), int(minor)): system for major, minor, system in found}
