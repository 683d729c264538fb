"""Buffers and transfers, through wgpu. wgpu aborts the process on some mistakes, so each call is checked first.

Specification: https://www.w3.org/TR/webgpu/
"""

import importlib
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpubin.array.values import AllocationError, ArrayTypeError, Bytes, instance, integer
from gpubin.errors import GpubinError, MissingExtraError, UsageError, one_line
from gpubin.io.span import align_up

# The values that the WebGPU specification gives to GPUBufferUsage.
MAP_READ, MAP_WRITE, COPY_SRC, COPY_DST, STORAGE = 0x1, 0x2, 0x4, 0x8, 0x80
EXTRA_USAGES = {"INDEX": 0x10, "VERTEX": 0x20, "UNIFORM": 0x40, "INDIRECT": 0x100, "QUERY_RESOLVE": 0x200}
USAGES = {"COPY_SRC": COPY_SRC, "COPY_DST": COPY_DST, "STORAGE": STORAGE, **EXTRA_USAGES}
FEATURES = ("shader-f16", "shader-f64", "shader-int64")
# WebGPU copies and binds whole words.
WORD = 4
CHUNK = 8 << 20
"""The most that one transfer moves, which bounds the staging memory that a device keeps."""


class DeviceError(GpubinError, RuntimeError):
    """There is no device, or it has failed."""


class DestroyedError(UsageError, RuntimeError):
    """An array was used after its buffer had gone."""


class Buffers:
    """Makes, reads and writes the buffers of one `wgpu.GPUDevice`."""

    def __init__(self, device: Any) -> None:
        self.wgpu = device
        self.name: str = device.adapter.info["device"]
        self.lock = threading.RLock()
        self._staging: dict[int, Any] = {}
        self._probe: Any = None

    @property
    def destroyed(self) -> bool:
        # wgpu has no public sign of it, and waiting on such a device would never end.
        return getattr(self.wgpu, "_poller", True) is None

    @contextmanager
    def calling(self, action: str) -> Iterator[None]:
        """Holds the lock, so that no other thread can destroy a buffer between its check and its use."""
        with self.lock:
            if self.destroyed:
                raise DestroyedError(f"cannot {action}: the device has been destroyed")
            try:
                yield
            except _wgpu().GPUError as error:
                kind = AllocationError if isinstance(error, MemoryError) else DeviceError
                raise kind(f"cannot {action}: {one_line(error)}") from error

    def create(self, nbytes: int, data: Bytes | None, label: str = "", **options: Any) -> Any:
        """A buffer that holds `data`, or zeros. It is never empty, since wgpu cannot map or bind such a one."""
        usage = _usage_flags(**options)
        size, limit = max(align_up(nbytes, WORD), 4), self.wgpu.limits["max-buffer-size"]
        if size > limit:
            raise AllocationError(f"the array needs {size:,} bytes, but a buffer on {self.name} holds {limit:,}")
        if not instance(label, str, "label").isprintable():
            raise UsageError(f"label {label!r} has characters that cannot be printed")
        mapped = data is not None and nbytes > 0 and not usage & COPY_DST
        with self.calling(f"allocate {size:,} bytes"):
            buffer = self.wgpu.create_buffer(label=label, size=size, usage=usage, mapped_at_creation=mapped)
            if mapped:
                buffer.write_mapped(data)
                buffer.unmap()
                self.wgpu.queue.submit([])
            elif data is not None:
                self.write(buffer, 0, data, keep_neighbours=False)
        return buffer

    def check(self, buffer: Any) -> None:
        """Raise unless `buffer` may be used in a command on this device."""
        if not isinstance(buffer, _wgpu().GPUBuffer):
            raise ArrayTypeError(f"buffer must be a wgpu.GPUBuffer, not {type(buffer).__name__}")
        if buffer._device is not self.wgpu:
            raise UsageError("the buffer belongs to another device")
        if buffer.map_state != "unmapped":
            raise UsageError("the buffer is mapped; unmap it first")
        if not buffer.usage & STORAGE:
            raise UsageError("the buffer was created without the STORAGE usage")
        # Anyone who holds a buffer can destroy it. wgpu does not say so, and aborts when a copy from it is submitted;
        # but it refuses to bind it with an ordinary error.
        if self._probe is None:
            entry = {"binding": 0, "visibility": "COMPUTE", "buffer": {"type": "storage"}}
            self._probe = self.wgpu.create_bind_group_layout(entries=[entry])
        if buffer.size >= 4:
            try:
                resource = {"buffer": buffer, "offset": 0, "size": 4}
                self.wgpu.create_bind_group(layout=self._probe, entries=[{"binding": 0, "resource": resource}])
            except _wgpu().GPUValidationError as error:
                if "destroyed" not in str(error):
                    raise
                raise DestroyedError("the array's buffer has been destroyed") from None

    def read(self, buffer: Any, start: int, out: Bytes) -> None:
        """Fill `out` from any place in a buffer."""
        for done in range(0, out.size, CHUNK):
            part = out[done : done + CHUNK]
            skip = (start + done) % 4
            size = align_up(skip + part.size, WORD)
            with self._staged(MAP_READ | COPY_DST, size) as staging:
                self._copy(buffer, start + done - skip, staging, 0, size)
                self._map(staging, MAP_READ, size)
                # This view dangles after the unmap, so it gets no name that a traceback could keep.
                part[:] = np.frombuffer(staging.read_mapped(0, size, copy=False), np.uint8, part.size, skip)
                staging.unmap()

    def write(self, buffer: Any, start: int, data: Bytes, keep_neighbours: bool = True) -> None:
        """Put `data` at any place in a buffer. Words that it covers in part are read first, or else padded with 0."""
        head = min(-start % 4, data.size)
        tail = data.size - (data.size - head) % 4
        for first, last in ((0, head), (tail, data.size)):
            if first < last:
                word, skip = np.zeros(4, np.uint8), (start + first) % 4
                if keep_neighbours:
                    self.read(buffer, start + first - skip, word)
                word[skip : skip + last - first] = data[first:last]
                self._send(buffer, start + first - skip, word)
        for first in range(head, tail, CHUNK):
            self._send(buffer, start + first, data[first : min(first + CHUNK, tail)])

    def _send(self, buffer: Any, start: int, words: Bytes) -> None:
        with self._staged(MAP_WRITE | COPY_SRC, words.size) as staging:
            self._map(staging, MAP_WRITE, words.size)
            staging.write_mapped(words, 0)
            staging.unmap()
            self._copy(staging, 0, buffer, start, words.size)

    @contextmanager
    def _staged(self, usage: int, size: int) -> Iterator[Any]:
        """Keeps a buffer for each direction. Allocating one for each transfer, as wgpu does, is far slower."""
        staging = self._staging.pop(usage, None)
        if staging is None or staging.size < size:
            staging = self.wgpu.create_buffer(label="gpubin staging", size=size, usage=usage)
        yield staging
        # Not after an exception: the buffer may still be mapped, and a copy would then abort.
        self._staging[usage] = staging

    def _map(self, staging: Any, mode: int, size: int) -> None:
        try:
            staging.map_sync(mode, 0, size)
        except RuntimeError as error:
            raise DeviceError(f"cannot reach {self.name}: {error}") from error

    def _copy(self, source: Any, source_start: int, target: Any, target_start: int, size: int) -> None:
        encoder = self.wgpu.create_command_encoder()
        encoder.copy_buffer_to_buffer(source, source_start, target, target_start, size)
        self.wgpu.queue.submit([encoder.finish()])


def _usage_flags(usage: int | str = 0, copy_src: bool = True, copy_dst: bool = True) -> int:
    """`usage` is spelled as for wgpu: `wgpu.BufferUsage` flags, or their names joined by `|`."""
    if isinstance(usage, str):
        flags = sum({USAGES.get(name.strip().upper(), MAP_READ) for name in usage.split("|") if name.strip()})
    else:
        flags = integer(usage, "usage")
    if flags & ~sum(USAGES.values()):
        raise UsageError(f"usage {usage!r} cannot be added to a storage buffer; choose from {' '.join(EXTRA_USAGES)}")
    for name, wanted in (("copy_src", copy_src), ("copy_dst", copy_dst)):
        if instance(wanted, bool, name):
            flags |= USAGES[name.upper()]
        elif flags & USAGES[name.upper()]:
            raise UsageError(f"usage has {name.upper()}, but {name} is False")
    return flags | STORAGE


def is_wgpu_device(value: object) -> bool:
    """Does not import wgpu: whoever holds a device has done so."""
    return "wgpu" in sys.modules and isinstance(value, _wgpu().GPUDevice)


def _wgpu() -> Any:
    try:
        return importlib.import_module("wgpu")
    except ImportError as error:
        raise MissingExtraError("wgpu", "webgpu", error) from error


def request_device() -> Any:
    """A `wgpu.GPUDevice` with the largest buffers and all the element types that its adapter offers."""
    wgpu = _wgpu()
    try:
        with _runtime_folder():
            adapter = wgpu.gpu.request_adapter_sync(power_preference="high-performance")
    except (RuntimeError, ValueError) as error:
        raise DeviceError(
            "there is no WebGPU adapter: install your GPU's Vulkan driver, or Mesa's software one with "
            f"`apt-get install mesa-vulkan-drivers libvulkan1` (wgpu: {one_line(error)})"
        ) from error
    sizes = ("max-buffer-size", "max-storage-buffer-binding-size")
    try:
        return adapter.request_device_sync(
            required_features=[feature for feature in FEATURES if feature in adapter.features],
            required_limits={name: adapter.limits[name] for name in sizes},
        )
    except (RuntimeError, wgpu.GPUError) as error:
        raise DeviceError(f"cannot open {adapter.summary}: {error}") from error


@contextmanager
def _runtime_folder() -> Iterator[None]:
    """Without XDG_RUNTIME_DIR, Mesa's search for a display prints errors, though no display is needed."""
    if sys.platform != "linux" or "XDG_RUNTIME_DIR" in os.environ:
        yield
        return
    with tempfile.TemporaryDirectory(prefix="gpubin-") as folder:
        os.environ["XDG_RUNTIME_DIR"] = folder
        try:
            yield
        finally:
            del os.environ["XDG_RUNTIME_DIR"]
