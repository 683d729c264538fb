"""The table of kernels, and the details of one."""

import random
import re

from tests.analysis.report.pages import (
    SCALE_DOUBLE,
    column,
    library,
    lines,
    tile,
    written,
)
from tests.support.builders import amd, cuda, hosts
from tests.support.builders.cuda import Function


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


def test_spills_and_occupancy_sort(browser, tmp_path):
    # A gfx942 SIMD has 512 registers for each lane, and room for 8 waves.
    kernels = [
        amd.kernel(name, vgpr_count=count, vgpr_spill_count=spilled, sgpr_spill_count=0, max_flat_workgroup_size=256)
        for name, count, spilled in (("half", 128, 9), ("full", 32, 0), ("quarter", 256, 40))
    ]
    browser.open(written(tmp_path, amd.code_object("gfx942", kernels), "x.co"))
    browser.click("#sort-occupancy")
    assert (column(browser, 1), column(browser, 8)) == (["full", "half", "quarter"], ["100%", "50%", "25%"])
    browser.click("#sort-spills")
    assert (column(browser, 1), column(browser, 6)) == (["quarter", "half", "full"], ["40", "9", "0"])
    browser.click("#rows .row")
    assert dict(lines(browser, "#kernel"))["spills"].startswith("40 registers")
    assert browser.texts("#kernel circle")[-1] == "256 threads: 25%"


def test_the_mix_sorts(browser, tmp_path):
    # Opcodes as nvdisasm decodes them for sm_80.
    dadd, hmma, nop = (opcode.to_bytes(16, "little") for opcode in (0x7229, 0x723C, 0x7918))
    functions = [Function("double", code=dadd * 5 + hmma + nop), Function("tensor", code=hmma * 3 + dadd * 2)]
    browser.open(written(tmp_path, library(functions, 80), "x.so"))
    browser.click("[value=mix]")
    browser.click("#sort-tensor")
    assert (column(browser, 1), column(browser, 4)) == (["tensor", "double"], ["3", "1"])
    browser.click("#sort-fp64")
    assert (column(browser, 1), column(browser, 6)) == (["double", "tensor"], ["5", "2"])


def test_a_kernel_has_an_occupancy_curve(page):
    page.type("#search", "double sm_80")
    page.click("#rows .row")
    # 100 registers round up to 104, so each of an A100's four partitions holds 4 warps, of the 64 that it could run.
    warps = {block: 16 // (block // 32) * (block // 32) for block in (32, 96, 256, 320, 512, 576, 1024)}
    expected = {f"{block} threads: {round(100 * count / 64, 1):g}%" for block, count in warps.items()}
    assert expected < set(page.texts("#kernel circle"))
    assert page.texts("#kernel circle.own") == ["256 threads: 25%"]
    assert column(page, 8) == ["25%*"]
    assert dict(lines(page, "#kernel"))["occupancy"].endswith("limited by registers")
    page.type("#search", "tiny")
    page.click("#rows .row")
    assert page.texts("#kernel p, #kernel svg") == ["tiny"]


def test_names_that_differ_only_beyond_the_cap_stay_apart(browser, tmp_path):
    functions = [Function(f"{'k' * 3000}.{kind}.{'z' * 3000}") for kind in ("float", "half")]
    browser.open(written(tmp_path, library(functions, 80), "x.so"))
    assert [re.search("float|half", name)[0] for name in column(browser, 1)] == ["float", "half"]
    assert max(browser.each("#rows .row > :first-child", "e.title.length")) < 2100


def test_a_relocatable_copy_has_bytes_but_no_rows(browser, tmp_path):
    linked, copy = (
        cuda.fatbin(cuda.entry(cuda.cubin(80, [Function("step", registers=count, code=bytes(9000))]), 80))
        for count in (40, 24)
    )
    data = hosts.elf({".nv_fatbin": linked, "__nv_relfatbin": copy})
    browser.open(written(tmp_path, data, "x.so"))
    assert (column(browser, 4), browser.texts("#count"), browser.texts(".figure")[2]) == (["40"], ["1 kernel"], "1")
    assert browser.texts("#crumbs > .muted") == [f"{len(data) / 1000:.1f} kB on disk"]
    browser.click(tile("sm_80"))
    assert browser.each('.tile[data-step="step"]', "e.ariaLabel") == ["step, 9.0 kB"]
    assert len(browser.texts(tile("(relocatable copies)"))) == 1
