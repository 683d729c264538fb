"""`gpubin build` with real compilers: names, options, failures and bundles."""

import re
from pathlib import Path

import pytest

import gpubin
from gpubin.vendors.nvidia import fatbin
from tests.support import building, tools
from tests.support.building import FREESTANDING, Project, kernel_names, script, source, write
from tests.support.cli import SAMPLES, pick, rows, run


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "my project")


@pytest.fixture
def hip(project):
    return write(project.folder / "k.hip", source())


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def notes(path):
    return tools.output(tools.llvm_tool("llvm-readelf"), "--notes", path)


def test_plain_names_keep_only_xnack(project, hip):
    built = project.rows(hip, arch="gfx942:xnack+:sramecc+,gfx942:sramecc-,gfx90a:xnack-,gfx11-generic,gfx90a-xnack-")
    assert [(row["target"], str(Path(row["path"]).relative_to(project.out))) for row in built] == [
        ("gfx942:sramecc+:xnack+", "gfx942/k-xnack+.hsaco"),
        ("gfx942:sramecc-", "gfx942/k.hsaco"),
        ("gfx90a:xnack-", "gfx90a/k-xnack-.hsaco"),
        ("gfx11-generic", "gfx11-generic/k.hsaco"),
    ]
    assert len(files(project.out)) == 4
    for row in built:
        assert re.search(r"amdhsa\.target: +'?amdgcn-amd-amdhsa--([^'\n]+)", notes(row["path"]))[1] == row["target"]


@pytest.mark.parametrize(
    ("stem", "expected"),
    [
        ("Kernels", ["gfx90a/Kernels.so-000-gfx90a.hsaco", "gfx942/Kernels.so-000-gfx942-xnack+.hsaco"]),
        (
            "TensileLibrary_fallback",
            ["gfx90a/TensileLibrary_fallback_gfx90a.hsaco", "gfx942/TensileLibrary_fallback_gfx942-xnack+.hsaco"],
        ),
        ("TensileLibrary_gfx942", ["gfx942/TensileLibrary_gfx942-xnack+.hsaco"]),
        ("TensileLibrary_gfx90a", ["gfx90a/TensileLibrary_gfx90a.hsaco"]),
        # The name would be ..._gfx942_lazy-xnack+, in which gfx942-xnack+ does not occur.
        ("TensileLibrary_gfx942_lazy", []),
    ],
)
def test_tensile_names(project, stem, expected):
    path = write(project.folder / f"{stem}.cpp", source())
    result = project.run(path, "--layout", "tensile", arch="gfx90a,gfx942:sramecc+:xnack+")
    assert (result.code, sorted(files(project.out))) == (0, expected)
    assert (project.compiles, result.err.count("skipped")) == (len(expected), 2 - len(expected))


@pytest.mark.parametrize(
    ("words", "arch", "message"),
    [
        (["k.hip"], "gfx942:sramecc+:xnack+,gfx942:sramecc-:xnack+", "would both be written"),
        (["k.hip", "other/k.cpp"], "gfx942", "would both be written"),
        (["k.hip", "--bundle", "out/gfx942/k.hsaco"], "gfx942", "would both be written"),
        (["k.hip", "--bundle", "k.hip"], "gfx942", "is a source"),
        (["out/gfx90a/k.hsaco"], "gfx90a", "is a source"),
        (["k.hip", "j.hip", "--bundle", "b"], "gfx942", "one object for each target"),
        (["k.hip", "--bundle", "b"], "gfx942,gfx942:xnack+", "all or none"),
        (["k.hip", "--bundle", "b"], "gfx942,sm_90", "both AMD and NVIDIA"),
        (["k.hip", "--bundle", "other"], "gfx942", "not a regular file"),
        (["k.hip", "-o", "j.hip"], "gfx942", "is not a folder"),
        (["k.hip", "--compress"], "gfx942", "--bundle"),
        (["k.hip", "--build-id=sha3"], "gfx942", "kind of build id"),
        (["k.hip", "--asan"], "sm_90", "gfx targets"),
        (["k.hip"], "gfx942/../x", "not a target"),
        (["k.hip"], "gfx942:xnack", "not a target"),
        (["k.hip"], "gfx942:xnack+:xnack-", "both on and off"),
        (["absent.hip"], "gfx942", "absent.hip: cannot open"),
    ],
)
def test_bad_requests_compile_nothing(project, monkeypatch, words, arch, message):
    for name in ("k.hip", "j.hip", "other/k.cpp", "out/gfx90a/k.hsaco"):
        write(project.folder / name, source())
    project.wrapper(arch)
    before = files(project.folder)
    monkeypatch.chdir(project.folder)
    result = project.run(*words, arch=arch)
    assert result.code == 2
    assert message in result.err
    assert files(project.folder) == before


def test_one_failed_target_replaces_nothing(project, hip):
    options = {"arch": "gfx90a,gfx942"}
    project.rows(hip, "--bundle", project.out / "all", **options)
    before = files(project.out)
    hip.write_text(source("renamed", "#ifdef __gfx942__\n#error not on this one\n#endif"))
    result = project.run(hip, "--bundle", project.out / "all", **options)
    assert result.code == 1
    assert "k.hip for gfx942" in result.err and "k.hip:5:2: error: not on this one" in result.err
    assert "-cc1" not in result.err and "InstalledDir" not in result.err
    assert files(project.out) == before


def test_nvcc_s_message_is_shown_alone(project):
    result = project.run(write(project.folder / "k.cu", source(before="int x = undeclared;")), arch="sm_90")
    assert result.code == 1
    assert 'identifier "undeclared" is undefined' in result.err
    assert len(result.err.splitlines()) < 8


@pytest.mark.parametrize(
    ("last_step", "message"),
    [
        ('exec "{clang}" "$@" --no-offload-arch=gfx942:xnack+ --offload-arch=gfx90a', "made amdgpu for gfx90a"),
        ('exec "{clang}" "$@" --no-offload-arch=gfx942:xnack+ --offload-arch=gfx942', "made amdgpu for gfx942,"),
        ("exit 0", "made no GPU code\n"),
        ('for last; do :; done; "{clang}" "$@"; truncate -s 900 "$last"', "gfx942:xnack+"),
    ],
)
def test_the_output_is_read_back(project, hip, last_step, message):
    compiler = script(project.folder / "odd", last_step.format(clang=tools.clang()))
    result = project.run(hip, arch="gfx942:xnack+", compiler=compiler)
    assert result.code == 1
    assert message in result.err
    assert not project.out.exists() and not project.cache.exists()


def test_a_bundle_from_the_compiler_is_unpacked_without_a_bundler(project, hip):
    sample = SAMPLES / "amd/devz22.hipfb"
    wanted = rows("extract", sample, "-o", project.folder / "parts")[-1]
    compiler = script(project.folder / "bundling", f'for last; do :; done; cp "{sample}" "$last"')
    row = project.one(hip, arch=wanted["target"], compiler=compiler)
    assert Path(row["path"]).read_bytes() == Path(wanted["path"]).read_bytes()
    assert row["reason"] == "the compiler did not say which files it read"


def test_build_ids(project, hip):
    def length(*words):
        match = re.search(r"Build ID: (\w+)", notes(project.one(hip, *words)["path"]))
        return match and len(match[1])

    assert (length(), length("--build-id", "md5"), length("--build-id=none")) == (40, 32, None)


def test_asan_instruments_the_code(project, hip):
    # The sanitizer's runtime is in ROCm's device libraries, so here its symbols stay undefined.
    flags = ["-Xoffload-linker", "--unresolved-symbols=ignore-all"]
    for words in ([], ["--asan"]):
        row = project.one(hip, *words, arch="gfx90a:xnack+", flags=flags)
        assert (b"__asan_report" in Path(row["path"]).read_bytes()) == bool(words)
    assert "xnack+" in project.run(hip, "--asan", arch="gfx1100").err


def test_temporary_files_appear_even_when_the_cache_is_warm(project, hip):
    project.one(hip)
    assert not project.one(hip, "--save-temps")["cached"]
    [assembly] = (project.out / "gfx942/k.hsaco.temps").glob("*.s")
    assert "s_endpgm" in assembly.read_text()


def test_timings_and_warnings_go_to_standard_error(project, hip):
    hip.write_text(source(before="#warning look here"))
    for _ in ("compiled", "cached"):
        result = project.run(hip, "--timings")
        assert "warning: look here" in result.err
        assert re.search(r"(?s)\d  plan.*\d  look up.*\d  compile.*\d  write.*\d  total", result.err)
    assert project.compiles == 1


def test_targets_compile_at_the_same_time(project, hip):
    # Each compile waits for the other to have started.
    wait = f'echo run >> "{project.log}"; for i in $(seq 100); do [ $(wc -l < "{project.log}") = 2 ] && '
    compiler = script(project.folder / "meet", wait + f'exec "{tools.clang()}" "$@"; sleep 0.1; done; exit 1')
    assert len(project.rows(hip, "--jobs", "2", arch="gfx90a,gfx942", compiler=compiler)) == 2


def test_the_compiler_is_found_in_rocm_path_and_then_on_the_path(project, hip, monkeypatch):
    for name in ("rocm/bin/amdclang++", "path/hipcc", "path/clang++-9", "path/clang++-21"):
        script(project.folder / name, f"echo I am {name}; exit 1")
    words = ("build", hip, "--arch", "gfx942", "-o", project.out, "--no-cache")
    monkeypatch.setenv("PATH", str(project.folder / "path"))
    monkeypatch.setenv("ROCM_PATH", str(project.folder / "rocm"))
    assert "I am rocm/bin/amdclang++" in run(*words).err
    monkeypatch.delenv("ROCM_PATH")
    assert "I am path/clang++-21" in run(*words).err
    assert run(*words, "--compiler", "absent")[::2] == (2, "gpubin: absent: cannot run the compiler: no such program\n")


def test_both_vendors_in_one_call(project, hip):
    cuda = write(project.folder / "k.cu", source("NAME", "int list[] = {LIST}; static_assert(sizeof list == 8);"))
    built = gpubin.build(
        [hip, cuda],
        project.out,
        arch=["gfx942", "compute_90"],
        define=["NAME=from_cuda", "LIST=1,2"],
        flags=FREESTANDING,
        compiler=[tools.nvcc(), tools.clang()],
        cache=False,
    )
    assert [(row.source, row.target) for row in built.rows] == [(str(hip), "gfx942"), (str(cuda), "compute_90")]
    assert b".entry from_cuda" in files(project.out)["compute_90/k.ptx"]


@pytest.mark.parametrize(
    ("words", "magic"), [(["b.hipfb"], b"__CLANG"), (["b.ccob"], b"CCOB"), (["b", "--compress"], b"CCOB")]
)
def test_the_bundler_accepts_bundles(project, hip, monkeypatch, words, magic):
    monkeypatch.chdir(project.folder)
    built = project.rows(hip, "--bundle", *words, arch="gfx90a:xnack+,gfx90a:xnack-,gfx11-generic")
    assert Path(words[0]).read_bytes().startswith(magic)
    for row in built:
        target = f"--targets=hipv4-amdgcn-amd-amdhsa--{row['target']}"
        bundler = tools.llvm_tool("clang-offload-bundler")
        tools.output(bundler, "--unbundle", "--type=o", f"--input={words[0]}", target, "--output=one")
        assert Path("one").read_bytes() == Path(row["path"]).read_bytes()


def entry_headers(path):
    """Each entry's header and options, with the one size left out that depends on how PTX is spaced."""
    data, offset, found = path.read_bytes(), 16, []
    while offset < len(data):
        header = fatbin.EntryHeader._make(fatbin.ENTRY.unpack_from(data, offset))
        options = data[offset + 64 : offset + header.header_size]
        found.append((header._replace(payload_size=0) if header.kind == 1 else header, options))
        offset += header.header_size + header.payload_size
    return sorted(found)


def test_fatbinaries_are_as_nvidia_s(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    cuda, arch = write(project.folder / "k.cu", source()), "sm_90a,sm_100f,compute_90"
    project.rows(cuda, "--bundle", "plain.fatbin", arch=arch)
    built = project.rows(cuda, "--bundle", "small.fatbin", "--compress", arch=arch)
    assert sorted(files(project.out)) == ["compute_90/k.ptx", "sm_100f/k.cubin", "sm_90a/k.cubin"]
    gencode = [f"-gencode=arch=compute_{each.partition('_')[2]},code={each}" for each in arch.split(",")]
    tools.output(tools.nvcc(), "-fatbin", "-no-compress", *gencode, cuda, "-o", "theirs.fatbin")
    assert entry_headers(Path("plain.fatbin")) == entry_headers(Path("theirs.fatbin"))

    assert Path("small.fatbin").stat().st_size < Path("plain.fatbin").stat().st_size
    for name in ("plain", "small"):
        Path(name).mkdir()
        tools.output(tools.cuobjdump(), "-xelf", "all", f"../{name}.fatbin", cwd=name)
        assert set(files(Path(name)).values()) == {Path(row["path"]).read_bytes() for row in built[:2]}
        assert ".entry k(" in tools.output(tools.cuobjdump(), "-ptx", f"{name}.fatbin")


@pytest.mark.parametrize(
    "headers", [building.debian_hip_flags, pytest.param(building.current_hip_flags, marks=pytest.mark.large)]
)
def test_real_hip_headers(project, headers):
    path, mine = write(project.folder / "k.hip", building.REAL_SOURCE), project.folder / "include"
    words = ["build", path, "--arch", "gfx90a", "-I", mine, "-o", project.out, "--cache-dir", project.cache]
    words += ["--compiler", project.wrapper("gfx"), "--format", "csv", "--", *headers()]
    assert [",false," in run(*words).out, ",true," in run(*words).out, project.compiles] == [True, True, 1]
    assert kernel_names({"path": project.out / "gfx90a/k.hsaco"}) == ["scale"]
    assert pick(rows("list", project.out), "target") == ["gfx90a"]
    write(mine / "hip/hip_version.h", "#error shadowed")
    assert "error: shadowed" in run(*words).err
