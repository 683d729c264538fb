"""Where a walk starts: the files on disk, the pipe, or the files of a process."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import BinaryIO

from msgspec import structs

from gpubin import registry
from gpubin.archives.interface import Archive
from gpubin.errors import ReadError
from gpubin.inventory import inputs, paths
from gpubin.inventory.inputs import Found, Given, Piped, Process
from gpubin.inventory.locate import Options
from gpubin.inventory.opening import Opening, reading_of
from gpubin.inventory.parts import Part
from gpubin.io.limits import Budget
from gpubin.io.source import Source
from gpubin.io.span import Span
from gpubin.io.streams import StreamReader
from gpubin.model import Location, Problem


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
            from gpubin.inventory.process import mapped_files

            yield from (_on_disk(file, "", markers) for file in mapped_files(one.pid, seen))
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


def _on_disk(file: paths.File | Problem, given: str, markers: dict[str, Archive]) -> Opening:
    if isinstance(file, Problem):
        return Opening(Part(file.location, 0, problems=[file]), None)
    location = Location(paths.shown(file.name or file.path))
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
