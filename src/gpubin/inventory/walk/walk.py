"""Going through files and the archives in them. A fault becomes a problem of the part that it is in."""

import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import tee

from gpubin.archives.interface import Listing, Member, Reading, Settled
from gpubin.errors import DamageError, ReadError, cause
from gpubin.inventory.inputs import Given, Options
from gpubin.inventory.parts import Part
from gpubin.inventory.paths import Admits
from gpubin.inventory.walk.opener import Opening, open_part, owns_source, reading_of, roots
from gpubin.io.atomic import LEFTOVER
from gpubin.io.limits import Budget
from gpubin.io.source import KeptSources
from gpubin.model import Location, Problem
from gpubin.parallel.threads import heavy_first_map
from gpubin.parallel.workers import Workers

_HEAVY = 1 << 20
_COST_OF_A_FILE, _HEAVIEST_FILE = 96 << 10, 48 << 20
# Enough to keep the workers busy while this process goes through an archive. Each can hold three files open.
_BATCHES_AHEAD = 48
_TEST_DATA = re.compile(r"(?:^|[/\\])(?:tests?|testdata|test_data|testing)[/\\]")


class Walk:
    def __init__(
        self, options: Options, workers: Workers, kept_sources: KeptSources, progress: Callable[[Part], object]
    ) -> None:
        self._options = options
        self._workers = workers
        self._jobs = workers.jobs
        self._kept_sources = kept_sources
        self._progress = progress

    def parts(self, given: Sequence[Given], admits: Admits | None) -> Generator[Part, None, None]:
        """Every file and member, each archive before its members, in an order that depends on the input alone."""
        openings, ahead = tee(roots(given, self._options, admits))
        work = partial(open_part, options=self._options)
        on_disk = (opening for opening in ahead if opening.is_on_disk)
        with closing(self._workers.map(work, on_disk, _weight, ahead=_BATCHES_AHEAD)) as opened:
            for opening in openings:
                yield from self._expanded(next(opened) if opening.is_on_disk else work(opening), opening, None, 0)

    def _opened(self, openings: list[Opening]) -> Iterator[Part]:
        work = partial(open_part, options=self._options)
        return heavy_first_map(work, openings, self._jobs, lambda opening: opening.part.size >= _HEAVY)

    def _expanded(self, part: Part, opening: Opening, budget: Budget | None, depth: int) -> Iterable[Part]:
        """An opened part, and all that is in it."""
        self._progress(part)
        if part.span is None and opening.listing is None:
            return _forgiven([part], opening)
        budget = budget or opening.budget or Budget(self._options.limits, part.size)
        if part.archive is None:
            self._keep(part)
            self._charge(part, budget)
            return _forgiven([part], opening)
        reading = reading_of(part, budget, self._options, named=opening.named, jobs=self._jobs)
        listing = partial(part.archive.members, part.span) if part.span else opening.listing
        assert listing is not None
        members = self._listed(part, listing, reading, depth)
        if part.archive.sequential:
            inside = self._as_they_arrive(part, members, budget, depth)
        elif opening.named:
            # Its first rows can be printed while its later members are still being read.
            self._keep(part)
            return self._with_members(part, list(members), budget, depth)
        else:
            inside = list(self._with_members(part, list(members), budget, depth))[1:]
        if part.parent is None or part.hidden or any(member.containers or member.moved_to for member in inside):
            self._keep(part)
        else:
            for unneeded in (*inside, part):
                unneeded.forget_bytes(close=owns_source(unneeded))
        return _forgiven([part, *inside], opening)

    def _keep(self, part: Part) -> None:
        try:
            if part.span is not None and owns_source(part):
                self._kept_sources.keep(part.span.source)
        except OSError as error:
            message = f"cannot keep it in a temporary file: {cause(error)} (set TMPDIR)"
            part.problems.append(Problem(part.location, "unreadable", message))

    def _listed(self, parent: Part, listing: Listing, reading: Reading, depth: int) -> Iterator[Member | Settled]:
        try:
            self._options.limits.check_depth(parent.location, depth)
            for listed in listing(reading):
                if isinstance(listed, Problem):
                    parent.problems.append(listed)
                else:
                    yield listed
        except ReadError as error:
            parent.problems.append(error.problem)

    def _with_members(self, parent: Part, listed: list[Member | Settled], budget: Budget, depth: int) -> Iterator[Part]:
        openings = list(self._admitted(parent, [member for member in listed if isinstance(member, Member)], budget))
        yield parent
        for opening, part in zip(openings, self._opened(openings), strict=True):
            yield from self._expanded(part, opening, budget, depth + 1)

    def _as_they_arrive(
        self, parent: Part, members: Iterator[Member | Settled], budget: Budget, depth: int
    ) -> list[Part]:
        """A later entry can replace an earlier one, so nothing is final until the archive has ended."""
        trees: dict[int, list[Part]] = {}
        for member in members:
            if isinstance(member, Settled):
                return self._settled(parent, trees, member, budget, depth)
            for opening in self._admitted(parent, [member], budget):
                trees[member.position] = list(
                    self._expanded(open_part(opening, self._options), opening, budget, depth + 1)
                )
        return [part for tree in trees.values() for part in tree]

    def _settled(
        self, parent: Part, trees: dict[int, list[Part]], settled: Settled, budget: Budget, depth: int
    ) -> list[Part]:
        found = []
        for position, name in settled.visible:
            tree, location = trees[position], parent.location.inside(name)
            if tree[0].location != location:
                tree = self._renamed(tree, location, name, budget, depth)
            tree[0].packed_share, tree[0].is_linked_to = settled.packed_sizes[position], position in settled.linked_to
            found += tree
        for position in settled.hidden:
            trees[position][0].packed_share = settled.packed_sizes[position]
        parent.hidden = [
            trees[position] for position in settled.hidden if any(part.containers for part in trees[position])
        ]
        parent.notes = (settled.remark,) if settled.remark else ()
        return found

    def _renamed(self, tree: list[Part], location: Location, name: str, budget: Budget, depth: int) -> list[Part]:
        """A link gave the file another name. Every place in it carries the name, so it is read anew."""
        old = tree[0]
        if old.span is None:
            old.location = location
            return tree
        part = Part(location, old.size, parent=old.parent, position=old.position, is_borrowed=True)
        opening = Opening(part, partial(old.span.relocated, location), inner_path=name)
        return list(self._expanded(open_part(opening, self._options), opening, budget, depth + 1))

    def _admitted(self, parent: Part, members: list[Member], budget: Budget) -> Iterator[Opening]:
        """An opening for each member. Those that are over a limit are already refused."""
        parts = [self._member_part(parent, member) for member in members]
        sizes = [
            (part.packed_size or 0, 0 if part.problems or part.packed_size is None else part.size) for part in parts
        ]
        for member, part, fits in zip(members, parts, budget.admit(sizes), strict=True):
            if not fits:
                part.problems.append(budget.refusal(part.location).problem)
            opener = None if part.problems or part.is_leftover else partial(member.open, part.location)
            yield Opening(part, opener, inner_path=member.name)

    def _member_part(self, parent: Part, member: Member) -> Part:
        location = parent.location.inside(member.name)
        part = Part(location, member.size, parent=parent, position=member.position, packed_size=member.packed_size)
        part.is_leftover = LEFTOVER.fullmatch(member.name.rpartition("/")[2]) is not None
        try:
            if member.damage is not None:
                raise DamageError(location, member.damage)
            if member.packed_size is not None:
                self._options.limits.check_member(location, member.packed_size, member.size)
        except ReadError as error:
            part.problems.append(error.problem)
        return part

    def _charge(self, part: Part, budget: Budget) -> None:
        """Mark the entries whose streams are over a limit, so that nothing later decodes them."""
        entries = [entry for container in part.containers for entry in container.entries]
        entries = [entry for entry in entries if entry.stream.codec != "none" and not (entry.opaque or entry.problem)]
        for entry in entries:
            try:
                self._options.limits.check_unit(entry.stream.span.location(), entry.stream.size)
            except ReadError as error:
                entry.problem = error.problem
        streams = list(dict.fromkeys(entry.stream for entry in entries if not entry.problem))
        fits = dict(zip(streams, budget.admit([(each.span.size, each.size) for each in streams]), strict=True))
        for entry in entries:
            if not fits.get(entry.stream, True):
                entry.problem = budget.refusal(entry.stream.span.location()).problem


def _weight(opening: Opening) -> int:
    """Searching a file takes a third of the time of decoding as much, and no memory."""
    return _COST_OF_A_FILE + min(opening.part.size // 3, _HEAVIEST_FILE)


def _forgiven(tree: list[Part], opening: Opening) -> list[Part]:
    """Packages ship odd and broken files to test themselves with. Those that show no GPU code get a note instead."""
    faults = [problem for part in tree for problem in part.problems]
    if not faults or not _TEST_DATA.search(opening.inner_path):
        return tree
    if any(part.containers or part.gpu_sections or part.moved_to for part in tree):
        return tree
    if all(problem.kind in ("damaged", "unsupported") for problem in faults):
        for part in tree:
            part.problems.clear()
        tree[0].is_odd_test_data = True
    return tree
