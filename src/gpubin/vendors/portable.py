"""The kinds of code that belong to no vendor. They are listed, and their kernels are not read.

Specifications: https://llvm.org/docs/BitCodeFormat.html and https://registry.khronos.org/SPIR-V/
"""

import re

from gpubin.io.codecs import Stream
from gpubin.io.limits import Meter
from gpubin.io.span import Span
from gpubin.vendors.entry import Entry, payload_kind
from gpubin.vendors.interface import Bare, CodeKind

_GPU_TRIPLE = re.compile(rb"amdgcn-amd-amd|nvptx(?:64)?-nvidia-")
_TAIL = 1 << 20


def _bitcode_file(span: Span, head: bytes, _: Meter) -> Bare | None:
    # The triple is bit-packed at the front, but the string table at the end repeats it as text.
    if payload_kind(head) == "bitcode" and _GPU_TRIPLE.search(span.peek(_TAIL, max(span.size - _TAIL, 0))):
        return Bare(Entry("bitcode", None, Stream.plain(span)), relocatable=True)
    return None


def _spirv_file(span: Span, head: bytes, _: Meter) -> Bare | None:
    return Bare(Entry("spirv", None, Stream.plain(span)), relocatable=True) if payload_kind(head) == "spirv" else None


KINDS = (
    CodeKind(name="bitcode", role="link", extension="bc", as_file=_bitcode_file),
    CodeKind(name="spirv", role="jit", extension="spv", as_file=_spirv_file),
    CodeKind(name="sycl", role="other"),
    CodeKind(name="unknown", role="other", undecodable=True),
)
