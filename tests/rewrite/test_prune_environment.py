"""The torch environment, pruned in place as far as it goes, still works."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.support import corpus, tools
from tests.support.cli import run, save

TRITON = b"""
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget

@triton.jit
def double(values):
    places = values + tl.arange(0, 128)
    tl.store(places, 2 * tl.load(places))

source = triton.compiler.ASTSource(double, {"values": "*fp32"})
print(triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"][1:4].decode())
"""


@pytest.mark.large
def test_the_torch_environment_shrinks_and_works(monkeypatch):
    original = corpus.torch_environment()
    with tempfile.TemporaryDirectory(dir=original.parent) as folder:
        venv = shutil.copytree(original, Path(folder, "venv"), symlinks=True, copy_function=os.link)
        result = run("prune", venv, "--for", "h100", "--in-place", "--strip", "--compress")
        assert result.code == 0, result.err
        assert int(tools.output("du", "--summarize", "--bytes", venv).split()[0]) <= 3700e6
        assert run("check", venv, "--gpu", "h100").code == 0

        monkeypatch.setenv("TRITON_CACHE_DIR", f"{folder}/triton")
        python, program = (
            venv / "bin/python",
            "import torch; a = torch.arange(4.).reshape(2, 2); print((a @ a).tolist())",
        )
        assert tools.output(python, "-c", program, cwd=folder) == "[[2.0, 3.0], [6.0, 11.0]]\n"
        assert tools.output(python, save(Path(folder), TRITON, "kernel.py"), cwd=folder) == "ELF\n"
        tools.output(python, "-m", "pip", "check")
        tools.output(python, "-m", "pip", "uninstall", "--yes", "bitsandbytes")
        assert not list(venv.glob("lib/*/site-packages/bitsandbytes*"))
