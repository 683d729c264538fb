"""The host's debug data and symbol tables, against readelf."""

import re
import shutil

import pytest

import gpubin
from tests.support import cli, compile, tools


def section_bytes(path, names):
    table = tools.output(tools.need("readelf"), "-SW", path)
    return sum(int(size, 16) for size in re.findall(rf"\] (?:{names}) +\S+ +[0-9a-f]{{16}} \S+ (\S+)", table))


@pytest.fixture
def plain_object(tmp_path):
    source = cli.save(tmp_path, b"int twice(int x) { return 2 * x; }", "plain.cpp")
    tools.output(tools.need("g++"), "-g", "-fPIC", "-c", source, "-o", tmp_path / "plain.o")
    return tmp_path / "plain.o"


@pytest.mark.parametrize("packing", [None, "zip", "gztar"])
def test_libraries_with_and_without_gpu_code(tmp_path, plain_object, packing):
    folder = tmp_path / "package"
    folder.mkdir()
    gpu_object = compile.hip_object(tmp_path / "k.o", "gfx90a", flags=["-g"])
    libraries = [compile.library(folder / "a.so", plain_object), compile.library(folder / "b.so", gpu_object)]
    source = shutil.make_archive(str(tmp_path / "packed"), packing, folder) if packing else folder
    result = gpubin.size(source)
    rows = {row.name: row for row in result.rows}
    for name, sections in (("(host debug data)", r"\.debug_\w+"), ("(host symbol tables)", r"\.symtab|\.strtab")):
        assert rows[name].stored_bytes == sum(section_bytes(each, sections) for each in libraries) > 0
        assert rows[name].download_estimated
    assert result.total.stored_bytes == sum(each.stat().st_size for each in libraries)
    assert result.total.download_bytes == gpubin.size(source, "file").total.download_bytes


def test_a_static_archive_needs_its_symbols(tmp_path, plain_object):
    tools.output(tools.need("ar"), "rc", tmp_path / "lib.a", plain_object)
    rows = {row.name: row.stored_bytes for row in gpubin.size(tmp_path / "lib.a").rows}
    debug = section_bytes(plain_object, r"(?:\.rela)?\.debug_\w+")
    assert rows == {"(host debug data)": debug, "(host)": (tmp_path / "lib.a").stat().st_size - debug}
