"""Repacking a wheel, or any zip, with new contents for some members and without others."""

import copy
import zipfile
from collections.abc import Sequence

from gpubin.archives import zipreader, zipwriter
from gpubin.archives.filetree import Change, FileTree
from gpubin.archives.interface import Repacking
from gpubin.archives.membertree import MemberTree
from gpubin.io.pieces import Piece, chunks, length
from gpubin.io.span import Span
from gpubin.parallel.threads import ordered_map

Contents = dict[zipfile.ZipInfo, Sequence[Piece] | None]
"""The members in order, with None for those that are copied as stored."""


def repack(span: Span, repacking: Repacking) -> list[Piece]:
    """Members go by the offsets of their headers."""
    infos, files = {info.header_offset: info for info in zipreader.directory(span)}, FileTree()
    files.apply(Change(info.filename, "file", position) for position, info in infos.items())

    def read(position: int) -> bytes:
        return b"".join(zipreader.contents(span, infos[position], span.location().inside(infos[position].filename)))

    is_wheel = sum(name.endswith(".dist-info") for name in files.names("")) == 1
    tree = MemberTree(files, read, repacking.replacements, repacking.removed, is_wheel=is_wheel)
    repacking.update_records(tree)
    beside: dict[object, list[tuple[str, bytes]]] = {}
    for path, (data, like) in tree.added.items():
        beside.setdefault(tree.key(like), []).append((path, data))
    members: Contents = {}
    for position, info in infos.items():
        for path, data in beside.get(position, ()):
            members[_named(info, tree.renamed(path), is_new=True)] = [data]
        if position not in tree.removed:
            members[_named(info, tree.renamed(info.filename))] = tree.contents.get(position)
    pieces = _written(span, members, repacking, hard=False)
    if length(pieces) > span.size:
        pieces = min(pieces, _written(span, members, repacking, hard=True), key=length)
    return pieces


def _written(span: Span, members: Contents, repacking: Repacking, *, hard: bool) -> list[Piece]:
    location = span.location()

    def packed(info: zipfile.ZipInfo) -> tuple[zipfile.ZipInfo, Span]:
        new, source = zipwriter.compress(info, chunks(members[info] or ()), hard=hard)
        return new, Span(source, location)

    changed, written = [info for info in members if members[info] is not None], {}
    for info, pair in zip(changed, ordered_map(packed, changed, repacking.jobs), strict=True):
        repacking.kept_sources.keep(pair[1].source)
        written[info] = pair
    return zipwriter.write(
        [written.get(info) or (info, zipreader.stored_data(span, info, location)) for info in members]
    )


def _named(info: zipfile.ZipInfo, name: str, *, is_new: bool = False) -> zipfile.ZipInfo:
    new = copy.copy(info)
    if is_new:
        new.external_attr &= ~(0o7111 << 16)
    if name != info.filename:
        new.filename = new.orig_filename = name
    return new
