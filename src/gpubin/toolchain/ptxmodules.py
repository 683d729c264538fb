"""The PTX modules in a library, found as d4r's loader would meet them.

That loader is more lenient than the walk: it takes any kind-1 entry of any fatbinary, wherever it lies.
"""

import contextlib
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from gpubin.errors import DamageError, ReadError
from gpubin.inventory.inputs import Options
from gpubin.inventory.inventory import Inventory
from gpubin.io.codecs import Decoder
from gpubin.io.limits import Budget, Limits
from gpubin.io.source import CHUNK
from gpubin.io.span import Span
from gpubin.model import Detail, Location, Param
from gpubin.vendors.entry import Entry
from gpubin.vendors.nvidia import fatbin, ptx

# A header, and the start of an entry whose own header has a believable size.
_FATBIN = re.compile(re.escape(fatbin.MAGIC) + rb"(?=\x01\0\x10\0(?:.{6}\0\0.{6}\0\0|.{0,15}\Z))", re.DOTALL)
_OVERLAP = 32


class Definition(NamedTuple):
    name: str
    hash: str
    location: Location
    codec: str
    params: tuple[Param, ...] | None
    """None if the module is too irregular to parse."""


def fnv1a_64(data: bytes) -> int:
    try:
        import fnv_c
    except ImportError:
        value = 0xCBF29CE484222325
        for byte in data:
            value = (value ^ byte) * 0x100000001B3 & 0xFFFFFFFFFFFFFFFF
        return value
    return int(fnv_c.fnv1a_64(data))


def definitions(path: str, names: Collection[str], limits: Limits) -> list[Definition]:
    """Where the library defines these kernels. Raises `ReadError` if any PTX in it cannot be read."""
    found, decoder = [], Decoder()
    with contextlib.closing(Inventory([path], Options(limits=limits), None)) as inventory:
        for entry in _ptx_entries(inventory):
            span = entry.stream.span
            decoded = decoder.decode(entry.stream)
            module = decoded[entry.start or 0 :][: entry.decoded_size].tobytes().rstrip(b"\0")
            if defined := sorted(ptx.entry_names(module).intersection(names)):
                digest, params = f"{fnv1a_64(module):016x}", _params(Span.of(module, span.location()), limits)
                found += [
                    Definition(name, digest, span.location(), entry.stream.codec, params.get(name)) for name in defined
                ]
    return found


def _params(module: Span, limits: Limits) -> dict[str, tuple[Param, ...] | None]:
    try:
        return {
            kernel.name: kernel.params for kernel in ptx.read(module, Detail(params=True), limits.meter(module)).kernels
        }
    except ReadError:
        return {}


def _ptx_entries(inventory: Inventory) -> Iterator[Entry]:
    for part in inventory.parts():
        if part.span is None or part.archive or not part.containers:
            # What the walk could not get into may hold a definition. Its complaints about fatbinaries are not ours.
            for problem in part.problems:
                raise ReadError(problem.location, problem.message)
        if part.span is None or part.archive:
            continue
        if part.is_gpu_file and [each.kind for each in part.objects if each.flags is None] == ["ptx"]:
            yield part.containers[0].entries[0]
            continue
        entries = [entry for container in _fatbins(part.span) for entry in _entries(container, inventory.limits)]
        budget = Budget(inventory.limits, part.size)
        for entry, fits in zip(
            entries, budget.admit([(each.stream.span.size, each.stream.size) for each in entries]), strict=True
        ):
            inventory.limits.check_unit(entry.stream.span.location(), entry.stream.size)
            if not fits:
                raise budget.refusal(entry.stream.span.location())
        yield from entries


def _fatbins(span: Span) -> Iterator[Span]:
    position = 0
    while position < span.size:
        hit = _FATBIN.search(span.peek(CHUNK + _OVERLAP, position))
        if hit is None or hit.start() >= CHUNK:
            position += CHUNK
            continue
        position += hit.start()
        _, _, header_size, size = span.unpack(fatbin.HEADER, position, "fatbinary header")
        yield span.sub(position, header_size + size, "fatbinary")
        position += header_size + size


def _entries(container: Span, limits: Limits) -> Iterator[Entry]:
    for header, record in fatbin.records(container, limits.meter(container)):
        if header.kind not in (fatbin.PTX, fatbin.GROUP):
            continue
        for entry in fatbin.record_entries(header._replace(version=fatbin.ENTRY_VERSION), record):
            if entry.problem is not None and entry.kind != "cubin":
                raise DamageError(entry.problem.location, entry.problem.message)
            if entry.kind == "ptx":
                yield entry
