"""The default number of jobs obeys a container's quota."""

import os

import pytest

from gpubin.parallel import threads
from tests.support.cli import save

V1 = "4:memory:/a\n3:cpu,cpuacct:/docker/abc\n0::/\n"


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/\n", {"cpu.max": "1000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 64),
        ("0::/\n", {"cpu.max": "9900000 100000\n"}, 64),
        ("0::/\n", {"cpu.max": "5 0\n"}, 64),
        ("0::/pod/box\n", {"pod/cpu.max": "400000 100000", "pod/box/cpu.max": "max 100000"}, 4),
        ("0::/pod/box\n", {"pod/cpu.max": "400000 100000", "pod/box/cpu.max": "300000 100000"}, 3),
        ("0::/pod/box\n", {"other/cpu.max": "100000 100000"}, 64),
        (V1, {"cpu/cpu.cfs_quota_us": "500000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 5),
        (V1, {"cpu/docker/abc/cpu.cfs_quota_us": "6000\n", "cpu/docker/abc/cpu.cfs_period_us": "1000\n"}, 6),
        (V1, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ("", {}, 64),
    ],
)
def test_quota(groups, files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(threads, "_OWN_GROUPS", str(save(tmp_path, groups.encode(), "own")))
    monkeypatch.setattr(threads, "_GROUPS", str(tmp_path))
    for name, text in files.items():
        save(tmp_path, text.encode(), name)
    assert threads.job_count(None) == expected
    assert threads.job_count(100) == 100
