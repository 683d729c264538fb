"""GPU code outside the known sections is found, and bytes that only look like it are not."""

import itertools

import pytest

import gpubin
from gpubin import registry
from gpubin.inventory.walk import containers
from tests.support.builders import amd, cuda, hosts
from tests.support.builders.raw import compress, noise, patch
from tests.support.cli import SAMPLES, pick, rows, save

HITS = {
    "fatbinary": (cuda.fatbin(), cuda.cubin()),
    "zstd fatbinary": (cuda.fatbin(cuda.entry(codec="zstd")), cuda.cubin()),
    "old cubin": (cuda.cubin(80),) * 2,
    "new cubin": (cuda.cubin(100),) * 2,
    "cubin with program headers last": ((SAMPLES / "cuda/k129.sm_90a.cubin").read_bytes(),) * 2,
    "bundle": (amd.bundle(), amd.code_object()),
    "ccob v1": (amd.ccob(version=1), amd.code_object()),
    "ccob v2 zlib": (amd.ccob(version=2, codec="zlib"), amd.code_object()),
    "ccob v3": (amd.ccob(), amd.code_object()),
    "code object": ((SAMPLES / "amd/two_notes22.hsaco").read_bytes(),) * 2,
}
FALSE_HITS = {
    "fatbinary magic": cuda.MAGIC + noise(200),
    "fatbinary header": cuda.fatbin(noise(200)),
    "fatbinary of zeros": cuda.fatbin(bytes(256)),
    "fatbinary past the end": patch(cuda.fatbin(cuda.entry(kind=cuda.PTX)), 8, "<Q", 1 << 40),
    "entry chain that overshoots": cuda.fatbin(patch(cuda.entry(kind=cuda.PTX), 8, "<Q", 4096)),
    "bundle magic in a string table": amd.BUNDLE_MAGIC + b"\0hipv4-amdgcn-amd-amdhsa--\0" + noise(99),
    "bundle of no entries": amd.BUNDLE_MAGIC + bytes(64),
    "ccob as a word": b"CCOB is the magic\0",
    "ccob of noise": amd.ccob(stored=noise(99)),
    "ccob v1 of noise": amd.ccob(version=1, codec="zlib", stored=noise(99)),
    "ccob of something else": amd.ccob(b"not a bundle" * 9),
    "cubin header": cuda.cubin()[:64] + noise(900),
    "code object header": amd.code_object()[:64] + noise(900),
    "host library": hosts.elf({".text": b"\xc3"}),
    "zstd frame of text": compress(b"text " * 99, "zstd"),
    "zstd frame of a host library": compress(hosts.elf({".text": b"\xc3"}), "zstd"),
    "repeated magics": (cuda.MAGIC + b"CCOB\x7fELF" + amd.BUNDLE_MAGIC) * 500,
}
PLACES = {
    ".rodata": lambda data: hosts.elf({".rodata": data}),
    "no section table": lambda data: hosts.elf({".nv_fatbin": data}, table=False),
    "after the section table": lambda data: hosts.elf({".text": b"\xc3"}) + data,
    ".rdata": lambda data: hosts.pe({".rdata": data}),
    "unknown format": bytes,
    "wheel member": lambda data: hosts.wheel({"demo/blob.dat": data}),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("hit", HITS)
def test_true_hits(hit, place):
    stored, code = HITS[hit]
    data = PLACES[place](noise(104) + stored + noise(50, seed=1))
    with gpubin.open(data) as binary:
        [obj] = binary.objects()
        assert (obj.found_by, obj.read()) == ("search", code)
        assert obj.section == (place if place.startswith(".") else None)
        assert not binary.problems
    with gpubin.open(data, search=False) as binary:
        assert not list(binary.objects())


@pytest.mark.parametrize("hit", FALSE_HITS)
def test_a_false_hit_is_no_row_and_hides_nothing(hit, tmp_path):
    data = hosts.elf({".rodata": FALSE_HITS[hit] + cuda.fatbin(cuda.entry(sm=90))})
    assert pick(rows("kernels", save(tmp_path, data), "--deep-search"), "target") == ["sm_90"]


def test_each_object_is_found_once(tmp_path):
    hidden = b"".join(b"odd" + stored for stored, _ in HITS.values())
    path = save(tmp_path, hosts.elf({".nv_fatbin": cuda.fatbin(), ".data": hidden, ".hip_fatbin": amd.bundle()}))
    found = rows("list", path, "--deep-search")
    assert sorted(pick(found, "found_by")) == ["search"] * len(HITS) + ["section"] * 2
    assert pick(rows("list", path, "--no-search"), "found_by") == ["section"] * 2


def test_a_magic_across_a_power_of_two_boundary_is_found():
    hits = [cuda.fatbin(cuda.entry(codec="zstd")), amd.ccob(), amd.bundle(), cuda.cubin()]
    for hit in hits:
        data = bytearray((1 << 24) + 4096)
        for power in range(12, 25):
            data[(1 << power) - 2 : (1 << power) - 2 + len(hit)] = hit
        with gpubin.open(bytes(data)) as binary:
            assert len(list(binary.objects())) == 13


def test_bare_zstd_frames_need_the_deep_search(tmp_path):
    frames = [compress(cuda.cubin(sm), "zstd") for sm in (80, 100)]
    path = save(tmp_path, hosts.elf({".ldata": noise(40) + b"".join(frames) + noise(40)}))
    assert rows("list", path) == []
    assert pick(rows("list", path, "--deep-search"), "target", "compression", "stored_bytes", "found_by") == [
        ("sm_80", "zstd", len(frames[0]), "search"),
        ("sm_100", "zstd", len(frames[1]), "search"),
    ]
    assert pick(rows("kernels", path, "--deep-search"), "name") == ["add_one"] * 2


def test_a_file_of_several_bare_objects():
    objects = [cuda.cubin(80), cuda.cubin(90), amd.code_object()]
    with gpubin.open(b"".join(objects)) as binary:
        assert [(obj.read(), obj.found_by) for obj in binary.objects()] == list(
            zip(objects, ["file", "search", "search"], strict=True)
        )


@pytest.mark.parametrize("in_one_pass", [True, False])
def test_every_signature_is_found_with_or_without_the_optional_matcher(in_one_pass, monkeypatch):
    if not in_one_pass:
        monkeypatch.setattr(containers, "_one_pass", lambda _: None)
    for stored, code in HITS.values():
        with gpubin.open(noise(5000) + stored + noise(5000)) as binary:
            assert [found.read() for found in binary.objects()] == [code]


def test_no_magic_can_hide_another():
    """One pass reports matches that do not overlap."""
    magics = [signature.magic for signature in containers._signatures(registry.index(), "deep")]
    for one, other in itertools.permutations(magics, 2):
        assert other not in one and not any(other.startswith(one[start:]) for start in range(len(one)))
