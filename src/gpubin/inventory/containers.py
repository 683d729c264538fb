"""Reading one container, or a run of them, whatever the format."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gpubin.errors import LimitError, ReadError
from gpubin.hosts.elf import ET_REL, Elf
from gpubin.inventory.parts import Container
from gpubin.io.codecs import Stream
from gpubin.io.limits import Limits, Meter
from gpubin.io.span import Span
from gpubin.model import Problem
from gpubin.vendors.amd import bundle, ccob, kpack, offload
from gpubin.vendors.entry import Entry, payload_kind
from gpubin.vendors.nvidia import fatbin


class Format(NamedTuple):
    name: str
    magic: bytes
    extent: Callable[[Span, Meter], int]
    entries: Callable[[Span, Meter], Iterator[Entry]]


FATBIN = Format("fatbin", fatbin.MAGIC, fatbin.extent, fatbin.entries)
BUNDLE = Format("bundle", bundle.MAGIC, bundle.extent, bundle.entries)
CCOB = Format("ccob", ccob.MAGIC, ccob.extent, ccob.entries)
_OFFLOAD = Format("offload", offload.MAGIC, offload.extent, offload.entries)
_KPACK = Format("kpack", kpack.MAGIC, kpack.extent, kpack.entries)
_FORMATS = (FATBIN, BUNDLE, CCOB, _OFFLOAD, _KPACK)


def format_of(head: bytes) -> Format | None:
    return next((each for each in _FORMATS if head.startswith(each.magic)), None)


def read_container(form: Format, span: Span, found_by: str, meter: Meter) -> tuple[Container, Problem | None]:
    """The container that starts `span`, with every entry before the first fault. Raises if its end is unknown."""
    size = form.extent(span, meter)
    container = Container(form.name, span.sub(0, min(size, span.size)), found_by, [], form is _OFFLOAD)
    problem = None
    try:
        for entry in form.entries(container.span, meter):
            if entry.kind == "fatbin" and entry.stream.codec == "none":
                container.entries += fatbin.entries(entry.stream.span, meter)
            else:
                container.entries.append(entry)
    except ReadError as error:
        problem = error.problem
    if size > span.size:
        name = {"fatbin": "fatbinary", "ccob": "CCOB"}.get(form.name, form.name)
        problem = span.damage(f"{name} declares {size:,} bytes but {span.size:,} remain").problem
    return container, problem


def read_run(span: Span, found_by: str, meter: Meter, problems: list[Problem]) -> tuple[list[Container], int]:
    """Containers that follow one another with zeros between, and the offset at which reading had to stop."""
    found: list[Container] = []
    offset = 0
    while (offset := span.skip_zeros(offset)) < span.size:
        rest = span.sub(offset)
        try:
            form = format_of(rest.peek(32))
            if form is None:
                raise rest.damage(f"expected a fatbinary or bundle; the last {rest.size:,} bytes are not one")
            container, problem = read_container(form, rest, found_by, meter)
        except ReadError as error:
            problems.append(error.problem)
            return found, span.size if isinstance(error, LimitError) else offset + 1
        found += _split_archive(container) if form is _KPACK else [container]
        if problem is not None:
            problems.append(problem)
            if problem.kind == "damaged" and form in (FATBIN, BUNDLE, CCOB):
                # Its length is in doubt, so the next container may start anywhere after the last good entry.
                good = [each.stream.span.start + each.stream.span.size - rest.start for each in container.entries]
                container.span = rest.sub(0, max([len(form.magic), *good]))
                return found, offset + container.span.size
            if meter.left < 0:
                break
        offset += container.span.size
    return found, span.size


def _split_archive(archive: Container) -> list[Container]:
    """Each key of a kpack archive stands for one bundle of the original library."""
    by_key: dict[str | None, list[Entry]] = {}
    for entry in archive.entries:
        by_key.setdefault(entry.label, []).append(entry)
    return [Container("kpack", archive.span, archive.found_by, entries) for entries in by_key.values()]


def bare_object(span: Span, found_by: str, meter: Meter) -> Container:
    """A cubin or AMD code object that no container surrounds. A fault is kept as the entry's problem."""
    from gpubin.vendors.amd import codeobject
    from gpubin.vendors.nvidia import cubin

    entry = Entry(payload_kind(span.peek(20)) or "unknown", None, Stream.plain(span))
    container = Container("bare", span, found_by, [entry])
    try:
        header = Elf(span).header
        entry.flags, container.relocatable = header.e_flags, header.e_type == ET_REL
        if entry.kind == "cubin":
            entry.target = cubin.read_target(span)
        else:
            entry.target, entry.version = codeobject.read_target(span, meter)
    except ReadError as error:
        entry.problem = error.problem
    return container


def header_bytes(container: Container, limits: Limits) -> int:
    """How much of the container is headers and tables, as opposed to payloads and padding."""
    span, meter = container.span, limits.meter(container.span)
    size = 0
    with contextlib.suppress(ReadError):  # The walk has reported it.
        if container.format == "fatbin":
            size = fatbin.HEADER.size
            for header, _ in fatbin.records(span, meter):
                size += header.header_size
        elif container.format == "bundle":
            for row in bundle.table(span, meter):
                size = row.table_end
        elif container.format != "bare":
            size = span.size - sum(stream.span.size for stream in {entry.stream for entry in container.entries})
    return max(size, 0)
