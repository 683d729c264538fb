"""The only part of this package that calls wgpu. It does so in a child process, which is started once and then reused.

wgpu's native code aborts the process on some invalid shaders, and a driver can crash on a valid one. No check made in
advance rules both out. A child also lets an interrupt end a shader that never returns.
"""

import contextlib
import importlib.util
import os
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gpubin.array import HostArray, open_device
from gpubin.errors import GpubinError, MissingExtraError, RefusedError, WorkerError
from gpubin.launch.arguments import Array
from gpubin.launch.interface import LaunchError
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


def compile_shader(source: str, code: str | bytes) -> DeviceInfo:
    return _in_child(source, partial(_compile, source, code))


def dispatch(request: Dispatch) -> dict[int, Array]:
    """What the shader left in each buffer that it may write."""
    return _in_child(request.source, partial(_compile_and_run, request))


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
        if detail := error.args[1] if isinstance(error, WorkerError) else repr(error):
            crash.add_note(detail)
        raise crash from None


@cache
def _device() -> Any:
    return open_device("webgpu")


@contextlib.contextmanager
def _failing_as(kind: type[GpubinError], source: str, what: str) -> Iterator[Any]:
    """Gives the device, and words wgpu's errors."""
    try:
        device = _device()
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
        failure = kind(f"{source}{place[1] if place else ''}: {what}: {first}")
        if detail := detail[:4000].rstrip():
            failure.add_note(detail)
        raise failure from None
    except GpubinError as error:
        raise LaunchError(str(error)) from None


def _compile(source: str, code: str | bytes) -> DeviceInfo:
    with _failing_as(RefusedError, source, "the shader does not compile") as device:
        device.wgpu.create_shader_module(code=code)
        return DeviceInfo(device.name, device.driver, dict(device.wgpu.limits))


def _compile_and_run(request: Dispatch) -> dict[int, Array]:
    with _failing_as(RefusedError, request.source, "the shader does not compile") as device:
        pipeline, layouts = _pipeline(device.wgpu, device.wgpu.create_shader_module(code=request.code), request)
    with _failing_as(LaunchError, request.source, "the launch failed"):
        return _run(device, pipeline, layouts, request)


def _pipeline(gpu: Any, module: Any, request: Dispatch) -> tuple[Any, list[Any]]:
    import wgpu

    # wgpu's automatic layout would drop the bindings that the entry point does not use.
    layouts = [
        gpu.create_bind_group_layout(
            entries=[
                {"binding": binding, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
                for group, binding, kind in request.places
                if group == number
            ]
        )
        for number in range(max((place[0] for place in request.places), default=-1) + 1)
    ]
    layout = gpu.create_pipeline_layout(bind_group_layouts=layouts)
    return gpu.create_compute_pipeline(layout=layout, compute={"module": module, "entry_point": request.entry}), layouts


def _run(device: Any, pipeline: Any, layouts: list[Any], request: Dispatch) -> dict[int, Array]:
    import wgpu

    gpu = device.wgpu
    with contextlib.ExitStack() as held:
        entries: list[list[Any]] = [[] for _ in layouts]
        written = {}
        for index, ((group, binding, kind), data) in enumerate(zip(request.places, request.contents, strict=True)):
            host = HostArray.from_numpy(np.frombuffer(bytearray(data), np.uint8))
            array = held.enter_context(host.to(device, usage=wgpu.BufferUsage.UNIFORM if kind == "uniform" else 0))
            entries[group].append({"binding": binding, "resource": array.binding()})
            if kind == "storage":
                written[index] = array
        groups = [
            gpu.create_bind_group(layout=layout, entries=bound) for layout, bound in zip(layouts, entries, strict=True)
        ]
        encoder = gpu.create_command_encoder()
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(pipeline)
        for number, bind_group in enumerate(groups):
            compute.set_bind_group(number, bind_group)
        compute.dispatch_workgroups(*request.grid)
        compute.end()
        gpu.queue.submit([encoder.finish()])
        return {index: np.asarray(array.to_host()) for index, array in written.items()}
