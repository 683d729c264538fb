"""An array in host memory: a layout over bytes that NumPy holds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final, Generic, TypedDict, TypeVar, Unpack

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from gpubin.array.layout import HasLayout, Layout, may_overlap, numpy_strides, reach_back
from gpubin.array.values import AllocationError, ArrayTypeError, Bytes, convert, dtype_of, instance, numpy_errors
from gpubin.errors import UsageError

Uploaded = TypeVar("Uploaded")


class BufferOptions(TypedDict, total=False):
    label: str
    usage: int | str
    copy_src: bool
    copy_dst: bool


class Destination(ABC, Generic[Uploaded]):
    """What `HostArray.to` asks of a device. Devices build on host arrays, so this module cannot name one."""

    @abstractmethod
    def upload(self, host: "HostArray", options: BufferOptions) -> Uploaded:
        """The work of `HostArray.to`."""


class HostArray(HasLayout):
    """Made by `zeros`, `empty`, `from_numpy`, `from_flat` or `from_buffer`. `np.asarray` views it with no copy."""

    residency: Final = "host"
    _backing: Bytes
    _elements: NDArray[Any]
    owns_gaps: bool
    """False over a NumPy view, whose gaps are elements of the array that it was cut from."""

    def __init__(self, *_: object, **__: object) -> None:
        raise ArrayTypeError("make a HostArray with zeros, empty, from_numpy, from_flat or from_buffer")

    @classmethod
    def _over(cls, layout: Layout, backing: Bytes, owns_gaps: bool = True) -> "HostArray":
        array = cls.__new__(cls)
        array._layout, array._backing, array.owns_gaps = layout, backing, owns_gaps
        offset = layout.offset if layout.size else 0
        try:
            array._elements = np.ndarray(layout.shape, layout.dtype.numpy, backing, offset, numpy_strides(layout))
        except (ValueError, OverflowError) as error:
            raise UsageError(f"NumPy cannot hold shape {layout.shape}: {error}") from None
        return array

    @classmethod
    def empty(cls, layout: Layout) -> "HostArray":
        """Uninitialised."""
        return cls._over(layout, _allocate(np.empty, layout))

    @classmethod
    def zeros(cls, layout: Layout) -> "HostArray":
        """All zero, gaps included."""
        return cls._over(layout, _allocate(np.zeros, layout))

    @classmethod
    def from_flat(cls, layout: Layout, values: Iterable[float]) -> "HostArray":
        """From one value for each element, in row-major order. Gaps are zero."""
        instance(layout, Layout, "layout")
        if not isinstance(values, Iterable) or isinstance(values, str | set | frozenset | dict):
            raise ArrayTypeError(f"values must be a flat sequence of numbers, not {type(values).__name__}")
        flat = convert(values if hasattr(values, "__array__") else list(values), layout.dtype)
        if flat.ndim != 1:
            raise UsageError(f"values must be flat, but they have shape {flat.shape}")
        if flat.size != layout.size:
            raise UsageError(f"shape {layout.shape} takes {layout.size:,} values, not {flat.size:,}")
        array = cls.zeros(layout)
        copy_into(array, flat.reshape(layout.shape))
        return array

    @classmethod
    def from_buffer(cls, layout: Layout, buffer: Any) -> "HostArray":
        """Over the start of a contiguous buffer, such as a bytearray or mmap. A read-only one is copied."""
        instance(layout, Layout, "layout")
        try:
            memory = memoryview(buffer)
        except (TypeError, ValueError, BufferError) as error:
            raise ArrayTypeError(f"cannot use a {type(buffer).__name__} as a buffer: {error}") from None
        # Field names stand between colons; an O outside them is a pointer to a Python object.
        if "O" in "".join(memory.format.split(":")[::2]):
            raise ArrayTypeError("the buffer holds Python objects")
        if memory.nbytes < layout.nbytes:
            raise UsageError(f"the layout needs {layout.nbytes:,} bytes, but the buffer has {memory.nbytes:,}")
        if not layout.nbytes:
            return cls.empty(layout)
        if not memory.c_contiguous:
            raise UsageError("the buffer is not C-contiguous; for a strided NumPy array use from_numpy")
        backing = np.frombuffer(memory, np.uint8, layout.nbytes)
        return cls._over(layout, backing.copy() if memory.readonly else backing)

    @classmethod
    def from_numpy(cls, array: NDArray[Any] | np.generic, *, copy: bool | None = None) -> "HostArray":
        """With the strides and the memory of a NumPy array.

        It is copied if it is read-only, byte-swapped, a scalar, or a field of records that a layout cannot describe.
        `copy=False` makes those an error, and `copy=True` always copies.
        """
        if not isinstance(array, np.ndarray | np.generic):
            raise ArrayTypeError(f"from_numpy takes a NumPy array, not {type(array).__name__}")
        if hasattr(array, "mask") and np.ma.is_masked(array):
            raise ArrayTypeError("a HostArray has no mask; pass array.filled(value)")
        source = np.asarray(array)
        dtype = dtype_of(source.dtype if source.dtype.isnative else source.dtype.newbyteorder("="))
        if not source.size:
            return cls.empty(Layout(dtype, source.shape))
        axes = list(zip(source.shape, source.strides, strict=True))
        strides = [0 if length == 1 and stride % dtype.itemsize else stride for length, stride in axes]
        repack = any(stride % dtype.itemsize for stride in strides) or _among_objects(source)
        obstacles = {
            "it is a scalar": isinstance(array, np.generic),
            "it is a field of records, or its strides are not multiples of its item size": repack,
            "it is byte-swapped": not source.dtype.isnative,
            # Unlike the flag, this also counts the results of np.broadcast_arrays as read-only.
            "it is read-only": source.__array_interface__["data"][1],
        }
        obstacle = next((reason for reason, holds in obstacles.items() if holds), None)
        if obstacle and copy is not None and not copy:
            raise UsageError(f"cannot share the array's memory: {obstacle}")
        if repack:
            packed = cls.empty(Layout(dtype, source.shape))
            packed._elements[...] = source
            return packed
        layout = Layout(dtype, source.shape, strides, reach_back(source.shape, strides))
        corner: Any = (*(slice(-1, None) if stride < 0 else slice(1) for stride in strides), ...)
        backing = as_strided(source[corner].reshape(1).view(np.uint8), (layout.nbytes,), (1,))
        if not (obstacle or copy):
            return cls._over(layout, backing, owns_gaps=source.flags.c_contiguous or source.flags.f_contiguous)
        result = cls.empty(layout)
        result._backing.view(dtype.numpy)[:] = backing.view(source.dtype)
        return result

    def backing(self) -> Bytes:
        """A writable view of all `layout.nbytes` bytes, gaps included."""
        return self._backing.view()

    def flat(self) -> NDArray[Any]:
        """A one-dimensional view of the elements of a contiguous array."""
        if not self._layout.is_contiguous:
            raise UsageError(f"a flat view needs a contiguous array, not {self._layout}")
        return self._elements.reshape(-1)

    def zero(self) -> None:
        """Clear the elements and the gaps, unless the gaps belong to a NumPy array of which this shares a part."""
        (self._backing if self.owns_gaps else self._elements)[...] = 0

    def to(self, device: Destination[Uploaded], **options: Unpack[BufferOptions]) -> Uploaded:
        """Upload the whole backing into a new buffer. The options are those of `DeviceArray.zeros`."""
        check_device(device)
        return device.upload(self, options)

    def __getitem__(self, index: Any) -> Any:
        """What NumPy gives: an element, or a NumPy array."""
        with numpy_errors(index):
            return self._elements[index]

    def __setitem__(self, index: Any, value: object) -> None:
        converted = convert(value, self.dtype)
        with numpy_errors(index):
            self._elements[index] = converted

    def __iter__(self) -> Iterator[Any]:
        with numpy_errors():
            return iter(self._elements)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False and dtype is not None and np.dtype(dtype) != self.dtype.numpy:
            raise UsageError(f"cannot view {self.dtype} as {np.dtype(dtype)} without a copy")
        return self._elements.view().astype(self.dtype.numpy if dtype is None else dtype, copy=bool(copy))

    def __dlpack__(self, **options: Any) -> Any:
        return self._elements.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._elements.__dlpack_device__()

    def __buffer__(self, flags: int) -> memoryview:
        return self._elements.data

    def __reduce__(self) -> tuple[Any, ...]:
        # The default would store the backing and the elements as two unrelated arrays.
        return HostArray.from_buffer, (self._layout, self._backing.tobytes())

    def __repr__(self) -> str:
        return f"HostArray({np.array2string(self._elements, separator=', ', prefix='HostArray(')}, {self._layout})"


def check_device(device: object) -> None:
    if not isinstance(device, Destination):
        raise ArrayTypeError(f'device must come from open_device("webgpu"), not be a {type(device).__name__}')


def copy_into(array: HostArray, values: NDArray[Any]) -> None:
    """Copy in values of the same type and shape, which must agree wherever elements share an address.

    The gaps are left as they are.
    """
    # An axis that both sides repeat is copied once, however long it is.
    pairs = zip(array._elements.strides, values.strides, strict=True)
    once: Any = (*(slice(1) if pair == (0, 0) else slice(None) for pair in pairs), ...)
    bits = f"u{array.layout.itemsize}"
    target, source = array._elements[once].view(bits), values[once].view(bits)
    target[...] = source
    if may_overlap(array.layout) and not np.array_equal(target, source):
        raise UsageError(f"strides {array.layout.strides} put different values at the same address")


def _allocate(make: Callable[..., Bytes], layout: Layout) -> Bytes:
    nbytes = instance(layout, Layout, "layout").nbytes
    try:
        return make(nbytes, np.uint8)
    except (MemoryError, ValueError, OverflowError):
        raise AllocationError(f"cannot allocate {nbytes:,} bytes of host memory") from None


def _among_objects(array: Any) -> bool:
    """Whether the gaps may hold pointers to Python objects, which a write to the backing would corrupt."""
    while array is not None:
        if isinstance(array, np.ndarray) and array.dtype.hasobject:
            return True
        array = getattr(array, "base", None)
    return False
