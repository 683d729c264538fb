"""The files that a compile reads because an argument names them.

The steps that a compiler reports hold every argument in its final form, so any word there that names a file counts.
No compiler reports the options files that it expanded on the way, so those are followed here.
"""

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpubin.toolchain import compilers
from gpubin.toolchain.cache.headers import UncacheableError, read_input
from gpubin.toolchain.compilers import Transcript
from gpubin.toolchain.plan import absolute

# What follows these is no input, though a file in the working folder may have that name.
_LABELS = ("-main-file-name", "--orig_src_file_name", "-MT", "-x", "-o", "-D", "-U", "-flavor", "-mrelocation-model")
_OPTIONS_FILE = re.compile(r"(?:\w+=)?(?:-optf|--options-file)(?:=(.*))?")
_LINKER = re.compile(r"(?:ld\.)?lld(?:-\d+)?|ld|nvlink")
_LINKER_SEARCH = re.compile(r"-[lL].*|--library(?:-path)?(?:=.*)?")
# A thin archive, a linker script, a gcc specs file and an overlay of the file system.
_LEADS_ON = re.compile(rb"\A!<thin>|\bINCLUDE\s|\b(?:INPUT|GROUP|STARTUP)\s*\(|(?m:^%include)|external-contents")


class Named(NamedTuple):
    files: list[str]
    places: list[str]
    """Where else an options file may be looked for, and the relative names by which nested ones were found."""
    words: list[str]
    """Every argument, including those in options files."""


def named_files(command: Sequence[str], told: Transcript, hidden: Sequence[Sequence[str]]) -> Named:
    """`hidden` holds the arguments that reach the compiler by other ways: through variables and wrappers."""
    for step in told.steps:
        _check_step(step, through_shell=bool(told.settings))
    lines = [command[1:], *(step[1:] for step in told.steps)]
    options: dict[str, None] = {}
    places: list[str] = []
    pending = [(path, "") for path in told.configs]
    pending += [(name, "") for line in (*lines, *hidden) for name in _options_files(line)]
    while pending:
        name, folder = pending.pop()
        # A name is relative to the working folder for some programs, and to the file that holds it for others.
        candidates = dict.fromkeys([name, os.path.join(folder, name)])
        found = list(filter(os.path.isfile, candidates))
        if not found:
            raise UncacheableError(f"the options file {name} cannot be found")
        places += [path for path in candidates if path not in found]
        for path in found:
            # A file that names itself as ./NAME would otherwise gain a new spelling on each turn.
            path = absolute(path) if folder else path
            if path not in options:
                options[path] = None
                lines.append(line := _words_in(path))
                pending += [(inner, os.path.dirname(path) or os.curdir) for inner in _options_files(line, nested=True)]
        places += [name] if name in found and not os.path.isabs(name) else []
    files = dict.fromkeys(path for line in lines for path in _paths(line) if os.path.isfile(path))
    words = [word for line in (*lines, *hidden) for word in line]
    return Named([*options, *(path for path in files if path not in options)], places, words)


def check_self_contained(path: str) -> None:
    """Refuse a file that sends its reader on to files that nothing lists."""
    data = read_input(path, 1 << 20)
    if (b"\0" not in data or data.startswith(b"!<thin>")) and _LEADS_ON.search(data):
        raise UncacheableError(f"{path} names further files")


def script_arguments(text: str) -> list[str]:
    """The words of a wrapper, including those that it keeps in a quoted list. `text` starts with its interpreter."""
    found = []
    for word in compilers.shell_words(text.replace("\\\n", " ")):
        found += [word] if os.path.isfile(word.removeprefix("@")) else word.split()
    if re.search(r"sh\b", text.partition("\n")[0]):
        return found
    # In Perl and Python, @ also starts an array or a decorator.
    return [word for word in found if not word.startswith("@") or os.path.isfile(word[1:])]


def _check_step(step: Sequence[str], *, through_shell: bool) -> None:
    linker = _LINKER.fullmatch(os.path.basename(step[0]))
    for word in step[1:]:
        if linker and _LINKER_SEARCH.fullmatch(word):
            raise UncacheableError(f"the linker searches for files, since it is given {word}")
        if through_shell and re.search(r"`|\$[\w({]", word):
            raise UncacheableError(f"nvcc lets a shell expand {word}")


def _options_files(line: Sequence[str], *, nested: bool = False) -> Iterator[str]:
    for before, word, after in zip(["", *line], line, [*line[1:], ""], strict=False):
        if word.startswith("@") and before not in _LABELS:
            yield word[1:]
        # What is passed on to another program shows again, whole, in that program's step.
        elif (match := _OPTIONS_FILE.fullmatch(word)) and not before.startswith("-X"):
            yield from filter(None, (name.strip('"') for name in (match[1] or after).split(",")))
        elif nested and word.partition("=")[0] == "--config":
            name = word.partition("=")[2] or after
            if not os.path.dirname(name):
                raise UncacheableError(f"clang searches for the configuration file {name}")
            yield name


def _paths(line: Sequence[str]) -> Iterator[str]:
    """Each part of an argument that could be a file's name."""
    for before, word in zip(["", *line], line, strict=False):
        if before in _LABELS or word.startswith("-D"):
            continue
        yield from (word, word.removeprefix("-T"), *word.split(",")[1:])
        while "=" in word:
            word = word.partition("=")[2]
            yield from (word, *word.split(","))


def _words_in(path: str) -> list[str]:
    text = re.sub(r"(?m)^\s*#.*|\\\r?\n", "", read_input(path).decode("utf-8-sig", "surrogateescape"))
    if "\0" in text:
        raise UncacheableError(f"the options file {path} is not plain text")
    folder = os.path.dirname(os.path.abspath(path))
    return [word.replace("<CFGDIR>", folder + os.sep) for word in compilers.shell_words(text)]
