"""Tarballs and single compressed files. GNU tar is the oracle for what an archive unpacks to."""

import os
import subprocess
import sys
import tarfile

import pytest

from tests.support import tools
from tests.support.builders import cuda, hosts, packages
from tests.support.builders.packages import CODECS, Hard, Soft, packed, tar, tarball
from tests.support.builders.raw import noise
from tests.support.cli import pick, report, rows, run, save
from tests.support.unpacked import assert_same_rows

OLD, NEW = cuda.library(75), cuda.library(90)
each_codec = pytest.mark.parametrize("codec", [None, *CODECS])
each_compressor = pytest.mark.parametrize("codec", CODECS)


def found(*paths):
    return pick(rows("list", *paths), "member", "target")


@each_codec
def test_a_tarball_is_known_by_its_contents(tmp_path, codec):
    data = tarball({"./lib/a.so": OLD, "README": b"words", "/lib/b.so": NEW}, codec)
    assert found(save(tmp_path, data)) == [("lib/a.so", "sm_75"), ("lib/b.so", "sm_90")]


@each_compressor
@pytest.mark.parametrize("step", [100, 700])
def test_streams_may_follow_one_another(tmp_path, codec, step):
    plain = tar({"a.so": OLD, "b.so": NEW})
    data = b"".join(packed(plain[start : start + step], codec) for start in range(0, len(plain), step))
    assert found(save(tmp_path, data)) == [("a.so", "sm_75"), ("b.so", "sm_90")]


@pytest.mark.parametrize("compression", [[], ["-z"]])
@pytest.mark.parametrize(
    "flags",
    ["-Hv7", "-Hustar", "-Hgnu -S", "-Holdgnu -S", *(f"-Hpax -S --sparse-version={n}" for n in ("0.0", "0.1", "1.0"))],
)
def test_the_dialects_of_gnu_tar(tmp_path, flags, compression):
    folder = tmp_path / "files"
    save(folder, OLD, f"{'d' * 90}/{'é' * 40}.so" if "v7" not in flags else "a.so")
    with save(folder, b"", "sparse.bin").open("wb") as file:
        for sm in (75, 80, 86, 89, 90, 100):
            file.seek(sm << 14)
            file.write(cuda.fatbin(cuda.entry(sm=sm)))
        file.truncate(2 << 20)
    save(folder, NEW, "z.so")
    tools.output(tools.need("tar"), "-cf", tmp_path / "t", *flags.split(), *compression, "-C", folder, ".")
    assert assert_same_rows(tmp_path / "t", folder) == 8


@pytest.mark.parametrize("dialect", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("codec", [None, "gz"])
@pytest.mark.parametrize(
    "members",
    [
        [("a.so", OLD), ("b.so", Hard("a.so")), ("c.so", Soft("a.so"))],
        [("a.so", OLD), ("./a.so", NEW)],
        [("a.so", OLD), ("a.so", b"words"), ("b.so", NEW)],
        [("a.so", OLD), ("b.so", NEW), ("a.so", Soft("b.so"))],
        [("a.so", OLD), ("b.so", Hard("a.so")), ("a.so", NEW)],
        [("d/" * 150 + "a.so", OLD), ("z.so", Soft("d/" * 150 + "a.so"))],
    ],
    ids=["links", "replaced", "replaced by text", "replaced by a link", "kept by a link", "long names"],
)
def test_links_count_once_and_later_entries_win(tmp_path, members, codec, dialect):
    path = save(tmp_path, packed(tar(members, dialect), codec))
    (tmp_path / "files").mkdir()
    tools.output(tools.need("tar"), "-xf", path, "-C", tmp_path / "files")
    assert assert_same_rows(path, tmp_path / "files")


@each_codec
def test_nested_and_in_a_folder(tmp_path, codec):
    inner = {"p.conda": packages.conda({"a.so": OLD}), "p.deb": packages.deb({"b.so": NEW}, codec)}
    save(tmp_path, hosts.wheel({"more": tarball(inner, codec)}), "x.whl")
    assert found(tmp_path) == [("more!p.conda!a.so", "sm_75"), ("more!p.deb!b.so", "sm_90")]
    assert run("check", tmp_path, "--gpu=h100").code == 1


@each_compressor
def test_a_compressed_library(tmp_path, codec):
    path = save(tmp_path, packed(OLD, codec), f"a.so.{codec}")
    save(tmp_path, packed(b"words", codec), f"notes.{codec}")
    save(tmp_path, packed(b"", codec), f"empty.{codec}")
    assert found(path) == found(tmp_path) == [("a.so", "sm_75")]


@each_compressor
def test_a_cut_compressed_library_does_not_pass_in_a_folder(tmp_path, codec):
    path = save(tmp_path, packed(OLD, codec)[:-20], f"a.so.{codec}")
    code, _, problems = report("list", tmp_path)
    assert (code, pick(problems, "file", "kind")) == (3, [(str(path), "damaged")])


@each_codec
@pytest.mark.parametrize("wrap", [tarball, packages.deb])
def test_a_cut_stream_is_located_and_the_rest_is_printed(tmp_path, codec, wrap):
    data = wrap({"a.so": OLD, "filler": noise(1_500_000), "b.so": NEW}, codec)
    path = save(tmp_path, data[:-200_000])
    for given in (path, tmp_path):
        code, listed, problems = report("list", given)
        assert (code, pick(listed, "member")) == (3, ["a.so"])
        assert set(pick(problems, "file", "kind")) == {(str(path), "damaged")}
        assert any(problem["offset"] for problem in problems)


def test_a_cut_conda_package_keeps_its_first_files(tmp_path):
    data = packages.conda({"a.so": OLD, "filler": noise(1_500_000), "b.so": NEW})
    code, listed, _ = report("list", save(tmp_path, data[:-200_000]))
    assert (code, pick(listed, "member")) == (3, ["a.so"])


@each_codec
def test_no_cut_passes_for_a_whole_tarball(tmp_path, codec):
    data = tarball({"a.so": OLD, "b.so": NEW}, codec)
    for length in range(8 if codec else 512, len(data) - (0 if codec else 1024), 13 if codec else 128):
        assert report("list", save(tmp_path, data[:length], f"t.tar.{codec}"))[0] == 3, length


@each_compressor
@pytest.mark.parametrize("shape", ["tarball", "deb", "conda", "file"])
def test_expansion_is_limited(tmp_path, codec, shape):
    members = {"a.so": OLD, "zeros": bytes(6 << 20)}
    make = {
        "tarball": lambda: tarball(members, codec),
        "deb": lambda: packages.deb(members, codec),
        "conda": lambda: packages.conda(members),
        "file": lambda: packed(OLD + members["zeros"], codec),
    }
    path = save(tmp_path, make[shape]())
    code, listed, problems = report("list", path, "--max-input-bytes=3MiB", "--max-ratio=2")
    assert (code, set(pick(problems, "kind"))) == (3, {"limit"})
    assert len(listed) == (shape != "file")
    assert len(rows("list", path)) == 1


@each_compressor
@pytest.mark.parametrize("wrap", [packed, lambda data, codec: tarball({"m": data}, codec)], ids=["file", "tarball"])
def test_nesting_is_limited(tmp_path, codec, wrap):
    path = save(tmp_path, wrap(wrap(wrap(OLD, codec), codec), codec))
    code, listed, problems = report("list", path, "--max-depth=2")
    assert (code, listed, pick(problems, "kind")) == (3, [], ["limit"])
    assert len(rows("list", path, "--max-depth=3")) == 1


@each_codec
def test_no_name_or_link_chooses_a_path(tmp_path, codec):
    outside = save(tmp_path, NEW, "outside/secret.so")
    members = [
        ("link", Soft(str(outside.parent))),
        ("read.so", Soft(str(outside))),
        ("hard.so", Hard(str(outside))),
        *((name, OLD) for name in ("link/a.so", "../../b.so", f"{outside.parent}/c.so", "..\\..\\d.so")),
    ]
    path, output = save(tmp_path, tarball(members, codec)), tmp_path / "x/y/out"
    assert set(pick(rows("extract", path, "-o", output), "target")) == {"sm_75"}
    others = {each for each in tmp_path.rglob("*") if each.is_file() and output not in each.parents}
    assert others == {outside, path}
    assert not any(each.is_symlink() for each in tmp_path.rglob("*"))


@pytest.mark.parametrize("count", [4_000, pytest.param(200_000, marks=pytest.mark.large)])
def test_many_members_need_few_descriptors_and_little_memory(tmp_path, count):
    members = ((f"d{n % 50}/f{n}", b"words" if n % 20 else OLD) for n in range(count))
    path = save(tmp_path, packed(tar(members, tarfile.USTAR_FORMAT), "zst"))
    script = (
        "import gpubin, resource, sys\n"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))\n"
        "with gpubin.open(sys.argv[1]) as binary:\n"
        "    print(len(list(binary.kernels())), len(binary.problems))\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    done = subprocess.run([sys.executable, "-c", script, os.fspath(path)], capture_output=True, text=True, check=True)
    objects, problems, kilobytes = map(int, done.stdout.split())
    assert (objects, problems) == (count // 20, 0)
    assert kilobytes < 400_000
