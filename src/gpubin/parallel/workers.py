"""Python's work on all cores: on threads while there is little of it, and in processes once it repays their start.

Each batch has a thread, which hands it to a process or else does it itself. So whatever keeps a process from starting,
or from reading a file, costs time and never changes an answer.
"""

import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, TypeVar, cast

from gpubin.errors import ReadError, WorkerError
from gpubin.parallel.cores import job_count
from gpubin.parallel.threads import batches, map_batches

if TYPE_CHECKING:
    from gpubin.parallel.child import Child

T = TypeVar("T")
R = TypeVar("R")

# Work is weighed in bytes to decode. A process takes as long to start as this many do.
_BYTES_FOR_A_PROCESS = 64 << 20
_BATCH_BYTES = 16 << 20
# Each takes 30 MB and a buffer, and the one process that collects their results could not keep up with more.
_MOST_PROCESSES = 16
_IDLE_SECONDS = 2.0


class Workers:
    def __init__(self, jobs: int) -> None:
        self.jobs = jobs
        self._most = min(jobs, _MOST_PROCESSES, max(job_count(None), 2))
        self._weight = self._maps = 0
        self._can_start = True
        self._owner = os.getpid()
        self._children: list[Child] = []
        self._idle: list[Child] = []
        self._changed = threading.Condition()
        self._retiring: threading.Timer | None = None
        weakref.finalize(self, _stop_all, self._children, self._owner)

    def map(
        self, work: Callable[[T], R], items: Iterable[T], weigh: Callable[[T], int], ahead: int = 0
    ) -> Generator[R, None, None]:
        """`map`, in order. `work` may run twice or in another process, so it must not change anything."""
        if self.jobs == 1 or os.getpid() != self._owner:
            yield from map(work, items)
            return
        self._count_maps(1)
        try:
            weighed = self._counted(batches(items, weigh, _BATCH_BYTES))
            yield from map_batches(partial(self._run, work), weighed, self._most, ahead)
        finally:
            self._count_maps(-1)

    def prepare(self, weight: int) -> None:
        """Start the processes for work that is about to be mapped, so that they are ready when it comes."""
        with self._changed:
            self._weight = max(self._weight, weight)
            while os.getpid() == self._owner and (child := self._start()):
                self._idle.append(child)

    def close(self) -> None:
        self._can_start = False
        self._retire(even_if_busy=True)

    def _counted(self, weighed: Iterable[tuple[list[T], int]]) -> Iterator[tuple[list[T], int]]:
        for batch, weight in weighed:
            self._weight += weight
            yield batch, weight

    def _wanted(self) -> int:
        """How many processes the work so far repays. One alone would gain nothing over threads."""
        count = min(self._weight // _BYTES_FOR_A_PROCESS, self._most)
        return count if count > 1 and self._can_start else 0

    def _run(self, work: Callable[[T], R], batch: list[T]) -> list[R]:
        here = partial(_each, work, batch)
        if not self._wanted():
            return here()
        import pickle

        try:
            request = pickle.dumps(here, pickle.HIGHEST_PROTOCOL)
        except (OSError, ReadError):
            return here()
        reply = self._ask(request)
        try:
            return cast(list[R], pickle.loads(reply)) if reply else here()
        except OSError:
            # It names a file that has been replaced meanwhile.
            return here()

    def _ask(self, request: bytes) -> bytes:
        child = self._take()
        if child is None:
            return b""
        try:
            if not child.is_ready():
                self._can_start = False
                self._drop(child)
                return b""
            reply = child.ask(request)
        except BaseException as error:
            # After Ctrl-C too, since the next request would get this one's reply.
            status = self._drop(child)
            if not isinstance(error, EOFError | ValueError):
                raise
            if not self._can_start:
                return b""
            raise WorkerError(status) from None
        with self._changed:
            self._idle.append(child)
            self._changed.notify_all()
        return reply

    def _take(self) -> "Child | None":
        with self._changed:
            self._changed.wait_for(lambda: self._idle or not self._children or len(self._children) < self._wanted())
            return self._idle.pop() if self._idle else self._start()

    def _start(self) -> "Child | None":
        if len(self._children) >= self._wanted():
            return None
        from gpubin.parallel.child import Child

        try:
            self._children.append(Child())
        except OSError:
            self._can_start = False
            return None
        return self._children[-1]

    def _drop(self, child: "Child") -> int:
        with self._changed:
            if child in self._children:
                self._children.remove(child)
            self._changed.notify_all()
        return child.stop()

    def _count_maps(self, change: int) -> None:
        """Processes outlast one map, since another usually follows, but not an input that is left open."""
        with self._changed:
            self._maps += change
            if self._retiring:
                self._retiring.cancel()
            if self._children and not self._maps:
                self._retiring = threading.Timer(_IDLE_SECONDS, self._retire)
                self._retiring.daemon = True
                self._retiring.start()

    def _retire(self, *, even_if_busy: bool = False) -> None:
        if os.getpid() != self._owner:
            return
        with self._changed:
            if even_if_busy or not self._maps:
                if self._retiring:
                    self._retiring.cancel()
                self._idle.clear()
                self._weight = 0
                _stop_all(self._children, self._owner)
                self._changed.notify_all()


def _each(work: Callable[[T], R], batch: list[T]) -> list[R]:
    return [work(item) for item in batch]


def _stop_all(children: "list[Child]", owner: int) -> None:
    # A fork of the caller must leave its parent's workers alone.
    while children and os.getpid() == owner:
        children.pop().stop()
