"""`d4r-kernels.txt`: rows of `NAME HASH` that d4r's loader reads, under comments that only gpubin reads.

There is no specification. The format follows the source of d4r: https://github.com/countervolts/d4r
"""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gpubin.errors import InputError, cause
from gpubin.io.output import start_of
from gpubin.io.span import saved_text

NAME = "d4r-kernels.txt"
VERSION = 1
# The loader reads names of up to 127 bytes, and lines of up to 511. It would take the rest of a longer one for a row.
LOADABLE_NAME = re.compile(r"[!\"$-~][!-~]{0,126}")
_LONGEST_LIBRARY_NAME = 200
_ROW = re.compile(r"(\S+)\s+(?:0x)?([0-9a-fA-F]{1,16})")
_VERSION = re.compile(r"#\s*gpubin-manifest\s+version\s+(\d{1,9})")
_REPLACEMENT = re.compile(r"#\s*replacement\s+(\S+)\.hsaco\s+sha256\s+([0-9a-f]{64})")


class ManifestFile(NamedTuple):
    hashes: dict[str, set[str]]
    replacements: dict[str, str]
    """SHA-256 by name. d4r's own tool records none."""


def render(
    hashes: Mapping[str, Iterable[str]], libraries: Iterable[tuple[str, str]], replacements: Mapping[str, str]
) -> bytes:
    lines = [
        f"# gpubin-manifest version {VERSION}",
        "# Each row is a kernel, and the FNV-1a 64 hash of a PTX module that it may replace.",
    ]
    for name, digest in sorted(set(libraries)):
        lines.append(f"# library {name.encode('unicode_escape').decode()[:_LONGEST_LIBRARY_NAME]} sha256 {digest}")
    lines += [f"# replacement {name}.hsaco sha256 {replacements[name]}" for name in sorted(replacements)]
    lines += [f"{name} {digest}" for name in sorted(hashes) for digest in sorted(hashes[name])]
    return "\n".join([*lines, ""]).encode()


def is_earlier(path: str) -> bool:
    """One of gpubin's, even if damaged, or one that d4r's own tool wrote."""
    return _VERSION.search(saved_text(start_of(path))) is not None or bool(read(path).hashes)


def read(path: str) -> ManifestFile:
    try:
        data = start_of(path, -1)
    except OSError as error:
        raise InputError(f"{path}: cannot open: {cause(error)}; write it first, without --check") from None
    stored = ManifestFile({}, {})
    for number, line in enumerate(map(str.strip, saved_text(data).splitlines()), 1):
        if (version := _VERSION.fullmatch(line)) and int(version[1]) > VERSION:
            raise InputError(
                f"{path}: manifest version {version[1]} is newer than this gpubin reads ({VERSION}); upgrade gpubin"
            )
        if replacement := _REPLACEMENT.fullmatch(line):
            stored.replacements[replacement[1]] = replacement[2]
        elif line and not line.startswith("#"):
            row = _ROW.fullmatch(line)
            if row is None:
                raise InputError(
                    f"{path}: line {number}: expected a kernel's name and 16 hex digits, not {line[:80]!r}"
                )
            stored.hashes.setdefault(row[1], set()).add(f"{int(row[2], 16):016x}")
    return stored
