"""The two ways to lay out a section whose containers have changed their length."""

from collections.abc import Sequence

from msgspec import Struct

from gpubin.io.pieces import Edit, Piece, Zeros, length
from gpubin.io.span import align_up


class Slot(Struct, frozen=True, kw_only=True):
    """A container's old place in its file, and its new contents."""

    offset: int
    size: int
    pieces: Sequence[Piece]
    alignment: int
    """The most that its format ever needs."""


class Packed(Struct, frozen=True, kw_only=True):
    pieces: list[Piece]
    size: int
    moves: dict[int, int]
    """From old to new offset within the section, for every container."""
    sizes: dict[int, int]
    """The new size of the container at each old offset."""
    old_sizes: dict[int, int]


def in_place(slots: Sequence[Slot]) -> list[Edit]:
    return [Edit(slot.offset, slot.size, [*slot.pieces, Zeros(slot.size - length(slot.pieces))]) for slot in slots]


def packed(slots: Sequence[Slot], start: int, alignment: int = 1) -> Packed:
    """The containers one after another, from the file offset `start`. Each stays as well aligned as it had to be."""
    pieces: list[Piece] = []
    moves, sizes, position = {}, {}, 0
    for slot in slots:
        old = slot.offset - start
        new = align_up(position, min(max(slot.alignment, alignment), old & -old)) if pieces else old
        moves[old], sizes[old] = new, length(slot.pieces)
        pieces += [Zeros(new - position), *slot.pieces]
        position = new + sizes[old]
    old_sizes = {slot.offset - start: slot.size for slot in slots}
    return Packed(pieces=pieces, size=position, moves=moves, sizes=sizes, old_sizes=old_sizes)
