"""What `itertools` lacks."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

_T = TypeVar("_T")
_K = TypeVar("_K", bound=Hashable)


def grouped(items: Iterable[_T], key: Callable[[_T], _K]) -> dict[_K, list[_T]]:
    """Groups and their items keep the order in which they came."""
    return collected((key(item), item) for item in items)


def collected(pairs: Iterable[tuple[_K, _T]]) -> dict[_K, list[_T]]:
    """All the values of each key."""
    groups: dict[_K, list[_T]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups
