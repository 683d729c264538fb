"""How `local` finds this machine's GPUs, against a fake nvidia-smi, a stub libcuda and a fake sysfs."""

import os

import pytest

from gpubin.model import Gpu
from gpubin.vendors.amd import local as amd_local
from gpubin.vendors.nvidia import local as nvidia_local
from gpubin.vendors.nvidia.vendor import NVIDIA
from tests.support.builders import amd
from tests.support.checking import code, library, ptx
from tests.support.cli import pick, report, run, save
from tests.support.tools import need, output

LIBCUDA = """
#include <string.h>
int cuInit(unsigned flags) { return STATUS; }
int cuDriverGetVersion(int* version) { *version = 12060; return 0; }
int cuDeviceGetCount(int* count) { *count = 2; return 0; }
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDeviceGetName(char* name, int room, int device) { strncpy(name, "Stub", room); return 0; }
int cuDeviceGetAttribute(int* value, int which, int device) { *value = which == 75 ? 8 : MINOR; return 0; }
"""
MIXED = "NVIDIA H100, 9.0, 535.104.05, GPU-aa\nTesla T4, 7.5, 535.104.05, GPU-bb"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets what nvidia-smi prints, what libcuda says and which nodes the kernel lists. At first there is none."""
    programs, nodes = tmp_path / "bin", tmp_path / "nodes"
    monkeypatch.setattr(amd_local, "KFD_NODES", nodes)
    monkeypatch.setattr(nvidia_local, "OTHER_FOLDERS", ())
    for name in [name for name in os.environ if name.endswith(("_VISIBLE_DEVICES", "_ORDER")) or "HSA_" in name]:
        monkeypatch.delenv(name)

    def install(smi=None, status=0, gfx=(), libcuda=None, first="", **environment):
        # An empty library hides any real one.
        stub = save(tmp_path, b"", "lib/libcuda.so.1")
        if libcuda:
            output(need("gcc"), "-shared", "-fPIC", *libcuda, save(tmp_path, LIBCUDA.encode(), "stub.c"), "-o", stub)
        if smi is not None:
            save(programs, f"#!/bin/sh\n{first}\necho '{smi}'\nexit {status}\n".encode(), "nvidia-smi").chmod(0o755)
        for index, version in enumerate(gfx):
            save(nodes, f"gfx_target_version {version}\nunique_id {index}\n".encode(), f"{index}/properties")
        for name, value in {"PATH": programs, "LD_LIBRARY_PATH": stub.parent, **environment}.items():
            monkeypatch.setenv(name, str(value))

    return install


def test_local_nvidia_gpus_bring_their_driver(machine, tmp_path):
    machine("NVIDIA H100 80GB HBM3, 9.0, 535.104.05\n" * 2 + "NVIDIA A100-SXM4-40GB, 8.0, 535.104.05")
    path = save(tmp_path, library([code(80), ptx(80, "8.4")]))
    status, rows, _ = report("check", path, "--gpu=local")
    assert (status, pick(rows, "gpu_target", "verdict")) == (1, [("9.0", "none"), ("8.0", "native")])
    assert run("check", path, "--gpu=local", "--driver=550").code == 0


def test_forward_compatibility_gives_the_release_of_libcuda(machine):
    machine("Stub, 8.0, 470.82.01", libcuda=["-DSTATUS=0", "-DMINOR=0"])
    assert nvidia_local.local_gpus(NVIDIA)[0] == [Gpu("Stub", "nvidia", "8.0", 470, (12, 6))]


@pytest.mark.parametrize("smi", [None, "Orin (nvgpu), [N/A], [N/A]", "Orin (nvgpu), 8.7, 540.4.0"])
def test_a_jetson_has_a_release_and_no_branch(machine, smi):
    machine(smi, libcuda=["-DSTATUS=0", "-DMINOR=7"])
    assert nvidia_local.local_gpus(NVIDIA)[0] == [Gpu("Stub", "nvidia", "8.7", None, (12, 6))]


def test_a_libcuda_that_cannot_start_gives_no_release(machine):
    machine("RTX 3090, 8.6, 470.82.01", libcuda=["-DSTATUS=804", "-DMINOR=6"])
    (gpu,) = nvidia_local.local_gpus(NVIDIA)[0]
    assert (gpu.release, "804" in gpu.remark) == (None, True)


def test_an_old_nvidia_smi_gives_names_only(machine):
    first = 'case "$1" in *compute_cap*) exit 2;; "") echo "| CUDA Version: 11.4 |"; exit;; esac'
    machine("Tesla K80, 470.82.01, GPU-aa", first=first)
    assert nvidia_local.local_gpus(NVIDIA)[0] == [Gpu("Tesla K80", "nvidia", "3.7", 470, (11, 4))]


@pytest.mark.parametrize(
    ("setting", "order", "targets"),
    [("1", "PCI_BUS_ID", ["7.5"]), ("GPU-b", "", ["7.5"]), ("1", "", ["9.0", "7.5"]), ("", "", []), ("-1,0", "", [])],
)
def test_hidden_nvidia_gpus(machine, setting, order, targets):
    machine(MIXED, CUDA_VISIBLE_DEVICES=setting, CUDA_DEVICE_ORDER=order)
    assert [gpu.target for gpu in nvidia_local.local_gpus(NVIDIA)[0]] == targets


def test_local_amd_gpus(machine, tmp_path):
    machine(gfx=[0, 90010, 90010, 110501])
    status, rows, _ = report("check", save(tmp_path, amd.bundle("gfx90a")), "--gpu=local")
    assert (status, pick(rows, "gpu_target", "verdict")) == (1, [("gfx90a", "unknown"), ("gfx1151", "none")])


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, [("gfx1032", 0), ("gfx1036", 10)]),
        ({"CUDA_VISIBLE_DEVICES": "10"}, [("gfx1036", 0)]),
        ({"HIP_VISIBLE_DEVICES": "0", "CUDA_VISIBLE_DEVICES": "10"}, [("gfx1032", 0)]),
        ({"ROCR_VISIBLE_DEVICES": "10,0", "HIP_VISIBLE_DEVICES": "1,0"}, [("gfx1032", 0), ("gfx1036", 1)]),
        ({"ROCR_VISIBLE_DEVICES": "GPU-000000000000000b"}, [("gfx1036", 0)]),
        (
            {"HSA_OVERRIDE_GFX_VERSION": "10.3.0", "HSA_OVERRIDE_GFX_VERSION_11": "9.0.10"},
            [("gfx1030", 0), ("gfx90a", 10)],
        ),
    ],
)
def test_the_environment_selects_and_overrides_amd_gpus(machine, environment, expected):
    machine(gfx=[0, *[100302] * 10, 100306], **environment)
    found = amd_local.local_gpus()[0]
    assert [(gpu.target, gpu.visible_as) for gpu in found] == expected
    assert {bool(gpu.remark) for gpu in found} == {"HSA_OVERRIDE_GFX_VERSION" in environment}


@pytest.mark.parametrize(("smi", "said"), [(None, "not on PATH"), ("No devices were found", "No devices were found")])
def test_no_local_gpu(smi, said, machine, tmp_path):
    machine(smi, status=6, gfx=[0])
    result = run("check", save(tmp_path, library([code(90)])), "--gpu=local")
    assert result.code == 2
    assert "no GPU found" in result.err
    assert said in result.err
