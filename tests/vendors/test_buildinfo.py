"""How code was built, against the flags that the compiler was given and against readelf."""

import json
import re

import pytest

import gpubin
from tests.support import checking, cli, compile, tools


def debug_section_bytes(path):
    table = tools.output(tools.need("readelf"), "-SW", path)
    found = re.findall(r"\] (\S*debug_\S+) +\S+ +[0-9a-f]{16} ([0-9a-f]+) ([0-9a-f]+)", table)
    return sum(int(size, 16) for _, size in {(at, size) for name, at, size in found if "debug_frame" not in name})


def assert_debug_bytes(path, folder):
    with gpubin.open(path) as binary:
        machine_code = [each for each in binary.objects() if each.kind != "ptx"]
        assert machine_code
        for each in machine_code:
            assert each.build().debug_bytes == debug_section_bytes(cli.save(folder, each.read()))


@pytest.mark.parametrize(
    ("flags", "debug", "cap"),
    [([], "none", None), (["-lineinfo", "-maxrregcount=40"], "lineinfo", 40), (["-G"], "full", None)],
)
def test_nvcc_flags_are_read_back(tmp_path, flags, debug, cap):
    path = compile.fatbin(tmp_path / "k.fatbin", "sm_100", "compute_100", flags=flags)
    rows = cli.rows("list", path, "--build")
    assert cli.pick(rows, "debug", "register_cap") == [(debug, cap)] * 2
    assert cli.pick(rows, "sources") == [[str(tmp_path / "k.cu")] if flags else []] * 2
    [cubin] = [row for row in rows if row["kind"] == "cubin"]
    assert f"V{cubin['toolkit']}\n" in tools.output(tools.nvcc(), "--version")
    assert "-arch sm_100" in cubin["build_flags"]
    assert "tmpxft" not in cubin["build_flags"]
    assert_debug_bytes(path, tmp_path)

    summary = json.loads(cli.run("summary", path, "--format", "json").out)["summary"]
    assert (summary["debug_objects"], summary["lineinfo_objects"]) == (2 * (debug == "full"), 2 * (debug == "lineinfo"))
    assert ("warning: debug build" in cli.run("summary", path).out) == (debug == "full")
    for by in ("debug", "kernel"):
        sizes = {row.name: row for row in gpubin.size(path, by).rows}
        assert sum(row.stored_bytes for row in sizes.values()) == path.stat().st_size
        assert ("(device debug data)" in sizes) == bool(flags)


@pytest.mark.parametrize(
    ("flags", "debug"), [([], "none"), (["-gline-tables-only"], "lineinfo"), (["-g"], "full"), (["-gdwarf-4"], "full")]
)
def test_clang_flags_are_read_back(tmp_path, flags, debug):
    path = compile.bundle(tmp_path / "k.hipfb", "gfx90a", flags=flags)
    [row] = cli.rows("list", path, "--build")
    assert row["debug"] == debug
    assert row["toolkit"].split()[-1] == tools.output(tools.clang(), "-dumpversion").strip()
    assert [tmp_path / source for source in row["sources"]] == ([tmp_path / "k.hip"] if flags else [])
    assert_debug_bytes(path, tmp_path)


def test_the_older_cubin_layout_gives_its_release_and_no_flags(tmp_path):
    [row] = cli.rows("list", cli.save(tmp_path, checking.cubin(80, "k", toolkit=118)), "--build")
    assert (row["toolkit"], row["build_flags"], row["debug"]) == ("11.8", None, "none")


def test_a_ptx_file_gives_its_banner(tmp_path):
    source = cli.save(tmp_path, compile.ADD_ONE.encode(), "k.cu")
    tools.output(tools.nvcc(), "-ptx", source, "-o", tmp_path / "k.ptx")
    [row] = cli.rows("list", tmp_path / "k.ptx", "--build")
    assert f"V{row['toolkit']}\n" in tools.output(tools.nvcc(), "--version")


@pytest.mark.parametrize("flags", [[], ["-lineinfo"]])
def test_the_summary_sees_line_tables_in_long_ptx(tmp_path, flags):
    source = compile.kernels(*(f"k{number}" for number in range(200)))
    path = compile.fatbin(tmp_path / "k.fatbin", "compute_80", source=source, flags=flags)
    assert cli.rows("list", path)[0]["decoded_bytes"] > 1 << 15
    assert gpubin.summary(path).lineinfo_objects == len(flags)
