"""Going through files, pipes, processes and the archives in them. A fault becomes a problem of the part that has it."""

import re
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import tee
from typing import TYPE_CHECKING

from msgspec import structs

from gpubin import registry
from gpubin.archives import formats
from gpubin.archives.interface import Archive, Member, Reading, Settled
from gpubin.errors import DamageError, ReadError, cause
from gpubin.inventory import inputs, linkage
from gpubin.inventory.inputs import Admits, DiskFile, Given, Options
from gpubin.inventory.objects import Part, is_plain, plain_part
from gpubin.inventory.walk import impostors
from gpubin.inventory.walk.containers import locate, starts_code
from gpubin.inventory.walk.roots import Lister, Opening, RootFile, opening_of, reading_of, roots
from gpubin.io.limits import Budget
from gpubin.io.output import LEFTOVER
from gpubin.io.source import KeptSources
from gpubin.io.span import Span
from gpubin.model import Location, Problem
from gpubin.packages.environment import RECORDS
from gpubin.parallel.pool import Workers
from gpubin.parallel.threads import heavy_first_map

if TYPE_CHECKING:
    from gpubin.inventory.memory.memory import FileMemory

_HEAVY = 1 << 20
_COST_OF_A_FILE, _HEAVIEST_FILE = 96 << 10, 48 << 20
# Enough to keep the workers busy while this process goes through an archive. Each can hold three files open.
_BATCHES_AHEAD = 48
_TEST_DATA = re.compile(r"(?:^|[/\\])(?:tests?|testdata|test_data|testing)[/\\]")
_HEAD = 512
# A folder can hold more small files than a process may have open.
_WORTH_A_DESCRIPTOR = 16 << 20
# Files that say which package installed what, or where moved code is. A member cannot be read again later.
_RECORDS = re.compile(rf"{RECORDS.pattern}|\.kpm$")
_LARGEST_RECORD = 32 << 20
_COMPRESSED_ENDINGS = (".gz", ".bz2", ".xz", ".zst")


class Walk:
    def __init__(
        self, options: Options, workers: Workers, kept_sources: KeptSources, progress: Callable[[Part], object]
    ) -> None:
        self._options, self._workers, self._kept_sources, self._progress = options, workers, kept_sources, progress
        self._open, self._folder = partial(open_part, options=options), inputs.working_folder()

    def parts(
        self, given: Sequence[Given], admits: Admits | None, memory: "FileMemory | None"
    ) -> Generator[Part, None, None]:
        """Every file and member, each archive before its members, in an order that depends on the input alone."""
        found, ahead = tee(roots(given, self._options, admits, memory))
        unknown = (root for root in ahead if isinstance(root, RootFile) and not (root.is_known or root.file.marker))
        work = partial(_open_file, self._options)
        with closing(self._workers.map(work, unknown, _weight, ahead=_BATCHES_AHEAD)) as opened:
            for root in found:
                if isinstance(root, Opening):
                    yield from self._tree(root)
                elif memory and root.is_known:
                    yield from memory.recall(root.file, partial(self._read_after_all, root))
                else:
                    tree = []
                    for part in self._tree(opening_of(root)) if root.file.marker else self._of_file(root, next(opened)):
                        tree.append(part)
                        yield part
                    if memory:
                        memory.note(root.file, tree)

    def _tree(self, opening: Opening) -> Iterable[Part]:
        return self._expanded(self._open(opening), opening, None)

    def _read_after_all(self, root: RootFile, file: DiskFile) -> Iterable[Part]:
        return self._tree(opening_of(structs.replace(root, file=file)))

    def _of_file(self, root: RootFile, part: Part | None) -> Iterable[Part]:
        if part is not None:
            return self._expanded(part, opening_of(root), None)
        self._progress(part := plain_part(root.file, self._folder))
        return [part]

    def _expanded(self, part: Part, opening: Opening, budget: Budget | None) -> Iterable[Part]:
        """An opened part, and all that is in it."""
        self._progress(part)
        if part.span is None and opening.listing is None:
            return _forgiven([part], opening)
        budget = budget or opening.budget or Budget(self._options.limits, part.size)
        if part.archive is None:
            self._keep(part)
            self._charge(part, budget)
            return _forgiven([part], opening)
        reading = reading_of(part, budget, self._options, named=opening.named, jobs=self._workers.jobs)
        listing = partial(part.archive.members, part.span) if part.span else opening.listing
        assert listing is not None
        members = self._listed(part, listing, reading)
        if part.archive.sequential:
            inside = self._as_they_arrive(part, members, budget)
        elif opening.named:
            # Its first rows can be printed while its later members are still being read.
            self._keep(part)
            return self._with_members(part, list(members), budget)
        else:
            inside = list(self._with_members(part, list(members), budget))[1:]
        if part.parent is None or part.hidden or any(member.containers or member.moved_to for member in inside):
            self._keep(part)
        else:
            for unneeded in (*inside, part):
                _forget_bytes(unneeded)
        return _forgiven([part, *inside], opening)

    def _keep(self, part: Part) -> None:
        try:
            if part.span is not None and owns_source(part):
                self._kept_sources.keep(part.span.source)
        except OSError as error:
            message = f"cannot keep it in a temporary file: {cause(error)} (set TMPDIR)"
            part.problems.append(Problem(part.location, "unreadable", message))

    def _listed(self, parent: Part, listing: Lister, reading: Reading) -> Iterator[Member | Settled]:
        try:
            self._options.limits.check_depth(parent.location, parent.depth)
            for listed in listing(reading):
                if isinstance(listed, Problem):
                    parent.problems.append(listed)
                else:
                    yield listed
        except ReadError as error:
            parent.problems.append(error.problem)

    def _with_members(self, parent: Part, listed: list[Member | Settled], budget: Budget) -> Iterator[Part]:
        openings = list(self._admitted(parent, [member for member in listed if isinstance(member, Member)], budget))
        yield parent
        parts = heavy_first_map(self._open, openings, self._workers.jobs, lambda opening: opening.part.size >= _HEAVY)
        for opening, part in zip(openings, parts, strict=True):
            yield from self._expanded(part, opening, budget)

    def _as_they_arrive(self, parent: Part, members: Iterator[Member | Settled], budget: Budget) -> list[Part]:
        """A later entry can replace an earlier one, so nothing is final until the archive has ended."""
        trees: dict[int, list[Part]] = {}
        for member in members:
            if isinstance(member, Settled):
                return self._settled(parent, trees, member, budget)
            for opening in self._admitted(parent, [member], budget):
                trees[member.position] = list(self._expanded(self._open(opening), opening, budget))
        return [part for tree in trees.values() for part in tree]

    def _settled(self, parent: Part, trees: dict[int, list[Part]], settled: Settled, budget: Budget) -> list[Part]:
        found = []
        for position, name in settled.visible:
            tree, location = trees[position], parent.location.inside(name)
            if tree[0].location != location:
                tree = self._renamed(tree, location, name, budget)
            tree[0].packed_share, tree[0].is_linked_to = settled.packed_sizes[position], position in settled.linked_to
            found += tree
        for position in settled.hidden:
            trees[position][0].packed_share = settled.packed_sizes[position]
        parent.hidden = [trees[place] for place in settled.hidden if any(part.containers for part in trees[place])]
        parent.unpacked, parent.control = settled.unpacked, settled.control
        parent.notes = (settled.remark,) if settled.remark else ()
        return found

    def _renamed(self, tree: list[Part], location: Location, name: str, budget: Budget) -> list[Part]:
        """A link gave the file another name. Every place in it carries the name, so it is read anew."""
        old = tree[0]
        if old.span is None:
            old.location = location
            return tree
        part = Part(location, old.size, parent=old.parent, position=old.position, is_borrowed=True)
        opening = Opening(part, partial(old.span.relocated, location), inner_path=name)
        return list(self._expanded(self._open(opening), opening, budget))

    def _admitted(self, parent: Part, members: list[Member], budget: Budget) -> Iterator[Opening]:
        """An opening for each member. Those that are over a limit are already refused."""
        parts = [self._member_part(parent, member) for member in members]
        sizes = [(one.packed_size or 0, 0 if one.problems or one.packed_size is None else one.size) for one in parts]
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


def _weight(root: RootFile) -> int:
    """Searching a file takes a third of the time of decoding as much, and no memory."""
    return _COST_OF_A_FILE + min(root.file.size // 3, _HEAVIEST_FILE)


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


def owns_source(part: Part) -> bool:
    """Whether its bytes are its own, as opposed to a range of something that outlives it."""
    span, outer = part.span, part.parent and part.parent.span
    if span is None or part.is_borrowed or span.size != span.source.size:
        return False
    return part.parent is None or not (span.source.has_name or (outer and outer.source is span.source))


def _forget_bytes(part: Part) -> None:
    if part.span is not None and owns_source(part):
        part.span.source.close()
    part.span = None


def open_part(opening: Opening, options: Options) -> Part:
    part = opening.part
    if opening.open is None:
        return part
    try:
        span = part.span = opening.open()
        part.size = span.size
        head = span.peek(_HEAD)
        part.archive = _archive(span, head, named=opening.named, options=options)
        if part.archive is None:
            path = opening.inner_path or part.location.path
            ending = impostors.ending_of(path, named=opening.named)
            locate(part, span, head[:64], options, must_be_whole=ending is not None)
            part.packer = formats.packer_of(span, head, part.location.path)
            if part.packer and (opening.named or options.report_packed):
                message = f"packed with {part.packer}, which gpubin does not look into; unpack it first"
                part.problems.append(Problem(part.location, "unsupported", message))
            is_known = part.is_recognised or part.packer
            if ending and not is_known and (fault := impostors.fault(span, head, path, ending)):
                part.problems.append(Problem(part.location, "damaged", fault))
        if part.parent is not None and part.size <= _LARGEST_RECORD and _RECORDS.search(opening.inner_path):
            part.packed_text = zlib.compress(span.read(), 1)
        elif (
            part.parent
            and (outer := part.parent.archive)
            and (options.keep_linkage or outer.may_be_system or _compiles(part))
        ):
            linkage.keep(part, span, opening.inner_path, options.limits)
    except ReadError as error:
        part.problems.append(error.problem)
    if part.parent and not (part.containers or part.archive or (options.keep_host_files and part.host)):
        _forget_bytes(part)
    elif part.span and not part.parent and (part.size < _WORTH_A_DESCRIPTOR or not (part.containers or part.unpacks)):
        part.span.source.release_descriptor()
    return part


def _archive(span: Span, head: bytes, *, named: bool, options: Options) -> Archive | None:
    archive = next((archive for archive in registry.ARCHIVES if archive.sniff(span, head)), None)
    if archive is None or archive.inner_head is None or named:
        return archive
    # Most compressed files in an environment are documents and data, some of them huge.
    inner = archive.inner_head(span)
    if not inner and span.location().path.endswith(_COMPRESSED_ENDINGS):
        # Its start is damaged, so it could hide anything. Reading it gives the problem.
        return archive
    start = Span.of(inner, span.location())
    is_archive = any(other.sniff(start, inner) for other in registry.ARCHIVES) or formats.packer_of(start, inner, "")
    return archive if is_archive or starts_code(start, options) else None


def _open_file(options: Options, root: RootFile) -> Part | None:
    """None for a plain file. Nearly all are, and sending their parts back took longer than searching them."""
    part = open_part(opening_of(root), options)
    return None if is_plain(part, root.file) else part


def _compiles(part: Part) -> bool:
    return part.host is not None and any(linkage.compilers(linkage.dependencies(part).needed))
