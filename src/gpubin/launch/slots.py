"""A shader's buffer bindings, and whether an argument fits one.

A type is described by a map with a byte for each of its own: a scalar's first byte holds its code, and the rest are 0.
Vectors, matrices, arrays, structs and padding then all come down to comparing two maps.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gpubin.errors import UsageError
from gpubin.launch.arguments import Argument, Memory

_SCALARS = ("", "f16", "f32", "f64", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "bool")
# How much of a large binding is compared. Both maps repeat long before this.
_COMPARED = 1 << 22


class ShaderType(NamedTuple):
    fixed: bytes
    alignment: int
    repeated: bytes = b""
    """One element of the runtime-sized array that follows the fixed part."""


class BufferSlot(NamedTuple):
    group: int
    binding: int
    name: str
    kind: str
    """WebGPU's word: `uniform`, `storage` or `read-only-storage`."""
    type: ShaderType | None = None
    written_type: str = ""

    @property
    def label(self) -> str:
        place = f"group {self.group} " * bool(self.group) + f"binding {self.binding}"
        return f"{place} ({self.name})" if self.name else place


def scalar(name: str) -> bytes:
    return bytes([_SCALARS.index(name)]).ljust(1 if name == "bool" else int(name[1:]) // 8, b"\0")


def _map(dtype: np.dtype[Any]) -> bytes:
    if dtype.subdtype:
        return _map(dtype.base) * math.prod(dtype.shape)
    if dtype.fields:
        result = bytearray(dtype.itemsize)
        for field, offset, *_ in dtype.fields.values():
            result[offset : offset + field.itemsize] = _map(field)
        return bytes(result)
    if dtype.kind == "c":
        return scalar(f"f{dtype.itemsize * 4}") * 2
    return scalar("bool" if dtype.kind == "b" else f"{dtype.kind}{dtype.itemsize * 8}")


def size_of(argument: Argument) -> int:
    return argument.nbytes if isinstance(argument, Memory) else len(argument.data)


def check(slot: BufferSlot, argument: Argument, where: str) -> str | None:
    """Raise if the argument does not fit. The result is a warning, where the types cannot be compared."""
    size = size_of(argument)
    if not size:
        raise UsageError(f"{where}: WebGPU cannot bind an empty array")
    if isinstance(argument, Memory) and argument.is_output and slot.kind != "storage":
        raise UsageError(f"{where} is read-only in the shader, but was given an output")
    if not isinstance(argument, Memory) and argument.is_pointer:
        raise UsageError(f"{where}: a shader cannot take a pointer")
    dtype = argument.view.dtype if isinstance(argument, Memory) else argument.dtype
    if slot.type is None or dtype is None:
        why = "the argument's fields are not known" if slot.type else f"gpubin cannot lay out {slot.written_type}"
        return f"{where}: the type was not checked: {why}" if slot.written_type else None
    declared, fixed, repeated = f"{where} is {slot.written_type}", slot.type.fixed, slot.type.repeated
    _check_scalars(slot.type, _map(dtype), size, declared)
    dense = not isinstance(argument, Memory) or (argument.view.flags.c_contiguous and not argument.offset)
    if not repeated:
        last = len(fixed.rstrip(b"\0")) - 1
        if not last + len(scalar(_SCALARS[fixed[last]])) <= size <= len(fixed) + -len(fixed) % 16:
            raise UsageError(f"{declared}, of {len(fixed):,} bytes, but was given {size:,}")
    elif size < len(fixed) + len(repeated) or (dense and (size - len(fixed)) % len(repeated)):
        start = f" after the first {len(fixed):,}" if fixed else ""
        raise UsageError(f"{declared}, with elements of {len(repeated):,} bytes{start}, but was given {size:,} bytes")
    elif isinstance(argument, Memory) and dense and argument.view.shape[-1:] == (3,):
        padded = repeated == _map(dtype) * 3 + bytes(dtype.itemsize)
        if padded and not dtype.fields:
            raise UsageError(f"{declared}, whose elements are padded to 4 values, but was given rows of 3")
    return None


def _check_scalars(declared: ShaderType, element: bytes, size: int, where: str) -> None:
    length = min(size, _COMPARED)
    repeats = length // len(declared.repeated) + 1 if declared.repeated else 0
    expected = np.frombuffer((declared.fixed[:length] + declared.repeated * repeats)[:length], np.uint8)
    given = np.frombuffer(element * (length // len(element) + 1), np.uint8)[: len(expected)]
    wrong = (expected != 0) & (expected != given)
    if wrong.any():
        at = int(wrong.argmax())
        found = _SCALARS[given[at]] or "the middle of a value, or padding"
        place = f" at byte {at:,}" if at else ""
        raise UsageError(f"{where}: it has {_SCALARS[expected[at]]}{place} where the argument has {found}")
