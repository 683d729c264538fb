"""Pruning objects, static libraries, wheels and folders."""

import json
import os
import random
import re
import stat
import subprocess
import sys
import zipfile

import pytest

import gpubin
from gpubin.archives.zip import write as zip_write
from tests.support import compile, corpus, tools, wrappers
from tests.support.builders import cuda, hosts
from tests.support.cli import SAMPLES, pick, rows, run, save
from tests.support.oracles import cuobjdump
from tests.support.pruning import assert_record_holds, prune, record_hash, without_history

NAMES = ("first", "a_name_too_long_for_the_header", "third")
INFO = "demo-1.0.dist-info"
WHEEL = "demo-1.0-py3-none-any.whl"


def fatbin(*sms):
    """Noise does not compress, so that pruning saves more than a receipt costs."""
    return cuda.fatbin(
        *(cuda.entry(cuda.cubin(sm, [cuda.Function(code=random.Random(sm).randbytes(1024))]), sm) for sm in sms)
    )


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    folder, targets = tmp_path_factory.mktemp("objects"), ("sm_80", "sm_90", "compute_90")
    return [compile.cuda_object(folder / f"{name}.o", *targets, source=compile.kernels(name)) for name in NAMES]


def cubins(path):
    folder = path.with_name(f"{path.name}.d")
    folder.mkdir()
    return [(each.target, each.path.read_bytes()) for each in cuobjdump.objects(path, folder)]


def by_nvprune(path, out):
    tools.output(tools.nvprune(), "-gencode", "arch=compute_80,code=sm_80", path, "-o", out)
    return cubins(out)


def linked(out, *inputs):
    """Members of an archive are found through its index, by the names that are asked for."""
    nvcc = tools.nvcc()
    wanted = [f"-Xlinker=-u,{name}" for name in NAMES]
    tools.output(nvcc, "-shared", "--no-device-link", f"-L{nvcc.parents[1]}/lib", *wanted, *inputs, "-o", out)
    return [[target for target, _ in images] for images in wrappers.in_memory(out)]


def index(path):
    listing = tools.output(tools.llvm_tool("llvm-nm"), "--print-armap", path)
    return re.findall(r"^(\S+) in (\S+)$", listing, re.M)


def test_objects_agree_with_nvprune_and_link(objects, tmp_path):
    # A partial link has several containers in one section, and relocations with addends.
    tools.output(tools.need("ld"), "-r", *objects[1:], "-o", tmp_path / "merged.o")
    for old in (objects[0], tmp_path / "merged.o"):
        new = tmp_path / f"new-{old.name}"
        prune(old, new, "--for", "a100")
        assert new.stat().st_size < old.stat().st_size
        if old == objects[0]:
            assert cubins(new) == by_nvprune(old, tmp_path / "theirs.o")
    assert linked(tmp_path / "lib.so", *tmp_path.glob("new-*.o")) == [["sm_80"]] * 3


@pytest.mark.parametrize("style", ["gnu", "gnu64", "bsd", "coff"])
def test_archives_agree_with_nvprune_and_link(objects, tmp_path, monkeypatch, style):
    plain, old, new = (tmp_path / f"{name}.a" for name in ("plain", "old", "new"))
    tools.output(tools.need("ar"), "rcs", plain, *objects)
    if style == "gnu64":
        monkeypatch.setenv("SYM64_THRESHOLD", "0")
    odd = save(tmp_path, b"odd", "notes.txt")
    tools.output(tools.llvm_tool("llvm-ar"), "rcs", f"--format={style.removesuffix('64')}", old, *objects, odd)
    assert (b"/SYM64/" in old.read_bytes()[:20]) == (style == "gnu64")
    prune(old, new, "--for", "a100")
    assert new.stat().st_size < old.stat().st_size
    assert index(new) == index(old) != []
    (tmp_path / "out").mkdir()
    tools.output(tools.llvm_tool("llvm-ar"), "x", new, cwd=tmp_path / "out")
    ours = [found for each in objects for found in cubins(tmp_path / "out" / each.name)]
    assert ours == by_nvprune(plain, tmp_path / "theirs.a")
    assert (tmp_path / "out/notes.txt").read_bytes() == b"odd"
    if style.startswith("gnu"):
        assert linked(tmp_path / "lib.so", new) == [["sm_80"]] * 3
    else:
        asked = [f"--undefined={name}" for name in NAMES]
        tools.output(tools.llvm_tool("ld.lld"), "-shared", *asked, new, "-o", tmp_path / "lib.so")
        assert [len(images) for images in wrappers.in_file(tmp_path / "lib.so")] == [1] * 3


def test_the_device_runtime_agrees_with_nvprune(tmp_path):
    old = corpus.unpack("cuda_runtime-13.5.37-py3-none-manylinux")
    prune(old, tmp_path / "new.a", "--for", "a100")
    assert cubins(tmp_path / "new.a") == by_nvprune(old, tmp_path / "theirs.a")
    assert index(tmp_path / "new.a") == index(old)


def test_relocatable_code_still_device_links(tmp_path):
    sources = {
        "caller": 'extern __device__ int seven(); extern "C" __global__ void caller(int* p) { *p = seven(); }',
        "callee": "__device__ int seven() { return 7; }",
    }
    for name, source in sources.items():
        old = compile.cuda_object(tmp_path / f"{name}.o", "sm_80", "sm_90", source=source, flags=["-rdc=true"])
        prune(old, tmp_path / f"new-{name}.o", "--for", "a100")
    for prefix in ("", "new-"):
        inputs = [f"{prefix}{name}.o" for name in sources]
        link = (tools.nvcc(), "-dlink", "-cubin", "-arch=sm_80", "-cudadevrt=none")
        tools.output(*link, *inputs, "-o", f"{prefix}linked.cubin", cwd=tmp_path)
    before, after = (
        pick(rows("kernels", tmp_path / f"{prefix}linked.cubin"), "name", "code_bytes") for prefix in ("", "new-")
    )
    assert before == after != []


def test_a_windows_library_still_links(tmp_path):
    old, new = tmp_path / "old.lib", tmp_path / "new.lib"
    tools.output(tools.llvm_tool("llvm-lib"), f"/out:{old}", SAMPLES / "amd/win22.obj")
    target = rows("list", old)[0]["target"]
    assert prune(old, new, "--keep", target)["rows"]
    assert index(new) == index(old) != []
    flags = ("/dll", "/noentry", "/nodefaultlib", "/force:unresolved", "/machine:x64", f"/include:{index(old)[0][0]}")
    tools.output(tools.llvm_tool("lld-link"), *flags, new, f"/out:{tmp_path}/new.dll")
    assert pick(rows("list", tmp_path / "new.dll"), "target") == [target]


def make_wheel(folder, endings=("\n",), zip64=False):
    members = {
        "demo/__init__.py": b"ANSWER = 42\n",
        "demo/kernels, é.fatbin": fatbin(75, 80, 90),
        "demo/stored.fatbin": fatbin(80, 90),
        "demo/untouched.fatbin": fatbin(80),
        "demo/inner.zip": hosts.zipped({"lib.a": hosts.ar({"k.fatbin": fatbin(80, 90)})}),
        "demo/_vendor/other-1.dist-info/RECORD": b"other.py,,\n",
        f"{INFO}/METADATA": b"Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n",
        f"{INFO}/WHEEL": b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    lines = [f'"{name}",{record_hash(data)},{len(data)}' for name, data in members.items()] + [f"{INFO}/RECORD,,"]
    members[f"{INFO}/RECORD"] = "".join(line + endings[n % len(endings)] for n, line in enumerate(lines)).encode()
    with zipfile.ZipFile(folder / WHEEL, "w") as wheel:
        wheel.mkdir("demo")
        for number, (name, data) in enumerate(members.items()):
            info = zipfile.ZipInfo(name, (2001 + number, 2, 3, 4, 5, 6))
            info.external_attr = (0o100755 if "fatbin" in name else 0o100644) << 16
            info.compress_type = zipfile.ZIP_STORED if "stored" in name else zipfile.ZIP_DEFLATED
            with wheel.open(info, "w", force_zip64=zip64) as member:
                member.write(data)
    return folder / WHEEL


@pytest.mark.parametrize(("endings", "zip64"), [(["\n"], False), (["\r\n"], True), (["\n", "\r\n"], False)])
def test_a_wheel_changes_only_where_it_must(tmp_path, endings, zip64):
    old, new = make_wheel(tmp_path, endings, zip64), tmp_path / "dist" / WHEEL
    prune(old, f"{tmp_path}/dist/", "--for", "a100")
    assert_record_holds(new)
    assert pick(rows("list", new), "target") == ["sm_80"] * 4
    with zipfile.ZipFile(old) as before, zipfile.ZipFile(new) as after:
        note = f"{INFO}/gpubin-prune.json"
        assert [name for name in after.namelist() if name != note] == before.namelist()
        assert json.loads(after.read(note))["targets"] == ["sm_80"]
        for was in before.infolist():
            now = after.getinfo(was.filename)
            for field in ("external_attr", "create_system", "date_time", "compress_type"):
                assert getattr(now, field) == getattr(was, field)
        changed = {name for name in before.namelist() if before.read(name) != after.read(name)}
        assert changed == {"demo/kernels, é.fatbin", "demo/stored.fatbin", "demo/inner.zip", f"{INFO}/RECORD"}


def test_a_wheel_is_reproducible_and_can_be_pruned_again(tmp_path):
    old = make_wheel(tmp_path)
    prune(old, tmp_path / "direct.whl", "--for", "a100", "--jobs", "1")
    for source in (old, tmp_path / "direct.whl"):
        prune(source, tmp_path / "new.whl", "--for", "a100")
        assert (tmp_path / "new.whl").read_bytes() == (tmp_path / "direct.whl").read_bytes()


def test_pip_installs_a_pruned_wheel(tmp_path):
    prune(make_wheel(tmp_path), f"{tmp_path}/dist/", "--for", "a100")
    site = tmp_path / "site"
    tools.output(sys.executable, "-m", "pip", "install", "--no-index", "--target", site, tmp_path / "dist" / WHEEL)
    assert tools.output(sys.executable, "-c", "import demo; print(demo.ANSWER)", cwd=site) == "42\n"
    assert without_history((site / "demo/stored.fatbin").read_bytes()) == fatbin(80)
    assert os.access(site / "demo/stored.fatbin", os.X_OK)


def test_zip64_is_written_past_four_gigabytes(tmp_path):
    """The large member is a hole in a sparse file."""
    huge, small = zipfile.ZipInfo("huge"), zipfile.ZipInfo("small")
    huge.CRC, huge.file_size, huge.compress_size = 0, 5 << 30, 5 << 30
    small, source = zip_write.compress(small, [b"after"])
    source.close()
    hole = object()
    with open(tmp_path / "big.zip", "wb") as file:
        for piece in zip_write.write([(huge, hole), (small, b"after")]):
            file.seek(huge.file_size, os.SEEK_CUR) if piece is hole else file.write(piece)
    with zipfile.ZipFile(tmp_path / "big.zip") as archive:
        assert (archive.getinfo("huge").file_size, archive.read("small")) == (5 << 30, b"after")
    assert subprocess.check_output([tools.need("unzip"), "-p", tmp_path / "big.zip", "small"]) == b"after"
    (tmp_path / "big.zip").unlink()


def test_zip64_is_written_for_many_members(tmp_path):
    info = zipfile.ZipInfo("empty")
    info.CRC = 0
    path = save(tmp_path, b"".join(zip_write.write([(info, b"")] * 66_000)))
    assert "number of entries: 66000" in tools.output(tools.need("unzip"), "-Zh", path)


def test_a_folder_is_copied_with_its_links_and_modes(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    library = save(old, fatbin(80, 90), "lib/k.so.1")
    library.chmod(0o750)
    outside = save(tmp_path, fatbin(80, 90), "outside.fatbin")
    save(old, b"text", ".hidden/notes.txt")
    make_wheel(old)
    (old / "empty").mkdir(0o700)
    os.link(library, old / "hard.so")
    links = {"lib/k.so": "k.so.1", "lib64": "lib", "away": str(outside), "dangling": "nowhere"}
    for name, target in links.items():
        (old / name).symlink_to(target)
    prune(old, new, "--for", "a100")

    def modes(root):
        return {path.relative_to(root): stat.filemode(path.lstat().st_mode) for path in root.rglob("*")}

    assert {path: mode for path, mode in modes(new).items() if path.name != "gpubin-prune.json"} == modes(old)
    assert {name: os.readlink(new / name) for name in links} == links
    assert without_history((new / "lib/k.so").read_bytes()) == fatbin(80) and (new / "hard.so").samefile(
        new / "lib/k.so.1"
    )
    assert library.read_bytes() == outside.read_bytes() == fatbin(80, 90)
    assert (new / ".hidden/notes.txt").read_bytes() == b"text"
    assert_record_holds(new / WHEEL)

    save(tmp_path, b"mine", "dist/old/precious")
    assert run("prune", old, "--for", "a100", "-o", tmp_path / "dist").code != 0
    assert os.listdir(tmp_path / "dist/old") == ["precious"]


def test_a_folder_may_hold_archives_that_are_not_read(tmp_path):
    save(tmp_path, cuda.library(80, 90), "in/lib.so")
    other = save(tmp_path, b"7z\xbc\xaf\x27\x1c" + bytes(99), "in/data.7z")
    assert [row.kept for row in gpubin.prune(tmp_path / "in", tmp_path / "out", gpu="h100").rows] == [("sm_90",)]
    assert (tmp_path / "out/data.7z").read_bytes() == other.read_bytes()
