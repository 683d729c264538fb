"""One opened set of inputs: walked once, on demand, and decoded on all cores."""

import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from msgspec import structs

from gpubin.errors import DamageError, LimitError, ReadError, UnsupportedError, UsageError
from gpubin.inventory import objects, paths
from gpubin.inventory.locate import Options
from gpubin.inventory.objects import CodeObject, entry_of
from gpubin.inventory.parts import Container, Part
from gpubin.inventory.walk import Walk
from gpubin.io.codecs import Decoder, Stream, decode_start, lz4_start
from gpubin.io.output import StrPath, same_file
from gpubin.io.source import Shelf
from gpubin.io.span import Span
from gpubin.io.threads import job_count, ordered_map
from gpubin.io.units import apportion
from gpubin.model import Contents, Detail, Problem
from gpubin.vendors.entry import Entry, payload_kind

R = TypeVar("R")

_LARGE = 64 << 20
_ERRORS = {error.kind: error for error in (DamageError, UnsupportedError, LimitError)}


class Inventory:
    def __init__(self, inputs: Sequence[str | bytes], options: Options, jobs: int | None) -> None:
        for given in inputs:
            if isinstance(given, str):
                paths.check_input(given)
        self.inputs = inputs
        self.limits = options.limits
        self.jobs = job_count(jobs)
        self.on_progress: Callable[[str], object] = lambda _: None
        self._shelf = Shelf()
        self._walk = Walk(options, self.jobs, self._shelf).parts(inputs)
        self._walk_lock = threading.RLock()
        self._parts: list[Part] = []
        self._numbers = itertools.count(1)
        self._later_problems: dict[Problem, None] = {}
        self._local = threading.local()
        self._decoding: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()
        self._closed = self._interrupted = False

    def close(self) -> None:
        self._closed = True
        for results in list(self._decoding):
            # One that another thread is running cannot be closed, and ends at its next object.
            with contextlib.suppress(ValueError):
                results.close()
        with self._walk_lock:
            self._walk.close()
        self._shelf.close()
        self._local = threading.local()

    def folders(self) -> list[str]:
        """The inputs that are folders, spelled as locations spell them."""
        return [paths.shown(given) for given in self.inputs if isinstance(given, str) and os.path.isdir(given)]

    def refuse_overwriting(self, output: StrPath) -> None:
        """Raise if writing `output` would replace an input, or a file with GPU code in an input folder."""
        if os.path.exists(output):
            files = [given for given in self.inputs if isinstance(given, str)]
            files += {part.location.file for part in self.parts() if part.containers}
            if any(same_file(output, file) for file in files):
                raise UsageError(f"{os.fspath(output)} is an input, and inputs are never changed")

    def parts(self) -> Iterator[Part]:
        for index in itertools.count():
            with self._walk_lock:
                self._check_open()
                if index == len(self._parts) and not self._advance():
                    return
            yield self._parts[index]

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError("the input has been closed")

    def _advance(self) -> bool:
        # A generator that an exception went through looks finished, which would pass for the end of the input.
        if self._interrupted:
            raise UsageError("reading this input was interrupted; open it again")
        self._interrupted = True
        part = next(self._walk, None)
        if part is not None:
            self._adopt(part)
        self._interrupted = False
        return part is not None

    def _adopt(self, part: Part) -> None:
        self.on_progress(f"reading {part.location.path}")
        for container in part.containers:
            stored = _stored_sizes(container.entries)
            for entry in container.entries:
                container.objects.append(
                    CodeObject(self, entry, next(self._numbers), container.found_by, stored[entry])
                )
            part.problems += dict.fromkeys(entry.problem for entry in container.entries if entry.problem)
        self._parts.append(part)

    def objects(self) -> Iterator[CodeObject]:
        for part in self.parts():
            yield from part.objects

    def moved_containers(self, part: Part) -> list[Container]:
        """What the kpack archives among the inputs hold for a library whose code was moved out of it."""
        reference = part.moved_to
        archived = (each for other in self._parts for each in other.containers if each.format == "kpack")
        return [each for each in archived if reference and reference.owns(each.entries[0].label or "")]

    def problems(self) -> list[Problem]:
        """Everything met so far, in an order that does not depend on the threads. Finishes the walk."""
        parts = self._parts if self._closed else list(self.parts())
        found = [problem for part in parts for problem in part.problems]
        for part in parts:
            if part.moved_to is not None and not self.moved_containers(part):
                where = ", ".join(part.moved_to.kpack_search_paths) or "an unnamed path"
                message = f"its GPU code was moved to a kpack archive ({where}); add that archive to the inputs"
                found.append(Problem(part.location, "missing", message))
        later = sorted(self._later_problems, key=_place)
        return list(dict.fromkeys([*found, *later]))

    def raise_first_problem(self) -> None:
        for problem in self.problems():
            raise _error(problem)

    def report(self, problem: Problem) -> None:
        getattr(self._local, "held_back", self._later_problems)[problem] = None

    def with_payload(self, found: CodeObject, use: Callable[[Span], R]) -> R:
        """Call `use` on the object's decoded bytes, which are valid only during the call."""
        self._check_open()
        try:
            return use(self._payload(found))
        except ReadError as error:
            self.report(error.problem)
            raise

    def _payload(self, found: CodeObject) -> Span:
        entry = entry_of(found)
        stream = entry.stream
        if entry.problem is not None and not (entry.opaque and entry.kind in ("unknown", "ltoir")):
            raise _error(entry.problem)
        if stream.size > _LARGE and stream.codec in ("zstd", "lz4") and entry.start is None and not entry.opaque:
            _check_start(entry)
        whole = stream.span if entry.opaque or stream.codec == "none" else self._decoded(stream)
        return whole if entry.start is None else whole.sub(entry.start, entry.size, "entry")

    def _decoded(self, stream: Stream) -> Span:
        # The thread's buffer still holds the last stream, which the next object usually shares.
        local = self._local
        if getattr(local, "stream", None) is not stream:
            local.stream = None
            local.decoder = getattr(local, "decoder", None) or Decoder()
            origin = structs.replace(stream.span.location(), decoded_offset=0)
            try:
                local.result = Span.of(local.decoder.decode(stream), origin)
            except ReadError as error:
                local.result = error
            local.stream = stream
        if isinstance(local.result, ReadError):
            raise local.result
        result: Span = local.result
        return result

    def map(
        self, wanted: Iterable[CodeObject], use: Callable[[CodeObject, Span], R]
    ) -> Generator[tuple[CodeObject, R | None], None, None]:
        """Call `use` on each object's decoded bytes, on all cores. An object that fails gives None and a problem."""

        def attempt(found: CodeObject) -> tuple[CodeObject, R | None, dict[Problem, None]]:
            # Threads run ahead. Their problems count only once the caller gets that far, or `jobs` would show.
            local, problems = self._local, dict[Problem, None]()
            local.held_back = problems
            try:
                return found, self.with_payload(found, lambda payload: use(found, payload)), problems
            except ReadError:
                return found, None, problems
            finally:
                del local.held_back

        # Objects that share a stream stay together, so that it is decoded once.
        units = (list(unit) for _, unit in itertools.groupby(wanted, lambda found: entry_of(found).stream))
        results = ordered_map(lambda unit: list(map(attempt, unit)), units, self.jobs, _unit_size)
        self._decoding.add(results)
        try:
            for unit in results:
                self.on_progress(f"decoding object {unit[0][0].id:,} in {unit[0][0].location.path}")
                for found, result, problems in unit:
                    self._later_problems.update(problems)
                    yield found, result
            self._check_open()
        finally:
            results.close()

    def contents(self, wanted: Iterable[CodeObject], detail: Detail) -> Iterator[tuple[CodeObject, Contents]]:
        """The kernels of each object that has readable ones."""
        readable = filter(objects.has_readable_kernels, wanted)
        for found, result in self.map(readable, lambda found, payload: objects.contents(found, payload, detail)):
            if result is not None:
                yield found, result


def _check_start(entry: Entry) -> None:
    """Look at the first bytes of a large stream before spending memory on the rest, which may be a bomb's zeros."""
    stream = entry.stream
    start = lz4_start(stream.span, 64) if stream.codec == "lz4" else decode_start(stream, 64)
    if "ptx" in entry.kind:
        believable = start[:1].isspace() or start[:1] in (b".", b"/")
    elif stream.codec == "lz4":
        believable = entry.kind != "cubin" or start.startswith(b"\x7fELF")
    else:
        believable = entry.kind not in ("cubin", "amdgpu") or payload_kind(start) is not None
    if not believable:
        raise entry.stream.span.damage(
            f"declares {entry.stream.size:,} bytes of {entry.kind}, but does not start as one"
        )


def _error(problem: Problem) -> ReadError:
    return _ERRORS.get(problem.kind, ReadError)(problem.location, problem.message)


def _unit_size(unit: list[CodeObject]) -> int:
    return entry_of(unit[0]).stream.size


def _place(problem: Problem) -> tuple[object, ...]:
    location = problem.location
    return location.path, location.offset or 0, location.decoded_offset or 0, problem.message


def _stored_sizes(entries: list[Entry]) -> dict[Entry, int]:
    """A compressed stream that several entries share is split in proportion to their decoded sizes."""
    sizes: dict[Entry, int] = {}
    sharing: dict[Stream, list[Entry]] = {}
    for entry in entries:
        if entry.start is None:
            sizes[entry] = entry.stream.span.size
        elif entry.stream.codec == "none":
            sizes[entry] = 0 if entry.problem else entry.size
        else:
            sharing.setdefault(entry.stream, []).append(entry)
    for stream, members in sharing.items():
        sizes.update(zip(members, apportion(stream.span.size, [each.size for each in members]), strict=True))
    return sizes
