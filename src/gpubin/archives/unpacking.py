"""From tar entries to members, and to what is left of them once later entries have had their say."""

from collections.abc import Iterator
from functools import partial

from gpubin.archives import tarentries
from gpubin.archives.filetree import Change, FileTree
from gpubin.archives.interface import Member, Reading, Settled
from gpubin.archives.tarentries import TarEntry
from gpubin.errors import DamageError, ReadError
from gpubin.io import streams
from gpubin.io.span import Span
from gpubin.io.streams import Reader
from gpubin.model import Location, Problem


class Unpacking:
    """Numbers the files of one archive, however many tars they come from."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._packed_sizes: list[int] = []
        self.changes: list[Change] = []

    def files_of(self, tarball: Member) -> Iterator[Member | Problem]:
        """The members of a tar that is part of a package."""
        location, budget = self._reading.location.inside(tarball.name), self._reading.budget
        try:
            if tarball.damage:
                raise DamageError(location, tarball.damage)
            budget.spend(location, tarball.size)
            reader = streams.decoded(streams.SpanReader(tarball.open(location)), budget.spend)
            for entry in tarentries.entries(reader, budget):
                yield from self.member(entry, self.changes, reader)
        except ReadError as error:
            yield error.problem

    def settled(self) -> Settled:
        """What is left of the tars that `files_of` has read."""
        return self.settled_as(files_after(self.changes), self.changes)

    def member(self, entry: TarEntry, changes: list[Change], reader: Reader | None) -> Iterator[Member]:
        """Adds the entry to `changes`, and yields it if it is a file. `reader` is what it came from."""
        if entry.data is None:
            changes.append(Change(entry.name, entry.kind, entry.target or None, entry.place))
            return
        position = len(self._packed_sizes)
        changes.append(Change(entry.name, entry.kind, position, entry.place))
        self._packed_sizes.append(entry.size)
        yield Member(entry.name, entry.size, position, partial(self._opened, entry.data))
        if reader is not None and entry.data.span is None:
            self._packed_sizes[position] = max(round(reader.stored_position - entry.stored_start), 0)

    def _opened(self, data: Reader, location: Location) -> Span:
        return self._reading.held(data, location) if data.span is None else data.span.relocated(location)

    def settled_as(self, visible: list[tuple[int, str]], changes: list[Change], remark: str | None = None) -> Settled:
        """The files of `changes` that are not visible are hidden."""
        files = {change.value for change in changes if isinstance(change.value, int)}
        hidden = sorted(files - {position for position, _ in visible})
        return Settled(visible, hidden, self._packed_sizes, remark, _linked_to(changes))


def _linked_to(changes: list[Change]) -> frozenset[int]:
    links, tree = [change.name for change in changes if change.kind == "symlink"], FileTree()
    tree.apply(changes if links else ())
    return frozenset(position for link in links if (position := tree.position_of(link, links=8)) is not None)


def files_after(changes: list[Change]) -> list[tuple[int, str]]:
    tree = FileTree()
    tree.apply(changes)
    return list(tree.files())
