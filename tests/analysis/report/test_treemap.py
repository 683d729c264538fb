"""The treemap, and how its tiles agree with the table of kernels."""

import re

import pytest

from tests.analysis.report.pages import (
    SCALE_DOUBLE,
    SCALE_FLOAT,
    column,
    demo_wheel,
    library,
    lines,
    tile,
    written,
)
from tests.support.browser import PHONE
from tests.support.builders import cuda, hosts
from tests.support.builders.cuda import Function
from tests.support.builders.raw import noise


def test_zooming_leads_to_the_kernels_of_a_template(page):
    page.click(tile("demo/libmain.so"))
    assert column(page, 3) == ["libmain.so"] * 6
    page.click(tile("sm_80"))
    assert (column(page, 2), page.texts("#scope")) == (["sm_80"] * 3, ["✕ sm_80 · libmain.so"])
    assert page.texts("#crumbs button") == ["All", "libmain.so", "sm_80"]
    labels = page.each(".tile", "e.ariaLabel")
    assert labels[:3] == ["scale, 50.0 kB", "reduce, 10.0 kB", "helper, 5.0 kB"]
    areas = page.each(".tile", "e.offsetWidth * e.offsetHeight")
    assert areas[0] / areas[1] == pytest.approx(5, rel=0.02)
    assert sum(areas) == pytest.approx(page.each("#map", "e.offsetWidth * e.offsetHeight")[0], rel=0.01)
    page.click(tile("scale"))
    assert column(page, 1) == ["scale<double>(double*)", "scale<float>(float*)"]
    assert column(page, 2) == ["sm_80"] * 2
    page.click("#scope")
    assert page.texts("#count") == ["7 kernels"]
    assert page.texts("#crumbs button") == ["All"]


def test_a_double_click_is_one_step(page):
    page.click(tile("demo/libmain.so"), times=2)
    assert page.texts("#crumbs button") == ["All", "libmain.so"]
    page.click(tile("sm_80"))
    page.click(tile("scale"), times=2)
    assert page.evaluate("location.hash").endswith("&tile=sm_80&tile=scale")
    assert page.each(":focus", "e.id") == ["grid"]


def test_loose_code_objects_share_a_tile(browser, tmp_path):
    members = {f"demo/kernels/{name}.cubin": cuda.cubin(80, [Function(name, code=bytes(9000))]) for name in "abc"}
    browser.open(written(tmp_path, hosts.wheel(members)))
    for name in ("demo/kernels", "sm_80", "b"):
        browser.click(tile(name))
    assert (column(browser, 1), column(browser, 3)) == (["b"], ["b.cubin"])


def test_treemap_by_keyboard_and_by_download(page):
    page.each("#measures button:last-child", "e.focus()")
    page.press("Tab")
    page.press("Enter")
    assert page.texts("#crumbs button") == ["All", "libmain.so"]
    assert page.each(".tile", "e.ariaLabel")[0].startswith("sm_")
    # The kernels are zeros, which deflate to nothing, and the host data is noise.
    page.click("[value=download]")
    assert page.each(".tile", "e.ariaLabel")[0].startswith("(host)")
    page.press("Escape")
    assert page.texts("#crumbs > *") == ["All", f"{len(demo_wheel()) / 1000:.1f} kB of the download"]


def test_an_inner_tile_zooms_to_itself(page):
    page.click('[data-step="demo/libmain.so"] .inner[data-step="sm_100"]')
    assert page.texts("#crumbs button") == ["All", "libmain.so", "sm_100"]


def test_a_compressed_tile_and_its_rows_show_both_totals(browser, tmp_path):
    functions = [Function(name, code=noise(4000, seed) * 25) for seed, name in enumerate((SCALE_FLOAT, SCALE_DOUBLE))]
    functions.append(Function("_Z5scaleIiEvPT_", code=bytes(50_000), is_kernel=False))
    browser.open(written(tmp_path, library(functions, 80, codec="zstd"), "x.so"))
    for name in ("sm_80", "scale"):
        browser.click(tile(name))
    totals = dict(lines(browser, "#totals"))
    # 8,000 bytes of noise, which do not compress, and the tables.
    assert re.match(r"[89]\.\d kB on disk, compressed; 250.0 kB uncompressed", totals["Tile"])
    assert totals["Rows"] == "2 kernels, 200.0 kB of code, uncompressed; device functions of the same name take 50.0 kB"


def test_a_device_function_is_explained_and_empties_no_table(page):
    page.click('.inner[data-step="sm_80"]')
    page.click(tile("helper"))
    assert page.texts("#tile h3") == ["helper"]
    assert "5.0 kB on disk; " in page.texts("#tile")[0]
    assert "device function" in page.texts("#tile")[0]
    assert page.in_sight("#tile") == [True]
    assert len(column(page, 1)) == 3


def test_small_tiles_fold_into_one_that_a_link_can_name(browser, tmp_path):
    functions = [Function("big", code=bytes(200_000)), *(Function(f"small{n}") for n in range(30))]
    path = written(tmp_path, library(functions, 80), "x.so")
    browser.open(path)
    browser.click(tile("sm_80"))
    browser.click('.tile[aria-label^="(30 smaller)"]')
    browser.click(tile("small7"))
    browser.open(path, PHONE, browser.evaluate("location.hash"))
    assert browser.texts("#crumbs button")[-1] == "(30 smaller)"
    assert column(browser, 1) == ["small7"]
