import struct

import pytest

from gpubin.vendors.amd import codeobject
from tests.support import amd_code

SOURCE = """
__device__ int table[64];
__device__ __attribute__((noinline)) int helper(int x) { return x * x + 3; }
extern "C" __global__ void before(int* x) { *x = helper(table[*x]) + %d; }
extern "C" __global__ void edited(volatile int* x) { %s }
extern "C" __global__ void after(int* x) { table[*x] = helper(*x); }
"""


@pytest.mark.parametrize("target", ["gfx803", "gfx942", "gfx1030", "gfx1100", "gfx1201", "gfx1250"])
def test_only_an_edit_changes_the_masked_hash(target, tmp_path):
    old, grown, constant = (
        amd_code.kernels(amd_code.code_object(tmp_path / "k.co", target, SOURCE % edit), code_hash=True)
        for edit in ((1000, "*x = 1;"), (1000, "*x += 1;" * 60), (1001, "*x = 1;"))
    )
    for name in ("before", "after"):
        assert old[name].code_hash != grown[name].code_hash
        assert old[name].masked_hash == grown[name].masked_hash
    assert old["edited"].masked_hash != grown["edited"].masked_hash
    assert old["before"].masked_hash != constant["before"].masked_hash


@pytest.mark.parametrize(("distance", "kept"), [(16, True), (-4, True), (4096, False), (-4096, False)])
def test_a_long_branch_is_part_of_the_code(distance, kept):
    # s_getpc_b64 s[4:5]; s_add_u32 s4, s4, low; s_addc_u32 s5, s5, high; s_endpgm
    code = struct.pack("<IIiIiI", 0xBE841C00, 0x8004FF04, distance, 0x8205FF05, distance >> 32, 0xBF810000)
    assert (codeobject.masked(memoryview(code), codeobject.getpc_pattern("gfx942")) is None) == kept
