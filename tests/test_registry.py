"""One line registers an archive or a vendor, and every command is then right for it."""

import ast
import zlib

import pytest
from msgspec import structs

import gpubin
from gpubin import registry
from tests.support import ROOT, toys
from tests.support.builders import cuda, hosts
from tests.support.cli import pick, report, rows, run, save

FIRST, SECOND = b"spin\n" * 2000, b"twirl\n" * 1000
LIBRARY = hosts.elf({".text": b"\xc3" * 32, ".toybox": toys.toybox({"toy2": SECOND, "toy1": FIRST})})


@pytest.fixture
def crate(monkeypatch, tmp_path):
    monkeypatch.setattr(registry, "ARCHIVES", [*registry.ARCHIVES, toys.CRATE])
    monkeypatch.setattr(registry, "VENDORS", [*registry.VENDORS, toys.TOYCO])
    return save(tmp_path, toys.crate({"libtoy.so": LIBRARY, "readme": b"hello" * 50}), "demo.crate")


def test_list(crate):
    found = pick(rows("list", crate), "member", "section", "kind", "target", "stored_bytes")
    assert found == [
        ("libtoy.so", ".toybox", "toycode", "toy2", 6000),
        ("libtoy.so", ".toybox", "toycode", "toy1", 10000),
    ]
    assert {row["name"] for row in rows("kernels", crate, "--kind=toycode", "--target=toy1")} == {"spin"}
    assert "Toyco Play code in 1 file" in run(crate).out


def test_the_search_finds_a_new_container(crate):
    with gpubin.open(hosts.elf({".rodata": b"x" * 99 + toys.toybox({"toy3": b"hum"})})) as binary:
        assert [(found.vendor, found.target, found.found_by) for found in binary.objects()] == [
            ("toyco", "toy3", "search")
        ]


def test_size(crate):
    result = gpubin.size(crate)
    by_name = {row.name: row for row in result.rows}
    assert (by_name["toy1"].stored_bytes, by_name["toy2"].stored_bytes) == (len(FIRST), len(SECOND))
    assert (result.total.stored_bytes, result.total.download_bytes) == (len(LIBRARY) + 250, crate.stat().st_size)
    assert by_name["(crate headers)"].download_bytes == 5 + 2 * 24
    by_file = {row.name: row.download_bytes for row in gpubin.size(crate, "file").rows}
    assert by_file["libtoy.so"] == len(zlib.compress(LIBRARY))


def test_check(crate):
    status, found, _ = report("check", crate, "--gpu=top 1,toy3")
    assert (status, pick(found, "gpu_target", "verdict")) == (1, [("toy1", "native"), ("toy3", "none")])
    assert (found[1]["fix"], found[1]["error"]) == ("wind it up with --toy=toy3", "the toy does not spin")
    assert "only Toyco code" in gpubin.check(crate, "h100").rows[0].reason


def test_prune(crate, tmp_path):
    result = gpubin.prune(crate, tmp_path / "out.crate", gpu="toy2")
    assert ([row.removed for row in result.rows], result.lost_gpus) == ([("toy1",)], ("Top 1",))
    with gpubin.open(result.path) as binary:
        assert [(found.member, found.target, found.read()) for found in binary.objects()] == [
            ("libtoy.so", "toy2", SECOND)
        ]
    assert result.new_bytes < result.old_bytes - len(FIRST) + 16


def test_an_archive_with_no_writer_is_refused_by_name(monkeypatch, tmp_path):
    monkeypatch.setattr(registry, "ARCHIVES", [structs.replace(toys.CRATE, repack=None, sequential=True)])
    path = save(tmp_path, toys.crate({"lib.so": cuda.library(80, 90)}))
    assert pick(rows("list", path), "target") == ["sm_80", "sm_90"]
    with pytest.raises(gpubin.RefusedError, match="a crate archive, which gpubin cannot write"):
        gpubin.prune(path, tmp_path / "out", gpu="h100")


@pytest.mark.parametrize("package", ["analysis", "rewrite", "loading", "inventory", "fleet"])
def test_no_name_of_a_format_or_vendor_is_compared(package):
    index = registry.index()
    names = {known.name for known in (*registry.ARCHIVES, *registry.HOSTS, *registry.VENDORS, *index.containers)}
    # "unknown" is a verdict too.
    names |= set(index.kinds) - {"unknown"}
    compared = [
        f"{path.name}:{node.lineno}"
        for path in (ROOT / "src/gpubin" / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Compare)
        and any(isinstance(leaf, ast.Constant) and leaf.value in names for leaf in ast.walk(node))
    ]
    assert compared == []
