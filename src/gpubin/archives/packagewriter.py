"""Repacking `.conda` and Debian packages, whose files and records lie in separate tarballs."""

import re

from gpubin.archives import ar, wheel
from gpubin.archives import zip as zip_archive
from gpubin.archives.filetree import Change
from gpubin.archives.interface import Member, Repacking
from gpubin.archives.tarwriter import edited_tar
from gpubin.archives.treeedits import Survey, TreeEdits
from gpubin.archives.unpacking import Unpacking
from gpubin.io.pieces import Piece
from gpubin.io.span import Span


def _stored(tarball: Member, span: Span, repacking: Repacking) -> Span:
    stored = tarball.open(span.location().inside(tarball.name))
    if stored.source is not span.source:
        repacking.kept_sources.keep(stored.source)
    return stored


def _with_new_tarballs(span: Span, tarballs: list[tuple[Member, str]], repacking: Repacking) -> Repacking:
    """What to do to the outer archive. Each tarball comes with the folder that its entries are taken to be in."""
    unpacking = Unpacking(repacking.reading(span.location(), span.size))
    survey, tars = Survey(span.location(), repacking.is_record), list[list[Change]]()
    for tarball, folder in tarballs:
        before = len(unpacking.changes)
        survey.read(unpacking.files_of(tarball), folder)
        tars.append([change._replace(name=folder + change.name) for change in unpacking.changes[before:]])
    tree, new = TreeEdits(tars, survey, repacking, is_package=True), {}
    for (tarball, _), changes in zip(tarballs, tars, strict=True):
        if edits := list(tree.of(changes)):
            new[tarball.position] = edited_tar(_stored(tarball, span, repacking), edits, repacking)
    return repacking._replace(replacements=new, removed=frozenset(), update_records=lambda _: None)


def repack_conda(span: Span, repacking: Repacking, names: re.Pattern[str]) -> list[Piece]:
    listed = zip_archive.ARCHIVE.members(span, repacking.reading(span.location(), span.size))
    tarballs = [(member, "") for member in listed if isinstance(member, Member) and names.fullmatch(member.name)]
    return wheel.repack(span, _with_new_tarballs(span, tarballs, repacking))


def repack_deb(span: Span, repacking: Repacking) -> list[Piece]:
    listed = ar.ARCHIVE.members(span, repacking.reading(span.location(), span.size))
    members = [member for member in listed if isinstance(member, Member)]
    # The data comes first, so that its files keep the positions that they were read with.
    tarballs = [(next(member for member in members if member.name.startswith("data.tar")), "")]
    tarballs += [(member, "DEBIAN/") for member in members if member.name.startswith("control.tar")]
    return ar.repack(span, _with_new_tarballs(span, tarballs, repacking))
