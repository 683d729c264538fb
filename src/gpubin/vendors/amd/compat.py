"""Which AMD image runs on which GPU, by the rules of LLVM and the HIP runtime."""

import itertools
import re
from collections.abc import Sequence

from gpubin.model import Fit, Gpu
from gpubin.vendors.amd import bundle, targets
from gpubin.vendors.interface import Image
from gpubin.vendors.tables import gpu_table

SPIRV = "amdgcnspirv"
_GENERIC = re.compile(r"gfx(\d+)(?:-\d+)?-generic")
# Images that are right for the GPU, but that HIP may not find in their container.
_HIDDEN = {
    bundle.OPENMP_ENTRY: (False, "is in an OpenMP entry, which HIP does not match"),
    bundle.LONG_TABLE: (False, f"is in a bundle whose table is longer than the {bundle.PAGE:,} bytes that HIP reads"),
    bundle.ODD_TRIPLE: (None, "has an entry id that ROCm 6.3 does not match, though other releases may"),
    # https://github.com/ROCm/clr/issues/99
    "CCOB v1": (None, "is in a CCOB v1, which stores no size, and HIP may crash on that"),
}


def generic_for(processor: str) -> str | None:
    return next((name for name, members in gpu_table("amd")["generic"].items() if processor in members), None)


def fit(target: str, device: str) -> Fit:
    """A feature that the device leaves out matches either setting; the caller tries both."""
    if target == SPIRV:
        return Fit(True, distance=2)
    (built, wanted), (processor, stated) = targets.split(target), targets.split(device)
    if generic := _GENERIC.fullmatch(built):
        table = gpu_table("amd")
        if generic_for(processor) != built:
            listed = generic_for(processor) or (built in table["generic"] and processor in table["not_generic"])
            if processor[3:-2] == generic[1] and not listed:
                return Fit(None, f"{target} may cover {processor}, which is newer than the table of generic targets")
            return Fit(False, f"{target} does not cover {processor}")
    elif built != processor:
        if built.startswith(processor + "-"):
            return Fit(None, f"{target} is a variant of {processor} with no published load rule")
        return Fit(False, f"{target} is for another processor")
    for feature, value in wanted.items():
        if stated.get(feature, value) != value:
            return Fit(False, f"{target} needs {feature} {'on' if value == '+' else 'off'}")
    if generic and processor in gpu_table("amd")["generic_unconfirmed"]:
        return Fit(None, f"{target} covers {processor}, but HIP is not known to look for it there")
    return Fit(True, distance=1 if generic else 0)


def image_fit(image: Image, device: str) -> Fit:
    if image.kind in ("amdgpu", "spirv", "bitcode"):
        found = fit(image.target or "", device)
        if found.runs is not False and image.packaging in _HIDDEN:
            runs, why = _HIDDEN[image.packaging]
            return Fit(runs, f"{image.target} {why}")
        return found
    return Fit(None, f"{image.target} is {image.kind} code, which has no published load rule")


def settings(device: str, built: Sequence[str]) -> list[str]:
    processor, stated = targets.split(device)
    named = {name for target in built if fit(target, device).runs for name in targets.split(target)[1]}
    unstated = sorted(named & {"xnack", "sramecc"} - set(stated))
    return [
        targets.join(processor, stated | dict(zip(unstated, values, strict=True)))
        for values in itertools.product("-+", repeat=len(unstated))
    ]


def advice(built: Sequence[str], device: str) -> str:
    processor = targets.split(device)[0]
    if any(targets.split(target)[0] == processor for target in built):
        return f"build plain {processor}, which runs with any setting, or add {device}"
    generic = generic_for(processor)
    return f"add --offload-arch={processor}" + (f" or {generic}" if generic else "")


def workaround(built: Sequence[str], gpu: Gpu) -> str | None:
    """The override that makes the GPU pass for a relative that has code."""
    processor, stated = targets.split(gpu.target)
    if any(fit(target, gpu.target).runs for target in built):
        return None
    for relative in gpu_table("amd")["override"].get(processor, ()):
        if any(fit(target, targets.join(relative, {"xnack": "-"} | stated)).runs for target in built):
            version = f"{relative[3:-2]}.{int(relative[-2], 16)}.{int(relative[-1], 16)}"
            risk = "unsupported by AMD: it may crash or give wrong results"
            return f"set HSA_OVERRIDE_GFX_VERSION={version} to run the {relative} code ({risk})"
    return None
