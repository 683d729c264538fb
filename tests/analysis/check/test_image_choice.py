"""Which image a GPU takes where suffixes, features and renamed or generic targets decide."""

import itertools

import pytest

import gpubin
from tests.support.builders import amd, cuda
from tests.support.builders.raw import patch


def only(source, gpu):
    [row] = gpubin.check(source, gpu).rows
    return row


@pytest.mark.parametrize("suffixes", [("", "a"), ("a", "")], ids=["plain first", "plain last"])
@pytest.mark.parametrize(("kind", "used"), [(cuda.CUBIN, "sm_90a"), (cuda.PTX, "compute_90a")])
def test_an_a_image_is_preferred_to_a_plain_one(kind, used, suffixes):
    data = cuda.fatbin(*(cuda.entry(sm=90, kind=kind, suffix=suffix) for suffix in suffixes))
    assert only(data, "h100").uses == (used,)


@pytest.mark.parametrize(("built", "other"), ["+-", "-+"])
def test_an_unstated_sramecc_is_judged_both_ways(built, other):
    data = amd.bundle(f"gfx90a:sramecc{built}")
    row = only(data, "gfx90a")
    assert row.verdict == "unknown"
    assert f"native on gfx90a:sramecc{built}" in row.reason
    assert f"none on gfx90a:sramecc{other}" in row.reason
    assert [only(data, f"gfx90a:sramecc{each}").verdict for each in (built, other)] == ["native", "none"]


def test_two_unstated_features_need_all_four_images():
    targets = [f"gfx90a:sramecc{one}:xnack{other}" for one, other in itertools.product("+-", repeat=2)]
    assert only(amd.bundle(*targets), "gfx90a").verdict == "native"
    assert {only(amd.bundle(*three), "gfx90a").verdict for three in itertools.combinations(targets, 3)} == {"unknown"}


@pytest.mark.parametrize(("toolkit", "verdict"), [(129, "none"), (130, "unknown")])
def test_the_rule_for_orin_is_published_up_to_cuda_12(toolkit, verdict):
    cubin = patch(cuda.cubin(80), 20, "<I", toolkit)  # e_version
    assert only(cuda.fatbin(cuda.entry(cubin, 80)), "orin").verdict == verdict


@pytest.mark.parametrize(("built", "gpu", "verdict"), [(101, "11.0", "jit"), (110, "10.1", "unknown")])
def test_the_renaming_of_thor_is_documented_in_one_direction(built, gpu, verdict):
    assert only(cuda.fatbin(cuda.entry(sm=built, kind=cuda.PTX, suffix="a")), gpu).verdict == verdict


@pytest.mark.parametrize(
    ("built", "gpu", "verdict"),
    [
        ("gfx9-4-generic", "gfx950", "native"),
        ("gfx9-4-generic", "gfx906", "none"),
        ("gfx9-4-generic", "gfx90a", "none"),
        ("gfx11-generic", "gfx1201", "none"),
        ("gfx11-generic", "gfx1199", "unknown"),
    ],
)
def test_a_generic_target_is_in_doubt_only_on_unlisted_processors_of_its_generation(built, gpu, verdict):
    assert only(amd.bundle((amd.entry_id(built), amd.code_object(built, version=6))), gpu).verdict == verdict
