"""Files that change between runs, and answers with and without the cache."""

import os
import time
from functools import cache

from gpubin.io import stamps
from tests.support.builders import amd, cuda, hosts
from tests.support.checking import code, cubin, library, ptx
from tests.support.cli import run
from tests.support.environments import loading, shared

AMPERE, HOPPER_ONLY = library([code(80)]), library([code(90)])


@cache
def contents():
    """By name, what each file may hold. Many versions of one have the same size."""
    bad = cuda.entry(cubin(90)[:64].ljust(len(cubin(90)), b"\0"), 90)
    fatbins = [[code(80, "k1"), code(90, "k2")], [code(75, "k1"), code(90, "k2")], [code(80, "k1"), bad], [ptx(80)]]
    gpu = [(".nv_fatbin", cuda.fatbin(code(80), code(90)) + cuda.fatbin(*entries)) for entries in fatbins]
    moved = [{"lib/libx.so#0": {target: amd.code_object(target)}} for target in ("gfx942", "gfx1100")]
    return {
        "a/__init__.py": [loading(name).encode() for name in ("libone.so", "libtwo.so")] + [b"import b\n"],
        "a/libone.so": [shared("libone.so", takes={"libb.so": ["f"]}, runpath="$ORIGIN/../b", gpu=one) for one in gpu],
        "a/libtwo.so": [library(entries, rodata=cuda.fatbin(code(90, "k9"))) for entries in fatbins] + [b"<html>"],
        "a/libthree.a": [hosts.ar({"x.o": library(entries), "y.o": AMPERE}) for entries in fatbins],
        "a/data.txt": [b"x" * len(AMPERE), AMPERE, hosts.zipped({"in.so": HOPPER_ONLY})],
        "b/libb.so": [shared("libb.so", gives=[name]) for name in "fg"],
        "b/kernels/k_sm80.cubin": [cubin(80), cubin(86)],
        "b/kernels/k_sm90.cubin": [cubin(90), cubin(75)],
        "b/lib/libx.so": [amd.kpack_split("lib/libx.so", [f"../{name}/x_@GFXARCH@.kpack"]) for name in ("k", "j")],
        "b/k/x_gfx942.kpack": list(map(amd.kpack, moved)),
        "b/k/x_gfx1100.kpack": list(map(amd.kpack, moved[::-1])),
    }


def settle():
    """A file that has only just changed is not remembered."""
    time.sleep(3 * stamps.TICK_NS / 1e9)


def both_ways(*words):
    """The answer from the cache, which must be that of a run without one."""
    settle()
    cached = run(*words, "-j1")
    assert cached == run(*words, "-j1", "--no-cache")
    return cached


def edit_unseen(path, data):
    """In place, with the same size and the same time of the last write."""
    before = os.stat(path)
    assert len(data) == before.st_size
    with open(path, "r+b") as file:
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
