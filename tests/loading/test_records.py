"""Records hold all that judging needs, and survive being stored."""

import builtins
import os
import shutil

import pytest

import gpubin
from gpubin.analysis.check.answer import Question, answer
from gpubin.analysis.check.passes import judge
from gpubin.inventory.binary import opened
from gpubin.loading.gpus import resolve, with_software
from gpubin.loading.reader import Reader
from gpubin.loading.records import from_json, to_json
from tests.support import ROOT, corpus
from tests.support.builders import amd, cuda, hosts, linking
from tests.support.builders.raw import patch
from tests.support.checking import code, cubin, hip_library, library, ptx, tree
from tests.support.pruning import installed

GPUS = "v100,a100,h100,rtx5090,gfx90a,gfx1100"


def stored(source):
    with opened(source) as inventory:
        return to_json(Reader(inventory).read())


def rows_from(data, driver=None):
    records, gpus = from_json(data, "records.json"), with_software(resolve(GPUS), driver)
    return answer(records, judge(records, gpus), Question(gpus, are_named=True))[0].rows


def environment(folder):
    """With a library for each pass."""
    builds = {
        f"k/libb_cuda{n}.so": linking.elf({".nv_fatbin": cuda.fatbin(code(80, toolkit=n))}, f"libcudart.so.{n // 10}")
        for n in (118, 124)
    }
    files = {
        "k/main.so": library([code(80), code(90), ptx(90)]),
        "k/hopper.so": library([code(90, suffix="a")]),
        "k/pruned.so": library([code(80), code(90)]),
        "k/hip.so": hip_library(["gfx90a:xnack-"]),
        "k/set/a.cubin": cubin(80),
        "k/set/b.cubin": cubin(90),
        "k/rocblas/library/TensileLibrary_lazy_gfx90a.dat": b"",
        "k/rocblas/library/k.hsaco": amd.code_object("gfx90a"),
        "k/libnvrtc.so.12.4.127": hosts.elf({}),
        "k/libcudart.so.12": hosts.elf({}),
    }
    tree(folder, installed(files | builds))
    gpubin.prune(folder / "k/pruned.so", gpu="h100", in_place=True)
    return tree(folder, {"cut.fatbin": cuda.fatbin(code(80))[:-100]})


@pytest.mark.parametrize("driver", [None, 535])
def test_stored_records_are_judged_without_a_file(tmp_path, monkeypatch, driver):
    folder = environment(tmp_path / "site")
    data, expected = stored(folder), gpubin.check(folder, GPUS, driver=driver).rows
    shutil.rmtree(folder)
    with monkeypatch.context() as patched:
        for module, name in ((builtins, "open"), (os, "stat"), (os, "lstat"), (os, "scandir"), (os, "getcwd")):
            patched.setattr(module, name, None)
        rows = rows_from(data, driver)
    assert rows == expected


def test_each_row_has_its_cause_as_data(tmp_path):
    rows = gpubin.check(environment(tmp_path), GPUS).rows
    found = {(os.path.basename(row.file), row.gpu): (row.cause, row.set_aside, row.command) for row in rows}
    assert found["main.so", "a100"] == (None, None, None)
    assert found["main.so", "v100"] == ("no-code", None, None)
    assert found["main.so", "rtx5090"] == ("jit", None, f"gpubin precompile {tmp_path}/k/main.so --for 12.0 --in-place")
    assert found["hopper.so", "a100"] == ("no-code", "extra", None)
    assert found["pruned.so", "a100"] == ("pruned", None, "pip install --force-reinstall --no-deps k==1")
    assert found["libb_cuda118.so", "a100"] == (None, "no-runtime", None)
    assert found["hip.so", "gfx90a"][0] == "settings"
    assert found["libnvrtc.so.12.4.127", "rtx5090"][0] == "compiler"
    assert found["cut.fatbin", "a100"][0] == "damaged"
    assert {row.cause for row in rows if row.file.endswith("library") and row.gpu == "gfx1100"} >= {"index"}
    assert gpubin.check(library([ptx(80)]), "a100", driver=535).rows[0].cause == "driver"
    assert gpubin.check(library([code(80)]), "gfx90a").rows[0].cause == "wrong-vendor"


@pytest.mark.parametrize("package", ["jax_rocm7_plugin", "nvjpeg-13.2.3.58-py3-none-win"])
def test_a_published_package(package):
    wheel = corpus.fetch(package)
    assert rows_from(stored(wheel)) == gpubin.check(wheel, GPUS).rows


def test_kernels_that_were_not_sampled_can_be_waived_and_named(monkeypatch):
    monkeypatch.setattr("gpubin.loading.samples._SAMPLE_BYTES", 0)

    def large(name, sm):
        image = cuda.cubin(sm, [cuda.Function(name, code=bytes(32 << 10))], layout="old")
        return cuda.entry(patch(image, 20, "<I", 124), sm)

    source = library([code(80), code(90)], *([large(f"old_{number}", 80)] for number in range(3)))
    [failure] = gpubin.check(source, "h100", strict=True).failures
    assert failure.kernels == ("old_0", "old_1", "old_2")
    assert gpubin.check(source, "h100", strict=True, ignore="old_*").passed
    assert not gpubin.check(source, "h100", strict=True, ignore="old_0,old_1").passed


def test_a_stated_release_is_held_against_each_container(monkeypatch):
    monkeypatch.setattr("gpubin.loading.samples._SAMPLE_BYTES", 0)

    def bundle(version, size):
        return [(amd.entry_id("gfx90a"), amd.code_object("gfx90a", version=version) + bytes(size))]

    # Code object version 6 came with ROCm 6.
    source = hip_library(bundle(4, 20_000), bundle(6, 30_000))
    assert gpubin.check(source, "gfx90a", rocm="5.7").rows[0].verdict == "partial"


@pytest.mark.parametrize(("last", "verdict"), [("add_one", "native"), ("other", "partial")])
def test_a_string_that_is_too_new_is_held_against_every_kernel_beside_it(last, verdict):
    source = library([code(80, *"abcdefgh", last)], rodata=b"\0" + cuda.ptx("sm_80") + b"\0")
    assert gpubin.check(source, "a100", driver=550).rows[0].verdict == verdict


def empty(sm, toolkit=124, size=0):
    return cuda.entry(patch(cuda.cubin(sm, [], layout="old"), 20, "<I", toolkit) + bytes(size), sm)


def needing_sm_80():
    text = ".visible .entry k() { .reg .b32 r; redux.sync.add.s32 r, r, 1; ret; }\n"
    return cuda.entry(cuda.ptx("sm_90", text), 90, kind=cuda.PTX)


def test_an_empty_container_does_not_hide_what_its_like_needs():
    full, nothing = [code(75), code(80), code(90), ptx(90)], cuda.entry(cuda.ptx("sm_90", ""), 90, kind=cuda.PTX)
    source = library([empty(80), empty(90), nothing], full, full, [code(80), code(90), needing_sm_80()])
    assert gpubin.check(source, "t4").passed


def test_a_library_with_nothing_for_a_gpu_is_searched_although_an_empty_container_fits():
    files = {"k/main.so": library([code(sm) for sm in (70, 80, 90)])}
    text = ".visible .entry k() { wgmma.fence.sync.aligned; ret; }\n"
    files["k/x.so"] = library([code(90), cuda.entry(cuda.ptx("sm_90", text), 90, kind=cuda.PTX)], [empty(52)])
    assert [row.set_aside for row in gpubin.check(hosts.zipped(installed(files)), "a100").rows] == [None, "extra"]


def test_an_empty_container_from_a_newer_toolkit_asks_for_no_driver(monkeypatch):
    monkeypatch.setattr("gpubin.loading.samples._SAMPLE_BYTES", 0)
    assert gpubin.check(library([code(80)], [empty(80, 130, 20_000)]), "a100", driver=535).passed


def test_another_vendors_link_input_is_not_this_ones():
    hip = amd.bundle((amd.entry_id("gfx942"), amd.code_object("gfx942", [])))
    source = hosts.elf(
        {".nv_fatbin": cuda.fatbin(code(80), cuda.entry(bytes(64), 70, kind=cuda.LTOIR)), ".hip_fatbin": hip}
    )
    assert gpubin.check(source, "mi300x").rows[0].cause == "wrong-vendor"


def test_version_1_opens():
    """Of examples/libdemo.so, which was built for these targets among others."""
    rows = rows_from((ROOT / "tests/stored/records.v1.json").read_bytes())
    assert {row.gpu: row.uses for row in rows}["a100"] == ("sm_80",)


@pytest.mark.parametrize(
    ("data", "message"), [(b"{", "damaged"), (b'{"version":2,"first_input":7}', "version 1, not 2")]
)
def test_other_bytes_are_refused_by_name(data, message):
    with pytest.raises(gpubin.InputError, match=f"records.json: .*{message}"):
        from_json(data, "records.json")
