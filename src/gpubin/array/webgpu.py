"""The WebGPU device, and every call into wgpu. wgpu aborts the process on some mistakes, so each is checked first."""

import importlib
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from gpubin.array.host import Bytes
from gpubin.array.validation import AllocationError, ArrayTypeError, DestroyedError, DeviceError, instance, integer
from gpubin.errors import MissingExtraError, UsageError

# The values that the WebGPU specification gives to GPUBufferUsage.
MAP_READ, MAP_WRITE, COPY_SRC, COPY_DST, STORAGE = 0x1, 0x2, 0x4, 0x8, 0x80
EXTRA_USAGES = {"INDEX": 0x10, "VERTEX": 0x20, "UNIFORM": 0x40, "INDIRECT": 0x100, "QUERY_RESOLVE": 0x200}
USAGES = {"COPY_SRC": COPY_SRC, "COPY_DST": COPY_DST, "STORAGE": STORAGE, **EXTRA_USAGES}
FEATURES = ("shader-f16", "shader-f64", "shader-int64")
CHUNK = 8 << 20
"""The most that one transfer moves, which bounds the staging memory that a device keeps."""

_opening = threading.Lock()
_default: "Device | None" = None


def padded(nbytes: int) -> int:
    """WebGPU copies and binds whole 4-byte words."""
    return (nbytes + 3) & ~3


class Device:
    """A WebGPU device, from `open_device`."""

    def __init__(self, device: Any) -> None:
        info = device.adapter.info
        self.wgpu = device
        """The `wgpu.GPUDevice`."""
        self.name: str = info["device"]
        self.driver = f"{info['backend_type']} {info['description']}".strip()
        """The graphics API, then the driver's description of itself."""
        self._lock = threading.RLock()
        self._staging: dict[int, Any] = {}
        self._probe: Any = None

    def __repr__(self) -> str:
        return f"<WebGPU device {self.name}, {self.driver}>"

    def __reduce__(self) -> NoReturn:
        raise ArrayTypeError("a device cannot be pickled or copied; call open_device in each process")

    @property
    def _destroyed(self) -> bool:
        # wgpu has no public sign of it, and waiting on such a device would never end.
        return getattr(self.wgpu, "_poller", True) is None

    @contextmanager
    def _calling(self, action: str) -> Iterator[None]:
        """Holds the lock, so that no other thread can destroy a buffer between its check and its use."""
        with self._lock:
            if self._destroyed:
                raise DestroyedError(f"cannot {action}: the device has been destroyed")
            try:
                yield
            except _wgpu().GPUError as error:
                kind = AllocationError if isinstance(error, MemoryError) else DeviceError
                raise kind(f"cannot {action}: {' '.join(str(error).split())}") from error

    def _create(self, nbytes: int, label: str, usage: int, data: Bytes | None) -> Any:
        """A buffer that holds `data`, or zeros. It is never empty, since wgpu cannot map or bind such a one."""
        size, limit = max(padded(nbytes), 4), self.wgpu.limits["max-buffer-size"]
        if size > limit:
            raise AllocationError(f"the array needs {size:,} bytes, but a buffer on {self.name} holds {limit:,}")
        if not instance(label, str, "label").isprintable():
            raise UsageError(f"label {label!r} has characters that cannot be printed")
        mapped = data is not None and nbytes > 0 and not usage & COPY_DST
        with self._calling(f"allocate {size:,} bytes"):
            buffer = self.wgpu.create_buffer(label=label, size=size, usage=usage, mapped_at_creation=mapped)
            if mapped:
                buffer.write_mapped(data)
                buffer.unmap()
                self.wgpu.queue.submit([])
            elif data is not None:
                self._write(buffer, 0, data, keep_neighbours=False)
        return buffer

    def _check(self, buffer: Any) -> None:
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

    def _read(self, buffer: Any, start: int, out: Bytes) -> None:
        """Fill `out` from any place in a buffer."""
        for done in range(0, out.size, CHUNK):
            part = out[done : done + CHUNK]
            skip = (start + done) % 4
            size = padded(skip + part.size)
            with self._staged(MAP_READ | COPY_DST, size) as staging:
                self._copy(buffer, start + done - skip, staging, 0, size)
                self._map(staging, MAP_READ, size)
                # This view dangles after the unmap, so it gets no name that a traceback could keep.
                part[:] = np.frombuffer(staging.read_mapped(0, size, copy=False), np.uint8, part.size, skip)
                staging.unmap()

    def _write(self, buffer: Any, start: int, data: Bytes, keep_neighbours: bool = True) -> None:
        """Put `data` at any place in a buffer. Words that it covers in part are read first, or else padded with 0."""
        head = min(-start % 4, data.size)
        tail = data.size - (data.size - head) % 4
        for first, last in ((0, head), (tail, data.size)):
            if first < last:
                word, skip = np.zeros(4, np.uint8), (start + first) % 4
                if keep_neighbours:
                    self._read(buffer, start + first - skip, word)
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


def usage_flags(usage: int | str, copy_src: bool, copy_dst: bool) -> int:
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


def open_device(device: Any = "webgpu") -> Device:
    """The WebGPU device, which is the same one on every call; or a device over your own `wgpu.GPUDevice`."""
    global _default
    if not isinstance(device, str):
        if "wgpu" in sys.modules and isinstance(device, _wgpu().GPUDevice):
            return Device(device)
        raise ArrayTypeError(f'open_device takes "webgpu" or a wgpu.GPUDevice, not {type(device).__name__}')
    if device == "cuda":
        raise UsageError('arrays live on "webgpu"; CUDA is reached through gpubin.launch, which takes host arrays')
    if device != "webgpu":
        raise UsageError(f'there is no device {device!r}; arrays live on "webgpu"')
    with _opening:
        if _default is None or _default._destroyed:
            _default = Device(_request())
        return _default


def _wgpu() -> Any:
    try:
        return importlib.import_module("wgpu")
    except ImportError as error:
        raise MissingExtraError(error.name or "wgpu", "webgpu") from error


def _request() -> Any:
    wgpu = _wgpu()
    try:
        with _runtime_folder():
            adapter = wgpu.gpu.request_adapter_sync(power_preference="high-performance")
    except (RuntimeError, ValueError) as error:
        raise DeviceError(
            "there is no WebGPU adapter: install your GPU's Vulkan driver, or Mesa's software one with "
            f"`apt-get install mesa-vulkan-drivers libvulkan1` (wgpu: {' '.join(str(error).split())})"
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
