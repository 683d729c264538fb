"""Offload bundles, offload binaries and AMDGPU code objects."""

import pytest

import gpubin
from tests.support.builders import amd, cuda, hosts
from tests.support.builders.raw import pad
from tests.support.cli import pick, report, rows, save

TRIPLE = "amdgcn-amd-amdhsa"


@pytest.mark.parametrize("alignment", [1, 4096])
def test_many_bundles_in_one_section(alignment, tmp_path):
    compressed = [amd.ccob(amd.bundle("gfx942"), n, codec) for n in (1, 2, 3) for codec in ("zlib", "zstd")]
    parts = [amd.bundle("gfx900", "gfx906", align=4096), *compressed, amd.bundle("gfx1100")]
    path = save(tmp_path, hosts.elf({".hip_fatbin": b"".join(pad(part, alignment) for part in parts) + b"\0"}))
    assert pick(rows("kernels", path), "target") == ["gfx900", "gfx906", *["gfx942"] * 6, "gfx1100"]
    assert pick(rows("list", path), "compression") == ["none", "none", *["zlib", "zstd"] * 3, "none"]


@pytest.mark.parametrize(
    ("entry_id", "target"),
    [
        ("hipv4-amdgcn-amd-amdhsa--gfx90a:xnack-", "gfx90a:xnack-"),
        ("hipv4-amdgcn-amd-amdhsa--gfx942:sramecc-:xnack+", "gfx942:sramecc-:xnack+"),
        ("hip-amdgcn-amd-amdhsa-gfx906", "gfx906"),
        ("hip-amdgcn-amd-amdhsa-gfx11-generic", "gfx11-generic"),
        ("hipv4-amdgcn-amd-amdhsa--gfx9-4-generic:xnack-", "gfx9-4-generic:xnack-"),
        ("hipv4-amdgcn-amd-amdhsa-unknown-gfx942", "gfx942"),
        ("hcc-amdgcn-amd-amdhsa--gfx900\0\0", "gfx900"),
    ],
)
def test_entry_ids(entry_id, target, tmp_path):
    path = save(tmp_path, amd.bundle((entry_id, amd.code_object(target))))
    assert pick(rows("kernels", path), "target") == [target]


def test_members_of_a_compressed_bundle_are_located_in_the_decoded_bytes():
    plain = amd.bundle("gfx900", "gfx942")
    with gpubin.open(amd.ccob(plain)) as binary:
        objects = list(binary.objects())
        assert [obj.offset for obj in objects] == [32, 32]
        for obj, target in zip(objects, ["gfx900", "gfx942"], strict=True):
            assert obj.read() == amd.code_object(target) == plain[obj.decoded_offset :][: obj.decoded_bytes]
            assert obj.stored_estimated


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_wrong_hash_is_reported(version, tmp_path):
    code, _, problems = report("kernels", save(tmp_path, amd.ccob(version=version, digest=b"12345678")))
    assert code == 3
    assert "hash" in problems[0]["message"]


@pytest.mark.parametrize("unknown", [{"version": 9}, {"method": 7}], ids=str)
def test_an_unknown_compressed_bundle_is_reported(unknown, tmp_path):
    data = hosts.elf({".hip_fatbin": amd.bundle("gfx942") + amd.ccob(**unknown)})
    code, kernels, problems = report("kernels", save(tmp_path, data))
    assert (code, pick(kernels, "target"), pick(problems, "kind")) == (3, ["gfx942"], ["unsupported"])


@pytest.mark.parametrize(
    ("version", "flags", "target"),
    [
        (4, 0x63F, "gfx90a:xnack-"),
        (5, 0x73F, "gfx90a:xnack+"),
        (5, 0x53F, "gfx90a"),
        (6, 0xF4C, "gfx942:sramecc+:xnack+"),
        (6, 0x1000054, "gfx11-generic"),
        (5, 0x540, "gfx940"),
        (3, 0x36, "gfx1030"),
    ],
)
def test_the_header_gives_the_target_when_the_note_does_not(version, flags, target, tmp_path):
    data = amd.code_object(version=version, flags=flags, notes=[amd.metadata_note([amd.kernel()])])
    assert pick(rows("kernels", save(tmp_path, data)), "target") == [target]


def test_an_unknown_processor_number_is_no_error(tmp_path):
    assert pick(rows("kernels", save(tmp_path, amd.code_object("gfx1999", flags=0xFE))), "target") == ["gfx1999"]
    unnamed = amd.code_object(flags=0xFE, notes=[amd.metadata_note([amd.kernel()])])
    [kernel] = rows("kernels", save(tmp_path, unnamed))
    assert kernel["name"] == "add_one"
    assert kernel["target"] is None or "fe" in kernel["target"]


def test_notes_are_merged_and_foreign_ones_skipped(tmp_path):
    first, second = (amd.metadata_note([amd.kernel(name)], "gfx900") for name in ("first", "second"))
    data = amd.code_object(notes=[first, amd.note(b"build id", b"GNU", 3), amd.note(b"\xc1", b"other"), second])
    assert pick(rows("kernels", save(tmp_path, data)), "name") == ["first", "second"]


def test_kernel_resources(tmp_path):
    metadata = amd.kernel(
        vgpr_count=128,
        sgpr_count=90,
        agpr_count=64,
        vgpr_spill_count=5,
        sgpr_spill_count=2,
        private_segment_fixed_size=48,
        group_segment_fixed_size=4096,
        kernarg_segment_size=272,
        uses_dynamic_stack=True,
        max_flat_workgroup_size=256,
        reqd_workgroup_size=[64, 2, 2],
        key_from_the_future={"any": [1]},
    )
    expected = {
        "registers": 128,
        "scalar_registers": 90,
        "accumulator_registers": 64,
        "spills": 7,
        "scalar_spills": 2,
        "stack_bytes": 48,
        "shared_bytes": 4096,
        "param_bytes": 272,
        "dynamic_stack": True,
        "max_threads": 256,
        "required_threads": [64, 2, 2],
        "code_bytes": None,  # the builder writes no symbols
    }
    [kernel] = rows("kernels", save(tmp_path, amd.code_object("gfx942", [metadata])))
    assert {field: kernel[field] for field in expected} == expected


def test_an_entry_and_its_object_that_disagree_are_reported(tmp_path):
    data = amd.bundle((amd.entry_id("gfx906"), amd.code_object("gfx1100")))
    code, kernels, problems = report("kernels", save(tmp_path, data))
    assert (code, len(kernels), pick(problems, "kind")) == (3, 1, ["mismatch"])


@pytest.mark.parametrize("wrap", [bytes, amd.ccob], ids=["plain", "compressed"])
def test_bitcode_and_spirv_entries(wrap, tmp_path):
    entries = [(f"hip-{TRIPLE}--gfx942", amd.BITCODE), ("hip-spirv64-amd-amdhsa--amdgcnspirv", amd.SPIRV)]
    path = save(tmp_path, wrap(amd.bundle(*entries)))
    assert pick(rows("list", path), "kind", "target") == [("bitcode", "gfx942"), ("spirv", "amdgcnspirv")]
    assert rows("kernels", path) == []


def test_one_section_for_each_target(tmp_path):
    entries = {amd.HOST_ID: b"\0", f"hip-{TRIPLE}--gfx942": amd.BITCODE, "sycl-spir64": b"opaque image" * 4}
    path = save(tmp_path, hosts.elf({amd.BUNDLE_MAGIC.decode() + name: data for name, data in entries.items()}))
    assert pick(rows("list", path), "kind", "found_by") == [("bitcode", "section"), ("sycl", "section")]
    assert rows("kernels", path) == []


@pytest.mark.parametrize("in_host", [False, True])
@pytest.mark.parametrize("version", [1, 2])
def test_offload_binaries(version, in_host):
    nvptx = "nvptx64-nvidia-cuda"
    images = [
        (2, TRIPLE, "gfx90a:xnack+", amd.BITCODE),
        (1, TRIPLE, "gfx942", amd.code_object("gfx942")),
        (3, nvptx, "sm_80", cuda.cubin(80)),
        (5, nvptx, "sm_90", cuda.ptx("sm_90")),
        (4, nvptx, "sm_75", cuda.fatbin(cuda.entry(sm=75))),
    ]
    if version == 1:
        data = b"".join(amd.offload_binary(image) for image in images)
    else:
        data = amd.offload_binary(*images, version=2)
    if in_host:
        data = hosts.elf([hosts.Section(".llvm.offloading", data, 0x6FFF4C0B)], type=1)
    with gpubin.open(data) as binary:
        objects = list(binary.objects())
        assert [(obj.kind, obj.target, len(obj.kernels())) for obj in objects] == [
            ("bitcode", "gfx90a:xnack+", 0),
            ("amdgpu", "gfx942", 1),
            ("cubin", "sm_80", 1),
            ("ptx", "compute_90", 1),
            ("cubin", "sm_75", 1),
        ]
        assert [obj.read() for obj in objects[:4]] == [image[3] for image in images[:4]]
        assert not binary.problems
