"""A new file described as pieces of an old one, so that rewriting a gigabyte needs no gigabyte of memory."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from gpubin.deferred import hashlib
from gpubin.io.source import CHUNK
from gpubin.io.span import Span


class Zeros(NamedTuple):
    size: int


Piece = bytes | Span | Zeros


class Edit(NamedTuple):
    """Replace `size` bytes at `offset` with the pieces, which may be shorter."""

    offset: int
    size: int
    pieces: Sequence[Piece]


def overwrite(offset: int, data: bytes) -> Edit:
    return Edit(offset, len(data), [data])


def length(pieces: Iterable[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.size for piece in pieces)


def edited(span: Span, edits: Iterable[Edit]) -> list[Piece]:
    pieces: list[Piece] = []
    position = 0
    for edit in sorted(edits, key=lambda edit: edit[:2]):
        if edit.offset < position:
            raise span.damage("two structures that must be rewritten share these bytes", edit.offset)
        pieces += [span.sub(position, edit.offset - position), *edit.pieces]
        position = edit.offset + edit.size
    return [*pieces, span.sub(position)]


def split(pieces: Sequence[Piece], size: int) -> tuple[list[Piece], list[Piece]]:
    """The first `size` bytes, and the rest."""
    for index, piece in enumerate(pieces):
        if size < (own := length([piece])):
            return [*pieces[:index], _sub(piece, 0, size)], [_sub(piece, size, own - size), *pieces[index + 1 :]]
        size -= own
    return list(pieces), []


def _sub(piece: Piece, offset: int, size: int) -> Piece:
    if isinstance(piece, Span):
        return piece.sub(offset, size)
    return piece[offset : offset + size] if isinstance(piece, bytes) else Zeros(size)


def chunks(pieces: Iterable[Piece]) -> Iterator[bytes]:
    for piece in pieces:
        if isinstance(piece, bytes):
            yield piece
        elif isinstance(piece, Span):
            yield from piece.chunks()
        else:
            for done in range(0, piece.size, CHUNK):
                yield bytes(min(CHUNK, piece.size - done))


def hashed(data: Iterable[bytes], digest: Any) -> Iterator[bytes]:
    """The same chunks, which `digest` takes in as they pass."""
    for chunk in data:
        digest.update(chunk)
        yield chunk


def digest_of(data: Iterable[bytes], algorithm: str = "sha256") -> str:
    digest = hashlib.new(algorithm, usedforsecurity=False)
    for chunk in data:
        digest.update(chunk)
    return digest.hexdigest()


def joined(pieces: Iterable[Piece]) -> bytes:
    return b"".join(chunks(pieces))
