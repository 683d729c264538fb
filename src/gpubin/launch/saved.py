"""Results in a file, to compare on another machine: a ZIP of one JSON header and `.npy` arrays, with no pickle.

The format is gpubin's own, and has no specification but this module. The arrays follow
https://numpy.org/doc/stable/reference/generated/numpy.lib.format.html
"""

import io
import os
import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from typing import Annotated

import msgspec
import numpy as np

from gpubin.errors import InputError, UsageError
from gpubin.inventory.inputs import opening
from gpubin.io.output import StrPath, atomic_file, read_or_empty
from gpubin.launch.arguments import Argument, Array, fingerprint, leaves, memories
from gpubin.launch.guards import Observed, Results
from gpubin.launch.interface import Origin
from gpubin.model import Versioned

VERSION = 1
_HEADER = "gpubin-results.json"
_LARGEST_HEADER = 1 << 20
NPY_ERRORS = (ValueError, TypeError, EOFError, SyntaxError, OverflowError, MemoryError, tokenize.TokenError)
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, KeyError, RuntimeError)


class _Strays(msgspec.Struct):
    stray_bytes: Annotated[int, msgspec.Meta(ge=0)]
    first_stray: int | None


class _ResultsHeader(msgspec.Struct):
    version: int
    kernel: str
    device: str
    driver: str
    warnings: tuple[str, ...]
    inputs_sha256: str
    arrays: dict[int, _Strays]


def write(path: StrPath, results: Results, inputs: str) -> None:
    origin = results.origin
    strays = {index: _Strays(observed.stray_bytes, observed.first_stray) for index, observed in results.arrays.items()}
    header = _ResultsHeader(VERSION, origin.kernel, origin.device, origin.driver, origin.warnings, inputs, strays)
    with atomic_file(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(zipfile.ZipInfo(_HEADER), msgspec.json.format(msgspec.json.encode(header)))
        for index, observed in results.arrays.items():
            for suffix, array in {"": observed.values, ".unwritten": observed.unwritten}.items():
                if array is not None:
                    with archive.open(f"arg{index}{suffix}.npy", "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)


def is_saved(path: StrPath) -> bool:
    """By the name in the first local header, so that a file that was cut short is still known for what it is."""
    start = read_or_empty(path, 30 + len(_HEADER))
    return start.startswith(b"PK\x03\x04") and start[30:] == _HEADER.encode()


def read(path: StrPath, arguments: Sequence[Argument]) -> Results:
    name = os.fspath(path)
    try:
        with opening(name), zipfile.ZipFile(path) as archive:
            if _HEADER not in archive.namelist():
                raise InputError(f"{name}: these are not results saved by gpubin")
            return _read(archive, name, arguments)
    except UsageError:
        raise
    except (*NPY_ERRORS, *_ZIP_ERRORS, msgspec.MsgspecError) as error:
        raise InputError(f"{name}: cannot read the saved results: {error}") from None


def _read(archive: zipfile.ZipFile, name: str, arguments: Sequence[Argument]) -> Results:
    with archive.open(_HEADER) as member:
        text = member.read(_LARGEST_HEADER)
    if (version := msgspec.json.decode(text, type=Versioned).version) != VERSION:
        raise InputError(f"{name}: these results are of version {version}, and this gpubin reads version {VERSION}")
    header = msgspec.json.decode(text, type=_ResultsHeader)
    if header.inputs_sha256 != fingerprint(arguments):
        raise UsageError(f"{name}: these results were saved for other inputs; the arguments must be the same")
    arrays = {}
    for index, memory in memories(arguments).items():
        view, strays = memory.view, header.arrays[index]
        values = _array(archive, f"arg{index}.npy", view) if memory.is_output else None
        mask = np.zeros(view.shape, bool)
        unwritten = _array(archive, f"arg{index}.unwritten.npy", mask) if memory.role == "out" else None
        arrays[index] = Observed(values, unwritten, strays.stray_bytes, strays.first_stray)
    kernel = f"{name} ({header.kernel})"
    return Results(Origin(kernel=kernel, device=header.device, driver=header.driver, warnings=header.warnings), arrays)


def _array(archive: zipfile.ZipFile, name: str, like: Array) -> Array:
    with archive.open(name) as member:
        data = member.read(like.nbytes + _LARGEST_HEADER)
    array: Array = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    found, wanted = ([(leaf.dtype, leaf.shape) for _, leaf in leaves(whole)] for whole in (array, like))
    if found != wanted:
        raise ValueError(f"{name} has the wrong type or shape")
    return array
