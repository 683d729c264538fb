"""Files take containers that are longer than before, and still load with every wrapper on its container."""

import hashlib
import itertools
import random
import shutil
import subprocess

import pytest
from elftools.elf.elffile import ELFFile

from gpubin.errors import RefusedError
from gpubin.inventory.binary import opened
from gpubin.io.pieces import joined
from gpubin.io.span import Span
from gpubin.rewrite.build.file import rebuild_file
from gpubin.rewrite.plan import Plan
from gpubin.vendors.entry import Addition, Revision
from tests.support import compile, corpus, tools, wrappers
from tests.support.builders import amd, cuda, hosts
from tests.support.cli import save
from tests.support.linking import assemble, link, make_parts, patchelf, symbols
from tests.support.pruning import prune, stripped

every_linker = pytest.mark.parametrize("linker", ["bfd", "gold", "lld", "mold"])
each_kind = pytest.mark.parametrize("kind", ["-shared", "-pie", "-no-pie"])


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    return make_parts(tmp_path_factory.mktemp("parts"))


def image(target):
    noise = random.Random(target).randbytes(9000)
    if target.startswith("gfx"):
        return amd.code_object(target) + noise
    return cuda.cubin(int(target[3:]), [cuda.Function(code=noise)])


def longer_plan(inventory, targets, data=None):
    """Each container gains an image for each of the targets that is of its vendor."""
    plan = Plan()
    for each in (container for part in inventory.parts() for container in part.containers):
        is_amd = any(entry.target.startswith("gfx") for entry in each.objects)
        if added := [Addition(name, data or image(name)) for name in targets if name.startswith("gfx") == is_amd]:
            revision, meter = Revision([True] * len(each.entries), added=added), inventory.limits.meter(each.span)
            plan.containers[each] = each.format.rewrite(each.span, each.entries, revision, meter)
    return plan


def grown(old, *targets, data=None):
    new = old.with_name(f"grown-{old.name}")
    with opened(old) as inventory:
        (part,), plan = inventory.parts(), longer_plan(inventory, targets, data)
        new.write_bytes(joined(rebuild_file(part, part.span or Span.of(old.read_bytes(), part.location), plan).pieces))
    new.chmod(0o755)
    return new


def assert_gained(before, after, *targets):
    """Every wrapper leads to its old images in their order, and to the new ones."""
    assert before
    for was, now in zip(before, after, strict=True):
        wanted = [name for name in targets if name.startswith("gfx") == was[0][0].startswith("gfx")]
        added = [each for each in now if each not in was]
        assert [each for each in now if each in was] == was and sorted(name for name, _ in added) == sorted(wanted)
        for name, digest in added:
            assert not name.startswith("gfx") or digest == hashlib.sha256(image(name)).hexdigest()


def assert_well_formed(path):
    with path.open("rb") as file:
        elf = ELFFile(file)
        loads = [segment.header for segment in elf.iter_segments("PT_LOAD")]
        assert all((each.p_vaddr - each.p_offset) % each.p_align == 0 and each.p_memsz for each in loads)
        assert all(a.p_vaddr + a.p_memsz <= b.p_vaddr for a, b in itertools.pairwise(loads))
        (section,) = (each for each in elf.iter_sections() if each.name == ".nv_fatbin")
        assert list(elf.address_offsets(section["sh_addr"], section["sh_size"])) == [section["sh_offset"]]
        assert loads[-1].p_flags == 4
        assert path.read_bytes().count(cuda.MAGIC + b"\1\0\x10\0") == section.data().count(cuda.MAGIC + b"\1\0\x10\0")


def check_grown(old, *targets, executable=False):
    new = grown(old, *targets)
    assert_well_formed(new)
    found = wrappers.in_memory(new, executable=executable)
    assert_gained(wrappers.in_file(old), found, *targets)
    return new, found


@every_linker
@each_kind
def test_growing_twice_and_then_other_tools(parts, tmp_path, linker, kind):
    executable, old = kind != "-shared", link(parts, tmp_path / "old", linker, kind)
    once, first = check_grown(old, "sm_100", executable=executable)
    twice, second = check_grown(once, "sm_120", "gfx1100", executable=executable)
    # The old copies have left the file: each is 280 kB or more.
    assert twice.stat().st_size < old.stat().st_size + 150_000
    for new, found in ((once, first), (twice, second)):
        for path in (stripped(new), patchelf(shutil.copy(new, tmp_path / "patched"))):
            assert wrappers.in_memory(path, executable=executable) == found
    (row,) = prune(twice, tmp_path / "pruned", "--keep", "sm_120,gfx1100")["rows"]
    assert not row["in_place"]
    assert wrappers.in_memory(tmp_path / "pruned", executable=executable) == wrappers.only(second, "sm_120", "gfx1100")


@pytest.mark.parametrize("linker", ["bfd", "lld"])
@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("-shared", "-Wl,-z,pack-relative-relocs"),
        ("-shared", "-Wl,-z,max-page-size=0x200000,-z,noseparate-code"),
        ("-no-pie", "-Wl,-z,max-page-size=0x200000,-z,noseparate-code"),
        ("-shared", "-Wl,--emit-relocs"),
        ("-shared", "-nostartfiles -Wl,--build-id=none"),
    ],
)
def test_other_ways_to_link(parts, tmp_path, linker, kind, flags):
    executable, old = kind != "-shared", link(parts, tmp_path / "old", linker, kind, *flags.split())
    new, found = check_grown(old, "sm_120", executable=executable)
    assert new.stat().st_size < old.stat().st_size + 100_000
    assert wrappers.in_memory(stripped(new), executable=executable) == found


@each_kind
def test_after_patchelf(parts, tmp_path, kind):
    check_grown(patchelf(link(parts, tmp_path / "old", "bfd", kind)), "sm_120", executable=kind != "-shared")


@each_kind
def test_the_new_segment_clears_a_large_bss(parts, tmp_path, kind):
    source = b"""
        char room[1 << 22];
        __attribute__((constructor)) void fill() { __builtin_memset(room, 1, sizeof room); }
    """
    tools.output(tools.need("gcc"), "-c", "-fPIC", save(tmp_path, source, "user.c"), cwd=tmp_path)
    old = link(parts, tmp_path / "old", "bfd", kind, tmp_path / "user.o")
    new, _ = check_grown(old, "sm_120", executable=kind != "-shared")
    assert new.stat().st_size < old.stat().st_size + 100_000


def test_symbols_cover_their_grown_containers(parts, tmp_path):
    new = grown(link(parts, tmp_path / "old", "bfd", "-shared"), "sm_120")
    with new.open("rb") as file:
        section = ELFFile(file).get_section_by_name(".nv_fatbin")
        for table in (".symtab", ".dynsym"):
            address, size = symbols(new, table)["fatbin2"]
            last = section.data()[address - section["sh_addr"] :]
            assert last.startswith(cuda.MAGIC) and size == len(last) == 16 + int.from_bytes(last[8:16], "little")


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("const char* first() { return fatbin0; }", "code at 0x.* refers to a container directly"),
        ("const char* middle = fatbin1 + 16;", "a relocation points into the middle of a container, at 0x"),
    ],
)
def test_a_reference_that_cannot_be_updated_is_refused(parts, tmp_path, source, reason):
    text = f'extern const char __attribute__((visibility("hidden"))) fatbin0[], fatbin1[]; {source}'
    tools.output(tools.need("gcc"), "-c", "-fPIC", save(tmp_path, text.encode(), "user.c"), cwd=tmp_path)
    old = link(parts, tmp_path / "old", "bfd", "-shared", tmp_path / "user.o")
    with pytest.raises(RefusedError, match=f"old: .nv_fatbin cannot grow, because {reason}"):
        grown(old, "sm_120")


def test_appended_data_is_refused(parts, tmp_path):
    old = link(parts, tmp_path / "old", "bfd", "-shared")
    old.write_bytes(old.read_bytes() + b"signature")
    with pytest.raises(RefusedError, match="data appended at offset"):
        grown(old, "sm_120")


@pytest.mark.parametrize("name", ["neighbour", "fatbin0", "fatbin1"])
@pytest.mark.parametrize("use", ["add x0, x0, :lo12:{}", "ldr x1, [x0, :lo12:{}]"])
def test_aarch64_code_may_address_only_the_data_next_to_the_section(tmp_path, name, use):
    clang = (tools.clang(), "--target=aarch64-linux-gnu")
    objects = [assemble(tmp_path, number, *clang) for number in range(2)]
    code = f"adrp x0, {name}\nnop\n{use.format(name)}\nret\n.section .rodata\n.balign 8\nneighbour: .quad 7\n"
    tools.output(*clang, "-c", save(tmp_path, code.encode(), "start.s"), cwd=tmp_path)
    old = tmp_path / "old"
    tools.output(tools.llvm_tool("ld.lld"), "-shared", tmp_path / "start.o", *objects, "-o", old)
    assert symbols(old)["neighbour"][0] >> 12 == symbols(old)["fatbin0"][0] >> 12
    if name != "neighbour":
        with pytest.raises(RefusedError, match="refers to a container directly"):
            grown(old, "sm_120")
        return
    new = grown(grown(old, "sm_100"), "sm_120")
    assert_well_formed(new)
    for path in (new, stripped(new, "aarch64-linux-gnu-strip")):
        assert_gained(wrappers.in_file(old), wrappers.in_file(path), "sm_100", "sm_120")


@every_linker
def test_a_grown_object_links(parts, tmp_path, linker):
    tools.output(tools.need("ld.bfd"), "-r", "0.o", "1.o", "-o", tmp_path / "old.o", cwd=parts)
    for each in (tmp_path / "old.o", grown(tmp_path / "old.o", "sm_120", "gfx1100")):
        tools.output(tools.need("g++"), f"-B{linker}", "-shared", each, "-o", each.with_suffix(".so"), cwd=parts)
    before, after = (wrappers.in_memory(tmp_path / name) for name in ("old.so", "grown-old.so"))
    assert_gained(before, after, "sm_120", "gfx1100")


def test_a_member_of_a_static_archive_grows(parts, tmp_path):
    tools.output(tools.need("ar"), "rc", tmp_path / "old.a", "0.o", "1.o", cwd=parts)
    with opened(tmp_path / "old.a") as inventory:
        part, plan = [each for each in inventory.parts() if each.containers][-1], longer_plan(inventory, ["sm_120"])
        member = joined(rebuild_file(part, part.span, plan).pieces)
    assert image("sm_120") in member
    assert member == grown(shutil.copyfile(parts / "1.o", tmp_path / "1.o"), "sm_120").read_bytes()


def test_a_section_smaller_than_a_page(tmp_path):
    code = compile.cuda_object(tmp_path / "a.o", "compute_80")
    old, nvcc = tmp_path / "old.so", tools.nvcc()
    tools.output(nvcc, "-shared", f"-L{nvcc.parents[1]}/lib", code, "-o", old)
    new = grown(grown(old, "sm_100", data=cuda.cubin(100)), "sm_120", data=cuda.cubin(120))
    assert_well_formed(new)
    strip = subprocess.run([tools.need("strip"), new, "-o", tmp_path / "stripped"], capture_output=True, check=True)
    assert not strip.stderr
    for path in (new, tmp_path / "stripped"):
        assert_gained(wrappers.in_file(old), wrappers.in_memory(path), "sm_100", "sm_120")


def test_a_bare_container_gets_longer(tmp_path):
    old = save(tmp_path, cuda.fatbin(cuda.entry()), "a.fatbin")
    data = grown(old, "sm_120").read_bytes()
    assert data.endswith(cuda.entry()) and image("sm_120") in data
    assert len(data) == 16 + int.from_bytes(data[8:16], "little")


@pytest.mark.parametrize("build", [hosts.pe, hosts.coff])
def test_windows_files_are_refused(tmp_path, build):
    old = save(tmp_path, build({".nv_fatb": cuda.fatbin(cuda.entry())}), "old")
    with pytest.raises(RefusedError, match=r"old: the container at offset .* Windows files"):
        grown(old, "sm_120")


@pytest.mark.parametrize(
    ("package", "read", "version"),
    [
        ("nvjpeg_cu11-11.9.0.86-py3-none-manylinux2014_x86_64", wrappers.in_memory, "12.9"),
        ("nvjpeg-13.2.3.58-py3-none-manylinux2014_aarch64", wrappers.in_file, "13.5"),
    ],
)
def test_nvjpeg(tmp_path, package, read, version):
    old = shutil.copyfile(corpus.unpack(package), tmp_path / "old.so")
    new = grown(old, "sm_103")
    assert_well_formed(new)
    assert_gained(wrappers.in_file(old), read(new), "sm_103")
    before, after = (tools.output(tools.cuobjdump(version), "--list-elf", path).splitlines() for path in (old, new))
    gained = sum("sm_103" in line for line in after) - sum("sm_103" in line for line in before)
    assert gained == len(after) - len(before) >= len(wrappers.in_file(old))
