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
_KEEPS_CHANGE_TIMES = re.compile(rb"(?m)^\d+ \d+ (\d+):(\d+) .* - (?:ext[234]|xfs|btrfs|zfs|lustre|gpfs) ")


def is_settled(changed: int, now: int) -> bool:
    """Whether any change from `now` on would get another time. Whole seconds may have been rounded down by two."""
    return changed + (0 if changed % 10**9 else 2 * 10**9) < now


def stamp_of(status: os.stat_result) -> Hashable:
    """It is another after any change to the file. None if that cannot be promised.

    In place of the time of the last change, Windows gives that of creation. SquashFS, FAT and many FUSE file systems
    give that of the last write, and show it by their round times.
    """
    changed = status.st_ctime_ns
    is_true = status.st_ino and os.name != "nt" and (changed % TICK_NS or status.st_dev in _keeping_change_times())
    if is_true and is_settled(changed, time.time_ns() - 2 * TICK_NS):
        return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, changed
    return None


@cache
def _keeping_change_times() -> set[int]:
    """The devices on which even a round time is true, as for the files that a machine's image came with."""
    return {os.makedev(int(major), int(minor)) for major, minor in _KEEPS_CHANGE_TIMES.findall(read_or_empty(_MOUNTS))}
