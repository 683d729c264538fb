"""`size`: every byte has one row, and the rows say what the compiler was given."""

import json
import zipfile

import pytest

from gpubin.analysis.size import size as size_module
from gpubin.analysis.size.size import GROUPINGS
from tests.support import compile
from tests.support.builders import cuda, hosts, raw
from tests.support.cli import SAMPLES, pick, rows, run, save

DEMO = SAMPLES.parents[1] / "examples/libdemo.so"
FILES = sorted(path for path in SAMPLES.glob("*/*") if path.suffix not in (".cu", ".hip", ".h"))
COLUMNS = ("stored_bytes", "decoded_bytes", "download_bytes")
DAMAGED = ["cuda/concat_size.fatbin", "cuda/rdc.o", "amd/libmixed22.so", "amd/libmixed22.a", "amd/win22.dll"]


def assert_adds_up(path, stored=None, download=None):
    totals = set()
    for by in (*GROUPINGS, "package --for h100,mi300x"):
        result = run("size", path, "--by", *by.split(), "--format", "json")
        assert result.code in (0, 3), result.err
        document = json.loads(result.out)
        total = tuple(sum(pick(document["rows"], column)) for column in COLUMNS)
        assert total == pick([document["summary"]], *COLUMNS)[0]
        assert all(row[column] >= 0 for row in document["rows"] for column in COLUMNS)
        if "--for" in by:
            shares = ("needed_bytes", "removable_bytes", "unremovable_bytes", "host_bytes")
            assert all(sum(row[share] for share in shares) == row["stored_bytes"] for row in document["rows"])
        assert stored in (None, total[0]), by
        assert download in (None, total[2]), by
        totals.add(total)
    assert len(totals) == 1


def by_name(path, by="target"):
    return {row["name"]: row for row in rows("size", path, "--by", by)}


def unpacked(path):
    with zipfile.ZipFile(path) as archive:
        return sum(info.file_size for info in archive.infolist())


@pytest.mark.parametrize("path", [*FILES, DEMO], ids=lambda path: path.name)
def test_rows_add_up_to_the_file(path):
    assert_adds_up(path, path.stat().st_size)


@pytest.mark.parametrize("style", ["gnu", "bsd", "windows"])
def test_rows_add_up_to_an_archive(tmp_path, style):
    members = {"a.o": (SAMPLES / "cuda/rdc.o").read_bytes(), "odd.txt": b"odd", "b.o": cuda.library(80, 90)}
    data = hosts.ar(members | {"inner.a": (SAMPLES / "amd/libmixed22.a").read_bytes()}, style)
    assert_adds_up(save(tmp_path, data, "lib.a"), len(data))


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED])
def test_rows_add_up_to_a_wheel(tmp_path, method):
    members = {f"demo/{path.name}": path.read_bytes() for path in FILES} | {"demo/empty.py": b"", "demo/data/": b""}
    path = save(tmp_path, hosts.zipped(members, method), "demo.whl")
    assert_adds_up(path, unpacked(path), path.stat().st_size)
    found = by_name(path, "file")
    with zipfile.ZipFile(path) as archive:
        for info in filter(lambda info: info.file_size, archive.infolist()):
            row = found[info.filename]
            assert row["stored_bytes"] == info.file_size
            assert abs(row["download_bytes"] - info.compress_size) <= 8
            assert not row["download_estimated"]


def test_rows_add_up_to_nested_wheels(tmp_path):
    inner = save(tmp_path, hosts.wheel({"demo/lib.so": DEMO.read_bytes()}), "inner.whl")
    outer = save(tmp_path, hosts.zipped({"dist/inner.whl": inner.read_bytes(), "notes": b"12345"}), "artifact.zip")
    assert_adds_up(outer, unpacked(inner) + 5, outer.stat().st_size)


def test_rows_add_up_to_a_folder(tmp_path):
    files = {"a/lib.so": DEMO.read_bytes(), "b/lib.so": cuda.library(80), "notes.txt": b"text" * 99, "empty": b""}
    for name, data in files.items():
        save(tmp_path, data, name)
    wheel = save(tmp_path, hosts.wheel({"lib.so": DEMO.read_bytes()}), "dist/demo.whl")
    assert_adds_up(tmp_path, sum(map(len, files.values())) + unpacked(wheel))


@pytest.mark.parametrize("name", DAMAGED)
def test_rows_add_up_to_a_damaged_file(tmp_path, name):
    data = (SAMPLES / name).read_bytes()
    for cut in range(101, len(data), len(data) // 5):
        for damaged in (data[:cut], data[:cut] + raw.noise(900, cut) + data[cut + 900 :]):
            assert_adds_up(save(tmp_path, damaged), len(damaged))


def test_a_damaged_wheel_is_still_all_download(tmp_path):
    data = hosts.wheel({"demo/lib.so": DEMO.read_bytes()})
    for damaged in (data[:5000] + bytes(900) + data[5900:], data[: len(data) // 2]):
        path = save(tmp_path, damaged, "demo.whl")
        assert_adds_up(path, download=len(damaged))
        assert run("size", path).code == 3


def test_targets_headers_and_host_have_their_own_bytes(tmp_path):
    cubins = {sm: cuda.cubin(sm, [cuda.Function(code=raw.noise(sm * 64))]) for sm in (80, 90)}
    fatbin = cuda.fatbin(*(cuda.entry(cubin, sm) for sm, cubin in cubins.items()))
    library = hosts.elf([hosts.Section(".nv_fatbin", fatbin), hosts.Section(".rodata", bytes(5000))])
    found = by_name(save(tmp_path, library))
    assert found["(host)"]["stored_bytes"] == len(library) - len(fatbin)
    assert found["(headers)"]["stored_bytes"] == 16 + 2 * 64
    for sm, cubin in cubins.items():
        assert 0 <= found[f"sm_{sm}"]["stored_bytes"] - len(cubin) < 8
        assert not found[f"sm_{sm}"]["estimated"]


@pytest.mark.parametrize("name", ["cuda/concat_size.fatbin", "amd/devz22.hipfb"])
def test_shares_of_a_compressed_stream_are_labelled(name):
    for by in ("target", "kernel"):
        shares = [row for row in by_name(SAMPLES / name, by).values() if row["count"] and row["estimated"]]
        assert shares and all(row["decoded_bytes"] > row["stored_bytes"] for row in shares)
    assert "~ is an estimate" in run("size", SAMPLES / name).out


def many_kernels(folder):
    functions = [cuda.Function(f"k{number}", code=bytes(16 * number)) for number in range(1, 41)]
    return save(folder, cuda.cubin(80, functions))


def test_kernels_cost_their_code(tmp_path):
    found = by_name(many_kernels(tmp_path), "kernel")
    assert [found[f"k{number}"]["stored_bytes"] for number in range(1, 41)] == list(range(16, 656, 16))


def test_the_default_is_one_screen_and_a_remainder(tmp_path):
    path = many_kernels(tmp_path)
    out = run("size", path, "--by", "kernel").out
    assert len(out.splitlines()) <= 24 and "more)" in out and "k40" in out
    top = rows("size", path, "--by", "kernel", "--top", 3)
    assert len(top) == 4 and sum(pick(top, "stored_bytes")) == path.stat().st_size


def test_the_budget_is_exact_for_a_wheel(tmp_path):
    path = save(tmp_path, hosts.wheel({"demo/lib.so": DEMO.read_bytes()}), "demo.whl")
    assert run("size", path, "--max-download", path.stat().st_size).code == 0
    assert run("size", path, "--max-download", "400MiB").code == 0
    over = run("size", path, "--max-download", path.stat().st_size - 1)
    assert over.code == 1 and "1 B over the budget" in over.err
    assert run("size", path, "--max-download", "lots").code == 2


def test_the_link_limit_is_for_one_library(tmp_path, monkeypatch):
    assert not run("size", DEMO).err
    code = sum(row["stored_bytes"] for row in rows("size", DEMO) if row["count"])
    path = save(tmp_path, hosts.wheel({"a.so": DEMO.read_bytes(), "b.so": DEMO.read_bytes()}), "demo.whl")
    monkeypatch.setattr(size_module, "_NEAR_LINK_LIMIT", code + 1)
    assert not run("size", path).err
    monkeypatch.setattr(size_module, "_NEAR_LINK_LIMIT", code)
    result = run("size", path)
    assert result.code == 0 and "a.so" in result.err and "2 GiB" in result.err


HEADER = """
namespace ns { template <class T, int N> __global__ void fill(T* p) { p[N] = N; } }
template __global__ void ns::fill<int, 1>(int*);
namespace { __global__ void hidden(int* p) { *p *= 3; } }
static __global__ void varies(int* p) { *p = UNIT; }
"""


@pytest.mark.parametrize(
    ("build", "targets"), [(compile.cuda_object, ("sm_80", "sm_90")), (compile.hip_object, ("gfx90a", "gfx942"))]
)
def test_duplicates_and_templates_in_compiled_code(tmp_path, build, targets):
    def unit(number):
        own = f"void* keep{number}[] = {{(void*)hidden, (void*)varies, (void*)ns::fill<float, {number}>}};"
        return build(tmp_path / f"u{number}.o", *targets, source=HEADER + own, flags=[f"-DUNIT={number + 100}"])

    library = compile.library(tmp_path / "lib.so", *map(unit, range(3)))
    assert_adds_up(library, library.stat().st_size)
    code = {(row["name"], row["target"]): row["code_bytes"] for row in rows("kernels", library)}
    wasted = [row for row in rows("size", library, "--by", "duplicate") if row["count"]]
    assert sorted(("hidden" in row["name"], "fillIiLi1" in row["name"], row["target"]) for row in wasted) == [
        (hidden, not hidden, target) for hidden in (False, True) for target in targets
    ]
    assert all((row["count"], row["stored_bytes"]) == (2, 2 * code[row["name"], row["target"]]) for row in wasted)
    templates = {name: row["count"] for name, row in by_name(library, "template").items() if row["count"]}
    assert templates == {"ns::fill": 12, "{anonymous}::hidden": 6, "varies": 6}


def test_two_libraries_do_not_duplicate_each_other(tmp_path):
    path = save(tmp_path, hosts.wheel({"a.so": DEMO.read_bytes(), "b.so": DEMO.read_bytes()}), "demo.whl")
    assert not any(pick(rows("size", path, "--by", "duplicate"), "count"))
