"""Comparing an archive with the folder that another tool unpacked it to."""

import os

from tests.support.cli import rows


def _comparable(row, path):
    return repr(row | {"id": None, "file": None, "member": "!".join(filter(None, path))})


def assert_same_rows(archive, folder):
    """Returns how many rows there are."""
    packed = [_comparable(row, [row["member"]]) for row in rows("list", archive, "--sha256")]
    unpacked = [
        _comparable(row, [os.path.relpath(row["file"], folder), row["member"]])
        for row in rows("list", folder, "--sha256")
    ]
    assert sorted(packed) == sorted(unpacked)
    return len(packed)
