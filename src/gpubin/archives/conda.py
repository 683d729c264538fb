"""conda's `.conda` packages: a zip of two tarballs. Its older `.tar.bz2` is an ordinary tarball.

Specification: https://docs.conda.io/projects/conda/en/stable/user-guide/concepts/packages.html
"""

import re
from collections.abc import Iterator

from gpubin.archives import zip
from gpubin.archives.interface import Archive, Member, Reading, Repacking, Settled
from gpubin.errors import DamageError
from gpubin.io.pieces import Piece
from gpubin.io.span import Span
from gpubin.model import Problem

TARBALL = re.compile(r"(pkg|info)-[^/]+\.tar\.\w+")
_FIRST_NAME = 30


def _sniff(span: Span, head: bytes) -> bool:
    if not head.startswith(zip.LOCAL_MAGIC):
        return False
    first = span.peek(int.from_bytes(head[26:28], "little"), _FIRST_NAME).decode("utf-8", "replace")
    if first == "metadata.json":
        # Other zips start with a file of this name. The next header follows its few bytes.
        return re.search(rb"(?s)PK\x03\x04.{26}(?:pkg|info)-[^/\0]+\.tar\.", span.peek(1024)) is not None
    return TARBALL.fullmatch(first) is not None and first.endswith(".zst")


def _what_is_left(span: Span, member: Member) -> Member:
    """A cut zip member is refused whole, but a tarball that is stored as it is still holds its first files."""
    lengths = span.peek(4, max(member.position, 0) + _FIRST_NAME - 4)
    start = (
        member.position + _FIRST_NAME + int.from_bytes(lengths[:2], "little") + int.from_bytes(lengths[2:], "little")
    )
    if member.packed_size != member.size or not 0 < start < span.size < start + member.size:
        return member
    left = span.sub(start, span.size - start)
    return member._replace(size=left.size, open=left.relocated)


def _members(span: Span, reading: Reading) -> Iterator[Member | Problem | Settled]:
    from gpubin.archives.unpacking import Unpacking

    unpacking, has_files = Unpacking(reading), False
    for listed in zip.ARCHIVE.members(span, reading):
        if isinstance(listed, Problem):
            yield listed
        elif isinstance(listed, Member) and (match := TARBALL.fullmatch(listed.name)):
            has_files |= match[1] == "pkg"
            yield from unpacking.files_of(_what_is_left(span, listed))
    if not has_files:
        yield DamageError(reading.location, "the package has no pkg-*.tar.zst, which holds its files").problem
    yield unpacking.settled()


def _repack(span: Span, repacking: Repacking) -> list[Piece]:
    from gpubin.archives import packagewriter

    return packagewriter.repack_conda(span, repacking, TARBALL)


ARCHIVE = Archive(name="conda", sniff=_sniff, members=_members, is_package=True, sequential=True, repack=_repack)
