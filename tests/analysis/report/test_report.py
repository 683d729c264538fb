"""The HTML report: as a file, and as a page in headless Chromium."""

import random
import re
from collections import Counter

import pytest

import gpubin
from tests.support.builders import amd, cuda, hosts
from tests.support.builders.cuda import Function
from tests.support.builders.raw import noise
from tests.support.chromium import Browser
from tests.support.cli import run, save

SCALE_FLOAT, SCALE_DOUBLE = "_Z5scaleIfEvPT_", "_Z5scaleIdEvPT_"
HOSTILE = ["</script><script>window.hit=1</script>", "<img src=x onerror=window.hit=1>", "<!--<script>$data"]


def library(functions, *sms, host=b""):
    entries = [cuda.entry(cuda.cubin(sm, functions), sm) for sm in sms]
    return hosts.elf({".rodata": host, ".nv_fatbin": cuda.fatbin(*entries)})


def demo_wheel():
    functions = [
        Function(SCALE_FLOAT, registers=9, code=bytes(20_000)),
        Function(SCALE_DOUBLE, registers=100, code=bytes(30_000)),
        Function("reduce", registers=32, stack=48, code=bytes(10_000)),
        Function("helper", code=bytes(5_000), is_kernel=False),
    ]
    return hosts.wheel(
        {
            "demo/libmain.so": library(functions, 80, 100, host=noise(40_000)),
            "demo/libsmall.so": library([Function("tiny", registers=None, code=bytes(9_000))], 100),
            "demo/weights.bin": noise(20_000, 1),
        }
    )


def written(folder, data, name="demo.whl"):
    gpubin.report(save(folder, data, name), folder / "report.html")
    return folder / "report.html"


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    started = Browser(tmp_path_factory.mktemp("profile"))
    yield started
    started.close()


@pytest.fixture
def browser(chromium):
    """Whatever a test does, the page must request nothing, log nothing and throw nothing."""
    yield chromium
    assert len(chromium.seen("Network.requestWillBeSent")) == 1
    assert chromium.seen("Runtime.exceptionThrown") == chromium.seen("Log.entryAdded") == []


@pytest.fixture
def page(browser, tmp_path):
    browser.open(written(tmp_path, demo_wheel()))
    return browser


def column(page, number):
    return page.texts(f"#rows .row > :nth-child({number})")


def tile(name):
    return f'.tile[aria-label^="{name},"]'


def test_the_same_input_gives_the_same_bytes_wherever_it_lies(tmp_path):
    data = demo_wheel()
    first = written(tmp_path / "one", data).read_bytes()
    result = run("report", save(tmp_path / "two", data, "demo.whl"), "-o", tmp_path / "two.html", "-j1")
    assert (result.code, result.err) == (0, "")
    assert (tmp_path / "two.html").read_bytes() == first
    assert b"default-src 'none'" in first
    assert not re.search(rb"https?:|\bsrc=|\bhref=|url\(", first)


def test_an_input_is_never_overwritten(tmp_path):
    path = save(tmp_path, cuda.library(80))
    result = run("report", path, "-o", path)
    assert result.code == 2
    assert "is an input" in result.err
    assert path.read_bytes() == cuda.library(80)


def test_each_object_is_decoded_once(tmp_path, monkeypatch):
    calls, original = Counter(), gpubin.inventory.objects.contents

    def counting(found, *rest):
        calls[found.id] += 1
        return original(found, *rest)

    monkeypatch.setattr("gpubin.inventory.objects.contents", counting)
    written(tmp_path, demo_wheel())
    assert calls == {1: 1, 2: 1, 3: 1}


def test_summary(page):
    assert page.texts("#title, #subtitle") == ["demo.whl", "NVIDIA CUDA code in 2 files"]
    assert page.texts(".figure")[1:] == [f"{len(demo_wheel()) / 1000:.1f} kB", "7", "3"]
    assert page.texts("#targets li") == ["sm_80", "sm_100"]
    assert page.each("#problems", "e.hidden") == [True]


def test_matrix_gives_verdicts_and_reasons(page):
    a100 = page.each("#matrix thead th", "e.firstChild?.textContent").index("A100") + 1
    cells = page.texts(f"#matrix tbody td:nth-child({a100})")
    assert dict(zip(page.texts("#matrix tbody th"), cells, strict=True)) == {
        "All libraries": "partial",
        "demo/libsmall.so": "none",
        "demo/libmain.so": "native",
    }
    page.click(f"#matrix td:nth-child({a100}) .none")
    (reason,) = page.texts("#reason")
    assert "demo/libsmall.so on A100: does not load" in reason
    assert "sm_80" in reason


def test_search(page):
    for query, names in (
        ("SCALE<float", ["scale<float>(float*)"] * 2),
        (SCALE_DOUBLE, ["scale<double>(double*)"] * 2),
        ("sm_80 reduce", ["reduce"]),
        ("libsmall", ["tiny"]),
        ("helper", []),
    ):
        page.type("#search", query)
        assert column(page, 1) == names
        assert page.texts("#count") == [f"{len(names)} of 7 kernels"]


def test_sorting_is_numeric_and_puts_unknown_values_last(page):
    page.click("#sort-registers")
    assert column(page, 4) == ["100", "100", "32", "32", "9", "9", "\N{EN DASH}"]
    page.click("#sort-registers")
    assert column(page, 4) == ["9", "9", "32", "32", "100", "100", "\N{EN DASH}"]
    page.click("#sort-target")
    assert column(page, 2) == ["sm_80"] * 3 + ["sm_100"] * 4


def test_zooming_leads_to_the_kernels_of_a_template(page):
    page.click(tile("demo/libmain.so"))
    page.click(tile("sm_80"))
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
    page.click("#crumbs button")
    assert page.texts("#crumbs button") == ["All"]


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
    assert page.texts("#crumbs > *") == ["All", f" {len(demo_wheel()) / 1000:.1f} kB"]


def test_theme_follows_the_system_until_toggled(browser, tmp_path):
    path, colours = written(tmp_path, demo_wheel()), []
    for scheme in ("light", "dark"):
        browser.open(path, width=380, scheme=scheme)
        assert browser.evaluate("document.documentElement.scrollWidth") <= 380
        for _ in range(2):
            colours += browser.each("body", "getComputedStyle(e).backgroundColor")
            browser.click("#theme")
    light, dark = colours[:2]
    assert colours == [light, dark, dark, light]
    assert int(re.findall(r"\d+", light)[0]) > 200 > 50 > int(re.findall(r"\d+", dark)[0])


def test_names_stay_text(browser, tmp_path):
    functions = [Function(name, code=bytes(4000)) for name in [*HOSTILE, b"bad\xff", "x" * 5000]]
    member = HOSTILE[1] + ".so"
    members = {member: library(functions, 80), "cut" + member: cuda.fatbin()[:-40]}
    browser.open(written(tmp_path, hosts.wheel(members), HOSTILE[1] + ".whl"))
    assert {*HOSTILE, "x" * 2000 + "…"} < set(column(browser, 1))
    assert browser.texts("#title") == [HOSTILE[1] + ".whl"]
    assert member in browser.texts("#problem-list")[0]
    for selector in ("#rows .row", "#matrix .none", tile(member), tile("sm_80"), tile(HOSTILE[0])):
        browser.click(selector)
    assert column(browser, 1) == [HOSTILE[0]]
    assert browser.evaluate("[window.hit, document.images.length, document.scripts.length]") == [None, 0, 2]


def test_damage_is_listed_and_the_rest_is_shown(browser, tmp_path):
    broken = cuda.fatbin(cuda.entry(sm=80), cuda.entry(sm=90, codec="zstd", stored=noise(64)))
    result = run("report", save(tmp_path, broken, "x.fatbin"), "-o", tmp_path / "x.html")
    assert result.code == 3
    browser.open(tmp_path / "x.html")
    assert browser.texts("#problem-list li")[0].startswith("x.fatbin: ")
    assert set(browser.texts(".verdict")) == {"unknown"}
    assert column(browser, 2) == ["sm_80"]


@pytest.mark.parametrize("data", [b"", b"just text"])
def test_no_gpu_code(browser, tmp_path, data):
    browser.open(written(tmp_path, data, "notes.txt"))
    assert browser.texts("#subtitle") == ["No GPU code"]
    assert browser.each("#gpus, #kernels", "e.hidden") == [True, True]


def test_a_long_table_holds_only_the_rows_in_view(browser, tmp_path):
    registers = {f"kernel_{number:05}": random.Random(number).randrange(1, 256) for number in range(10_000)}
    kernels = [amd.kernel(name, vgpr_count=count) for name, count in registers.items()]
    path = written(tmp_path, amd.code_object("gfx942", kernels), "many.co")
    assert b'data-encoding="gzip"' in path.read_bytes()
    browser.open(path)
    browser.click("#sort-name")
    assert column(browser, 1) == sorted(registers)[:16]
    browser.each("#grid", "e.scrollTop = e.scrollHeight")
    browser.settle()
    assert column(browser, 1) == sorted(registers)[-16:]
    browser.type("#search", "77")
    browser.click("#sort-registers")
    expected = sorted((name for name in registers if "77" in name), key=lambda name: -registers[name])
    assert column(browser, 1) == expected[:16]
    browser.click("#rows .row")
    browser.press("End")
    browser.press("ArrowUp")
    assert column(browser, 1) == expected[-16:]
    assert browser.texts("#kernel p")[0] == expected[-2]
