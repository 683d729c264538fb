"""Arguments as they are written on a command line."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpubin.array import HostArray, Layout
from gpubin.array.layout import reach_back
from gpubin.errors import InputError, UsageError
from gpubin.inventory.inputs import opening
from gpubin.launch.arguments import Array, InOut, Out
from gpubin.launch.saved import NPY_ERRORS

_OUTPUT = re.compile(r"(?:([\w-]+)=)?(out|inout):(.*)", re.DOTALL)
_LAYOUT = re.compile(r"(\w+):(\d+(?:[x,]\d+)*|)(?::(-?\d+(?:,-?\d+)*))?")
_SCALAR = re.compile(r"([iu](?:8|16|32|64)|f(?:16|32|64)|bool):(.*)")


def parse(words: Sequence[str]) -> tuple[list[object], list[str]]:
    """The arguments, and the files that they were read from."""
    files: list[str] = []
    arguments = [_argument(index, word, files) for index, word in enumerate(words)]
    names = [argument.name for argument in arguments if isinstance(argument, Out | InOut)]
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f"two outputs are called {name}")
    return arguments, files


def _argument(index: int, word: str, files: list[str]) -> object:
    if output := _OUTPUT.fullmatch(word):
        name = output[1] or f"arg{index}"
        return Out(_zeros(word, output[3]), name) if output[2] == "out" else InOut(_load(output[3], files), name)
    if _SCALAR.fullmatch(word):
        return _scalar(word)
    if word.startswith("struct:"):
        fields = [_scalar(text) for text in word.removeprefix("struct:").split(",")]
        dtype = np.dtype([(f"f{number}", field.dtype) for number, field in enumerate(fields)], align=True)
        return np.array(tuple(fields), dtype)[()]
    if word.startswith("value:"):
        array = _load(word.removeprefix("value:"), files)
        if array.size == 0:
            raise UsageError(f"{word}: the array is empty")
        return array.flat[0] if array.size == 1 else np.array((array,), [("values", array.dtype, array.shape)])[()]
    if re.fullmatch(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?", word):
        raise UsageError(f"argument {index}: give {word} its type, as in {'f32' if '.' in word else 'i32'}:{word}")
    return None if word == "null" else _load(word, files)


def _zeros(word: str, written: str) -> Array | HostArray:
    match = _LAYOUT.fullmatch(written)
    if match is None:
        raise UsageError(f"{word}: write an output as out:TYPE:SHAPE, such as out:f32:4x8")
    shape = tuple(map(int, re.findall(r"\d+", match[2])))
    strides = tuple(map(int, match[3].split(","))) if match[3] else None
    offset = reach_back(shape, strides) if strides and len(strides) == len(shape) else 0
    try:
        return HostArray.zeros(Layout(match[1], shape, strides, offset))
    except (ValueError, MemoryError) as error:
        raise UsageError(f"{word}: {error}") from None


def _scalar(word: str) -> Any:
    match = _SCALAR.fullmatch(word)
    if match is None:
        raise UsageError(f"{word}: write a scalar as TYPE:VALUE, such as f32:2.5")
    name, written = match.groups()
    try:
        if name == "bool":
            return np.bool_({"0": False, "1": True, "false": False, "true": True}[written])
        dtype = np.dtype(f"{name[0]}{int(name[1:]) // 8}")
        if name[0] == "f":
            with np.errstate(over="raise"):
                return dtype.type(float(written))
        if np.iinfo(dtype).min <= (value := int(written, 0)) <= np.iinfo(dtype).max:
            return dtype.type(value)
    except (KeyError, ValueError, FloatingPointError):
        pass
    raise UsageError(f"{word}: {written!r} is not a value of type {name}")


def _load(path: str, files: list[str]) -> Array:
    files.append(path)
    try:
        with opening(path), open(path, "rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except NPY_ERRORS as error:
        raise InputError(f"{path}: cannot read it as a .npy file: {error}") from None
    # How the file orders its axes and bytes says nothing about what the kernel wants.
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")
