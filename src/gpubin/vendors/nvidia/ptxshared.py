"""The static shared memory of PTX functions: their own variables, and those of the module and callees that they name.

What a function reaches is worked out once, however many call it. Sets of variables are the bits of an integer.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gpubin.io.limits import Meter
from gpubin.io.span import align_up

_WORDS_ONLY = re.sub(rb"[^\w$%\x80-\xff]", b" ", bytes(range(256)))
_SET_BIT = re.compile("1")
# What placing one variable is charged, in bytes of reading.
_PLACING = 4


class Block(NamedTuple):
    """The room that one variable takes."""

    size: int
    alignment: int


class Body(NamedTuple):
    name: bytes
    start: int
    end: int
    own: Sequence[Block]


class SharedMemory:
    def __init__(self, source: bytes, module: Mapping[bytes, Block], callees: Iterable[Body], meter: Meter) -> None:
        self._source, self._meter = source, meter
        # A variable of the module is like a function that has one variable and calls nothing.
        self._bodies = {name: Body(name, 0, 0, [block]) for name, block in module.items()}
        self._bodies |= {body.name: body for body in callees if body.name not in module}
        self._owners = [body for body in self._bodies.values() if body.own]
        self._bits = {body.name: bit for bit, body in enumerate(self._owners)}
        self._reached: dict[bytes, int] = {}
        self._ends: dict[tuple[int, int], int] = {}

    def size(self, function: Body) -> int:
        """Its own variables come first, then those that it names, and then the rest in the order of declaration."""
        end = self._place(0, function.own)
        if not self._owners:
            return end
        named = self._named_in(function)
        rest = 0
        for name in named:
            if name not in self._reached:
                self._explore(name)
            rest = self._union(rest, self._reached[name])
            end = self._place(end, self._bodies[name].own)
        rest &= ~self._owners_among([function.name, *named])
        if (end, rest) not in self._ends:
            self._meter.spend(rest.bit_length() // 8)
            owners = (self._owners[bit.start()] for bit in _SET_BIT.finditer(f"{rest:b}"[::-1]))
            self._ends[end, rest] = self._place(end, [block for owner in owners for block in owner.own])
        return self._ends[end, rest]

    def _place(self, end: int, blocks: Sequence[Block]) -> int:
        self._meter.spend(_PLACING * len(blocks))
        for block in blocks:
            end = align_up(end, block.alignment) + block.size
        return end

    def _named_in(self, body: Body) -> list[bytes]:
        words = dict.fromkeys(self._source[body.start : body.end].translate(_WORDS_ONLY).split())
        return [word for word in words if word in self._bodies and word != body.name]

    def _union(self, one: int, other: int) -> int:
        if not (one and other):
            return one or other
        self._meter.spend(max(one.bit_length(), other.bit_length()) // 64)
        return one | other

    def _owners_among(self, names: Iterable[bytes]) -> int:
        found = 0
        for name in names:
            if name in self._bits:
                found = self._union(found, 1 << self._bits[name])
        return found

    def _explore(self, root: bytes) -> None:
        """Gabow's search for strongly connected components, with a list as its stack, since calls can nest deeply."""
        named = {root: self._named_in(self._bodies[root])}
        unfinished, places, cycle_starts = [root], {root: 0}, [0]
        path = [(root, iter(named[root]))]
        while path:
            caller, callees = path[-1]
            callee = next((each for each in callees if each not in self._reached), None)
            if callee is None:
                path.pop()
                if cycle_starts[-1] == places[caller]:
                    start = cycle_starts.pop()
                    self._finish(unfinished[start:], named)
                    del unfinished[start:]
            elif callee in places:
                while cycle_starts[-1] > places[callee]:
                    cycle_starts.pop()
            else:
                places[callee], named[callee] = len(unfinished), self._named_in(self._bodies[callee])
                cycle_starts.append(len(unfinished))
                unfinished.append(callee)
                path.append((callee, iter(named[callee])))

    def _finish(self, component: list[bytes], named: Mapping[bytes, list[bytes]]) -> None:
        """Functions that call one another in a cycle all reach the same variables."""
        reached = self._owners_among(component)
        for name in component:
            for callee in named[name]:
                reached = self._union(reached, self._reached.get(callee, 0))
        self._meter.spend(reached.bit_length() // 8)
        self._reached.update(dict.fromkeys(component, reached))
