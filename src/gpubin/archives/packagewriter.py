"""Repacking `.conda` and Debian packages, whose files and records lie in separate tarballs."""

import re
from collections.abc import Sequence

from gpubin.archives import ar, records, wheel, zip
from gpubin.archives.filetree import Change
from gpubin.archives.interface import Member, Reading, Repacking
from gpubin.archives.tarwriter import EntryEdit, edited_tar
from gpubin.archives.treeedits import Survey, TreeEdits
from gpubin.archives.unpacking import Unpacking
from gpubin.io.pieces import Piece, length
from gpubin.io.span import Span

_INSTALLED_SIZE = re.compile(rb"(?im)^(Installed-Size:[ \t]*)(\d+)")


def _surveyed(tarballs: list[Member], reading: Reading, also: Sequence[str] = ()) -> tuple[Survey, list[list[Change]]]:
    unpacking, survey, tars = Unpacking(reading), Survey(reading.location), []
    for tarball in tarballs:
        before = len(unpacking.changes)
        survey.read(unpacking.files_of(tarball), also)
        tars.append(unpacking.changes[before:])
    return survey, tars


def _stored(tarball: Member, span: Span, repacking: Repacking) -> Span:
    stored = tarball.open(span.location().inside(tarball.name))
    if stored.source is not span.source:
        repacking.kept_sources.keep(stored.source)
    return stored


def repack_conda(span: Span, repacking: Repacking, names: re.Pattern[str]) -> list[Piece]:
    reading = repacking.reading(span.location(), span.size)
    members = [each for each in zip.ARCHIVE.members(span, reading) if isinstance(each, Member)]
    tarballs = [each for each in members if names.fullmatch(each.name)]
    survey, tars = _surveyed(tarballs, reading)
    tree, new = TreeEdits(tars, survey, repacking), {}
    for number, tarball in enumerate(tarballs):
        if edits := list(tree.of(tars[number])):
            new[tarball.position] = edited_tar(_stored(tarball, span, repacking), edits, repacking)
    return wheel.repack(span, repacking._replace(replacements=new, removed=frozenset()))


def repack_deb(span: Span, repacking: Repacking) -> list[Piece]:
    reading = repacking.reading(span.location(), span.size)
    members = [each for each in ar.ARCHIVE.members(span, reading) if isinstance(each, Member)]
    data = next(each for each in members if each.name.startswith("data.tar"))
    survey, (changes,) = _surveyed([data], reading)
    tree = TreeEdits([changes], survey, repacking)
    new = {data.position: edited_tar(_stored(data, span, repacking), tree.of(changes), repacking)}

    old_sizes = [survey.sizes[position] for position in {*tree.contents, *repacking.removed}]
    saved = _kibibytes(old_sizes) - _kibibytes([*map(length, tree.contents.values()), *tree.added_sizes()])
    for control in [each for each in members if each.name.startswith("control.tar")]:
        texts, (entries,) = _surveyed([control], reading, ("control", "md5sums"))
        edits = []
        for entry in entries:
            old = texts.text(entry.value) if isinstance(entry.value, int) else None
            if old and entry.name == "control":
                text = _INSTALLED_SIZE.sub(lambda match: b"%s%d" % (match[1], max(int(match[2]) - saved, 1)), old)
                edits.append(EntryEdit(entry, [text]))
            elif old and entry.name == "md5sums" and (sums := records.md5sums(old, tree.fates(""))) is not None:
                edits.append(EntryEdit(entry, [sums]))
        new[control.position] = edited_tar(_stored(control, span, repacking), edits, repacking)
    return ar.repack(span, repacking._replace(replacements=new, removed=frozenset()))


def _kibibytes(sizes: list[int]) -> int:
    """As dpkg-gencontrol counts: each file is rounded up."""
    return sum(-(-size // 1024) for size in sizes)
