"""What the cache saves, and how it is kept."""

import itertools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from types import SimpleNamespace

import pytest
import zstandard

import gpubin
from gpubin.inventory.memory.packing import unpack
from gpubin.inventory.walk import walk
from gpubin.io import stamps
from gpubin.io.source import Source
from gpubin.loading import samples
from gpubin.toolchain.cache import store
from tests.support.builders import cuda, hosts, images
from tests.support.caching import AMPERE, HOPPER_ONLY, both_ways, contents, settle
from tests.support.checking import code, library, tree
from tests.support.cli import pick, rows, run, save
from tests.support.environments import package

LARGER = library(*[[code(80, f"k{number}"), code(90, f"k{number}")] for number in range(4)])


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr(samples, "_SAMPLE_BYTES", 100_000)
    monkeypatch.setattr(samples, "MAYBE_EMPTY", 0)


def test_another_gpu_reads_nothing_and_a_changed_package_only_itself(env, touched, small_sample):
    env.install("a", {name: own[0] for name, own in contents().items() if name in ("a/libone.so", "b/libb.so")})
    env.install("large", {"large/__init__.py": "", "large/liblarge.so": LARGER})
    ours = {"libone.so", "libb.so", "liblarge.so", "libsmall.so"}
    assert touched("check", env.prefix, "--gpu=h100")[1] & ours == ours - {"libsmall.so"}
    for question in ("--gpu=h100", "--gpu=a100", "--gpu=t4 --driver=535"):
        opened, read = touched("check", env.prefix, *question.split())
        assert not opened and not read & ours
    env.install("small", {"small/libsmall.so": AMPERE})
    assert touched("check", env.prefix, "--gpu=a100")[0] == {"libsmall.so", "METADATA", "WHEEL", "INSTALLER", "RECORD"}


@pytest.mark.parametrize("question", ["check --gpu=h100", "check --gpu=h100 --verify", "summary"])
@pytest.mark.parametrize("form", ["file", "wheel", "image"])
def test_the_same_question_reads_nothing(form, question, tmp_path, touched, small_sample):
    files = package("k", {"k/lib.so": LARGER, "k/set/k_sm90.fatbin": cuda.fatbin(code(90))})
    layer = {f"opt/lib/python3.11/site-packages/{name}": data for name, data in files.items()}
    data = {"file": LARGER, "wheel": hosts.zipped(files), "image": images.tar(images.oci([layer]))}[form]
    command, *flags = question.split()
    words = command, save(tmp_path, data, "in.whl" if form == "wheel" else "in"), *flags
    assert all(touched(*words))
    assert touched(*words) == (set(), set())


def test_no_cache_neither_reads_nor_writes(tmp_path, folder, touched):
    path = save(tmp_path, AMPERE, "lib.so")
    for command in ("check", "summary"):
        touched(command, path, "--no-cache")
    gpubin.check(path, cache=False)
    assert not folder.exists()
    touched("check", path)
    assert touched("check", path, "--no-cache")[0] == {"lib.so"}


def test_it_is_shown_cleared_and_private(tmp_path, folder):
    path, mask = save(tmp_path, AMPERE, "lib.so"), os.umask(0)
    try:
        both_ways("check", path)
    finally:
        os.umask(mask)
    [entry] = gpubin.cache().rows
    assert pick(rows("cache"), "source", "target") == [(str(path), "files")]
    assert [os.stat(one).st_mode & 0o77 for one in (folder, os.path.dirname(entry.path), entry.path)] == [0, 0, 0]
    assert gpubin.cache(clear=True).removed == 1 and not list(folder.rglob("*.entry"))


def test_the_entries_of_another_user_are_not_used_and_root_makes_none_in_their_home(tmp_path, touched, monkeypatch):
    path, stat = save(tmp_path, AMPERE, "lib.so"), os.stat
    touched("check", path)
    [entry] = gpubin.cache().rows

    def owned(name, **options):
        if str(name) in (entry.path, str(tmp_path)):
            return SimpleNamespace(st_uid=os.geteuid() + 1, st_mode=stat(name).st_mode)
        return SimpleNamespace(st_uid=os.geteuid()) if name == "/" else stat(name, **options)

    with monkeypatch.context() as patch:
        patch.setattr(store, "os", SimpleNamespace(**{**vars(os), "stat": owned}))
        assert touched("check", path)[0] == {"lib.so"}
        gpubin.check(path, cache_dir=tmp_path / ".cache/gpubin")
    assert not (tmp_path / ".cache").exists()


def test_it_is_bounded(tmp_path, monkeypatch):
    paths = [save(tmp_path, AMPERE, f"{name}.so") for name in "abc"]
    both_ways("check", paths[0])
    monkeypatch.setenv("GPUBIN_CACHE_MAX_SIZE", str(gpubin.cache().bytes * 5 // 2))
    for path in paths[1:]:
        both_ways("check", path)
    assert [row.source for row in gpubin.cache().rows] == [str(paths[2]), str(paths[1])]


def test_an_entry_forgets_the_files_that_are_gone(tmp_path):
    folder = tree(tmp_path / "in", {"stays.so": AMPERE, "goes.so": HOPPER_ONLY})
    both_ways("check", folder)
    (folder / "goes.so").unlink()
    both_ways("check", folder)
    [entry] = gpubin.cache().rows
    assert b"stays.so" in (data := zstandard.decompress(store.read_entry(entry.path).code)) and b"goes.so" not in data


@pytest.mark.parametrize("harm", ["cut", "flipped", "empty", "a folder", "other contents"])
def test_a_damaged_entry_costs_only_time(harm, tmp_path):
    question = "check", save(tmp_path, AMPERE, "lib.so"), "--gpu=a100,t4"
    first = both_ways(*question)
    [entry] = gpubin.cache().rows
    with open(entry.path, "r+b") as file:
        if harm in ("cut", "empty"):
            file.truncate(entry.bytes // 2 if harm == "cut" else 0)
        elif harm == "flipped":
            data = file.read()
            file.seek(0)
            file.write(data[:-40] + bytes([data[-40] ^ 1]) + data[-39:])
    if harm == "a folder":
        os.unlink(entry.path)
        os.mkdir(entry.path)
    elif harm == "other contents":
        store.Store(None).put(store.read_entry(entry.path).record, zstandard.compress(b"not what gpubin wrote"))
    assert both_ways(*question) == both_ways(*question) == first


def test_an_entry_cannot_run_code(tmp_path):
    class Call:
        def __init__(self, *reduced):
            self.reduced = reduced

        def __reduce__(self):
            return self.reduced

    for function in (os.mkdir, gpubin.cache, store.Store):
        with pytest.raises(pickle.UnpicklingError):
            unpack(pickle.dumps(Call(function, (str(tmp_path / "made"),))))
    assert not (tmp_path / "made").exists()


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUBIN_CACHE_DIR", str(save(tmp_path, b"", "file") / "cache"))
    assert both_ways("check", save(tmp_path, AMPERE, "in/lib.so"), "--gpu=a100")[::2] == (0, "")


def test_a_cache_inside_the_input_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUBIN_CACHE_DIR", str(tmp_path / ".cache"))
    save(tmp_path, AMPERE, "lib.so")
    both_ways("summary", tmp_path)
    assert os.listdir(tmp_path) == ["lib.so"]


@pytest.mark.parametrize("question", [["check", "--gpu=h100"], ["summary"]], ids=" ".join)
def test_a_failure_to_read_is_not_remembered(question, env, monkeypatch, small_sample):
    env.install("a", {name: own[0] for name, own in contents().items() if name.startswith(("a/", "b/libb"))})
    settle()
    for unlucky in range(0, 400, 13):
        gpubin.cache(clear=True)
        count, read = itertools.count(), Source.read

        def failing(source, offset, size, count=count, read=read, unlucky=unlucky):
            if next(count) in range(unlucky, unlucky + 13):
                raise OSError(5, "Input/output error")
            return read(source, offset, size)

        with monkeypatch.context() as patch:
            patch.setattr(Source, "read", failing)
            run(*question, env.prefix, "-j1")
        both_ways(*question, env.prefix, "--format=json")


def test_an_answer_spells_paths_as_its_own_question_does(tmp_path, monkeypatch):
    place = tree(tmp_path / "secret-project", {"in/lib.so": AMPERE})
    assert "secret-project" in both_ways("check", place / "in", "--format=json").out
    monkeypatch.chdir(place)
    assert "secret-project" not in "".join(both_ways("check", "in", "--format=json")[1:])


def test_a_deleted_working_folder_does_not_matter(tmp_path, monkeypatch):
    tree(tmp_path / "in", {"lib.so": AMPERE, "notes.txt": b"plain"})
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    assert [both_ways("check", tmp_path / "in", "--gpu=a100").code for _ in range(2)] == [0, 0]
    assert gpubin.check(tmp_path / "in", "a100", cache_dir="relative").passed


def test_runs_side_by_side_and_one_that_is_killed_as_it_writes(tmp_path, folder, touched):
    question = ["check", str(save(tmp_path, AMPERE, "lib.so")), "--gpu=a100,t4", "--format=json"]
    settle()
    dying = "import os, gpubin.cli.main as cli; os.replace = lambda *_: os.kill(os.getpid(), 9); cli.main()"
    assert subprocess.run([sys.executable, "-c", dying, *question], capture_output=True).returncode == -signal.SIGKILL
    [leftover] = folder.rglob("*.tmp")
    runs = [subprocess.Popen([sys.executable, "-m", "gpubin", *question], stdout=subprocess.PIPE) for _ in range(4)]
    assert {one.communicate()[0].decode() for one in runs} == {run(*question, "--no-cache").out}
    assert touched(*question) == (set(), set())
    os.utime(leftover, (1, 1))
    gpubin.cache(trim=True)
    assert not leftover.exists()


@pytest.mark.parametrize(
    ("age", "is_round", "system", "is_stamped"),
    [
        (1, False, b"squashfs", True),
        (1, False, b"tmpfs", False),
        (-1, False, b"ext4", False),
        (0, False, b"ext4", False),
        (60, True, b"ext4", True),
        (0.5, True, b"ext4", False),
        (60, True, b"squashfs", False),
        (60, True, b"fuse.sshfs", False),
    ],
)
def test_which_times_can_be_trusted(age, is_round, system, is_stamped, tmp_path, monkeypatch):
    changed = 1_700_000_000 * 10**9 + (0 if is_round else 123_456_789)
    mounts = save(tmp_path, b"21 1 8:1 / / rw shared:1 - %s /dev/sda1 rw\n22 1 8:2 / /x rw - ext4 a rw\n" % system)
    monkeypatch.setattr(stamps, "_MOUNTS", str(mounts))
    monkeypatch.setattr(stamps, "_file_systems", stamps._file_systems.__wrapped__)
    monkeypatch.setattr(time, "time_ns", lambda: changed + int(age * 10**9) + stamps.TICK_NS)
    status = SimpleNamespace(st_dev=os.makedev(8, 1), st_ino=7, st_size=1, st_mtime_ns=changed, st_ctime_ns=changed)
    assert (stamps.stamp_of(status) is not None) == is_stamped


def test_twins_from_one_tick_have_different_stamps():
    twins = [(1, 7), (1, 8), (2, 7)]
    found = (SimpleNamespace(st_dev=one, st_ino=own, st_size=1, st_mtime_ns=1, st_ctime_ns=1) for one, own in twins)
    assert len(set(map(stamps.stamp_of, found))) == 3


def test_questions_that_take_turns_keep_each_others_work(tmp_path, touched, monkeypatch, small_sample):
    monkeypatch.chdir(tmp_path)
    path = save(tmp_path, hosts.zipped(package("k", {"k/lib.so": LARGER})), "k.whl")
    questions = [("check", name, f"--gpu={gpu}") for name in (path, "k.whl") for gpu in ("a100", "h100")]
    assert all(all(touched(*question)) for question in [*questions, ("summary", path)])
    assert not any(any(touched(*question)) for question in [*questions, ("summary", path)])


def test_folders_too_deep_to_keep(tmp_path):
    assert both_ways("check", save(tmp_path, images.tar({"d/" * 1000 + "lib.so": AMPERE})), "--gpu=a100").code == 0


def test_an_archive_is_read_again_where_ctrl_c_reaches(tmp_path, monkeypatch):
    monkeypatch.setattr("gpubin.parallel.pool._BATCH_BYTES", 1)
    path, threads, again = save(tmp_path, hosts.zipped({"lib.so": LARGER}), "a.zip"), [], walk.Walk._read_after_all
    both_ways("check", path)
    monkeypatch.setattr(walk.Walk, "_read_after_all", lambda *own: threads.append(threading.get_ident()) or again(*own))
    assert run("summary", path, "-j2").code == 0
    assert threads == [threading.get_ident()]


def test_an_archive_that_cannot_be_unpacked_again_says_why(tmp_path, monkeypatch):
    path = save(tmp_path, hosts.zipped({"lib.so": library([code(80)], rodata=bytes(40 << 20))}), "a.zip")
    both_ways("check", path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert "(set TMPDIR)" in run("summary", path).err
