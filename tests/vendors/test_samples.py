"""Every committed sample gives the values that its source and its compiler's options call for."""

import pytest

from tests.support.builders import minimal
from tests.support.cli import SAMPLES, pick, rows, save

BUILT = minimal.files()
CUBIN = {"kind": "cubin", "target": "sm_80", "registers": 10, "shared_bytes": 1056, "scalar_registers": None}
PTX = {
    "kind": "ptx",
    "target": "compute_80",
    "registers": None,
    "shared_bytes": 32,
    "virtual_registers": [{"type": "b32", "count": 9}, {"type": "b64", "count": 5}],
}
FATBIN = [PTX, CUBIN | {"target": "sm_90"}]
GFX900 = {"kind": "amdgpu", "target": "gfx900", "registers": 2, "scalar_registers": 6, "spills": None}
MINIMAL = {
    "bare.cubin": [CUBIN],
    "registers-in-section.cubin": [CUBIN | {"registers": 12}],
    "new-header.cubin": [CUBIN | {"target": "sm_100"}],
    "repeated-records.cubin": [CUBIN],
    "plain.fatbin": FATBIN,
    "zstd.fatbin": FATBIN,
    "cuda.dll": FATBIN,
    "both-vendors.so": [*FATBIN, GFX900],
    **{name: [GFX900] for name in BUILT if name.endswith((".hsaco", ".hipfb"))},
}

K_CU = [
    *("empty", "add_one", "smem32", "dynsmem", "bounded", "maxreg", "bigparam", "odd", "recursive", "texk"),
    *("_Z7statickPi", "_Z2tkILi4EEvPi", "clustered", "maxrank"),
]
GROUPED = ["cubin sm_100f", "ptx compute_75", "cubin sm_75", "cubin sm_80", "cubin sm_90a"]
TWO_CUBINS_AND_PTX = ["cubin sm_80", "cubin sm_100", "ptx compute_100"]
CUDA = {
    "mode_size.fatbin": TWO_CUBINS_AND_PTX,
    "compressall_speed.fatbin": TWO_CUBINS_AND_PTX,
    "rdc.o": TWO_CUBINS_AND_PTX,
    "concat_size.fatbin": GROUPED,
    "concat_speed.fatbin": GROUPED,
    "k129.sm_90a.cubin": ["cubin sm_90a"],
    "k129.sm_100a.cubin": ["cubin sm_100a"],
    "k135.sm_100f.cubin": ["cubin sm_100f"],
    "k.ptx": ["ptx compute_75"],
}
OTHER_KINDS = {
    "cuda/lto.o": "ltoir",
    "cuda/relocptx.fatbin": "relocatable-ptx",
    "cuda/tileir.fatbin": "tileir",
    "cuda/legacy.sm_50.cubin": "cubin",
}

SIX = ["gfx90a:xnack+", "gfx90a:xnack-", "gfx942:sramecc+:xnack+", "gfx1100", "gfx1201", "gfx11-generic"]
AMD = {  # file: (targets, kernels for each)
    "ccob1_18.hipfb": (["gfx1100"], ["axpy"]),
    "tensile_style22.co": (["gfx1100"], ["axpy"]),
    "devz19.hipfb": (SIX, ["axpy"]),
    "devz22.hipfb": (SIX, ["axpy"]),
    "libmixed22.so": (SIX, ["axpy", "second"]),
    "libmixed22_relr.so": (SIX, ["axpy", "second"]),
    "libmixed22.a": (SIX, ["axpy", "second"]),
    "librdc22.so": (["gfx90a:xnack+", "gfx1100"], ["axpy", "second"]),
    "two_notes22.hsaco": (["gfx1100"], ["axpy", "second"]),
    "win22.dll": (SIX, ["axpy"]),
    "win22.obj": (SIX, ["axpy"]),
}
BITCODE = ["rdc19.o", "newrdc19.o", "newrdc22.o"]


def layout(kernel):
    return pick(kernel["params"], "offset", "size")


def test_every_sample_has_an_expectation():
    alone = {"cov2.hsaco", "cov3.hipfb", "spirv22.hipfb", "pal22.o"}
    sources = {"k.cu", "k.hip", "scale.h"}
    expected = {*MINIMAL, *CUDA, *AMD, *BITCODE, *(name.split("/")[1] for name in OTHER_KINDS), *alone, *sources}
    assert {path.name for path in SAMPLES.glob("*/*")} == expected
    assert set(BUILT) == set(MINIMAL)


@pytest.mark.parametrize("origin", ["committed", "built"])
@pytest.mark.parametrize("name", MINIMAL)
def test_minimal(name, origin, tmp_path):
    path = SAMPLES / "minimal" / name if origin == "committed" else save(tmp_path, BUILT[name])
    kernels = rows("kernels", path, "--params")
    assert len(rows("list", path)) == len(kernels) == len(MINIMAL[name])
    for kernel, expected in zip(kernels, MINIMAL[name], strict=True):
        assert {field: kernel[field] for field in expected} == expected
        assert (kernel["name"], kernel["param_bytes"], layout(kernel)) == ("add_one", 12, [(0, 8), (8, 4)])
        assert pick(kernel["params"], "hidden") == [False, name == "hidden-argument.hsaco"]


@pytest.mark.parametrize("name", CUDA)
def test_cuda_objects_hold_the_source_kernels(name):
    path = SAMPLES / "cuda" / name
    objects = rows("list", path)
    assert sorted(f"{row['kind']} {row['target']}" for row in objects) == sorted(CUDA[name])
    kernels = rows("kernels", path, "--params")
    for row in objects:
        by_name = {kernel["name"]: kernel for kernel in kernels if kernel["object"] == row["id"]}
        # Relocatable code gives a static kernel a prefix of its own.
        assert sorted("_Z7statickPi" if "statick" in key else key for key in by_name) == sorted(K_CU)
        assert layout(by_name["empty"]) == []
        assert layout(by_name["add_one"]) == [(0, 8), (8, 4)]
        assert layout(by_name["odd"]) == [(0, 1), (8, 32), (40, 2), (48, 8)]
        assert layout(by_name["bigparam"]) == [(0, 8), (8, 8000), (8008, 2)]
        assert by_name["bigparam"]["param_bytes"] == 8010
        assert (by_name["bounded"]["max_threads"], by_name["add_one"]["max_threads"]) == (256, None)


def test_clusters_and_reserved_shared_memory():
    kernels = {row["name"]: row for row in rows("kernels", SAMPLES / "cuda/mode_size.fatbin", "--target", "sm_100")}
    assert (kernels["clustered"]["cluster_size"], kernels["add_one"]["cluster_size"]) == ([2, 4, 1], None)
    assert (kernels["maxrank"]["max_threads"], kernels["maxrank"]["max_cluster_blocks"]) == (128, 4)
    assert kernels["smem32"]["shared_bytes"] == 32 + 1024
    assert kernels["maxreg"]["registers"] <= 40


def test_device_functions_appear_only_on_request():
    path = SAMPLES / "cuda/rdc.o"
    for kind in ("cubin", "ptx"):
        assert "_Z6helperf" not in pick(rows("kernels", path, "--kind", kind), "name")
        everything = pick(rows("kernels", path, "--kind", kind, "--functions"), "name", "is_kernel")
        assert {("_Z6helperf", False), ("_Z3reci", False), ("odd", True)} <= set(everything)


@pytest.mark.parametrize(
    ("name", "codec"),
    [("cuda/mode_size.fatbin", "zstd"), ("cuda/compressall_speed.fatbin", "lz4"), ("amd/devz22.hipfb", "zstd")],
)
def test_compression(name, codec):
    assert set(pick(rows("list", SAMPLES / name), "compression")) == {codec}


@pytest.mark.parametrize(("name", "kind"), OTHER_KINDS.items())
def test_other_cuda_kinds(name, kind):
    assert pick(rows("list", SAMPLES / name), "kind") == [kind]
    assert bool(rows("kernels", SAMPLES / name)) == (kind in ("cubin", "relocatable-ptx"))


def test_other_cuda_targets_and_versions():
    assert pick(rows("list", SAMPLES / "cuda/lto.o"), "target") == ["lto_90"]
    assert pick(rows("list", SAMPLES / "cuda/legacy.sm_50.cubin"), "target") == ["sm_50"]
    assert pick(rows("list", SAMPLES / "cuda/k.ptx"), "version") == ["9.0"]


@pytest.mark.parametrize("name", AMD)
def test_amd_kernels(name):
    targets, names = AMD[name]
    kernels = rows("kernels", SAMPLES / "amd" / name, "--params")
    assert sorted(pick(kernels, "target", "name")) == sorted((target, name) for target in targets for name in names)
    for kernel in kernels:
        assert (kernel["kind"], kernel["shared_bytes"], kernel["stack_bytes"]) == ("amdgpu", 64 * 4, 0)
        assert kernel["wavefront_size"] == (64 if kernel["target"].startswith("gfx9") else 32)
        assert [(p["offset"], p["size"]) for p in kernel["params"] if not p["hidden"]] == [(0, 8), (8, 8), (16, 4)]


def test_two_notes_agree_with_llvm_readelf():
    kernels = rows("kernels", SAMPLES / "amd/two_notes22.hsaco")
    fields = ("registers", "scalar_registers", "spills", "param_bytes", "code_bytes", "max_threads")
    assert pick(kernels, *fields) == [(5, 18, 0, 20, 192, 1024)] * 2


@pytest.mark.parametrize("name", ["cov2.hsaco", "cov3.hipfb"])
def test_old_code_objects(name):
    [kernel] = rows("kernels", SAMPLES / "amd" / name, "--params")
    assert (kernel["name"], kernel["target"].split(":")[0], kernel["shared_bytes"]) == ("axpy", "gfx906", 256)
    assert layout(kernel)[:3] == [(0, 8), (8, 8), (16, 4)]


def test_code_object_v2_agrees_with_llvm_readelf():
    kernels = rows("kernels", SAMPLES / "amd/cov2.hsaco")
    assert pick(kernels, "registers", "scalar_registers", "param_bytes", "wavefront_size") == [(6, 14, 20, 64)]


@pytest.mark.parametrize("name", BITCODE)
def test_bitcode(name):
    path = SAMPLES / "amd" / name
    assert sorted(pick(rows("list", path), "kind", "target")) == sorted(("bitcode", target) for target in SIX)
    assert rows("kernels", path) == []


def test_spirv_and_pal():
    assert ("spirv", "amdgcnspirv") in pick(rows("list", SAMPLES / "amd/spirv22.hipfb"), "kind", "target")
    assert rows("kernels", SAMPLES / "amd/spirv22.hipfb", "--kind", "spirv") == []
    assert pick(rows("list", SAMPLES / "amd/pal22.o"), "kind", "target") == [("amdgpu", "gfx1100")]
    assert rows("kernels", SAMPLES / "amd/pal22.o") == []


def test_sources_hold_no_gpu_code():
    assert rows("list", SAMPLES / "cuda/k.cu", SAMPLES / "amd/k.hip", SAMPLES / "amd/scale.h") == []
