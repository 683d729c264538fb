"""Cutting long names so that what tells them apart stays."""

import os
import re
from collections.abc import Iterator
from itertools import pairwise

_WORD = re.compile(r"\w*")


def forks_of(ordered: list[str]) -> Iterator[tuple[str, list[int]]]:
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


def word_at(name: str, at: int, reach: int) -> tuple[int, int]:
    before, after = _WORD.match(name[max(at - reach // 2, 0) : at][::-1]), _WORD.match(name, at, at + reach)
    return at - (before.end() if before else 0), max(after.end() if after else at, at + 1)


def joined(name: str, spans: list[tuple[int, int]]) -> str:
    text, done = "", 0
    for start, end in [*sorted(spans), (len(name), len(name))]:
        if start - done > 3:
            text, done = text + "...", start
        text, done = text + name[done:end], max(done, end)
    return text
