"""A WebGPU device, and an array in one of its buffers: ownership, views, transfers and bindings."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Final, NoReturn, Self, Unpack

import numpy as np

from gpubin.array.host import BufferOptions, Destination, HostArray, check_device, copy_into
from gpubin.array.layout import HasLayout, Layout, indexed, reach_back, viewed
from gpubin.array.values import ArrayTypeError, Bytes, instance, integer, integers
from gpubin.array.webgpu import COPY_DST, COPY_SRC, WORD, Buffers, DestroyedError, is_wgpu_device, request_device
from gpubin.errors import UsageError
from gpubin.io.span import align_up

_opening = threading.Lock()
_default: "Device | None" = None


class Device(Buffers, Destination["DeviceArray"]):
    """A WebGPU device, from `open_device`."""

    @property
    def driver(self) -> str:
        """The graphics API, then the driver's description of itself."""
        info = self.wgpu.adapter.info
        return f"{info['backend_type']} {info['description']}".strip()

    def upload(self, host: HostArray, options: BufferOptions) -> "DeviceArray":
        buffer = self.create(host.layout.nbytes, host.backing(), **options)
        return DeviceArray._over(host.layout, self, buffer, owned=True)

    def __repr__(self) -> str:
        return f"<WebGPU device {self.name}, {self.driver}>"

    def __reduce__(self) -> NoReturn:
        raise ArrayTypeError("a device cannot be pickled or copied; call open_device in each process")


def open_device(device: Any = "webgpu") -> Device:
    """The WebGPU device, which is the same one on every call; or a device over your own `wgpu.GPUDevice`."""
    global _default
    if not isinstance(device, str):
        if is_wgpu_device(device):
            return Device(device)
        raise ArrayTypeError(f'open_device takes "webgpu" or a wgpu.GPUDevice, not {type(device).__name__}')
    if device == "cuda":
        raise UsageError('arrays live on "webgpu"; CUDA is reached through gpubin.launch, which takes host arrays')
    if device != "webgpu":
        raise UsageError(f'there is no device {device!r}; arrays live on "webgpu"')
    with _opening:
        if _default is None or _default.destroyed:
            _default = Device(request_device())
        return _default


class DeviceArray(HasLayout):
    """Made by `HostArray.to`, `zeros` or `wrap`, or as a view of another. A `with` block destroys it at the end."""

    residency: Final = "device"
    _device: Device
    _buffer: Any
    _base_offset: int
    _owns_buffer: bool
    _parent: "DeviceArray | None"
    """Set for a view, whose gaps are its parent's elements and which ends when its parent does."""
    _destroyed: bool

    def __init__(self, *_: object, **__: object) -> None:
        raise ArrayTypeError("make a DeviceArray with HostArray.to, DeviceArray.zeros or DeviceArray.wrap")

    @classmethod
    def _over(cls, layout: Layout, device: Device, buffer: Any, base_offset: int = 0, *, owned: bool = False) -> Self:
        array = cls.__new__(cls)
        array._layout, array._device, array._buffer, array._base_offset = layout, device, buffer, base_offset
        array._owns_buffer, array._parent, array._destroyed = owned, None, False
        return array

    @classmethod
    def zeros(cls, layout: Layout, device: Device, **options: Unpack[BufferOptions]) -> "DeviceArray":
        """In a new storage buffer, with any further `usage`. `to_host` needs `copy_src`; `write` needs `copy_dst`."""
        _check_arguments(layout, device)
        return cls._over(layout, device, device.create(layout.nbytes, None, **options), owned=True)

    @classmethod
    def wrap(cls, layout: Layout, device: Device, buffer: Any, base_offset: int = 0) -> "DeviceArray":
        """Borrow a wgpu storage buffer. The backing starts at `base_offset`; the layout's offset counts from there."""
        _check_arguments(layout, device)
        base_offset = integer(base_offset, "base_offset")
        if base_offset < 0 or base_offset % 4:
            raise UsageError(f"base_offset must be a multiple of 4 and not negative, but it is {base_offset}")
        with device.calling("wrap the buffer"):
            device.check(buffer)
        if base_offset + align_up(layout.nbytes, WORD) > buffer.size:
            needs = f"{align_up(layout.nbytes, WORD):,} bytes (whole 4-byte words) at base offset {base_offset:,}"
            raise UsageError(f"the array does not fit: it needs {needs}, but the buffer has {buffer.size:,}")
        return cls._over(layout, device, buffer, base_offset)

    @property
    def device(self) -> Device:
        return self._device

    @property
    def base_offset(self) -> int:
        return self._base_offset

    @property
    def owns_buffer(self) -> bool:
        return self._owns_buffer

    @property
    def buffer(self) -> Any:
        """The `wgpu.GPUBuffer`."""
        with self._using("get the buffer"):
            return self._buffer

    def binding(self) -> dict[str, Any]:
        """The `resource` of a wgpu bind group entry. A shader must apply the layout's offset and strides itself."""
        with self._using("bind the array"):
            size, limits = align_up(self._layout.nbytes, WORD), self._device.wgpu.limits
        if not size:
            raise UsageError("an empty array cannot be bound")
        if self._base_offset % (alignment := limits["min-storage-buffer-offset-alignment"]):
            raise UsageError(f"to be bound, base offset {self._base_offset} must be a multiple of {alignment}")
        if size > (limit := limits["max-storage-buffer-binding-size"]):
            raise UsageError(f"the array takes {size:,} bytes, but a binding on {self._device.name} holds {limit:,}")
        return {"buffer": self._buffer, "offset": self._base_offset, "size": size}

    def to_host(self, out: HostArray | None = None) -> HostArray:
        """Wait for submitted work, and read the backing into a host array of the same layout.

        Reusing `out` is faster. If its strides or offset differ, or it shares part of a NumPy array, only its elements
        change.
        """
        with self._using("read the array"):
            self._require(COPY_SRC, "readback needs copy_src")
            if out is not None:
                self._require_alike(out, "out")
                if out.layout != self._layout or not out.owns_gaps:
                    copy_into(out, np.asarray(self._read_window()))
                    return out
            out = HostArray.empty(self._layout) if out is None else out
            self._device.read(self._buffer, self._base_offset, out.backing())
            return out

    def write(self, host: HostArray) -> None:
        """Upload a host array of the same type and shape.

        With the same layout the whole backing is sent. With another, or through a view, only the elements change.
        """
        with self._using("write the array"):
            self._require_alike(host, "the source")
            self._require(COPY_DST, "writing needs copy_dst")
            if self._parent is None and host.layout == self._layout:
                self._write_bytes(self._base_offset, host.backing())
                return
            start, layout = self._window()
            if layout.is_contiguous:
                window = HostArray.empty(layout)
            else:
                self._require(COPY_SRC, "to keep the gaps between the elements, this write needs copy_src")
                window = self._read_window()
            copy_into(window, np.asarray(host))
            self._write_bytes(start, window.backing())

    def destroy(self) -> None:
        """End this array and its views, and free the buffer if it is owned. It may be called again."""
        with self._device.lock:
            if self._owns_buffer and not self._destroyed:
                self._buffer.destroy()
            self._destroyed = True

    def __enter__(self) -> Self:
        with self._using("use the array"):
            return self

    def __exit__(self, *_: object) -> None:
        self.destroy()

    def __getitem__(self, index: Any) -> "DeviceArray":
        """A view, by NumPy's basic indexing. One element is a view of rank 0."""
        return self._view(indexed(self._layout, index))

    def transpose(self, *axes: Any) -> "DeviceArray":
        """A view with the axes in the given order, or reversed."""
        return self._view(viewed(self._layout, lambda whole: whole.transpose(*axes)))

    @property
    def T(self) -> "DeviceArray":
        return self.transpose()

    def broadcast_to(self, shape: int | Sequence[int]) -> "DeviceArray":
        """A view that repeats elements with strides of zero."""
        return self._view(viewed(self._layout, lambda whole: np.broadcast_to(whole, integers(shape, "shape"))))

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise ArrayTypeError("a DeviceArray takes no assignment; use array[index].write(host)")

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise ArrayTypeError("a DeviceArray is not converted implicitly; call to_host()")

    def __iter__(self) -> NoReturn:
        # Python would iterate by indexing, and `5 in array` would be False without a word.
        raise ArrayTypeError("a DeviceArray cannot be iterated; call to_host()")

    def __reduce__(self) -> NoReturn:
        # A copy of wgpu's handle would be freed twice.
        raise ArrayTypeError("a DeviceArray cannot be pickled or copied; call to_host()")

    def __repr__(self) -> str:
        return f"<DeviceArray {self._layout} on {self._device.name}{', destroyed' if self._ended() else ''}>"

    def _view(self, layout: Layout) -> "DeviceArray":
        with self._using("make a view"):
            view = self._over(layout, self._device, self._buffer, self._base_offset)
        view._parent = self
        return view

    def _ended(self) -> bool:
        array = self
        while not array._destroyed and array._parent is not None:
            array = array._parent
        return array._destroyed

    @contextmanager
    def _using(self, action: str) -> Iterator[None]:
        with self._device.calling(action):
            if self._ended():
                which = "it" if self._destroyed else "the array that it views"
                raise DestroyedError(f"cannot {action}: {which} has been destroyed")
            self._device.check(self._buffer)
            yield

    def _require(self, usage: int, message: str) -> None:
        if not self._buffer.usage & usage:
            raise UsageError(f"{message}, and the buffer was created without it")

    def _require_alike(self, host: HostArray, what: str) -> None:
        if (instance(host, HostArray, what).dtype, host.shape) != (self.dtype, self.shape):
            raise UsageError(f"{what} is {host.dtype} {host.shape}, but the array is {self.dtype} {self.shape}")

    def _window(self) -> tuple[int, Layout]:
        """Where the lowest element is in the buffer, and the layout counted from there."""
        layout = self._layout
        offset = reach_back(layout.shape, layout.strides)
        return self._base_offset + layout.offset - offset, Layout(layout.dtype, layout.shape, layout.strides, offset)

    def _read_window(self) -> HostArray:
        start, layout = self._window()
        window = HostArray.empty(layout)
        self._device.read(self._buffer, start, window.backing())
        return window

    def _write_bytes(self, start: int, data: Bytes) -> None:
        # What follows the backing in an owned buffer is only padding.
        whole = self._owns_buffer and start == 0 and data.size == self._layout.nbytes
        if data.size and (start % 4 or data.size % 4) and not whole:
            self._require(COPY_SRC, "to keep the other bytes of a 4-byte word, this write needs copy_src")
        self._device.write(self._buffer, start, data, keep_neighbours=bool(self._buffer.usage & COPY_SRC))


def _check_arguments(layout: object, device: object) -> None:
    instance(layout, Layout, "layout")
    check_device(device)
