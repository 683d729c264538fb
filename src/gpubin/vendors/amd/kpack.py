"""kpack archives, into which ROCm's packaging moves a library's code objects, and the reference left behind.

There is no specification. The layout follows the source of https://github.com/ROCm/rocm-kpack.
"""

import itertools
import os
import struct
from collections.abc import Iterator, Sequence

from msgspec import DecodeError, Struct, msgpack

from gpubin.errors import DamageError, UnsupportedError
from gpubin.hosts.interface import Section
from gpubin.io.codecs import Stream
from gpubin.io.limits import Meter
from gpubin.io.span import Span
from gpubin.vendors.amd import bundle, metadata, targets
from gpubin.vendors.amd.metadata import Count
from gpubin.vendors.entry import Entry, payload_kind
from gpubin.vendors.interface import ContainerFormat, Outsourcing, Reference

MAGIC = b"KPAK"
_HEADER = struct.Struct("<4sIQ")
_LENGTH = struct.Struct("<I")
_MARKER_SECTIONS = (".rocm_kpack_ref", ".kpackrf")
_WRAPPER_SECTIONS = (".hipFatBinSegment", ".hipFatB")


class _Reference(Struct):
    kernel_name: str
    kpack_search_paths: tuple[str, ...] = ()


class _KpackFile(Struct):
    file: str


class _KpackManifest(Struct):
    kpack_files: dict[str, _KpackFile]


class _Item(Struct):
    ordinal: Count
    original_size: Count | None = None


class _Blob(Struct):
    offset: Count
    size: Count


class _Table(Struct):
    toc: dict[str, dict[str, _Item]]
    compression_scheme: str = "none"
    blobs: tuple[_Blob, ...] = ()
    zstd_offset: Count = 0


def _marker(span: Span, sections: Sequence[Section]) -> Section | None:
    marker = next((section for section in sections if section.name in _MARKER_SECTIONS), None)
    if marker is None:
        return None
    wrappers = [section for section in sections if section.name in _WRAPPER_SECTIONS]
    # With this magic number the runtime still registers the bundles in the file itself.
    return None if wrappers and span.peek(4, wrappers[0].offset) == b"FPIH" else marker


def _read_reference(span: Span) -> Reference:
    data = span.peek(1 << 20)
    # The section may be padded. The record ends in a string, never in a zero.
    record = metadata.unpack(span.sub(0, len(data.rstrip(b"\0"))), _Reference, "kpack reference")
    return Reference("amd", FORMAT.name, record.kernel_name, record.kpack_search_paths)


def _spellings(target: str) -> list[str]:
    """The loader asks for the GPU with all of its features, then with fewer."""
    processor, features = targets.split(target)
    subsets = (each for size in (2, 1, 0) for each in itertools.combinations(list(features.items())[:2], size))
    return list(dict.fromkeys([target, *(targets.join(processor, dict(each)) for each in subsets)]))


def _from_environment(variable: str) -> list[str]:
    return [path for path in os.environ.get(variable, "").split(os.pathsep) if path]


def _search(reference: Reference, target: str) -> tuple[list[str], list[str]]:
    if only := _from_environment("ROCM_KPACK_PATH"):
        return only, []
    embedded = (path.replace("@GFXARCH@", name, 1) for path in reference.search_paths for name in _spellings(target))
    return _from_environment("ROCM_KPACK_PATH_PREFIX"), list(dict.fromkeys(embedded))


def _replaced_by() -> str | None:
    return f"ROCM_KPACK_PATH={os.environ['ROCM_KPACK_PATH']}" if _from_environment("ROCM_KPACK_PATH") else None


def _read_manifest(data: bytes) -> dict[str, str]:
    try:
        return {target: listed.file for target, listed in msgpack.decode(data, type=_KpackManifest).kpack_files.items()}
    except (DecodeError, RecursionError) as error:
        raise ValueError(f"not a kpack manifest ({error})") from None


def entries(span: Span, meter: Meter) -> Iterator[Entry]:
    _, version, table_offset = span.unpack(_HEADER, 0, "kpack header")
    if version != 1:
        raise UnsupportedError(span.location(), f"kpack archive has unknown version {version}")
    table = metadata.unpack(span.sub(table_offset, None, "kpack table"), _Table, "kpack table")
    codec = {"none": "none", "zstd-per-kernel": "zstd"}.get(table.compression_scheme, "unsupported")
    blobs = _frames(span, table.zstd_offset) if codec == "zstd" else table.blobs

    for key, items in table.toc.items():
        for name, item in items.items():
            entry = Entry("amdgpu", targets.from_id(name), Stream(span.sub(0, 0), codec, 0), label=key)
            try:
                if codec == "unsupported":
                    raise UnsupportedError(span.location(), f"kpack archive uses scheme {table.compression_scheme!r}")
                if item.ordinal >= len(blobs):
                    raise span.damage(f"kpack entry {key} for {name} has no data", table_offset)
                stored = span.sub(blobs[item.ordinal].offset, blobs[item.ordinal].size, f"kpack entry {key}")
            except (DamageError, UnsupportedError) as error:
                entry.problem = error.problem
            else:
                meter.spend(stored.size)
                entry.stream = Stream(stored, codec, stored.size if codec == "none" else item.original_size or 0)
                entry.kind = (codec == "none" and payload_kind(stored.peek(20))) or entry.kind
            yield entry


def _frames(span: Span, offset: int) -> list[_Blob]:
    (count,) = span.unpack(_LENGTH, offset, "kpack frame count")
    frames, offset = list[_Blob](), offset + _LENGTH.size
    while len(frames) < count and offset + _LENGTH.size <= span.size:
        (size,) = span.unpack(_LENGTH, offset, "kpack frame")
        if not size:
            break
        frames.append(_Blob(offset + _LENGTH.size, size))
        offset += _LENGTH.size + size
    return frames


FORMAT = ContainerFormat(
    name="kpack archive",
    magic=MAGIC,
    extent=lambda span, _: span.size,
    entries=entries,
    comes_in_sets=True,
    outsourcing=Outsourcing(
        marker=_marker,
        read=_read_reference,
        emptied_sections=frozenset(bundle.SECTIONS),
        search=_search,
        replaced_by=_replaced_by,
        spellings=_spellings,
        manifest_suffix=".kpm",
        read_manifest=_read_manifest,
    ),
)
