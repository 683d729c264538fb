"""What can be checked with no device, and what is said when a device's library cannot be imported."""

import sys
from pathlib import Path

import numpy as np
import pytest

from gpubin.errors import GpubinError, MissingExtraError, UsageError
from gpubin.launch import Launch, Out, cuda, dry_run
from tests.support import cli, compile

SOURCE = """
#if __CUDA_ARCH__ < 900
#define MOST 64
#else
#define MOST 128
#endif
extern "C" __global__ void __launch_bounds__(MOST) fill(float* y, float a) { y[threadIdx.x] = a; }
"""
SAXPY = Path(__file__).parents[2] / "examples/saxpy.wgsl"


@pytest.fixture(autouse=True)
def no_extras(monkeypatch):
    for name in ("cuda.core", "wgpu"):
        monkeypatch.setitem(sys.modules, name, None)


@pytest.fixture(scope="module")
def fatbin(tmp_path_factory):
    return compile.fatbin(tmp_path_factory.mktemp("dry") / "k.fatbin", "sm_80", "sm_90", "compute_80", source=SOURCE)


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("f32:1 --block 64", 0, "The arguments fit"),
        ("f32:1", 0, "also needs the block size"),
        ("f32:1 --block 128", 0, "would fail on a GPU that uses the sm_80 image"),
        ("f32:1 --block 256", 2, "threads in a block, not 256"),
        ("", 2, "takes 2 arguments, not 1"),
        ("f64:1", 2, "takes 4 bytes"),
        ("i32:1", 2, "(f32), but was given int32"),
        ("f32:1 --kernel absent", 2, "no kernel matches absent"),
    ],
)
def test_a_cuda_kernel(fatbin, tmp_path, words, code, message):
    result = cli.run("run", fatbin, "y=out:f32:64", *words.split(), "--dry-run", "-o", tmp_path / "out")
    assert (result.code, message in result.out + result.err) == (code, True), result.err
    assert not (tmp_path / "out").exists()


def test_a_shader():
    x = np.ones(8, "f4")
    assert "was not compiled" in dry_run(Launch(SAXPY, 1), [np.float32(2), x, x, Out(x.copy())]).warnings[-1]
    with pytest.raises(UsageError, match="it has f32 where the argument has i32"):
        dry_run(Launch(SAXPY, 1), [np.int32(2), x, x, Out(x.copy())])


def test_a_shader_that_would_not_compile():
    with pytest.raises(GpubinError, match="may not compile"):
        dry_run(Launch(b"@group(0) @binding(0) var<storage x: f32; @compute fn f() {}", 1), [])


def test_an_absent_library():
    with pytest.raises(MissingExtraError, match=r"needs cuda\.core, which is not installed"):
        cuda.modules()


@pytest.mark.parametrize(
    "error", [ImportError("needs newer bindings"), ModuleNotFoundError("no pathfinder", name="cuda.pathfinder")]
)
def test_a_library_that_fails_to_import(monkeypatch, error):
    def fail(name):
        raise error

    monkeypatch.setattr(cuda.importlib, "import_module", fail)
    with pytest.raises(MissingExtraError, match=rf"cannot be imported \({error}\)"):
        cuda.modules()
