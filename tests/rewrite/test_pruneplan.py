"""What a plan compresses, strips and removes, read back from its pieces."""

import hashlib
import os
import re

import pytest

import gpubin
from gpubin.analysis.pruning import Wanted
from gpubin.inventory.scope import Scope
from gpubin.inventory.select import target_matcher
from gpubin.io import source
from gpubin.io.limits import Limits
from gpubin.io.pieces import joined
from gpubin.loading.gpus import resolve
from gpubin.packages.marker import Run
from gpubin.rewrite.prune.plan import plan_pruning
from gpubin.rewrite.request import Request, Tags, opened
from gpubin.vendors.entry import Addition, Revision
from gpubin.vendors.nvidia import fatbin
from tests.support import tools
from tests.support.builders import amd, cuda, hosts
from tests.support.cli import save
from tests.support.pruning import without_history


def planned(path, gpu=None, keep=None, *, strip=False, compress=False, driver=None):
    """The plan, and the bytes of its new containers."""
    run = Run(command="prune", gpubin_version="0", gpus={}, strip=strip, compress=compress)
    dry_run = {"output": None, "in_place": False, "force": False, "tags": Tags(None, []), "reading": {}}
    with opened(Request(source=str(path), run=run, gpus=[], **dry_run), Scope(str(path))) as original:
        original.reader.samples.learn(original.inventory.objects())
        plan = plan_pruning(original, Wanted(resolve(gpu) if gpu else [], target_matcher(keep), False, driver))
        return plan, b"".join(map(joined, plan.containers.values()))


def images(path):
    with gpubin.open(path) as binary:
        return [(each.target, each.compression, each.read()) for each in binary.objects()]


def from_toolkit(release, sm=80):
    """The older cubin layout keeps the release in `e_version`."""
    data = cuda.cubin(sm, layout="old")
    return data[:20] + release.to_bytes(4, "little") + data[24:]


def compiled(folder, *flags):
    code = save(folder, b'extern "C" __global__ void twice(float *a) { a[threadIdx.x] *= 2; }', "k.cu")
    tools.output(
        tools.nvcc(), "-fatbin", "-gencode=arch=compute_90,code=sm_90", *flags, code, "-o", folder / "k.fatbin"
    )
    return folder / "k.fatbin"


@pytest.mark.parametrize(
    ("release", "sm", "driver", "codec"),
    [
        (128, 80, None, "lz4"),
        (128, 80, 550, "zstd"),
        (128, 100, None, "zstd"),
        (128, 80, 535, "lz4"),
        (128, 87, None, "lz4"),
        (118, 80, 580, "lz4"),
        (130, 80, None, "zstd"),
    ],
)
def test_the_codec_is_one_that_the_runtime_and_the_driver_read(tmp_path, release, sm, driver, codec):
    old = save(tmp_path, cuda.fatbin(cuda.entry(from_toolkit(release, sm), sm)))
    _, new = planned(old, f"sm_{sm}", compress=True, driver=driver)
    assert images(save(tmp_path, new, "new")) == [(f"sm_{sm}", codec, images(old)[0][2])]
    assert not planned(tmp_path / "new", f"sm_{sm}", compress=True, driver=driver)[0].containers


@pytest.mark.parametrize(("section", "changes"), [(".nvFatBinSegment", True), (".data", False)])
def test_only_what_a_runtime_registers_is_compressed(tmp_path, section, changes):
    old = hosts.elf({".nv_fatbin": cuda.fatbin(cuda.entry(from_toolkit(130))), section: bytes(24)})
    assert bool(planned(save(tmp_path, old), "a100", compress=True)[0].containers) == changes


def test_a_plain_bundle_stays_plain_and_a_weak_ccob_shrinks(tmp_path):
    import zlib

    plain = amd.bundle("gfx942")
    assert not planned(save(tmp_path, plain), "mi300x", compress=True)[0].containers
    old = save(tmp_path, amd.ccob(plain, 2, "zlib", stored=zlib.compress(plain, 0)))
    new = planned(old, "mi300x", compress=True)[1]
    assert len(new) < len(plain) and new[:8] == b"CCOB\2\0\0\0" and without_history(zlib.decompress(new[24:])) == plain


@pytest.mark.parametrize("compress", [False, True])
def test_nvidias_tools_read_the_same_code_after_stripping(tmp_path, monkeypatch, compress):
    monkeypatch.setattr(source, "_KEPT_MEMORY", 0)
    monkeypatch.setenv("NVDISASM_PATH", str(tools.nvdisasm().parent))
    old = compiled(tmp_path, "-lineinfo")
    plan, data = planned(old, "h100", strip=True, compress=compress)
    new = save(tmp_path, data, "new.fatbin")
    before, after = images(old)[0][2], images(new)[0][2]
    assert len(after) < len(before) and list(plan.altered.values()) == [hashlib.sha256(after).hexdigest()]
    for flag in ("-sass", "-symbols"):
        dumps = (tools.output(tools.cuobjdump(), flag, each) for each in (old, new))
        listings = [re.sub(r"compressed\n|identifier = .*\n", "", dump) for dump in dumps]
        assert "twice" in listings[0] and listings[0] == listings[1]
    lines = [tools.output(tools.nvdisasm(), "-g", save(tmp_path, each, "k.cubin")) for each in (before, after)]
    assert ["//## File" in each for each in lines] == [True, False]
    assert not planned(new, "h100", strip=True, compress=compress)[0].containers


def test_a_fatbinary_takes_new_images(tmp_path):
    from gpubin.io.span import Span
    from gpubin.model import Location

    span = Span.of(cuda.fatbin(), Location("old"))
    revision = Revision([True], added=[Addition("sm_90", cuda.cubin(90), (1, 8), "zstd")])
    new = joined(fatbin.FORMAT.rewrite(span, [], revision, Limits().meter(span)))
    assert images(save(tmp_path, new))[:1] == [("sm_90", "zstd", cuda.cubin(90))]


def removed(folder, files, **options):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    plan, _ = planned(folder, **options)
    assert plan.dropped == {image for part in plan.removed for image in part.objects}
    return sorted(os.path.relpath(part.location.file, folder) for part in plan.removed)


@pytest.mark.parametrize("options", [{"gpu": "gfx942"}, {"keep": "gfx942"}])
def test_a_tensile_library_loses_other_gpus_code_and_indexes(tmp_path, options):
    files = {"TensileLibrary_Type_HH_fallback.dat": b"all", "notes_gfx900.txt": b"text"}
    for target in ("gfx900", "gfx942"):
        files[f"TensileLibrary_{target}.co"] = amd.code_object(target)
        files[f"TensileLibrary_lazy_{target}.dat"] = target.encode()
    assert removed(tmp_path, files, **options) == ["TensileLibrary_gfx900.co", "TensileLibrary_lazy_gfx900.dat"]


@pytest.mark.parametrize(("gpu", "gone"), [("rtx4090", [75, 90]), ("h100", [75, 80, 86]), ("b200", []), ("mi300x", [])])
def test_a_set_keeps_all_that_runs_and_stays_whole_if_nothing_does(tmp_path, gpu, gone):
    files = {f"k/sm_{sm}/a.cubin": cuda.cubin(sm) for sm in (75, 80, 86, 90)} | {"lone/b.cubin": cuda.cubin(70)}
    assert removed(tmp_path, files, gpu=gpu) == [f"k/sm_{sm}/a.cubin" for sm in gone]


def test_a_compilers_cache_stays_whole(tmp_path):
    files = {}
    for sm in (80, 90):
        files |= {f"cache/{sm:032}/k.{end}": b"{}" for end in ("json", "ttir")} | {
            f"cache/{sm:032}/k.cubin": cuda.cubin(sm)
        }
    assert removed(tmp_path, files, gpu="h100") == []


def test_kpack_archives_for_other_gpus_go(tmp_path):
    files = {f"{each}.kpack": amd.kpack({"lib.so#0": {each: amd.code_object(each)}}) for each in ("gfx900", "gfx942")}
    files["lib.so"] = amd.kpack_split("lib.so", ["@GFXARCH@.kpack"])
    assert removed(tmp_path, files, gpu="mi300x") == ["gfx900.kpack"]


@pytest.mark.parametrize(("has", "gone"), [((80, 86, 88), [80]), ((86, 88, 89), [86, 88])])
def test_a_nearer_image_that_may_run_stays(tmp_path, has, gone):
    plan, _ = planned(save(tmp_path, cuda.fatbin(*(cuda.entry(sm=sm) for sm in has))), "rtx4090")
    assert sorted(image.target for image in plan.dropped) == [f"sm_{sm}" for sm in gone]


@pytest.mark.parametrize(("gpu", "warns"), [("rx7900xtx", True), ("mi300x", False)])
def test_pruning_for_a_radeon_warns_of_integrated_gpus(tmp_path, gpu, warns):
    plan, _ = planned(save(tmp_path, amd.bundle("gfx942", "gfx1100")), gpu)
    assert ["integrated GPU" in each for each in plan.warnings] == [True] * warns


def test_llvm_reads_the_same_code_from_a_stripped_ccob(tmp_path):
    code = save(tmp_path, b"kernel void twice(global float *a) { a[0] *= 2; }", "k.cl")
    flags = ["-x", "cl", "-target", "amdgcn-amd-amdhsa", "-mcpu=gfx942", "-nogpulib", "-g", "-O2", "-c"]
    tools.output(tools.llvm_tool("clang"), *flags, code, "-o", tmp_path / "k.o")
    tools.output(tools.llvm_tool("ld.lld"), "-shared", tmp_path / "k.o", "-o", tmp_path / "old.co")
    name, before = amd.entry_id("gfx942"), (tmp_path / "old.co").read_bytes()
    plan, data = planned(save(tmp_path, amd.ccob(amd.bundle((name, before)), 2)), "mi300x", strip=True, compress=True)
    files = [f"--input={save(tmp_path, data, 'new')}", f"--output={tmp_path / 'new.co'}"]
    tools.output(tools.llvm_tool("clang-offload-bundler"), "--unbundle", "--type=o", f"--targets={name}", *files)
    after = (tmp_path / "new.co").read_bytes()
    assert len(after) < len(before) and list(plan.altered.values()) == [hashlib.sha256(after).hexdigest()]
    dumps = [tools.output(tools.llvm_tool("llvm-objdump"), "-dtp", tmp_path / each) for each in ("old.co", "new.co")]
    assert "twice" in dumps[0] and dumps[0].replace("old.co", "new.co") == dumps[1]


def test_a_group_is_compressed_again_with_its_own_codec(tmp_path):
    members = [(from_toolkit(130, sm), sm, "") for sm in (80, 86, 90)]
    old = save(tmp_path, cuda.fatbin(cuda.group(members, "lz4")))
    new = planned(old, "a100,h100", compress=True)[1]
    assert images(save(tmp_path, new, "new")) == images(old)[::2]
