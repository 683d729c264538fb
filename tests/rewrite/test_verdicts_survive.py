"""Over random chains of rewrites: a kept GPU keeps its verdict, a lost one never passes, and no failure passes."""

import os
import random

import pytest

import gpubin
from tests.support import tools
from tests.support.builders import amd, cuda, hosts, images, packages
from tests.support.builders.raw import patch
from tests.support.checking import tree
from tests.support.cli import save
from tests.support.pruning import installed

NVIDIA = ["V100", "T4", "A100", "RTX 3090", "RTX 4090", "H100", "B200", "RTX 5090"]
AMD = {"RX 6900 XT": "gfx1030", "MI250X": "gfx90a", "MI300X": "gfx942", "RX 7900 XTX": "gfx1100"}
DRIVERS = [None, 470, 535, 570, 580]
PASSES = ("native", "jit")
PTX = ".version %s\n.target sm_%d\n.address_size 64\n.visible .entry add_one() { .reg .b32 r; %s ret; }\n"
FIRST_PTX = {70: "7.0", 75: "7.0", 80: "7.0", 86: "7.1", 89: "7.8", 90: "7.8", 100: "8.6", 120: "8.7"}


def cubin(rng, sm, toolkit, *, is_empty=False):
    """Its code is noise, so that an archive gets smaller although it gains a receipt."""
    functions = [] if is_empty else [cuda.Function(code=rng.randbytes(2048))]
    return patch(cuda.cubin(sm, functions, layout="old"), 20, "<I", toolkit)


def ptx(rng, sm):
    version = rng.choice([FIRST_PTX[sm], "8.7"])
    body = "redux.sync.add.s32 r, r, 1;" if sm >= 80 and rng.random() < 0.5 else ""
    entry = cuda.entry((PTX % (version, sm, body)).encode() + b"\0", sm, kind=cuda.PTX)
    return patch(entry, 24, "<HH", *map(int, reversed(version.split("."))))


def fatbins(rng):
    """Mostly one list of targets, with the variants, holes and floors that libraries have."""
    common, toolkit = sorted(rng.sample(list(FIRST_PTX), rng.randint(2, 6))), rng.choice([118, 124, 130])
    for _ in range(rng.randint(1, 6)):
        cut = rng.randrange(len(common))
        sms = rng.choice([common, common, common[cut:], common[: cut + 1], [rng.choice(list(FIRST_PTX))]])
        suffix = "a" if sms in ([90], [100]) and rng.random() < 0.5 else ""
        only_for = rng.choice([None] * 6 + [sms[-1], 0])
        own = [
            cuda.entry(cubin(rng, sm, toolkit, is_empty=only_for not in (None, sm)), sm, suffix=suffix) for sm in sms
        ]
        extra = rng.choice(
            [[], [], [ptx(rng, sms[-1])], [ptx(rng, sms[0])], [cuda.entry(rng.randbytes(64), 70, kind=cuda.LTOIR)]]
        )
        yield cuda.fatbin(*(own + extra if rng.random() < 0.9 or not extra else extra))


def bundles(rng):
    for _ in range(rng.randint(1, 3)):
        targets = rng.sample(list(AMD.values()), rng.randint(1, 4))
        data = amd.bundle(*((amd.entry_id(each), amd.code_object(each) + rng.randbytes(2048)) for each in targets))
        yield amd.ccob(data) if rng.random() < 0.3 else data


def elf(rng):
    sections = {".nv_fatbin": b"".join(fatbins(rng))}
    if rng.random() < 0.3:
        sections[".hip_fatbin"] = b"".join(each + bytes(-len(each) % 4096) for each in bundles(rng))
    return hosts.elf(sections, type=1)


def package(rng):
    files = {f"k/lib{number}.so": elf(rng) for number in range(rng.randint(1, 2))}
    if rng.random() < 0.3:
        files |= {f"k/set/k_sm{sm}.cubin": cubin(rng, sm, 124) for sm in rng.sample(list(FIRST_PTX), 4)}
    if rng.random() < 0.3:
        files |= {f"k/amd/{number}.hipfb": data for number, data in enumerate(bundles(rng))}
    return installed(files)


KINDS = {
    "fatbin": lambda rng: b"".join(fatbins(rng)),
    "bundle": lambda rng: next(bundles(rng)),
    "elf": elf,
    "pe": lambda rng: hosts.pe({".nv_fatbin": b"".join(fatbins(rng))}),
    "ar": lambda rng: hosts.ar({"a.o": elf(rng), "b.o": elf(rng)}),
    "wheel": lambda rng: hosts.zipped(package(rng)),
    "tarball": lambda rng: packages.tarball(package(rng)),
    "conda": lambda rng: packages.conda({"lib/a.so": elf(rng)}),
    "deb": lambda rng: packages.deb({"usr/lib/a.so": elf(rng)}, "gz"),
    "image": lambda rng: images.tar(images.docker_save([package(rng)])),
    "folder": package,
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUBIN_CACHE_DIR", str(tmp_path / "cache"))


def verdicts(path):
    with gpubin.open(path, jobs=1) as binary:
        results = {driver: gpubin.check(binary, [*NVIDIA, *AMD], driver=driver) for driver in DRIVERS}
    return {(whole.gpu, driver): whole.verdict for driver, result in results.items() for whole in result.gpus}


@pytest.mark.parametrize("seed", range(int(os.environ.get("GPUBIN_TEST_SEEDS", 6))))
@pytest.mark.parametrize("kind", KINDS)
def test_chains_of_prune_and_precompile(kind, seed, tmp_path):
    rng = random.Random(f"{kind} {seed}")
    made = KINDS[kind](rng)
    path = tree(tmp_path / "input", made) if kind == "folder" else save(tmp_path, made)
    before, lost = verdicts(path), set()
    for step in range(3):
        served = [gpu for gpu in [*NVIDIA, *AMD] if before[gpu, None] != "none"]
        kept = rng.sample(served, min(len(served), rng.randint(1, 3)))
        is_pruning = rng.random() < 0.7
        where = {"in_place": True} if rng.random() < 0.5 else {"output": tmp_path / f"output{step}"}
        try:
            if is_pruning:
                flags = {name: rng.random() < 0.3 for name in ("keep_ptx", "strip", "compress")}
                result = gpubin.prune(path, gpu=kept or "H100", jobs=1, **flags, **where)
                lost.update(result.lost_gpus)
            else:
                result = gpubin.precompile(path, gpu=rng.choice(NVIDIA), ptxas=tools.old_ptxas(), jobs=1, **where)
        except gpubin.RefusedError as refusal:
            assert not is_pruning or "runs on" in str(refusal)
            continue
        path, after = result.path, verdicts(result.path)
        for (gpu, driver), old in before.items():
            new, case = after[gpu, driver], (step, kept, gpu, driver, old, after[gpu, driver])
            assert gpu not in lost or new not in PASSES, case
            if is_pruning:
                assert gpu not in kept or new == old, case
                assert old not in ("partial", "none") or new not in PASSES, case
            if old in PASSES and gpu not in lost and (driver is None or not is_pruning):
                assert new in PASSES, case
        before = after
