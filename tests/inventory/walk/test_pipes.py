"""Standard input."""

import io
import subprocess
import sys

import pytest

import gpubin
from tests.support.builders import cuda, hosts, packages
from tests.support.builders.raw import noise
from tests.support.cli import pick, report, run, save
from tests.support.scanning import table

LIBRARY = cuda.library(80, 90)
INPUTS = {
    "library": LIBRARY,
    "wheel": hosts.wheel({"a.so": LIBRARY}),
    "tar": packages.tar({"a.so": LIBRARY}),
    "tar.zst": packages.tarball({"a.so": LIBRARY}, "zst"),
    "conda": packages.conda({"a.so": LIBRARY}),
    "deb": packages.deb({"a.so": LIBRARY}),
}


@pytest.fixture
def pipe(monkeypatch):
    return lambda data: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize(
    "line",
    ["summary", "list --sha256", "kernels", "check --gpu=h100,t4", "size", "extract -o out --force", "diff ./old"],
)
def test_a_pipe_gives_the_rows_of_the_file(tmp_path, monkeypatch, pipe, kind, line):
    monkeypatch.chdir(tmp_path)
    save(tmp_path, cuda.library(75), "old")
    save(tmp_path, INPUTS[kind], "-")
    expected = run(*line.split(), "./-", "--format=jsonl")
    (tmp_path / "-").unlink()
    pipe(INPUTS[kind])
    result = run(*line.split(), "-", "--format=jsonl")
    assert result.out
    assert (result.code, result.out) == (expected.code, expected.out.replace("./-", "-"))


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("command", ["snapshot", "report"])
def test_commands_that_write_one_file(tmp_path, pipe, kind, command):
    pipe(INPUTS[kind])
    assert run(command, "-", "-o", tmp_path / "out").code == 0
    assert b"sm_90" in (tmp_path / "out").read_bytes()


@pytest.mark.parametrize("codec", [None, "gz"])
def test_a_piped_snapshot_is_not_taken_for_an_empty_build(tmp_path, pipe, codec):
    path = save(tmp_path, LIBRARY)
    assert run("snapshot", path, "-o", tmp_path / "old.json").code == 0
    pipe(packages.packed((tmp_path / "old.json").read_bytes(), codec))
    result = run("diff", "-", path)
    assert result.code == 2
    assert "must be given as a file" in result.err


def test_a_real_pipe_that_is_cut():
    data = packages.tar({"a.so": LIBRARY, "filler": noise(3 << 20)})[: 2 << 20]
    done = subprocess.run([sys.executable, "-m", "gpubin", "list", "-"], input=data, capture_output=True)
    assert done.returncode == 3
    assert b"sm_90" in done.stdout
    assert b"cut short at filler" in done.stderr


def test_it_can_be_read_only_once(pipe):
    pipe(LIBRARY)
    result = run("diff", "-", "-")
    assert result.code == 2
    assert "only one of OLD and NEW" in result.err


def test_an_empty_pipe_does_not_pass(tmp_path, pipe):
    for line in (["check", "--gpu=h100"], ["scan", "-o", tmp_path]):
        pipe(b"")
        result = run(*line, "-")
        assert result.code == 2
        assert "standard input is empty" in result.err


def test_a_stream_that_gives_few_bytes_at_a_time():
    class Trickle(io.BytesIO):
        def read(self, size=-1):
            return super().read(7)

    for data in INPUTS.values():
        with gpubin.open(Trickle(data)) as binary:
            assert [found.target for found in binary.objects()] == ["sm_80", "sm_90"]


def test_scan(tmp_path, pipe):
    for data, scanned in [(packages.tar({"b.so": cuda.library(75)}), 1), (INPUTS["tar"], 1), (INPUTS["tar"], 0)]:
        pipe(data)
        code, [counts], _ = report("scan", "-", "-o", tmp_path, "-j1")
        assert (code, counts["scanned"]) == (0, scanned)
    assert pick(table(tmp_path, "inputs"), "file", "path", "targets") == [("-", "-", ["sm_80", "sm_90"])]
    assert not list(tmp_path.rglob("-"))
    assert run("scan", "-", "--list", "-", "-o", tmp_path).code == 2
