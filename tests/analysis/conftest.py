import pytest

from tests.support.environments import Environment


@pytest.fixture
def env(tmp_path, monkeypatch):
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    # A toolkit on this machine would supply what the tests leave out.
    monkeypatch.setattr("gpubin.loading.linking.search.cache_entries", lambda data: ())
    return Environment(tmp_path)
