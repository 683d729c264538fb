"""What `diff` counts as a regression, and what only looks like one."""

import pytest

import gpubin
from tests.support.builders import amd, cuda, hosts
from tests.support.builders.raw import patch

RULES = "lost-gpu,driver,stack,spills,registers,shared"


def changes(result, change, *fields):
    return [tuple(getattr(row, field) for field in fields) for row in result.rows if row.change == change]


def ptx_library(*versions):
    """A fatbinary of compute_80 PTX for each version."""
    fatbins = b""
    for version in versions:
        entry = cuda.entry(cuda.ptx("sm_80").replace(b"8.8", version.encode()), 80, kind=cuda.PTX)
        fatbins += cuda.fatbin(patch(entry, 24, "<HH", *map(int, reversed(version.split(".")))))
    return hosts.elf({".nv_fatbin": fatbins})


def ptx_wheel(*versions):
    return hosts.wheel({f"demo/lib{name}.so": ptx_library(each) for name, each in zip("abc", versions, strict=True)})


def code_object(*kernels):
    return amd.code_object("gfx942", list(kernels))


def floors_on_a100(result):
    return [(old, new) for name, old, new in changes(result, "driver-changed", "name", "old", "new") if "A100" in name]


def test_the_driver_floor_is_that_of_the_most_demanding_library():
    # PTX 7.8, 8.2 and 8.7 came with drivers 520, 535 and 570.
    old = ptx_wheel("7.8", "8.2", "7.8")
    raised = gpubin.diff(old, ptx_wheel("7.8", "8.7", "7.8"), fail_on=RULES)
    assert (floors_on_a100(raised), raised.failed) == ([(535, 570)], ("driver",))
    caught_up = gpubin.diff(old, ptx_wheel("8.2", "8.2", "8.2"), fail_on=RULES)
    assert (floors_on_a100(caught_up), caught_up.failed) == ([], ())


def test_a_lower_driver_floor_is_shown_and_passes():
    result = gpubin.diff(ptx_library("8.7"), ptx_library("8.2"), fail_on=RULES)
    assert (floors_on_a100(result), result.failed) == ([(570, 535)], ())


def test_the_ptx_version_of_a_library_is_its_newest():
    result = gpubin.diff(ptx_library("7.8", "8.2"), ptx_library("8.7", "7.8"))
    assert changes(result, "ptx-version-changed", "old", "new") == [("8.2", "8.7")]


def test_native_to_jit_is_a_change_and_no_loss():
    ptx = cuda.entry(sm=80, kind=cuda.PTX)
    result = gpubin.diff(cuda.fatbin(cuda.entry(sm=90), ptx), cuda.fatbin(ptx), fail_on="lost-gpu")
    assert changes(result, "gpu-changed", "target", "old", "new") == [("9.0", "native", "jit")]
    assert (changes(result, "gpu-lost", "target"), result.failed) == ([], ())


@pytest.mark.parametrize(
    ("field", "less", "more", "rule"),
    [
        ("uses_dynamic_stack", False, True, "stack"),
        ("private_segment_fixed_size", 8, 16, "stack"),
        ("vgpr_spill_count", 1, 2, "spills"),
        ("sgpr_spill_count", 1, 2, "spills"),
        ("vgpr_count", 8, 9, "registers"),
        ("agpr_count", 8, 9, "registers"),
        ("group_segment_fixed_size", 8, 16, "shared"),
    ],
)
def test_each_resource_breaks_its_own_rule_when_it_grows(field, less, more, rule):
    small, large = (code_object(amd.kernel(**{field: value})) for value in (less, more))
    assert gpubin.diff(small, large, fail_on=RULES).failed == (rule,)
    shrunk = gpubin.diff(large, small, fail_on=RULES)
    assert (shrunk.kernels["changed"], shrunk.failed) == (1, ())


@pytest.mark.parametrize(
    ("fields", "failed"),
    [({"uses_dynamic_stack": True}, ("stack",)), ({"vgpr_spill_count": 1}, ("spills",)), ({"agpr_count": 8}, ())],
    ids=["dynamic stack", "spills", "registers"],
)
def test_a_new_kernel_fails_on_stack_and_spills_only(fields, failed):
    old, new = code_object(amd.kernel()), code_object(amd.kernel(), amd.kernel("fresh", **fields))
    assert gpubin.diff(old, new, fail_on=RULES).failed == failed


def test_a_count_that_was_unknown_has_not_grown():
    result = gpubin.diff(code_object(amd.kernel()), code_object(amd.kernel(agpr_count=8)), fail_on=RULES)
    assert (result.kernels["changed"], result.failed) == (1, ())


@pytest.mark.parametrize(("percent", "fails"), [(34, True), (49, True), (50, False)])
def test_a_percentage_is_of_the_old_size(percent, fails):
    old, new = (cuda.library(80).ljust(size, b"\0") for size in (10_000, 15_000))
    assert bool(gpubin.diff(old, new, fail_on=f"size:+{percent}%").failed) == fails


def test_nothing_is_new_beside_a_side_that_was_not_read_in_full():
    first, second = (
        cuda.fatbin(cuda.entry(cuda.cubin(80, [cuda.Function(name, stack=8)]))) for name in ("first", "second")
    )
    assert gpubin.diff(first, first + second, fail_on="stack").failed == ("stack",)
    result = gpubin.diff(first + second[:-300], first + second, fail_on="stack")
    assert result.problems
    assert (result.kernels["added"], result.failed) == (0, ())


def test_libraries_do_not_pair_on_a_guess_between_several():
    old, new = (
        hosts.wheel(dict.fromkeys(names, cuda.library(80))) for names in (["libx.so.1"], ["libx.so.2", "libx.so.3"])
    )
    result = gpubin.diff(old, new)
    assert changes(result, "library-removed", "name") == [("libx.so.1",)]
    assert changes(result, "library-added", "name") == [("libx.so.2",), ("libx.so.3",)]
