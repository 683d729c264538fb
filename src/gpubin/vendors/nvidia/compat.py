"""Which NVIDIA image runs on which GPU and driver, by NVIDIA's published rules."""

import re
from collections.abc import Sequence

from gpubin.model import Fit, Gpu, Version
from gpubin.vendors.interface import Image
from gpubin.vendors.nvidia import drivers
from gpubin.vendors.nvidia.targets import capability, is_newer, number
from gpubin.vendors.tables import gpu_table

_TARGET = re.compile(r"(sm|compute)_(\d+)([af]?)")
# CUDA 13 renamed this capability. The rename is documented for PTX only.
_OLD_THOR, _THOR = 101, 110
_ORIN = 87


def _is_tegra(sm: int) -> bool:
    return capability(sm) in gpu_table("nvidia")["tegra"]


def _family(sm: int) -> list[int]:
    return [number(member) for member in gpu_table("nvidia")["families"].get(str(sm), [capability(sm)])]


def fit(target: str, device: str, toolkit: Version | None = None) -> Fit:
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


def _cubin_fit(target: str, built: int, gpu: int, toolkit: Version | None) -> Fit:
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
    if built in (_ORIN, 88) or gpu == 88:
        return Fit(None, f"{target} may or may not load on {capability(gpu)}: nvlink takes it only from CUDA 13.2")
    if _is_tegra(built):
        return Fit(False, f"{target} is for Jetson, and runs only on {capability(built)}")
    return Fit(True, distance=gpu - built)


def image_fit(image: Image, device: str) -> Fit:
    target = image.target or ""
    if image.kind in ("cubin", "ptx"):
        return fit(target, device, image.toolkit)
    if image.kind in ("ltoir", "relocatable-ptx", "bitcode"):
        # Intermediate code links for the GPUs that PTX of its target would run on.
        return fit(target.replace("lto_", "compute_"), device)
    return Fit(None, f"{target} is {image.kind} code, which has no published load rule")


def advice(targets: Sequence[str], device: str) -> str:
    """What to build so that code for these targets runs on the device too."""
    gpu = number(device)
    for match in filter(None, map(_TARGET.fullmatch, reversed(targets))):
        if match[3] == "a" and gpu != int(match[2]) and gpu in _family(int(match[2])):
            return f"build sm_{match[2]}f or add sm_{gpu}a"
    first, last = drivers.toolkits_for(device)
    toolkit = f", with CUDA {first[0]}.{first[1]} or newer" if first else ""
    toolkit += f", but older than CUDA {last + 1}" if last else ""
    return f"add sm_{gpu} ({build_flags(device)}){toolkit}"


def build_flags(device: str) -> str:
    return f"-gencode arch=compute_{number(device)},code=sm_{number(device)}"


def other_build(built: Sequence[str], device: str) -> str:
    first, last = drivers.toolkits_for(device)
    wanted = f"that has sm_{number(device)}"
    if first and not any(is_newer(target, device) for target in built):
        return f"{wanted}, made with CUDA {first[0]}.{first[1]} or newer"
    return f"{wanted}, made with CUDA {last} or older" if last else wanted


def no_image(_: Gpu, device_linked: bool) -> str:
    return "named symbol not found" if device_linked else "no kernel image is available for execution on the device"
