"""The package that a file belongs to."""

import pytest

from gpubin.inventory.binary import opened
from gpubin.loading.origins import Owners
from gpubin.model import Location
from tests.support.builders import cuda, hosts
from tests.support.checking import tree

SITE = "lib/python3.12/site-packages"


def owner(path, member=None):
    with opened(path) as inventory:
        found = Owners(inventory).of(Location(str(path), member))
        return found and found.package.title


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_pip(tmp_path, encoding):
    record = 'ns/a/x.so,sha256=0,1\r\n\r\n"ns/a/y,z.so",,\r\n../../libdata.so,,\r\n'.encode(encoding)
    files = dict.fromkeys(["ns/a/x.so", "ns/a/y,z.so", "ns/b/x.so", "ns/stray.so", "../../libdata.so"], b"")
    files |= {"my_pkg-1.0+cu12.dist-info/RECORD": record, "b-2.dist-info/RECORD": b"ns\\b\\x.so,,"}
    site = tree(tmp_path / SITE, files)
    for path in ("ns/a/x.so", "ns/a/y,z.so", "ns/a", "../../libdata.so"):
        assert owner(site / path) == "my-pkg 1.0+cu12"
    assert owner(site / "ns/b/x.so") == "b 2"
    assert owner(site / "ns") is owner(site / "ns/stray.so") is None


@pytest.mark.parametrize("metadata", [{"installed-files.txt": b"../e/x.so\n"}, {"top_level.txt": b"e\n"}])
def test_egg_info(tmp_path, metadata):
    tree(tmp_path / "egg-0.3-py3.9.egg-info", metadata)
    assert owner(tree(tmp_path, {"e/x.so": cuda.library(80)}) / "e/x.so") == "egg 0.3"


def test_conda_beside_odd_records(tmp_path):
    good = b'{"name": "libcublas", "version": "12.4", "files": ["lib/x.so"]}'
    odd = {"a.json": b"\xff{", "b.json": b"[]", "c.json": b'{"name": 1}', "d.json/x": b"", "e.json": b"[" * 99999}
    tree(tmp_path / "conda-meta", odd | {"good.json": good})
    assert owner(tree(tmp_path, {"lib/x.so": b""}) / "lib/x.so") == "libcublas 12.4"


def test_dpkg_with_a_merged_usr(tmp_path):
    status = b"Package: other\nVersion: 1\n\nPackage: libx\nArchitecture: amd64\nVersion: 2.0-1\n"
    tree(tmp_path / "var/lib/dpkg", {"status": status, "info/libx:amd64.list": b"/.\n/lib\n/lib/x.so\n"})
    assert owner(tree(tmp_path, {"usr/lib/x.so": b""}) / "usr/lib/x.so") == "libx 2.0-1"


def test_a_wheels_members(tmp_path):
    wheel = hosts.wheel({"p/x.so": b"", "p/_vendor/other-9.dist-info/RECORD": b"", "p/s.a": hosts.ar({"o.o": b""})})
    tree(tmp_path, {"renamed.whl": wheel, "outer.zip": hosts.zipped({"in/w.whl": wheel})})
    for member in ("p/x.so", "p", "p/s.a!o.o", None):
        assert owner(tmp_path / "renamed.whl", member) == "demo 1.0"
    assert owner(tmp_path / "outer.zip", "in/w.whl!p/x.so") == "demo 1.0"
