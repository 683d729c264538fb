"""Decoding one stream and working on the objects in it. A task can be pickled, so any executor can run it."""

from collections.abc import Callable
from typing import Generic, TypeVar

from msgspec import Struct, structs

from gpubin import registry
from gpubin.deferred import hashlib
from gpubin.errors import ReadError, as_error
from gpubin.io.codecs import Decoder, Stream, decode_start
from gpubin.io.limits import Limits
from gpubin.io.span import Span
from gpubin.model import BuildInfo, Contents, Detail, Kernel, Location, Occupancy, Problem
from gpubin.vendors.clues import may_match
from gpubin.vendors.entry import Entry

R = TypeVar("R")

_LARGE = 64 << 20
_LARGEST_KEPT = 128 << 20
# Opening even an empty object takes as long as decoding this many bytes.
_COST_OF_AN_OBJECT = 32 << 10


class Payload(Struct, frozen=True):
    """One object's decoded bytes, which are valid only while the work on them lasts."""

    entry: Entry
    span: Span
    limits: Limits
    problems: list[Problem]
    """For a fault that does not stop the work."""


class DecodeTask(Struct, Generic[R]):
    steps: list[tuple[Entry, Callable[[Payload], R]]]
    """Objects that share a stream, each with the work to do on it: a top-level function, or a `partial` of one."""
    limits: Limits


class Decoded(Struct, Generic[R]):
    result: R | None
    problems: list[Problem]
    failure: Problem | None = None
    """Why there is no result. It is among the problems too."""


class _Workspace:
    """A buffer, and the stream that it holds, which the next object usually shares."""

    def __init__(self) -> None:
        self._decoder = Decoder()
        self._stream: Stream | None = None
        self._result: Span | Problem | None = None

    def decoded(self, stream: Stream) -> Span:
        if self._stream is not stream or self._result is None:
            self._stream, self._result = stream, None
            origin = structs.replace(stream.span.location(), decoded_offset=0)
            try:
                self._result = Span.of(self._decoder.decode(stream), origin)
            except ReadError as error:
                self._result = error.problem
        if isinstance(self._result, Problem):
            raise as_error(self._result)
        return self._result


# Buffers are reused between tasks, since fresh memory costs as much as decoding into it.
_idle: list[_Workspace] = []


def free_buffers() -> None:
    _idle.clear()


def decode(task: DecodeTask[R]) -> list[Decoded[R]]:
    """One result for each step. A fault in the bytes is returned, never raised."""
    try:
        workspace = _idle.pop()
    except IndexError:
        workspace = _Workspace()
    results: list[Decoded[R]] = []
    for entry, work in task.steps:
        problems: list[Problem] = []
        try:
            results.append(Decoded(work(Payload(entry, _span(entry, workspace), task.limits, problems)), problems))
        except ReadError as error:
            results.append(Decoded(None, [*problems, error.problem], error.problem))
    _idle.append(workspace)
    return results


def decode_and_forget(task: DecodeTask[R]) -> list[Decoded[R]]:
    """As `decode`, but a huge buffer is not kept, or in time every worker would hold one."""
    results = decode(task)
    if weight(task) > _LARGEST_KEPT:
        free_buffers()
    return results


def weight(task: DecodeTask[R]) -> int:
    return task.steps[0][0].stream.size + _COST_OF_AN_OBJECT * len(task.steps)


def _span(entry: Entry, workspace: _Workspace) -> Span:
    stream = entry.stream
    if entry.problem is not None and not (entry.opaque and registry.index().kinds[entry.kind].undecodable):
        raise as_error(entry.problem)
    if stream.size > _LARGE and stream.codec in ("zstd", "lz4") and entry.start is None and not entry.opaque:
        _check_start(entry)
    whole = stream.span if entry.opaque or stream.codec == "none" else workspace.decoded(stream)
    return whole if entry.start is None else whole.sub(entry.start, entry.size, "entry")


def _check_start(entry: Entry) -> None:
    """Look at the first bytes of a large stream before spending memory on the rest, which may be a bomb's zeros."""
    stream = entry.stream
    if not registry.index().kinds[entry.kind].starts_well(decode_start(stream, 64)):
        raise stream.span.damage(f"declares {stream.size:,} bytes of {entry.kind}, but does not start as one")


def location_of(entry: Entry) -> Location:
    if entry.start is not None and entry.stream.codec == "none":
        return entry.stream.span.location(entry.start)
    return structs.replace(entry.stream.span.location(), decoded_offset=entry.start)


def file_bytes(payload: Payload) -> memoryview:
    """The object as a file of its own."""
    view, entry = payload.span.view(), payload.entry
    # Only a container's entry has flags. A text file of its own may be UTF-16, where NULs are part of the text.
    if registry.index().kinds[entry.kind].is_text and entry.flags is not None:
        return memoryview(view.tobytes().partition(b"\0")[0])
    return view


def sha256(payload: Payload) -> str:
    return hashlib.sha256(file_bytes(payload)).hexdigest()


def contents(detail: Detail, payload: Payload) -> Contents:
    entry, index = payload.entry, registry.index()
    read = index.kinds[entry.kind].read
    found = read(payload.span, detail, payload.limits.meter(payload.span)) if read else Contents(None, [])
    if entry.target and found.target and entry.target != found.target:
        vendor = index.vendor_of(entry.target)
        if vendor is None or vendor is not index.vendor_of(found.target) or vendor.conflict(entry.target, found.target):
            message = f"listed as {entry.target}, but the code itself says {found.target}"
            payload.problems.append(Problem(location_of(entry), "mismatch", message))
    if detail.clues is not None:
        found.kernels = [kernel for kernel in found.kernels if may_match(detail.clues, kernel.name)]
    if detail.occupancy:
        found.kernels = [_with_occupancy(kernel, entry.target or found.target, detail) for kernel in found.kernels]
    if detail.build and (debug := index.kinds[entry.kind].debug):
        found.debug, found.debug_bytes = debug(payload.span, entry, payload.limits.meter(payload.span))
    return found


def debug_bytes(payload: Payload) -> int:
    read = registry.index().kinds[payload.entry.kind].debug
    return read(payload.span, payload.entry, payload.limits.meter(payload.span))[1] if read else 0


def build(payload: Payload) -> BuildInfo:
    read = registry.index().kinds[payload.entry.kind].build
    return read(payload.span, payload.entry, payload.limits.meter(payload.span)) if read else BuildInfo()


def occupancy_of(kernel: Kernel, target: str | None, block: int | None = None, shared: int = 0) -> Occupancy | None:
    """Only a kernel's machine code has one. `shared` is the dynamic shared memory."""
    vendor = registry.index().vendor_of(target) if kernel.is_kernel and kernel.registers is not None else None
    return vendor.occupancy(kernel, target, block, shared) if vendor and target else None


def _with_occupancy(kernel: Kernel, target: str | None, detail: Detail) -> Kernel:
    if (fit := occupancy_of(kernel, detail.runs_as or target, detail.block, detail.dynamic_shared)) is None:
        return kernel
    share, limits, blocks, waves = fit.fraction, fit.limited_by, fit.blocks_per_sm, fit.waves_per_simd
    return structs.replace(kernel, occupancy=share, limited_by=limits, blocks_per_sm=blocks, waves_per_simd=waves)
