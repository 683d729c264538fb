"""What a vendor provides so that the code which its driver would compile can be compiled ahead of time."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from gpubin.model import Kind, Version
from gpubin.vendors.entry import Addition
from gpubin.vendors.listing import Tool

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
