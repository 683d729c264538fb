"""Where a walk starts (files on disk, a pipe or a process), and opening each part to tell what it is."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import BinaryIO

from msgspec import Struct, structs

from gpubin import registry
from gpubin.archives import formats
from gpubin.archives.interface import Archive, Listing, Reading
from gpubin.errors import ReadError
from gpubin.inventory import inputs, paths
from gpubin.inventory.inputs import Found, Given, Options, Piped, Process
from gpubin.inventory.parts import Part
from gpubin.inventory.walk import impostors
from gpubin.inventory.walk.containers import may_hold_container
from gpubin.inventory.walk.locate import locate, starts_code
from gpubin.io.limits import Budget
from gpubin.io.source import Source, hold
from gpubin.io.span import Span, escaped
from gpubin.io.streams import StreamReader
from gpubin.model import Location, Problem
from gpubin.packages.environment import RECORDS

_HEAD = 512
# A folder can hold more small files than a process may have open.
_WORTH_A_DESCRIPTOR = 16 << 20
# Files that say which package installed what, or where moved code is. A member cannot be read again later.
_RECORDS = re.compile(rf"{RECORDS.pattern}|\.kpm$")
_LARGEST_RECORD = 32 << 20
_COMPRESSED_ENDINGS = (".gz", ".bz2", ".xz", ".zst")


class Opening(Struct, frozen=True):
    part: Part
    open: Callable[[], Span] | None
    """None when the part has already been refused, or has no bytes to read by position."""
    named: bool = False
    """Whether the user named it, as opposed to something that holds it."""
    inner_path: str = ""
    """Its path within what holds it."""
    listing: Listing | None = None
    """The members of an archive that is a stream or a folder."""
    budget: Budget | None = None
    is_on_disk: bool = False
    """Whether it is a file that any process can open."""


def reading_of(part: Part, budget: Budget, options: Options, *, named: bool, jobs: int = 1) -> Reading:
    holder = partial(hold, is_promising=may_hold_container)
    return Reading(part.location, options.limits, budget, options.platform, named, holder, jobs)


def owns_source(part: Part) -> bool:
    """Whether its bytes are its own, as opposed to a range of something that outlives it."""
    span, outer = part.span, part.parent and part.parent.span
    if span is None or part.is_borrowed or span.size != span.source.size:
        return False
    return part.parent is None or not (span.source.has_name or (outer and outer.source is span.source))


def open_part(opening: Opening, options: Options) -> Part:
    part = opening.part
    if opening.open is None:
        return part
    try:
        span = part.span = opening.open()
        part.size = span.size
        head = span.peek(_HEAD)
        part.archive = _archive(span, head, named=opening.named, options=options)
        if part.archive is None:
            path = opening.inner_path or part.location.path
            ending = impostors.ending_of(path, named=opening.named)
            locate(part, span, head[:64], options, must_be_whole=ending is not None)
            part.packer = formats.packer_of(span, head, part.location.path)
            if part.packer and (opening.named or options.report_packed):
                message = f"packed with {part.packer}, which gpubin does not look into; unpack it first"
                part.problems.append(Problem(part.location, "unsupported", message))
            is_known = part.is_recognised or part.packer
            if ending and not is_known and (fault := impostors.fault(span, head, path, ending)):
                part.problems.append(Problem(part.location, "damaged", fault))
        if part.parent is not None and part.size <= _LARGEST_RECORD and _RECORDS.search(opening.inner_path):
            import zlib

            part.packed_text = zlib.compress(span.read(), 1)
    except ReadError as error:
        part.problems.append(error.problem)
    if not (part.containers or part.archive or part.parent is None or (options.keep_host_files and part.host)):
        part.forget_bytes(close=owns_source(part))
    elif (
        part.span and part.parent is None and (part.size < _WORTH_A_DESCRIPTOR or not (part.containers or part.unpacks))
    ):
        part.span.source.release_descriptor()
    return part


def _archive(span: Span, head: bytes, *, named: bool, options: Options) -> Archive | None:
    archive = next((archive for archive in registry.ARCHIVES if archive.sniff(span, head)), None)
    if archive is None or archive.inner_head is None or named:
        return archive
    # Most compressed files in an environment are documents and data, some of them huge.
    inner = archive.inner_head(span)
    if not inner and span.location().path.endswith(_COMPRESSED_ENDINGS):
        # Its start is damaged, so it could hide anything. Reading it gives the problem.
        return archive
    start = Span.of(inner, span.location())
    is_archive = any(other.sniff(start, inner) for other in registry.ARCHIVES) or formats.packer_of(start, inner, "")
    return archive if is_archive or starts_code(start, options) else None


def folder_markers() -> dict[str, Archive]:
    return {archive.folder_marker: archive for archive in registry.ARCHIVES if archive.folder_marker}


def roots(given: Sequence[Given], options: Options, admits: paths.Admits | None) -> Iterator[Opening]:
    seen: set[tuple[int, int]] = set()
    markers = folder_markers()
    for one in given:
        if isinstance(one, bytes):
            location = Location(inputs.title(one))
            yield Opening(Part(location, len(one)), partial(Span.of, one, location), named=True)
        elif isinstance(one, Piped):
            yield _piped(one.file, options)
        elif isinstance(one, Process):
            yield from (_on_disk(file, "", markers) for file in inputs.mapped_files(one.pid, seen))
        elif isinstance(one, Found):
            for file in paths.files(one.path, seen, markers=markers):
                yield structs.replace(_on_disk(file, "", markers), inner_path=one.inner_path)
        else:
            files = paths.files(one, seen, admits=admits, markers=markers)
            yield from (_on_disk(file, one, markers) for file in files)


def _piped(file: BinaryIO, options: Options) -> Opening:
    part = Part(Location(inputs.STANDARD_INPUT), 0)
    budget = Budget(options.limits, 0)

    def arriving() -> Iterator[bytes]:
        for chunk in inputs.chunks(file):
            part.size += len(chunk)
            budget.allow_for(part.size)
            yield chunk

    reader = StreamReader(arriving(), part.location)
    for archive in registry.ARCHIVES:
        if archive.starts_stream and archive.from_stream and archive.starts_stream(reader):
            part.archive = archive
            return Opening(part, None, named=True, listing=partial(archive.from_stream, reader), budget=budget)
    return Opening(part, partial(reading_of(part, budget, options, named=True).held, reader, part.location), named=True)


def _on_disk(file: paths.DiskFile | Problem, given: str, markers: dict[str, Archive]) -> Opening:
    if isinstance(file, Problem):
        return Opening(Part(file.location, 0, problems=[file]), None)
    location = Location(escaped(file.name or file.path))
    part, named = Part(location, file.size, identity=file.identity), file.path == given
    if file.is_leftover:
        return Opening(Part(location, 0, is_leftover=True), None)
    inner_path = file.path[len(given) :] if given else ""
    if file.marker is not None and (from_folder := markers[file.marker].from_folder):
        part.archive = markers[file.marker]
        return Opening(part, None, named, inner_path, partial(from_folder, list(file.contents), file.path))
    return Opening(part, partial(_open_file, file.path, location), named, inner_path, is_on_disk=True)


def _open_file(path: str, location: Location) -> Span:
    try:
        return Span(Source.from_path(path), location)
    except OSError as error:
        raise ReadError(location, paths.unreadable(path, error).message) from None
