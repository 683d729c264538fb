"""Telling what a kernel is by its content, and preparing it on its device. A NumPy function stands in for either."""

import os
import platform
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from gpubin.errors import UsageError
from gpubin.inventory.inputs import cannot_open
from gpubin.launch import spirv
from gpubin.launch.arguments import Array, Memory, memories, normalise
from gpubin.launch.cuda import CudaKernel
from gpubin.launch.guards import elements
from gpubin.launch.interface import Launch, Origin, Prepared, source_name
from gpubin.launch.shader import Shader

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
        try:
            with open(code, "rb") as file:
                start = file.read(4096)
                if b"\0" in start and not start.startswith(spirv.MAGIC):
                    return None
                code = start + file.read(_LARGEST_SHADER)
                if file.read(1):
                    return None
        except OSError as error:
            raise cannot_open(source, error) from None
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
    return CudaKernel(side, given, ordinal) if code is None else Shader(side, code, given, guarded=guarded)


class _PythonFunction:
    """Called with every argument. It writes into the outputs, or returns them in order."""

    def __init__(self, function: Callable[..., object], given: Sequence[object]) -> None:
        self._function, self._given = function, given
        name = getattr(function, "__name__", type(function).__name__)
        self.arguments = normalise(given, [f"{name}: argument {index}" for index in range(len(given))])
        self.origin = Origin(kernel=name, device=f"CPU ({platform.machine()})", driver=f"NumPy {np.__version__}")

    def launch(self, buffers: Mapping[int, Array]) -> None:
        values = [
            elements(argument, buffers[index]) if isinstance(argument, Memory) else _own_copy(self._given[index])
            for index, argument in enumerate(self.arguments)
        ]
        returned = self._function(*values)
        if returned is None:
            return
        name, results = self.origin.kernel, returned if isinstance(returned, tuple) else (returned,)
        outputs = {
            index: elements(memory, buffers[index])
            for index, memory in memories(self.arguments).items()
            if memory.is_output
        }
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
