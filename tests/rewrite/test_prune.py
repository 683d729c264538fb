"""What `prune` keeps, what it refuses, and what it leaves behind when it fails."""

import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pefile
import pytest
from msgspec import structs

from gpubin import registry
from gpubin.vendors.nvidia import fatbin
from gpubin.vendors.nvidia.vendor import NVIDIA
from tests.support import ROOT, tools
from tests.support.builders import amd, cuda, hosts
from tests.support.builders.raw import noise
from tests.support.cli import SAMPLES, pick, rows, run, save
from tests.support.pruning import prune, without_history

DEMO = ROOT / "examples/libdemo.so"


def entry(target, **options):
    prefix, _, number = target.partition("_")
    sm = number.rstrip("af")
    kind = cuda.PTX if prefix == "compute" else cuda.CUBIN
    return cuda.entry(sm=int(sm), suffix=number[len(sm) :], kind=kind, **options)


def container(targets):
    targets = targets.split()
    return amd.bundle(*targets) if targets[0].startswith("gfx") else cuda.fatbin(*map(entry, targets))


def targets_in(path):
    return " ".join(pick(rows("list", path), "target"))


@pytest.mark.parametrize(
    ("has", "flags", "kept"),
    [
        ("sm_75 sm_80 sm_86 sm_90 compute_75", "--for sm_89", "sm_86"),
        ("sm_75 sm_80 sm_86 sm_90 compute_75", "--for t4,h100", "sm_75 sm_90"),
        ("sm_80 sm_90 sm_90a compute_90", "--for h100", "sm_90 sm_90a"),
        ("sm_100 sm_100a sm_100f sm_103a sm_120f", "--for sm_103", "sm_100 sm_100f sm_103a"),
        ("sm_80 compute_75 compute_80 compute_100", "--for h100", "compute_80"),
        ("sm_80 sm_90 compute_80 compute_100", "--for h100 --keep-ptx", "sm_90 compute_80 compute_100"),
        ("sm_80 sm_90 sm_90a compute_80", "--keep sm_90a,compute_80", "sm_90a compute_80"),
        ("gfx90a:xnack+ gfx90a:xnack- gfx942", "--for gfx90a", "gfx90a:xnack+ gfx90a:xnack-"),
        ("gfx90a:xnack+ gfx90a:xnack- gfx942", "--for gfx90a:xnack-", "gfx90a:xnack-"),
        ("gfx900 gfx942 gfx1100", "--for mi300x", "gfx942"),
    ],
)
def test_what_stays(tmp_path, has, flags, kept):
    prune(save(tmp_path, container(has)), tmp_path / "new", *flags.split())
    assert without_history((tmp_path / "new").read_bytes()) == container(kept)


def test_a_container_with_nothing_usable_keeps_its_smallest_image(tmp_path):
    large = cuda.entry(cuda.cubin(75, [cuda.Function(code=bytes(5000))]), 75)
    old = save(tmp_path, container("sm_80 sm_90") + cuda.fatbin(large, entry("sm_80")))
    prune(old, tmp_path / "new", "--keep", "sm_90")
    assert without_history((tmp_path / "new").read_bytes()) == container("sm_90") + container("sm_80")


def test_code_found_by_search_is_left_alone(tmp_path):
    hidden = container("sm_75 sm_80")
    old = save(tmp_path, hosts.elf({".nv_fatbin": container("sm_75 sm_80"), ".rodata": hidden}, type=1))
    result = prune(old, tmp_path / "new", "--keep", "sm_80")
    assert hidden in (tmp_path / "new").read_bytes()
    assert targets_in(tmp_path / "new") == "sm_80 sm_75 sm_80"
    assert 0.8 * len(hidden) < result["summary"]["searched_bytes"] <= len(hidden)


@pytest.mark.parametrize("name", ["concat_size.fatbin", "concat_speed.fatbin", "mode_size.fatbin", "rdc.o"])
def test_cuobjdump_reads_rewritten_groups_and_entries(tmp_path, name):
    def seen(path):
        folder = tmp_path / f"{path.name}.d"
        folder.mkdir()
        # -res-usage does not list the members of a group.
        tools.output(tools.cuobjdump(), "-all", "-xelf", "all", path, cwd=folder)
        return sorted((file.name.split(".")[-2], file.read_bytes()) for file in folder.iterdir())

    old = SAMPLES / "cuda" / name
    cubins = seen(old)
    # File names drop the `f` of a family target, so each image is asked for by gpubin's name for it.
    extracted = rows("extract", old, "--kind", "cubin", "-o", tmp_path / "extracted")
    target_of = {Path(row["path"]).read_bytes(): row["target"] for row in extracted}
    for number, kept in enumerate([cubins[:1], cubins[-1:], cubins[1:]]):
        prune(old, tmp_path / str(number), "--keep", ",".join(target_of[data] for _, data in kept))
        assert seen(tmp_path / str(number)) == kept


@pytest.mark.parametrize("codec", ["zlib", "zstd"])
@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_ccob_keeps_its_version_and_codec(tmp_path, version, codec):
    # Noise, since images that are nearly the same take less room together than a history does.
    other = amd.entry_id("gfx900"), amd.code_object("gfx900") + noise(1024)
    old, new = save(tmp_path, amd.ccob(amd.bundle(other, "gfx942", "gfx1100"), version, codec)), tmp_path / "new"
    prune(old, new, "--for", "mi300x")
    assert new.read_bytes()[:8] == old.read_bytes()[:8]
    (row,) = rows("extract", new, "-o", tmp_path / "out")
    assert Path(row["path"]).read_bytes() == amd.code_object("gfx942")


@pytest.mark.parametrize("overlay", [b"", b"\xff" * 4, b"odd"])
@pytest.mark.parametrize("bits", [32, 64])
def test_a_dll_keeps_its_addresses_and_gets_a_true_checksum(tmp_path, bits, overlay):
    first, second = container("sm_75 sm_80"), container("sm_80 sm_90")
    old = save(tmp_path, hosts.pe({".nv_fatbin": first + second}, bits=bits) + overlay)
    result = prune(old, tmp_path / "new.dll", "--for", "a100")
    assert "only the download shrinks" in result["err"] and "signature" in result["err"]
    kept = container("sm_80")
    with pefile.PE(tmp_path / "new.dll", fast_load=True) as image:
        assert image.generate_checksum() == image.OPTIONAL_HEADER.CheckSum
        data = image.sections[0].get_data()
        assert without_history(data[: len(first)]) == without_history(data[len(first) :]) == kept


def test_dry_run_writes_nothing_and_predicts_the_result(tmp_path):
    flags = ("prune", DEMO, "--for", "h100,mi300x", "-o", tmp_path / "new.so")
    dry, text = run(*flags, "--dry-run", "--format", "json"), run(*flags, "--dry-run").out
    assert os.listdir(tmp_path) == []
    assert all(label in text for label in ("On disk", "Download", "GPUs lost", "dry run"))
    summary = json.loads(dry.out)["summary"]
    assert run(*flags).code == 0
    assert summary["new_bytes"] == (tmp_path / "new.so").stat().st_size < DEMO.stat().st_size == summary["old_bytes"]
    lost = " ".join(summary["lost_gpus"])
    assert "A100" in lost and "H100" not in lost and "MI300X" not in lost


@pytest.mark.parametrize(
    ("data", "flags", "why"),
    [
        (container("sm_80 sm_90")[:-100], "--for a100", "problems"),
        (cuda.fatbin(entry("sm_80"), entry("sm_90", codec="zstd", stored=b"junk")), "--for a100", "problems"),
        (hosts.elf({".nv_fatbin": container("sm_80 sm_90") + b"other data"}), "--for a100", "problems"),
        (container("sm_80 sm_90"), "--for t4", "runs on"),
        (container("sm_80 sm_90"), "--for a100,mi300x", "runs on"),
        (container("sm_80 sm_90"), "--keep sm_80,sm_86", "sm_86"),
        (hosts.elf({".text": b"\xc3"}), "--for a100", "no GPU code"),
    ],
    ids=["cut short", "damage in a dropped image", "junk", "too old", "other vendor", "absent target", "no code"],
)
def test_refusals(tmp_path, data, flags, why):
    result = run("prune", save(tmp_path, data), *flags.split(), "-o", f"{tmp_path}/dist/")
    assert result.code == 1 and why in result.err
    assert os.listdir(tmp_path) == ["input.bin"]


def test_a_worse_verdict_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("gpubin.analysis.pruning._kept_images", lambda container, *_: {container.objects[-1]})
    result = run("prune", save(tmp_path, container("sm_80 compute_80")), "--for", "a100", "-o", tmp_path / "new")
    assert result.code == 1 and "from native to jit" in result.err
    assert os.listdir(tmp_path) == ["input.bin"]


def test_the_input_is_never_the_output(tmp_path):
    old = save(tmp_path, container("sm_80 sm_90"))
    (tmp_path / "link").symlink_to(old)
    os.link(old, tmp_path / "hard")
    for source, output in [(old, each) for each in (old, tmp_path, tmp_path / "link", tmp_path / "hard")] + [
        (tmp_path, tmp_path / "inside")
    ]:
        result = run("prune", source, "--for", "a100", "-o", output)
        assert result.code == 2 and "never changed" in result.err
    assert old.read_bytes() == container("sm_80 sm_90")


def test_an_input_that_is_a_link_is_followed(tmp_path):
    (tmp_path / "lib.so").symlink_to(save(tmp_path, container("sm_80 sm_90"), "lib.so.1"))
    prune(tmp_path / "lib.so", f"{tmp_path}/dist/", "--for", "a100")
    assert without_history((tmp_path / "dist/lib.so").read_bytes()) == container("sm_80")


@pytest.mark.parametrize(
    "wrong", [cuda.fatbin(cuda.entry(cuda.cubin(80, []))), container("sm_80")[:-8]], ids=["other", "cut"]
)
def test_a_failed_verification_keeps_the_earlier_output(tmp_path, monkeypatch, wrong):
    faulty = structs.replace(NVIDIA, containers=(structs.replace(fatbin.FORMAT, rewrite=lambda *_: [wrong]),))
    monkeypatch.setattr(registry, "VENDORS", [faulty])
    old, new = save(tmp_path, container("sm_80 sm_90")), save(tmp_path, b"earlier", "new")
    result = run("prune", old, "--for", "a100", "-o", new, "--force")
    assert result.code == 1 and "fault in gpubin" in result.err
    assert new.read_bytes() == b"earlier" and sorted(os.listdir(tmp_path)) == ["input.bin", "new"]


@pytest.mark.parametrize("kind", ["file", "wheel", "folder"])
def test_a_full_disk_leaves_nothing(tmp_path, kind):
    library = save(tmp_path, DEMO.read_bytes(), "tree/lib.so")
    wheel = save(tmp_path, hosts.wheel({"lib.so": DEMO.read_bytes()}), "demo.whl")
    source = {"file": library, "wheel": wheel, "folder": library.parent}[kind]
    (tmp_path / "dist").mkdir()
    done = subprocess.run(
        [sys.executable, "-B", "-m", "gpubin", "prune", source, "--for", "h100", "-o", tmp_path / "dist"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
        capture_output=True,
        text=True,
    )
    assert done.returncode > 0 and "cannot write" in done.stderr and "Traceback" not in done.stderr
    assert os.listdir(tmp_path / "dist") == []


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_kill_leaves_nothing_under_the_name(tmp_path, number):
    # The signal comes when the whole file has been written, and not yet checked.
    program = (
        "import os, signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
        f"os.fsync = lambda _: signal.raise_signal({int(number)}); "
        "import runpy; runpy.run_module('gpubin', run_name='__main__')"
    )
    command = [sys.executable, "-c", program, "prune", DEMO, "--for", "h100", "-o", tmp_path / "new.so"]
    assert subprocess.run(command, capture_output=True).returncode in (-number, 128 + number)
    assert [name for name in os.listdir(tmp_path) if number == signal.SIGINT or not name.startswith(".gpubin-")] == []


def test_a_file_that_is_no_library_exits_as_damage(tmp_path):
    result = run("prune", save(tmp_path, b"", "libempty.so"), "--for=h100", "-o", tmp_path / "out")
    assert result.code == 3 and "empty" in result.err and not (tmp_path / "out").exists()
