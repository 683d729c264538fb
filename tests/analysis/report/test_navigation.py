"""The ways back, the view in the URL, and the keyboard."""

from tests.analysis.report.pages import column, tile, verdict


def shown(page):
    selectors = "#reason h3, #crumbs button, #count, #kernel .name, [aria-pressed=true].control, [aria-sort] .wide"
    return page.texts(selectors), page.each("#search", "e.value"), column(page, 1)


def focused(page, expression):
    return page.each(":focus", expression)[0]


def test_back_escape_and_a_reload_retrace_the_steps(page, demo):
    views = [shown(page)]
    steps = (verdict("A100"), '.inner[data-step="sm_80"]', tile("scale"), None, "#sort-registers", "[value=mix]")
    for selector in (*steps, "#rows .row"):
        if selector:
            page.click(selector)
        else:
            page.press(*"/sca")
        assert shown(page) not in views
        views.append(shown(page))
    link = page.evaluate("location.hash")
    for earlier in reversed(views[:-1]):
        page.back()
        assert shown(page) == earlier

    page.open(demo, fragment=link)
    assert shown(page) == views[-1]
    assert page.in_sight("#kernel") == [True]
    for cleared in ("row", "search", "scale", "sm_80", "libmain", "gpu"):
        assert cleared in page.evaluate("location.hash")
        page.press("Escape")
        assert cleared not in page.evaluate("location.hash")
        assert page.in_sight(":focus") != [False]
    assert page.texts("#reason, #kernel, #count") == ["", "7 kernels", ""]


def test_a_reload_or_a_pasted_link_shows_what_was_selected_and_not_the_search(page):
    page.click(verdict("A100"))
    page.press(*"/sca")
    link = page.evaluate("location.hash")
    page.reload()
    assert page.in_sight("#reason, .verdict[aria-pressed=true]") == [True, True]
    page.paste("#search=tiny")
    assert (page.in_sight("#rows .row"), column(page, 1)) == ([True], ["tiny"])
    page.paste(link)
    assert page.in_sight("#reason, .verdict[aria-pressed=true]") == [True, True]
    for selector, panel in (("#rows .row", "#kernel"), (verdict("T4"), "#reason")):
        page.click(selector)
        page.reload()
        assert page.in_sight(panel) == [True]


def test_back_undoes_one_step_and_returns_to_the_control_that_took_it(page):
    page.press(*"/sca")
    page.click("#sort-registers")
    page.press(*"/ fl")
    page.back()
    assert focused(page, "[e.id, e.value]") == ["search", "sca"]
    assert page.each("[aria-sort] button", "e.id") == ["sort-registers"]
    page.back()
    assert page.each("[aria-sort] button, :focus", "e.id") == ["sort-registers", "sort-code_bytes"]
    for selector in ('.inner[data-step="sm_80"]', tile("scale")):
        page.click(selector)
    page.back()
    assert (focused(page, "e.dataset.step"), page.in_sight(":focus > .label")) == ("scale", [True])
    page.each("#crumbs button", "e.focus()")
    page.paste("#tile=demo/libmain.so")
    assert focused(page, "e.parentNode.id") == "map"


def test_a_filter_by_tile_never_hides_a_search_in_silence(page):
    for selector in ('.inner[data-step="sm_80"]', tile("scale")):
        page.click(selector)
    page.type("#search", "reduce")
    assert page.texts("#elsewhere") == ["Show the 2 matches outside this tile"]
    page.click("#elsewhere")
    assert column(page, 1) == ["reduce"] * 2
    for selector in ('.inner[data-step="sm_80"]', tile("scale"), "#crumbs button"):
        page.click(selector)
    page.type("#search", "reduce")
    assert column(page, 1) == ["reduce"] * 2


def test_a_link_made_for_another_report_shows_what_it_can(browser, demo):
    stale = "#gpu=Z9&tile=demo%2Flibmain.so&tile=after+99&measure=x&sort=constructor&columns=%&order=&row=1e9"
    browser.open(demo, fragment=stale)
    assert browser.texts("#crumbs button") == ["All", "libmain.so"]
    assert browser.texts("#reason, #count, #kernel") == ["", "6 of 7 kernels", ""]


def test_the_search_box_is_a_few_tabs_or_one_key_away(browser, crowded):
    browser.open(crowded)
    stops = []
    while "search" not in stops and len(stops) < 9:
        browser.press("Tab")
        stops.append(focused(browser, "e.id"))
    assert stops[-1] == "search"
    browser.click(verdict("T4"))
    browser.press("/", "a", "/")
    assert focused(browser, "[e.id, e.value]") == ["search", "a/"]
    assert browser.in_sight("#search") == [True]


def test_arrows_move_between_cells_and_never_hide_the_focus(browser, crowded):
    browser.open(crowded, (600, 700))
    gpus, libraries = (list(dict.fromkeys(browser.each(".verdict", f"e.dataset.{key}"))) for key in ("gpu", "library"))
    browser.press("Tab", "Tab", "Tab", "ArrowDown")
    for keys, gpu, row in (
        (["ArrowRight", "ArrowDown"], 1, 1),
        (["End", *["ArrowDown"] * 15], -1, 16),
        (["ArrowLeft"] * 7, -8, 16),
        (["ArrowUp"] * 12, -8, 4),
        (["Home", *["ArrowDown"] * 8, "Enter", "ArrowDown"], 0, 13),
    ):
        browser.press(*keys)
        assert focused(browser, "[e.dataset.gpu, e.dataset.library]") == [gpus[gpu], libraries[row]]
        assert browser.in_sight(":focus") == [True]
    assert browser.texts("#reason h3")[0].startswith(f"{libraries[13]} on {gpus[0]}")
    browser.press("Escape")
    assert (browser.texts("#reason"), focused(browser, "e.dataset.library")) == ([""], libraries[13])


def test_arrows_move_between_tiles_and_headings(page):
    page.each(".tile", "e.tabIndex || e.focus()")
    page.press("ArrowRight")
    assert focused(page, "e.dataset.step") == "(files with no GPU code)"
    page.click("#sort-registers")
    page.press("ArrowRight", "Enter")
    assert page.each("[aria-sort] button", "e.id") == [focused(page, "e.id")] == ["sort-stack_bytes"]
