"""The HTML report as a file, its summary, and what it makes of bad input."""

import re
from collections import Counter

import pytest

import gpubin
from tests.analysis.report.pages import column, demo_wheel, library, lines, tile, verdict, written
from tests.support.builders import cuda, hosts
from tests.support.builders.cuda import Function
from tests.support.builders.raw import noise
from tests.support.cli import run, save

HOSTILE = ["</script><script>window.hit=1</script>", "<img src=x onerror=window.hit=1>", "<!--<script>$data"]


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
    calls, original = Counter(), gpubin.inventory.payloads.contents

    def counting(detail, payload):
        calls[payload.entry] += 1
        return original(detail, payload)

    monkeypatch.setattr("gpubin.inventory.payloads.contents", counting)
    written(tmp_path, demo_wheel())
    assert list(calls.values()) == [1, 1, 1]


def test_summary(page):
    assert page.texts("#title, #subtitle") == ["demo.whl", "NVIDIA CUDA code in 2 files"]
    assert page.texts(".figure")[1:] == [f"{len(demo_wheel()) / 1000:.1f} kB", "7", "3"]
    assert page.texts("#targets li") == ["sm_80", "sm_100"]
    assert page.each("#problems", "e.hidden") == [True]


def test_names_stay_text(browser, tmp_path):
    functions = [Function(name, code=bytes(4000)) for name in [*HOSTILE, b"bad\xff", "x" * 5000]]
    member = HOSTILE[1] + ".so"
    members = {member: library(functions, 80), "cut" + member: cuda.fatbin()[:-40]}
    browser.open(written(tmp_path, hosts.wheel(members), HOSTILE[1] + ".whl"))
    assert {*HOSTILE, "x" * 2000 + "…"} < set(browser.each("#rows .row > :first-child", "e.title"))
    assert browser.texts("#title") == [HOSTILE[1] + ".whl"]
    assert member in browser.texts("#problem-list")[0]
    for selector in ("#rows .row", "#matrix .none", tile(member), tile("sm_80"), tile(HOSTILE[0])):
        browser.click(selector)
    assert column(browser, 1) == [HOSTILE[0]]
    browser.open(tmp_path / "report.html", fragment=browser.evaluate("location.hash"))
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
    assert browser.each("section:not([hidden])", "e.id") == ["empty"]
    assert re.match(rf"gpubin read 1 file \({len(data)} B\), .* CUDA .* ROCm ", browser.texts("#looked-for")[0])
    assert browser.each("#find", "e.hidden") == [True]


def test_a_file_that_is_cut_short_is_called_so_and_is_not_filed_as_having_no_gpu_code(browser, tmp_path):
    whole = library([Function(code=bytes(9000))], 80)
    members = {"good.so": whole, "cut.so": hosts.elf({".text": noise(9000)})[:5000], "data.bin": noise(5000)}
    browser.open(written(tmp_path, hosts.wheel(members)))
    assert "cut short" in browser.texts("#problem-list li")[0]
    browser.click(verdict("A100"))
    assert browser.texts("#reason .culprit b") == ["cut.so"]
    assert "cut short" in dict(lines(browser, "#reason"))["why"]
    for group, inside in (("(files that could not be read)", "cut.so"), ("(files with no GPU code)", "data.bin")):
        assert {*browser.each(f'[data-step="{group}"] .inner', "e.dataset.step")} & members.keys() == {inside}


_FATBIN = cuda.fatbin(cuda.entry(cuda.cubin(80, [Function(code=bytes(9000))]), 80))
_WHOLE = {
    "x.so": hosts.elf({".nv_fatbin": _FATBIN}),
    "x.dll": hosts.pe({".nv_fatb": _FATBIN}),
    "x.fatbin": _FATBIN,
    "x.cubin": cuda.cubin(80, [Function(code=bytes(9000))]),
    "x.a": hosts.ar({"x.o": hosts.elf({".nv_fatbin": _FATBIN})}),
    "x.whl": hosts.wheel({"x.so": hosts.elf({".rodata": noise(9000), ".nv_fatbin": _FATBIN})}),
}


@pytest.mark.parametrize("name", _WHOLE)
def test_every_format_is_said_to_be_cut_short(tmp_path, name):
    assert b"the file is cut short" in written(tmp_path, _WHOLE[name][:5000], name).read_bytes()


def test_damage_inside_a_whole_file_is_not_called_a_cut(tmp_path):
    page = written(tmp_path, hosts.elf({".nv_fatbin": _FATBIN[:5000]}), "x.so").read_bytes()
    assert b"remain" in page
    assert b"the file is cut short" not in page
