"""Work on all the cores that this process may use, with results in the order of the input."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain, islice
from typing import TypeVar

from gpubin.deferred import futures
from gpubin.errors import ReadError, UsageError
from gpubin.io.output import read_or_empty
from gpubin.io.source import CHUNK

T = TypeVar("T")
R = TypeVar("R")

# Handing a task to a thread costs about as much as decoding 100 KB, so small items travel together.
_BATCH_BYTES = 4 << 20
_BATCH_ITEMS = 256
# The weight in hand at once, however many cores there are. Two batches are always allowed.
_MOST_BYTES = 2 << 30
_OWN_GROUPS, _GROUPS = "/proc/self/cgroup", "/sys/fs/cgroup"


def job_count(jobs: int | None) -> int:
    if jobs is None:
        # A container sees all of the host's cores, whatever its quota.
        visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return min([visible, *_quotas()])
    if jobs < 1:
        raise UsageError(f"jobs must be 1 or more, not {jobs}")
    return jobs


def _quotas() -> Iterator[int]:
    """That of the process's control group, and of each group above it. A container sees its own as the root.

    Specification: https://docs.kernel.org/admin-guide/cgroup-v2.html#cpu-interface-files
    """
    for line in os.fsdecode(read_or_empty(_OWN_GROUPS)).splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers:
            root, files = _GROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, files = f"{_GROUPS}/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        names = group.rstrip("/").split("/")
        for depth in range(len(names)):
            folder = root + "/".join(names[: depth + 1])
            words = [word for file in files for word in read_or_empty(f"{folder}/{file}").split()]
            # No quota is written as `max` or -1.
            if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
                yield math.ceil(int(words[0]) / int(words[1]))


def batches(items: Iterable[T], weigh: Callable[[T], int], size: int) -> Iterator[tuple[list[T], int]]:
    """Runs of items that weigh about `size`, each with its weight."""
    batch: list[T] = []
    weight = 0
    for item in items:
        batch.append(item)
        weight += weigh(item)
        if weight >= size or len(batch) >= _BATCH_ITEMS:
            yield batch, weight
            batch, weight = [], 0
    if batch:
        yield batch, weight


def ordered_map(
    work: Callable[[T], R], items: Iterable[T], jobs: int, weigh: Callable[[T], int] = lambda _: _BATCH_BYTES
) -> Generator[R, None, None]:
    """`map` on threads, for work that mostly runs outside Python's lock."""
    turn = threading.Lock()

    def each(batch: list[T]) -> list[R]:
        # Tiny items are nearly all Python, and threads that do them side by side mostly hand its lock to and fro.
        with turn if len(batch) == _BATCH_ITEMS else nullcontext():
            return list(map(work, batch))

    yield from map(work, items) if jobs == 1 else map_batches(each, batches(items, weigh, _BATCH_BYTES), jobs)


def map_batches(
    work: Callable[[list[T]], list[R]], weighed: Iterator[tuple[list[T], int]], jobs: int, ahead: int = 0
) -> Generator[R, None, None]:
    """It runs a bounded way ahead of its consumer, so memory does not grow with the input. `ahead` lengthens it."""
    first = list(islice(weighed, 2))
    if len(first) < 2:
        for batch, _ in first:
            yield from work(batch)
        return

    # One thread is usually waiting for Python's lock, so a spare keeps every core busy.
    pool = futures.ThreadPoolExecutor(jobs + 1)
    running: deque[tuple[futures.Future[list[R]], int]] = deque()

    def is_full() -> bool:
        unfinished = [weight for future, weight in running if not future.done()]
        return len(running) > max(4 * jobs + 8, ahead) or (len(unfinished) > 1 and sum(unfinished) > _MOST_BYTES)

    try:
        for batch, weight in chain(first, weighed):
            running.append((pool.submit(work, batch), weight))
            while running and (running[0][0].done() or is_full()):
                yield from running.popleft()[0].result()
        while running:
            yield from running.popleft()[0].result()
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

    pool = futures.ThreadPoolExecutor(jobs)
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


@contextmanager
def made_ahead(items: Iterator[T], weigh: Callable[[T], int], chunks: int) -> Iterator[Iterator[T]]:
    """The same items, from a thread that keeps up to so many `CHUNK`s of them ready. A fault comes in its turn."""

    def step() -> tuple[list[T], ReadError | None]:
        batch, weight = list[T](), 0
        try:
            for item in items:
                batch.append(item)
                if (weight := weight + weigh(item)) >= CHUNK:
                    break
        except ReadError as error:
            return batch, error
        return batch, None

    def made() -> Iterator[T]:
        running = deque(pool.submit(step) for _ in range(chunks))
        while True:
            batch, fault = running.popleft().result()
            yield from batch
            if fault:
                raise fault
            if not batch:
                return
            running.append(pool.submit(step))

    pool = futures.ThreadPoolExecutor(1)
    try:
        yield made()
    finally:
        pool.shutdown(cancel_futures=True)
