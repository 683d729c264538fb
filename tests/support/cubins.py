"""Cubins assembled from PTX, what ptxas says about them, and what the reader finds in them."""

import re
import subprocess

from gpubin.io.limits import Limits
from gpubin.io.span import Span
from gpubin.model import Detail, Kernel, Location
from gpubin.vendors.nvidia import cubin
from tests.support import tools

HEADER = ".version 8.0\n.target sm_75\n.address_size 64\n"


def read(data: bytes, **detail) -> dict[str, Kernel]:
    span = Span.of(data, Location("test.cubin"))
    return {kernel.name: kernel for kernel in cubin.read(span, Detail(**detail), Limits().meter(span)).kernels}


def assemble(out, target, body, *flags) -> dict[str, dict[str, int]]:
    """Write a cubin, and give the figures that `ptxas -v` prints for each function under gpubin's names."""
    source = out.with_suffix(".ptx")
    source.write_text(body if ".version" in body else HEADER + body)
    command = [tools.nvcc().with_name("ptxas"), "-v", f"-arch={target}", *flags, source, "-o", out]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    patterns = {
        "stack_bytes": r"(\d+) bytes stack frame",
        "spill_store_bytes": r"(\d+) bytes spill stores",
        "spill_load_bytes": r"(\d+) bytes spill loads",
        "barriers": r"used (\d+) barriers",
        "static_shared_bytes": r"(\d+) bytes smem",
    }
    parts = re.split(r"Function properties for (\S+)", done.stderr)
    return {
        name: {field: int(match[1]) if (match := re.search(each, text)) else 0 for field, each in patterns.items()}
        for name, text in zip(parts[1::2], parts[2::2], strict=True)
    }
