"""From new contents for some files of a tree of tar entries, to edits of those entries and of the records of them."""

import posixpath
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from gpubin.archives import records
from gpubin.archives.filetree import WHITEOUT, Change, FileTree
from gpubin.archives.interface import Member, Repacking, Settled
from gpubin.archives.records import NOTE_NAME, Facts, Fate
from gpubin.archives.tarwriter import EntryEdit
from gpubin.errors import DamageError
from gpubin.io.pieces import Piece
from gpubin.model import Location, Problem

# The first group is the folder that a list's paths start from. pip's come first, since the others may list them.
_PIP = re.compile(r"(.*/|)[^/]+\.dist-info/RECORD")
_OTHERS = (
    (re.compile(r"(.*/|)(?:info/paths|conda-meta/[^/]+)\.json"), records.conda_json),
    (re.compile(r"(.*/|)info/files"), records.path_list),
    (re.compile(r"(.*/|)info/has_prefix"), records.conda_prefixes),
    (re.compile(r"(.*/|)var/lib/dpkg/info/[^/]+\.list"), records.path_list),
    (re.compile(r"(.*/|)var/lib/dpkg/info/[^/]+\.md5sums"), records.md5sums),
)
_ANY = re.compile("|".join([_PIP.pattern, *(pattern.pattern for pattern, _ in _OTHERS)]))
_LARGEST_RECORD = 64 << 20


class Survey:
    """What a second reading of an archive's members keeps, by position."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._texts: dict[int, bytes] = {}
        self.sizes: dict[int, int] = {}

    def read(self, listing: Iterable[Member | Problem | Settled], also: Sequence[str] = ()) -> None:
        for member in listing:
            if isinstance(member, Problem):
                raise DamageError(member.location, member.message)
            if isinstance(member, Member):
                self.sizes[member.position] = member.size
                if member.size <= _LARGEST_RECORD and (member.name in also or _ANY.fullmatch(member.name)):
                    # Dropping the span closes a temporary file, and leaves the archive's own file open.
                    span = member.open(self._location.inside(member.name))
                    self._texts[member.position] = zlib.compress(span.read(), 1)

    def text(self, position: int) -> bytes | None:
        return zlib.decompress(self._texts[position]) if position in self._texts else None


class TreeEdits:
    def __init__(
        self, tars: Sequence[list[Change]], survey: Survey, repacking: Repacking, *, layered: bool = False
    ) -> None:
        self._tree, self._layered, self._removed = FileTree(), layered, repacking.removed
        for changes in tars:
            (self._tree.apply_layer if layered else self._tree.apply)(changes)
        self.contents = dict(repacking.replacements)
        self._has_note, self._note = repacking.note is not None, repacking.note or b""
        self._noted: set[int] = set()
        self._facts: dict[int, Facts] = {}
        files = list(self._tree.files())
        self._visible = {position for position, _ in files}
        everything = [change for changes in tars for change in changes] if self._removed else []
        self._gone_names = {each.name for each in everything if each.value in self._removed}
        self._uses = Counter(posixpath.basename(each.name) for each in everything)
        for position, name in files:
            if (match := _PIP.fullmatch(name)) and (old := survey.text(position)):
                self._update_pip(position, name, match[1], old)
        for position, name in files:
            for pattern, update in _OTHERS if _ANY.fullmatch(name) else ():
                match = pattern.fullmatch(name)
                if match and (old := survey.text(position)) and (new := update(old, self.fates(match[1]))) is not None:
                    self.contents[position] = [new]

    def _update_pip(self, position: int, name: str, base: str, old: bytes) -> None:
        fates, note_path = self.fates(base), name.removesuffix("RECORD") + NOTE_NAME
        if (new := records.pip_record(old, fates)) is None:
            return
        if not self._has_note:
            self.contents[position] = [new]
            return
        if (earlier := self._tree.position_of(note_path)) is None:
            self._noted.add(position)
        else:
            self.contents[earlier] = [self._note]
        note = {note_path.removeprefix(base): records.facts_of([self._note])}
        self.contents[position] = [records.pip_record_with(records.pip_record(old, fates) or b"", note)]

    def fates(self, base: str) -> records.Fates:
        def fate(path: str) -> Fate | None:
            position = self._tree.position_of(base + path)
            if position in self._removed:
                return Fate(None)
            # conda lists a symbolic link with the hash and size of the file that it leads to.
            position = self._tree.position_of(base + path, links=8) if position is None else position
            if position is None or position not in self.contents:
                return None
            if position not in self._facts:
                self._facts[position] = records.facts_of(self.contents[position])
            beside = ((NOTE_NAME, records.facts_of([self._note])),) if position in self._noted else ()
            return Fate(self._facts[position], beside)

        return fate

    def added_sizes(self) -> list[int]:
        return [len(self._note)] * len(self._noted)

    def of(self, changes: list[Change]) -> Iterator[EntryEdit]:
        """The edits to one of the tars."""
        dropped: set[str] = set()
        for change in changes:
            if change.kind not in ("file", "hardlink"):
                continue
            own = change.value if isinstance(change.value, int) else None
            final = self._tree.position_of(change.name) if self._removed or self._noted else None
            beside: tuple[tuple[str, Sequence[Piece]], ...] = ()
            if self._goes(change, final, dropped):
                dropped.add(change.name)
                name = posixpath.basename(change.name)
                # Without a whiteout, a lower layer's file of this name would come back.
                if self._layered and final in self._removed and self._uses[name] > 1:
                    beside = ((WHITEOUT + name, ()),)
                yield EntryEdit(change, remove=True, beside=beside)
                continue
            dropped.discard(change.name)
            if final in self._noted and own in (None, final):
                beside = ((NOTE_NAME, [self._note]),)
            contents = None if own is None else self.contents.get(own)
            if contents is not None or beside:
                yield EntryEdit(change, contents, beside=beside)

    def _goes(self, change: Change, final: int | None, dropped: set[str]) -> bool:
        if change.kind == "hardlink":
            return (
                final in self._removed
                or change.value in dropped
                or (final is None and change.value in self._gone_names)
            )
        is_covered = not self._layered and final in self._removed and change.value not in self._visible
        return change.value in self._removed or is_covered
