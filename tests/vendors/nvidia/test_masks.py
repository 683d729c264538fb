"""The masked hash ignores where other code and data lie, and nothing else."""

import pytest

from tests.support import tools
from tests.support.cubins import assemble, read

SOURCE = """
#include <assert.h>
#include <stdio.h>
__device__ int g0[99], g1[9], g2[9];
#ifdef NEIGHBOUR
__device__ int extra[9];
__constant__ int c0[40];
extern "C" __global__ void a(int* p) { assert(*p); printf("a%d", g0[*p] + c0[*p] + extra[*p]); *p = *(int*)malloc(4); }
#endif
__constant__ int c1[8];
extern "C" __global__ void k(int* p, int* q, double* d) { *p = ARRAY[*FROM] * c1[INDEX]; *d *= FACTOR; printf("k"); }
#ifdef NEIGHBOUR
extern "C" __global__ void z(int* p) { assert(*p); printf("z%d", g0[*p]); }
#endif
"""
PLAIN = {"ARRAY": "g1", "FROM": "p", "INDEX": 2, "FACTOR": 0.123}
EDITS = {"ARRAY": "g2", "FROM": "q", "INDEX": 3, "FACTOR": 0.12300001}


@pytest.fixture(scope="module")
def variants(tmp_path_factory):
    folder = tmp_path_factory.mktemp("masking")
    (folder / "k.cu").write_text(SOURCE)
    changes = {"plain": {}, "beside": {"NEIGHBOUR": 1}} | {name: {name: value} for name, value in EDITS.items()}
    return {
        title: tools.output(
            *(tools.nvcc(), "-ptx", "-arch=sm_75", folder / "k.cu", "-o", "-"),
            *(f"-D{name}={value}" for name, value in (PLAIN | change).items()),
        )
        for title, change in changes.items()
    }


@pytest.mark.parametrize("flags", [(), ("-c",)], ids=["whole", "relocatable"])
@pytest.mark.parametrize("target", ["sm_75", "sm_86", "sm_90", "sm_100", "sm_120"])
def test_neighbours_do_not_count_and_edits_do(target, flags, variants, tmp_path):
    found = {}
    for title, source in variants.items():
        assemble(tmp_path / "k.cubin", target, source, *flags)
        found[title] = read((tmp_path / "k.cubin").read_bytes(), code_hash=True)["k"]
    plain, beside = found.pop("plain"), found.pop("beside")
    assert flags or plain.code_hash != beside.code_hash
    assert plain.masked_hash == beside.masked_hash
    assert [title for title, edited in found.items() if edited.masked_hash == plain.masked_hash] == []
