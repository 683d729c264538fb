"""An installed or packed package, and a change to one of its files."""

import base64
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from msgspec import Struct

from gpubin.io.output import file_chunks
from gpubin.io.pieces import digest_of
from gpubin.packages.tree import Readable, Tree

K = TypeVar("K")


class FileContents:
    """A file's size, and its hashes as they are asked for."""

    def __init__(self, size: int, chunks: Callable[[], Iterable[bytes]] | None, sha256: str | None = None) -> None:
        self.size, self._chunks = size, chunks
        self._hashes: dict[str, str] = {"sha256": sha256} if sha256 else {}

    @classmethod
    def of_bytes(cls, data: bytes) -> "FileContents":
        return cls(len(data), lambda: [data])

    @classmethod
    def of_file(cls, path: str, size: int, sha256: str | None = None) -> "FileContents":
        return cls(size, lambda: file_chunks(path), sha256)

    def hash(self, algorithm: str = "sha256") -> str:
        """In hexadecimal. Empty if the bytes are gone."""
        if algorithm not in self._hashes and self._chunks:
            self._hashes[algorithm] = digest_of(self._chunks(), algorithm)
        return self._hashes.get(algorithm, "")


def base64_of(digest: str) -> str:
    return base64.urlsafe_b64encode(bytes.fromhex(digest)).decode().rstrip("=")


class FileChange(NamedTuple):
    old: FileContents | None
    """None for a new file."""
    new: FileContents | None
    """None if it goes."""
    removed: Mapping[str, str] = {}
    """The targets that it loses, each with its kind of code."""
    is_code: bool = True
    """False for a script or record, which gets its new hash, and no line in a receipt."""


class Listed(NamedTuple):
    """What a record says that a file holds."""

    algorithm: str
    digest: str | None
    """In hexadecimal or base64. None if the installer changed the file, and did not record the result."""
    size: int | None = None

    def is_of(self, contents: FileContents | None) -> bool:
        """A hash that is not known contradicts nothing."""
        if contents is None or self.digest is None:
            return contents is not None
        if self.size not in (None, contents.size):
            return False
        own = contents.hash(self.algorithm)
        return not own or self.has_digest(own)

    def has_digest(self, hexadecimal: str) -> bool:
        return self.digest in (hexadecimal, base64_of(hexadecimal))


def rightful(claims: Mapping[K, Listed | None], contents: FileContents) -> list[K]:
    """Of the packages that list one path, those whose record describes the file that is there."""
    fitting = {owner: own for owner, own in claims.items() if own and own.size in (None, contents.size)}
    # Hashing takes seconds, so it is left for when the sizes cannot tell.
    is_settled = len(set(fitting.values())) < 2
    return [owner for owner, own in fitting.items() if is_settled or own.is_of(contents)]


class Package(Struct, frozen=True, eq=False):
    manager: "Manager"
    name: str
    version: str
    base: str
    """The folder that its paths start from."""
    paths: Sequence[str] | None
    """None if its record cannot be read."""
    record: str
    receipt: str | None
    """None for a kind of package whose record gpubin never changes."""
    build: str = ""
    """conda's name for one build of a version, as for one CUDA release."""
    modules: Sequence[str] = ()
    """Folders that it owns whole, for a package with no list of files."""
    depends: str = ""
    """dpkg's field of that name."""

    @property
    def title(self) -> str:
        return f"{self.name} {self.version}".strip()

    def path(self, listed: str) -> str:
        return posixpath.join(self.base, listed)


class Manager(Struct, frozen=True, eq=False, kw_only=True):
    name: str
    records: str
    """A regular expression for the end of the path of each file that it reads."""
    installed: Callable[[Readable, str], Iterator[Package]]
    """The packages that are recorded in a folder."""
    listed: Callable[[Readable, Package], Mapping[str, Listed]]
    """Each regular file that has a hash, by its listed path."""
    update: Callable[[Tree, Package, Mapping[str, FileChange]], None]
    """Write the record anew, given changes by listed path."""
    requirements: Callable[[Readable, Package], Sequence[str]] = lambda _tree, _package: ()
    """As pip spells them. They may be malformed."""


def normal(path: str) -> str:
    path = path.replace("\\", "/")
    return posixpath.normpath(path) if "./" in path else path
