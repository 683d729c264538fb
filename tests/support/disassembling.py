"""What the tests of `show` and of instruction-level diffs share."""

import os

from tests.support import tools


def put_tools_on_path(monkeypatch):
    """The pinned nvdisasm comes first, and none from this interpreter's packages."""
    tools.llvm_tool("llvm-objdump")
    monkeypatch.setenv("PATH", f"{tools.nvdisasm().parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr("gpubin.toolchain.tools._site_packages", list)
