"""The `webgpu` device, for WGSL and SPIR-V compute shaders.

wgpu is called only in a child process, which is started once and then reused. Its native code aborts the process on
some invalid shaders, and a driver can crash on a valid one. No check made in advance rules both out. A child also lets
an interrupt end a shader that never returns.
"""

import contextlib
import importlib.util
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gpubin.array import HostArray, open_device
from gpubin.errors import GpubinError, InputError, MissingExtraError, RefusedError, UsageError, WorkerError, noted
from gpubin.io.units import listed
from gpubin.launch import slots, spirv, wgsl
from gpubin.launch.arguments import Array, Memory, check_count, normalise
from gpubin.launch.interface import GUARD, Launch, LaunchError, Origin, extent, source_name
from gpubin.parallel.pool import Pool, StartError

R = TypeVar("R")


class Dispatch(NamedTuple):
    source: str
    code: str | bytes
    entry: str
    grid: tuple[int, int, int]
    places: list[tuple[int, int, str]]
    contents: list[bytes]


class DeviceInfo(NamedTuple):
    name: str
    driver: str
    limits: dict[str, int]


def _checked(source: str, code: str | bytes) -> DeviceInfo:
    return _in_child(source, partial(_compile, source, code))


@cache
def _pool(_pid: int) -> Pool:
    """One for each process, since a fork must not share its parent's pipes."""
    return Pool(1)


def _in_child(source: str, work: Callable[[], R]) -> R:
    if importlib.util.find_spec("wgpu") is None:
        raise MissingExtraError("wgpu", "webgpu")
    pool = _pool(os.getpid())
    try:
        # A child that died while it was idle is no fault of this shader.
        with contextlib.suppress(WorkerError):
            pool.call(int)
        return pool.call(work)
    except RefusedError:
        raise
    except StartError as error:
        raise LaunchError(f"{source}: cannot start the process that runs shaders: {error}") from None
    except Exception as error:
        pool.stop()  # Its device may be lost, or may not have opened.
        if isinstance(error, LaunchError):
            raise
        crash = LaunchError(f"{source}: wgpu or the driver crashed on this shader, which may be invalid")
        raise noted(crash, error.args[1] if isinstance(error, WorkerError) else repr(error)) from None


@contextlib.contextmanager
def _failing_as(kind: type[GpubinError], source: str, what: str) -> Iterator[Any]:
    """Gives the device, and words wgpu's errors."""
    try:
        device = open_device("webgpu")
        # `open_device` has imported it by now, or has said why it cannot.
        import wgpu  # type: ignore[import-untyped]
    except GpubinError as error:
        raise LaunchError(str(error)) from None
    try:
        yield device
    except (wgpu.GPUError, wgpu.GPUPipelineError, RuntimeError) as error:
        text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
        text = re.sub(r"^\s*(?:Validation Error|Caused by:|In wgpu\w+.*)\s*$", "", text, flags=re.MULTILINE).strip()
        first, _, detail = re.sub(r"^Shader '' ", "", text).partition("\n")
        place = re.search(r" wgsl(:\d+:\d+)", detail)
        raise noted(kind(f"{source}{place[1] if place else ''}: {what}: {first}"), detail[:4000].rstrip()) from None
    except GpubinError as error:
        raise LaunchError(str(error)) from None


def _compile(source: str, code: str | bytes) -> DeviceInfo:
    with _failing_as(RefusedError, source, "the shader does not compile") as device:
        device.wgpu.create_shader_module(code=code)
        return DeviceInfo(device.name, device.driver, dict(device.wgpu.limits))


def _compile_and_run(request: Dispatch) -> dict[int, Array]:
    """What the shader left in each buffer that it may write."""
    with _failing_as(RefusedError, request.source, "the shader does not compile") as device:
        pipeline, layouts = _pipeline(device.wgpu, request)
    with _failing_as(LaunchError, request.source, "the launch failed"):
        return _run(device, pipeline, layouts, request)


def _pipeline(gpu: Any, request: Dispatch) -> tuple[Any, list[Any]]:
    stage = {"module": gpu.create_shader_module(code=request.code), "entry_point": request.entry}
    # wgpu's automatic layout would drop the bindings that the entry point does not use.
    groups: list[list[Any]] = [[] for _ in range(max((place[0] for place in request.places), default=-1) + 1)]
    for group, binding, kind in request.places:
        groups[group].append({"binding": binding, "visibility": "COMPUTE", "buffer": {"type": kind}})
    layouts = [gpu.create_bind_group_layout(entries=entries) for entries in groups]
    layout = gpu.create_pipeline_layout(bind_group_layouts=layouts)
    return gpu.create_compute_pipeline(layout=layout, compute=stage), layouts


def _run(device: Any, pipeline: Any, layouts: list[Any], request: Dispatch) -> dict[int, Array]:
    gpu = device.wgpu
    with contextlib.ExitStack() as held:
        entries: list[list[Any]] = [[] for _ in layouts]
        written = {}
        for index, ((group, binding, kind), data) in enumerate(zip(request.places, request.contents, strict=True)):
            host = HostArray.from_numpy(np.frombuffer(bytearray(data), np.uint8))
            array = held.enter_context(host.to(device, usage="UNIFORM" if kind == "uniform" else 0))
            entries[group].append({"binding": binding, "resource": array.binding()})
            if kind == "storage":
                written[index] = array
        groups = [gpu.create_bind_group(layout=layouts[group], entries=bound) for group, bound in enumerate(entries)]
        encoder = gpu.create_command_encoder()
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(pipeline)
        for number, bind_group in enumerate(groups):
            compute.set_bind_group(number, bind_group)
        compute.dispatch_workgroups(*request.grid)
        compute.end()
        gpu.queue.submit([encoder.finish()])
        return {index: np.asarray(array.to_host()) for index, array in written.items()}


_Compile = Callable[[str, str | bytes], DeviceInfo]
_Module = wgsl.WgslModule | spirv.SpirvModule


def _module(code: bytes, source: str, compile_: _Compile) -> tuple[_Module, DeviceInfo]:
    if code.startswith(spirv.MAGIC):
        return spirv.SpirvModule(code, source), compile_(source, code)
    try:
        text = code.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{source}: offset {error.start:#x}: WGSL must be UTF-8") from None
    # The compiler goes first: its errors are the better ones, and our reader may then trust the syntax.
    info = compile_(source, text)
    return wgsl.WgslModule(text), info


def _entry(entries: Sequence[str], wanted: str | None, source: str) -> str:
    if not entries:
        raise UsageError(f"{source} has no compute entry point")
    if wanted is None and len(entries) == 1:
        return entries[0]
    if wanted is None or wanted not in entries:
        fault = "has several entry points" if wanted is None else f"has no entry point {wanted}"
        raise UsageError(f"{source} {fault}; name one of {listed(entries)}")
    return wanted


class Shader:
    """WebGPU drops or redirects a store beyond a binding. With `guarded`, bindings take in guard bytes to catch it."""

    def __init__(
        self, launch: Launch, code: bytes, given: Sequence[object], *, guarded: bool, compile_: _Compile = _checked
    ) -> None:
        self._source = source = source_name(launch)
        self._grid = extent(launch.grid, "grid")
        if launch.block is not None or launch.shared_bytes:
            raise UsageError(f"{source}: a shader declares its own workgroup size and shared memory")
        module, info = _module(code, source, compile_)
        self._entry = _entry(module.entries, launch.kernel, source)
        if max(self._grid) > (most := info.limits["max-compute-workgroups-per-dimension"]):
            raise UsageError(f"{source}: {info.name} allows {most:,} workgroups on an axis, not {max(self._grid):,}")
        try:
            self._slots = module.slots(self._entry)
        except UsageError as error:
            raise UsageError(f"{source}: {error}") from None
        check_count(source, [slot.label for slot in self._slots], given)
        labels = [f"{source}: {slot.label}" for slot in self._slots]
        self.arguments = normalise(given, labels)
        self._warnings = [f"{source}: element types are not checked for SPIR-V"] * isinstance(module, spirv.SpirvModule)
        self._sizes = [self._bound_size(index, module, info, guarded) for index in range(len(labels))]
        extra = {slot.name: self._extra(index) for index, slot in enumerate(self._slots) if module.can_extend(slot)}
        self._code = module.hiding(extra)
        if module.has_loop and "llvmpipe" in info.name and re.search(r"Mesa (?:1\d|2[0-2])\.", info.driver):
            self._warnings.append(f"{source}: this version of Mesa silently ends a loop after 65,535 iterations")
        name = f"{source}: {self._entry}"
        self.origin = Origin(kernel=name, device=info.name, driver=info.driver, warnings=tuple(self._warnings))

    def _bound_size(self, index: int, module: _Module, info: DeviceInfo, guarded: bool) -> int:
        slot, argument = self._slots[index], self.arguments[index]
        where = f"{self._source}: {slot.label}"
        if warning := slots.check(slot, argument, where):
            self._warnings.append(warning)
        if slot.group >= info.limits["max-bind-groups"]:
            raise UsageError(f"{where}: {info.name} has only {info.limits['max-bind-groups']} bind groups")
        # A fixed type may end in padding that the argument lacks.
        size = max(slots.size_of(argument), len(slot.type.fixed) if slot.type else 0)
        size += -size % (16 if slot.kind == "uniform" else 4)
        limit = info.limits[f"max-{'uniform' if slot.kind == 'uniform' else 'storage'}-buffer-binding-size"]
        if size > limit:
            raise UsageError(f"{where}: {info.name} can bind {limit:,} bytes, not {size:,}")
        if not guarded or slot.kind == "uniform" or not isinstance(argument, Memory):
            return size
        extended = (argument.nbytes + GUARD) & ~3
        if module.can_extend(slot) and extended <= limit and (slot.type is None or slot.type.repeated):
            return max(size, extended)
        if slot.kind == "storage":
            self._warnings.append(f"{where}: a write past its end cannot be seen")
        return size

    def _extra(self, index: int) -> int:
        declared = self._slots[index].type
        if declared is None or not declared.repeated:
            return 0
        start, stride = len(declared.fixed), len(declared.repeated)
        return (self._sizes[index] - start) // stride - (slots.size_of(self.arguments[index]) - start) // stride

    def launch(self, buffers: Mapping[int, Array]) -> None:
        contents = []
        for index, (argument, size) in enumerate(zip(self.arguments, self._sizes, strict=True)):
            given = buffers[index][GUARD : GUARD + size].tobytes() if isinstance(argument, Memory) else argument.data
            contents.append(given.ljust(size, b"\0"))
        places = [(slot.group, slot.binding, slot.kind) for slot in self._slots]
        request = Dispatch(self._source, self._code, self._entry, self._grid, places, contents)
        for index, data in _in_child(self._source, partial(_compile_and_run, request)).items():
            if index in buffers:
                target = buffers[index][GUARD : GUARD + len(data)]
                target[:] = data[: len(target)]
