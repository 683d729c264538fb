"""`gpubin extract`: what it writes, where, and what it leaves alone."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.builders import amd, cuda, hosts, images
from tests.support.builders.cuda import Function, entry, fatbin
from tests.support.cli import pick, rows, run, save

AMD_TARGETS = ["gfx942:sramecc+:xnack+", "gfx942:sramecc-:xnack+"]
NAMED = cuda.cubin(90, [Function("_Z5scalePf")])
LIBRARY = hosts.elf(
    {
        ".nv_fatbin": fatbin(entry(codec="lz4"), entry(NAMED, 90, "zstd"), entry(codec="zstd", kind=cuda.PTX)),
        ".hip_fatbin": amd.ccob(amd.bundle(*AMD_TARGETS)),
    }
)
OBJECTS = [cuda.cubin(), NAMED, cuda.ptx(), *map(amd.code_object, AMD_TARGETS)]


def tree(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def wheel(tmp_path):
    return save(tmp_path, hosts.wheel({"demo/libk.so": LIBRARY}), "demo.whl")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "deep/down/out"


def test_objects_are_decoded_and_named_for_their_origin(wheel, out):
    written = rows("extract", wheel, "-o", out)
    assert pick(written, "id", "member", "target") == pick(rows("list", wheel), "id", "member", "target")
    assert [Path(row["path"]).read_bytes() for row in written] == OBJECTS
    assert len(tree(out)) == len(OBJECTS)
    for row in written:
        name = str(Path(row["path"]).relative_to(out))
        assert "libk" in name and row["target"].split(":")[0] in name
        assert not set(name) & set(':*?"<>|'), "Windows refuses these"
    assert [Path(row["path"]).suffix for row in written[:3]] == [".cubin", ".cubin", ".ptx"]


@pytest.mark.parametrize(
    ("flags", "kept"),
    [([], range(5)), (["--target", "sm_90"], [1]), (["--kind", "amdgpu"], [3, 4]), (["--name", "scale*"], [1])],
    ids=str,
)
def test_names_do_not_depend_on_filters_or_jobs(flags, kept, wheel, tmp_path):
    rows("extract", wheel, "-o", tmp_path / "all", "--jobs", "1")
    rows("extract", wheel, "-o", tmp_path / "some", "--jobs", "4", *flags)
    wanted = [OBJECTS[index] for index in kept]
    assert tree(tmp_path / "some") == {name: data for name, data in tree(tmp_path / "all").items() if data in wanted}


def test_one_object_by_id(wheel, out):
    rows("extract", wheel, "-o", out, "--id", rows("list", wheel)[3]["id"])
    assert list(tree(out).values()) == [OBJECTS[3]]


def test_equal_names_do_not_collide(tmp_path, out):
    archive = hosts.ar([("k.o", cuda.library(80)), ("k.o", cuda.library(80)), ("K.o", cuda.library(80))])
    rows("extract", save(tmp_path, archive, "a/lib.a"), save(tmp_path, archive, "b/lib.a"), "-o", out)
    assert len({name.lower() for name in tree(out)}) == 6


def test_nothing_is_overwritten_without_force(wheel, out):
    first = Path(rows("extract", wheel, "-o", out)[0]["path"])
    first.write_bytes(b"edited")
    result = run("extract", wheel, "-o", out)
    assert (result.code, first.read_bytes()) == (2, b"edited")
    assert "--force" in result.err
    rows("extract", wheel, "-o", out, "--force")
    assert sorted(tree(out).values()) == sorted(OBJECTS)


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
@pytest.mark.parametrize("flags", [[], ["--force"]])
def test_a_link_in_the_output_folder_is_not_written_through(flags, wheel, out, tmp_path):
    first = Path(rows("extract", wheel, "-o", out, "--target", "sm_80")[0]["path"])
    first.unlink()
    first.symlink_to(tmp_path / "elsewhere")
    assert run("extract", wheel, "-o", out, *flags).code == (0 if flags else 2)
    assert not (tmp_path / "elsewhere").exists()


def test_an_output_path_that_is_a_file_is_refused(wheel):
    before = wheel.read_bytes()
    assert run("extract", wheel, "-o", wheel, "--force").code == 2
    assert wheel.read_bytes() == before


def test_extracting_into_the_input_folder_ends(tmp_path):
    save(tmp_path, LIBRARY, "a.so")
    assert len(rows("extract", tmp_path, "-o", tmp_path / "z")) == len(OBJECTS)


def test_no_name_from_the_input_escapes_the_output_folder(tmp_path, out):
    names = ["../../up.so", f"{tmp_path}/absolute.so", "..\\..\\back.so", "C:/drive.so", "..", "x" * 400, "é" * 300]
    members = dict.fromkeys(names, cuda.library(80))
    members["id.co"] = amd.bundle((amd.entry_id("gfx900/../../../id"), amd.BITCODE))
    members["long.co"] = amd.bundle((amd.entry_id("gfx900" + "x" * 400), amd.BITCODE))
    path = save(tmp_path, hosts.zipped(members))
    rows("extract", path, "-o", out)
    assert len(tree(out)) == len(members)
    assert len(tree(tmp_path)) == len(members) + 1


def apart(prelude, *args):
    script = (
        f"import os, resource, signal, sys\nfrom gpubin.cli.main import main\n{prelude}\nsys.exit(main(sys.argv[1:]))"
    )
    return subprocess.run([sys.executable, "-B", "-c", script, *args], capture_output=True, text=True, timeout=60)


@pytest.mark.skipif(os.name != "posix", reason="needs a file size limit")
def test_a_write_that_fails_leaves_no_partial_file(tmp_path, out):
    large = cuda.cubin(90, [Function(code=bytes(1 << 20))])
    path = save(tmp_path, fatbin(entry(), entry(large, 90, "zstd")))
    done = apart("resource.setrlimit(resource.RLIMIT_FSIZE, (65536, 65536))", "extract", path, "-o", out)
    assert done.returncode == 2, done.stderr
    assert str(out) in done.stderr and "Traceback" not in done.stderr
    assert set(tree(out).values()) <= {cuda.cubin()}


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("jobs", ["1", "4"])
def test_ctrl_c_leaves_no_partial_file(jobs, tmp_path, out):
    code = cuda.cubin(80, [Function(code=bytes(1 << 18))])
    path = save(tmp_path, fatbin(*[entry(code, codec="zstd")] * 100))
    # The signal comes when the third file is about to get its name, so a temporary file exists.
    prelude = (
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "calls = iter(range(10**6))\n"
        "sys.addaudithook(lambda event, _: event in ('os.rename', 'os.link') and next(calls) == 2"
        " and os.kill(os.getpid(), signal.SIGINT))"
    )
    done = apart(prelude, "extract", path, "-o", out, "--jobs", jobs)
    assert done.returncode in (130, -2), done.stderr
    assert "Traceback" not in done.stderr
    assert all(name.endswith(".cubin") and data == code for name, data in tree(out).items())
    assert 0 < len(tree(out)) < 100


def test_force_never_replaces_an_input(tmp_path):
    library = save(tmp_path, cuda.library(80), "a.so")
    (row,) = rows("extract", library, "-o", tmp_path / "out")
    with open(row["path"], "wb") as file:
        file.write(cuda.cubin(90))
    result = run("extract", library, row["path"], "-o", tmp_path / "out", "--force")
    assert result.code == 2 and "is an input" in result.err
    assert Path(row["path"]).read_bytes() == cuda.cubin(90)


def test_an_image_that_is_a_folder_lends_its_name(tmp_path):
    for name, data in images.oci([{"a.so": cuda.library(80)}]).items():
        save(tmp_path / "app", data, name)
    assert run("extract", tmp_path / "app", "-o", tmp_path / "out").code == 0
    [written] = os.listdir(tmp_path / "out")
    assert written.startswith("app--a.so.")
