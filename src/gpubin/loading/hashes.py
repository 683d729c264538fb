"""Whether files have the hashes that their packages record."""

import contextlib
import posixpath
from collections.abc import Callable, Iterable
from functools import cache

from gpubin.errors import ReadError
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.memory import facts
from gpubin.inventory.objects import Part
from gpubin.io.pieces import digest_of
from gpubin.io.span import Span
from gpubin.loading.origins import Owners, roots
from gpubin.model import Location
from gpubin.packages.package import Listed

# Small enough to stay in the processor's cache between being read and being hashed.
_HASHED_AT_ONCE = 256 << 10


class Hashes:
    def __init__(self, inventory: Inventory, owners: Owners) -> None:
        self._workers, self._owners = inventory.workers, owners
        self._listing = cache(lambda owner: owner.package.manager.listed(owner.root, owner.package))
        self.claim = cache(self._claim)
        """What a file's package says that it holds."""
        self._digests: dict[Part, str | None] = {}
        self._started: list[tuple[dict[Part, str], Callable[[], list[str]]]] = []

    def _claim(self, location: Location) -> Listed | None:
        owner = self._owners.of(location)
        for top, path in roots(location):
            if owner and top == owner.root.top:
                inner = posixpath.relpath(f"/{path}", f"/{owner.package.base}")
                listed: Listed | None = self._listing(owner).get(inner)
                if listed and listed.digest:
                    return listed
        return None

    def _claims(self, parts: Iterable[Part]) -> dict[Part, Listed]:
        """Less those that the size alone refutes."""
        return {part: own for part in parts if (own := self.claim(part.location)) and own.size in (None, part.size)}

    def start(self, parts: Iterable[Part]) -> None:
        """Begin on those that will probably be asked about."""
        new = {part: listed.algorithm for part, listed in self._claims(parts).items() if part not in self._digests}
        self._digests |= {part: facts.recall(part, algorithm) for part, algorithm in new.items()}
        # The largest first, so that the cores finish together.
        unknown = {part: new[part] for part in sorted(new, key=lambda part: -part.size) if not self._digests[part]}
        tasks = [(part.span, algorithm) for part, algorithm in unknown.items()]
        for span in filter(None, (part.span for part in unknown)):
            span.source.make_ready()
        self._started.append((unknown, self._workers.meanwhile(_digest, tasks, _weight)))

    def as_recorded(self, parts: Iterable[Part]) -> dict[Part, Listed]:
        self.start(claims := self._claims(parts))
        while self._started:
            unknown, finish = self._started.pop()
            for (part, algorithm), digest in zip(unknown.items(), finish(), strict=True):
                self._digests[part] = digest
                facts.keep(part, algorithm, digest)
        return {part: own for part, own in claims.items() if (found := self._digests[part]) and own.has_digest(found)}


def _weight(task: tuple[Span | None, str]) -> int:
    return task[0].size if task[0] else 0


def _digest(task: tuple[Span | None, str]) -> str:
    """Empty if the file cannot be read. Decoding then says where."""
    span, algorithm = task
    with contextlib.suppress(ReadError):
        return digest_of(span.chunks(_HASHED_AT_ONCE), algorithm) if span else ""
    return ""
