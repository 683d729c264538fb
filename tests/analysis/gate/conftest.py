import pytest

from tests.support.gating import Project, wheel, wheel_name


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A repository, as the current folder, with one wheel for sm_80 and sm_90."""
    monkeypatch.chdir(tmp_path)
    for name in ("GITHUB_STEP_SUMMARY", "GITHUB_WORKSPACE", "COLUMNS"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / ".git").mkdir()
    found = Project(tmp_path)
    found.build({wheel_name(): wheel(80, 90)})
    return found
