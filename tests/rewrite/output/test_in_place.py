"""Pruning installed environments: records, markers, links, owners, and being killed."""

import hashlib
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys

import pytest

from gpubin.rewrite.output import interface
from tests.support import tools
from tests.support.builders import cuda, hosts
from tests.support.cli import report, run, save
from tests.support.pruning import prune, record_hash, without_history

SITE = "lib/python3.11/site-packages"
INFO = f"{SITE}/demo-1.0.dist-info"
OLD, NEW = (cuda.fatbin(*(cuda.entry(sm=sm) for sm in targets)) for targets in ((80, 90), (90,)))
# Dies, as if by SIGKILL, before its Nth change to the file system.
KILLED = """
import os, runpy, sys
left = int(sys.argv.pop(1))
def dying(call):
    def wrapper(*args, **options):
        global left
        if (left := left - 1) < 0:
            os._exit(137)
        return call(*args, **options)
    return wrapper
for name in ("replace", "link", "unlink", "fsync"):
    setattr(os, name, dying(getattr(os, name)))
runpy.run_module("gpubin", run_name="__main__")
"""


def environment(root):
    owned = {"demo/a.fatbin": OLD, "demo/b.fatbin": OLD, "../../../bin/tool": f"#!{root}/bin/python\npass\n".encode()}
    (root / INFO).mkdir(parents=True)
    for name, data in owned.items():
        save(root / SITE, data, name)
    os.link(root / SITE / "demo/a.fatbin", root / SITE / "demo/twin.fatbin")
    owned["demo/twin.fatbin"] = OLD
    lines = [f"{name},{record_hash(data)},{len(data)}\r\n" for name, data in owned.items()]
    save(root, "".join([*lines, "demo-1.0.dist-info/RECORD,,\r\n"]).encode(), f"{INFO}/RECORD")
    save(root, b"home = /usr/bin\n", "pyvenv.cfg")
    save(root, OLD, "lib/conda.fatbin")
    paths = [{"_path": "lib/conda.fatbin", "sha256": hashlib.sha256(OLD).hexdigest(), "size_in_bytes": len(OLD)}]
    meta = {"name": "lib-x", "version": "2.0", "files": ["lib/conda.fatbin"], "paths_data": {"paths": paths}}
    save(root, json.dumps(meta).encode(), "conda-meta/lib-x-2.0-h0_0.json")
    return root


def wheel(members):
    record = "".join(f"{name},{record_hash(data)},{len(data)}\n" for name, data in members.items())
    return hosts.wheel(members | {"demo-1.0.dist-info/RECORD": f"{record}demo-1.0.dist-info/RECORD,,\n".encode()})


def tree(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def in_place(path, *flags):
    result = run("prune", path, "--for", "h100", "--in-place", *flags)
    assert result.code == 0, result.err
    return result


def assert_pruned_and_recorded(root):
    assert {without_history(path.read_bytes()) for path in root.rglob("*.fatbin")} == {NEW}
    assert (root / SITE / "demo/a.fatbin").samefile(root / SITE / "demo/twin.fatbin")
    rows = [line.split(",") for line in (root / INFO / "RECORD").read_text().splitlines()]
    assert len(rows) == 6 and "demo-1.0.dist-info/gpubin-prune.json" in [row[0] for row in rows]
    for name, digest, size in rows:
        data = (root / SITE / name).read_bytes()
        assert name.endswith("RECORD") or (digest, int(size)) == (record_hash(data), len(data))
    (meta,) = root.glob("conda-meta/*.json")
    (entry,) = json.loads(meta.read_text())["paths_data"]["paths"]
    data = (root / "lib/conda.fatbin").read_bytes()
    assert (entry["sha256"], entry["size_in_bytes"]) == (hashlib.sha256(data).hexdigest(), len(data))
    assert not list(root.rglob(".gpubin-*"))


def test_in_place_leaves_a_cache_of_hard_links_alone(tmp_path):
    root = environment(tmp_path / "env")
    shutil.copytree(root, tmp_path / "cache", copy_function=os.link)
    before = tree(root)
    in_place(root, "--dry-run")
    assert tree(root) == before
    in_place(root)
    assert_pruned_and_recorded(root)
    assert tree(tmp_path / "cache") == before
    once = tree(root)
    assert "nothing to remove" in in_place(root).out and tree(root) == once


def test_records_above_the_input_are_updated(tmp_path):
    root = environment(tmp_path / "env")
    in_place(root / SITE / "demo")
    in_place(root / "lib/conda.fatbin")
    assert_pruned_and_recorded(root)


@pytest.mark.parametrize("destination", [None, "copy"])
def test_conda_records_the_new_hash_for_links_too(destination, tmp_path):
    """`conda doctor` reads through each link, and the link may belong to another package than its file."""
    root = environment(tmp_path / "env")
    (root / "lib/link.1").symlink_to("conda.fatbin")
    (root / "lib/link").symlink_to("link.1")
    names, old = ["lib/link", "lib/link.1"], {"sha256_in_prefix": hashlib.sha256(OLD).hexdigest()}
    paths = [{"_path": name, "path_type": "softlink", "size_in_bytes": len(OLD), **old} for name in names]
    save(root, json.dumps({"files": names, "paths_data": {"paths": paths}}).encode(), "conda-meta/dev-1-0.json")
    if destination:
        prune(root, tmp_path / destination, "--for", "h100")
    else:
        in_place(root)
    meta = json.loads((tmp_path / (destination or "env") / "conda-meta/dev-1-0.json").read_text())
    data = (tmp_path / (destination or "env") / "lib/link").read_bytes()
    new = {"sha256_in_prefix": hashlib.sha256(data).hexdigest(), "size_in_bytes": len(data)}
    assert without_history(data) == NEW
    assert meta == {"files": names, "paths_data": {"paths": [entry | new for entry in paths]}}


@pytest.mark.parametrize("name", ["copy", "a copy"])
def test_a_copy_stands_on_its_own(tmp_path, name):
    root, copy = environment(tmp_path / "env"), tmp_path / name
    (root / "absolute").symlink_to(root / "lib/conda.fatbin")
    save(root, b'#!/bin/sh\necho "$0"\n', "bin/python").chmod(0o755)
    (root / "bin/tool").chmod(0o755)
    with open(root / "sparse", "wb") as file:
        file.truncate(8 << 20)
    before = tree(root)
    prune(root, copy, "--for", "h100")
    assert_pruned_and_recorded(copy)
    assert tree(root) == before and without_history((copy / "absolute").read_bytes()) == NEW
    assert tools.output(copy / "bin/tool") == f"{copy}/bin/python\n"
    assert (copy / "sparse").stat().st_size == 8 << 20 and (copy / "sparse").stat().st_blocks < 100
    assert "already exists" in prune(root, copy, "--for", "h100")["err"]


def test_a_kill_at_any_point_loses_nothing(tmp_path):
    # The first half of the steps stage the files, and the second renames them.
    outcomes = set()
    for step in [random.Random(first).randrange(first, first + 4) for first in range(0, 32, 4)]:
        root = environment(tmp_path / str(step))
        before = tree(root)
        command = [sys.executable, "-c", KILLED, str(step), "prune", root, "--for", "h100", "--in-place"]
        assert subprocess.run(command, capture_output=True).returncode in (0, 137)
        killed = tree(root)
        in_place(root)
        assert_pruned_and_recorded(root)
        after = tree(root)
        assert all(killed[name] in (before[name], after[name]) for name in before), step
        outcomes.add(frozenset(without_history(killed[name]) for name in before if name.endswith(".fatbin")))
    assert {frozenset([OLD]), frozenset([NEW])} <= outcomes


def test_a_full_disk_changes_nothing(tmp_path):
    root = environment(tmp_path / "env")
    before = tree(root)
    done = subprocess.run(
        [sys.executable, "-B", "-m", "gpubin", "prune", root, "--for", "h100", "--in-place"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and "cannot write" in done.stderr and tree(root) == before


def test_a_hangup_leaves_no_temporary_file(tmp_path):
    program = (
        "import os, signal, runpy; signal.signal(signal.SIGHUP, signal.SIG_DFL); "
        "os.fsync = lambda _: signal.raise_signal(signal.SIGHUP); runpy.run_module('gpubin', run_name='__main__')"
    )
    command = [sys.executable, "-c", program, "prune", save(tmp_path, OLD), "--for", "h100", "--in-place"]
    assert subprocess.run(command).returncode == 128 + signal.SIGHUP
    assert tree(tmp_path) == {"input.bin": OLD}


def test_check_blames_pruning_only_for_what_it_removed(tmp_path):
    root = environment(tmp_path / "env")
    in_place(root)
    save(root, cuda.fatbin(cuda.entry(sm=90), cuda.entry(sm=100)), f"{SITE}/demo/b.fatbin")
    rows = report("check", root, "--gpu", "a100,t4", "--strict")[1]
    blamed = {
        (row["gpu"], os.path.basename(row["file"])): row["workaround"] for row in rows if "pruned" in row["reason"]
    }
    assert blamed == {
        ("a100", "a.fatbin"): "pip install --force-reinstall --no-deps demo==1.0",
        ("a100", "conda.fatbin"): "conda install --force-reinstall lib-x=2.0",
    }


def test_check_reads_the_marker_in_a_wheel(tmp_path):
    noise = cuda.cubin(80, [cuda.Function(code=random.randbytes(8000))])
    library = cuda.fatbin(cuda.entry(noise, 80), cuda.entry(sm=90))
    prune(save(tmp_path, wheel({"a.fatbin": library}), "demo.whl"), tmp_path / "new.whl", "--for", "h100")
    (row,) = report("check", tmp_path / "new.whl", "--gpu", "a100")[1]
    assert row["reason"].startswith("pruned for h100, which removed sm_80")


@pytest.mark.parametrize("may_give_away", [False, True])
def test_set_id_bits_never_pass_to_another_owner(tmp_path, monkeypatch, may_give_away):
    old, real, owners = save(tmp_path, b"program"), os.lstat, {}
    old.chmod(0o6755)

    def lchown(path, *owner):
        if not may_give_away:
            raise PermissionError
        owners[path] = owner

    def lstat(path, **more):
        status = real(path, **more)
        return os.stat_result(
            (*status[:4], *owners.get(path, status[4:6]), *status[6:]), {"st_atime_ns": 0, "st_mtime_ns": 0}
        )

    owners[str(old)] = 54321, 54321
    monkeypatch.setattr(os, "lchown", lchown)
    monkeypatch.setattr(os, "lstat", lstat)
    interface.copy_file(str(old), str(tmp_path / "new"))
    assert (tmp_path / "new").stat().st_mode & 0o7777 == (0o6755 if may_give_away else 0o755)


def test_a_wheel_never_grows_and_an_empty_one_can_pass(tmp_path, monkeypatch):
    # This marker outweighs what pruning saves.
    monkeypatch.setattr("gpubin.packages.marker.extended", lambda *_: random.randbytes(20_000))
    for members, flags in (({"a.fatbin": OLD}, ()), ({"a.py": b""}, ("--allow-empty",))):
        old = save(tmp_path, wheel(members), "demo.whl")
        prune(old, tmp_path / "new.whl", "--for", "h100", "--force", *flags)
        assert (tmp_path / "new.whl").read_bytes() == old.read_bytes()


def test_standard_output_is_not_a_file_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run("prune", save(tmp_path, OLD), "--for", "h100", "-o", "-").code == 2
    assert os.listdir() == ["input.bin"]


def test_a_label_renames_the_wheel(tmp_path):
    old = save(tmp_path, wheel({"a.fatbin": OLD}), "demo-1.0-py3-none-any.whl")
    prune(old, f"{tmp_path}/dist/", "--for", "h100", "--local-version", "H100-only")
    in_place(old, "--local-version", "h100")
    assert sorted(tree(tmp_path)) == ["demo-1.0+h100-py3-none-any.whl", "dist/demo-1.0+h100.only-py3-none-any.whl"]
