"""What is asked of a device, and what it answers."""

import operator
import os
from collections.abc import Mapping, Sequence
from typing import Protocol, TypeAlias

from msgspec import Struct

from gpubin.errors import GpubinError, UsageError
from gpubin.io.span import escaped
from gpubin.launch.arguments import Argument, Array

GUARD = 4096
"""Bytes before and after each array. A multiple of 256, so that the array is aligned as an allocation is."""
Extent: TypeAlias = int | Sequence[int]


class LaunchError(GpubinError):
    """A device is missing, or failed to run a kernel."""


class Launch(Struct, frozen=True):
    """A kernel, and how to launch it."""

    code: str | os.PathLike[str] | bytes
    """The path or the bytes of WGSL, SPIR-V, or anything that holds cubins or PTX."""
    grid: Extent
    """How many workgroups or blocks."""
    kernel: str | None = None
    """May be left out where there is only one."""
    block: Extent | None = None
    """CUDA only: a shader declares its own."""
    shared_bytes: int = 0
    """CUDA only: dynamic shared memory."""
    device: str | None = None
    """`webgpu`, `cuda` or `cuda:N`. By default the code decides."""


class Origin(Struct, frozen=True, kw_only=True):
    """What produced some results."""

    kernel: str
    device: str
    driver: str
    warnings: tuple[str, ...] = ()
    """What could not be checked, and what may mislead."""


class Prepared(Protocol):
    """A kernel that is loaded on a device, with arguments that fit it."""

    origin: Origin
    arguments: list[Argument]

    def launch(self, buffers: Mapping[int, Array]) -> None:
        """Run once and wait. Each array argument has a buffer of guard, backing and guard, which is updated."""


def source_name(launch: Launch) -> str:
    return "<bytes>" if isinstance(launch.code, bytes) else escaped(os.fspath(launch.code))


def extent(given: Extent, what: str) -> tuple[int, int, int]:
    try:
        sizes = [operator.index(each) for each in (given if isinstance(given, Sequence) else [given])]
    except TypeError:
        sizes = []
    if not 1 <= len(sizes) <= 3 or not all(0 < size < 1 << 31 for size in sizes):
        raise UsageError(f"the {what} must be one to three whole numbers from 1 to {(1 << 31) - 1:,}, not {given!r}")
    x, y, z = [*sizes, 1, 1][:3]
    return x, y, z
