"""In CI only tests marked `gpu` may skip, so that a missing tool cannot pass for a green run."""

import pytest

from tests.support.tools import in_ci

pytest.register_assert_rewrite("tests.support.agreement")


def _fail_skip(report):
    if in_ci() and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"only tests marked `gpu` may skip in CI: {report.longrepr[2]}"


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    if not item.get_closest_marker("gpu"):
        _fail_skip(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    # A module that skips while it is imported has no markers to excuse it.
    report = yield
    _fail_skip(report)
    return report
