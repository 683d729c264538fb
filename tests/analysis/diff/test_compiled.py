"""Pairs from nvcc and clang that differ in one known way. Each rule must fire on its own pair only."""

from functools import partial

import pytest

from tests.support import compile
from tests.support.cli import pick, rows
from tests.support.diffing import KERNEL_RULES, compared

nvcc, clang = compile.fatbin, compile.bundle
START = 'extern "C" __global__ void k(volatile int* p) {'
# Volatile loads and stores keep N values alive at once.
LIVE = """ int t[N];
_Pragma("unroll") for (int i = 0; i < N; i++) t[i] = p[i];
_Pragma("unroll") for (int i = 0; i < N; i++) p[i] = t[N - 1 - i];
"""
STACK = START + "volatile int t[N]; t[p[0]] = p[1]; p[2] = t[p[3]]; }"
SHARED = START + "volatile __shared__ int t[N]; t[p[0]] = p[1]; p[2] = t[p[3]]; }"
REGISTERS = START + LIVE + "}"
# Scalar registers spill into lanes of a vector register, so this needs no stack; v99 fixes the count of those.
SPILLS = (
    START
    + """ int t[N]; asm volatile("" ::: "v99");
_Pragma("unroll") for (int i = 0; i < N; i++) asm volatile("s_mov_b32 %0, 1" : "=s"(t[i]));
_Pragma("unroll") for (int i = 0; i < N; i++) asm volatile("s_cmp_eq_u32 %0, 1" :: "s"(t[i]));
}"""
)
DATA = "__device__ int table[N] = {1};" + START + "*p = table[*p]; }"


def resized(build, target, source, old, new):
    return [partial(build, source=source, flags=[f"-DN={size}"]) for size in (old, new)], [[target]] * 2


def retargeted(build, old, new):
    return [build] * 2, [old, new]


PAIRS = {
    "nvcc stack": resized(nvcc, "sm_90", STACK, 16, 64),
    "nvcc registers": resized(nvcc, "sm_90", REGISTERS, 4, 60),
    "nvcc shared": resized(nvcc, "sm_90", SHARED, 16, 64),
    "nvcc size": resized(nvcc, "sm_90", DATA, 16, 9000),
    "nvcc lost-gpu": retargeted(nvcc, ["sm_75", "sm_90"], ["sm_90"]),
    "clang stack": resized(clang, "gfx90a", STACK, 128, 256),
    "clang spills": resized(clang, "gfx90a", SPILLS, 4, 130),
    "clang registers": resized(clang, "gfx90a", REGISTERS, 4, 40),
    "clang shared": resized(clang, "gfx90a", SHARED, 16, 64),
    "clang size": resized(clang, "gfx90a", DATA, 16, 9000),
    "clang lost-gpu": retargeted(clang, ["gfx90a", "gfx942"], ["gfx942"]),
}
RULES = KERNEL_RULES + ",size:+20kB"


def failed(old, new):
    result = compared(old, new, "--fail-on", RULES)
    assert result["code"] == bool(result["failed"])
    return [rule.partition(":")[0] for rule in result["failed"]]


@pytest.mark.parametrize("name", PAIRS)
def test_a_rule_fires_on_its_own_pair_only(tmp_path, name):
    builds, targets = PAIRS[name]
    old, new = (builds[side](tmp_path / f"{side}.bin", *targets[side]) for side in (0, 1))
    assert failed(old, new) == [name.split()[1]]
    assert failed(new, old) == failed(new, new) == []


def test_newer_ptx_raises_the_driver_and_nothing_else(tmp_path):
    new = compile.fatbin(tmp_path / "new.fatbin", "compute_80", flags=["--compress-mode=none"])
    old = tmp_path / "old.fatbin"
    data = new.read_bytes()
    # One compiler writes one version, so the older one is written over it, in the text and in the entry's header.
    at = data.index(b".version ") + len(b".version ")
    old.write_bytes(data[:40] + b"\0\0\7\0" + data[44:at] + b"7.0" + data[at + 3 :])
    assert failed(old, new) == ["driver"]
    assert failed(new, old) == []


PRIVATE = """
namespace { struct Tag { int x; }; __global__ void hidden(int* p) { *p = 1; } __device__ int counter; }
namespace outer { namespace { __global__ void hidden(int* p) { *p = counter++; } } }
static __global__ void local(int* p) { *p = 2; }
static __device__ int helper(int x) { return x * 7; }
template <class T> __global__ void typed(T* p) { p->x = 3; }
template <int (*F)(int)> __global__ void apply(int* p) { *p = F(*p); }
void* KEEP[] = {(void*)hidden, (void*)outer::hidden, (void*)local, (void*)typed<Tag>, (void*)apply<helper>};
"""


@pytest.mark.parametrize(
    ("build", "targets", "flags"),
    [
        (compile.cuda_object, ["sm_90", "compute_90"], []),
        (compile.cuda_object, ["sm_90", "compute_90"], ["-rdc=true"]),
        (compile.hip_object, ["gfx90a"], []),
    ],
    ids=["nvcc", "nvcc-rdc", "clang"],
)
def test_private_kernels_pair_across_builds(tmp_path, build, targets, flags):
    old = build(tmp_path / "a/unit.o", *targets, source=PRIVATE, flags=[*flags, "-DKEEP=one"])
    new = build(tmp_path / "longer/b/unit.o", *targets, source=PRIVATE, flags=[*flags, "-DKEEP=other", "-DX"])
    if build is compile.cuda_object:
        assert set(pick(rows("kernels", old), "name")) != set(pick(rows("kernels", new), "name"))
    result = compared(old, new)
    assert result["kernels"] == {"added": 0, "removed": 0, "changed": 0, "identical": 5 * len(targets)}
    assert {"outer::{anonymous}::hidden", "local", "typed"} <= set(pick(rows("size", old, "--by=template"), "name"))
