"""Going through files and the archives in them. Only this layer turns errors into problems."""

import re
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from gpubin.archives import ar
from gpubin.errors import DamageError, ReadError, cause
from gpubin.inventory import paths
from gpubin.inventory.locate import Options, scan
from gpubin.inventory.parts import Part
from gpubin.io.limits import Budget
from gpubin.io.source import Shelf, Source
from gpubin.io.span import Span
from gpubin.io.threads import heavy_first_map
from gpubin.model import Location, Problem

_ZIP_MAGICS = (b"PK\x03\x04", b"PK\x05\x06")
# A folder can hold more small files than a process may have open.
_WORTH_A_DESCRIPTOR = 16 << 20
_HEAVY = 1 << 20
_TAR_MAGIC_OFFSET = 257
_PACKERS = {
    b"\x1f\x8b\x08": "gzip",
    b"\xfd7zXZ\0": "xz",
    b"BZh9": "bzip2",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"7z\xbc\xaf\x27\x1c": "7-Zip",
    b"\xed\xab\xee\xdb": "RPM",
}
# Where Debian and conda packages keep their files.
_PACKAGE_BODY = re.compile(r"data\.tar(?:\.\w+)?|pkg-.*\.tar\.\w+")


class _Task(NamedTuple):
    part: Part
    open: Callable[[], Span] | None
    """None when the part has already been refused."""
    essential: bool = False
    """Whether it is worth a problem if the part is packed in a way that we cannot see into."""


class Walk:
    def __init__(self, options: Options, jobs: int, shelf: Shelf) -> None:
        self._options = options
        self._jobs = jobs
        self._shelf = shelf

    def parts(self, inputs: Sequence[str | bytes]) -> Generator[Part, None, None]:
        """Every file and member, each archive before its members, in an order that depends on the input alone."""
        yield from self._run(list(self._inputs(inputs)), None, 0)

    def _inputs(self, inputs: Sequence[str | bytes]) -> Iterator[_Task]:
        seen: set[tuple[int, int]] = set()
        for given in inputs:
            if isinstance(given, bytes):
                location = Location("<bytes>")
                yield _Task(Part(location, len(given)), partial(Span.of, given, location), True)
                continue
            for file in paths.files(given, seen, follow_links=self._options.follow_links):
                if isinstance(file, Problem):
                    yield _Task(Part(file.location, 0, problems=[file]), None)
                else:
                    location = Location(paths.shown(file.path))
                    yield _Task(
                        Part(location, file.size, identity=file.identity),
                        partial(_open_file, file.path, location),
                        file.path == given,
                    )

    def _run(self, tasks: list[_Task], budget: Budget | None, depth: int) -> Generator[Part, None, None]:
        for part in heavy_first_map(self._open, tasks, self._jobs, lambda task: task.part.size >= _HEAVY):
            span = part.span
            if span is None:
                yield part
                continue
            allowed = budget or Budget(self._options.limits, part.size)
            if _owns_source(part, span):
                try:
                    self._shelf.keep(span.source)
                except OSError as error:
                    message = f"cannot keep it in a temporary file: {cause(error)} (set TMPDIR)"
                    part.problems.append(Problem(part.location, "unreadable", message))
            if part.format in ("ar", "zip"):
                members = self._members(part, span, allowed, depth)
                yield part
                yield from self._run(members, allowed, depth + 1)
            else:
                self._charge(part, allowed)
                yield part

    def _open(self, task: _Task) -> Part:
        part = task.part
        if task.open is None:
            return part
        span = None
        try:
            span = task.open()
            part.size = span.size
            head = span.peek(8)
            if head.startswith(_ZIP_MAGICS) or head == ar.MAGIC:
                part.format = "ar" if head == ar.MAGIC else "zip"
            elif head == ar.THIN_MAGIC:
                message = "a thin archive holds only the names of its members; give gpubin those files"
                part.problems.append(Problem(part.location, "unsupported", message))
            else:
                scan(part, span, self._options)
                if not part.containers:
                    part.packer = next((name for magic, name in _PACKERS.items() if head.startswith(magic)), None)
                    if head.startswith(b"#!") and span.peek(4, max(span.size - 22, 0)) == _ZIP_MAGICS[1]:
                        part.packer = "a zip behind a script"
                if span.peek(5, _TAR_MAGIC_OFFSET) == b"ustar" and part.format == "other":
                    # The search sees some of what is in it, but no wheel, PTX file or section name.
                    part.packer = "tar"
                if part.packer and task.essential and (part.parent or self._options.report_packed):
                    message = f"packed with {part.packer}, which gpubin does not look into; unpack it first"
                    part.problems.append(Problem(part.location, "unsupported", message))
        except ReadError as error:
            part.problems.append(error.problem)
        if span is not None and (part.containers or part.format in ("ar", "zip") or part.parent is None):
            part.span = span
            if part.parent is None and (
                part.size < _WORTH_A_DESCRIPTOR or not (part.containers or part.format == "zip")
            ):
                span.source.rest()
        elif span is not None and _owns_source(part, span):
            span.source.close()
        return part

    def _members(self, archive: Part, span: Span, budget: Budget, depth: int) -> list[_Task]:
        tasks: list[_Task] = []
        try:
            self._options.limits.check_depth(archive.location, depth)
            listing = (
                self._ar_members(archive, span) if archive.format == "ar" else self._zip_members(archive, span, budget)
            )
            for name, part, opener in listing:
                tasks.append(_Task(part, opener, depth == 0 and _PACKAGE_BODY.fullmatch(name) is not None))
        except ReadError as error:
            archive.problems.append(error.problem)
        return tasks

    def _ar_members(self, archive: Part, span: Span) -> Iterator[tuple[str, Part, Callable[[], Span] | None]]:
        for member in ar.members(span, self._options.limits.meter(span)):
            if not member.is_table:
                part = Part(archive.location.inside(member.name), member.data.size, parent=archive)
                part.position = member.data.start - span.start
                yield member.name, part, partial(member.data.relocated, part.location)

    def _zip_members(
        self, archive: Part, span: Span, budget: Budget
    ) -> Iterator[tuple[str, Part, Callable[[], Span] | None]]:
        from gpubin.archives import zipreader as zips

        try:
            infos = zips.directory(span)
        except DamageError as error:
            archive.problems.append(error.problem)
            infos = zips.salvage(span)
        infos = [info for info in infos if info.file_size or not info.filename.endswith("/")]
        overlapping = zips.overlapping(infos)
        parts = []
        for info in infos:
            part = Part(archive.location.inside(info.filename), info.file_size, parent=archive)
            part.position, part.packed_size = info.header_offset, info.compress_size
            try:
                if info in overlapping:
                    part.packed_size = 0
                    raise DamageError(part.location, "zip member overlaps another one, as in a zip bomb")
                self._options.limits.check_member(part.location, info.compress_size, info.file_size)
            except ReadError as error:
                part.problems.append(error.problem)
            parts.append(part)
        admitted = budget.admit([(part.packed_size or 0, 0 if part.problems else part.size) for part in parts])
        for info, part, fits in zip(infos, parts, admitted, strict=True):
            if not fits:
                part.problems.append(budget.refusal(part.location).problem)
            yield info.filename, part, None if part.problems else partial(zips.open_member, span, info, part.location)

    def _charge(self, part: Part, budget: Budget) -> None:
        """Mark the entries whose streams are over a limit, so that nothing later decodes them."""
        entries = [entry for container in part.containers for entry in container.entries]
        entries = [entry for entry in entries if entry.stream.codec != "none" and not (entry.opaque or entry.problem)]
        for entry in entries:
            try:
                self._options.limits.check_unit(entry.stream.span.location(), entry.stream.size)
            except ReadError as error:
                entry.problem = error.problem
        streams = list(dict.fromkeys(entry.stream for entry in entries if not entry.problem))
        fits = dict(zip(streams, budget.admit([(each.span.size, each.size) for each in streams]), strict=True))
        for entry in entries:
            if not fits.get(entry.stream, True):
                entry.problem = budget.refusal(entry.stream.span.location()).problem


def _owns_source(part: Part, span: Span) -> bool:
    return part.parent is None or part.parent.span is None or part.parent.span.source is not span.source


def _open_file(path: str, location: Location) -> Span:
    try:
        return Span(Source.from_path(path), location)
    except OSError as error:
        raise ReadError(location, paths.unreadable(path, error).message) from None
