"""Keeps a green run honest. In CI only tests marked `gpu` may skip, and none of those passes against the mock."""

import os
import uuid

import pytest

from tests.support import driver
from tests.support.tools import in_ci

pytest.register_assert_rewrite("tests.support.agreement")


@pytest.fixture(autouse=True, scope="session")
def _away_from_the_users_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUBIN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield os.environ["GPUBIN_CACHE_DIR"]


@pytest.fixture(autouse=True)
def _own_cache(_away_from_the_users_cache, monkeypatch):
    """Tests change gpubin's rules as it runs, which no key of the cache can see."""
    monkeypatch.setenv("GPUBIN_CACHE_DIR", os.path.join(_away_from_the_users_cache, uuid.uuid4().hex))


def _fail_skip(report):
    if in_ci() and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"only tests marked `gpu` may skip in CI: {report.longrepr[2]}"


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    if not item.get_closest_marker("gpu"):
        _fail_skip(report)
    elif report.when == "call" and report.passed and driver.is_mock():
        # A skip, so that no plugin or report format can count it as passed.
        report.outcome = "skipped"
        report.longrepr = (str(item.path), item.location[1] + 1, f"{driver.REHEARSED}, to its end")
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus(report):
    if report.skipped and driver.REHEARSED in str(report.longrepr):
        return driver.REHEARSED, "m", "REHEARSED"
    return None


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    # A module that skips while it is imported has no markers to excuse it.
    report = yield
    _fail_skip(report)
    return report
