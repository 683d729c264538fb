"""What a vendor provides so that its own programs can list a kernel's instructions, or compile code ahead of time."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from gpubin.model import Instruction, Kind, Version
from gpubin.vendors.entry import Addition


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


Obstacle: TypeAlias = Literal["bare", "searched", "host", "archive"]
"""Why a container cannot take more code: there is none, it was found by search, or its file or archive cannot grow."""


class Order(NamedTuple):
    """What a compiler must be able to do."""

    version: str | None
    """Of the language that it reads."""
    target: str
    level: int | None
    """The oldest driver that must load the result, if one is known."""


class Release(NamedTuple):
    version: Version
    targets: frozenset[str]
    level: int
    """The oldest driver that loads what it writes."""
    banner: str


class Precompiler(NamedTuple):
    tool: Tool
    reads: Kind
    writes: Kind
    target: Callable[[str, str, Sequence[str]], str]
    """What to build, given the source's target, the GPU, and the targets of machine code that it must win over."""
    identify: Callable[[Callable[[str], str]], Release | None]
    """Given a way to see what a program prints for a flag. None if it is not this tool."""
    objection: Callable[[Release, Order], str | None]
    """Why a release will not do, as a clause that follows its name."""
    package: Callable[[Order], str | None]
    """A requirement for pip that brings a release which will do. None if no known release does."""
    arguments: Callable[[str | None, str], list[str] | str]
    """For the stored options and a target: the flags that turn the file `in` into `out`, or why there are none."""
    failure: Callable[[str, bool], str | None]
    """Given the tool's messages and whether it reported success: why the result is of no use."""
    addition: Callable[[bytes, str, str], Addition]
    """The result as its container takes it, given its target and the codec of its source."""
