"""The two places where a scan's work can run: local processes, or an existing Dask cluster."""

import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from gpubin import version
from gpubin.errors import ClusterError, MissingExtraError, WorkerError
from gpubin.fleet.worker import Receipt
from gpubin.parallel.child import follow_parent
from gpubin.parallel.pool import Pool, StartError

_CONNECT_SECONDS = 10
_NO_WORKERS_SECONDS = 60
# Whatever killed a worker, such as a shortage of memory, may kill its successor before that has any work.
_START_ATTEMPTS = 3


def _start_worker(driver: int) -> None:
    """Being in this module, it also makes a worker import pyarrow before any input could be blamed for a failure."""
    follow_parent(driver)


class Local:
    def __init__(self, workers: int) -> None:
        self._workers, self._threads = workers, ThreadPoolExecutor(workers)
        self._pool = Pool(workers, partial(_start_worker, os.getpid()))

    def submit(self, work: Callable[[], Receipt]) -> Future[Receipt]:
        return self._threads.submit(self._call, work)

    def _call(self, work: Callable[[], Receipt]) -> Receipt:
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

    def submit(self, work: Callable[[], Receipt]) -> Future[Receipt]:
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
                raise ClusterError(
                    f"the worker at {worker} cannot see {shared_file}; inputs and output must be on shared storage"
                )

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
