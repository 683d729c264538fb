"""Stripped files lose what GNU strip takes from them, and nothing that is loaded."""

import subprocess
import zipfile
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from tests.support import compile, tools, wrappers
from tests.support.builders import cuda, hosts
from tests.support.cli import rows, save
from tests.support.pruning import prune
from tests.support.rebuilding import rebuilt

PROGRAM = b'#include <stdio.h>\nstatic int half(int n) { return n / 2; }\nint main() { printf("%d", half(84)); }'


def build(folder, *flags):
    tools.output(tools.need("gcc"), "-g3", save(folder, PROGRAM, "a.c"), "-Wl,--build-id", *flags, "-o", folder / "old")
    return folder / "old"


def sections(path):
    with path.open("rb") as file:
        return {each.name: each.data() for each in ELFFile(file).iter_sections() if each.name not in ("", ".shstrtab")}


@pytest.mark.parametrize(
    "flags", ["-fuse-ld=bfd", "-fuse-ld=gold", "-fuse-ld=mold", "-no-pie", "-static", "-gz", "patchelf", "debuglink"]
)
def test_what_stays_is_what_strip_keeps(tmp_path, flags):
    old = build(tmp_path, *[flags] * flags.startswith("-"))
    if flags == "debuglink":
        tools.output(tools.need("objcopy"), f"--add-gnu-debuglink={tmp_path / 'a.c'}", old)
    tools.output(tools.need("strip"), "--strip-unneeded", old, "-o", tmp_path / "reference")
    if flags == "patchelf":
        tools.output(tools.need("patchelf"), "--set-rpath", "/long" * 100, old)
    new, _ = rebuilt(old)
    before = sections(old)
    assert sections(new) == {name: before[name] for name in sections(tmp_path / "reference")}
    assert new.stat().st_size < old.stat().st_size - 8000
    assert tools.output(new) == "42"
    assert subprocess.run([tools.need("readelf"), "-aW", new], capture_output=True).stderr == b""
    assert rebuilt(new)[0].read_bytes() == new.read_bytes()


def test_emitted_relocations_keep_their_symbols(tmp_path):
    old = build(tmp_path, "-Wl,--emit-relocs")
    new, _ = rebuilt(old)
    assert sections(new) == {name: data for name, data in sections(old).items() if ".debug" not in name}
    assert subprocess.run([tools.need("readelf"), "-aW", new], capture_output=True).stderr == b""
    assert tools.output(new) == "42"


@pytest.mark.parametrize("case", ["object", "debug file", "appended", "gpu machine"])
def test_files_that_stay_as_they_are(tmp_path, case):
    old = build(tmp_path, *["-c"] * (case == "object"))
    data = old.read_bytes()
    if case == "debug file":
        tools.output(tools.need("objcopy"), "--only-keep-debug", old)
    elif case == "appended":
        old.write_bytes(data + b"payload")
    elif case == "gpu machine":
        old.write_bytes(data[:18] + bytes([205, 0]) + data[20:])
    assert rebuilt(old)[0].read_bytes() == old.read_bytes()


@pytest.mark.parametrize("linked", [("80", "90"), ("80",)])
def test_relocatable_code_goes_if_the_linked_code_covers_it(tmp_path, linked):
    nvcc, old = tools.nvcc(), tmp_path / "old.so"
    unit = compile.cuda_object(tmp_path / "a.o", "sm_80", "sm_90", source=compile.kernels("a"), flags=["-rdc=true"])
    gencode = [f"-gencode=arch=compute_{sm},code=sm_{sm}" for sm in linked]
    tools.output(nvcc, "-shared", *gencode, "-Xcompiler=-fPIC", f"-L{nvcc.parents[1]}/lib", unit, "-o", old)
    new, result = rebuilt(old)
    before, after = wrappers.in_memory(old), wrappers.in_memory(new)
    if "90" in linked:
        assert {(each.section, each.target) for each in result.dropped} == {
            ("__nv_relfatbin", f"sm_{n}") for n in linked
        }
        assert {row["section"] for row in rows("list", new)} == {".nv_fatbin"}
        assert [] in after and any(after) and all(now in (was, []) for was, now in zip(before, after, strict=True))
    else:
        assert not result.dropped and after == before
        assert "may link its sm_90 code" in result.unstripped[0]


def test_stripping_reaches_a_member_that_has_no_gpu_code(tmp_path):
    members = {"k/program": build(tmp_path).read_bytes(), "k/a.bin": cuda.fatbin(cuda.entry(sm=80), cuda.entry(sm=90))}
    prune(save(tmp_path, hosts.zipped(members), "old.zip"), tmp_path / "new.zip", "--keep", "sm_90", "--strip")
    with zipfile.ZipFile(tmp_path / "new.zip") as archive:
        names = sections(Path(archive.extract("k/program", tmp_path)))
    assert ".text" in names and ".debug_info" not in names


def test_a_section_table_inside_a_loaded_segment_keeps_its_length(tmp_path):
    """patchelf can put the table at the start of its new segment, before the dynamic symbols and strings."""
    old = build(tmp_path)
    tools.output(tools.need("patchelf"), "--set-rpath", "/long" * 1000, old)
    data = bytearray(old.read_bytes())
    with old.open("rb") as file:
        elf = ELFFile(file)
        table = data[elf["e_shoff"] :][: elf["e_shnum"] * elf["e_shentsize"]]
    # The table goes over the middle of the search path, which nothing needs.
    place = (data.index(b"/long" * 1000) + 64) // 8 * 8
    data[place : place + len(table)] = table
    data[40:48] = place.to_bytes(8, "little")
    old.write_bytes(data)
    assert tools.output(old) == "42"

    new, _ = rebuilt(old)
    before, after = sections(old), sections(new)
    assert ".debug_info" not in after and len(after[".dynstr"]) == len(before[".dynstr"])
    assert after[".dynstr"].endswith(b"/long" * 100 + b"\0")
    assert tools.output(new) == "42"
