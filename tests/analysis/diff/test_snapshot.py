"""Snapshots: the same bytes anywhere, the same rows as their source, and clear errors."""

import gzip
import json

import msgspec
import pytest

from gpubin.analysis.snapshot import file
from gpubin.io.limits import Limits
from tests.support import ROOT, corpus
from tests.support.builders import cuda, hosts
from tests.support.cli import SAMPLES, run, save

DEMO = SAMPLES.parents[1] / "examples/libdemo.so"
# Written by the first release. It is never made again: every later release must read it.
STORED = ROOT / "tests/stored/libdemo.v1.json"


def snapshot(source, out, *flags, code=0):
    result = run("snapshot", source, "-o", out, *flags)
    assert result.code == code, result.err
    return out


def compared(old, new):
    result = run("diff", old, new, "--format", "json")
    assert result.code == 0, result.err
    document = json.loads(result.out)
    return document | document["summary"]


def contains(loaded, stored):
    """A later release may add fields, but not lose or move one."""
    if isinstance(stored, dict):
        return all(key == "version" or contains(loaded[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(loaded) >= len(stored) and all(map(contains, loaded, stored))
    return loaded == stored


def test_version_1_loads_whole():
    stored = json.loads(STORED.read_text())
    assert stored["version"] == 1 and len(stored["libraries"][0]["targets"]) == 7
    assert contains(json.loads(msgspec.json.encode(file.load(STORED, Limits()))), stored)


def test_version_1_equals_its_source():
    result = compared(STORED, DEMO)
    assert result["rows"] == []
    assert result["kernels"]["identical"] == len(run("kernels", DEMO, "--format", "jsonl").out.splitlines())


@pytest.mark.parametrize("form", ["file", "wheel", "folder", "damaged"])
def test_the_bytes_do_not_depend_on_the_place_or_the_threads(tmp_path, form):
    members = {"p/lib.so": DEMO.read_bytes(), "p/k.a": (SAMPLES / "amd/libmixed22.a").read_bytes()}
    files = {
        "file": {"input": DEMO.read_bytes()},
        "wheel": {"input": hosts.wheel(members)},
        "folder": {f"input/{name}": data for name, data in members.items()},
        "damaged": {"input": (SAMPLES / "cuda/concat_size.fatbin").read_bytes()[:-900]},
    }[form]
    made = set()
    for jobs, place in enumerate([tmp_path / "one", tmp_path / "other/deeper"], 1):
        for name in sorted(files, reverse=jobs == 2):
            save(place, files[name], name)
        out = snapshot(place / "input", place / f"{jobs}.json", "--jobs", jobs, code=3 * (form == "damaged"))
        made.add(out.read_bytes())
    assert len(made) == 1 and tmp_path.name.encode() not in made.pop()


@pytest.mark.parametrize(
    "packages",
    [
        ("jax_rocm7_plugin", "jax_rocm10_plugin"),
        ("nvjpeg_cu11-11.9.0.86-py3-none-manylinux", "nvjpeg-13.2.3.58-py3-none-win"),
    ],
)
def test_a_snapshot_gives_the_rows_of_its_source(tmp_path, packages):
    old, new = map(corpus.fetch, packages)
    before, after = snapshot(old, tmp_path / "old"), snapshot(new, tmp_path / "new")
    expected = compared(old, new)
    assert expected["kernels"]["changed"]
    assert compared(before, new) == compared(before, after) == expected
    assert before.stat().st_size < old.stat().st_size / 5


def test_a_large_snapshot_is_gzipped_without_a_date(tmp_path):
    source = save(tmp_path, cuda.cubin(80, [cuda.Function(f"k{number}" + "x" * 2000) for number in range(600)]))
    out = snapshot(source, tmp_path / "big")
    assert out.read_bytes()[:8] == b"\x1f\x8b\x08\0\0\0\0\0"
    assert compared(out, source)["kernels"]["identical"] == 600


def test_awkward_names_survive(tmp_path):
    names = ['a:{"name":', 'b],["x",[[', "c:[", "d\\", "e\nf", "é", b"\xff\xfe"]
    source = save(tmp_path, cuda.cubin(80, [cuda.Function(name) for name in names]))
    result = compared(snapshot(source, tmp_path / "out"), source)
    assert (result["rows"], result["kernels"]["identical"]) == ([], len(names))


RESAVED = {
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "byte-order mark": lambda data: b"\xef\xbb\xbf" + data,
    "utf-16": lambda data: data.decode().encode("utf-16"),
    "formatted": lambda data: json.dumps(json.loads(data), indent=4, sort_keys=True).encode(),
    "keys reversed": lambda data: json.dumps(dict(reversed(json.loads(data).items()))).encode(),
    "gzipped": gzip.compress,
}


@pytest.mark.parametrize("how", RESAVED)
def test_a_snapshot_saved_again_reads_the_same(tmp_path, how):
    assert compared(save(tmp_path, RESAVED[how](STORED.read_bytes())), DEMO) == compared(STORED, DEMO)


DAMAGE = {
    "empty": lambda data: b"",
    "cut at the start": lambda data: data[:12],
    "cut in half": lambda data: data[: len(data) // 2],
    "cut gzip": lambda data: gzip.compress(data)[:-20],
    "merge conflict": lambda data: b"<<<<<<< HEAD\n" + data,
    "pointer": lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    "field missing": lambda data: data.replace(b'"libraries"', b'"librarie"'),
    "wrong type": lambda data: data.replace(b'"version":1', b'"version":"1"'),
    "no such version": lambda data: data.replace(b'"version":1', b'"version":0'),
    "no such verdict": lambda data: data.replace(b'"native"', b'"nativ"'),
    "unlisted target": lambda data: data.replace(b'[["sm_80"', b'[["sm_8"'),
    "size out of range": lambda data: data.replace(b'"stored_bytes":', b'"stored_bytes":' + b"9" * 400),
}


@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_snapshot_is_refused(tmp_path, how):
    path = save(tmp_path, DAMAGE[how](STORED.read_bytes()), "base.json")
    for sides in ((path, DEMO), (DEMO, path)):
        result = run("diff", *sides)
        assert (result.code, result.out) == (2, "")
        assert "base.json" in result.err and "damaged" in result.err


def test_a_newer_snapshot_asks_for_an_upgrade(tmp_path):
    result = run("diff", save(tmp_path, b'{"format":"gpubin-snapshot","version":999,"libraries":7}'), DEMO)
    assert result.code == 2 and "version 999" in result.err and "upgrade" in result.err


def test_the_input_is_never_overwritten(tmp_path):
    path = save(tmp_path, DEMO.read_bytes())
    assert run("snapshot", path, "-o", path).code == 2
    assert path.read_bytes() == DEMO.read_bytes()


def test_a_snapshot_is_not_taken_for_a_build(tmp_path):
    assert run("snapshot", DEMO, "-o", tmp_path / "one").code == 0
    result = run("snapshot", tmp_path / "one", "-o", tmp_path / "two")
    assert (result.code, "already a snapshot" in result.err, (tmp_path / "two").exists()) == (2, True, False)


@pytest.mark.parametrize("version", [2, 3])
def test_a_later_version_loads_whole_and_equals_its_source(version):
    path = ROOT / f"tests/stored/libdemo.v{version}.json"
    stored, loaded = json.loads(path.read_text()), json.loads(msgspec.json.encode(file.load(path, Limits())))
    # The library has no relocatable code, which version 2 listed apart.
    assert stored["version"] == version and not stored["libraries"][0].pop("unlinked", None)
    assert contains(loaded, stored)
    assert compared(path, DEMO)["rows"] == []


def test_a_kernel_in_containers_that_are_not_listed_is_damage(tmp_path):
    data = (ROOT / "tests/stored/libdemo.v3.json").read_bytes().replace(b"]],0]", b"]],7]")
    result = run("diff", save(tmp_path, data, "base.json"), DEMO)
    assert result.code == 2 and "containers that it does not have" in result.err
