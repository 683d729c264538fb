"""What a kind of code needs and gives when it lists one kernel's instructions."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from gpubin.model import Instruction


class Tool(NamedTuple):
    """An outside program, and the places besides PATH where it is installed."""

    name: str
    install: str
    """The command that installs it."""
    in_packages: tuple[str, ...] = ()
    """Globs for its folder, relative to site-packages."""
    in_toolkits: tuple[str, ...] = ()
    """Globs for its folder in a toolkit. One that starts with `$NAME` applies if that variable is set."""
    numbered: bool = False
    """Whether it is also installed as `NAME-22`."""
    refusal: str | None = None
    """A regular expression for the message with which it declines its input, although it exits with 0."""


Run: TypeAlias = Callable[[Tool, Sequence[str], memoryview], str]
"""Gives what a tool prints for these arguments followed by a file with these bytes."""


class Listing(NamedTuple):
    instructions: list[Instruction]
    comparable: list[str]
    """Their text without padding, and with whatever depends only on placement masked."""
    note: str | None = None
    """What the spill marks mean, or why there are none."""
