"""The child process of `shader_client`: the only part of this package that calls wgpu."""

import contextlib
import os
import pickle
import re
import sys
from typing import Any

import numpy as np

from gpubin.array import HostArray, open_device
from gpubin.errors import GpubinError
from gpubin.launch.arguments import Array
from gpubin.launch.shader_client import Compile, DeviceInfo, Dispatch, Failure


def serve() -> None:
    # Whatever a library prints must not land among the answers.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    device = None
    while True:
        try:
            request = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            device = device or open_device("webgpu")
            answer = _answer(device, request)
        except GpubinError as error:
            answer = Failure(str(error))
        pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()


def _answer(device: Any, request: Compile | Dispatch) -> DeviceInfo | dict[int, Array] | Failure:
    # `open_device` has imported it by now, or has said why it cannot.
    import wgpu  # type: ignore[import-untyped]

    failures = (wgpu.GPUError, wgpu.GPUPipelineError, RuntimeError)
    try:
        module = device.wgpu.create_shader_module(code=request.code)
        if isinstance(request, Compile):
            return DeviceInfo(device.name, device.driver, dict(device.wgpu.limits))
        pipeline, layouts = _pipeline(device.wgpu, module, request)
    except failures as error:
        return _failure(request, "the shader does not compile", error)._replace(refused=True)
    try:
        return _dispatch(device, pipeline, layouts, request)
    except failures as error:
        return _failure(request, "the launch failed", error)


def _failure(request: Compile | Dispatch, what: str, error: Exception) -> Failure:
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
    text = re.sub(r"^\s*(?:Validation Error|Caused by:|In wgpu\w+.*)\s*$", "", text, flags=re.MULTILINE).strip()
    first, _, detail = re.sub(r"^Shader '' ", "", text).partition("\n")
    place = re.search(r" wgsl(:\d+:\d+)", detail)
    return Failure(f"{request.source}{place[1] if place else ''}: {what}: {first}", detail[:4000].rstrip())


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


def _dispatch(device: Any, pipeline: Any, layouts: list[Any], request: Dispatch) -> dict[int, Array]:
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
