"""Fatbinaries and cubins."""

import hashlib
import struct

import pytest

import gpubin
from tests.support.builders import cuda, hosts
from tests.support.builders.cuda import Function, entry, fatbin, record
from tests.support.builders.raw import compress, noise, pad
from tests.support.cli import pick, report, rows, save

CODECS = ["none", "lz4", "zstd"]


def kernel_of(function, tmp_path, *flags):
    [kernel] = rows("kernels", save(tmp_path, cuda.cubin(90, [function])), *flags)
    return kernel


@pytest.mark.parametrize("codec", CODECS)
def test_sizes_offset_and_hash(codec, tmp_path):
    code = cuda.cubin()
    stored = compress(code, codec)
    [row] = rows("list", save(tmp_path, fatbin(entry(code, codec=codec))), "--sha256")
    assert (row["compression"], row["offset"], row["decoded_bytes"]) == (codec, 16 + 64, len(code))
    assert row["stored_bytes"] in (len(stored), len(pad(stored, 8)))
    assert row["sha256"] == hashlib.sha256(code).hexdigest()


@pytest.mark.parametrize("alignment", [1, 16, 256])
def test_concatenated_fatbinaries(alignment, tmp_path):
    section = b"".join(pad(fatbin(entry(sm=80 + n, codec=codec)), alignment) for n, codec in enumerate(CODECS))
    for data in (section, hosts.elf({".nv_fatbin": section})):
        assert pick(rows("kernels", save(tmp_path, data)), "target") == ["sm_80", "sm_81", "sm_82"]


def test_target_suffixes(tmp_path):
    targets = [(90, "a"), (100, ""), (100, "a"), (100, "f")]
    entries = [entry(sm=sm, suffix=suffix, kind=kind) for kind in (cuda.CUBIN, cuda.PTX) for sm, suffix in targets]
    expected = [f"{prefix}_{sm}{suffix}" for prefix in ("sm", "compute") for sm, suffix in targets]
    assert pick(rows("kernels", save(tmp_path, fatbin(*entries))), "target") == expected


@pytest.mark.parametrize(
    ("sm", "layout", "arch_specific", "target"),
    [
        (35, "old", False, "sm_35"),
        (90, "old", True, "sm_90a"),
        (50, "old", True, "sm_50"),  # some old cubins set the bit without being arch-specific
        (75, "new", False, "sm_75"),
        (90, "new", True, "sm_90a"),
        (121, "new", True, "sm_121a"),
    ],
)
def test_target_of_a_bare_cubin(sm, layout, arch_specific, target, tmp_path):
    path = save(tmp_path, cuda.cubin(sm, layout=layout, arch_specific=arch_specific))
    assert pick(rows("list", path), "target") == [target]


@pytest.mark.parametrize("codec", CODECS)
def test_groups(codec):
    members = [(cuda.cubin(75), 75, ""), (cuda.cubin(90, arch_specific=True), 90, "a")]
    with gpubin.open(fatbin(entry(sm=100), cuda.group(members, codec))) as binary:
        _, first, second = binary.objects()
        assert [(obj.target, obj.read()) for obj in (first, second)] == [
            ("sm_75", members[0][0]),
            ("sm_90a", members[1][0]),
        ]
        if codec != "none":
            assert first.offset == second.offset
            assert (first.decoded_offset, second.decoded_offset) == (0, len(members[0][0]))
        assert not binary.problems


def test_ltoir_is_read_as_stored():
    stored = noise(64)
    with gpubin.open(fatbin(entry(b"x" * 200, 90, "lz4", kind=cuda.LTOIR, flags=cuda.SCRAMBLED, stored=stored))) as b:
        [obj] = b.objects()
        assert (obj.kind, obj.target, obj.read(), list(obj.kernels())) == ("ltoir", "lto_90", stored, [])
        assert not b.problems


@pytest.mark.parametrize("unknown", [{"version": 0x0202}, {"kind": 16}], ids=str)
def test_an_unknown_entry_keeps_its_row(unknown, tmp_path):
    path = save(tmp_path, fatbin(entry(sm=90, flags=0x40000000, **unknown), entry(sm=80)))
    code, found, problems = report("list", path)
    assert (code, pick(problems, "kind")) == (3, ["unsupported"])
    assert pick(found, "kind", "target") == [("unknown", None), ("cubin", "sm_80")]
    assert (found[0]["offset"], found[0]["flags"]) == (80, 0x40000011)
    code, kernels, _ = report("kernels", path)
    assert (code, pick(kernels, "target")) == (3, ["sm_80"])


@pytest.mark.parametrize("flags", [0x4000, 0x2000 | 0x8000], ids=["new flag", "two codecs"])
def test_an_unknown_codec_keeps_its_row(flags, tmp_path):
    strange = bytearray(entry(sm=90, codec="zstd", stored=noise(96)))
    struct.pack_into("<Q", strange, 40, 0x11 | flags)
    path = save(tmp_path, fatbin(bytes(strange), entry()))
    code, found, problems = report("list", path)
    assert (code, pick(problems, "kind")) == (3, ["unsupported"])
    assert pick(found, "compression", "flags") == [("unsupported", 0x11 | flags), ("none", 0x11)]
    code, kernels, _ = report("kernels", path)
    assert (code, pick(kernels, "target")) == (3, ["sm_80"])


def test_an_entry_and_its_cubin_that_disagree_are_reported(tmp_path):
    code, kernels, [problem] = report("kernels", save(tmp_path, fatbin(entry(cuda.cubin(90), sm=80))))
    assert (code, problem["kind"], pick(kernels, "name")) == (3, "mismatch", ["add_one"])
    assert "sm_80" in problem["message"] and "sm_90" in problem["message"]


def test_the_register_record_wins_over_the_section(tmp_path):
    assert kernel_of(Function(registers=40, section_registers=24), tmp_path)["registers"] == 40


@pytest.mark.parametrize(("recorded", "stack"), [(None, 0), (96, 96), (0xFFFFFFFF, None)])
def test_stack(recorded, stack, tmp_path):
    assert kernel_of(Function(stack=recorded), tmp_path)["stack_bytes"] == stack


def test_resources_among_unknown_records(tmp_path):
    unknown = struct.pack("<BBHBBHBBH", 1, 0xF0, 0, 2, 0xF1, 9, 3, 0xF2, 999) + record(0xF3, "5I", *range(5))
    known = record(0x05, "3I", 32, 4, 2) + record(0x10, "3I", 64, 2, 1) + record(0x3D, "3I", 2, 1, 1)
    function = Function(shared=0, code=bytes(384), banks=((2, 16), (0, 540)), records=unknown + known)
    kernel = kernel_of(function, tmp_path)
    assert (kernel["shared_bytes"], kernel["code_bytes"], kernel["spills"]) == (0, 384, None)
    assert (kernel["max_threads"], kernel["required_threads"], kernel["cluster_size"]) == (256, [64, 2, 1], [2, 1, 1])
    assert sorted(pick(kernel["constant_banks"], "bank", "bytes")) == [(0, 540), (2, 16)]


def test_a_cubin_without_functions_is_listed(tmp_path):
    path = save(tmp_path, cuda.cubin(80, []))
    assert (len(rows("list", path)), rows("kernels", path)) == (1, [])


def test_mercury_sections_are_not_kernels(tmp_path):
    copy = hosts.Section(".nv.capmerc.text.add_one", bytes(32), 0x70000016, 2, 1, 0x10000000)
    assert pick(rows("kernels", save(tmp_path, cuda.cubin(100, extra=[copy])), "--functions"), "code_bytes") == [16]
