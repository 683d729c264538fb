"""What a caller passes to a kernel, in one form whatever the device, and whether it fits the parameters declared."""

import ctypes
import hashlib
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, TypeAlias

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from gpubin.array import DeviceArray, HostArray
from gpubin.array.layout import may_overlap
from gpubin.errors import UsageError
from gpubin.inventory.names import template_name
from gpubin.io.units import counted
from gpubin.model import Kernel, Param

Array: TypeAlias = NDArray[Any]
_C_POINTERS = (ctypes.c_void_p, ctypes._Pointer)
_C_VALUES = (ctypes._SimpleCData, ctypes.Structure, ctypes.Union, ctypes.Array, ctypes._Pointer)
_OVERLAP_WORK = 1 << 20
_POINTER_BYTES = 8
# No vendor allows more than 64 KiB. A damaged file can claim any size.
_LARGEST_BUFFER = 1 << 20
_PTX_FLOATS = ("f32", "f64")
_PTX_INTEGERS = ("u32", "s32", "u64", "s64")


class Out(Struct, frozen=True, eq=False):
    """An array that the kernel writes in full. What it holds beforehand is ignored."""

    array: Array | HostArray
    name: str | None = None


class InOut(Struct, frozen=True, eq=False):
    """An array that the kernel reads and writes, or writes only in part."""

    array: Array | HostArray
    name: str | None = None


class Memory(Struct, frozen=True, eq=False):
    """An array argument. `role` is `in`, `out` or `inout`."""

    view: Array
    role: str
    offset: int
    nbytes: int
    """Of the backing, so with the offset and gaps."""
    name: str | None

    @property
    def is_output(self) -> bool:
        return self.role != "in"


class Value(Struct, frozen=True, eq=False):
    """A scalar or struct, passed by value."""

    data: bytes
    dtype: np.dtype[Any] | None
    """None for what NumPy cannot describe, such as bit fields."""
    is_pointer: bool = False


Argument: TypeAlias = Memory | Value


def as_list(given: Iterable[object]) -> list[object]:
    if isinstance(given, np.ndarray | HostArray | str | bytes | dict) or not isinstance(given, Iterable):
        raise UsageError(f"the arguments must be a list, not {type(given).__name__}")
    return list(given)


def normalise(given: Sequence[object], labels: Sequence[str]) -> list[Argument]:
    """`labels` name the parameters in errors."""
    arguments = [_argument(each, label) for each, label in zip(given, labels, strict=True)]
    arrays = memories(arguments)
    for index, one in arrays.items():
        if one.is_output and _overlaps_itself(one.view):
            raise UsageError(f"{labels[index]}: the elements of this output overlap one another")
        for earlier, other in arrays.items():
            if earlier < index and (one.is_output or other.is_output) and _overlap(one.view, other.view):
                why = "an output needs memory of its own, and an array updated in place is passed once, as InOut"
                raise UsageError(f"{labels[index]} overlaps {labels[earlier]}; {why}")
    return arguments


def memories(arguments: Sequence[Argument]) -> dict[int, Memory]:
    return {index: argument for index, argument in enumerate(arguments) if isinstance(argument, Memory)}


def _argument(given: object, label: str) -> Argument:
    if isinstance(given, Out | InOut):
        return _memory(given.array, "out" if isinstance(given, Out) else "inout", given.name, label)
    if isinstance(given, np.ndarray | HostArray | DeviceArray):
        return _memory(given, "in", None, label)
    # np.float64 is a Python float too, so NumPy's scalars come first.
    if isinstance(given, np.generic):
        _check_type(given.dtype, label)
        clean = np.zeros(1, given.dtype)
        for (_, target), (_, source) in zip(leaves(clean), leaves(np.asarray(given).reshape(1)), strict=True):
            target[...] = source  # Field by field, which leaves the padding zero.
        return Value(clean.tobytes(), given.dtype)
    if given is None:
        return Value(bytes(8), None, is_pointer=True)
    if isinstance(given, _C_VALUES):
        return Value(bytes(given), _c_dtype(given), isinstance(given, _C_POINTERS))
    if isinstance(given, int | float):
        example = "bool_" if isinstance(given, bool) else "int32" if isinstance(given, int) else "float32"
        advice = f"pass a NumPy or ctypes scalar, such as np.{example}({given!r})"
        raise UsageError(f"{label}: a Python {type(given).__name__} does not say which type the kernel takes; {advice}")
    raise UsageError(f"{label}: expected an array, or a NumPy or ctypes scalar or struct, not {type(given).__name__}")


def _c_dtype(given: Any) -> np.dtype[Any] | None:
    try:
        dtype: np.dtype[Any] = np.dtype(type(given))
        _check_type(dtype, "")
    except (TypeError, ValueError, NotImplementedError):
        return None
    return dtype if dtype.itemsize == ctypes.sizeof(given) else None


def _memory(array: object, role: str, name: str | None, label: str) -> Memory:
    if isinstance(array, HostArray):
        layout = array.layout
        return Memory(np.asarray(array), role, layout.offset if layout.nbytes else 0, layout.nbytes, name)
    if isinstance(array, np.ndarray):
        _check_type(array.dtype, label)
        if not array.flags.c_contiguous:
            raise _strided(label, array)
        return Memory(np.asarray(array), role, 0, array.nbytes, name)
    hint = "; read it back with to_host()" if isinstance(array, DeviceArray) else ""
    raise UsageError(f"{label}: expected a NumPy array or a HostArray, not {type(array).__name__}{hint}")


def _strided(label: str, view: Array) -> UsageError:
    fault = f"a plain pointer cannot describe a strided view (shape {view.shape}, strides {view.strides})"
    return UsageError(f"{label}: {fault}; pass a copy made by np.ascontiguousarray")


def _check_type(dtype: np.dtype[Any], label: str) -> None:
    base = dtype.base
    if base.names:
        for name in base.names:
            _check_type(base[name], label)
    elif base.kind not in "biufc" or base.itemsize > (16 if base.kind == "c" else 8):
        raise UsageError(f"{label}: a kernel cannot take the type {base}")
    elif not base.isnative:
        raise UsageError(f"{label}: {base.str} is not in this machine's byte order")


def leaves(array: Array, path: str = "") -> Iterator[tuple[str, Array]]:
    """Views of an array's real-valued parts: itself, or each field. A field that is an array adds axes at the end."""
    if array.dtype.names:
        for name in array.dtype.names:
            yield from leaves(array[name], f"{path}.{name}")
    elif array.dtype.kind == "c":
        yield f"{path}.real", array.real
        yield f"{path}.imag", array.imag
    else:
        yield path, array


def _overlap(one: Array, other: Array) -> bool:
    try:
        return np.shares_memory(one, other, max_work=_OVERLAP_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _overlaps_itself(view: Array) -> bool:
    if not may_overlap(view):
        return False
    axes = sorted((abs(stride), length) for stride, length in zip(view.strides, view.shape, strict=True) if length > 1)
    if view.size * view.itemsize > view.itemsize + sum(stride * (length - 1) for stride, length in axes):
        return True
    addresses = np.zeros(1, np.int64)
    for stride, length in axes:
        addresses = np.add.outer(addresses, np.arange(length) * stride).ravel()
    return len(np.unique(addresses)) < view.size


def fingerprint(arguments: Sequence[Argument]) -> str:
    """A hash of all that a kernel is given. Saved results hold it, so it must never change."""
    digest = hashlib.sha256()
    for argument in arguments:
        if isinstance(argument, Value):
            kind = argument.dtype.str if argument.dtype is not None and argument.dtype.kind != "V" else "bytes"
            digest.update(f"value {kind} {argument.data.hex()}\n".encode())
            continue
        view = argument.view
        strides = None if view.flags.c_contiguous else list(view.strides)
        digest.update(f"{argument.role} {list(view.shape)} {strides} {argument.offset} {argument.nbytes}\n".encode())
        for _, leaf in leaves(view):
            digest.update(f"{leaf.dtype.str} {list(leaf.shape)}\n".encode())
            if argument.role != "out":
                digest.update(leaf.tobytes())
    return digest.hexdigest()


class Binding(Struct, frozen=True, eq=False):
    """Arguments that fit a kernel. Made by `bind`."""

    params: list[Param]
    arguments: list[Argument]
    size: int
    """Of the argument buffer, with any hidden arguments."""

    def pack(self, addresses: Iterable[int] = ()) -> bytes:
        """The argument buffer, given the device address of each array's first element, in order.

        Padding and hidden arguments, which the runtime fills in, are zero.
        """
        # Iterating over these would give keys, single bytes or no fixed order, and each of those passes for addresses.
        if isinstance(addresses, Mapping | Set | bytes | bytearray) or not isinstance(addresses, Iterable):
            raise UsageError(f"expected a list of addresses, one for each array, not {type(addresses).__name__}")
        given, arrays = list(addresses), memories(self.arguments)
        if len(given) != len(arrays):
            raise UsageError(f"expected {counted(len(arrays), 'address', 'addresses')}, not {len(given)}")
        address_of = dict(zip(arrays, given, strict=True))
        buffer = bytearray(self.size)
        for index, (param, argument) in enumerate(zip(self.params, self.arguments, strict=True)):
            data = _address(address_of[index], _label(index, param)) if isinstance(argument, Memory) else argument.data
            buffer[param.offset : param.offset + param.size] = data
        return bytes(buffer)


def _address(address: int, where: str) -> bytes:
    try:
        return operator.index(address).to_bytes(_POINTER_BYTES, "little")
    except (TypeError, OverflowError):
        raise UsageError(f"{where}: {address!r} is not a 64-bit address") from None


def _label(index: int, param: Param) -> str:
    # Compilers name a PTX parameter after its function and number, which adds nothing.
    named = param.name and not param.name.endswith(f"_param_{index}")
    return f"parameter {index} ({param.name})" if named else f"parameter {index}"


def bind(kernel: Kernel, args: Iterable[object]) -> Binding:
    """Check `args` against a kernel that was read with `params=True`. This needs no device."""
    given = as_list(args)
    if not isinstance(kernel, Kernel):
        raise UsageError(f"expected a gpubin.Kernel, not {type(kernel).__name__}")
    name = template_name(kernel.name)
    if not kernel.is_kernel:
        raise UsageError(f"{name} is a device function, not a kernel")
    if kernel.params is None:
        raise UsageError(f"{name}: its parameters are not known; read it with params=True, from code that lists them")
    size = max([kernel.param_bytes or 0, *(param.offset + param.size for param in kernel.params)])
    if size > _LARGEST_BUFFER or any(param.offset < 0 or param.size < 0 for param in kernel.params):
        raise UsageError(f"{name}: its parameters are damaged: they do not fit in any argument buffer")
    params = [param for param in kernel.params if not param.hidden]
    labels = [_label(index, param) for index, param in enumerate(params)]
    sized = [f"{label}, of {counted(param.size, 'byte')}" for label, param in zip(labels, params, strict=True)]
    check_count(name, sized, given)
    labels = [f"{name}: {each}" for each in labels]
    arguments = normalise(given, labels)
    for param, argument, where in zip(params, arguments, labels, strict=True):
        _check_param(param, argument, where)
    return Binding(params, arguments, size)


def check_count(name: str, labels: Sequence[str], given: Sequence[object]) -> None:
    if len(given) == len(labels):
        return
    last = f"its last is {labels[-1]}" if labels else "it has no parameters"
    fault = f"nothing was given for {labels[len(given)]}" if len(given) < len(labels) else last
    raise UsageError(f"{name} takes {counted(len(labels), 'argument')}, not {len(given)}: {fault}")


def _check_param(param: Param, argument: Argument, where: str) -> None:
    takes = f"{where} takes {counted(param.size, 'byte')}" + (f" ({param.type})" if param.type else "")
    if isinstance(argument, Memory) or argument.is_pointer:
        what = "an array" if isinstance(argument, Memory) else "a pointer"
        if param.size != _POINTER_BYTES or param.type in ("by_value", *_PTX_FLOATS):
            raise UsageError(f"{takes} by value, but was given {what}")
        if isinstance(argument, Memory) and not argument.view.flags.c_contiguous:
            raise _strided(where, argument.view)
        return
    kind = argument.dtype.kind if argument.dtype is not None else "V"
    what = "a struct" if kind == "V" else str(argument.dtype)
    # A struct that holds nothing but a pointer is passed as that pointer.
    if param.type == "global_buffer" and kind != "V":
        raise UsageError(f"{where} is a pointer, but was given {what}")
    if len(argument.data) != param.size:
        hint = "; a NumPy struct needs align=True to be laid out as in C" if kind == "V" else ""
        raise UsageError(f"{takes}, but was given {what}, of {len(argument.data)}{hint}")
    if (param.type in _PTX_FLOATS and kind in "iu") or (param.type in _PTX_INTEGERS and kind == "f"):
        raise UsageError(f"{takes}, but was given {what}")
