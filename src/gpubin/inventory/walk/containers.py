"""Reading containers of any format: one, a run of them, or those that no section announces."""

import re
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import TYPE_CHECKING, Literal

from gpubin import registry
from gpubin.errors import LimitError, ReadError
from gpubin.inventory.parts import Container
from gpubin.io import codecs
from gpubin.io.limits import Limits, Meter
from gpubin.io.span import Span
from gpubin.model import FoundBy, Problem
from gpubin.vendors.entry import Entry
from gpubin.vendors.interface import Bare, ContainerFormat, Finder, Signature

if TYPE_CHECKING:
    from ahocorasick_rs import BytesAhoCorasick

Reach = Literal["containers", "usual", "deep"]
"""Containers only; bare objects too; or also those that are costly to find."""

# Small enough to stay in the processor's cache between being read and being searched.
_WINDOW = 512 << 10
_OVERLAP = 64
_WORTH_AN_IMPORT = 2 << 10
# With more in a window than honest files have, a pass for each pattern is quicker than a look at each.
_FEW_MAGICS = 4096
_LEAD_IN = 16 << 10
_ENTRY_ID = re.compile(r"[a-z0-9]+-[!-~]+")


def _format_at(span: Span) -> ContainerFormat | None:
    return registry.index().container_format(span.peek(32))


def _read_container(
    form: ContainerFormat, span: Span, found_by: FoundBy, meter: Meter
) -> tuple[Container, Problem | None]:
    """The container that starts `span`, with every entry before the first fault. Raises if its end is unknown."""
    size = form.extent(span, meter)
    container = Container(form, span.sub(0, min(size, span.size)), found_by, [], form.link_only)
    problem = None
    try:
        for entry in form.entries(container.span, meter):
            if entry.nested and entry.stream.codec == "none" and (inner := _format_at(entry.stream.span)):
                container.entries += inner.entries(entry.stream.span, meter)
            else:
                container.entries.append(entry)
    except ReadError as error:
        problem = error.problem
    if size > span.size:
        problem = span.overrun(form.name, 0, size).problem
    return container, problem


def read_run(span: Span, found_by: FoundBy, meter: Meter, problems: list[Problem]) -> tuple[list[Container], int]:
    """Containers that follow one another with zeros between, and the offset at which reading had to stop."""
    found: list[Container] = []
    offset = 0
    while (offset := span.skip_zeros(offset)) < span.size:
        remainder = span.sub(offset)
        try:
            form = _format_at(remainder)
            if form is None:
                raise remainder.damage(f"expected a fatbinary or bundle; the last {remainder.size:,} bytes are not one")
            container, problem = _read_container(form, remainder, found_by, meter)
        except ReadError as error:
            problems.append(error.problem)
            return found, span.size if isinstance(error, LimitError) else offset + 1
        found += _split_by_label(container) if container.is_outsourced else [container]
        if problem is not None:
            problems.append(problem)
            if problem.kind == "damaged" and form.signature is not None:
                # Its length is in doubt, so the next container may start anywhere after the last good entry.
                images = [entry.stream.span for entry in container.entries]
                ends = [image.start + image.size - remainder.start for image in images]
                container.span = remainder.sub(0, max([len(form.magic), *ends]))
                return found, offset + container.span.size
            if meter.left < 0:
                break
        offset += container.span.size
    return found, span.size


def _split_by_label(archive: Container) -> list[Container]:
    """Each label stands for one container of the library that the code was moved out of."""
    by_label: dict[str | None, list[Entry]] = {}
    for entry in archive.entries:
        by_label.setdefault(entry.label, []).append(entry)
    return [Container(archive.format, archive.span, archive.found_by, entries) for entries in by_label.values()]


def around(bare: Bare, found_by: FoundBy) -> Container:
    """A container for an object that has none."""
    return Container(None, bare.entry.stream.span, found_by, [bare.entry], bare.relocatable)


def header_bytes(container: Container, limits: Limits) -> int:
    """How much of the container is headers and tables, as opposed to payloads and padding."""
    form, span = container.format, container.span
    if form is None:
        return 0
    if form.header_bytes is not None:
        return form.header_bytes(span, limits.meter(span))
    return max(span.size - sum(stream.span.size for stream in {entry.stream for entry in container.entries}), 0)


@lru_cache(maxsize=8)
def _signatures(index: registry.Index, reach: Reach) -> dict[Signature, list[Finder]]:
    """What to try at a hit of each signature. A container's has no finders: its magic number names its format."""
    found: dict[Signature, list[Finder]] = {form.signature: [] for form in index.containers if form.signature}
    for finder in (finder for kind in index.kinds.values() for finder in kind.finders):
        if reach == "deep" or (reach == "usual" and not finder.deep):
            found.setdefault(finder.signature, []).append(finder)
    return found


def search(
    span: Span,
    meter: Meter,
    problems: list[Problem],
    *,
    found_by: FoundBy,
    reach: Reach,
    place: Callable[[Span], Span] = lambda hit: hit,
) -> list[Container]:
    """The containers in `span`. A hit counts only if its whole structure holds.

    `place` can give a hit a better location, such as its section.
    """
    found = []
    position, taken, signatures = 0, 0, _signatures(registry.index(), reach)
    try:
        while position < span.size:
            base, window = position, span.peek(_WINDOW + _OVERLAP, position)
            for hit, signature in _hits(window, signatures):
                if base + hit < position:
                    continue
                start = _start(span, taken, base + hit, signatures[signature])
                if start is not None and (
                    container := _validate(place(span.sub(start)), signatures[signature], found_by, meter)
                ):
                    found.append(container)
                    position = taken = start + container.span.size
                else:
                    meter.spend_miss()
            position = max(position, base + _WINDOW)
    except ReadError as error:
        problems.append(error.problem)
    return found


def may_hold_container(chunk: bytes) -> bool:
    return bool(_hits(chunk, _signatures(registry.index(), "containers"), len(chunk)))


@lru_cache(maxsize=8)
def _one_pass(magics: tuple[bytes, ...]) -> "BytesAhoCorasick | None":
    try:
        from ahocorasick_rs import BytesAhoCorasick, MatchKind
    except ImportError:
        return None
    # Only the leftmost kinds of match use vector instructions, which are 25 times as quick as a pass for each pattern.
    return BytesAhoCorasick(magics, matchkind=MatchKind.LeftmostFirst)


def _hits(window: bytes, signatures: Collection[Signature], end: int = _WINDOW) -> list[tuple[int, Signature]]:
    listed = list(signatures)
    matcher = _one_pass(tuple([each.magic for each in listed])) if len(window) >= _WORTH_AN_IMPORT else None
    if matcher and len(magics := matcher.find_matches_as_indexes(window)) <= _FEW_MAGICS:
        return [(at, listed[index]) for index, at, _ in magics if at < end and listed[index].pattern.match(window, at)]
    possible = (each for each in listed if each.magic in window)
    hits = [(hit.start(), each) for each in possible for hit in each.pattern.finditer(window) if hit.start() < end]
    return sorted(hits, key=lambda hit: hit[0])


def _start(span: Span, taken: int, hit: int, finders: list[Finder]) -> int | None:
    """Where the object of a hit starts, which is never in the first `taken` bytes. None for a false hit."""
    for finder in finders:
        if finder.lead_in:
            first = max(taken, hit - _LEAD_IN)
            length = finder.lead_in(span.read(first, hit - first), first == taken)
            return None if length is None else hit - length
    return hit


def _validate(span: Span, finders: list[Finder], found_by: FoundBy, meter: Meter) -> Container | None:
    try:
        if not finders and (form := _format_at(span)):
            container, problem = _read_container(form, span, found_by, meter)
            return container if problem is None and _believable(container) else None
        for finder in finders:
            if (bare := finder.read(span, meter)) and bare.entry.problem is None:
                return around(bare, found_by)
    except ReadError:
        pass
    return None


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
    kind = registry.index().kinds[entry.kind]
    if entry.stream.codec == "none" and kind.role == "machine":
        return kind.starts_well(entry.stream.span.peek(20))
    return entry.stream.size > 0
