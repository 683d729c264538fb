"""Which AMD image runs on which GPU, by the rules of LLVM and the HIP runtime."""

import re

from gpubin.model import Fit
from gpubin.vendors.amd import targets
from gpubin.vendors.tables import gpu_table

NO_IMAGE = "hipErrorNoBinaryForGpu"
SPIRV = "amdgcnspirv"
_GENERIC = re.compile(r"gfx(\d+)(?:-\d+)?-generic")


def generic_for(processor: str) -> str | None:
    return next((name for name, members in gpu_table("amd")["generic"].items() if processor in members), None)


def fit(target: str, device: str) -> Fit:
    """A feature that the device leaves out matches either setting; the caller tries both."""
    if target == SPIRV:
        return Fit(True, distance=2)
    (built, wanted), (processor, settings) = targets.split(target), targets.split(device)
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
        if settings.get(feature, value) != value:
            return Fit(False, f"{target} needs {feature} {'on' if value == '+' else 'off'}")
    return Fit(True, distance=1 if generic else 0)


def advice(built: list[str], device: str) -> str:
    processor = targets.split(device)[0]
    if any(targets.split(target)[0] == processor for target in built):
        return f"build plain {processor}, which runs with any setting, or add {device}"
    generic = generic_for(processor)
    return f"add --offload-arch={processor}" + (f" or {generic}" if generic else "")
