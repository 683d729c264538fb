"""The places where a newly installed GCC or ROCm would be taken in preference to the one that a compile used.

There is no specification: this follows the paths that clang's driver tries. A place too many costs a needless compile.
"""

import glob
import os
from collections.abc import Iterator, Sequence

from gpubin.toolchain.transcript import Transcript

_IN_GCC = ("lib*/gcc*/*/*/crtbegin.o", "lib*/*-*-*/gcc/*/*/crtbegin.o", "include/c++/*", "*-*-*/include/c++/*")
# Red Hat installs later releases beside the system's, and Gentoo chooses among several in a file.
_IN_SYSTEM = ("opt/rh/*toolset-*/root/usr/lib*/gcc/*/*/crtbegin.o", "etc/env.d/gcc/*")
_IN_ROCM = (
    *("bin/.hipVersion", "share/hip/version", "../share/hip/version"),
    *("amdgcn/bitcode/ockl.bc", "lib*/amdgcn/bitcode/ockl.bc"),
)


def patterns(told: Transcript, words: Sequence[str]) -> list[str]:
    """As glob patterns. `words` are the arguments of the compiler and of its steps."""
    found = set(_shadowing_programs(told))
    if told.homes:
        systems = _values(words, "-isysroot", "--sysroot") or [os.sep]
        prefixes = [*systems, *(os.path.join(each, "usr") for each in systems), *map(os.path.dirname, told.homes)]
        found.update(_under(systems, _IN_SYSTEM))
        found.update(_under([*prefixes, *_values(words, "--gcc-toolchain", "-gcc-toolchain")], _IN_GCC))
    found.update(_under(told.rocm, _IN_ROCM))
    # After /opt/rocm, clang tries the /opt/rocm-VERSION with the highest number.
    found.update(f"{glob.escape(root)}-*" for root in told.rocm if root.endswith("/opt/rocm"))
    return sorted(found)


def _shadowing_programs(told: Transcript) -> Iterator[str]:
    """nvcc looks for gcc on a PATH of its own, which starts with its own folders."""
    if path := told.settings.get("PATH"):
        names = [glob.escape(step[0]) for step in told.steps if os.sep not in step[0]]
        yield from _under(path.split(os.pathsep), names)


def _under(folders: Sequence[str], tails: Sequence[str]) -> Iterator[str]:
    return (os.path.join(glob.escape(folder), tail) for folder in folders for tail in tails)


def _values(words: Sequence[str], *flags: str) -> list[str]:
    pairs = zip(words, [*words[1:], ""], strict=True)
    return [word.partition("=")[2] or after for word, after in pairs if word.partition("=")[0] in flags]
