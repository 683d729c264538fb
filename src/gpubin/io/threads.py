"""Work on all cores, with results in the order of the input."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import TypeVar

from gpubin.errors import UsageError

T = TypeVar("T")
R = TypeVar("R")

# Handing a task to a thread costs about as much as decoding 100 KB, so small items travel together.
_BATCH_BYTES = 4 << 20
_BATCH_ITEMS = 256


def job_count(jobs: int | None) -> int:
    if jobs is None:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if jobs < 1:
        raise UsageError(f"jobs must be 1 or more, not {jobs}")
    return jobs


def _batches(items: Iterable[T], weigh: Callable[[T], int]) -> Iterator[list[T]]:
    batch: list[T] = []
    weight = 0
    for item in items:
        batch.append(item)
        weight += weigh(item)
        if weight >= _BATCH_BYTES or len(batch) >= _BATCH_ITEMS:
            yield batch
            batch, weight = [], 0
    if batch:
        yield batch


def ordered_map(
    work: Callable[[T], R], items: Iterable[T], jobs: int, weigh: Callable[[T], int] = lambda _: _BATCH_BYTES
) -> Generator[R, None, None]:
    """`map` on threads. It runs a bounded way ahead of its consumer, so memory does not grow with the input."""
    batches = _batches(items, weigh)
    first = list(islice(batches, 2))
    if jobs == 1 or len(first) < 2:
        for batch in chain(first, batches):
            yield from map(work, batch)
        return

    from concurrent.futures import Future, ThreadPoolExecutor

    # One thread is usually waiting for Python's lock, so a spare keeps every core decoding.
    pool = ThreadPoolExecutor(jobs + 1)
    running: deque[Future[list[R]]] = deque()
    try:
        for batch in chain(first, batches):
            running.append(pool.submit(list, map(work, batch)))
            while running and (len(running) > 4 * jobs + 8 or running[0].done()):
                yield from running.popleft().result()
        while running:
            yield from running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def heavy_first_map(
    work: Callable[[T], R], items: Sequence[T], jobs: int, is_heavy: Callable[[T], bool]
) -> Generator[R, None, None]:
    """`map`, with threads that start on the heavy items at once while the caller's own thread does the light ones.

    Light items are nearly all Python, so threads would only queue for its lock.
    """
    heavy = deque(filter(is_heavy, items))
    if jobs == 1 or len(items) < 2 or not heavy:
        yield from map(work, items)
        return

    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(jobs)
    try:
        running = deque(pool.submit(work, heavy.popleft()) for _ in range(min(len(heavy), 2 * jobs + 16)))
        for item in items:
            if not is_heavy(item):
                yield work(item)
                continue
            if heavy:
                running.append(pool.submit(work, heavy.popleft()))
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
