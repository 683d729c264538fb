"""What the walk finds: parts (files and members), their containers, and the code objects in those."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec import Struct

from gpubin.io.span import Span
from gpubin.model import Location, Problem
from gpubin.vendors.entry import Entry

if TYPE_CHECKING:
    from gpubin.inventory.objects import CodeObject
    from gpubin.vendors.amd.kpack import Reference


class Container(Struct, eq=False):
    """Images of the same code for several targets. A runtime picks one image from each container."""

    format: str
    """`fatbin`, `bundle`, `ccob`, `offload`, `kpack`, `sections` (one section an image) or `bare`."""
    span: Span
    found_by: str
    entries: list[Entry]
    relocatable: bool = False
    """Input for a device link, which no runtime loads."""
    objects: "list[CodeObject]" = []


class Part(Struct, eq=False):
    """A file, or a member of an archive."""

    location: Location
    size: int
    format: str = "other"
    """`elf`, `pe`, `coff`, `ar`, `zip`, `gpu` for a GPU format on its own, or `other`."""
    packer: str | None = None
    """What it is compressed with, if that hides it from us."""
    parent: "Part | None" = None
    position: int = 0
    """Where it is in its parent: the offset of a zip member's header, or of an `ar` member's data."""
    identity: tuple[int, int] | None = None
    """The device and inode of a file."""
    packed_size: int | None = None
    """What it takes in its parent, when that is a zip."""
    span: Span | None = None
    """None for a member with no GPU code, whose bytes are not kept."""
    gpu_sections: list[Span] = []
    containers: list[Container] = []
    problems: list[Problem] = []
    moved_to: "Reference | None" = None

    @property
    def objects(self) -> "list[CodeObject]":
        return [found for container in self.containers for found in container.objects]

    @property
    def library(self) -> "Part":
        """The part that users think of as one library: the static archive for an object in one, else itself."""
        return self.parent.library if self.parent is not None and self.parent.format == "ar" else self


def unpacked_size(parts: Iterable[Part]) -> int:
    """What the inputs take on disk once wheels and zips are unpacked."""
    return sum(part.size for part in parts if part.library is part and part.format != "zip")


def zipped_size(parts: Iterable[Part]) -> int | None:
    """The download, where it needs no estimate: the size of the inputs, if they are all wheels or zips."""
    roots = [part for part in parts if part.parent is None]
    return sum(part.size for part in roots) if all(part.format == "zip" for part in roots) else None
