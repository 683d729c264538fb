"""GPU code is found in every kind of host file, and its location is right."""

import zipfile

import pytest

from tests.support.builders import amd, cuda, hosts
from tests.support.cli import pick, rows, run, save

SECTIONS = {".text": b"\xc3" * 33, ".nv_fatbin": cuda.fatbin(), ".hip_fatbin": amd.bundle("gfx942")}
PAYLOADS = [cuda.cubin(), amd.code_object("gfx942")]
HOSTS = {
    "elf64": hosts.elf(SECTIONS),
    "elf32": hosts.elf(SECTIONS, bits=32, machine=3),
    "elf64 big-endian": hosts.elf(SECTIONS, order=">", machine=21),
    "elf32 big-endian": hosts.elf(SECTIONS, bits=32, order=">", machine=20),
    "aarch64 executable": hosts.elf(SECTIONS, machine=183, type=2),
    "object": hosts.elf(SECTIONS, type=1),
    "extended section count": hosts.elf(SECTIONS, extended=True),
    "pe32+": hosts.pe(SECTIONS),
    "pe32": hosts.pe(SECTIONS, bits=32),
    "pe with non-zero padding": hosts.pe(SECTIONS, fill=b"\xcc"),
    "coff": hosts.coff(SECTIONS),
}


@pytest.mark.parametrize("host", HOSTS)
def test_known_sections(host, tmp_path):
    data = HOSTS[host]
    path = save(tmp_path, data)
    found = rows("list", path)
    names = [name[:8] if host.startswith("pe") else name for name in (".nv_fatbin", ".hip_fatbin")]
    assert pick(found, "section", "target") == list(zip(names, ["sm_80", "gfx942"], strict=True))
    assert set(pick(found, "file", "member", "found_by", "compression")) == {(str(path), None, "section", "none")}
    assert [data[row["offset"] :][: row["stored_bytes"]] for row in found] == PAYLOADS
    assert rows("list", path, "--no-search") == found


def test_relocatable_code_is_listed_beside_executable_code(tmp_path):
    data = hosts.elf({"__nv_relfatbin": cuda.fatbin(cuda.entry(sm=90)), ".nv_fatbin": cuda.fatbin()})
    found = pick(rows("list", save(tmp_path, data)), "section", "target")
    assert sorted(found) == [(".nv_fatbin", "sm_80"), ("__nv_relfatbin", "sm_90")]


@pytest.mark.parametrize("style", ["gnu", "bsd", "windows"])
def test_archives(style, tmp_path):
    host = hosts.coff if style == "windows" else hosts.elf
    names = ["a.o", "a_member_with_a_long_name.cu.o", "with space.o", "a.o"]
    members = [(name, host({".nv_fatbin": cuda.fatbin(cuda.entry(sm=80 + n))})) for n, name in enumerate(names)]
    found = rows("list", save(tmp_path, hosts.ar([("odd.txt", b"odd"), *members], style)))
    assert pick(found, "member", "target") == [(name, f"sm_{80 + n}") for n, name in enumerate(names)]
    assert pick(found, "offset") == [data.index(cuda.MAGIC) + 16 + 64 for _, data in members]


@pytest.mark.parametrize("zip64", [False, True])
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_zips(method, zip64, tmp_path):
    members = {"pkg/": b"", "pkg/empty": b"", "pkg/é.so": HOSTS["elf64"], "pkg/k.txt": cuda.ptx()}
    found = rows("list", save(tmp_path, hosts.zipped(members, method, zip64=zip64)))
    expected = [("pkg/k.txt", "compute_80"), ("pkg/é.so", "gfx942"), ("pkg/é.so", "sm_80")]
    assert sorted(pick(found, "member", "target")) == expected


def test_nested_members_are_joined(tmp_path):
    wheel = hosts.wheel({"demo/libk.a": hosts.ar({"k.o": cuda.library(80)})})
    found = rows("kernels", save(tmp_path, hosts.zipped({"demo.whl": wheel})))
    assert pick(found, "member", "name") == [("demo.whl!demo/libk.a!k.o", "add_one")]


def test_formats_are_told_by_content(tmp_path):
    assert pick(rows("list", save(tmp_path, cuda.cubin(), "a.whl")), "kind", "found_by") == [("cubin", "file")]
    assert rows("list", save(tmp_path, b"plain text\n", "b.cubin")) == []


@pytest.mark.parametrize("command", [[], ["list"], ["kernels"]])
@pytest.mark.parametrize(
    "data",
    [b"", b"\0", hosts.elf({".text": b"\xc3"}), hosts.pe({".text": b"\xc3"}), hosts.ar({}), hosts.zipped({})],
    ids=["empty", "one byte", "elf", "pe", "ar", "zip"],
)
def test_a_file_without_gpu_code_says_so(command, data, tmp_path):
    result = run(*command, save(tmp_path, data))
    assert result.code == 0
    assert "no gpu code" in result.err.lower()


def test_a_debug_file_keeps_the_section_but_not_its_bytes(tmp_path):
    data = hosts.elf([hosts.Section(".nv_fatbin", type=hosts.NOBITS, size=1 << 20)])
    assert rows("list", save(tmp_path, data)) == []
