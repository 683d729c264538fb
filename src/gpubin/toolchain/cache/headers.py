"""The places where a new file would change what a compile includes.

A compiler lists the headers that it read, but not where it looked first. That is worked out here from its search path
and the text of those headers. A place too many costs a needless compile; one too few would give a stale result.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpubin.io.output import start_of
from gpubin.parallel.program import run_program
from gpubin.toolchain import compilers
from gpubin.toolchain.compilers import Transcript
from gpubin.toolchain.plan import absolute

_COMMENT_OR_STRING = re.compile(r"""(?s)//[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])')""")
_INCLUDE = re.compile(r'#[ \t]*(?:include_next|include|import|embed)\b[ \t]*(?:"([^"\n]+)"|(<))?')
_UNSTEADY = re.compile(r"__(?:DATE|TIME|TIMESTAMP)__\b|__has_embed\s*\(")
_CONDITION = re.compile(r"(?m)^[ \t]*#[ \t]*(?:if|elif|define[ \t]+(\w+)(?:\(([^)]*)\))?)(.*)")
_CALL = re.compile(r'\b(\w+)\s*\(\s*(?=(?:"([^"]+)"|<([^>]+)>|(\w+)))')
_ACTION = re.compile(r"-emit-(?:obj|llvm|llvm-bc)|-S|-E")
_STATEMENT = re.compile(r"\b(?:asm|__asm|__asm__)\b[\w\s]*\(\s*")
_STRING = re.compile(r'(?s)(?:"((?:\\.|[^"\\])*)"|R"([^(]*)\((.*?)\)\2")\s*')
_ESCAPE = re.compile(r"\\(.)")
# The assembler's own macros can put the name of a directive together.
_DIRECTIVE = re.compile(r"(?i)\.(?:include|incbin|macro|irpc?)\b")


class UncacheableError(Exception):
    """The result of a compile depends on something that cannot be checked later. The message says what."""


class Call(NamedTuple):
    """`NAME(ARGUMENT` in a condition or a definition, which may turn out to be a test for a header."""

    name: str
    header: str | None
    """None when the argument is itself a macro."""
    forwarded_by: str | None
    """The macro being defined, if the argument is one of its parameters."""


class Directives(NamedTuple):
    """What one file asks of the preprocessor."""

    quoted: set[str]
    computed: bool
    """Whether it includes a file that a macro names."""
    calls: set[Call]
    unsteady: str | None


def read_input(path: str, size: int = -1) -> bytes:
    try:
        return start_of(path, size)
    except OSError:
        raise UncacheableError(f"{path} cannot be read") from None


def directives_in(text: str) -> Directives:
    text = _COMMENT_OR_STRING.sub(lambda match: match[1] or " ", re.sub(r"\\\r?\n", "", text))
    includes = _INCLUDE.findall(text)
    calls = set()
    for macro, parameters, body in _CONDITION.findall(text):
        for name, quoted, angled, word in _CALL.findall(body):
            forwarded = word and word in re.findall(r"\w+", parameters.replace("...", "__VA_ARGS__"))
            calls.add(Call(name, quoted or angled or None, macro if forwarded else None))
    unsteady = _UNSTEADY.search(text)
    quoted_names = {name for name, _ in includes if name}
    return Directives(quoted_names, ("", "") in includes, calls, unsteady[0].rstrip("( ") if unsteady else None)


def places(read: Sequence[str], directives: Mapping[str, Directives], told: Transcript) -> set[str]:
    """Every path whose coming or going would change the compile. `directives` also covers the command line, as `""`."""
    for path, asked in directives.items():
        if asked.unsteady:
            raise UncacheableError(f"{path or 'a flag'} uses {asked.unsteady}")
    # Compilers spell one file in several ways, such as /usr/lib/gcc/../../include and /usr/include.
    known = set(map(absolute, read))
    folders = [(folder, os.path.realpath(folder)) for folder in told.search]
    roots = {os.path.join(root, "") for pair in folders for root in pair}
    names = {path[len(root) :] for path in {*read, *known} for root in roots if path.startswith(root)}

    def searched(name: str) -> list[str]:
        # Up to the last match rather than the first, for #include_next.
        hits = [index for index, (_, real) in enumerate(folders) if _is_among(os.path.join(real, name), known)]
        return [os.path.join(folder, name) for folder in (*told.search[: hits[-1] + 1], *told.unplaced)] if hits else []

    found = {path for name in names for path in searched(name)}
    for path, asked in directives.items():
        for name in asked.quoted | (names if asked.computed else set()):
            beside = os.path.join(os.path.dirname(path), name)
            if os.path.isfile(beside):
                found.add(beside)
            # A name that matches nothing read was in a branch that the preprocessor skipped.
            elif further := searched(name):
                found.update([beside, *further])
    # A test written in one file's macro looks beside the file that expands it.
    for path, name in _tested(directives):
        homes = {os.path.dirname(each) for each in (path, *read[:1])}
        found.update(os.path.join(folder, name) for folder in (*homes, *told.search, *told.unplaced))
    return found


def _is_among(path: str, known: set[str]) -> bool:
    return path in known or (os.path.isfile(path) and (absolute(path) in known or os.path.realpath(path) in known))


def _tested(directives: Mapping[str, Directives]) -> Iterator[tuple[str, str]]:
    """Each file and a header that it asks about, through `__has_include` or a macro around it."""
    calls = [(path, call) for path, asked in directives.items() for call in asked.calls]
    testers, more = set[str](), {"__has_include", "__has_include_next"}
    while more:
        testers |= more
        more = {call.forwarded_by for _, call in calls if call.forwarded_by and call.name in more} - testers
    for path, call in calls:
        if call.name in testers and call.header:
            yield path, call.header
        elif call.name in testers and not call.forwarded_by:
            raise UncacheableError(f"{path or 'a flag'} gives {call.name} a macro, not a file name")


def check_assembler_reads_nothing(steps: Sequence[Sequence[str]], scratch: str) -> None:
    """clang's assembler reports no file that it reads, and ptxas has no way to read one.

    So look at the `asm` statements, after preprocessing, since macros can build them from any pieces.
    """
    compiles = [step for step in steps if "-cc1" in step and step[-3:-1] == ["-x", "hip"]]
    if not compiles:
        raise UncacheableError("the compiler did not say how it preprocessed the source")
    for step in compiles:
        text = _preprocessed(step, scratch)
        for statement in _STATEMENT.finditer(text):
            if found := _DIRECTIVE.search(_assembly(text, statement.end())):
                raise UncacheableError(f"an asm statement uses {found[0]}")


def _preprocessed(step: Sequence[str], scratch: str) -> str:
    """The compile's own step has every argument that the driver and any wrapper gave it."""
    command = [*(word for word in step if not _ACTION.fullmatch(word)), "-E", "-P", "-o", "-"]
    with contextlib.suppress(OSError):
        status, text, _ = run_program(command, env=compilers.environment(scratch))
        if not status:
            return text
    raise UncacheableError(f"{step[0]} cannot preprocess the source by itself")


def _assembly(text: str, position: int) -> str:
    """The strings that start here, joined."""
    pieces = []
    while string := _STRING.match(text, position):
        pieces.append(string[3] or _ESCAPE.sub(_unescaped, string[1] or ""))
        position = string.end()
    if not text.startswith((":", ")"), position):
        raise UncacheableError("the text of an asm statement is computed")
    return "".join(pieces)


def _unescaped(escape: re.Match[str]) -> str:
    if escape[1] not in "abfnrtv\\\"'?":
        raise UncacheableError(f"an asm statement spells a character with {escape[0]}")
    return " "
