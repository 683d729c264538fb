"""Making a stream readable by position, without the disk unless it turns out to be worth keeping."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from gpubin.io.source import CHUNK, Source

_PLAIN_BYTES = 32 << 20
_PACKED_BYTES = 192 << 20


class PackedSource(Source):
    """Blocks of `CHUNK` bytes, compressed in memory. Host code packs to about a third of its size."""

    __slots__ = ("_blocks", "_latest")

    def __init__(self, blocks: list[bytes], size: int) -> None:
        super().__init__()
        self.size = size
        self._blocks = blocks
        self._latest = -1, b""

    def _block(self, index: int) -> bytes:
        import zstandard

        latest = self._latest
        if latest[0] != index:
            latest = self._latest = index, zstandard.decompress(self._blocks[index])
        return latest[1]

    def read(self, offset: int, size: int) -> bytes:
        if not self._blocks:
            return super().read(offset, size)
        indexes = range(offset // CHUNK, (offset + size - 1) // CHUNK + 1) if size else ()
        return b"".join(self._block(n)[max(offset - n * CHUNK, 0) : offset + size - n * CHUNK] for n in indexes)

    @property
    def is_packed(self) -> bool:
        return bool(self._blocks)

    def drop_memory(self) -> None:
        super().drop_memory()
        self._blocks, self._latest = [], (-1, b"")


def hold(chunks: Iterable[bytes], is_promising: Callable[[bytes], bool]) -> Source:
    """Every chunk but the last has `CHUNK` bytes. A large stream goes to disk at its first promising chunk."""
    remaining, start = iter(chunks), list[bytes]()
    for chunk in remaining:
        start.append(chunk)
        if len(start) * CHUNK > _PLAIN_BYTES:
            break
    else:
        return Source(b"".join(start))

    import zstandard

    def unheld() -> Iterator[bytes]:
        while start:
            yield start.pop(0)

    packer, blocks, size, packed_size = zstandard.ZstdCompressor(-1), list[bytes](), 0, 0
    remaining = chain(unheld(), remaining)
    for chunk in remaining:
        if packed_size > _PACKED_BYTES or is_promising(chunk):
            return Source.from_chunks(chain(map(zstandard.decompress, blocks), [chunk], remaining))
        # The compressor's result keeps the room that it reserved, and a copy does not.
        blocks.append(bytes(memoryview(packer.compress(chunk))))
        size, packed_size = size + len(chunk), packed_size + len(blocks[-1])
    return PackedSource(blocks, size)
