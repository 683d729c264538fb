"""Whether clang's assembler may have read a file. It reports none that it reads, and ptxas has no way to read one."""

import contextlib
import re
from collections.abc import Sequence

from gpubin.parallel.program import run_program
from gpubin.toolchain import compilers
from gpubin.toolchain.headers import UncacheableError

_ACTION = re.compile(r"-emit-(?:obj|llvm|llvm-bc)|-S|-E")
_STATEMENT = re.compile(r"\b(?:asm|__asm|__asm__)\b[\w\s]*\(\s*")
_STRING = re.compile(r'(?s)(?:"((?:\\.|[^"\\])*)"|R"([^(]*)\((.*?)\)\2")\s*')
_ESCAPE = re.compile(r"\\(.)")
# The assembler's own macros can put the name of a directive together.
_DIRECTIVE = re.compile(r"(?i)\.(?:include|incbin|macro|irpc?)\b")


def check_reads_nothing(steps: Sequence[Sequence[str]], scratch: str) -> None:
    """Look at the `asm` statements after preprocessing, since macros can build them from any pieces."""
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
