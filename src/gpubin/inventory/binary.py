"""`gpubin.open` and what it returns."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Self, TypeAlias

from gpubin.errors import UsageError
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.locate import Options
from gpubin.inventory.names import name_matcher
from gpubin.inventory.objects import CodeObject
from gpubin.inventory.select import Patterns, selector
from gpubin.io.limits import Limits
from gpubin.model import Detail, Kernel, Problem

Input: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview
Inputs: TypeAlias = Input | Iterable[Input]


class Binary:
    """The GPU code in some files, wheels or folders. Nothing is read until it is asked for."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory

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
    ) -> Iterator[tuple[CodeObject, list[Kernel]]]:
        """Each object that has matching kernels, with those kernels. An object that fails becomes a problem."""
        # Not split at commas, which are part of C++ names.
        matches = None if name is None else name_matcher([name] if isinstance(name, str) else name)
        wanted = self.objects(target=target, kind=kind)
        for found, contents in self._inventory.contents(wanted, Detail(params=params, functions=functions)):
            kernels = contents.kernels if matches is None else [each for each in contents.kernels if matches(each.name)]
            if kernels:
                yield found, kernels

    @property
    def problems(self) -> list[Problem]:
        """Faults in any header, and in the payloads that have been decoded so far."""
        return self._inventory.problems()


def open(
    inputs: Inputs,
    *,
    search: bool = True,
    deep_search: bool = False,
    limits: Limits | None = None,
    jobs: int | None = None,
) -> Binary:
    """Open a file, a folder, the bytes of a file, or a list of those."""
    given = (
        inputs
        if isinstance(inputs, Iterable) and not isinstance(inputs, str | bytes | bytearray | memoryview)
        else [inputs]
    )
    options = Options(search, deep_search, limits or Limits())
    return Binary(Inventory([_normal(each) for each in given], options, jobs))


def _normal(given: object) -> str | bytes:
    if isinstance(given, bytes | bytearray | memoryview):
        return bytes(given)
    if isinstance(given, str | os.PathLike):
        return os.fsdecode(given)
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
