"""Kernel names as people read and search for them."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache

from gpubin.inventory.select import glob_matcher
from gpubin.vendors.clues import clues_in, may_match

# One mangled name of 806 characters is known to expand to 12 MB.
_LONGEST = 16 << 10
_SURELY_SMALL = 256 << 10
_GCC_RUNTIME = ("__do_global_ctors__entry", "__do_global_dtors__entry")
# When every choice starts with one letter, `re` skips to the next of those, which is twice as quick.
_REFERENCE = re.compile(r"S[0-9A-Z]*+_?|T[0-9A-Z]*+_?|Dp|sp")


@lru_cache(maxsize=1 << 14)
def demangle(name: str) -> str:
    """The C++ spelling of a name, or the name itself if it has none."""
    return _demangle_all([name])[name]


def _demangle_all(names: Iterable[str]) -> dict[str, str]:
    spellings, wild = {name: name for name in names}, []
    with suppress(ImportError):
        for name in [name for name in spellings if name.startswith(("_Z", "?")) and len(name) <= _LONGEST]:
            import pycxxfilt

            if _is_tame(name):
                with suppress(ValueError):
                    spellings[name] = _shortened(pycxxfilt.demangle(name)) or name
            else:
                wild.append(name)
        if wild:
            from gpubin.inventory import demangler

            for name, readable in zip(wild, demangler.demangle_all(wild, _LONGEST + 1), strict=True):
                spellings[name] = _shortened(readable) or name
    return spellings


def _shortened(readable: str | None) -> str | None:
    return readable[:_LONGEST] + "..." if readable and len(readable) > _LONGEST else readable


def _is_tame(name: str) -> bool:
    """Whether the name stays small: a back-reference repeats at most all that came before its first use."""
    size = len(name)
    for reference, uses in Counter(_REFERENCE.findall(name)).items():
        if reference[-1] in "_p" and (size := size * (uses + 1)) >= _SURELY_SMALL:
            return False
    return name[0] != "?"


_MODULE_PREFIX = re.compile(r"__nv_static_(\d{1,4})_")


def _without_module(name: str) -> str:
    """With relocatable code, nvcc puts the module's id, with its length, before each private name."""
    prefix = _MODULE_PREFIX.match(name)
    rest = name[prefix.end() + int(prefix[1]) :] if prefix else ""
    return rest[1:] if rest.startswith("_") and len(rest) > 1 else name


_BRACKET = re.compile(r"operator\s*(?:<=>|<<=?|>>=?|<=?|>=?|->\*?|\(\))|->|[<>()]")


@lru_cache(maxsize=1 << 14)
def template_name(name: str) -> str:
    """The demangled name without return type, template arguments or parameters, so instantiations fold together."""
    name = _without_module(name)
    readable = demangle(name)
    if readable == name:
        return name
    readable = readable.replace("(anonymous namespace)", "{anonymous}")
    kept, open_brackets, position = [], list[str](), 0
    for token in _BRACKET.finditer(readable):
        bracket = token[0]
        if bracket == "(" or (bracket == "<" and (not open_brackets or open_brackets[-1] == "<")):
            if not open_brackets:
                kept.append(readable[position : token.start()])
            open_brackets.append(bracket)
        elif open_brackets and bracket == (")" if open_brackets[-1] == "(" else ">"):
            open_brackets.pop()
            position = token.end()
    if not open_brackets:
        kept.append(readable[position:])
    words = [word for word in "".join(kept).split(" [clone")[0].split() if word != "const"]
    return words[-1] if words else name


def readable_name(name: str) -> str:
    """Demangled, and without the return type that every kernel shares."""
    return demangle(name).removeprefix("void ")


def readable_names(names: Iterable[str]) -> dict[str, str]:
    """The `readable_name` of each. Those that need the helper process go to it together, and none is cached."""
    return {name: readable.removeprefix("void ") for name, readable in _demangle_all(names).items()}


def is_boilerplate(name: str) -> bool:
    """Whether it tells people nothing: CUB adds one kernel to every file, and GCC's runtime has its own."""
    return "11EmptyKernel" in name or "EmptyKernel@" in name or name.startswith(_GCC_RUNTIME)


def name_matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    """Matches a kernel by its stored name, its demangled name, or that without its brackets."""
    exact = set(patterns)
    matches, clues = glob_matcher(exact), clues_in(exact)

    @lru_cache(maxsize=1 << 16)
    def matches_name(name: str) -> bool:
        if not may_match(clues, name):
            return False
        if matches(name):
            return True
        readable = demangle(name)
        if readable == name:
            return False
        # Brackets in a pasted signature are not meant as a character class.
        spellings = (readable, readable.removeprefix("void "), readable.removeprefix("void ").rpartition("(")[0])
        return readable in exact or any(map(matches, spellings)) or matches(template_name(name))

    return matches_name


# What differs from build to build of one source: hashes of the file and its flags, and CUB's list of targets.
_HASHED_SCOPE = re.compile(r"_GLOBAL__N_|_INTERNAL_|__nv_static_|\.(?:intern|static)\.|__intern__|(?:CUB|THRUST)_\d")
_SCOPE = re.compile(r"\b(_INTERNAL|CUB|THRUST)_[0-9a-f]\w*+(?=::)")
_HASH = re.compile(
    r"(?:(?<!\d)\d++)?(_GLOBAL__N_|_INTERNAL|__nv_static_\d+_)_?[0-9a-f]{8}|(_c(?:u|pp|c))_[0-9a-f]{8}(?:_\d+(?=[_\W]|$))?"
    r"|(?:\.(?:intern|static)\.|__intern__)[0-9a-f]+"
)


@lru_cache(maxsize=1 << 16)
def stable_name(name: str) -> str:
    """A key that is the same for one kernel in any two builds."""
    name = _without_module(name)
    if not _HASHED_SCOPE.search(name):
        return name
    # Demangling drops the whole of an anonymous namespace's name, and the length in front of each scope.
    return _HASH.sub(r"\1\2", _SCOPE.sub(r"\1", demangle(name)))
