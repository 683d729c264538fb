"""Making each container's new contents, on all cores and in bounded memory."""

import contextlib
import hashlib
import threading
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import CodeObject, Container, entry_of, kind_of
from gpubin.io.codecs import Decoder
from gpubin.io.limits import Limits
from gpubin.io.pieces import Piece, joined, length
from gpubin.io.span import Span
from gpubin.parallel.threads import ordered_map
from gpubin.rewrite.plan import Spool
from gpubin.vendors.entry import Revision
from gpubin.vendors.history import History

# Decoded bytes in work at once. Each is held up to three times, and a compressor's tables take as much again.
_ROOM = 128 << 20


class ContainerJob(Struct, frozen=True, kw_only=True):
    container: Container
    kept: set[CodeObject]
    strip: bool
    codecs: Mapping[CodeObject, str]
    history: History


class Revised(Struct, kw_only=True):
    pieces: list[Piece] | None
    """None if the container stays as it is."""
    altered: dict[CodeObject, str]
    unstripped: list[str]
    """For each image that keeps its debug data, why."""


class _Room:
    """Makes threads wait while others hold too much. A job larger than the room runs alone."""

    def __init__(self) -> None:
        self._taken, self._changed = 0, threading.Condition()

    @contextlib.contextmanager
    def taking(self, size: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._taken or self._taken + size <= _ROOM)
            self._taken += size
        try:
            yield
        finally:
            with self._changed:
                self._taken -= size
                self._changed.notify_all()


def revise_all(jobs: Sequence[ContainerJob], inventory: Inventory, spool: Spool) -> Iterator[Revised]:
    room = _Room()

    def revise(job: ContainerJob) -> Revised:
        with room.taking(_work(job)):
            result = _revise(job, inventory.limits)
            result.pieces = result.pieces and spool.hold(result.pieces, job.container.span.location())
            return result

    return ordered_map(revise, jobs, inventory.jobs, _work)


def _work(job: ContainerJob) -> int:
    """The bytes to decode. Dropping an image takes none, unless it shares its stream."""
    entries = (entry_of(image) for image in job.kept if job.strip or image in job.codecs or image.stored_estimated)
    return sum(stream.size for stream in {entry.stream for entry in entries})


def _revise(job: ContainerJob, limits: Limits) -> Revised:
    span, images = job.container.span, job.container.objects
    outcomes = dict(_stripped(job, limits)) if job.strip else {}
    unstripped = [why for why in outcomes.values() if isinstance(why, str)]
    replaced = {index: code for index, code in outcomes.items() if isinstance(code, bytes)}
    stripped = replaced.keys() | {index for index in outcomes if entry_of(images[index]).identifier}
    keep = [image in job.kept for image in images]
    codecs = {index: job.codecs[image] for index, image in enumerate(images) if image in job.codecs}
    # No verdict depends on an empty container, whose images can be smaller than a history, or on a stripping.
    is_optional = bool(stripped) if all(keep) else job.history.is_small
    histories = [job.history, job.container.history] if is_optional else [job.history]
    # Compressing again can, rarely, lose more than was gained. Less is then tried, and at last the container stays.
    for new, headers in [(replaced, stripped), ({}, set[int]())] if stripped else [(replaced, stripped)]:
        for history in histories if headers or codecs or not all(keep) else ():
            pieces = job.container.rewritten(Revision(keep, new, codecs, history=history, stripped=headers), limits)
            if length(pieces) < span.size or (length(pieces) == span.size and joined(pieces) != span.read()):
                altered = {images[index]: _sha256(images[index], data) for index, data in new.items()}
                return Revised(pieces=pieces, altered=altered, unstripped=unstripped)
        unstripped += ["that would otherwise grow"] * len(new)
    return Revised(pieces=None, altered={}, unstripped=unstripped)


def _sha256(image: CodeObject, data: bytes) -> str:
    """As `payloads.sha256` will give it."""
    return hashlib.sha256(data.rstrip(b"\0") if kind_of(image).is_text else data).hexdigest()


def _stripped(job: ContainerJob, limits: Limits) -> Iterator[tuple[int, bytes | str | None]]:
    decoder, stream, decoded = Decoder(), None, memoryview(b"")
    for index, image in enumerate(job.container.objects):
        entry, strip = entry_of(image), kind_of(image).strip
        if image not in job.kept:
            continue
        if strip is None or entry.opaque:
            # Compilers name the source only in a build with debug data.
            yield index, "that gpubin cannot rewrite, such as LTO-IR" if entry.identifier else None
            continue
        if entry.stream is not stream:
            stream, decoded = entry.stream, decoder.decode(entry.stream)
        span = Span.of(decoded, image.location).sub(entry.start or 0, entry.decoded_size)
        yield index, strip(span, limits.meter(span))
