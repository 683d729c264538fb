"""What can be seen: on a laptop and a phone, in light and dark."""

import re

import pytest

from tests.analysis.report.pages import (
    column,
    library,
    verdict,
    written,
)
from tests.support.browser import DESKTOP, PHONE, SMALL_PHONE
from tests.support.builders import cuda, hosts
from tests.support.chromium import Chromium

# The contrast ratio of WCAG 2 for each element with text of its own. A canvas blends the colours behind it.
CONTRASTS = """(() => {
  const canvas = document.createElement("canvas").getContext("2d", {willReadFrequently: true});
  function luminance(colour, alpha = 1) {
    Object.assign(canvas, {fillStyle: colour, globalAlpha: alpha}).fillRect(0, 0, 1, 1);
    const linear = value => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map(value => linear(value / 255));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
  }
  const behind = e => (e.parentElement && behind(e.parentElement), luminance(getComputedStyle(e).backgroundColor));
  const hasText = e => e.offsetWidth && [...e.childNodes].some(node => node.data?.trim());
  return [...document.querySelectorAll("body *")].filter(hasText).map(e => {
    const back = behind(e), front = luminance(getComputedStyle(e).color, getComputedStyle(e).opacity);
    return [Math.max(back / front, front / back), e.textContent];
  });
})()"""
# The characters of an element's text that lie inside its box, less the room that an ellipsis takes.
VISIBLE_TEXT = """[...e.textContent].filter((_, index) => {
  const range = new Range(), ellipsis = e.scrollWidth > e.clientWidth ? 12 : 0;
  range.setStart(e.firstChild, index), range.setEnd(e.firstChild, index + 1);
  return range.getBoundingClientRect().right <= e.getBoundingClientRect().right - ellipsis + 1;
}).join("")"""
# On how many lines each target and flag in the explanation lies.
LINES_OF_FLAGS = """(() => {
  const texts = document.createTreeWalker(document.getElementById("reason"), NodeFilter.SHOW_TEXT), found = [];
  for (let text; (text = texts.nextNode()); ) {
    for (const match of text.data.matchAll(/(sm|compute)_75|-gencode/g)) {
      const range = new Range();
      range.setStart(text, match.index), range.setEnd(text, match.index + match[0].length);
      found.push(new Set([...range.getClientRects()].filter(box => box.width).map(box => box.top)).size);
    }
  }
  return found;
})()"""
sizes = pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])


@sizes
def test_explanations_open_on_screen_beside_what_was_selected(browser, crowded, size):
    browser.open(crowded, size)
    browser.click(verdict("P100"), "end")
    assert all(browser.in_sight("#reason, #reason .culprit, #reason dt.advice, .verdict[aria-pressed=true]"))
    assert len(browser.texts("#reason dt.advice")) == 2
    browser.click("#rows .row:nth-child(2)", "end")
    assert browser.in_sight("[aria-selected=true], #kernel, #kernel .name") == [True] * 3
    browser.press("End", "ArrowUp")
    assert browser.in_sight("[aria-selected=true], #kernel") == [True] * 2


def test_a_phone_shows_names_with_numbers_and_says_that_more_gpus_follow(browser, crowded):
    browser.open(crowded, PHONE)
    assert browser.evaluate("document.documentElement.scrollWidth") <= PHONE[0]
    assert min(browser.each(".verdict", "e.offsetHeight")) >= 44
    browser.each("#gpus", "e.scrollIntoView()")
    browser.settle()
    hidden = browser.in_sight('#matrix th[scope="col"]').count(False)
    assert browser.texts("#more-gpus :not([hidden])") == [f"{hidden} more GPUs →"]
    browser.click("#gpus-after")
    assert browser.in_sight('#matrix th[scope="col"]')[0] is False
    assert browser.each("#gpus-before", "e.hidden") == [False]

    browser.each("#grid", "e.scrollIntoView()")
    browser.settle()
    cells = "#head button, #rows .row:first-child > *"
    assert browser.in_sight(cells) == [True] * 18
    assert browser.each("#rows .row:first-child > :nth-child(n + 4)", "e.scrollWidth <= e.clientWidth") == [True] * 6


@sizes
def test_library_names_keep_the_part_that_differs(browser, crowded, size):
    browser.open(crowded, size)
    browser.type("#search", "kernel_1 sm_120")
    for selector in (".tile.library > .label > :first-child", "#rows .row > :nth-child(3)"):
        numbers = [re.search(r"1[01]\d", text) for text in browser.each(selector, VISIBLE_TEXT)]
        assert len(numbers) >= 6
        assert len({match[0] for match in numbers if match}) == len(numbers)
    assert all(browser.each("#matrix tbody th", "e.scrollWidth <= e.clientWidth"))


@sizes
def test_kernels_of_one_family_show_what_differs(browser, tmp_path, size):
    def mangled(scope, kind, number):
        filler = "40" + "Settings" * 5
        return f"_ZN7library{len(scope)}{scope}6kernelI{filler * 3}{kind}{filler * 2}Li{number}EEEvv"

    cases = [("fast", "f", 64), ("fast", "f", 128), ("fast", "d", 64), ("fast", "d", 128), ("slow", "d", 128)]
    functions = [cuda.Function(mangled(*case), registers=8 + place) for place, case in enumerate(cases)]
    browser.open(written(tmp_path, library(functions, 80), "x.so"), size, "#sort=registers&order=ascending")
    names = column(browser, 1)
    for name, (_, kind, number) in zip(names, cases, strict=True):
        assert re.search(rf"kernel.*{'float' if kind == 'f' else 'double'}.*\b{number}\b", name)
    assert "fast" in names[3] and "slow" in names[4]
    is_whole = "e.scrollWidth <= e.clientWidth && e.scrollHeight <= e.clientHeight"
    assert browser.each("#rows .row > :first-child", is_whole) == [True] * 5


def test_a_small_phone_shows_the_curve_and_keeps_flags_whole(browser, demo):
    browser.open(demo, SMALL_PHONE, "#search=double")
    browser.click("#rows .row")
    assert browser.in_sight("#kernel figure, [aria-selected=true]") == [True, True]
    browser.click(verdict("T4"))
    # Which word meets the end of a line depends on the width.
    for width in range(230, 290, 6):
        browser.each("#reason", f"e.style.width = '{width}px'")
        assert set(browser.evaluate(LINES_OF_FLAGS)) == {1}


def test_libraries_of_one_name_are_told_apart_by_their_folders(browser, tmp_path):
    browser.open(written(tmp_path, hosts.wheel({f"demo/{folder}/libx.so": cuda.library(80) for folder in "ab"})))
    assert column(browser, 3) == browser.texts(".library > .label > :first-child") == ["a/libx.so", "b/libx.so"]


def test_all_text_has_enough_contrast_in_both_themes(browser, crowded):
    view = "#gpu=P100&row=2&tile=demo/libdemo_with_quite_a_long_name_part100.so"
    browser.open(crowded, fragment=view)
    assert len(set(browser.each("#map .tinted .amount", "getComputedStyle(e.closest('.tinted')).background"))) == 12
    for _ in ("light", "dark"):
        assert [each for each in browser.evaluate(CONTRASTS) if each[0] < 4.5] == []
        browser.click("#theme")


@pytest.mark.parametrize("started", [Chromium], ids=["chromium"], indirect=True)
def test_the_theme_follows_the_system_until_toggled(browser, demo):
    colours = []
    for scheme in ("dark", "light"):
        browser.prefer(scheme)
        browser.open(demo)
        for _ in range(2):
            colours += browser.each("body", "getComputedStyle(e).backgroundColor")
            browser.click("#theme")
    dark, light = colours[:2]
    assert colours == [dark, light, light, dark]
    assert int(re.findall(r"\d+", light)[0]) > 200 > 50 > int(re.findall(r"\d+", dark)[0])
