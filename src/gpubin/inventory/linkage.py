"""What says how the libraries of an environment find each other, and keeping it from members that are read once."""

import codecs
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import product

import msgspec

from gpubin import registry
from gpubin.errors import ReadError
from gpubin.hosts.interface import Dependencies, Symbols
from gpubin.inventory.memory.facts import remembered
from gpubin.inventory.objects import Part
from gpubin.io.limits import Limits
from gpubin.io.span import Span
from gpubin.model import Problem

_SETTINGS = re.compile(r"(?:^|/)(?:etc/ld\.so\.cache|pyvenv\.cfg|conda-meta/history|[^/]+\.dist-info/METADATA)$")
_IMPORTS = re.compile(rb"\n[ \t]*+(?:from|import) [^\n(]*(?:\([^()]*\))?")
_LARGEST_TEXT = 4 << 20
_LOADER_CALLS = (b"CDLL", b"WinDLL", b"LoadLibrary", b"load_library", b"add_dll_directory", b"pathfinder")


def loads_libraries(python_source: bytes) -> bool:
    return any(map(python_source.__contains__, _LOADER_CALLS))


def telling_lines(python_source: bytes) -> bytes:
    """All of a file that loads libraries, and the imports of any other. Examples in docstrings are left out."""
    code = b"".join(python_source.removeprefix(codecs.BOM_UTF8).split(b'"""')[::2])
    return code if loads_libraries(code) else b"".join(_IMPORTS.findall(b"\n" + code))


def keep(part: Part, span: Span, path: str, limits: Limits) -> None:
    """For a member of a tarball, which may be an image or an environment, or of a wheel that would be installed."""
    if part.host and not part.containers:
        part.packed_linkage = packed(part, limits)
    elif path.endswith(".py") or _SETTINGS.search(path):
        data = span.peek(_LARGEST_TEXT)
        part.packed_text = zlib.compress(telling_lines(data) if path.endswith(".py") else data, 1)


def packed(part: Part, limits: Limits) -> bytes:
    return zlib.compress(msgspec.msgpack.encode((dependencies(part), symbols(part, limits))), 1)


def compilers(names: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Those of the libraries that compile at run time, each after its vendor."""
    for name, vendor in product(names, registry.VENDORS):
        if (own := vendor.runtime_names) and re.match(rf"(?i)(lib)?{own.compiler}(?!-builtins)[-.\d]", name):
            yield vendor.name, name


def _kept(data: bytes) -> tuple[Dependencies, Symbols | None]:
    return msgspec.msgpack.decode(zlib.decompress(data), type=tuple[Dependencies, Symbols | None])


def dependencies(part: Part) -> Dependencies:
    """Empty if they cannot be read, which rules out no library."""
    try:
        if part.host and part.span:
            return remembered(part, "dependencies", partial(part.host.dependencies, part.span))
    except ReadError:
        pass
    return _kept(part.packed_linkage)[0] if part.packed_linkage else Dependencies()


def symbols(part: Part, limits: Limits, report: Callable[[Problem], object] = lambda _: None) -> Symbols | None:
    """None if they cannot be read, and the file may then define any."""
    try:
        if part.host and part.span:
            return part.host.symbols(part.span, limits.meter(part.span))
    except ReadError as error:
        report(error.problem)
    return _kept(part.packed_linkage)[1] if part.packed_linkage else None
