"""ROCm releases, the override, and a second GPU."""

import pytest

from gpubin.model import Gpu
from gpubin.vendors.amd.vendor import AMD
from gpubin.vendors.interface import Image


def gpu(target, release=None, place=None):
    return Gpu(target, "amd", target, release=release, visible_as=place)


@pytest.mark.parametrize(
    ("image", "level", "cause"),
    [
        (Image("amdgpu", "gfx906"), 0, ""),
        (Image("amdgpu", "gfx906", "3"), 0, ""),
        (Image("amdgpu", "gfx906", "4"), 401, "code object v4"),
        (Image("amdgpu", "gfx906", "5", packaging="CCOB v2"), 602, "CCOB v2"),
        (Image("amdgpu", "gfx906", "6", packaging="CCOB v2"), 603, "code object v6"),
        (Image("amdgpu", "gfx906", "6", packaging="CCOB v3"), 700, "CCOB v3"),
        (Image("amdgpu", "gfx9-generic:xnack-", "6"), 604, "a generic target"),
        (Image("amdgpu", "gfx11-generic", packaging="CCOB v2"), 700, "a generic target in a compressed bundle"),
        (Image("spirv", "amdgcnspirv"), 604, "SPIR-V"),
    ],
)
def test_the_release_that_an_image_needs(image, level, cause):
    assert AMD.software.need(image)[:3] == (level, True, cause)


def test_a_code_object_newer_than_the_table_has_only_a_lower_bound():
    assert AMD.software.need(Image("amdgpu", "gfx906", "7"))[:2] == (603, False)


def test_levels_sort_as_releases_do():
    levels = [AMD.software.installed(gpu("gfx906", release)) for release in [(6, 3), (7, 2), (7, 14), (10, 0)]]
    assert [AMD.software.spell(level) for level in sorted(levels)] == ["6.3", "7.2", "7.14", "10.0"]
    assert AMD.software.installed(gpu("gfx906")) is None


def test_the_message_of_each_release():
    messages = [AMD.no_image(gpu("gfx906", release), False) for release in [(5, 6), (5, 7), (7, 0), (7, 1)]]
    assert messages == ["hipErrorNoBinaryForGpu", *["invalid device function"] * 2, "device kernel image is invalid"]
    assert all(message in AMD.no_image(gpu("gfx906"), False) for message in messages)


def test_what_hip_may_not_find_is_unknown():
    assert AMD.fit(Image("amdgpu", "gfx906", packaging="CCOB v1"), "gfx906").runs is None
    assert AMD.fit(Image("amdgpu", "gfx906", packaging="CCOB v1"), "gfx908").runs is False
    assert AMD.fit(Image("amdgpu", "gfx13-generic"), "gfx1310").runs is None


@pytest.mark.parametrize(
    ("built", "device", "version"),
    [
        (["gfx906", "gfx1030"], "gfx1032", "10.3.0"),
        (["gfx1100", "gfx1102"], "gfx1103", "11.0.2"),
        (["gfx1100"], "gfx1151", "11.0.0"),
        (["gfx900:xnack-"], "gfx90c", "9.0.0"),
        (["gfx900:xnack+"], "gfx90c", None),
        (["gfx1030"], "gfx1010", None),
        (["gfx1100"], "gfx1032", None),
        (["gfx90a"], "gfx942", None),
        (["gfx1030", "gfx1032"], "gfx1032", None),
    ],
)
def test_the_override_stays_in_the_family(built, device, version):
    found = AMD.workaround(built, gpu(device))
    assert (found and found.split()[1]) == (version and f"HSA_OVERRIDE_GFX_VERSION={version}")


@pytest.mark.parametrize(
    ("release", "behind", "ahead"),
    [
        ((6, 0), "none", "none"),
        ((6, 1), "none", "unknown"),
        ((7, 2), "none", None),
        ((10, 0), "unknown", None),
        (None, "unknown", "unknown"),
    ],
)
def test_a_second_gpu_with_no_code(release, behind, ahead):
    found = [AMD.interference(gpu("gfx1100", release, at), [gpu("gfx1036", release, 1 - at)]) for at in (1, 0)]
    assert [each and each.verdict for each in found] == [behind, ahead]
    assert AMD.interference(gpu("gfx1100", release, 0), []) is None


def test_the_way_to_hide_a_second_gpu(monkeypatch):
    for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    machine = gpu("gfx1100", place=1), [gpu("gfx1036", place=0)]
    assert AMD.interference(*machine).workaround == "set HIP_VISIBLE_DEVICES=1"
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "2,3")
    assert AMD.interference(*machine).workaround == "leave gfx1036 out of HIP_VISIBLE_DEVICES"
