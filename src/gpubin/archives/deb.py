"""Debian packages: an `ar` archive whose `data.tar` holds the files.

Specification: https://manpages.debian.org/deb.5
"""

from collections.abc import Iterator

from gpubin.archives import ar
from gpubin.archives.interface import Archive, Member, Reading, Repacking, Settled
from gpubin.errors import DamageError
from gpubin.io.pieces import Piece
from gpubin.io.span import Span
from gpubin.model import Problem


def _members(span: Span, reading: Reading) -> Iterator[Member | Problem | Settled]:
    from gpubin.archives.unpacking import Unpacking

    for listed in ar.ARCHIVE.members(span, reading):
        if isinstance(listed, Member) and listed.name.startswith("data.tar"):
            unpacking = Unpacking(reading)
            yield from unpacking.files_of(listed)
            yield unpacking.settled()
            return
    raise DamageError(reading.location, "the package has no data.tar, which holds its files")


def _repack(span: Span, repacking: Repacking) -> list[Piece]:
    from gpubin.archives import packagewriter

    return packagewriter.repack_deb(span, repacking)


ARCHIVE = Archive(
    name="deb",
    sniff=lambda _, head: head.startswith(ar.MAGIC + b"debian-binary"),
    members=_members,
    is_package=True,
    sequential=True,
    repack=_repack,
)
