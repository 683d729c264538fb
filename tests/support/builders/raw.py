"""Byte-level helpers that the other builders share."""

import random
import struct
import zlib

import lz4.block
import zstandard


def pad(data, alignment, fill=b"\0"):
    return bytes(data) + fill * (-len(data) % alignment)


def patch(data, offset, layout, *values):
    """A copy of `data` with the fields at `offset` replaced."""
    changed = bytearray(data)
    struct.pack_into(layout, changed, offset, *values)
    return bytes(changed)


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def compress(data, codec):
    if codec == "lz4":
        return lz4.block.compress(data, store_size=False)
    return {"none": bytes, "zlib": zlib.compress, "zstd": zstandard.compress}[codec](data)


def zstd_zeros(size, head=b""):
    """A zstd frame of `head` and then `size` zeros, written as run-length blocks so that gigabytes cost nothing."""
    block = 128 << 10
    whole, rest = divmod(size, block)
    frame = b"\x28\xb5\x2f\xfd\x00\x58"  # no content size; a 2 MiB window
    frame += (len(head) << 3).to_bytes(3, "little") + head
    frame += ((block << 3 | 2).to_bytes(3, "little") + b"\0") * whole
    return frame + (rest << 3 | 1).to_bytes(3, "little") + bytes(rest)


class Strings:
    """A table of NUL-ended strings."""

    def __init__(self):
        self.data = bytearray(b"\0")

    def add(self, text):
        offset = len(self.data)
        self.data += (text if isinstance(text, bytes) else text.encode()) + b"\0"
        return offset
