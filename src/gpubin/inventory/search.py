"""Finding GPU code that no section announces. A hit counts only if its whole structure holds."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpubin.errors import ReadError
from gpubin.hosts import elf
from gpubin.inventory import containers
from gpubin.inventory.parts import Container
from gpubin.io import codecs
from gpubin.io.limits import Meter
from gpubin.io.span import Span
from gpubin.model import Location, Problem
from gpubin.vendors.amd import bundle, ccob
from gpubin.vendors.entry import Entry, payload_kind
from gpubin.vendors.nvidia import fatbin

# Small enough to stay in the processor's cache for all the passes over it.
_WINDOW = 512 << 10
_OVERLAP = 64


class Signature(NamedTuple):
    telltale: bytes
    """Something that is quicker to rule out than the pattern: one byte that text lacks, or a long string."""
    pattern: re.Pattern[bytes]
    """A magic number, and enough of what follows to reject most false hits before any parser runs."""


def _signature(telltale: bytes, magic: bytes, following: bytes) -> Signature:
    return Signature(telltale, re.compile(re.escape(magic) + b"(?=" + following + b")", re.DOTALL))


CONTAINERS = (
    _signature(b"\xed", fatbin.MAGIC, rb"\x01\0\x10\0.{5}\0\0\0..\x01\x01"),
    _signature(bundle.MAGIC, bundle.MAGIC, rb"..\0{6}"),
    _signature(b"\0", ccob.MAGIC, rb"[\x01-\x03]\0[\0\x01]\0"),
)
USUAL = (*CONTAINERS, _signature(b"\x7f", elf.MAGIC, rb"[\x01\x02]\x01\x01.{9}[\x01-\x03]\0[\xbe\xe0]\0"))
DEEP = (*USUAL, _signature(b"\xb5", codecs.ZSTD_MAGIC, b""))
_ENTRY_ID = re.compile(r"[a-z0-9]+-[!-~]+")


def search(
    span: Span,
    meter: Meter,
    problems: list[Problem],
    *,
    found_by: str,
    signatures: Sequence[Signature],
    place: Callable[[Span], Span] = lambda hit: hit,
) -> list[Container]:
    """The containers in `span`. `place` can give a hit a better location, such as its section."""
    found = []
    position = 0
    try:
        while position < span.size:
            base, window = position, span.peek(_WINDOW + _OVERLAP, position)
            for hit in _hits(window, signatures):
                if base + hit < position:
                    continue
                if container := _validate(place(span.sub(base + hit)), found_by, meter):
                    found.append(container)
                    position = base + hit + container.span.size
                else:
                    meter.spend_miss()
            position = max(position, base + _WINDOW)
    except ReadError as error:
        problems.append(error.problem)
    return found


def _hits(window: bytes, signatures: Sequence[Signature]) -> list[int]:
    patterns = [pattern for telltale, pattern in signatures if telltale in window]
    return sorted(hit.start() for pattern in patterns for hit in pattern.finditer(window) if hit.start() < _WINDOW)


def _validate(span: Span, found_by: str, meter: Meter) -> Container | None:
    from gpubin.vendors.nvidia import cubin

    head = span.peek(32)
    try:
        if form := containers.format_of(head):
            container, problem = containers.read_container(form, span, found_by, meter)
            if problem is not None:
                return None
        elif head.startswith(codecs.ZSTD_MAGIC):
            return _compressed_cubin(span, found_by, meter)
        else:
            embedded = elf.Elf(span)
            names = embedded.section_names()
            meter.spend(len(names))
            if names.count(0) == len(names):
                return None
            container = containers.bare_object(
                span.sub(0, embedded.extent(meter, cubin.EMPTY_SECTION_TYPES)), found_by, meter
            )
    except ReadError:
        return None
    return container if _believable(container) else None


def _believable(container: Container) -> bool:
    entries = container.entries
    if any(entry.problem and entry.problem.kind == "damaged" for entry in entries):
        return False
    if any(entry.label and not _ENTRY_ID.fullmatch(entry.label) for entry in entries):
        return False
    return any(entry.problem is None and _starts_well(entry) for entry in entries)


def _starts_well(entry: Entry) -> bool:
    if entry.opaque or entry.start is not None:
        return True
    if entry.stream.codec == "zstd":
        return entry.stream.span.peek(4) == codecs.ZSTD_MAGIC
    if entry.stream.codec == "none" and entry.kind == "cubin":
        return payload_kind(entry.stream.span.peek(20)) == "cubin"
    return entry.stream.size > 0


def _compressed_cubin(span: Span, found_by: str, meter: Meter) -> Container | None:
    from gpubin.vendors.nvidia import cubin

    stored, size = codecs.zstd_frame(span, meter)
    meter.spend(stored)
    stream = codecs.Stream(span.sub(0, stored), "zstd", size or 0)
    if not size or payload_kind(codecs.decode_start(stream, 20)) != "cubin":
        return None
    meter.limits.check_unit(span.location(), size)
    target = cubin.read_target(Span.of(codecs.Decoder().decode(stream), Location("")))
    return Container("bare", stream.span, found_by, [Entry("cubin", target, stream)])
