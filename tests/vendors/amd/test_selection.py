"""Which image of a bundle loads, against the library that HIP asks."""

import itertools

import pytest

import gpubin
from gpubin.inventory.objects import entry_of
from gpubin.vendors.amd.vendor import AMD
from gpubin.vendors.interface import Image
from tests.support import tools
from tests.support.builders import amd
from tests.support.oracles import comgr

SETTINGS = [f"gfx90a:sramecc{ecc}:xnack{xnack}" for ecc in "+-" for xnack in "+-"]
BUILT = ["gfx90a", "gfx90a:xnack-", "gfx90a:xnack+", "gfx90a:sramecc+", *SETTINGS, "gfx942", "gfx1030", "gfx1100"]
DEVICES = [*SETTINGS, "gfx942:sramecc+:xnack-", "gfx1030", "gfx1031", "gfx1100"]


def fits(data, device):
    """What gpubin says of each image for ROCm 6.3, by its bytes."""
    with gpubin.open(data) as binary:
        images = {
            obj.read(): Image(obj.kind, obj.target, packaging=entry_of(obj).packaging) for obj in binary.objects()
        }
    return {
        code: AMD.software.need(each).at_least <= 603 and AMD.fit(each, device).runs for code, each in images.items()
    }


@pytest.mark.parametrize("version", [None, 2, 3], ids=["plain", "CCOB v2", "CCOB v3"])
def test_processors_and_features(version):
    bundles = [amd.bundle(target) for target in BUILT] + [amd.bundle("gfx90a:xnack+", "gfx90a:xnack-", "gfx1100")]
    questions = list(itertools.product([amd.ccob(each, version) if version else each for each in bundles], DEVICES))
    expected = [[code] if code else [] for code in comgr.picks(tools.comgr(), questions)]
    assert any(expected) == (version != 3)
    assert [[code for code, runs in fits(*question).items() if runs] for question in questions] == expected


def test_entry_ids():
    code = amd.code_object("gfx1100")
    ids = itertools.product(["hip", "hipv4", "openmp"], ["-", "unknown-"])
    plain = [amd.bundle((f"{kind}-amdgcn-amd-amdhsa-{env}gfx1100", code)) for kind, env in ids]
    questions = [(data, "gfx1100") for data in [*plain, *(amd.ccob(each, 2) for each in plain)]]
    found = [fits(*question)[code] for question in questions]
    assert [runs is True for runs in found] == [picked == code for picked in comgr.picks(tools.comgr(), questions)]
    assert set(found) == {True, False, None}


@pytest.mark.parametrize("first", [True, False])
def test_a_table_on_either_side_of_one_page(first):
    code = amd.code_object("gfx1100")
    questions = []
    for size in (4095, 4096, 4097):
        spare = size - 32 - sum(24 + len(each) for each in (amd.HOST_ID, amd.entry_id("gfx1100"), "host-"))
        filler = ("host-" + "x" * spare, b"")
        plain = amd.bundle("gfx1100", filler) if first else amd.bundle(filler, "gfx1100")
        questions += [(plain, "gfx1100"), (amd.ccob(plain, 2), "gfx1100")]
    expected = [picked == code for picked in comgr.picks(tools.comgr(), questions)]
    assert set(expected) == {True, False}
    assert [fits(*question)[code] for question in questions] == expected
