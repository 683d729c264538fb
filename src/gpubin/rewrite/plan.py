"""What a rewrite will change, worked out before anything is written, and what the result must read back as."""

import threading
from collections.abc import Iterable

from msgspec import Struct, field

from gpubin.inventory.objects import CodeObject, Container, Part
from gpubin.io.pieces import Piece
from gpubin.io.source import KeptSources, Source
from gpubin.io.span import Span
from gpubin.model import Kind, Location

_SMALL = 1024


class Spool:
    """Keeps the new bytes of a whole environment readable: the first in memory, and the rest in one nameless file."""

    def __init__(self) -> None:
        self._sources, self._lock = KeptSources(), threading.Lock()

    def hold(self, pieces: Iterable[Piece], origin: Location) -> list[Piece]:
        held = list(pieces)
        for index, piece in enumerate(held):
            if isinstance(piece, bytes) and len(piece) > _SMALL:
                source = Source(piece)
                with self._lock:
                    self._sources.keep(source)
                held[index] = Span.whole(source, origin)
        return held

    def __del__(self) -> None:
        self._sources.close()


class NewImage(Struct, frozen=True, kw_only=True):
    kind: Kind
    target: str
    sha256: str


class Plan(Struct, kw_only=True):
    containers: dict[Container, list[Piece]] = {}
    """New contents, for those that change."""
    dropped: set[CodeObject] = set()
    altered: dict[CodeObject, str] = {}
    """The new hash of each image that stays with other decoded bytes. Every other image stays byte for byte."""
    added: dict[Container, list[NewImage]] = {}
    removed: set[Part] = set()
    """Files and members that go altogether. Their objects are among the dropped."""
    strip: bool = False
    """Whether host files, with or without GPU code, lose their debug data and symbols."""
    warnings: list[str] = []
    spool: Spool = field(default_factory=Spool)
    """Holds the bytes of new pieces, which are readable for as long as the plan lives."""
