"""Telling what a kernel is by its content, and running it once on its device. A NumPy function stands in for either."""

import os
import platform
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from msgspec import structs

from gpubin.errors import InputError, UsageError
from gpubin.inventory.binary import opened
from gpubin.inventory.inputs import opening
from gpubin.inventory.names import demangle
from gpubin.io.output import StrPath, refuse_inputs, refuse_replacing
from gpubin.io.units import counted, listed
from gpubin.launch import cuda, guards, saved, spirv
from gpubin.launch.arguments import Argument, Array, Memory, as_list, bind, fingerprint, memories, normalise
from gpubin.launch.interface import Launch, Origin, Prepared, extent, source_name
from gpubin.launch.webgpu import DeviceInfo, Shader
from gpubin.model import Kernel

Runnable: TypeAlias = Launch | Callable[..., object]
_LARGEST_SHADER = 64 << 20
_PTX = re.compile(rb"^\s*\.version\s+\d", re.MULTILINE)


def shader_code(launch: Launch) -> bytes | None:
    """The code, if it is WGSL or SPIR-V."""
    if not isinstance(launch.code, str | bytes | os.PathLike):
        raise UsageError(f"expected a path or bytes, not {type(launch.code).__name__}")
    code, source = launch.code, source_name(launch)
    if not isinstance(code, bytes):
        if "@compute" in source and not os.path.exists(source):
            raise UsageError("a string names a file; pass the source of a shader as bytes, with .encode()")
        if os.path.isdir(code):
            return None
        with opening(source), open(code, "rb") as file:
            start = file.read(4096)
            if b"\0" in start and not start.startswith(spirv.MAGIC):
                return None
            code = start + file.read(_LARGEST_SHADER)
            if file.read(1):
                return None
    is_wgsl = b"\0" not in code and not _PTX.search(code) and re.search(rb"@\s*(?:compute|group)\b|\bfn\s", code)
    return code if is_wgsl or code.startswith(spirv.MAGIC) else None


def destination(side: Launch) -> tuple[bytes | None, int]:
    """The code if it is a shader, and the number of the CUDA device if it is not."""
    device = re.fullmatch(r"webgpu|cuda(?::(\d{1,4}))?|", side.device or "")
    if device is None:
        amd = "; launching AMD code is not offered" * (side.device in ("amd", "hip", "rocm"))
        raise UsageError(f"unknown device {side.device!r}: choose webgpu, cuda or cuda:N{amd}")
    code = shader_code(side)
    if side.device and (side.device == "webgpu") != (code is not None):
        fault = "is not WGSL or SPIR-V, which is all that webgpu runs" if code is None else "is a shader, for webgpu"
        raise UsageError(f"{source_name(side)} {fault}")
    return code, int(device[1] or 0)


def prepare(side: Runnable, given: Sequence[object], *, guarded: bool) -> Prepared:
    if not isinstance(side, Launch):
        if not callable(side):
            raise UsageError(f"expected a Launch or a function, not {type(side).__name__}")
        return _PythonFunction(side, given)
    code, ordinal = destination(side)
    return cuda.CudaKernel(side, given, ordinal) if code is None else Shader(side, code, given, guarded=guarded)


class _PythonFunction:
    """Called with every argument. It writes into the outputs, or returns them in order."""

    def __init__(self, function: Callable[..., object], given: Sequence[object]) -> None:
        self._function, self._given = function, given
        name = getattr(function, "__name__", type(function).__name__)
        self.arguments = normalise(given, [f"{name}: argument {index}" for index in range(len(given))])
        self.origin = Origin(kernel=name, device=f"CPU ({platform.machine()})", driver=f"NumPy {np.__version__}")

    def launch(self, buffers: Mapping[int, Array]) -> None:
        values = [
            guards.elements(argument, buffers[index]) if isinstance(argument, Memory) else _own_copy(self._given[index])
            for index, argument in enumerate(self.arguments)
        ]
        returned = self._function(*values)
        if returned is None:
            return
        name, results = self.origin.kernel, returned if isinstance(returned, tuple) else (returned,)
        arrays = memories(self.arguments).items()
        outputs = {index: guards.elements(memory, buffers[index]) for index, memory in arrays if memory.is_output}
        if len(results) != len(outputs):
            raise UsageError(f"{name} returned {len(results)} values, but the arguments have {len(outputs)} outputs")
        # Copied first, since one result may be a view of another output.
        for (index, target), result in zip(outputs.items(), [np.array(each) for each in results], strict=True):
            if result.shape != target.shape and not result.size == target.size == 1:
                raise UsageError(f"{name} returned shape {result.shape} for argument {index}, of shape {target.shape}")
            integers = result.dtype.kind in "iu" and target.dtype.kind in "iu"
            if not integers and not np.can_cast(result.dtype, target.dtype, "same_kind"):
                raise UsageError(f"{name} returned {result.dtype} for argument {index}, which is {target.dtype}")
            target[...] = result.reshape(target.shape)


def _own_copy(value: object) -> object:
    """Structs can be changed in place, and ctypes scalars are of no use in arithmetic."""
    if value is None or isinstance(value, np.generic):
        return value if value is None else value.copy()
    copy = type(value).from_buffer_copy(value)  # type: ignore[attr-defined]
    return copy.value if isinstance(getattr(copy, "_type_", None), str) else copy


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
        images = cuda.every_image(inventory, source, launch.kernel)
        warnings = [f"an image may have been missed: {problem}" for problem in inventory.problems()[:1]]
    # Only PTX tells floats from integers, and what it says holds for the cubins with the same parameters.
    misfits = {_layout(each.kernel): error for each in images if (error := _fault(_check_fit, each.kernel, given))}
    fitting, faults = [], []
    for each in images:
        target = each.image.target or "an unknown target"
        bad_block = None if launch.block is None else _fault(cuda.block_size, launch, each.kernel)
        if fault := misfits.get(_layout(each.kernel)) or bad_block:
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


def _check_fit(kernel: Kernel, given: Sequence[object]) -> None:
    _check_writable(demangle(kernel.name), bind(kernel, given).arguments)


def _fault(check: Callable[..., object], *arguments: object) -> UsageError | None:
    try:
        check(*arguments)
    except UsageError as error:
        return error
    return None


def _layout(kernel: Kernel) -> tuple[int, ...] | None:
    return None if kernel.params is None else tuple(param.size for param in kernel.params)
