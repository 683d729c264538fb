"""What the instruction mix costs: on a whole library beside plain `kernels`, and on one cubin beside other tools."""

import os
import sys

import gpubin
from benchmarks.reading import kernels
from benchmarks.timing import faster, in_turn, time_within
from tests.support import corpus, tools


def torch_mix(runs, scratch):
    plain = kernels(corpus.unpack("torch"))
    ours, theirs = in_turn(runs, [*plain, "--mix"], plain)
    yield time_within("`kernels --mix` on libtorch_cuda.so", "`kernels`", ours, theirs, 2)


def cuxray():
    folder = tools.CACHE / "tools" / "cuxray-0.6.0"

    def install():
        tools.output(sys.executable, "-m", "venv", "--clear", folder)
        tools.download("cuxray", folder / "bin/python", "-m", "pip", "install", "--quiet", "cuxray==0.6.0")

    return tools.cached(folder, install) / "bin" / "cuxray"


def one_cubin(runs, scratch):
    path = scratch / "one.cubin"
    with gpubin.open(corpus.unpack("torchvision")) as binary:
        path.write_bytes(max((each.read() for each in binary.objects() if each.target == "sm_90"), key=len))
    # cuxray runs the tools that it finds on PATH, and would otherwise download them.
    folders = [tool.parent for tool in (tools.nvdisasm(), tools.cuobjdump(), tools.nvcc())]
    search = os.pathsep.join([*map(str, folders), os.environ["PATH"]])
    ours, disassembler, peer = in_turn(
        runs,
        [*kernels(path), "--mix"],
        [tools.nvdisasm(), "--print-code", path],
        ["env", f"PATH={search}", cuxray(), "report", "--no-cache", path],
    )
    work = f"`kernels --mix` on a cubin of {path.stat().st_size / 1e6:.1f} MB"
    yield faster(work, "`nvdisasm`", ours, disassembler, 2)
    yield faster(work, "`cuxray report`", ours, peer, 2)


BENCHMARKS = {"torch": torch_mix, "cubin": one_cubin}
