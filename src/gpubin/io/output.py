"""The paths of outputs: what they may replace, and how a failure to write is reported."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator

from gpubin.errors import GpubinError, OutputError, UsageError, cause

StrPath = str | os.PathLike[str]
_UNSAFE = re.compile(r"[^A-Za-z0-9_.+=,@-]")


def path_list(given: StrPath | Iterable[StrPath]) -> list[str]:
    """An argument that may be one path or several."""
    return [os.fspath(path) for path in ([given] if isinstance(given, str | os.PathLike) else given)]


@contextlib.contextmanager
def writing(path: StrPath) -> Iterator[None]:
    """Report a failure of the file system as an error about the output `path`."""
    try:
        yield
    except OSError as error:
        raise OutputError(f"{os.fspath(path)}: cannot write: {cause(error)}") from None


def refuse_irregular(path: StrPath) -> None:
    # Renaming over a device such as /dev/null would replace it.
    if os.path.exists(path) and not os.path.isfile(path):
        raise OutputError(f"{os.fspath(path)}: cannot write: it exists and is not a regular file")


def refuse_inputs(path: StrPath, inputs: Iterable[StrPath | int]) -> None:
    """`inputs` are paths or descriptors. They are not gone through unless something is at `path`."""
    if os.path.exists(path) and any(same_file(path, given) for given in inputs):
        raise UsageError(f"{os.fspath(path)} is an input, and inputs are never changed")


def refuse_replacing(path: StrPath, kind: str, is_earlier: Callable[[str], bool], *, force: bool) -> None:
    """Let an output file take the place only of an empty file, or of one that `is_earlier` knows as a `kind`.

    `is_earlier` is asked only about a regular file. If it cannot read the file, that is a no.
    """
    name = os.fspath(path)
    refuse_irregular(name)
    if force or not os.path.lexists(name):
        return
    with contextlib.suppress(OSError, GpubinError):
        if os.path.isfile(name) and (not os.lstat(name).st_size or is_earlier(name)):
            return
    raise OutputError(f"{name} exists and is not an earlier {kind}; choose another name, or give --force")


def start_of(path: StrPath, size: int = 4096) -> bytes:
    with open(path, "rb") as file:
        return file.read(size)


def read_or_empty(path: StrPath, size: int = -1) -> bytes:
    try:
        return start_of(path, size)
    except OSError:
        return b""


def same_file(one: StrPath, other: StrPath | int) -> bool:
    try:
        return os.path.samefile(one, other)
    except OSError:
        return False


def is_within(path: str, root: str) -> bool:
    return os.path.join(path, "").startswith(os.path.join(root, ""))


def safe_name(name: str) -> str:
    """A name from an input, made fit to be part of a file name on any system."""
    return _UNSAFE.sub("_", name).strip(".-") or "_"
