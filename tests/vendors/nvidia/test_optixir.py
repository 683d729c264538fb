"""OptiX-IR is listed, and nothing is claimed about what is in it."""

import gpubin
from tests.support import tools
from tests.support.cli import run


def test_what_nvcc_writes(tmp_path):
    (tmp_path / "ray.cu").write_text('extern "C" __global__ void __raygen__r() {}')
    path = tmp_path / "ray.optixir"
    tools.output(tools.nvcc(), "--optix-ir", "-arch=compute_86", "ray.cu", "-o", path, cwd=tmp_path)
    summary = gpubin.summary(path)
    assert (summary.kinds, summary.targets) == ({"optixir": 1}, ("compute_86",))
    assert (summary.kernels, summary.libraries[0].kernels, summary.unreadable_objects) == (None, None, 1)
    assert "Kernels   unknown" in run("summary", path).out
    [row] = gpubin.check(path, "H100").rows
    assert row.verdict == "unknown" and "link" not in row.reason

    (tmp_path / "k.ptx").write_text(".version 8.0\n.target sm_75\n.visible .entry k()\n{\nret;\n}\n")
    assert "Kernels   at least 1 " in run("summary", tmp_path).out
