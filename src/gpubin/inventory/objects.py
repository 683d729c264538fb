"""Code objects: what the headers declare, with methods for what has to be decoded."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, TypeVar

from msgspec import structs

from gpubin import registry
from gpubin.errors import UsageError
from gpubin.inventory import decoding
from gpubin.inventory.decoding import Payload
from gpubin.model import BuildInfo, Detail, FoundBy, Kernel, Location, Problem
from gpubin.vendors.entry import Entry
from gpubin.vendors.interface import CodeKind

R = TypeVar("R")
# Every output format shares these names.
OBJECT_FIELDS = (
    "file",
    "member",
    "id",
    "section",
    "offset",
    "decoded_offset",
    "kind",
    "target",
    "version",
    "flags",
    "compression",
    "stored_bytes",
    "stored_estimated",
    "decoded_bytes",
    "found_by",
)
ORIGIN_FIELDS = ("file", "member", "object", "kind", "target", "found_by")


class _Input(Protocol):
    def with_payload(self, found: "CodeObject", work: Callable[[Payload], R]) -> R: ...


class CodeObject:
    """One image for one target. The attributes cost nothing; the methods decode, and raise if that fails."""

    __slots__ = ("_entry", "_kind", "_owner", "_vendor", "found_by", "id", "kind", "stored_bytes", "target")

    def __init__(self, owner: _Input, entry: Entry, number: int, found_by: FoundBy, stored_bytes: int) -> None:
        index = registry.index()
        vendor = index.vendor_of(entry.target, entry.kind)
        self._owner = owner
        self._entry = entry
        self._kind = index.kinds[entry.kind]
        self._vendor = vendor.name if vendor else None
        self.id = number
        self.kind = entry.kind
        self.target = entry.target
        self.found_by = found_by
        self.stored_bytes = stored_bytes

    def __repr__(self) -> str:
        return f"<CodeObject {self.id}: {self.kind} {self.target} at {self.location}>"

    @property
    def location(self) -> Location:
        return decoding.location_of(self._entry)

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

    @property
    def vendor(self) -> str | None:
        return self._vendor

    def read(self) -> bytes:
        """The decoded bytes. LTO-IR and entries of an unknown layout come as stored."""
        return self._owner.with_payload(self, decoding.all_bytes)

    def sha256(self) -> str:
        """The hash of the file that `extract` writes: the decoded bytes, less the NULs that end PTX."""
        return self._owner.with_payload(self, decoding.sha256)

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
        detail = with_launch(
            Detail(params=params, functions=functions, mix=mix, occupancy=occupancy), block, dynamic_shared
        )
        return self._owner.with_payload(self, partial(decoding.contents, detail)).kernels

    def build(self) -> BuildInfo:
        """How it was built. Every field is empty for a kind that we cannot see into."""
        return self._owner.with_payload(self, decoding.build) if self._kind.build else BuildInfo()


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


def has_readable_kernels(found: CodeObject) -> bool:
    return found._kind.read is not None


def object_row(found: CodeObject) -> dict[str, Any]:
    # Asking the object for each of its five place fields would work out its location five times.
    location = found.location
    return {name: getattr(location if hasattr(location, name) else found, name) for name in OBJECT_FIELDS}


def origin_row(found: CodeObject) -> dict[str, Any]:
    """The fields that come before a kernel's own in its row."""
    location = found.location
    values = (location.file, location.member, found.id, found.kind, found.target, found.found_by)
    return dict(zip(ORIGIN_FIELDS, values, strict=True))


def problem_row(problem: Problem) -> dict[str, Any]:
    return {**structs.asdict(problem.location), "kind": problem.kind, "message": problem.message}
