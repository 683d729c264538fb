"""What a container's table says about each code object, and what its writer is asked to change."""

from collections.abc import Mapping, Sequence, Set

from msgspec import Struct

from gpubin.deferred import hashlib
from gpubin.io.codecs import Stream
from gpubin.io.source import Buffer
from gpubin.io.span import Span
from gpubin.model import Kind, Problem
from gpubin.vendors import history
from gpubin.vendors.history import History

EM_CUDA = 190
EM_AMDGPU = 224
FATBIN_MAGIC = b"\x50\xed\x55\xba"
_MACHINES: dict[int, Kind] = {EM_CUDA: "cubin", EM_AMDGPU: "amdgpu"}
_MAGICS: dict[bytes, Kind] = {
    b"BC\xc0\xde": "bitcode",
    b"\xde\xc0\x17\x0b": "bitcode",
    b"\x03\x02\x23\x07": "spirv",
    b"\x07\x23\x02\x03": "spirv",
}


class Entry(Struct, eq=False, gc=False):
    kind: Kind
    target: str | None
    stream: Stream
    start: int | None = None
    """Where the object starts in the decoded stream, when it shares the stream with others."""
    size: int = 0
    """The decoded size, when it shares the stream."""
    flags: int | None = None
    version: str | None = None
    label: str | None = None
    """The container's own name for the entry: a bundle's entry id, or a kpack archive's key."""
    packaging: str | None = None
    """Anything about how its container stores it that only some runtimes read, in words that its vendor knows."""
    opaque: bool = False
    """The bytes are handed out as stored, since we cannot decode them."""
    nested: bool = False
    """Its bytes are a container of their own."""
    problem: Problem | None = None
    is_probe: bool = False
    """A vendor's tool holds it to try out a GPU, so it says nothing about where a program runs."""
    options: str | None = None
    """The flags that its container keeps for whatever compiles it later."""
    identifier: str | None = None
    """The source file that its container says it came from."""
    history: History | None = None
    """Of its container, on the first entry alone."""

    def read_history(self, data: bytes) -> None:
        self.history, problem = history.decode(data, self.stream.span.location())
        self.problem = self.problem or problem

    @property
    def decoded_size(self) -> int:
        return self.stream.size if self.start is None else self.size


def unsupported(stream: Stream, where: Span, message: str, flags: int | None = None) -> Entry:
    """Stands for bytes in a form that is not known, which are handed out as stored."""
    problem = Problem(where.location(), "unsupported", message)
    return Entry("unknown", None, stream, flags=flags, opaque=True, problem=problem)


def payload_kind(head: bytes) -> Kind | None:
    """The kind of code that begins with these bytes, of which 20 are enough."""
    if head.startswith(b"\x7fELF") and len(head) >= 20:
        return _MACHINES.get(int.from_bytes(head[18:20], "little"))
    return _MAGICS.get(head[:4])


def code_hash(code: Buffer) -> str:
    """A short digest that tells whether two functions have the same code bytes."""
    return hashlib.sha256(code).hexdigest()[:16]


class Addition(Struct, frozen=True):
    target: str
    image: bytes
    version: tuple[int, int] = (0, 0)
    """Of the image's format, for a container that records it."""
    codec: str = "none"
    attributes: bytes = b""
    """What the container repeats of the image, such as a cubin's `.nv.compat` section."""


class Revision(Struct, frozen=True):
    """Entries are numbered in the order in which the format lists them."""

    keep: Sequence[bool]
    replaced: Mapping[int, bytes] = {}
    """New decoded bytes."""
    codecs: Mapping[int, str] = {}
    """Entries to compress hard, each with this codec. One that would not get smaller stays as it is."""
    added: Sequence[Addition] = ()
    history: History | None = None
    """It replaces any that the container has."""
    stripped: Set[int] = frozenset()
    """Entries whose headers lose the name of their source, and what says that they have debug data."""
