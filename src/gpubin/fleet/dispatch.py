"""Feeding tasks to a pool, a few at a time, and finding out which input it was when a worker dies."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from functools import partial

from gpubin.errors import ClusterError, GpubinError, WorkerError
from gpubin.fleet.executors import Dask, Local
from gpubin.fleet.worker import Job, Receipt, Task, record_failure, scan_one

# A worker can die for reasons of its own, so an input is blamed only after this many deaths with nothing else running.
_LONE_ATTEMPTS = 2
_DIED = "the worker died while reading it; it may have run out of memory"


def dispatch(
    pool: Local | Dask, job: Job, tasks: Iterable[Task], tick: Callable[[], None]
) -> Iterator[tuple[Task, Receipt]]:
    """Each task's receipt, as it finishes. `tick` is called about twice a second."""
    waiting = deque(tasks)
    while waiting:
        suspects = []
        for task, receipt in _until_a_death(pool, job, waiting, tick):
            if receipt is None:
                suspects.append(task)
            else:
                yield task, receipt
        for task in suspects:
            for _ in range(_LONE_ATTEMPTS):
                [(_, receipt)] = _until_a_death(pool, job, deque([task]), tick)
                if receipt is not None:
                    break
            yield task, receipt or record_failure(job, task, "crashed", _DIED)


def _until_a_death(
    pool: Local | Dask, job: Job, waiting: deque[Task], tick: Callable[[], None]
) -> Iterator[tuple[Task, Receipt | None]]:
    """Take tasks from `waiting` until it is empty or a worker dies. A task that was lost gives None."""
    running: dict[Future[Receipt], Task] = {}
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
