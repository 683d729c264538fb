"""Ruling out a name without demangling it, which takes a hundred times as long.

Itanium mangling keeps every identifier as it was written. So a word in a glob is in the stored name too, unless it is
one that the demangler writes for a code. Specification: https://itanium-cxx-abi.github.io/cxx-abi/abi.html#mangling
"""

import re
from collections.abc import Iterable

from gpubin.model import Clues

_DEMANGLERS_OWN = """
void wchar_t bool unsigned signed char short __int long float double __float decimal half bfloat _Float _BitInt _Sat
_Accum _Fract nullptr_t complex imaginary auto decltype const volatile restrict union struct enum pixel vector
objc_object std allocator basic_string basic_iostream basic_istream basic_ostream char_traits anonymous namespace
operator new delete co_await sizeof alignof typeid const_cast dynamic_cast reinterpret_cast static_cast noexcept throw
requires template typename friend this true false ull string literal lambda unnamed block abi enable_if __uuidof offset
vtable VTT typeinfo covariant return thunk non virtual guard variable reference temporary initializer module
construction parameter object thread local wrapper routine initialization invocation function for transaction clone
inf nan fpT
"""
_WORD = re.compile(r"[A-Za-z_]{3,}")
# A floating-point constant is written in hexadecimal.
_DIGITS = re.compile(r"[a-fpxL]+")


def clues_in(globs: Iterable[str]) -> Clues:
    # Nothing is made of a character class, or of what follows one.
    words = (_WORD.findall(glob.partition("[")[0]) for glob in globs)
    return tuple(tuple(w for w in each if w not in _DEMANGLERS_OWN and not _DIGITS.fullmatch(w)) for each in words)


def may_match(clues: Clues, stored: str) -> bool:
    """Microsoft's mangling, which has a `?`, is never ruled out."""
    for words in clues:
        if all(map(stored.__contains__, words)):
            return True
    return "?" in stored
