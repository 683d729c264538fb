"""No test here reaches any index but those that it starts, or reads this machine's settings for pip."""

import contextlib
import os
import sys
import tempfile

import pytest

from tests.support.publishing import Shelf


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("PIP_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", (tmp_path / "no-index").as_uri())
    monkeypatch.setenv("PIP_RETRIES", "2")
    monkeypatch.setenv("PIP_DISABLE_PIP_VERSION_CHECK", "1")
    monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("GPUBIN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("VIRTUAL_ENV", sys.prefix)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def start(tmp_path):
    """Starts an index with nothing on it."""
    with contextlib.ExitStack() as stack:
        yield lambda *form, **options: stack.enter_context(Shelf(tempfile.mkdtemp(dir=tmp_path), *form, **options))


@pytest.fixture(params=["html", "json"])
def index(request, start, monkeypatch):
    """The one that pip is configured for. In the JSON form it also has each wheel's metadata beside it."""
    own = start(request.param, metadata=request.param == "json")
    monkeypatch.setenv("PIP_INDEX_URL", own.url)
    return own
