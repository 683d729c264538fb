"""Compressing new contents with the codec that the old ones had."""

import bz2
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from zlib_ng import zlib_ng

from gpubin.archives.interface import Repacking
from gpubin.io import streams
from gpubin.io.pieces import Piece, chunks
from gpubin.io.source import Source
from gpubin.io.span import Span


def deflate(window_bits: int, *, hard: bool) -> Any:
    """zlib-ng is several times faster, and zlib at its best level packs a little tighter."""
    return zlib.compressobj(9, wbits=window_bits) if hard else zlib_ng.compressobj(7, wbits=window_bits)


def _encoder(codec: str, jobs: int, *, hard: bool) -> Any:
    if codec == "gzip":
        return deflate(31, hard=hard)
    if codec == "zstd":
        import zstandard

        # With one worker or more, the bytes do not depend on how many there are.
        level, workers = (19 if hard else 10), min(max(jobs, 1), 4)
        return zstandard.ZstdCompressor(level, write_checksum=True, threads=workers).compressobj()
    if codec == "xz":
        # CRC32 is the one check that every xz decoder has.
        return lzma.LZMACompressor(check=lzma.CHECK_CRC32, preset=8 | lzma.PRESET_EXTREME if hard else 6)
    return bz2.BZ2Compressor(9)


def _encoded(data: Iterable[bytes], encoder: Any) -> Iterator[bytes]:
    yield from map(encoder.compress, data)
    yield encoder.flush()


def kept(source: Source, like: Span, repacking: Repacking) -> Span:
    repacking.kept_sources.keep(source)
    return Span(source, like.location())


def packed_like(old: Span, plain: Callable[[], Iterable[Piece]], repacking: Repacking) -> list[Piece]:
    """`plain` is called again if the result is larger than `old`, to compress it harder."""
    codec = streams.codec_of(old.peek(8))
    if codec is None:
        return list(plain())
    source = Source.from_chunks(_encoded(chunks(plain()), _encoder(codec, repacking.jobs, hard=False)))
    if source.size > old.size and codec != "bzip2":
        source.close()
        source = Source.from_chunks(_encoded(chunks(plain()), _encoder(codec, repacking.jobs, hard=True)))
    return [kept(source, old, repacking)]
