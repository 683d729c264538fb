"""`--strip` takes the builder's paths out of GPU code, and the vendors' tools still see the same code."""

import re
import struct

import pytest

import gpubin
from tests.support import compile, tools
from tests.support.builders import cuda, hosts, raw
from tests.support.cli import save

SECRET = "builders-home"
SOURCE = "__device__ __noinline__ int far(int x) { return x * x; }\n" + compile.ADD_ONE.replace("1;", "far(*out);")


def stripped(old):
    """The new file. Stripping that again must change nothing."""
    new = old.parents[1] / f"new{old.suffix}"
    assert SECRET.encode() in b"".join([old.read_bytes(), *images(old)])
    assert gpubin.prune(old, new, keep="*", strip=True).warnings == ()
    assert SECRET.encode() not in b"".join([new.read_bytes(), *images(new)])
    assert gpubin.summary(new, cache=False).lineinfo_objects == 0
    assert gpubin.prune(new, keep="*", strip=True).rows == ()
    return new


def images(path, kind=None):
    with gpubin.open(path) as binary:
        return [image.read() for image in binary.objects() if kind in (None, image.kind)]


def instructions(path):
    found = re.findall(r"/\*.*", tools.output(tools.cuobjdump(), "-sass", path))
    assert found
    return found


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("NVDISASM_PATH", str(tools.nvdisasm().parent))
    return tmp_path / SECRET


@pytest.mark.parametrize("flags", [["-lineinfo", "-Xfatbin=-compress=false"], ["-G"]], ids=["lineinfo", "G"])
def test_an_object_keeps_its_code_and_still_links(home, tmp_path, flags):
    # With a path that is absolute, nvcc writes it into each entry's header too.
    old, source = home / "k.o", save(home, SOURCE.encode(), "k.cu")
    targets = "-gencode=arch=compute_90,code=[sm_90,sm_120,compute_90]"
    tools.output(tools.nvcc(), targets, *flags, "-dc", source, "-o", old)
    new = stripped(old)
    assert instructions(new) == instructions(old)
    assert not re.search("identifier|has debug|line-info| -g ", tools.output(tools.cuobjdump(), "-ptx", new))
    assert gpubin.summary(new, cache=False).debug_objects == 2 * flags.count("-G")

    # For sm_120 nvlink compiles the Mercury code again, as a driver may.
    for target in ("sm_90", "sm_120"):
        for path in (old, new):
            tools.output(tools.nvcc().with_name("nvlink"), "-arch", target, path, "-o", path.with_suffix(".cubin"))
        assert instructions(new.with_suffix(".cubin")) == instructions(old.with_suffix(".cubin"))
    ptx = save(tmp_path, images(new, "ptx")[0].rstrip(b"\0"), "k.ptx")
    tools.output(tools.nvcc().with_name("ptxas"), "-arch=sm_90", ptx, "-o", tmp_path / "jit.cubin")


def test_a_library_with_line_tables(home):
    part = compile.cuda_object(home / "k.o", "sm_100", source=SOURCE, flags=["-lineinfo"])
    old = compile.library(home / "k.so", part)
    assert instructions(stripped(old)) == instructions(old)


@pytest.mark.parametrize("flags", [["-g"], ["-gline-tables-only", "--offload-compress"]], ids=["g", "lines"])
def test_hip(home, tmp_path, flags):
    old = compile.bundle(home / "k.hipfb", "gfx90a", "gfx942", flags=flags)
    new = stripped(old)
    assert gpubin.summary(new, cache=False).debug_objects == 0
    objdump = tools.llvm_tool("llvm-objdump")
    before, after = (
        [tools.output(objdump, "-d", save(tmp_path, code)) for code in images(path)] for path in (old, new)
    )
    assert before == after


def test_ptx_loses_only_its_debug_data(home):
    """Each piece in angle brackets goes. The whole is smaller than a history."""
    marked = (
        '// banner\n.version 8.0\n.target sm_80<, debug>\n.address_size 64\n<.file 1 "/builders-home/a.cu", 1, 2>\n'
        '.entry k() {\n.pragma "a // b .loc 1 2 3";\n'
        "<.loc 1 2 3, function_name $L0+4, inlined_at 1 5 6> ret; <// a.cu>\n}\n"
        "<.section .debug_str {\n$L0: .b8 0 // }\n}>\n<.section\t.debug_loc\t{\t}>\n"
    )
    before, after = (re.sub(pattern, "", marked).encode() for pattern in ("[<>]", "<[^>]*>"))
    old = save(home, cuda.fatbin(cuda.entry(before + b"\0", 80, kind=cuda.PTX)), "k.fatbin")
    assert images(stripped(old))[0].rstrip(b"\0") == after


def test_debug_data_that_alignment_keeps_in_the_file_is_zeroed(home):
    cubin = cuda.cubin(extra=[hosts.Section(".debug_line", SECRET.encode(), flags=0)])
    table, count = struct.unpack_from("<Q12xH", cubin, 40)
    for number in range(1, count):
        cubin = raw.patch(cubin, table + 64 * number + 48, "<Q", 128)
    assert len(images(stripped(save(home, cuda.fatbin(cuda.entry(cubin)), "k.fatbin")))[0]) >= len(cubin)


def test_a_header_loses_its_source_even_if_the_code_has_no_debug_data(home):
    old, image = home / "k.fatbin", f"--image3=kind=ptx,sm=80,file={save(home, cuda.ptx().rstrip(bytes(1)), 'k.ptx')}"
    tools.output(tools.nvcc().with_name("fatbinary"), f"--create={old}", "-64", f"--ident={home}/k.cu", image)
    assert images(stripped(old)) == images(old)


def test_debug_data_that_stays_gets_a_warning(home):
    compile.cuda_object(home / "lto.o", "lto_90", flags=["-lineinfo", "-dc"])
    save(home, cuda.ptx().rstrip(b"\0") + b'\n.file 1 "a.cu"\n', "loose.ptx")
    lto, loose = gpubin.prune(home, keep="*", strip=True).warnings
    assert "1 image" in lto and "LTO-IR" in lto and "1 image" in loose and "loose files" in loose
