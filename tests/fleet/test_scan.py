import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import duckdb
import pyarrow.parquet as pq
import pytest

import gpubin
from gpubin.fleet import shards
from tests.support import ROOT, tools
from tests.support.builders import cuda, hosts, packages
from tests.support.cli import SAMPLES, pick, report, rows, run, save
from tests.support.processes import is_running, wait_until
from tests.support.scanning import mirror, table, tables

STORED = ROOT / "tests/stored/scan-1"


def scan(*args, code=0):
    status, [counts], _ = report("scan", *args)
    assert status == code
    return counts


def without_key(records):
    return sorted(({name: value for name, value in row.items() if name != "input"} for row in records), key=canonical)


def canonical(row):
    return json.dumps(row, sort_keys=True)


def test_the_tables_hold_the_rows_of_the_other_commands(tmp_path):
    files = sorted(path for path in SAMPLES.rglob("*") if path.is_file())
    assert scan(SAMPLES, "-o", tmp_path, "--gpu=h100,gfx1100")["scanned"] == len(files)
    inputs = {row["file"]: row for row in table(tmp_path, "inputs")}
    assert sorted(inputs) == sorted(map(str, files))
    with_code = [file for file, row in inputs.items() if row["objects"]]
    for name, command in (
        ("objects", ["list"]),
        ("kernels", ["kernels", "--mix", "--occupancy"]),
        ("verdicts", ["check", "--gpu=h100,gfx1100"]),
    ):
        expected = [row for file in with_code for row in report(*command, file)[1]]
        if name == "kernels":
            expected = [{"blocks_per_sm": None, "waves_per_simd": None} | row for row in expected]
        # The tables keep the columns of their version.
        later = {"cause", "rules", "set_aside", "command", "find", "relocatable_copy"}
        expected = [{key: row[key] for key in row.keys() - later} for row in expected]
        assert without_key(table(tmp_path, name)) == without_key(expected)
        assert all(row["input"] == inputs[row["file"]]["input"] for row in table(tmp_path, name))
    assert inputs[str(SAMPLES / "minimal/plain.fatbin")]["kernels"] == 2
    assert inputs[str(SAMPLES / "README.md")]["objects"] == 0
    assert table(tmp_path, "problems") == []


def test_a_rerun_does_only_what_changed_and_equals_a_fresh_scan(tmp_path):
    source, out = mirror(tmp_path / "in"), tmp_path / "in/audit"
    scan(source, "-o", out, "-j1")
    assert scan(source, "-o", out)["skipped"] == 7

    before = (source / "gpu0.whl").stat()
    with (source / "gpu0.whl").open("r+b") as file:
        file.write(cuda.library(75).ljust(before.st_size, b"\0"))
    os.utime(source / "gpu0.whl", ns=(before.st_atime_ns, before.st_mtime_ns))
    save(source, hosts.wheel({}), "gpu1.whl")
    (source / "gpu2.whl").unlink()
    key = next(row["input"] for row in table(out, "inputs") if row["file"].endswith("gpu3.whl"))
    (out / f"kernels/{key}.parquet").unlink()
    counts = scan(source, "-o", out, "-j1")
    assert (counts["scanned"], counts["skipped"], counts["removed"]) == (3, 3, 1)

    moved = out.rename(tmp_path / "rerun")
    scan(source, "-o", tmp_path / "fresh", "-j1")
    assert tables(moved) == tables(tmp_path / "fresh")
    assert scan(source, "-o", moved, "--gpu=a100", "-j1")["scanned"] == 6


def test_a_corrupt_or_missing_input_costs_only_itself(tmp_path):
    source = mirror(tmp_path / "in", 1)
    save(source, cuda.fatbin()[:-9], "cut.fatbin")
    save(source, b"hsqs" + bytes(99), "root.img")
    listing = save(tmp_path, f"# mirror\r\n{source}\r\n\r\n{tmp_path}/gone.whl ".encode("utf-8-sig"))
    for _ in range(2):
        assert scan("--list", listing, "-o", tmp_path / "out", "-j1", code=3)["inputs_with_problems"] == 3
    problems = {(Path(row["file"]).name, row["kind"]) for row in table(tmp_path / "out", "problems")}
    assert problems == {("cut.fatbin", "damaged"), ("gone.whl", "unreadable"), ("root.img", "unsupported")}
    inputs = {Path(row["file"]).name: (row["format"], row["kernels"]) for row in table(tmp_path / "out", "inputs")}
    assert (inputs["gpu0.whl"], inputs["pure.whl"], inputs["root.img"]) == (("zip", 3), ("zip", 0), ("SquashFS", None))


def test_a_package_or_an_image_folder_is_one_input(tmp_path):
    source, members = tmp_path / "in", {"lib/a.so": cuda.library(80)}
    for name, make in {"a.conda": packages.conda, "a.deb": packages.deb, "a.tgz": packages.tarball}.items():
        save(source, make(members), name)

    def blob(data, kind):
        digest = hashlib.sha256(data).hexdigest()
        save(source, data, f"image/blobs/sha256/{digest}")
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": f"sha256:{digest}", "size": len(data)}

    layer = blob(packages.tar(members), "layer.v1.tar")
    config = {"os": "linux", "architecture": "amd64", "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]}}
    manifest = {"schemaVersion": 2, "config": blob(json.dumps(config).encode(), "config.v1+json"), "layers": [layer]}
    index = {"schemaVersion": 2, "manifests": [blob(json.dumps(manifest).encode(), "manifest.v1+json")]}
    save(source, json.dumps(index).encode(), "image/index.json")
    save(source, b'{"imageLayoutVersion": "1.0.0"}', "image/oci-layout")
    assert scan(source, "-o", tmp_path / "out", "-j1")["inputs"] == 4
    found = pick(table(tmp_path / "out", "objects"), "file", "member")
    assert sorted(found) == sorted((str(path), "lib/a.so") for path in source.iterdir())
    assert scan(source, "-o", tmp_path / "out", "-j1")["skipped"] == 4


def test_a_false_size_past_63_bits_is_unknown(tmp_path):
    data = bytearray(cuda.fatbin(cuda.entry(codec="zstd")))
    data[72:80] = b"\xff" * 8
    scan(save(tmp_path, data), "-o", tmp_path / "out", code=3)
    assert pick(table(tmp_path / "out", "objects"), "decoded_bytes") == [None]


IN_WORKER = "'gpubin.parallel.child' in str(sys.orig_argv)"
HOOK = """
import os, sys, time
def hook(event, arguments):
    if event == {event!r} and {condition}:
        {action}
sys.addaudithook(hook)
"""


def hooked(tmp_path, *args, **hook):
    """Run the command with a hook in the driver and in every worker."""
    save(tmp_path / "hook", HOOK.format(**hook).encode(), "sitecustomize.py")
    command = [sys.executable, "-m", "gpubin", "scan", *map(str, args)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "hook"), str(ROOT / "src")])}
    return subprocess.run(command, env=env, capture_output=True, text=True, start_new_session=True, timeout=120)


def test_an_input_that_kills_its_worker_costs_only_itself(tmp_path):
    source, out = mirror(tmp_path / "in", 3), tmp_path / "out"
    in_worker = f"'gpu1' in str(arguments[0]) and {IN_WORKER}"
    done = hooked(tmp_path, source, "-o", out, "-j2", event="open", condition=in_worker, action="os._exit(9)")
    assert (done.returncode, "Traceback" in done.stderr) == (3, False)
    assert pick(table(out, "problems"), "file", "kind") == [(str(source / "gpu1.whl"), "crashed")]
    assert sorted(Path(file).name for file in set(pick(table(out, "kernels"), "file"))) == ["gpu0.whl", "gpu2.whl"]
    assert scan(source, "-o", out)["scanned"] == 1


@pytest.mark.parametrize(("deaths", "status"), [(1, 0), (99, 2)])
def test_a_worker_killed_as_it_starts_is_replaced(tmp_path, deaths, status):
    (graves := tmp_path / "graves").mkdir()
    condition = f"{IN_WORKER} and len(os.listdir({str(graves)!r})) < {deaths}"
    action = f"os.mkdir(os.path.join({str(graves)!r}, str(os.getpid()))); os.kill(os.getpid(), 9)"
    source, out = mirror(tmp_path / "in", 1), tmp_path / "out"
    done = hooked(tmp_path, source, "-o", out, "-j1", event="import", condition=condition, action=action)
    assert (done.returncode, "Traceback" in done.stderr, any(graves.iterdir())) == (status, False, True)
    assert len(table(out, "inputs")) == (0 if status else 2)


@pytest.mark.parametrize("renaming_into", ["objects", "inputs"])
def test_a_kill_between_an_inputs_shards_is_repaired_by_a_rerun(tmp_path, renaming_into):
    source, out = mirror(tmp_path / "in", 2), tmp_path / "out"
    scan(source, "-o", out, "-j1")
    save(source, cuda.library(75), "gpu0.whl")
    condition = f"'/{renaming_into}/' in str(arguments[1])"
    action = "os.kill(os.getppid(), 9); os.kill(os.getpid(), 9)"
    assert hooked(tmp_path, source, "-o", out, event="os.rename", condition=condition, action=action).returncode == -9
    assert scan(source, "-o", out)["scanned"] == 1
    scan(source, "-o", tmp_path / "fresh", "-j1")
    assert tables(out) == tables(tmp_path / "fresh")
    assert sorted(path.name for path in out.iterdir()) == sorted(path.name for path in (tmp_path / "fresh").iterdir())


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_workers_do_not_outlive_the_driver(tmp_path, sent, status):
    started, pid = time.monotonic(), tmp_path / "pid"
    in_worker = f"'gpu0' in str(arguments[0]) and {IN_WORKER}"
    action = f"os.symlink(str(os.getpid()), {str(pid)!r}); os.kill(os.getppid(), {int(sent)}); time.sleep(100)"
    done = hooked(
        tmp_path, mirror(tmp_path / "in", 1), "-o", tmp_path / "out", event="open", condition=in_worker, action=action
    )
    assert (done.returncode, "Traceback" in done.stderr) == (status, False)
    wait_until(lambda: not is_running(os.readlink(pid)))
    assert time.monotonic() - started < 100


def test_a_script_needs_no_main_guard(tmp_path):
    text = "import sys, gpubin\nprint('the script ran')\nprint(gpubin.scan(*sys.argv[1:], jobs=2).scanned)"
    script, source = save(tmp_path, text.encode(), "script.py"), mirror(tmp_path / "in", 2)
    assert tools.output(sys.executable, script, source, tmp_path / "out") == "the script ran\n3\n"


def test_a_folder_that_is_not_ours_to_write_is_refused(tmp_path):
    save(tmp_path / "own/kernels", b"precious")
    save(tmp_path / "newer", b'{"format": "gpubin-scan", "version": 99}', "gpubin-scan.json")
    save(tmp_path / "unnamed", b'{"version": 2}', "gpubin-scan.json")
    with shards.claimed(str(tmp_path / "busy"), with_verdicts=False):
        refusals = {"own": "no scan made", "newer": "newer", "unnamed": "is damaged", "busy": "another scan"}
        for name, said in refusals.items():
            result = run("scan", SAMPLES, "-o", tmp_path / name)
            assert (result.code, said in result.err) == (2, True)


def test_a_version_1_scan_opens_whole_and_can_be_added_to(tmp_path):
    out = shutil.copytree(STORED, tmp_path / "out")
    before = tables(out)
    assert sorted(pick(before["kernels"], "target")) == ["compute_80", "gfx900", "sm_90"]
    scan(SAMPLES / "minimal/bare.cubin", "-o", out, "--gpu=a100")
    for name, old_rows in before.items():
        kept = [row for row in table(out, name) if row["input"] == before["inputs"][0]["input"]]
        assert [{column: row[column] for column in old} for row, old in zip(kept, old_rows, strict=True)] == old_rows
        assert len({str(pq.read_schema(path).remove_metadata()) for path in (out / name).iterdir()}) == 1
    assert len(table(out, "kernels")) == len(rows("kernels", SAMPLES / "minimal/bare.cubin")) + 3
    assert set(pick(table(out, "verdicts"), "decides")) == {True}
    assert shards.done(out, before["inputs"][0]["input"]) is not None


@pytest.mark.parametrize("place", [slice(4, 200), slice(-200, -4)], ids=["rows", "footer"])
def test_a_damaged_shard_does_not_block_the_upgrade(tmp_path, place):
    out = shutil.copytree(STORED, tmp_path / "out")
    [key] = shards.keys(out)
    data = bytearray((out / f"kernels/{key}.parquet").read_bytes())
    data[place] = bytes(196)
    (out / f"kernels/{key}.parquet").write_bytes(data)
    assert scan(SAMPLES / "minimal/bare.cubin", "-o", out)["scanned"] == 1
    assert (out / f"kernels/{key}.parquet").read_bytes() == data
    assert shards.done(out, key) is None


@pytest.mark.parametrize("version", [1, 2])
def test_stored_files_can_be_queried_with_new_ones(tmp_path, version):
    stored = ROOT / f"tests/stored/scan-{version}"
    scan(ROOT / "examples/libdemo.so", "-o", tmp_path, "--gpu=h100")
    files = [f"{folder}/kernels/*.parquet" for folder in (stored, tmp_path)]
    query = "select name, registers, occupancy, mix.tensor from read_parquet(?, union_by_name = true)"
    expected = [
        (row["name"], row["registers"], row.get("occupancy"), (row.get("mix") or {}).get("tensor"))
        for row in table(stored, "kernels") + table(tmp_path, "kernels")
    ]
    assert sorted(duckdb.execute(query, [files]).fetchall(), key=str) == sorted(expected, key=str)
    assert any(occupancy for _, _, occupancy, _ in expected)
    for name in ("inputs", "objects", "kernels", "problems", "verdicts"):
        old = pq.read_schema(stored / name / "schema.parquet")
        assert list(old) == list(pq.read_schema(tmp_path / name / "schema.parquet"))[: len(old)]


def test_a_missing_extra_gets_an_install_hint(tmp_path):
    code = "import sys; sys.modules['pyarrow'] = None; from gpubin.cli.main import main; sys.exit(main())"
    done = subprocess.run([sys.executable, "-c", code, "scan", SAMPLES, "-o", tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "gpubin[fleet]" in done.stderr


def test_an_unknown_reading_option_is_refused(tmp_path):
    with pytest.raises(TypeError, match="keep_host_files"):
        gpubin.scan(SAMPLES, tmp_path / "out", keep_host_files=True)
    assert not (tmp_path / "out").exists()
