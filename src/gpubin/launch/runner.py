"""`run`: one kernel, once. `dry_run`: its checks, as far as they need no device."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import structs

from gpubin.errors import InputError, UsageError
from gpubin.inventory.binary import opened
from gpubin.inventory.names import demangle
from gpubin.io.output import StrPath, refuse_inputs, refuse_replacing
from gpubin.io.units import counted, listed
from gpubin.launch import cuda, cudaimage, guards, saved
from gpubin.launch.arguments import Argument, as_list, checked, fingerprint, memories
from gpubin.launch.interface import Launch, Origin, extent, source_name
from gpubin.launch.shader import Shader
from gpubin.launch.sides import Runnable, destination, prepare
from gpubin.launch.webgpu import DeviceInfo
from gpubin.model import Kernel

_DEVICE, _DRIVER = "no device", "no driver"


def _check_writable(kernel: str, arguments: Sequence[Argument]) -> None:
    for index, memory in memories(arguments).items():
        if memory.is_output and not memory.view.flags.writeable:
            raise UsageError(f"{kernel}: argument {index} is an output, but the array is read-only")


def run(kernel: Runnable, args: Iterable[object], *, save: StrPath | None = None, force: bool = False) -> Origin:
    """Launch a kernel, and store its results in the `Out` and `InOut` arrays. An `Out` starts as zeros.

    With `save`, the kernel is also run as `compare` runs it, and those results are written to that file.
    """
    if save is not None:
        refuse_inputs(save, [kernel.code] if isinstance(kernel, Launch) and not isinstance(kernel.code, bytes) else [])
        refuse_replacing(save, "file of results", saved.is_saved, force=force)
    given = as_list(args)
    prepared = prepare(kernel, given, guarded=False)
    arrays = memories(prepared.arguments)
    _check_writable(prepared.origin.kernel, prepared.arguments)
    if save is not None:
        saved.write(save, guards.observe(prepare(kernel, given, guarded=True)), fingerprint(prepared.arguments))
    buffers, strays = guards.attempt(prepared, 0, zero=True)
    warnings = list(prepared.origin.warnings)
    for index, memory in arrays.items():
        if memory.is_output:
            memory.view[...] = guards.elements(memory, buffers[index])
        count, first = guards.stray_summary(strays[index])
        if count:
            where = "outside the elements of" if memory.is_output else "in or around the input in"
            warnings.append(f"the kernel changed {counted(count, 'byte')} {where} argument {index}, from byte {first}")
    return structs.replace(prepared.origin, warnings=tuple(warnings))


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
    _check_writable(shader.origin.kernel, shader.arguments)
    unchecked = f"{source}: the shader was not compiled, and no device's limits were checked"
    return structs.replace(shader.origin, warnings=(*shader.origin.warnings, unchecked))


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
    return Origin(kernel=name, device=_DEVICE, driver=_DRIVER, warnings=tuple(dict.fromkeys(warnings)))


def _layout(kernel: Kernel) -> tuple[int, ...] | None:
    return None if kernel.params is None else tuple(param.size for param in kernel.params)


def _misfit(kernel: Kernel, given: Sequence[object]) -> UsageError | None:
    try:
        _check_writable(demangle(kernel.name), checked(kernel, given)[1])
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
