"""Code objects: what the headers declare, with methods for what has to be decoded."""

import importlib
import re
from collections.abc import Callable
from typing import Protocol, TypeVar

from msgspec import structs

from gpubin.io.limits import Limits
from gpubin.io.span import Span
from gpubin.model import Contents, Detail, Kernel, Location, Problem
from gpubin.vendors.amd import targets
from gpubin.vendors.entry import Entry, payload_kind

R = TypeVar("R")

# Imported on first use: `list` needs none of them, and they take a fifth of its start-up time.
_READERS = {"cubin": "nvidia.cubin", "ptx": "nvidia.ptx", "relocatable-ptx": "nvidia.ptx", "amdgpu": "amd.codeobject"}
KINDS = (*_READERS, "ltoir", "tileir", "bitcode", "spirv", "sycl", "unknown")
_NVIDIA_TARGET = re.compile(r"(?:sm|compute|lto|tile)_(\d+)")


class Owner(Protocol):
    """What a code object needs from the input that it belongs to."""

    limits: Limits

    def with_payload(self, found: "CodeObject", use: Callable[[Span], R]) -> R: ...

    def report(self, problem: Problem) -> None: ...


class CodeObject:
    """One image for one target. The attributes cost nothing; the methods decode, and raise if that fails."""

    __slots__ = ("_entry", "_owner", "found_by", "id", "kind", "stored_bytes", "target")

    def __init__(self, owner: Owner, entry: Entry, number: int, found_by: str, stored_bytes: int) -> None:
        self._owner = owner
        self._entry = entry
        self.id = number
        self.kind = entry.kind
        self.target = entry.target
        self.found_by = found_by
        self.stored_bytes = stored_bytes

    def __repr__(self) -> str:
        return f"<CodeObject {self.id}: {self.kind} {self.target} at {self.location}>"

    @property
    def location(self) -> Location:
        entry = self._entry
        if entry.start is not None and entry.stream.codec == "none":
            return entry.stream.span.location(entry.start)
        return structs.replace(entry.stream.span.location(), decoded_offset=entry.start)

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
        if self.kind in ("cubin", "ptx", "relocatable-ptx", "ltoir", "tileir") or _NVIDIA_TARGET.match(
            self.target or ""
        ):
            return "nvidia"
        return "amd" if self.kind == "amdgpu" or (self.target or "").startswith(("gfx", "amdgcn")) else None

    def read(self) -> bytes:
        """The decoded bytes. LTO-IR and entries of an unknown layout come as stored."""
        return self._owner.with_payload(self, Span.read)

    def sha256(self) -> str:
        """The hash of the file that `extract` writes: the decoded bytes, less the NULs that end PTX."""
        return self._owner.with_payload(self, lambda payload: sha256(self, payload))

    def kernels(self, *, params: bool = False, functions: bool = False) -> list[Kernel]:
        """The kernels, and with `functions` the device functions too. Empty for a kind that we cannot see into."""
        if not has_readable_kernels(self):
            return []
        detail = Detail(params=params, functions=functions)
        return self._owner.with_payload(self, lambda payload: contents(self, payload, detail)).kernels


def entry_of(found: CodeObject) -> Entry:
    """For gpubin's own layers. It is not an attribute, so that it stays out of the public interface."""
    return found._entry


def has_readable_kernels(found: CodeObject) -> bool:
    return found.kind in _READERS


def file_bytes(found: CodeObject, payload: Span) -> memoryview:
    """The object as a file of its own."""
    view = payload.view()
    # Only a container's entry has flags. A PTX file of its own may be UTF-16, where NULs are part of the text.
    if found.kind.endswith("ptx") and found.flags is not None:
        return memoryview(view.tobytes().partition(b"\0")[0])
    return view


def sha256(found: CodeObject, payload: Span) -> str:
    import hashlib

    return hashlib.sha256(file_bytes(found, payload)).hexdigest()


def contents(found: CodeObject, payload: Span, detail: Detail) -> Contents:
    # In a large compressed bundle the kind was inferred from the id. The bytes have the last word.
    if found.kind == "amdgpu" and payload_kind(payload.peek(20)) in ("bitcode", "spirv"):
        return Contents(None, [], has_data=True)
    reader = importlib.import_module(f"gpubin.vendors.{_READERS[found.kind]}")
    result: Contents = reader.read(payload, detail, found._owner.limits.meter(payload))
    if found.target and result.target and _disagree(found.target, result.target):
        message = f"listed as {found.target}, but the code itself says {result.target}"
        found._owner.report(Problem(found.location, "mismatch", message))
    return result


def _disagree(outer: str, own: str) -> bool:
    one, other = _NVIDIA_TARGET.match(outer), _NVIDIA_TARGET.match(own)
    if one and other:
        # Toolkits differ in where they record the `a` and `f` suffixes, so only the number is compared.
        return one[1] != other[1]
    return targets.conflict(outer, own)
