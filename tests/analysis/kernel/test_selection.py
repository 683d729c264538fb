"""Which code `kernels`, `show` and the summary speak of: what loads, on any GPU or on one."""

import re

import pytest

import gpubin
from tests.support import compile, tools
from tests.support.builders import cuda, hosts
from tests.support.checking import code, library, ptx, tree
from tests.support.cli import pick, report, rows, run, save
from tests.support.disassembling import put_tools_on_path
from tests.support.environments import shared
from tests.support.scanning import table

# Until the link, the kernel's figures leave out those of the function that it calls.
CALLER = 'extern __device__ int deep(int*); extern "C" __global__ void caller(int* p) { *p = deep(p); }'
CALLEE = "__device__ int deep(int* p) { volatile int a[64]; a[*p] = 1; return a[p[1]]; }"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("linked")
    for name, source in (("caller", CALLER), ("callee", CALLEE), ("waiting", compile.kernels("waiting"))):
        compile.cuda_object(folder / f"{name}.o", "sm_80", "compute_80", source=source, flags=["-dc"])
    compile.cuda_object(folder / "whole.o", "sm_80", source=compile.kernels("whole"))
    for mode, out in (("-shared", "lib.so"), ("-dlink", "link.o")):
        tools.output(
            tools.nvcc(), mode, "-Xcompiler=-fPIC", "-arch=sm_80", "caller.o", "callee.o", "-o", out, cwd=folder
        )
    return folder


def test_a_linked_kernel_is_listed_and_counted_once_with_the_figures_of_cuobjdump(built, tmp_path):
    said = tools.output(tools.cuobjdump(), "--dump-resource-usage", built / "link.o")
    registers, stack = map(int, re.search(r"Function caller:\s+REG:(\d+) STACK:(\d+)", said).groups())
    library = built / "lib.so"
    assert stack >= 256
    assert pick(rows("kernels", library), "name", "registers", "stack_bytes") == [("caller", registers, stack)]
    assert pick(rows("kernels", library, "--sort", "registers"), "stack_bytes") == [stack]
    assert [row.kernel.stack_bytes for row in gpubin.show(library, "caller").rows] == [stack]
    assert gpubin.summary(library).kernels == 1
    with gpubin.open(library) as binary:
        assert [len(list(binary.kernels(relocatable=asked))) for asked in (False, True)] == [1, 3]
    assert run("scan", library, "-o", tmp_path).code == 0
    assert pick(table(tmp_path, "kernels"), "stack_bytes") == [stack]


def test_copies_are_labelled_where_they_are_asked_for(built):
    library = built / "lib.so"
    found = pick(rows("kernels", library, "--relocatable"), "target", "relocatable_copy")
    assert sorted(found) == [("compute_80", True), ("sm_80", False), ("sm_80", True)]
    assert pick(rows("kernels", library, "--kind", "ptx"), "relocatable_copy") == [True]
    for command in (["kernels"], ["show", "--name", "caller"]):
        assert "sm_80 (relocatable)" in run(*command, library, "--relocatable").out
        assert "relocatable" not in run(*command, library).out
    assert all(row["relocatable_copy"] == (row["section"] == "__nv_relfatbin") for row in rows("list", library))
    assert "__nv_relfatbin (copy)" in run("list", library).out


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        (["caller", "callee"], ["caller", "caller"]),
        (["caller", "callee", "whole"], ["caller", "caller", "whole"]),
        (["caller", "callee", "link"], ["caller"]),
        (["link", "waiting", "caller", "callee"], ["caller", "waiting", "waiting"]),
    ],
)
def test_in_an_archive_only_what_was_linked_is_a_copy(built, tmp_path, members, expected):
    tools.output(tools.need("ar"), "rc", tmp_path / "lib.a", *(built / f"{name}.o" for name in members))
    assert pick(rows("kernels", tmp_path / "lib.a"), "name") == expected
    assert gpubin.summary(tmp_path / "lib.a").kernels == len(expected)


def test_a_gpu_gets_the_linked_code_or_else_what_the_driver_links_again(built):
    def loaded(path, gpu):
        return pick(rows("kernels", path, "--gpu", gpu), "target", "relocatable_copy")

    assert loaded(built / "lib.so", "l4") == [("sm_80", False)]
    assert loaded(built / "lib.so", "h100") == [("compute_80", True)]
    assert loaded(built / "waiting.o", "l4") == [("sm_80", False)]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    units = {"wide": ("sm_75", "sm_80", "sm_86", "sm_90a", "compute_80"), "narrow": ("sm_80",)}
    objects = [compile.cuda_object(folder / f"{k}.o", *own, source=compile.kernels(k)) for k, own in units.items()]
    objects.append(compile.hip_object(folder / "amd.o", "gfx90a:xnack+", "gfx90a:xnack-", "gfx942"))
    return compile.library(folder / "lib.so", *objects)


@pytest.mark.parametrize(
    ("gpu", "expected"),
    [
        ("l4", {("wide", "sm_86"), ("narrow", "sm_80")}),
        ("h100", {("wide", "sm_90a")}),
        ("b200", {("wide", "compute_80")}),
        ("t4,mi300x", {("wide", "sm_75"), ("add_one", "gfx942")}),
        ("mi250x", {("add_one", "gfx90a:xnack+"), ("add_one", "gfx90a:xnack-")}),
        ("gfx90a:xnack-", {("add_one", "gfx90a:xnack-")}),
    ],
)
def test_a_gpu_loads_one_image_of_each_container(mixed, gpu, expected):
    assert sorted(pick(rows("kernels", mixed, "--gpu", gpu), "name", "target")) == sorted(expected)
    shown = report("show", mixed, "--name", "wide", "--gpu", gpu)[1]
    assert pick(shown, "target") == [target for name, target in expected if name == "wide"]


def test_a_gpu_with_no_code_or_no_such_name_is_explained(mixed):
    result = run("kernels", mixed, "--gpu", "v100")
    assert (result.code, result.out) == (0, "") and "no kernels for v100" in result.err
    result = run("kernels", mixed, "--gpu", "h1000")
    assert (result.code, result.out) == (2, "") and "h1000" in result.err


def test_of_a_set_a_gpu_may_load_every_file_that_runs_on_it(tmp_path):
    for name, sm in (("a", 80), ("b", 86), ("a", 90)):
        save(tmp_path, cuda.cubin(sm), f"{name}.sm_{sm}.cubin")
    assert sorted(set(pick(rows("kernels", tmp_path, "--gpu", "l4"), "target"))) == ["sm_80", "sm_86"]


def test_a_table_has_one_listing_unless_targets_are_chosen(mixed, monkeypatch):
    put_tools_on_path(monkeypatch)

    def listed(*flags):
        return re.findall(r"Code for (\w+)", run("show", mixed, "--name", "wide", "--asm", *flags).out)

    assert listed() == ["sm_90a"]
    assert listed("--gpu", "l4") == ["sm_86"]
    assert listed("--target", "sm_8*") == ["sm_80", "sm_86"]
    assert all(row["asm"] for row in report("show", mixed, "--name", "wide", "--asm")[1])


def test_loose_files_share_one_table(tmp_path):
    for at in range(30):
        save(tmp_path, cuda.cubin(80), f"k{at:02}.cubin")
    titles, *lines = run("list", tmp_path).out.splitlines()
    assert titles.split()[-1] == "file" and [line.split()[-1] for line in lines] == [
        f"k{n:02}.cubin" for n in range(30)
    ]
    save(tmp_path, cuda.library(80, 90), "k15.so")
    heading, _, _, _, gap, *rest = run("list", tmp_path).out.splitlines()
    assert (heading, gap, len(rest)) == (str(tmp_path / "k15.so"), "", 31)


def test_relocatable_ptx_is_a_copy_of_the_machine_code_beside_it():
    waiting = cuda.entry(kind=cuda.RELOCATABLE_PTX)
    assert [gpubin.summary(cuda.fatbin(waiting, *more)).kernels for more in ([], [cuda.entry()])] == [1, 1]


def test_a_gpu_does_not_load_what_its_last_driver_refuses(tmp_path):
    # The V100's last driver is 580, which reads PTX up to version 9.0.
    found = [rows("kernels", save(tmp_path, library([ptx(70, isa)])), "--gpu", "v100") for isa in ("8.8", "9.2")]
    assert list(map(len, found)) == [1, 0]


def test_a_gpu_does_not_load_a_build_for_another_runtime(tmp_path):
    def build(toolkit):
        gpu = ".nv_fatbin", cuda.fatbin(code(80, toolkit=toolkit))
        return shared(takes={f"libcudart.so.{toolkit // 10}": ["cudaMalloc"]}, gpu=gpu)

    builds = {f"p/libk_cuda{toolkit}.so": build(toolkit) for toolkit in (118, 124)}
    assert len(rows("kernels", tree(tmp_path, builds), "--gpu", "a100")) == 2
    save(tmp_path, hosts.elf({".text": b"\xc3"}), "nvidia/lib/libcudart.so.12")
    assert pick(rows("kernels", tmp_path, "--gpu", "a100"), "file") == [str(tmp_path / "p/libk_cuda124.so")]
    assert gpubin.diff(tmp_path, tmp_path, gpu="a100").kernels["identical"] == 1


def test_occupancy_is_for_the_gpu_that_runs_the_code(tmp_path):
    # A block of 256 threads takes 41 KiB. 8.0 has 164 KiB and 64 warps, and 8.9 has 100 KiB and 48 warps.
    old, new = (save(tmp_path, cuda.cubin(sm, [cuda.Function("k", shared=40 << 10)]), f"{sm}.cubin") for sm in (80, 89))
    for gpu, expected in (("a100", 4 * 8 / 64), ("l4", 2 * 8 / 48)):
        assert pick(rows("kernels", old, "--gpu", gpu, "--occupancy"), "occupancy") == [pytest.approx(expected)]
        assert f"{expected:.0%}" in run("kernels", old, "--gpu", gpu, "--occupancy").out
        assert gpubin.show(old, "k", gpu=gpu).rows[0].occupancy.fraction == pytest.approx(expected)
    result = gpubin.diff(old, new, gpu="l4", fail_on="occupancy")
    assert not result.failed and [row.new for row in result.rows if row.name == "k"] == [{"target": "sm_89"}]


def test_code_that_no_link_has_taken_is_never_hidden(built, tmp_path):
    tools.output(tools.need("ld"), "-r", built / "waiting.o", built / "whole.o", "-o", tmp_path / "joined.o")
    members = (built / f"{name}.o" for name in ("link", "waiting", "caller", "callee"))
    tools.output(tools.need("ar"), "rc", tmp_path / "lib.a", *members)
    for name, other in (("joined.o", "whole"), ("lib.a", "caller")):
        assert sorted(pick(rows("kernels", tmp_path / name, "--gpu", "a100"), "name")) == sorted(["waiting", other])
        assert gpubin.summary(tmp_path / name).kernels == 3
        assert gpubin.diff(tmp_path / name, tmp_path / name, gpu="a100").kernels["identical"] == 2
