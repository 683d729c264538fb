"""Estimating what ranges of a file cost inside a wheel, by deflating a sample of them."""

import bisect
import itertools
from collections import Counter
from collections.abc import Sequence

from zlib_ng import zlib_ng

from gpubin.io.span import Span

# Deflate looks back this far, so a block that is given this much context costs what it would in the whole stream.
_BLOCK = 32 << 10
_MOST_PIECES = 64

Range = tuple[int, int]


def deflated_size(span: Span, ranges: Sequence[Range], samples: int) -> int:
    """`ranges` are (offset, size). They are measured in full if they make no more than `samples` blocks."""
    blocks = [(start + at, min(_BLOCK, size - at)) for start, size in ranges for at in range(0, size, _BLOCK)]
    if len(blocks) <= samples:
        return sum(_cost(span, block) for block in blocks)
    ends = list(itertools.accumulate(size for _, size in blocks))
    # One point in each stretch of bytes. Golden-ratio steps within them keep it from locking on to a regular layout.
    points = (int((index + index * 0.618034 % 1) * ends[-1] / samples) for index in range(samples))
    chosen = Counter(blocks[min(bisect.bisect_right(ends, point), len(blocks) - 1)] for point in points)
    return round(sum(times * _cost(span, block) / block[1] for block, times in chosen.items()) * ends[-1] / samples)


def lost_matches(span: Span, kept: Sequence[Range], samples: int) -> int:
    """How much the `kept` ranges grow once the bytes between them, which they may repeat, are taken out.

    Code for neighbouring targets is much alike, so in small objects this is a good part of a target's cost.
    """
    count = min(len(kept) - 1, samples)
    growth = 0
    for step in range(count):
        index = 1 + step * (len(kept) - 1) // count
        context = b""
        for earlier in range(index - 1, max(index - 1 - _MOST_PIECES, -1), -1):
            size = min(kept[earlier][1], _BLOCK - len(context))
            context = span.read(sum(kept[earlier]) - size, size) + context
            if len(context) == _BLOCK:
                break
        block = (kept[index][0], min(kept[index][1], _BLOCK))
        growth += _deflated(span.read(*block), context) - _cost(span, block)
    return growth * (len(kept) - 1) // count if count > 0 else 0


def _cost(span: Span, block: Range) -> int:
    start, size = block
    context = min(start, _BLOCK)
    data = span.read(start - context, context + size)
    return _deflated(data[context:], data[:context])


def _deflated(data: bytes, context: bytes) -> int:
    deflater = zlib_ng.compressobj(6, wbits=-15, zdict=context or b"\0")
    return len(deflater.compress(data) + deflater.flush())
