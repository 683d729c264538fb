"""Decoding a stream on a thread of its own, while the caller works on what came before."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from gpubin.io import streams
from gpubin.io.source import CHUNK
from gpubin.io.streams import Reader, StreamReader
from gpubin.model import Location

_CHUNKS_AHEAD = 16


@contextmanager
def decoded_ahead(stored: Reader, spend: Callable[[Location, int], None]) -> Iterator[Reader]:
    """As `streams.decoded`. Nothing else may use `stored` meanwhile. `spend` is called on the caller's thread."""
    inner, pool, used = streams.decoded(stored, lambda *_: None), ThreadPoolExecutor(1), 0.0

    def step() -> tuple[bytes, float]:
        return streams.read_some(inner, CHUNK), inner.stored_position

    def chunks() -> Iterator[bytes]:
        nonlocal used
        running = deque(pool.submit(step) for _ in range(_CHUNKS_AHEAD))
        while True:
            chunk, used = running.popleft().result()
            if not chunk:
                return
            running.append(pool.submit(step))
            spend(stored.location, len(chunk))
            yield chunk

    try:
        yield StreamReader(chunks(), inner.location, lambda: used)
    finally:
        pool.shutdown(cancel_futures=True)
