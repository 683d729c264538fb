import hashlib
import json
import struct
import sys

import pytest

import gpubin
from gpubin.toolchain.manifest import fnv1a_64
from tests.support.builders import amd, cuda, hosts
from tests.support.cli import run, save

RR = "cuda_dldn_engine_swin"


def fnv(data):
    value = 0xCBF29CE484222325
    for byte in data:
        value = (value ^ byte) * 0x100000001B3 % 2**64
    return f"{value:016x}"


def module(*names, body="ret;", params=""):
    return "".join(f".visible .entry {name}({params}) {{ {body} }}\n" for name in names).encode()


def loose_fatbin(*modules):
    """The least that d4r's loader takes: entry version 0, SM 0, no padding."""
    entries = b"".join(struct.pack("<HHIQ48x", 1, 0, 64, len(each)) + each for each in modules)
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries


@pytest.fixture
def folder(tmp_path):
    def make(*names):
        for name in names:
            save(tmp_path / "kernels", b"", f"{name}.hsaco")
        return tmp_path / "kernels"

    return make


def written(folder):
    lines = (folder / "d4r-kernels.txt").read_text().splitlines()
    return [tuple(line.split(" ")) for line in lines if not line.startswith("#")]


@pytest.mark.parametrize("compiled", [True, False])
def test_fnv_gives_the_published_vectors(compiled, monkeypatch):
    if not compiled:
        monkeypatch.setitem(sys.modules, "fnv_c", None)
    assert [fnv1a_64(text) for text in (b"", b"a", b"foobar")] == [
        0xCBF29CE484222325,
        0xAF63DC4C8601EC8C,
        0x85944171F73967E8,
    ]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda fatbin: fatbin,
        lambda fatbin: b"MZ junk" + fatbin + b"more junk",
        lambda fatbin: bytes((1 << 20) - 9) + fatbin,
        lambda fatbin: hosts.pe({".nv_fatb": fatbin}),
        lambda fatbin: hosts.pe({".data": fatbin}),
        lambda fatbin: hosts.wheel({"a.so": hosts.elf({".nv_fatbin": fatbin})}),
    ],
)
def test_lenient_entries_count_wherever_they_lie(tmp_path, folder, wrap):
    text = module("b", "a") + b"\r\n\0 // kept "
    library = save(tmp_path, wrap(loose_fatbin(module("unused"), text + b"\0\0\0")), "app.bin")
    assert run("manifest", folder("a", "b"), library).code == 0
    assert written(folder()) == [("a", fnv(text)), ("b", fnv(text))]


def test_one_sorted_row_for_each_distinct_hash_under_the_comments(tmp_path, folder):
    texts = [module("k", body=f"mov.u32 %r1, {number};") for number in range(4)]
    one, two = save(tmp_path, loose_fatbin(*texts), "one.dll"), save(tmp_path, loose_fatbin(texts[0]), "two\n.dll")
    assert run("manifest", folder("k"), one, two).code == 0
    assert written(folder()) == sorted(("k", fnv(text)) for text in texts)
    comments = (folder() / "d4r-kernels.txt").read_text()
    assert f"one.dll sha256 {hashlib.sha256(one.read_bytes()).hexdigest()}" in comments
    assert f"k.hsaco sha256 {hashlib.sha256(b'').hexdigest()}" in comments
    assert comments.startswith("# gpubin-manifest version 1\n")


@pytest.mark.parametrize("codec", ["lz4", "zstd"])
def test_the_hash_is_of_the_decoded_module_and_zstd_is_warned_about(tmp_path, folder, codec):
    library = save(tmp_path, cuda.fatbin(cuda.entry(module("k") + b"\0", codec=codec, kind=1)))
    result = run("manifest", folder("k"), library)
    assert (result.code, written(folder())) == (0, [("k", fnv(module("k")))])
    assert ("zstd" in result.err) == (codec == "zstd")


@pytest.mark.parametrize(
    "text",
    [b"// .entry k() {}\n", b"/* .entry k() {} */", b".extern .entry k(.param .u64 p);", b".func k() {}", module("kk")],
)
def test_only_an_entry_defines_a_name(tmp_path, folder, text):
    result = run("manifest", folder("k"), save(tmp_path, loose_fatbin(text)))
    assert result.code == 1
    assert "no DLL defines k" in result.err


@pytest.fixture
def rivals(tmp_path):
    """Two libraries that define the same two names with different code."""
    return {name: save(tmp_path, loose_fatbin(module(RR, "plain", body=name)), f"{name}.dll") for name in ("sr", "rr")}


@pytest.mark.parametrize("flags", [("--rr-dll", "{rr}"), ("--owner", "cuda_dldn_*={rr}"), ("{rr}", "--rr-dll", "{rr}")])
def test_each_name_takes_hashes_from_its_own_side_only(folder, rivals, flags):
    assert run("manifest", folder(RR, "plain"), rivals["sr"], *(flag.format(**rivals) for flag in flags)).code == 0
    assert written(folder()) == [
        (RR, fnv(module(RR, "plain", body="rr"))),
        ("plain", fnv(module(RR, "plain", body="sr"))),
    ]


def test_a_name_can_have_several_owners(folder, rivals):
    assert run("manifest", folder("plain"), *(f"--owner=pl*={path}" for path in rivals.values())).code == 0
    assert len(written(folder())) == 2


@pytest.mark.parametrize(
    ("name", "flags", "hint"),
    [
        (RR, ["{sr}"], "--rr-dll"),
        ("plain", ["{empty}"], "written for as an argument, or remove"),
        ("plain", ["--rr-dll", "{rr}"], "plain argument"),
        ("plain", ["{sr}", "--owner", "p*={empty}"], "--owner"),
    ],
)
def test_there_is_no_fallback_and_a_refusal_keeps_the_old_manifest(tmp_path, folder, rivals, name, flags, hint):
    old = save(folder(name), b"old 01", "d4r-kernels.txt")
    result = run(
        "manifest",
        folder(),
        *(flag.format(**rivals, empty=save(tmp_path, loose_fatbin(module("x")))) for flag in flags),
    )
    assert result.code == 1
    assert f"no DLL defines {name}" in result.err
    assert hint in result.err
    assert old.read_bytes() == b"old 01"
    assert len(list(folder().iterdir())) == 2


@pytest.mark.parametrize(
    "damaged",
    [
        loose_fatbin(module("other"))[:-5],
        loose_fatbin(module("other"))[:20],
        cuda.fatbin(cuda.entry(module("other"), codec="lz4", kind=1))[:80] + b"\xff" * 32,
        cuda.fatbin(cuda.entry(module("other"), codec="zstd", kind=1)).replace(b"\x28\xb5\x2f\xfd", b"oops"),
    ],
)
def test_unreadable_ptx_anywhere_is_a_refusal(tmp_path, folder, damaged):
    result = run("manifest", folder("k"), save(tmp_path, loose_fatbin(module("k")) + damaged, "app.dll"))
    assert result.code == 1
    assert "app.dll" in result.err
    assert not (folder() / "d4r-kernels.txt").exists()


def test_a_name_too_long_for_the_loader_is_refused(tmp_path, folder):
    result = run("manifest", folder("k" * 128), save(tmp_path, loose_fatbin(module("k" * 128))))
    assert (result.code, "127" in result.err) == (1, True)


@pytest.mark.parametrize(
    ("kernel", "complaint"),
    [
        (amd.kernel("k", [(0, 8, "global_buffer"), (8, 4, "by_value"), (16, 8, "hidden_global_offset_x")]), None),
        (amd.kernel("k", [(0, 8, "global_buffer"), (8, 8, "by_value")]), "parameters of k differ"),
        (amd.kernel("other"), "no kernel called k"),
    ],
)
def test_a_readable_replacement_is_compared_with_the_entry(tmp_path, kernel, complaint):
    library = save(tmp_path, loose_fatbin(module("k", params=".param .u64 p, .param .u32 n")))
    folder = save(tmp_path / "kernels", amd.code_object(kernels=[kernel]), "k.hsaco").parent
    assert run("manifest", folder, library, "--strict").code == (1 if complaint else 0)
    assert (folder / "d4r-kernels.txt").exists() == (complaint is None)
    result = run("manifest", folder, library)
    assert result.code == 0
    assert complaint in result.err if complaint else result.err == ""


def test_check_names_exactly_what_changed_and_writes_nothing(tmp_path, folder):
    names = ["same", "ptx", "replacement", "gone"]
    library = save(tmp_path, loose_fatbin(*map(module, names)))
    gpubin.manifest(folder(*names), library)
    before = (folder() / "d4r-kernels.txt").read_bytes()
    assert run("manifest", folder(), library, "--check").code == 0

    save(tmp_path, loose_fatbin(module("same"), module("ptx", body="exit;"), module("replacement"), module("new")))
    save(folder("new"), b"changed", "replacement.hsaco")
    (folder() / "gone.hsaco").unlink()
    result = run("manifest", folder(), library, "--check")
    assert result.code == 1
    assert [line.split(": ")[1] for line in result.err.splitlines()] == ["gone", "new", "ptx", "replacement"]
    assert (folder() / "d4r-kernels.txt").read_bytes() == before


def test_a_strict_check_still_names_every_kernel_that_changed(tmp_path, folder):
    save(folder("other"), amd.code_object(kernels=[amd.kernel("misnamed")]), "k.hsaco")
    written = run("manifest", folder(), save(tmp_path, loose_fatbin(module("k"), module("other"))), "--format=json")
    assert json.loads(written.out)["summary"]["warnings"] == [f"{folder() / 'k.hsaco'} has no kernel called k"]
    library = save(tmp_path, loose_fatbin(module("k"), module("other", body="exit;")))
    result = run("manifest", folder(), library, "--check", "--strict")
    assert result.code == 1
    assert "no kernel called k\n" in result.err
    assert "other: its PTX has changed" in result.err


VERSION_1 = f"""\
# gpubin-manifest version 1
# library app.dll sha256 {"0" * 64}
# replacement k.hsaco sha256 e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855
k {fnv(module("k"))}
"""
FOREIGN = f"# written by another tool, from:\n#   app.dll sha256 0123...)\nk 0000000000000001\nk {fnv(module('k'))}"


@pytest.mark.parametrize("text", [VERSION_1, FOREIGN])
@pytest.mark.parametrize(("ending", "encoding"), [("\n", "ascii"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")])
def test_check_reads_stored_manifests_however_they_were_saved(tmp_path, folder, text, ending, encoding):
    save(folder("k"), text.replace("\n", ending).encode(encoding), "d4r-kernels.txt")
    assert run("manifest", folder(), save(tmp_path, loose_fatbin(module("k"))), "--check").code == 0
    assert run("manifest", folder(), save(tmp_path, loose_fatbin(module("k", body=""))), "--check").code == 1


@pytest.mark.parametrize(
    ("text", "said"),
    [(b"# gpubin-manifest version 2\n", "newer"), (b"# ok\nk zebra\n", "line 2"), (None, "cannot open")],
)
def test_a_manifest_that_cannot_be_read_is_an_error(tmp_path, folder, text, said):
    if text:
        save(folder("k"), text, "d4r-kernels.txt")
    result = run("manifest", folder("k"), save(tmp_path, loose_fatbin(module("k"))), "--check")
    assert (result.code, said in result.err) == (2, True)
