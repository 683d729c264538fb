"""Child processes that start when they are needed, and are reused. One that dies costs only the call that it had."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, TypeVar, cast

from gpubin.deferred import futures
from gpubin.errors import WorkerError
from gpubin.parallel.threads import batches, job_count, map_batches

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


class StartError(OSError):
    """No process could be started, so the call was not made."""


class Pool:
    """Any thread may call. A fork of the caller must make a pool of its own."""

    def __init__(self, size: int, setup: Callable[[], object] | None = None, *, lean: bool = False) -> None:
        """Each child first calls `setup`. A `lean` one starts sooner: it skips `site`, and leaves no last words."""
        self._size, self._setup, self._lean = size, setup, lean
        self._can_start, self._owner = True, os.getpid()
        self._children: list[Child] = []
        self._idle: list[Child] = []
        self._changed = threading.Condition()
        weakref.finalize(self, _stop_all, self._children, self._owner)

    def call(self, work: Callable[[], R]) -> R:
        """What `work` returns or raises in a child. Raises `WorkerError` if the child dies, or `StartError`."""
        import pickle

        result, error = pickle.loads(self._ask(pickle.dumps(work, pickle.HIGHEST_PROTOCOL)))
        if error is not None:
            raise error
        return cast(R, result)

    def stop(self) -> None:
        """End every child, busy or not. A later call starts another."""
        if os.getpid() == self._owner:
            with self._changed:
                self._idle.clear()
                _stop_all(self._children, self._owner)
                self._changed.notify_all()

    def close(self) -> None:
        self._can_start = False
        self.stop()

    def _wanted(self) -> int:
        return self._size if self._can_start else 0

    def _ask(self, request: bytes) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: self._idle or not self._children or len(self._children) < self._wanted())
            child = self._idle.pop() if self._idle else self._start()
        try:
            reply = child.ask(request) if child.is_ready() else None
        except EOFError:
            raise WorkerError(*self._drop(child)) from None
        except BaseException:
            # After Ctrl-C too, since the next request would get this one's reply.
            self._drop(child)
            raise
        if reply is None:
            raise StartError(self._drop(child)[1].rpartition("\n")[2] or "it ended before it was ready")
        with self._changed:
            if child in self._children:
                self._idle.append(child)
            self._changed.notify_all()
        return reply

    def _start(self) -> "Child":
        from gpubin.parallel.child import Child

        if len(self._children) >= self._wanted():
            raise StartError("no more processes are wanted")
        try:
            self._children.append(Child(self._setup, lean=self._lean))
        except OSError as error:
            raise StartError(*error.args) from None
        return self._children[-1]

    def _drop(self, child: "Child") -> tuple[int, str]:
        with self._changed:
            if child in self._children:
                self._children.remove(child)
            self._changed.notify_all()
        return child.stop()


def _stop_all(children: "list[Child]", owner: int) -> None:
    # A fork of the caller must leave its parent's children alone.
    while children and os.getpid() == owner:
        children.pop().stop()


class Workers(Pool):
    """Python's work on all cores: on threads while there is little of it, and in processes once it repays their start.

    Each batch has a thread, which hands it to a process or else does it itself. So whatever keeps a process from
    starting, or from reading a file, costs time and never changes an answer.
    """

    def __init__(self, jobs: int) -> None:
        super().__init__(min(jobs, _MOST_PROCESSES, max(job_count(None), 2)), lean=True)
        self.jobs = jobs
        self._weight = self._maps = 0
        self._retiring: threading.Timer | None = None
        self._beside: list[Pool] = []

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
            yield from map_batches(partial(self._run, work), weighed, self._size, ahead)
        finally:
            self._count_maps(-1)

    def meanwhile(self, work: Callable[[T], R], items: list[T], weigh: Callable[[T], int]) -> Callable[[], list[R]]:
        """Start on the items in processes of their own, which use the cores that other work leaves idle.

        Gives what finishes them on all cores. A thread would not do, since it waits for Python's lock after each read.
        """
        started: list[futures.Future[R]] = []
        if self.jobs > 1 and os.getpid() == self._owner and sum(map(weigh, items)) > 2 * _BYTES_FOR_A_PROCESS:
            self._beside.append(pool := Pool(self._size // 2, lean=True))
            threads = futures.ThreadPoolExecutor(self._size // 2)
            started = [threads.submit(pool.call, partial(work, item)) for item in items]
            threads.shutdown(wait=False)

        def finish() -> list[R]:
            taken = {place: future for place, future in enumerate(started) if not future.cancel()}
            rest = [place for place in range(len(items)) if place not in taken]
            results = dict(zip(rest, self.map(work, [items[place] for place in rest], weigh), strict=True))
            results |= {place: work(items[place]) if own.exception() else own.result() for place, own in taken.items()}
            if started:
                pool.close()
            return [results[place] for place in range(len(items))]

        return finish

    def close(self) -> None:
        while self._beside:
            self._beside.pop().close()
        super().close()

    def prepare(self, weight: int) -> None:
        """Start the processes for work that is about to be mapped, so that they are ready when it comes."""
        with self._changed, contextlib.suppress(StartError):
            self._weight = max(self._weight, weight)
            while os.getpid() == self._owner and len(self._children) < self._wanted():
                self._idle.append(self._start())

    def stop(self) -> None:
        if self._retiring:
            self._retiring.cancel()
        self._weight = 0
        super().stop()

    def _counted(self, weighed: Iterable[tuple[list[T], int]]) -> Iterator[tuple[list[T], int]]:
        for batch, weight in weighed:
            self._weight += weight
            yield batch, weight

    def _wanted(self) -> int:
        """How many processes the work so far repays. One alone would gain nothing over threads."""
        count = min(self._weight // _BYTES_FOR_A_PROCESS, self._size)
        return count if count > 1 and self._can_start else 0

    def _run(self, work: Callable[[T], R], batch: list[T]) -> list[R]:
        here = partial(_each, work, batch)
        if self._wanted():
            try:
                return self.call(here)
            except StartError:
                self._can_start = False
            except WorkerError:
                if self._can_start:
                    raise
            except Exception:  # noqa: BLE001
                # A file may have been replaced since it was opened. Any other error comes again here.
                pass
        return here()

    def _count_maps(self, change: int) -> None:
        """Processes outlast one map, since another usually follows, but not an input that is left open."""
        with self._changed:
            self._maps += change
            if self._retiring:
                self._retiring.cancel()
            if self._children and not self._maps:
                self._retiring = threading.Timer(_IDLE_SECONDS, self.retire)
                self._retiring.daemon = True
                self._retiring.start()

    def retire(self) -> None:
        with self._changed:
            if not self._maps:
                self.stop()


def _each(work: Callable[[T], R], batch: list[T]) -> list[R]:
    return [work(item) for item in batch]
