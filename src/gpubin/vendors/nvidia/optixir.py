"""OptiX-IR, which `nvcc --optix-ir` writes. There is no specification; the layout is from nvcc's output.

A header and a list of numbered options come before a scrambled payload. Nothing gives the payload's length, so it is
read only as a file of its own.
"""

import struct

from gpubin.io.codecs import Stream
from gpubin.io.limits import Meter
from gpubin.io.span import Span
from gpubin.vendors.entry import Entry
from gpubin.vendors.interface import Bare

_MAGIC = b"\xed\x43\x4e\x7f"
_HEADER = struct.Struct("<12xHHII")
_OPTION = struct.Struct("<HH")
# LTO-IR has the same header, with another level.
_OPTIX_LEVEL = 2
_ARCHITECTURE = 1


def as_file(span: Span, head: bytes, _: Meter) -> Bare | None:
    if not head.startswith(_MAGIC) or len(head) < _HEADER.size:
        return None
    options_start, level, _options_end, payload_start = _HEADER.unpack_from(head)
    if level != _OPTIX_LEVEL:
        return None
    span.check(payload_start, 1, "the payload of OptiX-IR")
    option, value = span.unpack(_OPTION, options_start, "the first option of OptiX-IR")
    target = f"compute_{value // 10}" if option == _ARCHITECTURE and value % 10 == 0 else None
    return Bare(Entry("optixir", target, Stream.plain(span)))
