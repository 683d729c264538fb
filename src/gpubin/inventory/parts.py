"""What the walk finds: parts (files and members), their containers, and the code objects in those."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from gpubin.archives.interface import Archive
from gpubin.hosts.interface import HostFormat, Strippable
from gpubin.io.span import Span
from gpubin.model import FoundBy, Location, Problem
from gpubin.vendors.entry import Entry
from gpubin.vendors.history import History
from gpubin.vendors.interface import ContainerFormat, Reference

if TYPE_CHECKING:
    from gpubin.inventory.objects import CodeObject


class Container(Struct, eq=False):
    """Images of the same code for several targets. A runtime picks one image from each container."""

    format: ContainerFormat | None
    """None for an object on its own, and for images that have a section each."""
    span: Span
    found_by: FoundBy
    entries: list[Entry]
    relocatable: bool = False
    """Input for a device link, which no runtime loads."""
    objects: "list[CodeObject]" = []

    @property
    def history(self) -> History | None:
        return self.entries[0].history if self.entries else None

    @property
    def is_outsourced(self) -> bool:
        """Whether it was moved out of a library, into an archive of such code."""
        return self.format is not None and self.format.outsourcing is not None


class Part(Struct, eq=False):
    """A file, or a member of an archive."""

    location: Location
    size: int
    archive: Archive | None = None
    host: HostFormat | None = None
    is_gpu_file: bool = False
    """Whether it is a GPU format on its own."""
    packer: str | None = None
    """The format of an archive that is not read."""
    parent: "Part | None" = None
    position: int = 0
    """Tells it from the other members of its parent."""
    identity: tuple[int, int] | None = None
    """The device and inode of a file."""
    packed_size: int | None = None
    """What it takes in its parent, if it was compressed on its own."""
    packed_share: int | None = None
    """About what it takes in its parent, if members were compressed together."""
    span: Span | None = None
    """None for a member with no GPU code, whose bytes are not kept."""
    gpu_sections: list[Span] = []
    strippable: Strippable = Strippable()
    containers: list[Container] = []
    problems: list[Problem] = []
    moved_to: Reference | None = None
    hidden: "Sequence[list[Part]]" = ()
    """For an archive: the files with GPU code that later entries or layers hide, each with its own members."""
    notes: tuple[str, ...] = ()
    is_odd_test_data: bool = False
    """It could not be read in full, and lies among a package's tests."""
    is_leftover: bool = False
    """A temporary file of gpubin's own, which is not read."""
    is_linked_to: bool = False
    """A symbolic link in its archive leads to it."""
    is_borrowed: bool = False
    """Its bytes were kept for another part."""
    packed_text: bytes | None = None
    """A member that says where other files are, as zlib packs it."""

    def kept_text(self) -> bytes | None:
        import zlib

        return None if self.packed_text is None else zlib.decompress(self.packed_text)

    def forget_bytes(self, *, close: bool) -> None:
        if self.span is not None and close:
            self.span.source.close()
        self.span = None

    @property
    def objects(self) -> "list[CodeObject]":
        return [found for container in self.containers for found in container.objects]

    @property
    def format(self) -> str:
        """For people and tables only."""
        known = self.archive or self.host
        return known.name if known else "gpu" if self.is_gpu_file else "other"

    @property
    def is_recognised(self) -> bool:
        """A compressor says nothing about the one file that it wraps."""
        return bool((self.archive and not self.archive.inner_head) or self.host or self.is_gpu_file)

    @property
    def is_library_archive(self) -> bool:
        return self.archive is not None and self.archive.is_library

    @property
    def unpacks(self) -> bool:
        """Whether it is an archive whose members, and not itself, end up on disk."""
        return self.archive is not None and not self.archive.is_library

    @property
    def can_be_written(self) -> bool:
        """Whether every archive around it can be packed again."""
        outer = self.parent
        return outer is None or (bool(outer.archive and outer.archive.repack) and outer.can_be_written)

    @property
    def root(self) -> "Part":
        """The file that it is, or lies in."""
        return self if self.parent is None else self.parent.root

    @property
    def library(self) -> "Part":
        """The part that users think of as one library: the static archive for an object in one, else itself."""
        return self.parent.library if self.parent is not None and self.parent.is_library_archive else self


def unpacked_size(parts: Iterable[Part]) -> int:
    """What the inputs take on disk once wheels and the like are unpacked."""
    return sum(part.size for part in parts if part.library is part and not part.unpacks)


def package_size(parts: Iterable[Part]) -> int | None:
    """The download, where it needs no estimate: the size of the inputs, if they are all packages."""
    roots = [part for part in parts if part.parent is None]
    return sum(part.size for part in roots) if all(part.archive and part.archive.is_package for part in roots) else None
