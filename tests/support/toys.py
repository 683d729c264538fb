"""An archive format and a vendor that exist nowhere, written as a contributor would write real ones."""

import struct
import zlib

from gpubin.archives.interface import Archive, Member
from gpubin.io.codecs import Stream
from gpubin.io.pieces import joined
from gpubin.io.span import Span
from gpubin.model import Contents, Fit, Kernel, Product
from gpubin.vendors.entry import Entry
from gpubin.vendors.interface import Catalogue, CodeKind, ContainerFormat, Vendor, signature

_MEMBER = struct.Struct("<16sII")
_IMAGE = struct.Struct("<4sI")


def crate(files):
    """The bytes of a toy archive: each member is a name, two sizes and a zlib stream."""
    packed = {name: zlib.compress(data) for name, data in files.items()}
    return b"CRATE" + b"".join(
        _MEMBER.pack(name.encode(), len(packed[name]), len(data)) + packed[name] for name, data in files.items()
    )


def _members(span, limits):
    offset = len(b"CRATE")
    while offset < span.size:
        name, packed_size, size = span.unpack(_MEMBER, offset, "member header")
        stored = span.sub(offset + _MEMBER.size, packed_size, "member")

        def opened(location, stored=stored):
            return Span.of(zlib.decompress(stored.read()), location)

        yield Member(name.rstrip(b"\0").decode(), size, offset, opened, packed_size)
        offset += _MEMBER.size + packed_size


def _repack(span, repacking):
    new = repacking.replacements
    files = {
        member.name: joined(new.get(member.position) or [member.open(span.location())])
        for member in _members(span, repacking.limits)
    }
    return [crate(files)]


CRATE = Archive(
    name="crate", sniff=lambda _, head: head.startswith(b"CRATE"), members=_members, is_package=True, repack=_repack
)


def toybox(images):
    """The bytes of a toy container. An image is its kernels' names, one a line."""
    body = b"".join(_IMAGE.pack(target.encode(), len(code)) + code for target, code in images.items())
    return b"TOY\0" + struct.pack("<I", 8 + len(body)) + body


def _entries(span, meter):
    offset = 8
    while offset < span.size:
        target, size = span.unpack(_IMAGE, offset, "image header")
        yield Entry("toycode", target.decode(), Stream.plain(span.sub(offset + _IMAGE.size, size, "image")))
        offset += _IMAGE.size + size


def _rewrite(span, entries, revision, meter):
    keep = revision.keep
    return [
        toybox({entry.target: entry.stream.span.read() for entry, stays in zip(entries, keep, strict=True) if stays})
    ]


def _read(span, detail, meter):
    return Contents(None, [Kernel(name, True, code_bytes=len(name)) for name in span.read().decode().split()])


TOYCO = Vendor(
    name="toyco",
    title="Toyco",
    platform="Play",
    kinds=(CodeKind(name="toycode", role="machine", extension="toy", read=_read),),
    containers=(
        ContainerFormat(
            name="toybox",
            magic=b"TOY\0",
            extent=lambda span, _: int.from_bytes(span.read(4, 4), "little"),
            entries=_entries,
            loaded_sections=(".toybox",),
            signature=signature(b"TOY\0", rb"....toy"),
            rewrite=_rewrite,
        ),
    ),
    target_pattern=r"toy\d",
    catalogue=lambda: Catalogue([Product(f"Top {n}", "toyco", f"toy{n}", "Top", "", "") for n in "123"], ["Top 1"]),
    gpu_target=lambda written: written if written in ("toy1", "toy2", "toy3") else None,
    fit=lambda image, device: Fit(image.target == device, f"{image.target} is for another toy"),
    advice=lambda _, device: f"wind it up with --toy={device}",
    no_image=lambda *_: "the toy does not spin",
)
