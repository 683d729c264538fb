"""The build cache never serves a stale result, and starts no compiler when nothing has changed."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import gpubin
from gpubin.toolchain.cache import store
from tests.support import ROOT, building, tools
from tests.support.building import FREESTANDING, Project, kernel_names, script, source, write
from tests.support.cli import pick, rows, run

STORED = ROOT / "tests/stored/build-cache"


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "my project")


@pytest.fixture
def hip(project):
    write(project.folder / "name.h", "#define NAME old\n")
    return write(project.folder / "k.hip", source("NAME", '#include "name.h"'))


def entries(project):
    return sorted(project.cache.rglob("*.entry"))


def code(row):
    return Path(row["path"]).read_bytes()


def test_adding_a_target_compiles_only_that_one(project, hip):
    project.rows(hip, arch="gfx942:xnack+:sramecc+")
    assert pick(project.rows(hip, arch="gfx90a,gfx942:sramecc+:xnack+"), "cached") == [False, True]
    assert project.compiles == 2
    # The same file name, but other code.
    assert not project.one(hip, arch="gfx942:sramecc-:xnack+")["cached"]


@pytest.mark.parametrize(
    ("arch", "flags"), [("gfx942", []), ("gfx942", ["-g"]), ("sm_90,compute_90", []), ("sm_90", ["-G"])]
)
def test_a_hit_is_what_a_fresh_compile_gives(project, arch, flags):
    hidden = """
    static __global__ void local(int* out) { *out = __FILE__[*out]; }
    namespace { __global__ void unnamed(int* out) { *out = 2; } }
    void* used[] = {(void*)local, (void*)unnamed};
    """
    path = write(project.folder / "k.cu", source(before=hidden))
    project.rows(path, arch=arch, flags=flags)
    hits = project.rows(path, "-o", project.folder / "second", "--layout", "tensile", arch=arch, flags=flags)
    fresh = project.rows(path, "-o", project.folder / "third/deeper", "--no-cache", arch=arch, flags=flags)
    assert all(pick(hits, "cached")) and not any(pick(fresh, "cached"))
    assert list(map(code, hits)) == list(map(code, fresh))


def test_an_edit_that_keeps_the_size_and_time_is_seen(project, hip):
    header = project.folder / "name.h"
    project.one(hip)
    status = header.stat()
    header.write_text("#define NAME now\n")
    os.utime(header, ns=(status.st_atime_ns, status.st_mtime_ns))
    row = project.one(hip)
    assert (row["reason"], kernel_names(row)) == (f"{header} changed", ["now"])
    header.write_text("#define NAME old\n")
    row = project.one(hip)
    assert (row["cached"], kernel_names(row)) == (True, ["old"])


@pytest.mark.parametrize(
    ("arch", "test"), [("gfx90a,gfx942", "defined(__gfx942__)"), ("sm_80,sm_90", "__CUDA_ARCH__ == 900")]
)
def test_a_header_counts_only_for_the_targets_that_read_it(project, arch, test):
    header = write(project.folder / "only.h", "")
    path = write(project.folder / "k.cu", source(before=f'#if {test}\n#include "only.h"\n#endif'))
    project.rows(path, arch=arch)
    header.write_text("// changed")
    assert pick(project.rows(path, arch=arch), "cached") == [True, False]


@pytest.mark.parametrize("arch", ["gfx942", "compute_90"])
def test_each_new_header_that_shadows_one_is_a_miss(project, arch):
    top = project.folder
    write(top / "lib/outer.h", '#include "sub/name.h"\n')
    write(top / "system2/sub/name.h", "#define NAME first\n")
    (top / "present").mkdir()
    path = write(top / "src/k.cu", source("NAME", '#include "../lib/outer.h"'))
    words = [path, "-I", top / "missing", "-I", top / "present"]
    flags = [word for name in ("system1", "system2", "system3") for word in ("-isystem", top / name)]
    (top / "system3").mkdir()
    project.one(*words, arch=arch, flags=flags)
    for harmless in ("system3/sub/name.h", "present/other.h", "src/sub/name.h"):
        write(top / harmless, "#error not read\n")
    assert project.one(*words, arch=arch, flags=flags)["cached"]
    for folder in ("system1", "present", "missing", "lib"):
        write(top / folder / "sub/name.h", f"#define NAME in_{folder}\n")
        row = project.one(*words, arch=arch, flags=flags)
        assert kernel_names(row) == [f"in_{folder}"]
        assert row["reason"].endswith(f"{folder}/sub/name.h is new")


@pytest.mark.parametrize(
    ("text", "flags", "new"),
    [
        ('#define WHICH "name.h"\n#include WHICH', [], "src/name.h"),
        ("#include <next.h>", [], "b/name.h"),
        ('#include /* why */ \\\n "name.h"', [], "src/name.h"),
        ("", ["-include", "name.h"], "name.h"),
        ("#include <name.h>", ["-Irelative"], "a/name.h"),
    ],
)
def test_less_usual_includes_are_shadowed_too(project, monkeypatch, text, flags, new):
    monkeypatch.chdir(project.folder)
    write(Path("a/next.h"), "#include_next <name.h>\n")
    write(Path("c/name.h"), "#define NAME old\n")
    words = [write(Path("src/k.hip"), source("NAME", text)), "-Ia", "-Ib", "-Ic"]
    assert [project.one(*words, flags=flags)["cached"] for _ in range(2)] == [False, True]
    write(Path(new), "#define NAME fresh\n")
    assert kernel_names(project.one(*words, flags=flags)) == ["fresh"]


@pytest.mark.parametrize("test", ['__has_include("maybe.h")', "__has_include(<maybe.h>)", "HAS(<maybe.h>)"])
def test_a_header_that_is_only_tested_for(project, test):
    text = f"#define HAS(x) __has_include(x)\n#if {test}\n#define NAME yes\n#else\n#define NAME no\n#endif"
    words = [write(project.folder / "k.hip", source("NAME", text)), "-I", project.folder / "include"]
    assert [project.one(*words)["cached"] for _ in range(2)] == [False, True]
    header = write(project.folder / "include/maybe.h", "")
    assert kernel_names(project.one(*words)) == ["yes"]
    header.unlink()
    assert kernel_names(project.one(*words)) == ["no"]


@pytest.mark.parametrize(
    ("text", "words", "reason"),
    [
        ("const char* built = __TIME__;", [], "uses __TIME__"),
        ("const char* built = WHEN;", ["-DWHEN=__DATE__"], "a flag uses __DATE__"),
        ('#define H "x.h"\n#if __has_include(H)\n#endif', [], "a macro, not a file name"),
        ("", ["--build-id", "uuid"], "uuid"),
        ("// __DATE__ in a comment", [], None),
    ],
)
def test_what_cannot_be_checked_is_not_stored(project, text, words, reason):
    result = project.run(write(project.folder / "k.hip", source(before=text)), *words)
    assert (result.code, len(entries(project))) == (0, reason is None)
    assert reason is None or reason in result.err


def test_a_header_edited_during_the_compile(project, hip):
    edit = f'"{tools.clang()}" "$@" && echo "#define NAME now" > "{project.folder}/name.h"'
    compiler = script(project.folder / "editing", edit)
    row = project.one(hip, compiler=compiler)
    assert kernel_names(row) == ["old"] and row["reason"].endswith("name.h changed during the compile")
    assert kernel_names(project.one(hip, compiler=compiler)) == ["now"]


def test_flags_and_the_files_that_they_name(project, hip):
    project.one(hip)
    assert project.one(hip, "-DX=1")["reason"] == "the flags changed: added -DX=1"
    assert project.one(hip, flags=["-O1"])["reason"] == "the flags changed: added -O1, removed -DX=1"
    more = write(project.folder / "more", "-Dold=one")
    assert kernel_names(project.one(hip, flags=[f"@{more}"])) == ["one"]
    more.write_text("-Dold=two")
    assert kernel_names(project.one(hip, flags=[f"@{more}"])) == ["two"]


def test_the_environment(project, monkeypatch):
    path = write(project.folder / "k.cu", source("NAME", "#include <name.h>"))
    for name in ("one", "two"):
        monkeypatch.setenv("CPATH", str(write(project.folder / name / "name.h", f"#define NAME {name}\n").parent))
        row = project.one(path)
        assert kernel_names(row) == [name]
    assert row["reason"] == "the environment changed: CPATH"
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1")
    assert project.one(path)["cached"]
    monkeypatch.setenv("HIPCC_COMPILE_FLAGS_APPEND", "-O1")
    assert not project.one(path)["cached"]
    for name in ("three", "four"):
        monkeypatch.setenv("NVCC_PREPEND_FLAGS", f"-Dtwo={name}")
        assert kernel_names(project.one(path, arch="compute_90")) == [name]


def test_the_compiler_behind_one_path(project, hip, monkeypatch):
    def inner(folder, name):
        return script(project.folder / folder / "my-clang", f'exec "{tools.clang()}" -Dold={name} $MORE "$@"')

    outer = script(project.folder / "outer", 'exec my-clang "$@"')
    monkeypatch.setenv("PATH", f"{project.folder}/early:{project.folder}/late:{os.environ['PATH']}")
    for change, name in (
        (lambda: inner("late", "aaa"), "aaa"),
        (lambda: inner("late", "bbb"), "bbb"),
        (lambda: inner("early", "ccc"), "ccc"),
        (lambda: monkeypatch.setenv("MORE", "-Dccc=ddd"), "ddd"),
        (lambda: script(outer, 'exec my-clang "$@" -Dddd=eee'), "eee"),
    ):
        change()
        assert kernel_names(project.one(hip, compiler=outer)) == [name]
    assert project.one(hip, compiler=outer)["cached"]


def test_a_large_program_replaced_in_place(project, hip):
    def install(name):
        script(project.folder / "big", f'exec "{tools.clang()}" -Dold={name} "$@"\n' + "#" * 3_000_000)
        os.utime(project.folder / "big", (1, 1))
        return project.folder / "big"

    assert [kernel_names(project.one(hip, compiler=install(name))) for name in ("aaa", "bbb")] == [["aaa"], ["bbb"]]


def test_the_device_libraries(project, hip):
    libraries = shutil.copytree(building.device_libraries(), project.folder / "bitcode")
    options = {"arch": "gfx90a", "compiler": tools.clang(), "cache_dir": project.cache}

    def reason():
        flags = ["-nogpuinc", f"--rocm-device-lib-path={libraries}"]
        return gpubin.build(hip, project.out, flags=flags, **options).rows[0].reason

    assert [reason(), reason()] == ["not in the cache", None]
    shutil.copy(libraries / "oclc_finite_only_on.bc", libraries / "oclc_finite_only_off.bc")
    assert reason() == f"{libraries}/oclc_finite_only_off.bc changed"


ASSEMBLER_READS = {
    "stringified": '#define S(x) #x\n#define D(a, b) S(.a##b)\nasm(D(inc, lude) " \\"FILE\\"");',
    "joined": '#define A ".inc"\n#define B "lude"\nasm(A B " \\"FILE\\"");',
    "incbin": '#define A ".inc"\nasm(A "bin \\"FILE\\"");',
    "escaped": r'asm("\056include \"FILE\"");',
    "raw": 'asm(R"x(.inc)x" R"(lude "FILE")");',
    "assembler macro": r'asm(".macro get a, b\n\\a\\b \"FILE\"\n.endm\nget .inc, lude");',
    "repetition": r'asm(".irp a, lude\n.inc\\a \"FILE\"\n.endr");',
    "constexpr": """
        struct Text {
            char text[sizeof(R"(,include "FILE")")] = R"(,include "FILE")";
            constexpr Text() { text[0] = '.'; }
            constexpr const char* data() const { return text; }
            constexpr unsigned long size() const { return sizeof(text) - 1; }
        };
        asm((Text()));""",
}


@pytest.mark.parametrize("how", ASSEMBLER_READS)
def test_a_file_that_the_assembler_reads_under_another_spelling(project, how):
    more = project.folder / "more.s"
    text = f"__global__ void reader() {{\n{ASSEMBLER_READS[how].replace('FILE', str(more))}\n}}"
    path = write(project.folder / "k.hip", source(before=text))
    for word in ("EARLIEST", "YOUNGEST"):
        # clang never finishes if a kernel's length is not a multiple of four.
        write(more, f'.ascii "{word}"  \n')
        assert word.encode() in code(project.one(path))


def test_plain_assembly_and_a_directive_that_is_not_compiled_are_cached(project):
    text = r"""
    #ifdef ELSEWHERE
    asm(".include \"more.s\"");
    #endif
    static_assert(LETTER == 'a' && sizeof(WORDS) == 5);
    __attribute__((device)) void wait() { asm volatile("s_nop 0\n\t" R"(s_nop 1)" ::: "memory"); }
    #if LETTER != 'a'
    #error not the same macro
    #endif"""
    path = write(project.folder / "k.hip", source(before=text))
    assert [project.one(path, "-DLETTER='a'", '-DWORDS="$ a."')["cached"] for _ in range(2)] == [False, True]


def install_gcc(prefix, version, name, *, headers=True):
    """As much of a GCC as clang looks for, with one header."""
    triple = tools.output(tools.clang(), "-dumpmachine").strip()
    write(prefix / f"lib/gcc/{triple}/{version}/crtbegin.o", "")
    if headers:
        write(prefix / f"include/c++/{version}/name.h", f"#define NAME {name}\n")


@pytest.mark.parametrize("first", [None, "12"])
@pytest.mark.parametrize(
    ("flag", "old", "new"),
    [("--sysroot", "usr", "usr"), ("--sysroot", "usr", ""), ("--gcc-toolchain", "", "")],
)
def test_a_newer_gcc_that_clang_would_pick(project, flag, old, new, first):
    root = project.folder / "root"
    write(project.folder / "last/name.h", "#define NAME old\n")
    if first:
        install_gcc(root / old, first, "old")
    path = write(project.folder / "k.hip", source("NAME", "#include <name.h>"))
    flags = [f"{flag}={root}", "-idirafter", project.folder / "last"]
    assert kernel_names(project.one(path, flags=flags)) == ["old"]
    assert project.one(path, flags=flags)["cached"]
    install_gcc(root / new, "13", "newer")
    assert kernel_names(project.one(path, flags=flags)) == ["newer"]


def test_the_headers_of_a_gcc_that_had_none(project):
    root = project.folder / "root"
    install_gcc(root / "usr", "13", "newer", headers=False)
    write(root / "usr/include/name.h", "#define NAME old\n")
    path = write(project.folder / "k.hip", source("NAME", "#include <name.h>"))
    assert kernel_names(project.one(path, flags=[f"--sysroot={root}"])) == ["old"]
    write(root / "usr/include/c++/13/name.h", "#define NAME newer\n")
    assert kernel_names(project.one(path, flags=[f"--sysroot={root}"])) == ["newer"]


@pytest.mark.parametrize("new", ["opt/rocm-7.0.0", "opt/rocm"])
def test_a_newer_rocm_that_clang_would_pick(project, monkeypatch, new):
    monkeypatch.delenv("ROCM_PATH", raising=False)
    root = project.folder / "root"
    path = write(project.folder / "k.hip", source("NAME", "#include <name.h>"))
    # With -nogpuinc, clang would not add ROCm's headers. An empty wrapper spares the need for real ones.
    write(project.folder / "own/__clang_hip_runtime_wrapper.h", "")
    options = {"flags": [f"--sysroot={root}", "--offload-inc", "-I", project.folder / "own"]}
    for folder, major, name in (("opt/rocm-6.0.0", 6, "old"), (new, 7, "newer")):
        write(root / folder / "bin/.hipVersion", f"HIP_VERSION_MAJOR={major}\nHIP_VERSION_MINOR=0\n")
        write(root / folder / "include/name.h", f"#define NAME {name}\n")
        assert kernel_names(project.one(path, **options)) == [name]
        assert project.one(path, **options)["cached"]


def test_a_gcc_that_appears_on_nvccs_own_path(project):
    ahead = project.folder / "ahead"
    compiler = script(project.folder / "nvcc", f'PATH="{ahead}:$PATH" exec "{tools.nvcc()}" "$@"')
    path = write(project.folder / "k.cu", source("NAME"))
    assert kernel_names(project.one(path, arch="sm_90", compiler=compiler)) == ["NAME"]
    assert project.one(path, arch="sm_90", compiler=compiler)["cached"]
    script(ahead / "gcc", f'exec "{tools.need("gcc")}" -DNAME=newer "$@"')
    assert kernel_names(project.one(path, arch="sm_90", compiler=compiler)) == ["newer"]


def test_other_working_folders(project, hip, monkeypatch):
    project.one(hip)
    path = write(project.folder / "j.hip", source("NAME", "#include <name.h>"))
    for name in ("one", "two"):
        monkeypatch.chdir(write(project.folder / name / "include/name.h", f"#define NAME {name}\n").parent.parent)
        assert project.one("../k.hip")["cached"]
        assert kernel_names(project.one(path, "-Iinclude")) == [name]
        assert kernel_names(project.one(path, flags=["-Iinclude"])) == [name]
        # Debug information names the working folder.
        assert not project.one(hip, flags=["-g"])["cached"]


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-99] + b"?" + data[-98:]]
)
def test_a_damaged_entry_is_a_miss_and_is_mended(project, hip, damage):
    good = code(project.one(hip))
    [entry] = entries(project)
    entry.write_bytes(damage(entry.read_bytes()))
    assert pick(rows("cache", "--cache-dir", project.cache), "target") == [None]
    row = project.one(hip)
    assert (row["reason"], code(row)) == ("the entry was damaged", good)
    assert project.one(hip)["cached"]


def test_no_cache_neither_reads_nor_writes(project, hip):
    project.one(hip, "--no-cache")
    assert not project.cache.exists()
    project.one(hip)
    assert not project.one(hip, "--no-cache")["cached"]


def test_a_cache_that_cannot_be_written_fails_no_build(project, hip):
    write(project.cache, "a file")
    result = project.run(hip)
    assert result.code == 0 and "was not updated" in result.err


def test_builds_at_the_same_time(project, hip):
    command = [sys.executable, "-m", "gpubin", "build", hip, "--arch", "gfx90a,gfx942", "-o", project.out]
    command += ["--compiler", project.wrapper("gfx"), "--cache-dir", project.cache, "--", *FREESTANDING]
    running = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(3)]
    assert [each.wait() for each in running] == [0, 0, 0]
    assert len([path for path in project.cache.rglob("*") if path.is_file()]) == 2
    hits = project.rows(hip, arch="gfx90a,gfx942")
    assert all(pick(hits, "cached")) and list(map(kernel_names, hits)) == [["old"], ["old"]]


def test_eviction_by_age_and_then_by_least_recent_use(project, hip, monkeypatch):
    def held():
        return sorted(pick(rows("cache", "--cache-dir", project.cache), "target"))

    project.rows(hip, arch="gfx900,gfx906,gfx908")
    days = {"gfx900": 31, "gfx906": 20, "gfx908": 10}
    for row in gpubin.cache(project.cache).rows:
        os.utime(row.path, (time.time() - days[row.target] * 86400,) * 2)
    project.rows(hip, arch="gfx906,gfx90a")
    assert held() == ["gfx906", "gfx908", "gfx90a"]
    monkeypatch.setenv("GPUBIN_CACHE_MAX_SIZE", str(gpubin.cache(project.cache).bytes - 1))
    assert "Removed 1 entry" in run("cache", "--cache-dir", project.cache, "--trim").out
    assert held() == ["gfx906", "gfx90a"]


def test_clear_removes_only_entries(project, hip, monkeypatch):
    project.one(hip)
    [entry] = entries(project)
    others = [write(path, "mine") for path in (project.cache / "v1/notes", entry.with_name("my.entry"))]
    others.append(write(project.folder / "elsewhere" / entry.name, "mine"))
    (project.cache / "v1" / ("0" * 32)).symlink_to(others[-1].parent)
    assert "Removed 0 entries" in run("cache", "--clear", "--cache-dir", project.folder).out
    monkeypatch.setenv("GPUBIN_CACHE_DIR", str(project.cache))
    assert "Removed 1 entry" in run("cache", "--clear").out
    assert not entry.exists() and all(path.read_text() == "mine" for path in others)
    assert not project.one(hip)["cached"]


def test_an_entry_of_version_1_still_reads(tmp_path):
    """The entry was written by the first release, and must never be regenerated."""
    folder = shutil.copytree(STORED, tmp_path / "cache")
    assert pick(rows("cache", "--cache-dir", folder), "source", "target") == [("/project/k.hip", "gfx900")]

    def no_difference(facts):
        assert facts["place"] == {"/project/include/name.h": ""}

    settings = store.CompileSettings("/project/k.hip", "gfx900", "/usr/bin/clang++", ["-O3"], {})
    found = store.Store(folder).find(settings, no_difference)
    assert found.code == (ROOT / "tests/samples/minimal/bare.hsaco").read_bytes()
