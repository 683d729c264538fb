"""Checking arguments against the parameters that a cubin, PTX or AMD kernel declares, and packing them."""

import operator
from collections.abc import Iterable, Mapping, Sequence, Set

from gpubin.errors import UsageError
from gpubin.inventory.names import template_name
from gpubin.io.units import counted
from gpubin.launch.arguments import Argument, Memory, as_list, memories, normalise, strided
from gpubin.model import Kernel, Param

_POINTER_BYTES = 8
# No vendor allows more than 64 KiB. A damaged file can claim any size.
_LARGEST_BUFFER = 1 << 20
_PTX_FLOATS = ("f32", "f64")
_PTX_INTEGERS = ("u32", "s32", "u64", "s64")


class Binding:
    """Arguments that fit a kernel. Made by `bind`."""

    def __init__(self, params: Sequence[Param], arguments: Sequence[Argument], size: int) -> None:
        self._params, self._arguments = params, arguments
        self.size = size
        """Of the argument buffer, with any hidden arguments."""

    def pack(self, addresses: Iterable[int] = ()) -> bytes:
        """The argument buffer, given the device address of each array's first element, in order.

        Padding and hidden arguments, which the runtime fills in, are zero.
        """
        # Iterating over these would give keys, single bytes or no fixed order, and each of those passes for addresses.
        if isinstance(addresses, Mapping | Set | bytes | bytearray) or not isinstance(addresses, Iterable):
            raise UsageError(f"expected a list of addresses, one for each array, not {type(addresses).__name__}")
        given, arrays = list(addresses), memories(self._arguments)
        if len(given) != len(arrays):
            raise UsageError(f"expected {counted(len(arrays), 'address', 'addresses')}, not {len(given)}")
        address_of = dict(zip(arrays, given, strict=True))
        buffer = bytearray(self.size)
        for index, (param, argument) in enumerate(zip(self._params, self._arguments, strict=True)):
            data = _address(address_of[index], label(index, param)) if isinstance(argument, Memory) else argument.data
            buffer[param.offset : param.offset + param.size] = data
        return bytes(buffer)


def _address(address: int, where: str) -> bytes:
    try:
        return operator.index(address).to_bytes(_POINTER_BYTES, "little")
    except (TypeError, OverflowError):
        raise UsageError(f"{where}: {address!r} is not a 64-bit address") from None


def label(index: int, param: Param) -> str:
    # Compilers name a PTX parameter after its function and number, which adds nothing.
    named = param.name and not param.name.endswith(f"_param_{index}")
    return f"parameter {index} ({param.name})" if named else f"parameter {index}"


def bind(kernel: Kernel, args: Iterable[object]) -> Binding:
    """Check `args` against a kernel that was read with `params=True`. This needs no device."""
    return checked(kernel, as_list(args))[0]


def checked(kernel: Kernel, given: Sequence[object]) -> tuple[Binding, list[Argument]]:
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
    labels = [label(index, param) for index, param in enumerate(params)]
    check_count(
        name, [f"{where}, of {counted(p.size, 'byte')}" for where, p in zip(labels, params, strict=True)], given
    )
    labels = [f"{name}: {each}" for each in labels]
    arguments = normalise(given, labels)
    for param, argument, where in zip(params, arguments, labels, strict=True):
        _check(param, argument, where)
    return Binding(params, arguments, size), arguments


def check_count(name: str, labels: Sequence[str], given: Sequence[object]) -> None:
    if len(given) == len(labels):
        return
    fault = (
        f"nothing was given for {labels[len(given)]}"
        if len(given) < len(labels)
        else f"its last is {labels[-1]}"
        if labels
        else "it has no parameters"
    )
    raise UsageError(f"{name} takes {counted(len(labels), 'argument')}, not {len(given)}: {fault}")


def _check(param: Param, argument: Argument, where: str) -> None:
    takes = f"{where} takes {counted(param.size, 'byte')}" + (f" ({param.type})" if param.type else "")
    if isinstance(argument, Memory) or argument.is_pointer:
        what = "an array" if isinstance(argument, Memory) else "a pointer"
        if param.size != _POINTER_BYTES or param.type in ("by_value", *_PTX_FLOATS):
            raise UsageError(f"{takes} by value, but was given {what}")
        if isinstance(argument, Memory) and not argument.view.flags.c_contiguous:
            raise strided(where, argument.view)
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
