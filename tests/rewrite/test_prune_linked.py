"""Libraries and executables from real linkers get smaller, and still load with every wrapper on its container."""

import shutil

import pytest
from elftools.elf.elffile import ELFFile

from tests.support import compile, tools, wrappers
from tests.support.builders import cuda
from tests.support.cli import SAMPLES, pick, rows, save
from tests.support.linking import assemble, link, make_parts, patchelf, symbols
from tests.support.pruning import prune, stripped
from tests.support.rebuilding import rebuilt

KEEP = ("sm_80", "gfx942")


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    return make_parts(tmp_path_factory.mktemp("parts"))


def check_pruned(old, *, keep=KEEP, executable=False, strip=True):
    """Prune, and check all that a user relies on. Returns the new file and its row."""
    new, again = old.with_name(f"pruned-{old.name}"), old.with_name("again")
    (row,) = prune(old, new, "--keep", ",".join(keep))["rows"]
    wrappers.assert_same_layout(old, new)
    expected = wrappers.only(wrappers.in_memory(old, executable=executable), *keep)
    for path in [new, stripped(new)] if strip else [new]:
        assert wrappers.in_memory(path, executable=executable) == expected
    assert prune(new, again, "--keep", ",".join(keep))["rows"] == []
    assert again.read_bytes() == new.read_bytes()
    return new, row


def saving(row):
    return row["old_bytes"] - row["new_bytes"]


each_linker = pytest.mark.parametrize("linker", ["bfd", "lld"])
every_linker = pytest.mark.parametrize("linker", ["bfd", "gold", "lld", "mold"])
each_kind = pytest.mark.parametrize("kind", ["-shared", "-pie", "-no-pie"])


@each_linker
@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("-shared", ""),
        ("-pie", ""),
        ("-no-pie", ""),
        ("-shared", "-z,pack-relative-relocs"),
        ("-pie", "-z,pack-relative-relocs"),
        ("-shared", "-z,max-page-size=0x200000,-z,noseparate-code"),
        ("-no-pie", "-z,max-page-size=0x200000,-z,noseparate-code"),
        ("-shared", "--emit-relocs"),
    ],
)
def test_the_file_shrinks_and_runs(parts, tmp_path, linker, kind, flags):
    old = link(parts, tmp_path / "old", linker, kind, *[f"-Wl,{flags}"] * bool(flags))
    if "pack" in flags:
        assert ".relr.dyn" in tools.output(tools.need("readelf"), "-S", old)
    _, row = check_pruned(old, executable=kind != "-shared")
    # Two of three images go from each of three containers.
    assert saving(row) > 340_000 and not row["in_place"], row


@every_linker
@each_kind
def test_pruning_again_with_a_narrower_set(parts, tmp_path, linker, kind):
    old = link(parts, tmp_path / "old", linker, kind)
    wide, first = check_pruned(old, keep=(*KEEP, "sm_90", "gfx90a"), executable=kind != "-shared")
    _, second = check_pruned(wide, executable=kind != "-shared")
    assert saving(first) > 80_000 and saving(second) > 80_000


@every_linker
@each_kind
def test_patchelf_before_and_after(parts, tmp_path, linker, kind):
    old, executable = link(parts, tmp_path / "old", linker, kind), kind != "-shared"
    # strip often breaks what patchelf has rewritten, pruned or not.
    before, row = check_pruned(patchelf(shutil.copy(old, tmp_path / "patched")), executable=executable, strip=False)
    assert saving(row) > 170_000, row
    after, _ = check_pruned(old, executable=executable)
    expected = wrappers.only(wrappers.in_file(old), *KEEP)
    for path in (before, after):
        assert wrappers.in_memory(patchelf(path), executable=executable) == expected


@each_linker
@pytest.mark.parametrize(
    ("kind", "flags", "expression"),
    [
        ("-shared", "-fPIC", "same(fatbin1)[0] == 0x50"),
        ("-shared", "-fPIC", "same(fatbin1 + 16)[0] == 2"),
        ("-shared", "-fPIC", "fatbin1[0] == 0x50"),
        ("-shared", "-fPIC", "*(const long*)(fatbin1 + 8) > 30000"),
        ("-shared", "-fPIC -mcmodel=large", "same(fatbin1)[0] == 0x50"),
        ("-no-pie", "-fno-pic", "same(fatbin1)[0] == 0x50"),
        ("-no-pie", "-fno-pic", "pointer[0] == 0x50"),
        ("-pie", "-fPIC", "middle[0] == 2"),
    ],
)
def test_a_direct_reference_keeps_containers_in_place(parts, tmp_path, linker, kind, flags, expression):
    source = f"""
        extern const char fatbin1[] __attribute__((visibility("hidden")));
        __attribute__((noipa)) const char* same(const char* p) {{ return p; }}
        {"const char* volatile pointer = fatbin1;" * ("pointer" in expression)}
        {"const char* volatile middle = fatbin1 + 16;" * ("middle" in expression)}
        __attribute__((constructor)) void look() {{ if (!({expression})) __builtin_trap(); }}
    """
    user = save(tmp_path, source.encode(), "user.c")
    tools.output(tools.need("gcc"), "-c", "-O2", *flags.split(), user, cwd=tmp_path)
    old = link(parts, tmp_path / "old", linker, kind, tmp_path / "user.o")
    new, row = check_pruned(old, executable=kind != "-shared")
    assert ".nv_fatbin: " in row["in_place"] and "header" not in row["in_place"]
    assert symbols(new)["fatbin1"][0] == symbols(old)["fatbin1"][0]


@pytest.mark.parametrize("table", [".symtab", ".dynsym"])
def test_symbols_follow_their_containers(parts, tmp_path, table):
    old = link(parts, tmp_path / "old", "lld", "-shared")
    new, _ = check_pruned(old)
    with new.open("rb") as file:
        section = ELFFile(file).get_section_by_name(".nv_fatbin")
        address, size = symbols(new, table)["fatbin2"]
        last = section.data()[address - section["sh_addr"] :]
    assert address < symbols(old, table)["fatbin2"][0]
    assert last.startswith(cuda.MAGIC) and size == len(last) == 16 + int.from_bytes(last[8:16], "little")


@every_linker
@each_kind
def test_the_program_headers_grow_when_none_is_spare(parts, tmp_path, linker, kind):
    executable = kind != "-shared"
    old = link(parts, tmp_path / "old", linker, kind, *["-nostartfiles", "-Wl,--build-id=none"] * (not executable))
    new, row = check_pruned(old, executable=executable)
    assert saving(row) > 340_000 and not row["in_place"], row
    expected = wrappers.only(wrappers.in_file(old), *KEEP)
    for path in (stripped(new), new):
        assert wrappers.in_memory(patchelf(path), executable=executable) == expected


def test_a_doubt_is_reported_and_the_download_still_shrinks(parts, tmp_path):
    source = b"extern const char fatbin1[]; const char* middle = fatbin1 + 16;"
    tools.output(tools.need("gcc"), "-c", "-fPIC", save(tmp_path, source, "user.c"), cwd=tmp_path)
    old = link(parts, tmp_path / "old", "bfd", "-shared", tmp_path / "user.o")
    result = prune(old, tmp_path / "new", "--keep", "sm_80,gfx942")
    assert "only the download shrinks" in result["err"]
    assert result["summary"]["new_download_bytes"] < result["summary"]["old_download_bytes"] / 2


@every_linker
@each_kind
def test_pruning_and_stripping_together(parts, tmp_path, linker, kind):
    old, executable = link(parts, tmp_path / "old", linker, kind), kind != "-shared"
    new, _ = rebuilt(old, keep=KEEP)
    assert ".symtab" not in tools.output(tools.need("readelf"), "-SW", new)
    for path in (new, stripped(new), patchelf(shutil.copy(new, tmp_path / "patched"))):
        assert wrappers.in_memory(path, executable=executable) == wrappers.only(wrappers.in_file(old), *KEEP)


def test_a_library_from_lld_needs_no_note(parts, tmp_path):
    old = link(parts, tmp_path / "old", "lld", "-shared", "-nostartfiles", "-Wl,--build-id=none")
    assert "NOTE" not in tools.output(tools.need("readelf"), "-l", old)
    new, row = check_pruned(old)
    assert saving(row) > 170_000
    assert wrappers.in_memory(patchelf(new)) == wrappers.only(wrappers.in_file(old), *KEEP)


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ("-shared", ""),
        ("-shared -z pack-relative-relocs", ""),
        ("-static", ""),
        ("-shared", "adrp x0, fatbin1; add x0, x0, :lo12:fatbin1"),
        ("-shared", "adr x0, fatbin1"),
    ],
)
def test_aarch64(tmp_path, flags, code):
    clang = (tools.clang(), "--target=aarch64-linux-gnu")
    objects = [assemble(tmp_path, number, *clang) for number in range(3)]
    save(tmp_path, f'.globl _start\n_start: {code}\nret\n.section .after,"a"\n.long 7\n'.encode(), "start.s")
    tools.output(*clang, "-c", "start.s", cwd=tmp_path)
    old, new = tmp_path / "old", tmp_path / "new"
    tools.output(tools.llvm_tool("ld.lld"), "--build-id", *flags.split(), *objects, tmp_path / "start.o", "-o", old)
    (row,) = prune(old, new, "--keep", "sm_80,gfx942")["rows"]
    wrappers.assert_same_layout(old, new)
    for path in (new, stripped(new, "aarch64-linux-gnu-strip")):
        assert wrappers.in_file(path) == wrappers.only(wrappers.in_file(old), *KEEP)
    assert ("refers to a container directly" in (row["in_place"] or "")) == bool(code)
    # Arm kernels may use 64 KiB pages.
    assert saving(row) >= 1 << 17 and saving(row) % (1 << 16) == 0


@pytest.mark.parametrize("rdc", [False, True])
def test_libraries_from_nvcc(parts, tmp_path, rdc):
    nvcc, targets = tools.nvcc(), ("sm_75", "sm_80", "sm_90")
    objects = [
        compile.cuda_object(tmp_path / f"{name}.o", *targets, source=compile.kernels(name), flags=["-rdc=true"] * rdc)
        for name in ("first", "second")
    ]
    gencode = [f"-gencode=arch=compute_{target[3:]},code={target}" for target in targets]
    for linker in ("bfd", "lld"):
        old = tmp_path / f"{linker}.so"
        flags = [f"-Xcompiler=-fPIC,-B{parts / linker}", "-Xlinker=--build-id", f"-L{nvcc.parents[1]}/lib"]
        tools.output(nvcc, "-shared", *gencode, *flags, *objects, parts / "throw.o", "-o", old)
        new, row = check_pruned(old, keep=["sm_80"])
        assert saving(row) > 0
        assert set(pick(rows("kernels", new), "name", "target")) == {("first", "sm_80"), ("second", "sm_80")}


@pytest.mark.parametrize("flags", [(), ("--offload-compress",)])
def test_libraries_from_clang(parts, tmp_path, flags):
    objects = [
        compile.hip_object(
            tmp_path / f"{name}.o", "gfx90a", "gfx942", "gfx1100", source=compile.kernels(name), flags=flags
        )
        for name in ("first", "second")
    ]
    old = tmp_path / "old.so"
    tools.output(tools.need("g++"), "-shared", "-Wl,--build-id", *objects, "throw.o", "hip.o", "-o", old, cwd=parts)
    _, row = check_pruned(old, keep=["gfx942"])
    assert flags or saving(row) > 0


@pytest.mark.parametrize("name", ["libmixed22.so", "libmixed22_relr.so", "librdc22.so"])
def test_sample_libraries(tmp_path, name):
    old, new = SAMPLES / "amd" / name, tmp_path / name
    before = wrappers.in_file(old)
    target = before[0][-1][0]
    assert prune(old, new, "--keep", target)["rows"]
    wrappers.assert_same_layout(old, new)
    for was, now in zip(before, wrappers.in_file(new), strict=True):
        wanted = [image for image in was if image[0] == target]
        assert now == wanted if wanted else len(now) == 1 and now[0] in was
