"""`prune` and `diff` name the same lost GPUs, and they are those that brute force finds."""

import random

import pytest

import gpubin
from tests.support.builders import cuda, hosts, linking
from tests.support.checking import code, cubin, hip_library, library, ptx, tree
from tests.support.cli import save

SMS = (70, 75, 80, 86, 89, 90)
NAMES = ("a", "b", "c", "_ZN3cub11EmptyKernelIvEEvv")
GPUS = {"V100": 70, "T4": 75, "A100": 80, "RTX 4090": 89, "H100": 90}


def both_answers(source, output, **how):
    by_prune = gpubin.prune(source, output, **how)
    return set(by_prune.lost_gpus), {
        row.name for row in gpubin.diff(source, by_prune.path).rows if row.change == "gpu-lost"
    }


def random_container(rng):
    """Its kernels, and the target of each image, with whether that is PTX."""
    targets = [(sm, False) for sm in sorted(rng.sample(SMS, rng.randint(1, 4)))]
    return rng.sample(NAMES, rng.randint(1, 2)), targets + [(rng.choice(SMS), True)] * (rng.random() < 0.4)


def as_ptx(sm, text):
    return cuda.entry(cuda.ptx(f"sm_{sm}", text), sm, kind=cuda.PTX)


def entries(names, targets):
    text = "".join(f".visible .entry {name}()\n{{\n\tret;\n}}\n" for name in names)
    return [as_ptx(sm, text) if is_ptx else code(sm, *names) for sm, is_ptx in targets]


def runs(target, gpu):
    """By the CUDA programming guide: a cubin within its major version, and PTX on anything as new."""
    sm = int(target.rpartition("_")[2])
    return sm <= gpu and (target.startswith("compute") or sm // 10 == gpu // 10)


def targets_by_container(path):
    with gpubin.open(path) as binary:
        targets = iter([found.target for found in binary.objects()])
    return [[next(targets) for _ in range(size)] for size in images_in_each(path.read_bytes())]


def images_in_each(data):
    """Counted from the headers of a run of fatbinaries."""
    counts, start = [], data.find(b"\x50\xed\x55\xba")
    while data[start : start + 4] == b"\x50\xed\x55\xba":
        at, start = start + 16, start + 16 + int.from_bytes(data[start + 8 : start + 16], "little")
        counts.append(0)
        while at < start:
            at += int.from_bytes(data[at + 4 : at + 8], "little") + int.from_bytes(data[at + 8 : at + 16], "little")
            counts[-1] += 1
    return counts


@pytest.mark.parametrize("seed", range(60))
def test_a_random_library(tmp_path, seed):
    rng = random.Random(seed)
    containers = [random_container(rng) for _ in range(rng.randint(1, 5))]
    old = save(tmp_path, b"".join(cuda.fatbin(*entries(*own)) for own in containers), "old.fatbin")
    by_prune, by_diff = both_answers(old, tmp_path / "new.fatbin", gpu=f"sm_{containers[0][1][0][0]}")
    assert by_prune == by_diff

    before, after = (targets_by_container(path) for path in (old, tmp_path / "new.fatbin"))
    for name, gpu in GPUS.items():
        loading = [[any(runs(target, gpu) for target in own) for own in side] for side in (before, after)]
        assert (name in by_prune) == (loading[0] != loading[1]), name


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("form", ["folder", "wheel"])
def test_a_random_package(tmp_path, seed, form):
    rng = random.Random(seed)
    files = {
        "p/main.so": library([code(sm, "main") for sm in SMS if sm == 90 or rng.random() < 0.3] + [ptx(70, "7.8")])
    }
    for name in rng.sample(["x.so", "y_cuda118.so", "y_cuda124.so", "z.so"], rng.randint(1, 3)):
        files[f"p/{name}"] = library(*(entries(*random_container(rng)) for _ in range(rng.randint(1, 3))))
    if rng.random() < 0.5:
        files |= {f"p/set/k{sm}.cubin": cubin(sm, rng.choice(NAMES[:3])) for sm in {90, *rng.sample(SMS, 2)}}
        files |= {"p/set/k.ptx": cuda.ptx("sm_70")} if rng.random() < 0.5 else {}
    if rng.random() < 0.5:
        files["p/hip.so"] = hip_library(
            *(rng.sample(["gfx90a:xnack-", "gfx90a:xnack+", "gfx942", "gfx1100"], 2) for _ in "ab")
        )
    if rng.random() < 0.3:
        files["p/k.a"] = hosts.ar({"k.o": hosts.elf({"__nv_relfatbin": cuda.fatbin(*entries(*random_container(rng)))})})
    old = (
        tree(tmp_path / "old", files)
        if form == "folder"
        else save(tmp_path, hosts.wheel(files), "demo-1.0-py3-none-any.whl")
    )
    by_prune, by_diff = both_answers(old, f"{tmp_path}/new/", gpu="h100")
    assert by_prune == by_diff


def test_a_container_of_variables_is_lost_to_both(tmp_path):
    variables = [as_ptx(sm, ".visible .global .align 4 .b8 table[4];\n") for sm in (80, 90)]
    old = save(tmp_path, library([ptx(70, "7.8")], variables), "old.so")
    by_prune, by_diff = both_answers(old, tmp_path / "new.so", gpu="h100")
    assert by_prune == by_diff and "A100" in by_prune and "T4" not in by_prune


@pytest.mark.parametrize("folders", [("k", "k", "k"), ("k/sm_80", "k/sm_90", "k/sm_70")])
def test_files_that_go_from_a_set_are_lost_to_both(tmp_path, folders):
    objects = {"a.cubin": cubin(80, "a"), "b.cubin": cubin(90, "b"), "c.ptx": cuda.ptx("sm_70")}
    files = {f"{folder}/{name}": objects[name] for folder, name in zip(folders, objects, strict=True)}
    by_prune, by_diff = both_answers(tree(tmp_path / "old", files), tmp_path / "new", gpu="h100")
    assert by_prune == by_diff and "A100" in by_prune and "T4" not in by_prune
    assert [row.cause for row in gpubin.check(tmp_path / "new", "a100,t4").rows] == ["pruned", "jit"]


def test_a_build_that_is_never_chosen_loses_nothing(tmp_path):
    def build(toolkit, *sms):
        fatbin = cuda.fatbin(*(code(sm, toolkit=toolkit) for sm in sms))
        return linking.elf({".nv_fatbin": fatbin}, f"libcudart.so.{toolkit // 10}")

    files = {"x_cuda118.so": build(118, 70, 90), "x_cuda124.so": build(124, 80, 90), "libcudart.so.12": hosts.elf({})}
    by_prune, by_diff = both_answers(tree(tmp_path / "old", files), tmp_path / "new", gpu="h100")
    assert by_prune == by_diff and "A100" in by_prune and "V100" not in by_prune


def test_a_kernel_that_the_chosen_image_lacked_was_never_there_to_lose(tmp_path):
    old = save(tmp_path, library([code(70, "a"), *entries("ab", [(90, False), (70, True)])]), "old.so")
    by_prune, by_diff = both_answers(old, tmp_path / "new.so", gpu="v100,h100")
    assert by_prune == by_diff and "A100" in by_prune and "V100" not in by_prune


def test_one_setting_of_a_gpu_is_enough_to_lose_it(tmp_path):
    old = save(tmp_path, hip_library(["gfx90a:xnack-", "gfx90a:xnack+"]), "old.so")
    by_prune, by_diff = both_answers(old, tmp_path / "new.so", gpu="gfx90a:xnack-")
    assert by_prune == by_diff and len(by_prune) == 1
