"""What a container's table says about one code object, in the form that both vendors' readers yield."""

import struct

from msgspec import Struct

from gpubin.io.codecs import Stream
from gpubin.io.source import Buffer
from gpubin.model import Problem

EM_CUDA = 190
EM_AMDGPU = 224
_MAGICS = {
    b"BC\xc0\xde": "bitcode",
    b"\xde\xc0\x17\x0b": "bitcode",
    b"\x03\x02\x23\x07": "spirv",
    b"\x07\x23\x02\x03": "spirv",
    b"\x50\xed\x55\xba": "fatbin",
}


class Entry(Struct, eq=False):
    kind: str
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
    opaque: bool = False
    """The bytes are handed out as stored, since we cannot decode them."""
    problem: Problem | None = None

    @property
    def decoded_size(self) -> int:
        return self.stream.size if self.start is None else self.size


def payload_kind(head: bytes) -> str | None:
    """The kind of code that begins with these bytes, of which 20 are enough."""
    if head.startswith(b"\x7fELF") and len(head) >= 20:
        return {EM_CUDA: "cubin", EM_AMDGPU: "amdgpu"}.get(struct.unpack_from("<H", head, 18)[0])
    return _MAGICS.get(head[:4])


def code_hash(code: Buffer) -> str:
    """A short digest that tells whether two functions have the same code bytes."""
    import hashlib

    return hashlib.sha256(code).hexdigest()[:16]
