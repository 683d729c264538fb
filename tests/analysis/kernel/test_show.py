"""`show`, against ptxas, nvdisasm, llvm-objdump and the comments in clang's assembly."""

import re
import shlex
import subprocess

import pytest

import gpubin
from tests.support import cli, compile, tools
from tests.support.disassembling import put_tools_on_path

SPILLY = """
extern "C" __global__ void LIMIT spilly(float* p, int n) {
  float a[40]; p += LANE;
  _Pragma("unroll") for (int i = 0; i < 40; i++) a[i] = p[i * n];
  for (int j = 0; j < n; j++) { _Pragma("unroll") for (int i = 0; i < 40; i++) a[i] = a[i] * a[(i + 7) % 40] + j; }
  _Pragma("unroll") for (int i = 0; i < 40; i++) p[i * n] = a[i];
}
extern "C" __global__ void array(int* p, int n) { volatile int a[64]; a[n] = *p; a[3] = n; *p = a[p[1]]; }
__global__ void f(int* p) { *p = 1; }
__global__ void f(int* p, int n) { *p = n; }
template <int N> __global__ void g(int (*p)[N]) { **p = N; }
template __global__ void g<3>(int (*)[3]);
"""
CUDA = SPILLY.replace("LIMIT", "").replace("LANE", "threadIdx.x")
HIP = SPILLY.replace("LIMIT", "__attribute__((amdgpu_num_vgpr(16), amdgpu_num_sgpr(24)))").replace(
    "LANE", "__builtin_amdgcn_workitem_id_x()"
)


@pytest.fixture(scope="module")
def fatbin(tmp_path_factory):
    out = tmp_path_factory.mktemp("show") / "k.fatbin"
    return compile.fatbin(out, "sm_90", "compute_90", source=CUDA, flags=["-maxrregcount=24"])


@pytest.fixture(autouse=True)
def _tools(monkeypatch):
    put_tools_on_path(monkeypatch)


def code_file(source, target, folder):
    with gpubin.open(source) as binary:
        return cli.save(folder, next(binary.objects(target=target)).read(), "code")


def test_resources_and_marked_spills_equal_what_ptxas_prints(fatbin, tmp_path):
    command = [tools.nvcc(), "-cubin", "-arch=sm_90", "-maxrregcount=24", "-Xptxas=-v", fatbin.with_suffix(".cu")]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    pattern = r"(?s)properties for spilly\s+(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) .*?Used (\d+) reg"
    stack, stores, loads, registers = map(int, re.search(pattern, said).groups())
    code, [row], _ = cli.report("show", fatbin, "--name", "spilly", "--target", "sm_90", "--asm")
    assert (code, row["kernel"]["registers"], row["kernel"]["stack_bytes"]) == (0, registers, stack)
    marked = [each["text"] for each in row["asm"] if each["spill"]]
    moved = [
        sum(16 if ".128" in text else 8 if ".64" in text else 4 for text in marked if opcode in text)
        for opcode in ("STL", "LDL")
    ]
    assert stores > 0 and moved == [stores, loads]
    assert cli.run("show", fatbin, "--name", "spilly", "--asm").out.count("// spill\n") == len(marked)


def test_a_cubin_lists_as_nvdisasm_does_and_a_local_array_is_no_spill(fatbin, tmp_path):
    whole = tools.output(tools.nvdisasm(), "-c", code_file(fatbin, "sm_90", tmp_path))
    section = whole.partition("\n.text.array:")[2].partition("//-----")[0]
    expected = [(int(at, 16), text.split()) for at, text in re.findall(r"/\*(\w{4})\*/(.*);", section)]
    [row] = gpubin.show(fatbin, "array", target="sm_90", asm=True).rows
    unlabelled = lambda words: re.sub(r"\.L_x_\d+", "", " ".join(words))  # noqa: E731
    assert [(each.address, unlabelled([each.text])) for each in row.asm] == [(a, unlabelled(w)) for a, w in expected]
    assert any("STL" in each.text for each in row.asm) and not any(each.spill for each in row.asm)


@pytest.mark.parametrize("target", ["gfx90a", "gfx1201"])
def test_amd_lists_as_llvm_objdump_does_and_marks_what_clang_calls_spills(target, tmp_path):
    bundle = compile.bundle(tmp_path / "k.hipfb", target, source=HIP)
    flags = ["-S", "-O2", "-nogpuinc", "-nogpulib", "--offload-device-only", f"--offload-arch={target}", "-o", "-"]
    assembly = tools.output(tools.clang(), *flags, tmp_path / "k.hip")
    [row] = gpubin.show(bundle, "spilly", asm=True).rows
    printed = tools.output(
        tools.llvm_tool("llvm-objdump"), "--disassemble-symbols=spilly", code_file(bundle, target, tmp_path)
    )
    expected = [" ".join(text.split()) for text in re.findall(r"(?m)^\t(.*?)//", printed)]
    assert [each.text.partition(" <")[0] for each in row.asm] == expected[: len(row.asm)]
    assert set(expected[len(row.asm) :]) <= {"s_nop 0", "s_code_end"}
    body = assembly.partition("\nspilly:")[2].partition(".Lfunc_end")[0]
    commented = ["Folded" in line for line in re.findall(r"(?m)^\t(?:scratch|buffer)_.*", body)]
    marked = [each.spill for each in row.asm if each.text.startswith(("scratch_", "buffer_"))]
    assert any(commented) and all(mark for mark, comment in zip(marked, commented, strict=True) if comment)
    # For gfx1201 a part of the array stays on the stack, where it cannot be told from spills.
    assert marked == commented or target == "gfx1201"
    [array] = gpubin.show(bundle, "array", asm=True).rows
    assert array.kernel.stack_bytes and not any(each.spill for each in array.asm)


def test_ptx_shows_its_own_text(fatbin):
    [row] = gpubin.show(fatbin, "array", target="compute_90", asm=True).rows
    lines = [each.text for each in row.asm]
    assert (lines[0], lines[-1], row.occupancy) == (".entry array(", "}", None)
    assert sum(".entry" in line for line in lines) == 1


def test_each_listed_name_can_be_pasted_back(fatbin):
    result = cli.run("show", fatbin, "--name", "*")
    assert result.code == 2 and "5 kernels match" in result.err and len(result.out.splitlines()) == 5
    for line in result.out.splitlines():
        again = cli.run("show", fatbin, *shlex.split(line))
        assert (again.code, again.out.splitlines()[0]) == (0, shlex.split(line)[1])


def test_no_match_and_bad_block(fatbin):
    result = cli.run("show", fatbin, "--name", "spil")
    assert result.code == 1 and "'*spil*'" in result.err
    assert cli.run("show", fatbin, "--name", "spilly", "--block", "0").code == 2


def test_a_missing_tool_gets_the_line_that_installs_it(fatbin, monkeypatch):
    monkeypatch.setattr("gpubin.toolchain.tools._folders", lambda *_: [])
    result = cli.run("show", fatbin, "--name", "spilly", "--asm")
    assert result.code == 2 and "pip install 'gpubin[nvidia-tools]'" in result.err
    assert cli.run("show", fatbin, "--name", "spilly").code == 0


@pytest.mark.parametrize(
    ("sample", "message"), [("cuda/legacy.sm_50.cubin", "SM50"), ("amd/cov2.hsaco", "v2 is not supported")]
)
def test_a_refusal_is_passed_on(sample, message, monkeypatch):
    programs = {"nvdisasm": tools.nvdisasm(), "llvm-objdump": tools.llvm_tool("llvm-objdump")}
    monkeypatch.setattr("gpubin.toolchain.tools.candidates", lambda tool: [str(programs[tool.name])])
    name = cli.rows("kernels", cli.SAMPLES / sample)[0]["name"]
    result = cli.run("show", cli.SAMPLES / sample, "--name", name, "--asm")
    assert result.code == 3 and message in result.err and "regs" in result.out
