"""Wheels and other zip files. The reader and writer are imported on first use, since `zipfile` is slow to import.

Specification: https://pkware.cachefly.net/webdocs/casestudies/APPNOTE.TXT
"""

from collections.abc import Iterator
from functools import partial

from gpubin.archives.interface import Archive, Member, Reading, Repacking
from gpubin.errors import DamageError
from gpubin.io.pieces import Piece
from gpubin.io.span import Span
from gpubin.model import Problem

LOCAL_MAGIC, END_MAGIC = b"PK\x03\x04", b"PK\x05\x06"


def _members(span: Span, reading: Reading) -> Iterator[Member | Problem]:
    from gpubin.archives import zipreader

    try:
        infos = zipreader.directory(span, reading.budget.members)
    except DamageError as error:
        yield error.problem
        infos = zipreader.salvage(span, reading.budget.members)
    infos = [info for info in infos if info.file_size or not info.filename.endswith("/")]
    overlapping = zipreader.overlapping(infos)
    for info in infos:
        opener = partial(zipreader.open_member, span, info)
        member = Member(info.filename, info.file_size, info.header_offset, opener, info.compress_size)
        if info in overlapping:
            member = member._replace(packed_size=0, damage="zip member overlaps another one, as in a zip bomb")
        yield member


def _repack(span: Span, repacking: Repacking) -> list[Piece]:
    from gpubin.archives import wheel

    return wheel.repack(span, repacking)


ARCHIVE = Archive(
    name="zip",
    sniff=lambda _, head: head.startswith((LOCAL_MAGIC, END_MAGIC)),
    members=_members,
    is_package=True,
    repack=_repack,
)
