"""PTX among other data: which bytes are found, and what `check` makes of them."""

import pytest

import gpubin
from tests.support import tools
from tests.support.cli import run

DATA = b"\x01\x02\x00\x03"
COMMENTS = b"//\n// Generated {\n//\n\n"


def module(name="k", version="8.0", sm=75, body="{ mov.u32 %r1, 1; }\nret;"):
    head = f".version {version}\n.target sm_{sm}\n.address_size 64\n"
    return f"{head}.visible .entry {name}()\n{{\n{body}\n}}\n".encode()


def helper(sm=30):
    """A module of a device runtime, as GCC links it to a program's kernels."""
    return module("barrier", "6.0", sm).replace(b".visible .entry", b".global .u32 waiting;\n.visible .func")


def found(tmp_path, data, name="data.bin"):
    (tmp_path / name).write_bytes(data)
    with gpubin.open(tmp_path / name) as binary:
        modules = [(each.found_by, each.read(), [k.name for k in each.kernels()]) for each in binary.objects()]
    return modules


def check(tmp_path, *modules, gpu="RTX 4070", driver=550):
    (tmp_path / "data.bin").write_bytes(DATA + b"\0".join(modules))
    return gpubin.check(tmp_path / "data.bin", gpu, driver=driver)


@pytest.mark.parametrize("before", [b"", DATA])
@pytest.mark.parametrize("between", [b"", b"\0"])
@pytest.mark.parametrize("after", [b"", b"\0", b"x}{\xea\x01"])
@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_modules_are_found_byte_for_byte(tmp_path, before, between, after, newline):
    long = module("b", body="{ mov.u32 %r1, 1; }\n" * 1000) + b'.file 1 "b.cu"\n'
    a, b = (text.replace(b"\n", newline) for text in (module("a"), COMMENTS + long))
    assert found(tmp_path, before + a + between + b + after) == [("search", a, ["a"]), ("search", b, ["b"])]


@pytest.mark.parametrize(
    "data",
    [
        b'ptx = """\n' + module() + b'"""\n',
        b"# A manual\n\nThis is a module:\n\n```\n" + module() + b"```\n",
        DATA + b'// Source for a run-time compiler\nconst char* text = R"(\n' + module() + b')";\0',
        DATA + module()[:-3] + b"\0",
        DATA + module().partition(b".visible")[0] + b"\0",
        DATA + module("%s") + b"\0",
    ],
)
def test_quotations_fragments_and_templates_are_not_modules(tmp_path, data):
    assert found(tmp_path, data) == []


def test_compiled_python_is_a_quotation(tmp_path):
    assert found(tmp_path, DATA + module(), "test.pyc") == []


@pytest.mark.parametrize(
    ("modules", "verdict"),
    [
        ([module()], "jit"),
        ([module(sm=90)], "none"),
        ([module(version="8.5")], "none"),
        ([module(version="8.5"), module()], "jit"),
        ([module("k_sm89", "8.5", 89), module("k_sm75")], "jit"),
        ([module("other", "8.7", 120), module()], "jit"),
        ([module("other", "8.5"), module()], "partial"),
        ([module("other", "8.5", 89), module()], "unknown"),
        ([module("WaitNs", "6.3", 70), module("other", "8.5", 89)], "none"),
        ([module(), helper()], "jit"),
        ([module(sm=90), helper()], "none"),
        ([module(version="8.5"), helper()], "none"),
        ([module(sm=90), helper(), module("__do_global_ctors__entry__mgomp", "6.0", 30)], "none"),
        ([helper()], "jit"),
    ],
)
def test_verdicts(tmp_path, modules, verdict):
    assert [row.verdict for row in check(tmp_path, *modules).rows] == [verdict]


def test_optix_has_its_own_message(tmp_path):
    assert check(tmp_path, module("__raygen__r", "8.5")).failures[0].error == "Unsupported .version"
    assert "unsupported toolchain" in check(tmp_path, module("k", "8.5")).failures[0].error


def test_the_driver_refuses_bare_ptx_for_a_newer_gpu_in_its_own_words(tmp_path):
    [string] = check(tmp_path, module(sm=90)).failures
    assert string.error == "a PTX JIT compilation failed"
    assert string.fix == "compile the module for 8.9 or an older GPU"
    (tmp_path / "k.ptx").write_bytes(module(sm=90))
    assert gpubin.check(tmp_path / "k.ptx", "RTX 4070").failures[0].error == string.error
    assert check(tmp_path, module("__raygen__r", sm=90)).failures[0].error is None


def test_a_program_that_gcc_offloads(tmp_path):
    source = """int main(void) {
        float a[64];
        #pragma omp target teams distribute parallel for map(from: a)
        for (int i = 0; i < 64; i++) a[i] = i;
        return a[1];
    }"""
    (tmp_path / "a.c").write_text(source)
    flags = ("-O2", "-fopenmp", "-foffload=nvptx-none", "-foffload-options=nvptx-none=-misa=sm_80 -Wa,--no-verify")
    tools.output(tools.offloading_gcc(), *flags, "a.c", "-o", "program", cwd=tmp_path)
    rows = gpubin.check(tmp_path / "program", "T4,A100").rows
    assert [(row.verdict, row.kernels) for row in rows] == [("none", ("main$_omp_fn$0",)), ("jit", ())]


def test_a_string_beside_a_fatbinary(tmp_path):
    text = module(version="9.1").decode()
    (tmp_path / "a.cu").write_text(f'extern const char text[] = R"({text})";\n__global__ void plain() {{}}\n')
    library = tmp_path / "libboth.so"
    tools.output(tools.nvcc(), "-c", "-Xcompiler=-fPIC", "-arch=sm_80", "a.cu", cwd=tmp_path)
    tools.output("g++", "-shared", "a.o", "-o", library, cwd=tmp_path)
    assert [row.kernels for row in gpubin.check(library, "A100", driver=580).failures] == [("k",)]
    assert [(row.verdict, row.min_driver) for row in gpubin.check(library, "A100").rows] == [("native", 590)]
    assert run("prune", library, "--for=A100", "-o", tmp_path / "pruned.so").code == 0
    assert text.encode() in (tmp_path / "pruned.so").read_bytes()
