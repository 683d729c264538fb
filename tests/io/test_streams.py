"""Readers of chunks, against slices of the joined bytes."""

import random
from contextlib import nullcontext

import pytest

from gpubin.errors import DamageError
from gpubin.io.source import CHUNK
from gpubin.io.streams import StreamReader
from gpubin.model import Location
from gpubin.parallel.threads import made_ahead


@pytest.mark.parametrize("on_a_thread", [False, True])
@pytest.mark.parametrize("is_damaged", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_any_reads_of_any_chunks_give_the_bytes_and_then_the_fault(seed, is_damaged, on_a_thread):
    chance, sizes = random.Random(seed), [0, 1, 7, 512, CHUNK // 3, CHUNK]
    chunks = [chance.randbytes(chance.choice(sizes)) for _ in range(20)]
    whole, position = b"".join(chunks), 0

    def arriving():
        yield from chunks
        if is_damaged:
            raise DamageError(Location("a"), "cut")

    with made_ahead(arriving(), len, 2) if on_a_thread else nullcontext(arriving()) as made:
        reader = StreamReader(made, Location("a"))
        while position + (size := chance.choice(sizes)) <= len(whole):
            assert reader.peek(2 * size) == whole[position : position + 2 * size]
            assert reader.read(size) == whole[position : position + size]
            position += size
        assert (reader.position, reader.peek(size)) == (position, whole[position:])
        with pytest.raises(DamageError) if is_damaged else nullcontext():
            assert reader.read(size) == whole[position:]
