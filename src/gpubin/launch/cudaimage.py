"""Finding a kernel in a library, in the image that the runtime would pick. This needs no device."""

from collections.abc import Iterable
from typing import NamedTuple

from gpubin.errors import InputError, RefusedError, UsageError
from gpubin.inventory.binary import Inventory
from gpubin.inventory.decoding import file_bytes
from gpubin.inventory.names import demangle, name_matcher, template_name
from gpubin.inventory.objects import CodeObject
from gpubin.io.units import listed
from gpubin.loading.records import ImageRecord
from gpubin.loading.select import fit, fits
from gpubin.model import Contents, Detail, Fit, Gpu, Kernel, Version
from gpubin.vendors.nvidia import compat
from gpubin.vendors.nvidia.ptxtext import as_utf8
from gpubin.vendors.nvidia.vendor import NVIDIA

_AMD = "is AMD code, and launching AMD code is not offered"
# Stands in where there is no device, and nothing depends on which images would run.
_ANY_GPU = "8.0"


class Choice(NamedTuple):
    image: CodeObject
    kernel: Kernel
    fit: Fit
    contents: Contents


def launchable(inventory: Inventory, source: str) -> list[CodeObject]:
    """The cubins and PTX. It is an error if there are none."""
    objects = list(inventory.objects())
    if images := [each for each in objects if each.kind in ("cubin", "ptx")]:
        return images
    if any(each.vendor == "amd" for each in objects):
        raise RefusedError(f"{source} {_AMD}")
    inventory.raise_first_problem()
    raise InputError(f"{source}: found no WGSL or SPIR-V compute shader, cubin or PTX")


def _record(image: CodeObject, toolkit: Version | None = None) -> ImageRecord:
    return ImageRecord(kind=image.kind, target=image.target, toolkit=toolkit, vendor=image.vendor)


def _fit(image: CodeObject, capability: str, toolkit: Version | None = None) -> Fit:
    return fit(NVIDIA, _record(image, toolkit), capability)


def _holding(inventory: Inventory, images: Iterable[CodeObject], name: str | None, capability: str) -> list[Choice]:
    matches = name_matcher(["*" if name is None else name])
    return [
        Choice(image, kernel, _fit(image, capability, contents.toolkit), contents)
        for image, contents in inventory.contents(images, Detail(params=True))
        for kernel in contents.kernels
        if kernel.name == name or matches(kernel.name)
    ]


def _one_kernel(usable: list[Choice], source: str, name: str | None) -> list[Choice]:
    usable = [each for each in usable if each.kernel.name == name] or usable
    names = sorted({each.kernel.name for each in usable})
    if len(names) > 1:
        what = "kernels" if name is None else f"kernels match {name}"
        raise UsageError(f"{source}: {len(names):,} {what}; name one of {listed([demangle(each) for each in names])}")
    return usable


def every_image(inventory: Inventory, source: str, name: str | None) -> list[Choice]:
    """The kernel, in each image that some GPU could launch it from. Their `fit` is of no use."""
    found = _holding(inventory, launchable(inventory, source), name, _ANY_GPU)
    if usable := [each for each in found if not each.contents.relocatable]:
        return _one_kernel(usable, source, name)
    inventory.raise_first_problem()
    raise _why_not(found, source, name, _ANY_GPU)


def choose(inventory: Inventory, source: str, name: str | None, capability: str) -> tuple[Choice, list[str]]:
    """The kernel to launch on a GPU of this compute capability, and any warnings."""
    # Images for other GPUs, which are most of a library, are decoded only to explain a failure.
    likely = [each for each in launchable(inventory, source) if _fit(each, capability).runs is not False]
    found = _holding(inventory, likely, name, capability)
    usable = [each for each in found if each.fit.runs is not False and not each.contents.relocatable]
    if not usable:
        tried = set(likely)
        rest = [each for each in inventory.objects() if each not in tried and each.kind in ("cubin", "ptx", "amdgpu")]
        found += _holding(inventory, rest, name, capability)
        inventory.raise_first_problem()
        raise _why_not(found, source, name, capability)
    usable = _one_kernel(usable, source, name)
    images = tuple(_record(choice.image, choice.contents.toolkit) for choice in usable)
    best, *others = (usable[candidate.place] for candidate in fits(images, Gpu(capability, NVIDIA.name, capability)))
    warnings = [] if best.fit.runs else [best.fit.why]
    if any(each.image.target == best.image.target for each in others):
        warnings.append(f"several {best.image.target} images define this kernel; using {best.image.location}")
    warnings += [f"a better image may have been missed: {problem}" for problem in inventory.problems()[:1]]
    return best, warnings


def _why_not(found: list[Choice], source: str, name: str | None, capability: str) -> Exception:
    if not found:
        return UsageError(f"{source}: no kernel" + (f" matches {name}; `gpubin kernels` lists them" if name else "s"))
    nvidia = [each for each in found if each.image.vendor == "nvidia"]
    kernel = template_name((nvidia or found)[0].kernel.name)
    if not nvidia:
        return RefusedError(f"{source}: {kernel} {_AMD}")
    if all(each.contents.relocatable for each in nvidia if each.fit.runs is not False) and any(
        each.contents.relocatable for each in nvidia
    ):
        return RefusedError(f"{source}: {kernel} is relocatable code, which needs a device link before it can run")
    reasons = "; ".join(dict.fromkeys(each.fit.why for each in nvidia))
    advice = compat.advice([each.image.target or "" for each in nvidia], capability)
    return RefusedError(f"{source}: no image of {kernel} runs on this GPU ({capability}): {reasons}; {advice}")


def image_bytes(inventory: Inventory, image: CodeObject) -> bytes:
    data = inventory.with_payload(image, lambda payload: bytes(file_bytes(payload)))
    return as_utf8(data) + b"\0" if image.kind == "ptx" else data
