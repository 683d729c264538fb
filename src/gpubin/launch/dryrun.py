"""`dry_run`: the checks that `run` makes, as far as they need no device."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence

from gpubin.errors import InputError, UsageError
from gpubin.inventory.binary import opened
from gpubin.inventory.names import demangle
from gpubin.io.units import listed
from gpubin.launch import cuda, cudaimage
from gpubin.launch.arguments import as_list
from gpubin.launch.binding import checked
from gpubin.launch.interface import Launch, Origin, extent, source_name
from gpubin.launch.running import check_writable
from gpubin.launch.shader import Shader
from gpubin.launch.sides import destination
from gpubin.launch.webgpu import DeviceInfo
from gpubin.model import Kernel

_DEVICE, _DRIVER = "no device", "no driver"


def dry_run(kernel: Launch, args: Iterable[object]) -> Origin:
    """Raise if the arguments do not fit the kernel. The result's `warnings` say what could not be checked."""
    if not isinstance(kernel, Launch):
        raise UsageError(f"a dry run needs a Launch, not {type(kernel).__name__}")
    given, (code, _) = as_list(args), destination(kernel)
    return _cuda(kernel, given) if code is None else _shader(kernel, code, given)


def _shader(launch: Launch, code: bytes, given: Sequence[object]) -> Origin:
    source, unlimited = source_name(launch), DeviceInfo(_DEVICE, _DRIVER, defaultdict(lambda: sys.maxsize))
    try:
        shader = Shader(launch, code, given, guarded=False, compile_=lambda *_: unlimited)
    except (UsageError, InputError):
        raise
    # The readers trust the syntax, since a compiler has usually seen it first.
    except (LookupError, ValueError, ArithmeticError, RecursionError) as error:
        raise InputError(f"{source}: cannot read the shader's declarations; it may not compile") from error
    check_writable(shader.origin.kernel, shader.arguments)
    unchecked = f"{source}: the shader was not compiled, and no device's limits were checked"
    return Origin(shader.origin.kernel, _DEVICE, _DRIVER, (*shader.origin.warnings, unchecked))


def _cuda(launch: Launch, given: Sequence[object]) -> Origin:
    source = source_name(launch)
    extent(launch.grid, "grid")
    cuda.shared_bytes(launch)
    with opened(launch.code) as inventory:
        images = cudaimage.every_image(inventory, source, launch.kernel)
        warnings = [f"an image may have been missed: {problem}" for problem in inventory.problems()[:1]]
    # Only PTX tells floats from integers, and what it says holds for the cubins with the same parameters.
    misfits = {_layout(each.kernel): error for each in images if (error := _misfit(each.kernel, given))}
    fitting, faults = [], []
    for each in images:
        target = each.image.target or "an unknown target"
        if fault := misfits.get(_layout(each.kernel)) or _bad_block(launch, each.kernel):
            faults.append(fault)
            warnings.append(f"this would fail on a GPU that uses the {target} image: {fault}")
        else:
            fitting.append(target)
    if not fitting:
        raise faults[0]
    if launch.block is None and any(each.kernel.required_threads is None for each in images):
        warnings.append("a launch also needs the block size, which this kernel does not declare")
    name = f"{source}: {demangle(images[0].kernel.name)} ({listed(fitting)})"
    return Origin(name, _DEVICE, _DRIVER, tuple(dict.fromkeys(warnings)))


def _layout(kernel: Kernel) -> tuple[int, ...] | None:
    return None if kernel.params is None else tuple(param.size for param in kernel.params)


def _misfit(kernel: Kernel, given: Sequence[object]) -> UsageError | None:
    try:
        check_writable(demangle(kernel.name), checked(kernel, given)[1])
    except UsageError as error:
        return error
    return None


def _bad_block(launch: Launch, kernel: Kernel) -> UsageError | None:
    try:
        if launch.block is not None:
            cuda.block_size(launch, kernel)
    except UsageError as error:
        return error
    return None
