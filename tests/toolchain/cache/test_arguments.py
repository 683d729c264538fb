"""Files that reach a compile through its arguments are tracked, or else the result is not stored."""

import tempfile
from pathlib import Path

import msgspec
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from gpubin.toolchain.cache import store
from tests.support import tools
from tests.support.building import Project, kernel_names, script, source, write
from tests.support.cli import pick, rows

PTX = ".version 8.0\n.target sm_80\n.address_size 64\n.visible .entry {}()\n{{\nret;\n}}\n"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path)


def code(row):
    return Path(row["path"]).read_bytes()


@pytest.mark.parametrize(
    ("arch", "flags", "variable", "files", "edited"),
    [
        ("compute_90", ["--options-file", "opts"], None, {}, "opts"),
        ("compute_90", [], "NVCC_APPEND_FLAGS", {}, "opts"),
        ("compute_90", [], "NVCC_PREPEND_FLAGS", {}, "opts"),
        ("compute_90", ["-optf=empty,outer"], None, {"empty": "-DX", "outer": "-optf opts"}, "opts"),
        ("gfx942", ["--config", "sub/c.cfg"], None, {"sub/c.cfg": "# it's @here\n@inner"}, "sub/inner"),
        (
            "gfx942",
            ["--config=sub/c.cfg"],
            None,
            {"sub/c.cfg": "--config=./d.cfg", "sub/d.cfg": "@<CFGDIR>/e"},
            "sub/e",
        ),
    ],
)
def test_an_edited_options_file(project, monkeypatch, arch, flags, variable, files, edited):
    path = write(Path("k.cu"), source("NAME"))
    if variable:
        monkeypatch.setenv(variable, "--options-file opts")
    for name, text in files.items():
        write(Path(name), text)
    for name in ("one", "two"):
        write(Path(edited), f"-DNAME={name}\n")
        assert kernel_names(project.one(path, arch=arch, flags=flags)) == [name]
    assert project.one(path, arch=arch, flags=flags)["cached"] and project.compiles == 2


@pytest.mark.parametrize(("word", "cached"), [("@opts", True), ("@$PWD/opts", False)])
def test_an_options_file_that_a_wrapper_names(project, word, cached):
    compiler = script(project.folder / "wrapper", f'exec "{tools.clang()}" "{word}" "$@"')
    path = write(Path("k.hip"), source("NAME"))
    for name in ("one", "two"):
        write(Path("opts"), f"-DNAME={name}")
        assert kernel_names(project.one(path, compiler=compiler)) == [name]
    assert project.one(path, compiler=compiler)["cached"] == cached


@pytest.mark.parametrize(
    ("text", "flags", "reason"),
    [
        (r'asm(".include \"more\"");', [], "uses .include"),
        (r'asm("\n.INC" "LUDE \"more\"");', [], "uses .INCLUDE"),
        (r'asm(".incbin \"more\"");', [], "uses .incbin"),
        ("", ["-Xoffload-linker", "-L."], "the linker searches"),
        ("", ["-Xoffload-linker", "script"], "script names further files"),
        ("struct S { int include; } s; int f() { return s.include + 1; }", [], None),
    ],
)
def test_inputs_that_cannot_be_known_are_not_stored(project, text, flags, reason):
    write(Path("more"), "\n")
    write(Path("script"), "INCLUDE more\n")
    result = project.run(write(Path("k.hip"), source(before=text)), flags=flags)
    assert (result.code, len(list(project.cache.rglob("*.entry")))) == (0, reason is None)
    assert reason is None or reason in result.err


def test_an_entry_recorded_by_older_rules_is_listed_but_not_served(project):
    path = write(Path("k.hip"), source())
    project.one(path)
    [entry] = project.cache.rglob("*.entry")
    record, image = store.read_entry(str(entry))
    entry.unlink()
    facts = {kind: each for kind, each in record.facts.items() if kind != "rules"}
    store.Store(project.cache).put(msgspec.structs.replace(record, facts=facts), image)
    assert pick(rows("cache", "--cache-dir", project.cache), "target") == ["gfx942"]
    assert project.one(path)["reason"] == "the entry is from another version of gpubin"
    assert project.one(path)["cached"]


def test_ptx_is_assembled_and_cached(project):
    for name in ("one", "two"):
        path = write(Path("k.ptx"), PTX.format(name))
        row = project.one(path, arch="sm_90,compute_90")
        assert (Path(row["path"]).name, kernel_names(row)) == ("k.cubin", [name])
    assert project.one(path, arch="sm_90")["cached"] and project.compiles == 2
    refused = project.run(path, arch="compute_90")
    assert refused.code == 2 and "only for sm_ targets" in refused.err


VERSIONS = {
    "value.h": ("#define A 1", "#define A 2"),
    "nested": ("-DB=1", "-DB=2"),
    "sub/inner": ("-DC=1", "-DC=2"),
    "exports": ("{ global: *; };", "{ global: k*; local: *; };"),
}


@settings(max_examples=3, deadline=None, suppress_health_check=list(HealthCheck))
@given(edits=st.lists(st.sampled_from(sorted(VERSIONS)), min_size=1, max_size=3))
@example(edits=[*VERSIONS, "exports"])
def test_every_hit_equals_a_fresh_compile(tmp_path, monkeypatch, edits):
    project = Project(Path(tempfile.mkdtemp(dir=tmp_path)))
    monkeypatch.chdir(project.folder)
    text = '#include "value.h"\nextern "C" __global__ void other(int* p) { *p = A + 10 * B + 100 * C; }'
    path = write(Path("k.hip"), source(before=text))
    write(Path("outer"), "@nested")
    write(Path("sub/c.cfg"), "@inner")
    flags = ["@outer", "--config", "sub/c.cfg", "-Xoffload-linker", "--version-script=exports"]
    state, seen = dict.fromkeys(VERSIONS, 0), set()
    for edited in (None, *edits, None):
        if edited:
            state[edited] ^= 1
        for name, version in state.items():
            write(Path(name), VERSIONS[name][version])
        compiles = project.compiles
        row = project.one(path, flags=flags)
        assert row["cached"] == (tuple(state.values()) in seen) == (project.compiles == compiles)
        seen.add(tuple(state.values()))
        if row["cached"]:
            assert code(row) == code(project.one(path, "--no-cache", "-o", "fresh", flags=flags))
