"""Keeping the new bytes of a whole environment readable without holding them in memory."""

import threading
from collections.abc import Iterable

from gpubin.io.pieces import Piece
from gpubin.io.source import KeptSources, Source
from gpubin.io.span import Span
from gpubin.model import Location

_SMALL = 1024


class Spool:
    """The first bytes stay in memory and the rest go to one nameless file, until the spool is collected."""

    def __init__(self) -> None:
        self._sources = KeptSources()
        self._lock = threading.Lock()

    def hold(self, pieces: Iterable[Piece], origin: Location) -> list[Piece]:
        held = list(pieces)
        for index, piece in enumerate(held):
            if isinstance(piece, bytes) and len(piece) > _SMALL:
                source = Source(piece)
                with self._lock:
                    self._sources.keep(source)
                held[index] = Span(source, origin)
        return held

    def __del__(self) -> None:
        self._sources.close()
