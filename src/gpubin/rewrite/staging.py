"""A copy of a file or folder under a temporary name, to be checked before it takes its own."""

import contextlib
import os
import re
import shlex
import shutil
import stat
from collections.abc import Collection, Iterator

from gpubin.errors import OutputError, UsageError
from gpubin.io.atomic import LEFTOVER
from gpubin.io.output import StrPath, is_within, same_file
from gpubin.rewrite import files

_LARGEST_SCRIPT = 1 << 20
# What older Linux kernels read of a `#!` line.
_LONGEST_SHEBANG = 127


def destination(source: str, output: StrPath, name: str | None = None) -> str:
    path = os.fspath(output)
    if path == "-":
        raise UsageError("the result cannot go to standard output; give -o a path, or ./- for a file of that name")
    if os.path.isdir(path) or path.endswith(("/", os.sep)):
        path = os.path.join(path, name or os.path.basename(os.path.abspath(source)))
    if same_file(source, path):
        raise UsageError(f"{path} is the input, and inputs are never changed without --in-place; choose another -o")
    if is_within(os.path.realpath(path), os.path.realpath(source)):
        raise UsageError(f"{path} is inside the input, and inputs are never changed; choose another -o")
    if os.path.exists(path) and not (os.path.isfile(path) and os.path.isfile(source)):
        raise OutputError(f"{path} already exists, and only a file is ever replaced")
    return path


def nesting_warning(source: str, output: StrPath, path: str) -> Iterator[str]:
    """The same command, run twice, makes `out` and then `out/in`."""
    folder = os.fspath(output)
    if os.path.isdir(source) and os.path.isdir(folder) and set(os.listdir(folder)) & set(os.listdir(source)):
        yield f"{folder} already exists, so the result is in {path}; the rest of {folder} is as it was"


def remove(temporary: str) -> None:
    if os.path.isdir(temporary):
        for folder, _, _ in os.walk(temporary):
            with contextlib.suppress(OSError):
                os.chmod(folder, 0o700)
        shutil.rmtree(temporary, ignore_errors=True)
    elif os.path.lexists(temporary):
        os.unlink(temporary)


def copy_tree(source: str, target: str, left_out: Collection[str]) -> list[tuple[str, str]]:
    """Returns each folder and its copy, innermost first. They get their modes last, since one may be read-only."""
    pending, folders = [(source, target)], []
    linked: dict[tuple[int, int], str] = {}
    while pending:
        old, new = pending.pop()
        status = os.lstat(old)
        identity = (status.st_dev, status.st_ino)
        if old in left_out or LEFTOVER.fullmatch(os.path.basename(old)):
            continue
        if stat.S_ISLNK(status.st_mode):
            os.symlink(_link_in_copy(old, source), new)
            files.copy_attributes(old, new)
        elif stat.S_ISDIR(status.st_mode):
            os.mkdir(new, 0o700)
            folders.append((old, new))
            pending += [(os.path.join(old, name), os.path.join(new, name)) for name in os.listdir(old)]
        elif identity in linked:
            os.link(linked[identity], new)
        elif stat.S_ISREG(status.st_mode):
            files.copy(old, new)
            if status.st_nlink > 1:
                linked[identity] = new
    return folders[::-1]


def _link_in_copy(link: str, source: str) -> str:
    """A link into the input leads into the copy. Any other leads where it did, wherever the copy is."""
    target = os.readlink(link)
    folder, name = os.path.split(target)
    real = os.path.normpath(os.path.join(os.path.realpath(os.path.join(os.path.dirname(link), folder)), name))
    from_top = os.path.normpath(os.path.join(os.path.relpath(os.path.dirname(link), source), target))
    if not os.path.isabs(target) and from_top.split(os.sep)[0] != os.pardir:
        return target
    if is_within(real, source):
        return os.path.relpath(real, os.path.dirname(link))
    return target if os.path.isabs(target) else real


def moved_scripts(copy: str, source: str, path: str) -> Iterator[tuple[str, bytes, bytes]]:
    """The old and new text of the scripts of each environment in the copy that name the original, as `bin/pip` does."""
    spellings = sorted({os.path.abspath(source), os.path.realpath(source)}, key=len, reverse=True)
    old = re.compile(rb"(?<![\w./-])(?:%b)(?=[/\"'\s]|$)" % b"|".join(re.escape(os.fsencode(s)) for s in spellings))
    new = os.fsencode(os.path.abspath(path))
    for folder, inner, names in os.walk(copy):
        scripts = os.path.join(folder, "bin")
        if ("pyvenv.cfg" in names or "conda-meta" in inner) and "bin" in inner and not os.path.islink(scripts):
            for entry in list(os.scandir(scripts)):
                if entry.is_file(follow_symlinks=False) and entry.stat().st_size <= _LARGEST_SCRIPT:
                    with open(entry.path, "rb") as file:
                        text = file.read()
                    if b"\0" not in text and old.search(text):
                        yield entry.path, text, _moved(text, old, new)


def _moved(text: bytes, old: re.Pattern[bytes], new: bytes) -> bytes:
    def replaced(part: bytes) -> bytes:
        return old.sub(lambda _: new, part)

    first, _, rest = text.partition(b"\n")
    is_python = first.startswith(b"#!") and b"python" in first and old.search(first)
    if is_python and (b" " in new or len(replaced(first)) > _LONGEST_SHEBANG):
        # The kernel cannot start such a line. This is a command to a shell, and a string to Python.
        words = shlex.join(os.fsdecode(replaced(word)) for word in first[2:].split())
        return b"#!/bin/sh\n'''exec' %b \"$0\" \"$@\"\n' '''\n%b" % (os.fsencode(words), replaced(rest))
    if b" " in new:
        # `activate` quotes its folder only if the old name needed that.
        bare = re.compile(rb"(?m)(VIRTUAL_ENV[= ])(%b[^\s\"']*)$" % old.pattern)
        text = bare.sub(rb'\1"\2"', text)
    return replaced(text)
