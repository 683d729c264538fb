"""The parts of one file, as bytes and back. They come back with no byte of the file read, and no container built."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NoReturn

from msgspec import structs

from gpubin.inventory.memory.packing import Reducers, pack, unpack
from gpubin.inventory.objects import Container, PackedContainers, Part
from gpubin.io.source import Source
from gpubin.io.span import Span


def packed(tree: list[Part]) -> bytes:
    """Raises `KeyError` if some code lies in bytes that are no part's, and `RecursionError` for very deep folders."""
    numbers = {source: number for number, source in enumerate(sources(tree))}
    reducers: Reducers = {
        **{type(source): lambda source: (_source, (numbers[source], source.size)) for source in numbers},
        Span: lambda span: (Span, structs.astuple(span)),
        Container: lambda container: (Container, structs.astuple(structs.replace(container, objects=[]))),
        PackedContainers: lambda own: (_containers, (len(own), own.object_count, own.packed)),
    }

    def part_fields(part: Part) -> Any:
        own, object_count = part.containers, sum(len(one.entries) for one in part.containers)
        held = PackedContainers(len(own), object_count, pack(own, reducers), unpack) if own else own
        return Part, structs.astuple(structs.replace(part, containers=held, facts=None))

    return pack(tree, {**reducers, Part: part_fields})


def unpacked(data: bytes, file: Source, sources_again: Callable[[], list[Source]]) -> list[Part]:
    """`sources_again` is called if a member's bytes are needed after all."""

    @cache
    def source(number: int, size: int) -> Source:
        return _MemberSource(size, lambda: sources_again()[number]) if number else file

    makers: dict[str, Callable[..., object]] = {_source.__name__: source}
    makers[_containers.__name__] = partial(PackedContainers, unpack=partial(unpack, makers=makers))
    tree: list[Part] = unpack(data, makers)
    return tree


def sources(tree: list[Part]) -> list[Source]:
    """The file's own comes first, even for a folder, which has none."""
    own = tree[0].span.source if tree[0].span else Source()
    return list(dict.fromkeys([own, *(part.span.source for part in with_hidden(tree) if part.span)]))


def with_hidden(tree: list[Part]) -> Iterator[Part]:
    for part in tree:
        yield part
        for hidden in part.hidden:
            yield from with_hidden(hidden)


def _source(number: int, size: int) -> NoReturn:
    """Only its name is used. Like `_containers`, it marks where `unpacked` has something of its own to put."""
    raise NotImplementedError


def _containers(count: int, object_count: int, packed: bytes) -> NoReturn:
    raise NotImplementedError


class _MemberSource(Source):
    """The bytes of a member that had to be unpacked."""

    __slots__ = ("_real",)

    def __init__(self, size: int, real: Callable[[], Source]) -> None:
        super().__init__()
        self.size, self._real = size, real

    @property
    def can_be_reopened(self) -> bool:
        return self._real().can_be_reopened

    def __reduce__(self) -> tuple[object, ...]:
        return self._real().__reduce__()

    def make_ready(self) -> None:
        # A read gives the fault its place.
        with contextlib.suppress(OSError):
            self._real()

    def read(self, offset: int, size: int) -> bytes:
        return self._real().read(offset, size)
