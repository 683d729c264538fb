"""A sample never rules out a wheel that passes in full. `check` on the file itself says which do."""

import pytest

import gpubin
from tests.support import compile, tools
from tests.support.builders import amd, cuda, hosts
from tests.support.checking import code, library, ptx
from tests.support.publishing import answered, noise

WIDE = [code(60), code(75), code(80), code(90)]
LATE = [code(80), code(90)]
FAR = noise(2_000_000)
FILLER = cuda.entry(cuda.cubin(90, [cuda.Function(code=FAR)]), 90)
ASYNC_COPY = ".visible .entry fast()\n{\n\tcp.async.wait_all;\n\tret;\n}\n"
NEEDS_AMPERE = [cuda.entry(cuda.ptx("sm_80", ASYNC_COPY), 80, kind=cuda.PTX)]


def long_library(start, rest=()):
    """A sample cannot get past the noise in the container between them."""
    return library(*start, [*(rest or start)[0], FILLER], *rest)


def attempt(index, files, gpu, *flags, title="net==1.0"):
    """Whether it passes in full, and whether it was ruled out from a sample."""
    name = index.publish(title, files)
    status, _, [row] = answered("find", title, f"--gpu={gpu}", "-i", index.url, *flags)
    in_full, _, _ = answered("check", index.folder / name, f"--gpu={gpu}", *flags)
    assert status == in_full
    assert index.sent[name] <= index.size_of(name) / 10 if row["sampled"] else index.sent[name] == index.size_of(name)
    return status == 0, row["sampled"]


RULED_OUT, PASSES, FAILS_IN_FULL = (False, True), (True, False), (False, False)
CASES = {
    "plainly lacks it": ({"a.so": long_library([LATE, LATE])}, RULED_OUT),
    "a hole at the start": ({"a.so": long_library([LATE, LATE], [WIDE])}, RULED_OUT),
    "one container with PTX": ({"a.so": long_library([[code(80), ptx(80)]])}, RULED_OUT),
    "a small library beside a large one": ({"a.so": library(LATE), "b.so": hosts.elf({".text": FAR})}, RULED_OUT),
    "a hole at the end": ({"a.so": long_library([WIDE, WIDE], [WIDE, LATE])}, FAILS_IN_FULL),
    "specific": ({"a.so": long_library([[code(90, suffix="a"), code(100, suffix="a")]] * 2, [WIDE])}, PASSES),
    "tuned": ({"a.so": long_library([[code(sm, "gemm_sm80") for sm in (80, 90)]] * 2, [WIDE])}, PASSES),
    "floor": ({"a.so": long_library([NEEDS_AMPERE] * 2, [WIDE])}, PASSES),
    "known to choose": ({"libcublas.so.12": long_library([LATE, LATE], [WIDE])}, PASSES),
    "optional": ({"libcusparseLt.so.0": long_library([LATE, LATE]), "b.so": library(WIDE)}, PASSES),
    "an extra that starts plainly": (
        {"a.so": library(LATE, LATE, [*NEEDS_AMPERE, FILLER], *[NEEDS_AMPERE] * 4), "b.so": library(WIDE)},
        PASSES,
    ),
    "an alternative": (
        {
            "liba_cuda118.so": long_library([[code(sm, toolkit=118) for sm in (50, 60)]] * 2),
            "liba_cuda124.so": library(WIDE),
        },
        PASSES,
    ),
    "a catalogue": (
        {"a.so": hosts.elf({".rodata": cuda.fatbin(code(80)) + cuda.fatbin(code(90)) + FAR + cuda.fatbin(code(75))})},
        PASSES,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_on_a_gpu_that_the_first_containers_lack(case, start):
    files, outcome = CASES[case]
    assert attempt(start(), files, "t4") == outcome


def test_code_that_is_too_new_for_the_driver_even_where_the_library_chooses(start):
    files = {"libcublas.so.13": long_library([[code(80, toolkit=130)]])}
    assert attempt(start(), files, "a100", "--driver=570") == RULED_OUT
    assert attempt(start(), files, "a100", "--driver=580") == PASSES


@pytest.mark.parametrize("flags", [["--ignore=add_one"], ["--ignore=a.so"], ["--require=partial"]])
def test_what_the_question_allows(flags, start):
    files = {"a.so": library(LATE, LATE, [code(75, "other")]), "b.so": library([code(75, "more")]), "data": FAR}
    assert attempt(start(), files, "t4", *flags) == PASSES


@pytest.mark.parametrize(("gpu", "outcome"), [("gfx1100", RULED_OUT), ("gfx90a", PASSES)])
def test_amd(gpu, outcome, start):
    bundles = amd.bundle("gfx90a:xnack-", "gfx90a:xnack+", "gfx942").ljust(8192, b"\0") * 2
    assert attempt(start(), {"a.so": hosts.elf({".hip_fatbin": bundles, ".data": FAR})}, gpu) == outcome


@pytest.fixture(scope="module")
def relinked(tmp_path_factory):
    """Its device link comes first and has machine code alone. Only far behind that is there PTX to link again."""
    folder, nvcc = tmp_path_factory.mktemp("relinked"), tools.nvcc()
    part = compile.cuda_object(folder / "part.o", "sm_75", "sm_80", "compute_80", flags=["-dc"])
    targets = [f"-gencode=arch=compute_{sm},code=sm_{sm}" for sm in (75, 80)]
    tools.output(nvcc, "-dlink", "-Xcompiler=-fPIC", *targets, part, "-o", folder / "link.o")
    (folder / "far.bin").write_bytes(FAR)
    (folder / "far.s").write_text('.section far,"a"\n.incbin "far.bin"\n.section .note.GNU-stack,"",@progbits\n')
    tools.output(tools.need("g++"), "-c", "far.s", cwd=folder)
    objects = [folder / name for name in ("link.o", "far.o", "part.o")]
    return [compile.library(folder / "lib.so", *own).read_bytes() for own in (objects, objects[::2])]


@pytest.mark.parametrize("is_short", [False, True])
def test_a_device_link_whose_inputs_are_compiled_in_its_place(is_short, relinked, start):
    assert gpubin.check(relinked[is_short], "h100").gpus[0].verdict == "jit"
    index = start()
    index.publish("net==1.0", {"a.so": relinked[is_short], "data": FAR})
    assert not answered("find", "net", "--gpu=h100", "-i", index.url)[2][0]["sampled"]


def test_a_library_that_its_package_is_known_to_do_without(start):
    assert attempt(start(), CASES["plainly lacks it"][0], "t4", title="torchao==1.0") == PASSES


def test_a_dependency_is_sampled_before_anything_is_fetched_in_full(index):
    large = index.publish("kernels==1.0", CASES["plainly lacks it"][0])
    own = index.publish("app==1.0", {"a.so": library(WIDE), "data": FAR}, "kernels")
    _, _, [row] = answered("find", "app", "--gpu=t4")
    assert row["sampled"] and row["reason"].startswith("kernels/a.so")
    assert all(index.sent[name] < index.size_of(name) / 10 for name in (large, own))
