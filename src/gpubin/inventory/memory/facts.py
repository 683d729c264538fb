"""What follows from the bytes of a part, kept with its file for as long as that stays the same.

`about` has all else that a fact follows from, as plain values. A part has one fact of each kind, so a new one
replaces the last. With no cache, nothing is kept.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from gpubin.inventory.objects import Part

T = TypeVar("T")


def recall(part: Part, kind: str, about: object = None) -> Any:
    """None if there is no such fact."""
    known = (facts := part.root.facts) and facts.get(_key(part, kind))
    if not known or known[0] != about:
        return None
    from gpubin.inventory.memory.packing import unpack

    return unpack(known[1])


def keep(part: Part, kind: str, value: object, about: object = None) -> None:
    if (facts := part.root.facts) is not None:
        from gpubin.inventory.memory.packing import pack

        facts[_key(part, kind)] = about, pack(value)


def remembered(part: Part, kind: str, learn: Callable[[], T], about: object = None) -> T:
    """`learn` must raise if it cannot read, since that may go better the next time."""
    if (known := recall(part, kind, about)) is None:
        keep(part, kind, known := [learn()], about)
    return cast(T, known[0])


def _key(part: Part, kind: str) -> Hashable:
    return (_key(part.parent, kind), part.position, part.location.member) if part.parent else kind
