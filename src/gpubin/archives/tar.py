"""Tarballs, plain or compressed, and the container images in them or in a folder.

Specification: https://pubs.opengroup.org/onlinepubs/9799919799/utilities/pax.html
The readers are imported on first use, since `tarfile` is slow to import.
"""

import os
import re
from collections.abc import Iterator

from gpubin.archives.interface import Archive, FolderChanges, Member, Reading, Repacking, Settled
from gpubin.errors import ReadError, cause
from gpubin.io import streams
from gpubin.io.pieces import Piece
from gpubin.io.source import Source
from gpubin.io.span import Span, text
from gpubin.io.streams import Reader, SpanReader
from gpubin.model import Problem

_NAME = re.compile(r"\.(?:tar\.\w+|t[gbx]z2?|tzst)$")
_CHECKSUM = slice(148, 156)


def looks_like_tar(head: bytes) -> bool:
    """The oldest dialect has no magic number, only a checksum."""
    if head[257:263] in (b"ustar\0", b"ustar "):
        return True
    stated = head[_CHECKSUM].strip(b" \0")
    if len(head) < 512 or not stated or stated.strip(b"01234567"):
        return False
    return int(stated, 8) == sum(head[:512]) - sum(head[_CHECKSUM]) + 8 * ord(" ")


def starts_tar(stored: Reader) -> bool:
    head = streams.decoded_head(stored, 512)
    # One whose start is damaged has only its name to show that it may hide a library.
    is_named_as_one = streams.codec_of(stored.peek(8)) is not None and _NAME.search(stored.location.path) is not None
    return looks_like_tar(head) or (is_named_as_one and (len(head) < 512 or not head.strip(b"\0")))


def _sniff(span: Span, head: bytes) -> bool:
    return starts_tar(SpanReader(span)) if streams.codec_of(head) else looks_like_tar(head)


def _from_stream(stored: Reader, reading: Reading) -> Iterator[Member | Problem | Settled]:
    from gpubin.archives.image import PossibleImage

    return PossibleImage(reading).tarball(stored)


def _from_folder(paths: list[str], folder: str, reading: Reading) -> Iterator[Member | Problem | Settled]:
    from gpubin.archives.image import PossibleImage
    from gpubin.archives.tarentries import TarEntry

    files = []
    for path in paths:
        name = text(os.fsencode(os.path.relpath(path, folder))).replace(os.sep, "/")
        location = reading.location.inside(name)
        try:
            source = Source.from_path(path)
        except OSError as error:
            yield ReadError(location, f"cannot open: {cause(error)}").problem
            continue
        source.release_descriptor()
        files.append(TarEntry(name, "file", source.size, data=SpanReader(Span(source, location))))
    yield from PossibleImage(reading).folder(files)


def _repack(span: Span, repacking: Repacking) -> list[Piece]:
    from gpubin.archives import tarballwriter

    return tarballwriter.repack(span, repacking)


def _repack_folder(paths: list[str], folder: str, repacking: Repacking) -> FolderChanges:
    from gpubin.archives import tarballwriter

    return tarballwriter.repack_folder(paths, folder, repacking)


ARCHIVE = Archive(
    name="tar",
    sniff=_sniff,
    members=lambda span, reading: _from_stream(SpanReader(span), reading),
    is_package=True,
    sequential=True,
    starts_stream=starts_tar,
    from_stream=_from_stream,
    folder_marker="oci-layout",
    from_folder=_from_folder,
    repack=_repack,
    repack_folder=_repack_folder,
)
