"""Code objects that no container surrounds: how one is told from other bytes, and where it ends.

Cubins and AMD code objects are ELF files. The portable kinds belong to no vendor: they are listed, and their kernels
are not read. Specifications: https://llvm.org/docs/BitCodeFormat.html and https://registry.khronos.org/SPIR-V/
"""

import re
from collections.abc import Callable

from gpubin.errors import ReadError
from gpubin.hosts.elf.read import ET_REL, MAGIC, Elf
from gpubin.io.codecs import Stream
from gpubin.io.limits import Meter
from gpubin.io.span import Span
from gpubin.model import Kind
from gpubin.vendors.entry import Entry, payload_kind
from gpubin.vendors.interface import Bare, CodeKind, Finder, signature

# One pattern for both machines, so that the search makes one pass for them.
_SIGNATURE = signature(MAGIC, rb"[\x01\x02]\x01\x01.{9}[\x01-\x03]\0[\xbe\xe0]\0")

_GPU_TRIPLE = re.compile(rb"amdgcn-amd-amd|nvptx(?:64)?-nvidia-")
_TAIL = 1 << 20
_Identify = Callable[[Span, Meter], tuple[str | None, str | None]]


class GpuElf:
    """The hooks of a `CodeKind` whose objects are ELF files."""

    def __init__(self, kind: Kind, identify: _Identify, empty_section_types: frozenset[int] = frozenset()) -> None:
        """`identify` gives an object's target and version."""
        self._kind, self._identify, self._empty_section_types = kind, identify, empty_section_types
        self.finder = Finder(_SIGNATURE, self._embedded)

    def as_file(self, span: Span, head: bytes, meter: Meter) -> Bare | None:
        """A fault is kept as the entry's problem."""
        if payload_kind(head) != self._kind:
            return None
        entry, relocatable = Entry(self._kind, None, Stream.plain(span)), False
        try:
            header = Elf(span).header
            entry.flags, relocatable = header.e_flags, header.e_type == ET_REL
            entry.target, entry.version = self._identify(span, meter)
        except ReadError as error:
            entry.problem = error.problem
        return Bare(entry, relocatable)

    def extent(self, span: Span, meter: Meter) -> int:
        return Elf(span).extent(meter, self._empty_section_types)

    def _embedded(self, span: Span, meter: Meter) -> Bare | None:
        head = span.peek(20)
        if payload_kind(head) != self._kind:
            return None
        names = Elf(span).section_names()
        meter.spend(len(names))
        if names.count(0) == len(names):
            return None
        return self.as_file(span.sub(0, self.extent(span, meter)), head, meter)


def _bitcode_file(span: Span, head: bytes, _: Meter) -> Bare | None:
    # The triple is bit-packed at the front, but the string table at the end repeats it as text.
    if payload_kind(head) == "bitcode" and _GPU_TRIPLE.search(span.peek(_TAIL, max(span.size - _TAIL, 0))):
        return Bare(Entry("bitcode", None, Stream.plain(span)), relocatable=True)
    return None


def _spirv_file(span: Span, head: bytes, _: Meter) -> Bare | None:
    return Bare(Entry("spirv", None, Stream.plain(span)), relocatable=True) if payload_kind(head) == "spirv" else None


PORTABLE_KINDS = (
    CodeKind(name="bitcode", role="link", extension="bc", as_file=_bitcode_file),
    CodeKind(name="spirv", role="jit", extension="spv", as_file=_spirv_file),
    CodeKind(name="sycl", role="other"),
    CodeKind(name="unknown", role="other", undecodable=True),
)
