"""Conditions on a kernel's numbers, such as `spills>0 and tensor>0`. They are parsed, and never run as code."""

import re
from collections.abc import Callable
from operator import eq, ge, gt, le, lt, ne
from typing import NoReturn, TypeAlias

from gpubin.deferred import difflib
from gpubin.errors import UsageError
from gpubin.fields import KERNEL_FIELDS, NUMBERS
from gpubin.io.units import counted, parse_size
from gpubin.model import Kernel

_Test: TypeAlias = Callable[[Kernel], bool | None]
"""None when the answer depends on a value that is unknown."""

_TOKEN = re.compile(r"[<>=!]=?|[\w.%]+|\S")
_PLAIN_NUMBER = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})(%?)")
_COMPARISONS = {"<": lt, "<=": le, ">": gt, ">=": ge, "=": eq, "==": eq, "!=": ne}
_DEEPEST = 32


class Condition:
    """A parsed expression. It counts the kernels that it could not judge."""

    def __init__(self, written: str) -> None:
        self._written = written
        self._tokens: list[str] = _TOKEN.findall(written)[::-1]
        self._undecided = 0
        self._unknown: set[str] = set()
        self.fields: list[str] = []
        self._test = self._either(0)
        if self._tokens:
            self._fail("`and` or `or`", self._take())

    def matches(self, kernel: Kernel) -> bool:
        answer = self._test(kernel)
        if answer is None:
            self._undecided += 1
            self._unknown.update(name for name in self.fields if NUMBERS[name](kernel) is None)
        return bool(answer)

    def notes(self) -> list[str]:
        if not self._undecided:
            return []
        unknown = " or ".join(sorted(self._unknown))
        return [f"left out {counted(self._undecided, 'kernel')} whose value of {unknown} is unknown"]

    def _take(self) -> str:
        return self._tokens.pop() if self._tokens else ""

    def _takes(self, word: str) -> bool:
        return bool(self._tokens and self._tokens[-1].lower() == word and self._take())

    def _fail(self, expected: str, found: str, advice: str = "write it like 'spills>0 and tensor>0'") -> NoReturn:
        instead = f"found {found!r}" if found else "it ends"
        raise UsageError(f"in the condition {self._written!r}: expected {expected}, but {instead}; {advice}")

    def _either(self, depth: int) -> _Test:
        return self._joined("or", lambda: self._joined("and", lambda: self._term(depth)))

    def _joined(self, word: str, parse: Callable[[], _Test]) -> _Test:
        tests, decisive = [parse()], word == "or"
        while self._takes(word):
            tests.append(parse())

        def joined(kernel: Kernel) -> bool | None:
            answers = [test(kernel) for test in tests]
            return decisive if decisive in answers else None if None in answers else not decisive

        return joined if len(tests) > 1 else tests[0]

    def _term(self, depth: int) -> _Test:
        if depth < _DEEPEST and self._takes("("):
            inner = self._either(depth + 1)
            if not self._takes(")"):
                self._fail("`)`", self._take())
            return inner
        name = self._field()
        if (sign := self._take()) not in _COMPARISONS:
            self._fail(f"one of {' '.join(_COMPARISONS)} after {name}", sign)
        read, compare, bound = NUMBERS[name], _COMPARISONS[sign], self._number(name)
        return lambda kernel: None if (value := read(kernel)) is None else compare(value, bound)

    def _field(self) -> str:
        name = self._take().removeprefix("mix.")
        if name not in NUMBERS:
            close = [each for each in NUMBERS if name and each.startswith(name)]
            close = close or difflib.get_close_matches(name, NUMBERS, 1)
            advice = f"did you mean {' or '.join(close)}?" if close else f"the fields are {', '.join(NUMBERS)}"
            self._fail("a numeric field", name, advice)
        if name not in self.fields:
            self.fields.append(name)
        return name

    def _number(self, name: str) -> float:
        written = self._take()
        plain = _PLAIN_NUMBER.fullmatch(written)
        if name in KERNEL_FIELDS and KERNEL_FIELDS[name].type is float:
            if plain is None or (share := float(plain[1]) / (100 if plain[2] else 1)) > 1:
                self._fail("a share from 0 to 1", written, "write it like 0.5 or 50%")
            return share
        if plain and not plain[2]:
            return float(plain[1])
        try:
            return parse_size(written)
        except UsageError:
            self._fail("a number", written, "write it like 64 or 48KiB")
