"""The size of the torch wheel's report, and how soon its table of kernels answers in each browser."""

from contextlib import closing

import gpubin
from benchmarks.timing import Row
from tests.support import corpus
from tests.support.chromium import Chromium
from tests.support.firefox import Firefox

PAGE_MEGABYTES, ANSWER_MS = 3, 500
# The first search also prepares the texts, so each run starts from a fresh page.
SEARCHES = ("e", "gemm sm_90", "elementwise float sm_120", "")
SORTS = ("name", "registers", "spills", "occupancy", "code_bytes")


def _until_painted(browser, action):
    painted = "new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now() - start))))"
    return browser.evaluate(f"(start => ({action}, {painted}))(performance.now())")


def _slowest(browser, page):
    """Milliseconds for the slowest search and the slowest sort."""
    browser.open(page)
    browser.press("/")
    typed = "Object.assign(byId('search'), {{value: {!r}}}).dispatchEvent(new Event('input'))"
    return (
        max(_until_painted(browser, typed.format(text)) for text in SEARCHES),
        max(_until_painted(browser, f"byId('sort-{key}').click()") for key in SORTS),
    )


def torch_page(runs, scratch):
    page = scratch / "torch.html"
    gpubin.report(corpus.fetch("torch"), page)
    size = page.stat().st_size / 1e6
    target = f"under {PAGE_MEGABYTES} MB"
    yield Row("`report`, size of the torch wheel's page", "", f"{size:.2f} MB", "", "", target, size < PAGE_MEGABYTES)
    for kind in (Chromium, Firefox):
        (profile := scratch / kind.__name__).mkdir()
        with closing(kind(profile)) as browser:
            rounds = [_slowest(browser, page) for _ in range(runs)]
        for action, times in zip(("search", "sort"), zip(*rounds, strict=True), strict=True):
            work, best = f"Slowest {action} on that page, {kind.__name__}", min(times)
            yield Row(work, "", f"{best:.0f} ms", "", "", f"under {ANSWER_MS} ms", best < ANSWER_MS)


BENCHMARKS = {"torch-page": torch_page}
