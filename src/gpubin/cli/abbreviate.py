"""Shortens long names so that they stay apart. Instances of one template often differ only far from their start."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise

from gpubin.cli import terminal

_SCOPES = re.compile(r"(?:(?:\w+|\(anonymous namespace\))::)*")
_WORD = re.compile(r"\w*")
_SHORTEST_HEAD = 10


def abbreviated(names: Iterable[str], room: int) -> dict[str, str]:
    """Each name in `room` cells. One that a plain cut would confuse with another shows the words that differ."""
    shown = {name: terminal.cut(name, room) for name in names}
    uses = Counter(shown.values())
    for name, forks in _forks(sorted(name for name, cut in shown.items() if uses[cut] > 1)):
        shown[name] = terminal.cut(_around(name, forks, room), room)
    return shown


def _forks(ordered: list[str]) -> Iterator[tuple[str, list[int]]]:
    """Each name with the places at which any other one first differs from it."""
    shared = [len(os.path.commonprefix(pair)) for pair in pairwise(ordered)]  # noqa: RUF071 - not paths
    for at, name in enumerate(ordered):
        forks = set()
        for side in (shared[at:], shared[:at][::-1]):
            least = len(name) + 1
            for length in side:
                if length < least:
                    forks.add(least := length)
        yield name, sorted(forks)


def _around(name: str, forks: list[int], room: int) -> str:
    """The start of the unqualified name and the word at each fork, as fully as they fit."""
    scopes = _SCOPES.match(name)
    start = scopes.end() if scopes else 0
    forks = [fork for fork in forks if fork >= start] or forks
    # The last forks part a name from those most like it, so the first ones go when room runs out.
    choices = [(forks, reach) for reach in (24, 12, 6)] + [(forks[at:], 6) for at in range(1, len(forks))]
    for kept, reach in choices:
        words = [_word_at(name, fork, reach) for fork in kept]
        if len(_joined(name, [(start, start + _SHORTEST_HEAD), *words])) <= room:
            break
    spans = [(start, start + _SHORTEST_HEAD), *words]
    # What room is left goes to the kernel's own name, and then to what follows the last fork.
    for index, end in ((0, _word_at(name, start, room)[1] + 1), (-1, len(name))):
        while spans[index][1] < end:
            longer = spans.copy()
            longer[index] = (spans[index][0], spans[index][1] + 1)
            if len(_joined(name, longer)) > room:
                break
            spans = longer
    return _joined(name, spans)


def _word_at(name: str, at: int, reach: int) -> tuple[int, int]:
    before, after = _WORD.match(name[max(at - reach // 2, 0) : at][::-1]), _WORD.match(name, at, at + reach)
    return at - (before.end() if before else 0), max(after.end() if after else at, at + 1)


def _joined(name: str, spans: list[tuple[int, int]]) -> str:
    text, done = "", 0
    for start, end in [*sorted(spans), (len(name), len(name))]:
        if start - done > 3:
            text, done = text + "...", start
        text, done = text + name[done:end], max(done, end)
    return text
