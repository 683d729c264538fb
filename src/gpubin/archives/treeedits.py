"""From new contents for some files of a tree of tar entries, to edits of those entries and of the records of them."""

import posixpath
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from gpubin.archives.filetree import WHITEOUT, Change, FileTree
from gpubin.archives.interface import Member, Repacking, Settled
from gpubin.archives.membertree import MemberTree
from gpubin.archives.tarwriter import EntryEdit
from gpubin.errors import DamageError
from gpubin.io.pieces import Piece
from gpubin.model import Location, Problem

_LARGEST_RECORD = 64 << 20


class Survey:
    """What a second reading of an archive's members keeps, by position."""

    def __init__(self, location: Location, is_record: Callable[[str], object]) -> None:
        self._location, self._is_record = location, is_record
        self._texts: dict[int, bytes] = {}

    def read(self, listing: Iterable[Member | Problem | Settled], folder: str = "") -> None:
        """`folder` is where these members are taken to be."""
        for member in listing:
            if isinstance(member, Problem):
                raise DamageError(member.location, member.message)
            if isinstance(member, Member) and member.size <= _LARGEST_RECORD and self._is_record(folder + member.name):
                # Dropping the span closes a temporary file, and leaves the archive's own file open.
                span = member.open(self._location.inside(member.name))
                self._texts[member.position] = zlib.compress(span.read(), 1)

    def text(self, position: int) -> bytes | None:
        return zlib.decompress(self._texts[position]) if position in self._texts else None


class TreeEdits:
    def __init__(
        self,
        tars: Sequence[list[Change]],
        survey: Survey,
        repacking: Repacking,
        *,
        layered: bool = False,
        is_package: bool = False,
    ) -> None:
        self._tree, self._layered = FileTree(), layered
        for changes in tars:
            (self._tree.apply_layer if layered else self._tree.apply)(changes)
        members = MemberTree(self._tree, survey.text, repacking.replacements, repacking.removed, is_package=is_package)
        repacking.update_records(members)
        self._contents, self._removed = members.contents, members.removed
        self._added: dict[object, list[tuple[str, Sequence[Piece]]]] = {}
        for path, (data, like) in members.added.items():
            place = members.key(like), posixpath.basename(like)
            self._added.setdefault(place, []).append(
                (posixpath.relpath(f"/{path}", posixpath.dirname(f"/{like}")), [data])
            )
        self._visible = {position for position, _ in self._tree.files()}
        everything = [change for changes in tars for change in changes] if self._removed else []
        self._gone_names = {each.name for each in everything if each.value in self._removed}
        self._uses = Counter(posixpath.basename(each.name) for each in everything)

    def of(self, changes: list[Change]) -> Iterator[EntryEdit]:
        """The edits to one of the tars."""
        dropped: set[str] = set()
        for change in changes:
            if change.kind not in ("file", "hardlink"):
                continue
            own = change.value if isinstance(change.value, int) else None
            final = self._tree.position_of(change.name) if self._removed or self._added else None
            name = posixpath.basename(change.name)
            beside = tuple(dict(self._added.get((final, name), ())).items()) if own in (None, final) else ()
            if self._goes(change, final, dropped):
                dropped.add(change.name)
                # Without a whiteout, a lower layer's file of this name would come back.
                if self._layered and final in self._removed and self._uses[name] > 1:
                    beside += ((WHITEOUT + name, ()),)
                yield EntryEdit(change, remove=True, beside=beside)
                continue
            dropped.discard(change.name)
            contents = None if own is None else self._contents.get(own)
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
