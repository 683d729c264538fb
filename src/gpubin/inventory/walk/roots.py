"""Where a walk starts: each file, pipe or run of bytes that the inputs stand for."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, BinaryIO

from msgspec import Struct, structs

from gpubin import registry
from gpubin.archives.interface import Archive, Listing, Reading
from gpubin.inventory import inputs
from gpubin.inventory.inputs import Admits, DiskFile, Found, Given, Options, Piped, Process
from gpubin.inventory.objects import Part
from gpubin.inventory.walk.containers import may_hold_container
from gpubin.io.limits import Budget
from gpubin.io.source import hold
from gpubin.io.span import Span
from gpubin.io.streams import StreamReader
from gpubin.model import Location, Problem

if TYPE_CHECKING:
    from gpubin.inventory.memory.memory import FileMemory

Lister = Callable[[Reading], Listing]


class Opening(Struct, frozen=True):
    part: Part
    open: Callable[[], Span] | None
    """None when the part has already been refused, or has no bytes to read by position."""
    named: bool = False
    """Whether the user named it, as opposed to something that holds it."""
    inner_path: str = ""
    """Its path within what holds it."""
    listing: Lister | None = None
    """The members of an archive that is a stream or a folder."""
    budget: Budget | None = None


class RootFile(Struct, frozen=True, gc=False):
    """A file on disk, which any process can open, or a folder that is read as one archive."""

    file: DiskFile
    named: bool
    inner_path: str
    is_known: bool
    """Whether an earlier run has read it as it is now."""


def reading_of(part: Part, budget: Budget, options: Options, *, named: bool, jobs: int = 1) -> Reading:
    holder = partial(hold, is_promising=may_hold_container)
    return Reading(part.location, budget, options.platform, named, holder, jobs)


def folder_markers() -> dict[str, Archive]:
    return {archive.folder_marker: archive for archive in registry.ARCHIVES if archive.folder_marker}


def roots(
    given: Sequence[Given], options: Options, admits: Admits | None, memory: "FileMemory | None"
) -> Iterator[Opening | RootFile]:
    seen: set[tuple[int, int]] = set()
    markers = folder_markers()

    def root(file: DiskFile | Problem, path: str = "", inner_path: str | None = None) -> Opening | RootFile:
        if isinstance(file, Problem):
            return Opening(Part(file.location, 0, problems=[file]), None)
        if file.is_leftover:
            return Opening(Part(file.location(), 0, is_leftover=True), None)
        inner_path = (file.path[len(path) :] if path else "") if inner_path is None else inner_path
        return RootFile(file, file.path == path, inner_path, memory is not None and memory.knows(file))

    for one in given:
        if isinstance(one, bytes):
            location = Location(inputs.title(one))
            yield Opening(Part(location, len(one)), partial(Span.of, one, location), named=True)
        elif isinstance(one, Piped):
            yield _piped(one.file, options)
        elif isinstance(one, Process):
            yield from map(root, inputs.mapped_files(one.pid, seen))
        elif isinstance(one, Found):
            for file in inputs.files(one.path, seen, markers=markers):
                yield root(
                    file if isinstance(file, Problem) else structs.replace(file, name=one.name), "", one.inner_path
                )
        else:
            yield from (root(file, one) for file in inputs.files(one, seen, admits=admits, markers=markers))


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


def opening_of(root: RootFile) -> Opening:
    file = root.file
    part = Part(file.location(), file.size, identity=file.identity, stamp=file.stamp)
    part.archive = folder_markers()[file.marker] if file.marker else None
    if part.archive and part.archive.from_folder:
        listing = partial(part.archive.from_folder, list(file.contents), file.path)
        return Opening(part, None, root.named, root.inner_path, listing)
    return Opening(part, partial(Span.of_file, file.path, part.location), root.named, root.inner_path)
