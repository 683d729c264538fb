"""One row of a diff."""

from typing import Any

from msgspec import Struct


class Change(Struct, frozen=True, kw_only=True):
    change: str
    library: str | None = None
    target: str | None = None
    name: str | None = None
    old: Any = None
    new: Any = None
    regressions: tuple[str, ...] = ()
    """The kinds of regression that this is, by their `fail_on` names."""
    losses: tuple[dict[str, Any], ...] = ()
    """For a lost GPU: each `library`, with the `count` of kernels that stop loading and the first few `kernels`."""
    undecided: tuple[str, ...] = ()
    """The kinds of regression that it may be, as far as the bytes tell."""


Weighed = tuple[Change, float]
"""With the size of its worst regression."""
