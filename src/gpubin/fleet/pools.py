"""The two places where work can run: local processes, or an existing Dask cluster. Both are plain executors."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor
from typing import Any, Protocol

from gpubin import version
from gpubin.errors import ClusterError, MissingExtraError

_CONNECT_SECONDS = 10
_NO_WORKERS_SECONDS = 60
# Whatever killed a worker, such as a shortage of memory, may kill its successor before that has any work.
_START_ATTEMPTS = 3


class Pool(Protocol):
    executor: Executor

    def width(self) -> int:
        """How many tasks can run at once. Raises `ClusterError` if none ever will."""

    def lost_worker(self, error: BaseException) -> bool:
        """Whether the error says that a worker died, under this task or a neighbour.

        Raises `ClusterError` if a worker is unfit for any task.
        """

    def recover(self) -> None:
        """Make the executor usable again, once nothing is in flight."""

    def close(self) -> None: ...


def _start_worker() -> None:
    # Ctrl-C reaches the whole process group, and is the driver's to handle.
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def follow_parent() -> None:
        # A pool's workers would otherwise wait for ever after the driver is killed.
        if (parent := multiprocessing.parent_process()) is not None:
            parent.join()
            os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


class Local:
    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._others = set(multiprocessing.active_children())
        self.executor = self._start()

    def _start(self) -> Executor:
        for _ in range(_START_ATTEMPTS):
            # Arrow has threads, so forking is not safe.
            executor = ProcessPoolExecutor(self._workers, multiprocessing.get_context("spawn"), _start_worker)
            if executor.submit(int).exception() is None:
                return executor
            executor.shutdown()
        raise ClusterError(
            "worker processes die as they start: either something kills them, "
            "or a script calls scan outside `if __name__ == '__main__':`"
        )

    def width(self) -> int:
        return self._workers

    def lost_worker(self, error: BaseException) -> bool:
        return isinstance(error, BrokenExecutor)

    def recover(self) -> None:
        self.close()
        self.executor = self._start()

    def close(self) -> None:
        # After an interruption, a worker may be minutes from the end of its input.
        for worker in set(multiprocessing.active_children()) - self._others:
            worker.kill()
        self.executor.shutdown(cancel_futures=True)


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
        self.executor: Executor = self._client.get_executor(pure=False)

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
        return max(self._threads if time.monotonic() - self._checked < 2 else self._count_threads(), 1)

    def lost_worker(self, error: BaseException) -> bool:
        # A worker that has just joined, and lacks gpubin, fails every input. That must not be blamed on the inputs.
        self._count_threads()
        return isinstance(error, self._killed)

    def recover(self) -> None:
        """The cluster restarts its own workers."""

    def close(self) -> None:
        self._client.close()
