"""What `check` prints, and how it finds this machine's GPUs."""

import re

import pytest

from tests.analysis.check.test_check import code, library, ptx
from tests.support.builders import amd, hosts
from tests.support.cli import pick, report, run, save


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets what nvidia-smi prints and which nodes the kernel lists. At first there is neither."""
    programs, nodes = tmp_path / "bin", tmp_path / "nodes"
    monkeypatch.setenv("PATH", str(programs))
    monkeypatch.setattr("gpubin.analysis.check.local.KFD_NODES", nodes)

    def install(smi=None, status=0, gfx=()):
        if smi is not None:
            save(programs, f"#!/bin/sh\necho '{smi}'\nexit {status}\n".encode(), "nvidia-smi").chmod(0o755)
        for index, version in enumerate(gfx):
            save(nodes, f"cpu_cores_count 0\ngfx_target_version {version}\n".encode(), f"{index}/properties")

    return install


def test_a_failure_says_all_that_is_needed_to_act(tmp_path):
    data = library([code(80, "_Z6attendPf"), code(100, "_Z6attendPf", suffix="a")])
    result = run("check", save(tmp_path, hosts.wheel({"demo/libx.so": data}), "demo.whl"), "--gpu=b300")
    said = " ".join(result.out.split())
    assert result.code == 1
    for part in (
        "demo/libx.so",
        "sm_80 sm_100a",
        "sm_100a runs only on 10.0",
        "attend(float*)",
        "build sm_100f or add sm_103a",
        "no kernel image is available for execution on the device",
    ):
        assert part in said


def test_the_matrix_exits_0(tmp_path):
    result = run("check", save(tmp_path, library([code(80), ptx(90)], [code(75), code(80), ptx(80)])))
    found = dict(re.findall(r"^(\S.*?) +\d+\.\d +(\w+)", result.out, re.MULTILINE))
    assert result.code == 0
    assert found.items() >= {"V100": "none", "T4": "partial", "A100": "native", "H100": "jit"}.items()
    assert "MI300X" not in result.out
    assert max(map(len, result.out.splitlines())) <= 100


def test_the_summary_says_what_it_runs_on(tmp_path):
    result = run(save(tmp_path, library([code(90), ptx(120)])))
    assert re.search(r"Runs on +H100; through JIT: RTX 5090\n", result.out)


@pytest.mark.parametrize(
    ("option", "said"), [("--gpu=h10O", "H100"), ("--gpu=,", "no GPU"), ("--driver=12.4", "535.104.05")]
)
def test_mistakes_exit_2(option, said, tmp_path):
    result = run("check", save(tmp_path, library([code(90)])), option)
    assert (result.code, result.out) == (2, "")
    assert said in result.err


def test_local_nvidia_gpus_bring_their_driver(machine, tmp_path):
    machine("NVIDIA H100 80GB HBM3, 9.0, 535.104.05\n" * 2 + "NVIDIA A100-SXM4-40GB, 8.0, 535.104.05")
    path = save(tmp_path, library([code(80), ptx(80, "8.4")]))
    status, rows, _ = report("check", path, "--gpu=local")
    assert (status, pick(rows, "gpu_target", "verdict")) == (1, [("9.0", "none"), ("8.0", "native")])
    assert "not 535" in rows[0]["reason"]
    assert run("check", path, "--gpu=local", "--driver=550").code == 0


def test_local_amd_gpus(machine, tmp_path):
    machine(gfx=[0, 90010, 90010, 110501])
    status, rows, _ = report("check", save(tmp_path, amd.bundle("gfx90a")), "--gpu=local")
    assert (status, pick(rows, "gpu_target", "verdict")) == (1, [("gfx90a", "native"), ("gfx1151", "none")])


@pytest.mark.parametrize(("smi", "said"), [(None, "not on PATH"), ("No devices were found", "No devices were found")])
def test_no_local_gpu(smi, said, machine, tmp_path):
    machine(smi, status=6, gfx=[0])
    result = run("check", save(tmp_path, library([code(90)])), "--gpu=local")
    assert result.code == 2
    assert "no GPU found" in result.err
    assert said in result.err
