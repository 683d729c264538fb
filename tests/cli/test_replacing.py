"""An output replaces only an earlier output of its kind, unless it is forced, and never an input."""

import gzip
import shutil
from pathlib import Path

import numpy as np
import pytest

import gpubin
from gpubin.errors import OutputError, UsageError
from gpubin.inventory.inventory import Inventory
from tests.support import ROOT, building
from tests.support.builders import cuda
from tests.support.cli import run, save

STORED = ROOT / "tests/stored"
LIBRARY = cuda.library(90)
HIP = "build k.hip --no-cache --arch gfx942 -o out"
# Each command, and the file that it writes.
COMMANDS = {
    "snapshot": ("snapshot a.so -o b.so", "b.so"),
    "report": ("report a.so -o b.so", "b.so"),
    "gate": ("gate --update", "b.so"),
    "manifest": ("manifest pins k.fatbin", "pins/d4r-kernels.txt"),
    "hsaco": (HIP, "out/gfx942/k.hsaco"),
    "cubin": ("build k.hip --no-cache --arch sm_90 -o out", "out/sm_90/k.cubin"),
    "ptx": ("build k.hip --no-cache --arch compute_90 -o out", "out/compute_90/k.ptx"),
    "bundle": (f"{HIP} --bundle b.so", "b.so"),
    "ccob": (f"{HIP} --bundle b.so --compress", "b.so"),
    "fatbin": ("build k.hip --no-cache --arch sm_90 -o out --bundle b.so", "b.so"),
    "array": ("run f.py:f y=out:f32:2 -o out", "out/y.npy"),
    "results": ("run f.py:f y=out:f32:2 --save b.so", "b.so"),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path, LIBRARY, "a.so")
    save(tmp_path, b"", "pins/k.hsaco")
    save(tmp_path, cuda.fatbin(cuda.entry(cuda.ptx(body=".visible .entry k() { ret; }"), kind=1)), "k.fatbin")
    Path("gpubin.toml").write_text('paths = ["a.so"]\nbaseline = "b.so"\n')
    Path("k.hip").write_text(building.source(before='#include "k.h"'))
    Path("k.h").write_text("// a header\n")
    Path("f.py").write_text("def f(y): y[:] = 1")
    return tmp_path


def command(words, *more):
    vendor = "gfx" if "gfx" in words else "sm"
    compiler = ["--compiler", building.Project(Path.cwd()).wrapper(vendor)] if words.startswith("build") else []
    return run(*words.split(), *more, *compiler, *(["--", *building.FREESTANDING] if vendor == "gfx" else []))


@pytest.mark.parametrize(("words", "output"), COMMANDS.values(), ids=COMMANDS)
def test_a_library_is_kept_unless_forced_and_an_earlier_output_is_replaced(folder, words, output):
    path = save(folder, LIBRARY, output)
    result = command(words)
    [line] = result.err.splitlines()
    assert (result.code, path.read_bytes()) == (2, LIBRARY)
    assert f"{output} exists and is not an earlier" in line and "--force" in line
    assert not Path("log").exists() or not Path("log").read_text(), "a compiler ran"

    assert command(words, "--force").code == 0
    assert path.read_bytes() != LIBRARY
    before = path.stat().st_ino
    assert command(words).code == 0
    assert path.stat().st_ino != before


@pytest.mark.parametrize("name", ["snapshot", "report", "gate", "manifest"])
@pytest.mark.parametrize(
    "old",
    [
        bytes(1 << 16) + b"a disk image",
        b"<!doctype html><title>Home</title>",
        b'{"name": "settings"}',
        b'# Notes\n#\n# It has "format": "gpubin-snapshot".\n',
        gzip.compress(b"words" * 99)[:-9],
    ],
    ids=["zeros", "page", "json", "notes", "cut gzip"],
)
def test_files_that_resemble_an_output_are_kept(folder, name, old):
    words, output = COMMANDS[name]
    path = save(folder, old, output)
    assert (command(words).code, path.read_bytes()) == (2, old)


V2 = (STORED / "libdemo.v2.json").read_bytes()


@pytest.mark.parametrize(
    ("name", "old"),
    [
        ("snapshot", (STORED / "libdemo.v1.json").read_bytes()),
        ("snapshot", V2),
        ("snapshot", gzip.compress(V2)[:-9]),
        ("snapshot", b"<<<<<<< HEAD\n" + V2),
        ("snapshot", V2.replace(b"{", b"{" + b" " * 3_000 + b'"padding":"' + b"x" * 3_000 + b'",', 1)),
        ("results", (STORED / "results.v1.npz").read_bytes()),
        ("manifest", b"# from d4r's tool\nk 0123456789abcdef\n"),
        ("manifest", b"# gpubin-manifest version 1\n<<<<<<< HEAD\n"),
    ],
    ids=range(8),
)
def test_older_and_damaged_outputs_are_replaced(folder, name, old):
    words, output = COMMANDS[name]
    path = save(folder, old, output)
    assert command(words).code == 0
    assert path.read_bytes() != old


@pytest.mark.parametrize(
    ("words", "kept"),
    [
        ("snapshot a.so -o a.so", "a.so"),
        ("report . -o a.so", "a.so"),
        ("gate --update b.so", "b.so"),
        ("manifest pins k.fatbin pins/d4r-kernels.txt", "pins/d4r-kernels.txt"),
        (f"{HIP} --bundle k.h", "k.h"),
        ("run f.py:f y=out:f32:2 --save f.py", "f.py"),
    ],
)
def test_force_replaces_no_input(words, kept):
    for copy in ("b.so", "pins/d4r-kernels.txt"):
        shutil.copy("a.so", copy)
    before, result = Path(kept).read_bytes(), command(words, "--force")
    assert (result.code, Path(kept).read_bytes()) == (2, before)
    assert "is an input" in result.err


def test_scan_keeps_a_folder_that_is_named_like_its_own(folder):
    mine = save(folder, b"words", "tables/.unfinished/mine")
    assert (command("scan a.so -o tables").code, mine.read_bytes()) == (2, b"words")


def test_force_does_not_replace_the_file_behind_a_stream():
    with open("a.so", "rb") as file, pytest.raises(UsageError, match="is an input"):
        gpubin.snapshot(file, "a.so", force=True)


def test_the_refusal_comes_before_the_input_is_read(monkeypatch):
    monkeypatch.delattr(Inventory, "parts")
    np.save("b.npy", np.zeros(1))
    with pytest.raises(OutputError, match="not an earlier report"):
        gpubin.report("a.so", "b.npy")
