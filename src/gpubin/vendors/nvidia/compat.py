"""Which NVIDIA image runs on which GPU and driver, by NVIDIA's published rules."""

import re
from typing import NamedTuple

from gpubin.model import Fit
from gpubin.vendors.tables import gpu_table

NO_IMAGE = "no kernel image is available for execution on the device"
_TARGET = re.compile(r"(sm|compute)_(\d+)([af]?)")
# CUDA 13 renamed this capability. The rename is documented for PTX only.
_OLD_THOR, _THOR = 101, 110
_ORIN = 87
_OLDEST_IN_CUDA_13 = 75


def number(capability: str) -> int:
    """`10.3` as 103."""
    major, minor = capability.split(".")
    return int(major) * 10 + int(minor)


def capability(sm: int) -> str:
    return f"{sm // 10}.{sm % 10}"


def _is_tegra(sm: int) -> bool:
    return capability(sm) in gpu_table("nvidia")["tegra"]


def _family(sm: int) -> list[int]:
    return [number(member) for member in gpu_table("nvidia")["families"].get(str(sm), [capability(sm)])]


def fit(target: str, device: str, toolkit: tuple[int, int] | None = None) -> Fit:
    """`target` is `sm_*` for a cubin or `compute_*` for PTX. `toolkit` matters for one rule about Orin."""
    match = _TARGET.fullmatch(target)
    if match is None:
        return Fit(None, f"{target} is not a known kind of target")
    is_cubin, built, suffix, gpu = match[1] == "sm", int(match[2]), match[3], number(device)
    if built == gpu:
        return Fit(True)
    if {built, gpu} == {_OLD_THOR, _THOR}:
        if not is_cubin and built == _OLD_THOR:
            return Fit(True, distance=1)
        return Fit(None, f"{target} may or may not load on {device}: 10.1 was renamed 11.0")
    if suffix:
        return _specific_fit(target, _THOR if built == _OLD_THOR else built, suffix, gpu)
    if not is_cubin:
        return (
            Fit(True, distance=gpu - built)
            if gpu > built
            else Fit(False, f"{target} needs {capability(built)} or newer")
        )
    return _cubin_fit(target, built, gpu, toolkit)


def _specific_fit(target: str, built: int, suffix: str, gpu: int) -> Fit:
    members = _family(built) if suffix == "f" else [built]
    if gpu in members:
        return Fit(True, distance=gpu - built)
    known = {number(member) for family in gpu_table("nvidia")["families"].values() for member in family}
    if suffix == "f" and gpu > built and gpu // 10 == built // 10 and not {gpu, built} <= known | {_OLD_THOR}:
        return Fit(None, f"{target} may cover {capability(gpu)}, which is newer than the table of families")
    return Fit(False, f"{target} runs only on {', '.join(map(capability, members))}")


def _cubin_fit(target: str, built: int, gpu: int, toolkit: tuple[int, int] | None) -> Fit:
    if gpu // 10 != built // 10 or gpu < built:
        reach = (
            capability(built)
            if _is_tegra(built)
            else f"{built // 10}.x" + (f" from {capability(built)}" if built % 10 else "")
        )
        return Fit(False, f"{target} runs only on {reach}")
    if built == _OLD_THOR:
        return Fit(None, f"{target} may or may not load on {capability(gpu)}: 10.1 was renamed 11.0")
    if gpu == _ORIN and (toolkit is None or toolkit[0] >= 13):
        return Fit(None, "Orin needs exactly sm_87 up to CUDA 12, and NVIDIA does not say whether 13 changes that")
    if _is_tegra(gpu):
        return Fit(False, f"{target} does not run on Jetson, which needs exactly sm_{gpu}")
    if _is_tegra(built):
        return Fit(False, f"{target} is for Jetson, and runs only on {capability(built)}")
    return Fit(True, distance=gpu - built)


def preference(target: str | None, fit: Fit, *, jit: bool) -> tuple[bool, int, bool]:
    """Sorts images as a runtime prefers them: machine code first, then the nearest, then an `a` target."""
    return jit, fit.distance, not (target or "").endswith("a")


def advice(targets: list[str], device: str) -> str:
    """What to build so that code for these targets runs on the device too."""
    gpu = number(device)
    for match in filter(None, map(_TARGET.fullmatch, reversed(targets))):
        if match[3] == "a" and gpu in _family(int(match[2])):
            return f"build sm_{match[2]}f or add sm_{gpu}a"
    toolkit = ", with a toolkit older than CUDA 13" if gpu < _OLDEST_IN_CUDA_13 else ""
    return f"add sm_{gpu} (-gencode arch=compute_{gpu},code=sm_{gpu}){toolkit}"


class DriverNeed(NamedTuple):
    at_least: int
    exact: bool
    """False when the real floor may be higher."""
    cause: str
    error: str
    """What users see with an older driver."""


def _looked_up(table: dict[str, int], version: tuple[int, int]) -> tuple[int, bool]:
    found = table.get(f"{version[0]}.{version[1]}") or table.get(str(version[0]))
    older = [driver for key, driver in table.items() if tuple(map(int, key.split("."))) < version]
    # Any driver in the table reads what is older than the table. For what is newer, only a lower bound is known.
    return (found, True) if found else (max(older), False) if older else (min(table.values()), True)


def driver_need(*, ptx_version: str | None, toolkit: tuple[int, int] | None, codec: str, grouped: bool) -> DriverNeed:
    """The oldest driver that loads an image: PTX of `ptx_version`, or else a cubin made by `toolkit`."""
    table = gpu_table("nvidia")
    if ptx_version is not None:
        major, minor = map(int, ptx_version.split("."))
        error = "the provided PTX was compiled with an unsupported toolchain"
        need = DriverNeed(*_looked_up(table["ptx_drivers"], (major, minor)), f"PTX {ptx_version}", error)
    elif toolkit is not None:
        error = "CUDA driver version is insufficient for CUDA runtime version"
        need = DriverNeed(*_looked_up(table["toolkit_drivers"], toolkit), f"code from CUDA {toolkit[0]}", error)
    else:
        need = DriverNeed(0, False, "code from an unknown toolkit", "")
    if codec == "zstd" and need.at_least < table["zstd_driver"]:
        need = DriverNeed(table["zstd_driver"], need.exact, "zstd-compressed code", "device kernel image is invalid")
    return need._replace(exact=False, cause="a group made by --concat") if grouped else need
