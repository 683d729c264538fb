import random
import re
import subprocess

import pytest
from msgspec.structs import replace

from gpubin.model import Kernel
from gpubin.vendors.amd.occupancy import occupancy
from tests.support import amd_code, tools

TARGETS = ["gfx906", "gfx908", "gfx90a", "gfx942", "gfx950", "gfx1010", "gfx1030", "gfx1100", "gfx1102", "gfx1150"]
TARGETS += ["gfx1151", "gfx1201", "gfx1010 -mwavefrontsize64", "gfx1100 -mwavefrontsize64"]
KERNEL = """
extern "C" __attribute__((global, amdgpu_flat_work_group_size({block}, {block}))) void k{n}(char* x) {{
    __attribute__((shared)) volatile char s[{shared}];
    *x = s[*x];
    asm volatile("" ::: "v{vector}", "s{scalar}");
}}
"""
PLAIN = Kernel("k", True, registers=32, scalar_registers=32, shared_bytes=0, wavefront_size=64, max_threads=1024)


@pytest.mark.parametrize("target", TARGETS)
def test_waves_equal_clangs_remark(target, tmp_path):
    processor, *flags = target.split()
    draw = random.Random(target)
    source, path = tmp_path / "k.hip", tmp_path / "k.co"
    cases = [
        {
            "block": draw.choice([32, 64, 96, 128, 192, 256, 320, 448, 768, 1024]),
            "shared": draw.randint(1, 2 ** draw.randint(8, 16)),
            "vector": draw.randint(1, draw.choice([30, 127, 255])),
            "scalar": draw.randint(10, 99),
        }
        for _ in range(40)
    ]
    source.write_text("".join(KERNEL.format(n=n, **case) for n, case in enumerate(cases)))
    command = [tools.llvm_tool("clang++", 22), "-c", "-O1", "-nogpuinc", "-nogpulib", "--offload-device-only", *flags]
    command += [f"--offload-arch={processor}", "--no-gpu-bundle-output", "-Rpass-analysis=kernel-resource-usage"]
    remarks = subprocess.run([*command, source, "-o", path], capture_output=True, text=True, check=True).stderr
    expected = re.findall(r"Function Name: (\w+).*?Occupancy \[waves/SIMD\]: (\d+)", remarks, re.DOTALL)
    assert len(expected) == len(cases)
    kernels = amd_code.kernels(path, occupancy=True)
    assert {name: each.waves_per_simd for name, each in kernels.items()} == {name: int(n) for name, n in expected}
    assert [kernels[f"k{n}"].static_shared_bytes for n in range(len(cases))] == [case["shared"] for case in cases]


@pytest.mark.parametrize("target", ["gfx906", "gfx942", "gfx1030", "gfx1100"])
def test_a_hint_is_the_smallest_change_that_gives_what_it_says(target):
    draw = random.Random(target)
    fields = {"register": "registers", "scalar register": "scalar_registers", "shared byte": "shared_bytes"}
    for _ in range(300):
        needs = {"registers": draw.randint(1, 256), "scalar_registers": draw.randint(1, 108)}
        kernel = replace(PLAIN, **needs, shared_bytes=draw.randint(0, 2 ** draw.randint(8, 17)))
        fit = occupancy(kernel, target, 64 * draw.randint(1, 16), 0)
        if fit.fraction == 1:
            assert (fit.limited_by, fit.hint) == (("waves",), None)
            continue
        block = int(match[1]) if (match := re.search(r"blocks of (\d+)", fit.hint)) else fit.block
        cuts = re.findall(rf"(\d+) fewer ({'|'.join(fields)})", fit.hint.replace(",", ""))
        lower = {fields[noun]: getattr(kernel, fields[noun]) - int(count) for count, noun in cuts}
        promised = int(re.search(r": (\d+) wave", fit.hint)[1])
        assert occupancy(replace(kernel, **lower), target, block, 0).waves_per_simd == promised > fit.waves_per_simd
        for name, value in lower.items():
            short = replace(kernel, **lower | {name: value + 1})
            assert occupancy(short, target, block, 0).waves_per_simd <= fit.waves_per_simd


@pytest.mark.parametrize(
    ("bounds", "given", "block", "assumed"),
    [
        ({}, None, 1024, True),
        ({}, 128, 128, False),
        ({"max_threads": 256}, None, 256, False),
        ({"required_threads": (16, 4, 2)}, None, 128, False),
    ],
)
def test_block_size(bounds, given, block, assumed):
    fit = occupancy(replace(PLAIN, **bounds), "gfx90a:xnack-", given, 0)
    assert (fit.block, fit.block_assumed) == (block, assumed)


def test_a_launch_that_cannot_happen_has_no_waves():
    too_wide = occupancy(replace(PLAIN, max_threads=256), "gfx942", 512, 0)
    too_much = occupancy(replace(PLAIN, shared_bytes=1), "gfx1100", 256, 65536)
    assert [(fit.fraction, fit.limited_by) for fit in (too_wide, too_much)] == [(0, ("block size",)), (0, ("shared",))]


def test_unknown_limits_give_no_answer():
    assert occupancy(PLAIN, "gfx1250", None, 0) is None
    assert occupancy(PLAIN, "gfx11-generic", None, 0) is None
    assert occupancy(replace(PLAIN, registers=None), "gfx942", None, 0) is None
