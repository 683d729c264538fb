"""Instruction counts against llvm-objdump. The tables come from a sweep of opcodes, and from none of these inputs."""

import bisect
import re
from collections import Counter

import pytest

import gpubin
from gpubin.model import Mix
from gpubin.vendors.amd import mix
from tests.support import amd_code, corpus, tools

# gpubin has no rules for the first, and LLVM has dropped the others.
NOT_COMPARED = ("gfx125", "gfx940", "gfx941")
READ_MODIFY_WRITE = {"add", "sub", "rsub", "inc", "dec", "min", "max", "and", "or", "xor", "pk"}
READ_MODIFY_WRITE |= {"cmpst", "cmpstore", "wrxchg", "storexchg"}


def class_of(mnemonic):
    """For code with no buffer accesses of its own, so that all of them are the compiler's, to scratch memory."""
    unit, operation, *_ = parts = [*mnemonic.split("_"), ""]
    if operation in ("mfma", "smfmac", "wmma", "swmmac"):
        return "tensor"
    if "atomic" in parts or (unit == "ds" and operation in READ_MODIFY_WRITE):
        return "atomic"
    if unit == "scratch" or (unit == "buffer" and operation in ("load", "store")):
        return "local"
    return "fp64" if unit == "v" and "f64" in parts else "other"


def disassembled(path):
    with gpubin.open(path) as binary:
        [target] = [each.target for each in binary.objects()]
    half_registers = ["--mattr=+real-true16"] if target.startswith(("gfx11", "gfx12")) else []
    listing = tools.output(tools.llvm_tool("llvm-objdump", 22), "-dtz", *half_registers, path)
    lines = re.findall(r"^\t(\S+).*// ([0-9A-F]{12}):", listing, re.MULTILINE)
    addresses = [int(address, 16) for _, address in lines]
    found = {}
    for start, size, name in re.findall(r"^(\w{16}) .* F \.text\t(\w{16}) (?:\S+ )?(\S+)$", listing, re.MULTILINE):
        first, last = (bisect.bisect_left(addresses, int(start, 16) + n) for n in (0, int(size, 16)))
        counts = Counter(class_of(mnemonic) for mnemonic, _ in lines[first:last])
        found[name] = Mix(last - first, counts["tensor"], 0, counts["fp64"], counts["atomic"], counts["local"], 0)
    return found


def counted(path):
    return {name: kernel.mix for name, kernel in amd_code.kernels(path, mix=True, functions=True).items()}


@pytest.mark.parametrize("package", ["jax-rocm7-plugin", "jax-rocm60-plugin", "hip-quant"])
def test_published_libraries(package, tmp_path):
    largest = {}
    with gpubin.open(corpus.fetch(package)) as binary:
        for each in binary.objects(kind="amdgpu"):
            data = each.read()
            if len(largest.get(each.target, b"")) < len(data) < 200_000 and not each.target.startswith(NOT_COMPARED):
                largest[each.target] = data
    instructions = 0
    for target, data in largest.items():
        path = tmp_path / "object.co"
        path.write_bytes(data)
        expected = disassembled(path)
        assert counted(path) == expected, target
        instructions += sum(each.instructions for each in expected.values())
    assert instructions > 1000


SOURCE = """
#define VECTOR(name, type, n) typedef type name __attribute__((ext_vector_type(n)))
VECTOR(f4, float, 4); VECTOR(f8, float, 8); VECTOR(i8, int, 8);
VECTOR(h4, _Float16, 4); VECTOR(h8, _Float16, 8); VECTOR(h16, _Float16, 16);
#define KERNEL extern "C" __global__ void
#define ID __builtin_amdgcn_workitem_id_x()
KERNEL tenth(float* x) { x[ID] *= 0.1; }
KERNEL atomics(int* x) {
    __shared__ int s[64];
    __atomic_fetch_add(x + ID, __atomic_fetch_add(s + x[ID], 1, __ATOMIC_RELAXED), __ATOMIC_RELAXED);
}
KERNEL array(int* x) { int a[900]; a[x[ID]] = x[2]; x[ID] = a[x[1]]; }
KERNEL spill(int* x) {
    int a = x[ID];
    asm volatile("" ::: EVERY_REGISTER);
    x[ID] = a;
}
KERNEL matrix(void* a, void* c) {
#if defined(__gfx950__)
    *(f4*)c = __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(*(i8*)a, *(i8*)a, *(f4*)c, 0, 0, 0, ID, 0, ID);
#elif defined(__GFX9__) && !defined(__gfx906__)
    *(f4*)c = __builtin_amdgcn_mfma_f32_16x16x16f16(*(h4*)a, *(h4*)a, *(f4*)c, 0, 0, 0);
#elif defined(__GFX11__)
    *(f8*)c = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(*(h16*)a, *(h16*)a, *(f8*)c);
#elif defined(__gfx1201__)
    *(f8*)c = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(*(h8*)a, *(h8*)a, *(f8*)c);
#endif
}
KERNEL long_forms() {
#if defined(__GFX10__) || defined(__GFX11__)
    asm volatile("image_sample v[0:3], [v4, v6, v8], s[0:7], s[8:11] dmask:0xf dim:SQ_RSRC_IMG_3D");
#endif
#if defined(__GFX11__) || defined(__gfx1201__)
    asm volatile("v_fma_f32_e64_dpp v0, v1, v2, v3 dpp8:[7,6,5,4,3,2,1,0]");
#endif
    asm volatile("v_mov_b32_dpp v0, v1 quad_perm:[1,0,3,2] row_mask:0xf bank_mask:0xf");
}
""".replace("EVERY_REGISTER", ", ".join(f'"v{n}"' for n in range(256)))


@pytest.mark.parametrize("target", ["gfx906", "gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201"])
def test_every_class(target, tmp_path):
    path = amd_code.code_object(tmp_path / "classes.co", target, SOURCE, "-w")
    found = counted(path)
    assert found == disassembled(path)
    assert found["tenth"].fp64 and found["atomics"].atomic and found["array"].local and found["spill"].local
    assert found["matrix"].tensor == (target not in ("gfx906", "gfx1030"))


def test_other_buffers_are_not_local(tmp_path):
    source = """extern "C" __global__ void k(int* x) {
        asm volatile("buffer_load_dword v0, off, s[%s], 0"); %s }"""
    array = "int a[900]; a[*x] = x[2]; *x = a[x[1]];"
    for registers, body, local in (("0:3", "", 0), ("20:23", array, 2)):
        path = amd_code.code_object(tmp_path / "buffer.co", "gfx90a", source % (registers, body))
        assert counted(path)["k"].local == local


def test_a_target_with_no_rules_has_no_mix(tmp_path):
    path = amd_code.code_object(tmp_path / "new.co", "gfx1250", 'extern "C" __global__ void k(int* x) { *x = 1; }')
    assert counted(path) == {"k": None}


@pytest.mark.parametrize("code", ["ffffffff", "0000ffbf", "ff02007e"], ids=["encoding", "opcode", "cut short"])
def test_what_cannot_be_decoded_is_unknown(code):
    found = mix.count(memoryview(bytes.fromhex(code)), "gfx942", is_kernel=True, has_stack=False)
    assert found == Mix(1, 0, 0, 0, 0, 0, 1)
