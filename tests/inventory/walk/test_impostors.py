"""Files that are named as libraries or packages, and are not."""

import pytest

from tests.support.builders import cuda, hosts, packages
from tests.support.cli import report, run, save

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9000\n"
LIBRARY = hosts.elf({".text": b"\xc3" * 5000, ".nv_fatbin": cuda.fatbin()})
DLL = hosts.pe({".text": b"\xc3" * 5000})
WHEEL = "demo-1.0-py3-none-any.whl"
IMPOSTORS = [
    ("liba.so", b"", "empty"),
    ("a.o", b"", "empty"),
    ("liba.so.1.2", bytes(9000), "all zeros"),
    ("liba.so", bytes(4096) + LIBRARY[4096:], "first 4,096 bytes"),
    ("liba.so", LIBRARY[:3], "cut short"),
    ("liba.a", LFS, "Git LFS"),
    (WHEEL, LFS, "Git LFS"),
    (WHEEL, b"\n<!DOCTYPE html><html>", "HTML"),
    (WHEEL, b"anything else", "does not start as one"),
    ("a.conda", b'<?xml version="1.0"?><Error/>', "XML"),
    ("a.tar.gz", b'{"message": "Not Found"}', "JSON"),
    ("a.pyd", b"404: Not Found", "error message"),
    ("A.DLL", DLL[:50], "cut short"),
    ("a.dll", DLL[:2000], "cut short"),
    ("a.dll", DLL[:64] + bytes(900), "PE header"),
]
ORDINARY = {
    "libc.so": b"/* GNU ld script */\nGROUP ( libc.so.6 )\n",
    "liblink.so": b"liblink.so.1",
    "libmac.so": b"\xcf\xfa\xed\xfe" + bytes(100),
    "libaix.so": b"\x01\xf7\0\x04" + bytes(100),
    "libweb.so": b"\0asm\x01\0\0\0",
    "old.dll": b"MZ".ljust(60, b"\0") + b"\x40\0\0\0NE\x05\x01",
    "ld.so.8": b".TH LD.SO 8\n",
    "liba.so.conf": b"",
    "liba.so.1-gdb.py": b"",
    "libnone.a": b"",
    "libcuda.so.535.104.05": b"",
    ".wh.liba.so": b"",
    "teapot.obj": LFS,
    "none.tar": bytes(10240),
    "tests/libempty.so": b"",
}


@pytest.mark.parametrize(("name", "data", "cause"), IMPOSTORS, ids=[f"{n}-{c}" for n, _, c in IMPOSTORS])
def test_the_cause_is_given_wherever_the_file_is(tmp_path, name, data, cause):
    path = save(tmp_path / "folder", data, name)
    for source in (path, path.parent, save(tmp_path, hosts.wheel({name: data}), WHEEL)):
        code, _, [problem] = report("list", source)
        assert code == 3
        assert cause in problem["message"]


@pytest.mark.parametrize("command", [["kernels"], ["size"], ["check", "--gpu", "a100"], ["diff", "{}"]])
def test_every_command_fails(tmp_path, command):
    path = save(tmp_path, LFS, WHEEL)
    result = run(*(word.format(path) for word in command), path)
    assert result.code == 3
    assert "Git LFS" in result.out + result.err


def test_ordinary_files_pass(tmp_path):
    for name, data in ORDINARY.items():
        save(tmp_path / "folder", data, name)
    save(tmp_path / "folder", hosts.wheel(ORDINARY), WHEEL)
    save(tmp_path / "folder", packages.tarball(ORDINARY), "all.tar.gz")
    assert report("list", tmp_path / "folder") == (0, [], [])
