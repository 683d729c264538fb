"""One file compressed with gzip, bzip2, xz or zstd, such as `kernels.cubin.gz`."""

import os
from collections.abc import Iterator

from gpubin.archives.interface import Archive, Member, Reading, Repacking
from gpubin.io import streams
from gpubin.io.pieces import Piece
from gpubin.io.span import Span
from gpubin.io.streams import SpanReader

_HEAD = 4096


def _members(span: Span, reading: Reading) -> Iterator[Member]:
    name = os.path.splitext(os.path.basename(reading.location.path.rpartition("!")[2]))[0]
    data = streams.decoded(SpanReader(span), reading.budget.spend)
    yield Member(name, 0, 0, lambda location: reading.held(data, location))


def _repack(span: Span, repacking: Repacking) -> list[Piece]:
    from gpubin.archives.recompress import packed_like

    return packed_like(span, lambda: repacking.replacements.get(0, ()), repacking)


ARCHIVE = Archive(
    name="compressed",
    sniff=lambda _, head: streams.codec_of(head) is not None,
    members=_members,
    is_package=True,
    sequential=True,
    repack=_repack,
    inner_head=lambda span: streams.decoded_head(SpanReader(span), _HEAD),
)
