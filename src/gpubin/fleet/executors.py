"""Where a scan's work runs, in local processes or on a Dask cluster, and which input it was when a worker dies."""

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Executor, Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

from gpubin import version
from gpubin.errors import ClusterError, GpubinError, MissingExtraError, WorkerError
from gpubin.fleet.tasks import ScanJob, ScanOutcome, ScanTask, record_failure, scan_one
from gpubin.parallel.child import follow_parent
from gpubin.parallel.pool import Pool, StartError

_CONNECT_SECONDS = 10
_NO_WORKERS_SECONDS = 60
# Whatever killed a worker, such as a shortage of memory, may kill its successor before that has any work.
_START_ATTEMPTS = 3
# A worker can die for reasons of its own, so an input is blamed only after this many deaths with nothing else running.
_LONE_ATTEMPTS = 2
_DIED = "the worker died while reading it; it may have run out of memory"


def _start_worker(driver: int) -> None:
    """Being in this module, it also makes a worker import pyarrow before any input could be blamed for a failure."""
    follow_parent(driver)


class Local:
    def __init__(self, workers: int) -> None:
        self._workers, self._threads = workers, ThreadPoolExecutor(workers)
        self._pool = Pool(workers, partial(_start_worker, os.getpid()))

    def submit(self, work: Callable[[], ScanOutcome]) -> Future[ScanOutcome]:
        return self._threads.submit(self._call, work)

    def _call(self, work: Callable[[], ScanOutcome]) -> ScanOutcome:
        for _ in range(_START_ATTEMPTS):
            try:
                return self._pool.call(work)
            except StartError as error:
                reason = error
        raise ClusterError(f"cannot start a worker process: {reason}")

    def width(self) -> int:
        return self._workers

    def lost_worker(self, error: BaseException) -> bool:
        return isinstance(error, WorkerError)

    def close(self) -> None:
        # The workers go first: after an interruption, one may be minutes from the end of its input.
        self._pool.close()
        self._threads.shutdown(cancel_futures=True)


class Dask:
    def __init__(self, address: str, shared_file: str) -> None:
        try:
            import distributed
        except ImportError as error:
            raise MissingExtraError("distributed", "fleet", error) from error
        # Its client logs tracebacks for conditions that we report ourselves.
        logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
        self._address, self._killed = address, distributed.KilledWorker
        try:
            self._client: Any = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError) as error:
            raise ClusterError(f"cannot reach a Dask scheduler at {address}: {error}") from None
        self._checked, self._threads, self._last_seen = 0.0, 0, time.monotonic()
        self._shared_file = shared_file
        self._known: set[str] = set()
        try:
            # An adaptive cluster starts workers only for work that is waiting.
            self._first_task = self._client.submit(int, pure=False)
            while not self._count_threads():
                time.sleep(0.2)
        except BaseException:
            self.close()
            raise
        # Without pure=False, Dask would answer a retry with the failure that it remembers.
        self._executor: Executor = self._client.get_executor(pure=False)

    def submit(self, work: Callable[[], ScanOutcome]) -> Future[ScanOutcome]:
        return self._executor.submit(work)

    def _check_workers(self) -> None:
        shared_file = self._shared_file

        # Nested, so that it is sent by value and runs on a worker that has no gpubin.
        def describe() -> tuple[str | None, bool]:
            import importlib
            import os

            try:
                importlib.import_module("pyarrow")
                installed = importlib.import_module("gpubin").__version__
            except ImportError:
                installed = None
            return installed, os.path.exists(shared_file)

        for worker, answer in self._client.run(describe, on_error="ignore").items():
            if answer[0] != version.__version__:
                has = f"gpubin version {answer[0]}" if answer[0] else "no gpubin[fleet]"
                raise ClusterError(f"the worker at {worker} has {has}, but this is version {version.__version__}")
            if not answer[1]:
                advice = "inputs and output must be on shared storage"
                raise ClusterError(f"the worker at {worker} cannot see {shared_file}; {advice}")

    def _count_threads(self) -> int:
        try:
            if self._client.status != "running":
                raise OSError("the connection closed")
            threads = self._client.nthreads()
            if threads.keys() - self._known:
                self._check_workers()
            self._known, self._threads = set(threads), sum(threads.values())
        except (OSError, RuntimeError, AttributeError) as error:
            raise ClusterError(f"lost the Dask scheduler at {self._address} ({error}); run again to go on") from None
        self._checked = time.monotonic()
        if self._threads:
            self._last_seen = self._checked
        elif self._checked - self._last_seen > _NO_WORKERS_SECONDS:
            raise ClusterError(f"the Dask scheduler at {self._address} has had no workers for {_NO_WORKERS_SECONDS} s")
        return self._threads

    def width(self) -> int:
        """How many tasks can run at once. Raises `ClusterError` if none ever will."""
        return max(self._threads if time.monotonic() - self._checked < 2 else self._count_threads(), 1)

    def lost_worker(self, error: BaseException) -> bool:
        """Whether the error says that a worker died. Raises `ClusterError` if a worker is unfit for any task."""
        # A worker that has just joined, and lacks gpubin, fails every input. That must not be blamed on the inputs.
        self._count_threads()
        return isinstance(error, self._killed)

    def close(self) -> None:
        self._client.close()


def dispatch(
    pool: Local | Dask, job: ScanJob, tasks: Iterable[ScanTask], tick: Callable[[], None]
) -> Iterator[tuple[ScanTask, ScanOutcome]]:
    """Each task's outcome, as it finishes. `tick` is called about twice a second."""
    waiting = deque(tasks)
    while waiting:
        suspects = []
        for task, outcome in _until_a_death(pool, job, waiting, tick):
            if outcome is None:
                suspects.append(task)
            else:
                yield task, outcome
        for task in suspects:
            for _ in range(_LONE_ATTEMPTS):
                [(_, outcome)] = _until_a_death(pool, job, deque([task]), tick)
                if outcome is not None:
                    break
            yield task, outcome or record_failure(job, task, "crashed", _DIED)


def _until_a_death(
    pool: Local | Dask, job: ScanJob, waiting: deque[ScanTask], tick: Callable[[], None]
) -> Iterator[tuple[ScanTask, ScanOutcome | None]]:
    """Take tasks from `waiting` until it is empty or a worker dies. A task that was lost gives None."""
    running: dict[Future[ScanOutcome], ScanTask] = {}
    died = False
    while running or (waiting and not died):
        room = 2 * pool.width()
        while waiting and not died and len(running) < room:
            task = waiting.popleft()
            running[pool.submit(partial(scan_one, job, task))] = task
        for future in wait(running, 0.5, FIRST_COMPLETED).done:
            task = running.pop(future)
            error = CancelledError() if future.cancelled() else future.exception()
            if error is None:
                yield task, future.result()
            elif isinstance(error, GpubinError) and not isinstance(error, WorkerError):
                raise error
            elif isinstance(error, CancelledError):
                raise ClusterError("the scheduler dropped the work, or went away; run again to go on")
            elif pool.lost_worker(error):
                died = True
                yield task, None
            else:
                message = f"gpubin failed on it: {error!r}".encode(errors="backslashreplace").decode()
                yield task, record_failure(job, task, "crashed", message)
        tick()
