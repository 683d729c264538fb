"""Class counts equal nvdisasm's. The opcode tables come from a sweep, so no library here helped to make them."""

import struct
from collections import Counter
from pathlib import Path

import pytest
from msgspec import structs

import gpubin
from gpubin.model import Mix
from tests.support import corpus
from tests.support.builders.cuda import Function, cubin
from tests.support.cubins import assemble, read
from tests.support.oracles import nvdisasm

RARE = """.version 8.7
.target {target}
.address_size 64
.visible .entry k(.param .u64 out) {{
    .reg .b64 p; .reg .b32 a, s; .reg .f32 f<4>; .reg .f64 d;
    .shared .align 128 .b8 tile[256];
    ld.param.u64 p, [out]; ld.global.b32 a, [p]; ld.global.f64 d, [p+8]; ld.global.v4.f32 {{f0, f1, f2, f3}}, [p+16];
    mov.u32 s, tile;
    mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {{f0, f1, f2, f3}}, {{a, a}}, {{a}}, {{f0, f1, f2, f3}};
    cp.async.bulk.global.shared::cta.bulk_group [p], [s], 128;
    cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [p, {{a}}], [s];
    {special}
    mul.f64 d, d, d; red.global.add.f64 [p], d; st.global.v4.f32 [p], {{f0, f1, f2, f3}};
    ret;
}}
"""
SPECIAL = {
    "sm_90a": "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {f0, f1, f2, f3}, p, p, 1, 1, 1, 0, 0;",
    "sm_100a": "tcgen05.mma.cta_group::1.kind::f16 [a], p, p, a, {a, a, a, a}, 1;",
    "sm_120a": "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {f0,f1,f2,f3}, {a,a,a,a}, {a,a}, {f0,f1,f2,f3};",
}


def agreed(path: Path) -> Counter:
    """The totals of a cubin, once every function has matched."""
    found = {name: structs.asdict(each.mix) for name, each in read(path.read_bytes(), mix=True, functions=True).items()}
    totals = sum(map(Counter, found.values()), Counter())
    for counts in found.values():
        del counts["unknown"]
    assert found == nvdisasm.mixes(path)
    return totals


@pytest.mark.parametrize("target", SPECIAL)
def test_tensor_and_tma_instructions(target, tmp_path):
    assemble(tmp_path / "k.cubin", target, RARE.format(target=target, special=SPECIAL[target]))
    totals = agreed(tmp_path / "k.cubin")
    assert totals["tensor"] >= 2 and totals["tma"] == 2 and totals["fp64"] and totals["atomic"]
    assert not totals["unknown"]


def test_published_libraries(tmp_path):
    totals, largest = Counter(), {}
    for member in corpus.find("torchvision").members:
        with gpubin.open(corpus.unpack("torchvision", member.path)) as binary:
            for data, target in ((each.read(), each.target) for each in binary.objects() if each.kind == "cubin"):
                for kernel in read(data, mix=True).values():
                    totals.update(structs.asdict(kernel.mix))
                if len(largest.get((member.path, target), b"")) < len(data) < 400_000:
                    largest[member.path, target] = data
    assert totals["unknown"] < totals["instructions"] / 1000
    compared = Counter()
    for data in largest.values():
        (tmp_path / "k.cubin").write_bytes(data)
        compared += agreed(tmp_path / "k.cubin")
    assert len({target for _, target in largest}) >= 5
    assert compared["instructions"] > 50_000 and compared["fp64"] and compared["atomic"]


@pytest.mark.parametrize(
    ("sm", "expected"), [(70, None), (80, Mix(2, 0, 0, 1, 0, 0, 1)), (250, Mix(2, 0, 0, 0, 0, 0, 2))]
)
def test_what_is_not_in_the_tables_is_unknown(sm, expected):
    dadd_and_no_opcode = struct.pack("<4Q", 0x7229, 0, 0x7000, 0)
    (kernel,) = read(cubin(sm, [Function(code=dadd_and_no_opcode)]), mix=True).values()
    assert kernel.mix == expected
