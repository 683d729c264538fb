"""The `webgpu` device: WGSL and SPIR-V compute shaders."""

import re
from collections.abc import Callable, Mapping, Sequence

from gpubin.errors import InputError, UsageError
from gpubin.io.units import listed
from gpubin.launch import slots, spirv, wgsl
from gpubin.launch.arguments import Array, Memory, check_count, normalise
from gpubin.launch.interface import GUARD, Launch, Origin, extent, source_name
from gpubin.launch.webgpu import DeviceInfo, Dispatch, compile_shader, dispatch

_Compile = Callable[[str, str | bytes], DeviceInfo]


def _module(code: bytes, source: str, compile_: _Compile) -> tuple[wgsl.WgslModule | spirv.SpirvModule, DeviceInfo]:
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
        self,
        launch: Launch,
        code: bytes,
        given: Sequence[object],
        *,
        guarded: bool,
        compile_: _Compile = compile_shader,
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
        self._code = module.hiding(
            {slot.name: self._extra(index) for index, slot in enumerate(self._slots) if module.can_extend(slot)}
        )
        if module.has_loop and "llvmpipe" in info.name and re.search(r"Mesa (?:1\d|2[0-2])\.", info.driver):
            self._warnings.append(f"{source}: this version of Mesa silently ends a loop after 65,535 iterations")
        name = f"{source}: {self._entry}"
        self.origin = Origin(kernel=name, device=info.name, driver=info.driver, warnings=tuple(self._warnings))

    def _bound_size(
        self, index: int, module: wgsl.WgslModule | spirv.SpirvModule, info: DeviceInfo, guarded: bool
    ) -> int:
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
        results = dispatch(Dispatch(self._source, self._code, self._entry, self._grid, places, contents))
        for index, data in results.items():
            if index in buffers:
                target = buffers[index][GUARD : GUARD + len(data)]
                target[:] = data[: len(target)]
