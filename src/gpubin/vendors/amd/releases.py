"""Which ROCm releases load an image, and what their loader does when one is missing."""

import os
import re
from collections.abc import Sequence
from functools import lru_cache

from gpubin.model import Gpu
from gpubin.vendors.amd import compat, targets
from gpubin.vendors.interface import DriverNeed, Finding, Image, Software
from gpubin.vendors.tables import gpu_table

_INVALID_IMAGE = "device kernel image is invalid"
_ANY_MESSAGE = f"invalid device function, {_INVALID_IMAGE} or hipErrorNoBinaryForGpu, by ROCm release"


def _level(written: str) -> int:
    major, minor = written.split(".")
    return int(major) * 100 + int(minor)


def _spell(level: int) -> str:
    return f"{level // 100}.{level % 100}"


def _installed(gpu: Gpu) -> int | None:
    return gpu.release[0] * 100 + gpu.release[1] if gpu.release else None


def _message(level: int | None) -> str:
    if level is None:
        return _ANY_MESSAGE
    since = {_level(release): str(message) for release, message in gpu_table("amd")["no_image"].items()}
    return since[max(first for first in since if first <= level)]


def no_image(gpu: Gpu, _device_linked: bool) -> str:
    return _message(_installed(gpu))


@lru_cache(maxsize=1024)
def need(image: Image) -> DriverNeed:
    """The oldest release that loads an image: the latest that any of its traits needs."""
    traits = [image.packaging]
    if image.kind == "amdgpu":
        traits.append(f"code object v{image.version}")
    if image.target == compat.SPIRV:
        traits.append("SPIR-V")
    elif targets.split(image.target or "")[0].endswith("-generic"):
        compressed = (image.packaging or "").startswith("CCOB")
        traits.append("a generic target in a compressed bundle" if compressed else "a generic target")
    first = gpu_table("amd")["first_release"]
    level, cause = max(((_level(first[trait]), trait) for trait in traits if trait and trait in first), default=(0, ""))
    if image.kind == "amdgpu" and image.version and image.version.isdigit():
        newest = max(int(trait.removeprefix("code object v")) for trait in first if trait.startswith("code object v"))
        if int(image.version) > newest:
            level = max(level, _level(first[f"code object v{newest}"]))
            return DriverNeed(level, False, f"code object v{image.version}", _ANY_MESSAGE)
    return DriverNeed(level, True, cause, _message(level - 1) if level else "")


def pruning_caveat(gpu: Gpu) -> str | None:
    """Radeons sit in desktops and laptops, whose processors often have a GPU of their own."""
    if not re.match(r"gfx1(?!25)\w{3}", gpu.target) and not re.search(r"Radeon|RX ", gpu.name):
        return None
    last = _spell(_level(gpu_table("amd")["second_gpu"]["stops_until"]))
    return (
        f"with ROCm up to {last}, a visible integrated GPU that has no code can stop anything from loading on a Radeon "
        "beside it; prune for that GPU too, or hide it with HIP_VISIBLE_DEVICES"
    )


def interference(gpu: Gpu, others: Sequence[Gpu]) -> Finding | None:
    """HIP loads a bundle for all visible GPUs in one loop, which a GPU with no code can end."""
    place, level = gpu.visible_as, _installed(gpu)
    visible = [other for other in others if other.visible_as is not None]
    if place is None or not visible:
        return None
    culprit = min(visible, key=lambda other: other.visible_as or 0)
    loader = {rule: _level(release) for rule, release in gpu_table("amd")["second_gpu"].items()}
    if (culprit.visible_as or 0) < place:
        last, effect = loader["stops_until"], "stops there before it reaches this GPU"
    elif level is None or level < loader["keeps_earlier_from"]:
        last, effect = loader["fails_all_until"], "then loads it on no GPU"
    else:
        return None
    named = culprit.name if culprit.name == culprit.target else f"{culprit.name} ({culprit.target})"
    reason = f"it has no code for GPU {culprit.visible_as}, {named}, and ROCm up to {_spell(last)} {effect}"
    certain = level is not None and level <= last
    if not certain:
        reason += "; the installed release is not known" if level is None else f"; {_spell(level)} may too"
    # Where a filter is already set, a GPU's place among the visible ones is not the number that the filter takes.
    filtered = any(os.environ.get(name) for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"))
    return Finding(
        verdict="none" if certain else "unknown",
        cause="other-gpu",
        reason=reason,
        fix=compat.advice((), culprit.target),
        workaround=f"leave {named} out of HIP_VISIBLE_DEVICES" if filtered else f"set HIP_VISIBLE_DEVICES={place}",
        error=_message(level),
    )


ROCM = Software(name="ROCm", is_driver=False, spell=_spell, installed=_installed, need=need)
