"""What can be given to be read, besides a path."""

from collections.abc import Iterator
from typing import BinaryIO, NamedTuple, TypeAlias

from gpubin.errors import InputError, ReadError, cause
from gpubin.inventory.paths import shown
from gpubin.io.source import CHUNK
from gpubin.model import Location


class Piped(NamedTuple):
    """A stream that can be read once."""

    file: BinaryIO


class Process(NamedTuple):
    pid: int


class Found(NamedTuple):
    """A file that the user did not name. It is read as it would be with the rest of its folder."""

    path: str
    inner_path: str


Given: TypeAlias = str | bytes | Piped | Process | Found
STANDARD_INPUT = "-"


def title(given: Given) -> str:
    """What messages and rows call an input that is not a path."""
    if isinstance(given, Found):
        return shown(given.path)
    if isinstance(given, Process):
        return f"process {given.pid}"
    return STANDARD_INPUT if isinstance(given, Piped) else "<bytes>"


def chunks(file: BinaryIO) -> Iterator[bytes]:
    is_empty = True
    try:
        while chunk := file.read(CHUNK):
            is_empty = False
            yield chunk
    except OSError as error:
        raise ReadError(Location(STANDARD_INPUT), f"cannot read: {cause(error)}") from None
    if is_empty:
        raise InputError("standard input is empty; did the command before the pipe fail?")
