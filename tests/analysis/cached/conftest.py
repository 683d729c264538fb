import os
from pathlib import Path

import pytest

from gpubin.inventory.walk import walk
from gpubin.io import stamps
from gpubin.io.source import Source
from tests.support.caching import settle
from tests.support.cli import run


@pytest.fixture(autouse=True, scope="session")
def _where_files_have_stamps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stamped")
    settle()
    if stamps.stamp_of(folder.stat()) is None:
        pytest.skip("the cache keeps nothing about files in this temporary folder; set TMPDIR to a disk")


@pytest.fixture
def folder():
    return Path(os.environ["GPUBIN_CACHE_DIR"])


@pytest.fixture
def touched(monkeypatch):
    """Runs a command, and gives the names of the files that it walked, and of those that it read any bytes of."""
    opened, read, open_part, source_read = set(), set(), walk.open_part, Source.read

    def opening(opening, options):
        opened.add(opening.part.location.name)
        return open_part(opening, options)

    def reading(source, offset, size):
        read.add(os.path.basename(source._path or "a member"))
        return source_read(source, offset, size)

    monkeypatch.setattr(walk, "open_part", opening)
    monkeypatch.setattr(Source, "read", reading)

    def touched(*words):
        settle()
        opened.clear()
        read.clear()
        assert run(*words, "-j1").out
        return set(opened), set(read)

    return touched
