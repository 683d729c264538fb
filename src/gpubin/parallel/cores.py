"""How many cores this process may use. A container sees all of the host's, whatever its quota.

Specification: https://docs.kernel.org/admin-guide/cgroup-v2.html#cpu-interface-files
"""

import math
import os
from collections.abc import Iterator

from gpubin.errors import UsageError
from gpubin.io.output import read_or_empty

_OWN_GROUPS, _GROUPS = "/proc/self/cgroup", "/sys/fs/cgroup"


def job_count(jobs: int | None) -> int:
    if jobs is None:
        visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return min([visible, *_quotas()])
    if jobs < 1:
        raise UsageError(f"jobs must be 1 or more, not {jobs}")
    return jobs


def _quotas() -> Iterator[int]:
    """That of the process's control group, and of each group above it. A container sees its own as the root."""
    for line in os.fsdecode(read_or_empty(_OWN_GROUPS)).splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers:
            root, files = _GROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, files = f"{_GROUPS}/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        names = group.rstrip("/").split("/")
        for depth in range(len(names)):
            folder = root + "/".join(names[: depth + 1])
            words = [word for file in files for word in read_or_empty(f"{folder}/{file}").split()]
            # No quota is written as `max` or -1.
            if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
                yield math.ceil(int(words[0]) / int(words[1]))
