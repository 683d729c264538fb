"""What the walk finds: parts (files and members), their containers, and the code objects in those."""

import os
import zlib
from collections import UserList
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, Protocol, TypeVar

from msgspec import Struct, structs

from gpubin import registry
from gpubin.archives.interface import Archive, Unpacked
from gpubin.errors import UsageError
from gpubin.hosts.interface import HostFormat, Strippable
from gpubin.inventory import payloads
from gpubin.inventory.inputs import DiskFile
from gpubin.inventory.payloads import Payload
from gpubin.io.limits import Limits
from gpubin.io.pieces import Piece
from gpubin.io.source import by_name
from gpubin.io.span import Span
from gpubin.model import BuildInfo, Detail, FoundBy, Kernel, Location, Problem
from gpubin.vendors.entry import Entry, Revision
from gpubin.vendors.history import History
from gpubin.vendors.interface import CodeKind, ContainerFormat, Reference

R = TypeVar("R")
Facts = dict[Hashable, tuple[object, bytes]]
# Every output format shares these names, and a scan's table has them in this order.
OBJECT_FIELDS = {"file": str, "member": str, "id": int, "section": str, "offset": int, "decoded_offset": int}
OBJECT_FIELDS |= {"kind": str, "target": str, "version": str, "flags": int, "compression": str, "stored_bytes": int}
OBJECT_FIELDS |= {"stored_estimated": bool, "decoded_bytes": int, "found_by": str}
ORIGIN_FIELDS = {"file": str, "member": str, "object": int, "kind": str, "target": str, "found_by": str}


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

    def rewritten(self, revision: Revision, limits: Limits) -> list[Piece]:
        assert self.format is not None and self.format.rewrite is not None
        return self.format.rewrite(self.span, self.entries, revision, limits.meter(self.span))

    @property
    def is_outsourced(self) -> bool:
        """Whether it was moved out of a library, into an archive of such code."""
        return self.format is not None and self.format.outsourcing is not None


class PackedContainers(UserList[Container]):
    """Built when one is first asked for. A library has thousands, and its records usually answer for them."""

    def __init__(self, count: int, object_count: int, packed: bytes, unpack: Callable[[bytes], Any]) -> None:
        self._count, self.object_count, self.packed, self._unpack = count, object_count, packed, unpack
        self.on_unpacking: Callable[[list[Container]], None] = lambda _: None

    @cached_property
    def data(self) -> list[Container]:  # type: ignore[override]
        found: list[Container] = self._unpack(self.packed)
        self.on_unpacking(found)
        return found

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Container]:
        return iter(self.data)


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
    packed_linkage: bytes | None = None
    """For a program or library whose bytes are not kept: what `inventory/linkage.py` read of it."""
    names_opened: tuple[str, ...] = ()
    """For such a library with GPU code: the GPU libraries that it may open by name."""
    unpacked: Unpacked | None = None
    control: bytes = b""
    """A Debian package's control file."""
    stamp: Hashable = None
    """Of a file, as in `DiskFile`."""
    facts: Facts | None = None
    """Of a file that the cache can keep, and of its members. See `inventory/memory/facts.py`."""

    def kept_text(self) -> bytes | None:
        return None if self.packed_text is None else zlib.decompress(self.packed_text)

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
    def depth(self) -> int:
        """How many archives are around it."""
        return 0 if self.parent is None else self.parent.depth + 1

    @property
    def shipped(self) -> "Part":
        """The file that a folder or package lists for it: `k.cubin.zst` for the cubin in that, else itself."""
        outer = self.parent
        return outer.shipped if outer and outer.archive and outer.archive.inner_head else self

    @property
    def library(self) -> "Part":
        """The part that users think of as one library: the static archive for an object in one, else itself."""
        return self.parent.library if self.parent is not None and self.parent.is_library_archive else self


def plain_part(file: DiskFile, folder: str) -> Part:
    """For a file in no format that gpubin reads, with nothing found in it. A relative path starts in `folder`."""
    # The test takes a tenth of the time of `join`, and this runs for every file.
    path = file.path if file.path.startswith("/") else os.path.join(folder, file.path)
    span = Span.whole(by_name(path, (file.size, file.times[0])), location := file.location())
    return Part(location, file.size, identity=file.identity, span=span, stamp=file.stamp)


def is_plain(part: Part, file: DiskFile) -> bool:
    """Whether `plain_part` would say all that there is to say."""
    blank = Part(part.location, file.size, identity=file.identity, span=part.span, stamp=file.stamp, facts=part.facts)
    return part.span is not None and structs.astuple(part) == structs.astuple(blank)


def unpacked_size(parts: Iterable[Part]) -> int:
    """What the inputs take on disk once wheels and the like are unpacked."""
    return sum(part.size for part in parts if part.library is part and not part.unpacks)


def package_size(parts: Iterable[Part]) -> int | None:
    """The download, where it needs no estimate: the size of the inputs, if they are all packages."""
    roots = [part for part in parts if part.parent is None]
    return sum(part.size for part in roots) if all(part.archive and part.archive.is_package for part in roots) else None


class _Input(Protocol):
    def with_payload(self, found: "CodeObject", work: Callable[[Payload], R]) -> R: ...


class CodeObject:
    """One image for one target. The attributes cost nothing; the methods decode, and raise if that fails."""

    __slots__ = (
        "_entry",
        "_kind",
        "_owner",
        "found_by",
        "id",
        "kind",
        "relocatable_copy",
        "stored_bytes",
        "target",
        "vendor",
    )

    def __init__(self, owner: _Input, entry: Entry, number: int, found_by: FoundBy, stored_bytes: int) -> None:
        index = registry.index()
        vendor = index.vendor_of(entry.target, entry.kind)
        self._owner, self._entry, self._kind = owner, entry, index.kinds[entry.kind]
        self.vendor = vendor.name if vendor else None
        self.id = number
        self.kind = entry.kind
        self.target = entry.target
        self.found_by = found_by
        self.stored_bytes = stored_bytes
        self.relocatable_copy = False
        """Set once the rest of its library has been seen, which is before `Inventory.objects` yields it."""

    def __repr__(self) -> str:
        return f"<CodeObject {self.id}: {self.kind} {self.target} at {self.location}>"

    @property
    def location(self) -> Location:
        return payloads.location_of(self._entry)

    @property
    def file(self) -> str:
        return self.location.file

    @property
    def member(self) -> str | None:
        return self.location.member

    @property
    def section(self) -> str | None:
        return self.location.section

    @property
    def offset(self) -> int | None:
        return self.location.offset

    @property
    def decoded_offset(self) -> int | None:
        return self.location.decoded_offset

    @property
    def compression(self) -> str:
        return self._entry.stream.codec

    @property
    def stored_estimated(self) -> bool:
        """Whether `stored_bytes` is a share of a stream that several objects were compressed into."""
        return self._entry.start is not None and self.compression != "none"

    @property
    def decoded_bytes(self) -> int | None:
        return self._entry.decoded_size or None

    @property
    def flags(self) -> int | None:
        return self._entry.flags

    @property
    def version(self) -> str | None:
        return self._entry.version

    def read(self) -> bytes:
        """The decoded bytes. LTO-IR and entries of an unknown layout come as stored."""
        return self._owner.with_payload(self, lambda payload: payload.span.read())

    def sha256(self) -> str:
        """The hash of the file that `extract` writes: the decoded bytes, less the NULs that end PTX."""
        return self._owner.with_payload(self, payloads.sha256)

    def kernels(
        self,
        *,
        params: bool = False,
        functions: bool = False,
        mix: bool = False,
        occupancy: bool = False,
        block: int | None = None,
        dynamic_shared: int = 0,
    ) -> list[Kernel]:
        """The kernels, and with `functions` the device functions too. Empty for a kind that we cannot see into."""
        if not has_readable_kernels(self):
            return []
        detail = Detail(params=params, functions=functions, mix=mix, occupancy=occupancy)
        detail = with_launch(detail, block, dynamic_shared)
        return self._owner.with_payload(self, partial(payloads.contents, detail)).kernels

    def build(self) -> BuildInfo:
        """How it was built. Every field is empty for a kind that we cannot see into."""
        return self._owner.with_payload(self, payloads.build) if self._kind.build else BuildInfo()


def with_launch(detail: Detail, block: int | None, dynamic_shared: int) -> Detail:
    """A block size or dynamic shared memory matters only to occupancy, so giving either asks for it."""
    if block is not None and block < 1:
        raise UsageError(f"a block has at least 1 thread, not {block}")
    if dynamic_shared < 0:
        raise UsageError(f"dynamic shared memory cannot be {dynamic_shared} bytes")
    wanted = detail.occupancy or bool(block or dynamic_shared)
    return structs.replace(detail, occupancy=wanted, block=block, dynamic_shared=dynamic_shared)


def entry_of(found: CodeObject) -> Entry:
    """For gpubin's own layers. It is not an attribute, so that it stays out of the public interface."""
    return found._entry


def kind_of(found: CodeObject) -> CodeKind:
    return found._kind


def without_link_input(images: Iterable[CodeObject]) -> list[CodeObject]:
    return [image for image in images if image._kind.role != "link"]


def has_readable_kernels(found: CodeObject) -> bool:
    return found._kind.read is not None


def object_row(found: CodeObject) -> dict[str, Any]:
    # Asking the object for each of its five place fields would work out its location five times.
    location = found.location
    return {name: getattr(location if hasattr(location, name) else found, name) for name in OBJECT_FIELDS}


def identity(found: CodeObject) -> dict[str, Any]:
    """The fields that every row about an object has."""
    return {name: getattr(found, name) for name in ("file", "member", "kind", "target")}


def origin_row(found: CodeObject) -> dict[str, Any]:
    """The fields that come before a kernel's own in its row."""
    location = found.location
    values = (location.file, location.member, found.id, found.kind, found.target, found.found_by)
    return dict(zip(ORIGIN_FIELDS, values, strict=True))


def problem_row(problem: Problem) -> dict[str, Any]:
    return {**structs.asdict(problem.location), "kind": problem.kind, "message": problem.message}
