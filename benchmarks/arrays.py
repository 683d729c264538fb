"""Upload and readback of 64 MiB with reused buffers, timed inside one process."""

import time

from benchmarks.timing import Cost, faster, time_within
from tests.support import devices

SIZE = 64 << 20


def in_turn(runs, *actions):
    """The shortest time of each, after one round that allocates the buffers and touches their pages."""

    def seconds(action):
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    rounds = [[seconds(action) for action in actions] for _ in range(runs + 1)]
    return [Cost(min(times[1:]), 0) for times in zip(*rounds, strict=True)]


def transfers(runs, scratch):
    device = devices.webgpu()
    import numpy as np

    from gpubin.array import DeviceArray, HostArray

    source = HostArray.from_numpy(np.random.default_rng(0).integers(0, 2**32, SIZE // 4, np.uint32))
    out, copy = HostArray.zeros(source.layout), HostArray.zeros(source.layout)
    with DeviceArray.zeros(source.layout, device) as array:

        def upload():
            array.write(source)
            # A write is only queued. Reading one element waits until it has landed.
            array[0].to_host()

        memcpy, up, down, theirs = in_turn(
            5 * runs,
            lambda: np.copyto(copy.backing(), source.backing()),
            upload,
            lambda: array.to_host(out),
            lambda: device.wgpu.queue.read_buffer(array.buffer),
        )
    if not np.array_equal(out, source):
        raise RuntimeError("the readback differs from the upload")
    yield time_within("upload, 64 MiB", "memcpy", up, memcpy, 3)
    yield time_within("readback, 64 MiB", "memcpy", down, memcpy, 3)
    yield faster("readback, 64 MiB", "wgpu's `read_buffer`", down, theirs, 3)


BENCHMARKS = {"transfers": transfers}
