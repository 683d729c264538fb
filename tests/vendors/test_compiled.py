"""Freshly compiled code, and the example library, read the same as in the vendors' tools."""

from tests.support import ROOT, agreement, tools
from tests.support.cli import pick, rows
from tests.support.oracles import cuobjdump, llvm

EXAMPLES = ROOT / "examples"

# Published packages small enough for the test set use none of these attributes.
LAUNCH_ATTRIBUTES = """
struct Big { char bytes[8000]; };
extern "C" __global__ void __cluster_dims__(2, 4, 1) clustered(int* out) { *out = 1; }
extern "C" __global__ void __launch_bounds__(128, 1, 4) bounded(char tag, double x, int* out) { *out = tag + x; }
extern "C" __global__ void __block_size__((32, 2, 1)) fixed(int* out) { *out = 1; }
extern "C" __global__ void big(int* out, const __grid_constant__ Big b, short i) { *out = b.bytes[i]; }
extern "C" __global__ void bare() {}
"""


def detailed_cuda(path, folder):
    found = cuobjdump.objects(path, folder)
    for item in found:
        if item.kind == "cubin":
            cuobjdump.add_details(item)
    return found


def test_launch_attributes_equal_cuobjdump(tmp_path):
    (tmp_path / "k.cu").write_text(LAUNCH_ATTRIBUTES)
    targets = ("-gencode=arch=compute_90,code=sm_90", "-gencode=arch=compute_100f,code=sm_100f")
    tools.output(tools.nvcc(), "-fatbin", *targets, "k.cu", cwd=tmp_path)
    theirs = detailed_cuda(tmp_path / "k.fatbin", tmp_path)
    for cubin in theirs:
        kernels = {function["name"]: function for function in cubin.functions}
        assert kernels["clustered"]["cluster_size"] == [2, 4, 1]
        assert (kernels["bounded"]["max_threads"], kernels["bounded"]["max_cluster_blocks"]) == (128, 4)
        assert kernels["fixed"]["required_threads"] == [32, 2, 1]
        assert kernels["big"]["param_bytes"] == 8010
    agreement.assert_same(agreement.read(tmp_path / "k.fatbin", tmp_path / "out")[None], theirs)


def test_example_library_equals_both_oracles(tmp_path):
    library = EXAMPLES / "libdemo.so"
    theirs = detailed_cuda(library, tmp_path) + llvm.objects(library, tmp_path)
    assert {item.target for item in theirs} == {
        "sm_80",
        "sm_90a",
        "sm_100f",
        "compute_80",
        "gfx90a",
        "gfx942",
        "gfx1100",
    }
    agreement.assert_same(agreement.read(library, tmp_path / "out")[None], theirs)


def test_example_library_matches_its_sources(tmp_path, monkeypatch):
    monkeypatch.setenv("NVCC", str(tools.nvcc()))
    monkeypatch.setenv("CLANG", str(tools.clang()))
    monkeypatch.setenv("OBJCOPY", str(tools.llvm_tool("llvm-objcopy")))
    tools.llvm_tool("ld.lld")
    tools.output(EXAMPLES / "build.sh", tmp_path / "libdemo.so")
    # Register counts and code sizes change with the compiler's version; these follow from the source.
    rebuilt, committed = (
        sorted(pick(rows("kernels", folder / "libdemo.so"), "target", "name", "shared_bytes", "param_bytes"))
        for folder in (tmp_path, EXAMPLES)
    )
    assert len(committed) == 6 * 7
    assert rebuilt == committed
