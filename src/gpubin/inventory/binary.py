"""`gpubin.open` and what it returns: the public face of an inventory."""

import contextlib
import io
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, BinaryIO, Self, TypeAlias, cast

from msgspec import structs

from gpubin.errors import UsageError
from gpubin.inventory.inputs import Given, Options, Piped, Process
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import (
    CodeObject,
    with_launch,
)
from gpubin.inventory.select import Patterns, selector
from gpubin.io.limits import Limits
from gpubin.model import Detail, Kernel, Problem

if TYPE_CHECKING:
    from gpubin.inventory.where import Condition

Input: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO
Inputs: TypeAlias = Input | Iterable[Input]


class Binary:
    """The GPU code in some files, wheels or folders. Nothing is read until it is asked for."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._condition: Condition | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._inventory.close()

    def objects(self, *, target: Patterns = None, kind: Patterns = None) -> Iterator[CodeObject]:
        """The code objects, in file order. Both filters take a name, a comma-separated string or a list."""
        return filter(selector(target, kind), self._inventory.objects())

    def kernels(
        self,
        *,
        target: Patterns = None,
        kind: Patterns = None,
        name: Patterns = None,
        params: bool = False,
        functions: bool = False,
        mix: bool = False,
        occupancy: bool = False,
        block: int | None = None,
        dynamic_shared: int = 0,
        where: str | None = None,
        relocatable: bool = False,
    ) -> Iterator[tuple[CodeObject, list[Kernel]]]:
        """Each object that has matching kernels, with those kernels. An object that fails becomes a problem."""
        objects = self._inventory.with_kernels_once(selector(target, kind), relocatable=relocatable)
        detail = Detail(params=params, functions=functions, mix=mix, occupancy=occupancy)
        return matching_kernels(self, objects, with_launch(detail, block, dynamic_shared), name, where)

    @property
    def problems(self) -> list[Problem]:
        """Faults in any header, and in the payloads that have been decoded so far."""
        return self._inventory.problems()

    @property
    def notes(self) -> list[str]:
        """What is no fault and still worth knowing, such as which platform of an image was read."""
        return self._inventory.notes() + (self._condition.notes() if self._condition else [])


def matching_kernels(
    binary: Binary, objects: Iterable[CodeObject], detail: Detail, name: Patterns, where: str | None
) -> Iterator[tuple[CodeObject, list[Kernel]]]:
    # Imported here, so that `list` starts sooner.
    from gpubin.fields import reading_for
    from gpubin.inventory.names import name_matcher
    from gpubin.inventory.where import Condition
    from gpubin.vendors.clues import clues_in

    # Not split at commas, which are part of C++ names.
    globs = None if name is None else [name] if isinstance(name, str) else list(name)
    matches, clues = (None, None) if globs is None else (name_matcher(globs), clues_in(globs))
    condition = binary._condition = None if where is None else Condition(where)
    detail = reading_for(condition.fields if condition else (), structs.replace(detail, clues=clues))
    for found, contents in binary._inventory.contents(objects, detail):
        kernels = contents.kernels if matches is None else [each for each in contents.kernels if matches(each.name)]
        if condition:
            kernels = list(filter(condition.matches, kernels))
        if kernels:
            yield found, kernels


def open(
    inputs: Inputs = (),
    *,
    pid: int | None = None,
    platform: str | None = None,
    search: bool = True,
    deep_search: bool = False,
    limits: Limits | None = None,
    jobs: int | None = None,
) -> Binary:
    """Open a file, a folder, the bytes of a file, a binary stream, or a list of those, or what a process has mapped."""
    is_one = isinstance(inputs, str | bytes | bytearray | memoryview | io.IOBase) or not isinstance(inputs, Iterable)
    given = [as_given(each) for each in ([inputs] if is_one else cast(Iterable[Input], inputs))]
    options = Options(search=search, deep_search=deep_search, limits=limits or Limits(), platform=platform)
    return Binary(Inventory([*given, *([] if pid is None else [Process(pid)])], options, jobs))


def as_given(given: object) -> Given:
    if isinstance(given, bytes | bytearray | memoryview):
        return bytes(given)
    if isinstance(given, str | os.PathLike):
        return os.fsdecode(given)
    if isinstance(given, io.BufferedIOBase | io.RawIOBase):
        return Piped(cast(BinaryIO, given))
    raise UsageError(f"expected a path or bytes, not {type(given).__name__}")


def inventory_of(binary: Binary) -> Inventory:
    """For gpubin's own layers. It is not an attribute, so that it stays out of the public interface."""
    return binary._inventory


@contextlib.contextmanager
def opened(source: Inputs | Binary) -> Iterator[Inventory]:
    """Lets a public function take either paths, which it closes again, or an open `Binary`, which it leaves open."""
    if isinstance(source, Binary):
        yield source._inventory
    else:
        with open(source) as binary:
            yield binary._inventory
