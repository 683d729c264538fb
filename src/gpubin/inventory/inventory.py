"""A set of inputs that is walked once, on demand, and decoded on all cores."""

import contextlib
import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

from gpubin.errors import UsageError, as_error
from gpubin.inventory import copies, payloads
from gpubin.inventory.inputs import Admits, Found, Given, Options, Piped, Process, check_input, mappings, title
from gpubin.inventory.objects import (
    CodeObject,
    Container,
    PackedContainers,
    Part,
    entry_of,
    has_readable_kernels,
)
from gpubin.inventory.payloads import DecodeTask, Payload
from gpubin.inventory.walk.walk import Walk
from gpubin.io.output import StrPath, refuse_inputs, refuse_replacing
from gpubin.io.source import KeptSources
from gpubin.io.span import escaped
from gpubin.io.units import apportion, listed
from gpubin.iterables import collected
from gpubin.model import Contents, Detail, Problem, Progress
from gpubin.parallel.pool import Workers
from gpubin.parallel.threads import job_count, ordered_map
from gpubin.vendors.entry import Entry

if TYPE_CHECKING:
    from gpubin.inventory.memory.memory import FileMemory
    from gpubin.inventory.moved import MovedCode
    from gpubin.vendors.interface import Support

R = TypeVar("R")


class Inventory:
    def __init__(self, inputs: list[Given], options: Options, jobs: int | None, admits: Admits | None = None) -> None:
        for given in inputs:
            if isinstance(given, str | Found):
                check_input(given if isinstance(given, str) else given.path)
            elif isinstance(given, Process):
                mappings(given.pid)
        self.inputs, self.limits, self.platform, self.jobs = inputs, options.limits, options.platform, job_count(jobs)
        self.options, self._admits = options, admits
        self.on_progress: Progress = lambda _: None
        self.memory: FileMemory | None = None
        """It can be set while `is_unread`."""
        self.is_unread = True
        self._kept_sources = KeptSources()
        self.workers = Workers(self.jobs)
        self._walk = self._walked()
        self._walk_lock = threading.RLock()
        self._parts: list[Part] = []
        self._object_count = 0
        self._marked: set[Part] = set()
        self._later_problems: dict[Problem, None] = {}
        self._paths_at_fault: set[str] = set()
        self._decoding: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()
        self._closed = self._interrupted = self._is_walked = False

    def _walked(self) -> Generator[Part, None, None]:
        self.is_unread = False
        walk = Walk(self.options, self.workers, self._kept_sources, self._show_part)
        yield from walk.parts(self.inputs, self._admits, self.memory)
        self._is_walked = True

    def close(self) -> None:
        self._closed = True
        self.workers.close()
        for results in list(self._decoding):
            # One that another thread is running cannot be closed, and ends at its next object.
            with contextlib.suppress(ValueError):
                results.close()
        with self._walk_lock:
            self._walk.close()
        self._kept_sources.close()
        payloads.free_buffers()

    def dismiss_workers(self) -> None:
        """Frees their memory, unless they are at work. Later work starts new ones."""
        self.workers.retire()

    def _show_part(self, part: Part) -> None:
        self.on_progress(f"reading {part.location.path}")

    def titles(self) -> list[str]:
        return list(map(title, self.inputs))

    def notes(self) -> list[str]:
        """What users should know about the parts read so far, although it is no fault."""
        found = [f"{part.location.path}: {note}" for part in self._parts for note in part.notes]
        if odd := [part.location.path for part in self._parts if part.is_odd_test_data]:
            found.append(f"not read in full, and taken for test data: {listed(odd, 1)}")
        if leftovers := [part.location.path for part in self._parts if part.is_leftover]:
            step = "delete that" if all(path.endswith(".tmp") for path in leftovers) else "run it again to finish"
            advice = f"if it is not still running, {step}"
            found.append(f"a run of gpubin was cut short, and left {listed(leftovers, 1)}; {advice}")
        return found

    def folders(self) -> list[str]:
        """The inputs that are folders, spelled as locations spell them."""
        return [escaped(given) for given in self.inputs if isinstance(given, str) and os.path.isdir(given)]

    def check_output(self, output: StrPath, kind: str, is_earlier: Callable[[str], bool], *, force: bool) -> None:
        """As `refuse_replacing`. Not even `force` replaces an input, or a file with GPU code in an input folder."""
        refuse_inputs(output, self._named_files())
        refuse_replacing(output, kind, is_earlier, force=force)
        # Last, because this takes the whole walk.
        refuse_inputs(output, (part.location.file for part in self.parts() if part.containers))

    def _named_files(self) -> Iterator[str | int]:
        for given in self.inputs:
            if isinstance(given, str):
                yield given
            elif isinstance(given, Piped):
                with contextlib.suppress(OSError, AttributeError):
                    yield given.file.fileno()

    def parts(self) -> Iterator[Part]:
        return iter(self._parts) if self._is_walked and not self._closed else self._parts_as_they_come()

    def _parts_as_they_come(self) -> Iterator[Part]:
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
        if (part := next(self._walk, None)) is not None:
            self._adopt(part)
        self._interrupted = False
        return part is not None

    def _adopt(self, part: Part) -> None:
        if isinstance(part.containers, PackedContainers):
            part.containers.on_unpacking = partial(self._number, self._object_count)
            self._object_count += part.containers.object_count
        elif part.containers:
            self._object_count = self._number(self._object_count, part.containers)
            for container in part.containers:
                part.problems += dict.fromkeys(entry.problem for entry in container.entries if entry.problem)
        self._parts.append(part)

    def _number(self, count: int, containers: list[Container]) -> int:
        """Gives the containers their objects, which come after `count` others. Returns the new count."""
        for container in containers:
            entries, found_by = container.entries, container.found_by
            sizes = enumerate(zip(entries, _stored_sizes(entries), strict=True), count + 1)
            container.objects = [CodeObject(self, entry, number, found_by, size) for number, (entry, size) in sizes]
            count += len(entries)
        return count

    def objects(self) -> Iterator[CodeObject]:
        return itertools.chain.from_iterable(self.by_library(self.parts()))

    def by_library(self, parts: Iterable[Part]) -> Iterator[list[CodeObject]]:
        """The objects of each library, all of whose parts must be among these."""
        for library, group in itertools.groupby(parts, lambda part: part.library):
            # Looking for the end of any other group would wait for the next file to be read.
            own = list(itertools.islice(group, None if library.is_library_archive else 1))
            if library not in self._marked and any(part.containers for part in own):
                copies.mark(own)
                self._marked.add(library)
            yield [found for part in own for found in part.objects]

    def with_kernels_once(self, matches: Callable[[CodeObject], bool], *, relocatable: bool) -> Iterator[CodeObject]:
        """Those that match, and unless `relocatable` is set, without the copies from before a device link."""
        if relocatable:
            return filter(matches, self.objects())
        return copies.without_copies(list(filter(matches, own)) for own in self.by_library(self.parts()))

    def moved_containers(self, part: Part) -> list[Container]:
        """What the archives among the inputs hold for a library whose code was moved, where its loader looks."""
        return self._moved_code.containers(part) if part.moved_to else []

    def moved_support(self, vendor: str) -> Iterator["Support"]:
        """For that vendor's libraries whose code was moved: what each archive lacks."""
        moved = (part for part in self.parts() if part.moved_to and part.moved_to.vendor == vendor)
        return filter(None, (self._moved_code.support(part) for part in moved))

    @cached_property
    def _moved_code(self) -> "MovedCode":
        from gpubin.inventory.moved import MovedCode

        return MovedCode(self._parts if self._closed else list(self.parts()))

    def problems(self) -> list[Problem]:
        """Everything met so far, in an order that does not depend on the threads. Finishes the walk."""
        parts = self._parts if self._closed else list(self.parts())
        found = [problem for part in parts for problem in part.problems]
        found += filter(None, (self._moved_code.problem(part) for part in parts if part.moved_to))
        later = sorted(self._later_problems, key=_place)
        return list(dict.fromkeys([*found, *later]))

    def are_faultless(self, parts: Sequence[Part]) -> bool:
        """Whether no problem has been met in them so far."""
        return not any(part.problems or part.location.path in self._paths_at_fault for part in parts)

    def raise_first_problem(self) -> None:
        for problem in self.problems():
            raise as_error(problem)

    def report(self, *problems: Problem) -> None:
        for problem in problems:
            self._later_problems[problem] = None
            self._paths_at_fault.add(problem.location.path)

    def with_payload(self, found: CodeObject, work: Callable[[Payload], R]) -> R:
        """Do `work` on one object's decoded bytes, and raise if that fails."""
        self._check_open()
        [decoded] = payloads.decode(DecodeTask([(entry_of(found), work)], self.limits))
        self.report(*decoded.problems)
        if decoded.failure is not None:
            raise as_error(decoded.failure)
        return cast(R, decoded.result)

    def run(
        self, steps: Iterable[tuple[CodeObject, Callable[[Payload], R]]], *, parses: bool = False
    ) -> Generator[tuple[CodeObject, R | None], None, None]:
        """Do each object's own work on its decoded bytes, on all cores. One that fails gives None and a problem.

        Work that `parses` is mostly Python and changes nothing, so it may go to other processes.
        """
        waiting = deque[list[CodeObject]]()

        def tasks() -> Iterator[DecodeTask[R]]:
            """Objects that share a stream stay together, so that it is decoded once."""
            for stream, group in itertools.groupby(steps, lambda step: entry_of(step[0]).stream):
                stream.span.source.make_ready()
                sharing = list(group)
                waiting.append([found for found, _ in sharing])
                yield DecodeTask([(entry_of(found), work) for found, work in sharing], self.limits)

        if parses:
            if not self._parts:
                # The other cores would be idle while the first large file is opened.
                files = [given for given in self.inputs if isinstance(given, str) and os.path.isfile(given)]
                self.workers.prepare(sum(map(os.path.getsize, files)))
            results = self.workers.map(payloads.decode_and_forget, tasks(), payloads.weight)
        else:
            results = ordered_map(payloads.decode, tasks(), self.jobs, payloads.weight)
        self._decoding.add(results)
        try:
            for outcomes in results:
                self._check_open()
                sharing = waiting.popleft()
                self.on_progress(f"decoding object {sharing[0].id:,} in {sharing[0].location.path}")
                for found, decoded in zip(sharing, outcomes, strict=True):
                    # Workers run ahead. Their problems count only once the caller gets that far, or `jobs` would show.
                    self.report(*decoded.problems)
                    yield found, decoded.result
            self._check_open()
        finally:
            results.close()

    def map(self, wanted: Iterable[CodeObject], work: Callable[[Payload], R]) -> Iterator[tuple[CodeObject, R | None]]:
        return self.run((found, work) for found in wanted)

    def contents(self, wanted: Iterable[CodeObject], detail: Detail) -> Iterator[tuple[CodeObject, Contents]]:
        """The kernels of each object that has readable ones."""
        return self.parsed(wanted, partial(payloads.contents, detail))

    def parsed(self, wanted: Iterable[CodeObject], work: Callable[[Payload], R]) -> Iterator[tuple[CodeObject, R]]:
        """What `work` makes of each object that has readable kernels, unless it fails."""
        for found, result in self.run(((each, work) for each in wanted if has_readable_kernels(each)), parses=True):
            if result is not None:
                yield found, result


def _place(problem: Problem) -> tuple[object, ...]:
    location = problem.location
    return location.path, location.offset or 0, location.decoded_offset or 0, problem.message


def _stored_sizes(entries: list[Entry]) -> Iterable[int]:
    """A compressed stream that several entries share is split in proportion to their decoded sizes."""
    sizes = {entry: entry.stream.span.size for entry in entries}
    for stream, members in collected((entry.stream, entry) for entry in entries if entry.start is not None).items():
        own = [0 if entry.problem and stream.codec == "none" else entry.size for entry in members]
        sizes.update(zip(members, own if stream.codec == "none" else apportion(stream.span.size, own), strict=True))
    return sizes.values()
