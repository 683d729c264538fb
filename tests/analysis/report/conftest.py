import pytest

from tests.analysis.report.pages import crowded_wheel, demo_wheel, written
from tests.support.chromium import Chromium
from tests.support.firefox import Firefox


@pytest.fixture(scope="package", params=[Chromium, Firefox], ids=["chromium", "firefox"])
def started(request, tmp_path_factory):
    running = request.param(tmp_path_factory.mktemp("profile"))
    yield running
    running.close()


@pytest.fixture
def browser(started):
    """Whatever a test does, the page must request nothing, log nothing and throw nothing."""
    yield started
    assert started.complaints() == []


@pytest.fixture(scope="package")
def demo(tmp_path_factory):
    return written(tmp_path_factory.mktemp("demo"), demo_wheel())


@pytest.fixture(scope="package")
def crowded(tmp_path_factory):
    return written(tmp_path_factory.mktemp("crowded"), crowded_wheel())


@pytest.fixture
def page(browser, demo):
    browser.open(demo)
    return browser
