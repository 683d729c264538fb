"""Repacking a wheel, or any zip, with new contents for some members and without others.

Specification: https://packaging.python.org/en/latest/specifications/binary-distribution-format/
"""

import copy
import re
import zipfile
from collections.abc import Callable, Sequence

from gpubin.archives import records, zipreader, zipwriter
from gpubin.archives.interface import Repacking
from gpubin.archives.records import NOTE_NAME, Fate
from gpubin.io.pieces import Piece, chunks, length
from gpubin.io.span import Span
from gpubin.io.threads import ordered_map

_RECORD = re.compile(r"[^/]+\.dist-info/RECORD")
_VERSION = re.compile(rb"(?im)^(Version:[ \t]*)(\S+)")

Contents = dict[zipfile.ZipInfo, Sequence[Piece] | None]
"""The members in order, with None for those that are copied as stored."""


def labelled(version: str, label: str) -> str:
    """A version has one local part, so a label joins any that it has, as in `2.1+cu130.h100`."""
    if "+" not in version:
        return f"{version}+{label}"
    return version if version.endswith((f"+{label}", f".{label}")) else f"{version}.{label}"


def repack(span: Span, repacking: Repacking) -> list[Piece]:
    """Members go by the offsets of their headers. A wheel also gets the note, and a new RECORD."""
    infos = zipreader.directory(span)
    members: Contents = {
        info: repacking.replacements.get(info.header_offset)
        for info in infos
        if info.header_offset not in repacking.removed
    }
    found = [info for info in members if _RECORD.fullmatch(info.filename)]
    if len(found) == 1:
        members = _as_wheel(span, members, found[0], {info.filename for info in infos}, repacking)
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


def _named(info: zipfile.ZipInfo, name: str) -> zipfile.ZipInfo:
    new = copy.copy(info)
    if name != info.filename:
        new.filename = new.orig_filename = name
    return new


def _as_wheel(
    span: Span, members: Contents, record: zipfile.ZipInfo, names: set[str], repacking: Repacking
) -> Contents:
    def read(info: zipfile.ZipInfo) -> bytes:
        return b"".join(zipreader.contents(span, info, span.location().inside(info.filename)))

    folder, label = record.filename.removesuffix("RECORD"), repacking.local_version
    note, result = _named(record, folder + NOTE_NAME), Contents()
    # RECORD's signatures no longer hold, and an earlier note no longer tells the truth.
    stale = [f"{record.filename}.jws", f"{record.filename}.p7s"]
    if repacking.note is not None:
        stale.append(note.filename)
    for info, contents in members.items():
        if info is record and repacking.note is not None:
            result[note] = [repacking.note]
        if label and info.filename == f"{folder}METADATA":
            contents = [
                _VERSION.sub(
                    lambda old: old[1] + labelled(old[2].decode("latin-1"), label).encode("latin-1"), read(info), 1
                )
            ]
        if info.filename not in stale:
            result[info] = contents

    facts = {info.filename: records.facts_of(contents) for info, contents in result.items() if contents is not None}
    fates = dict.fromkeys(names - {info.filename for info in result}, Fate(None))
    fates |= {name: Fate(each) for name, each in facts.items()}
    old = read(record)
    text = records.pip_record_with(records.pip_record(old, fates.get) or old, facts)
    renamed = _renaming(folder.removesuffix(".dist-info/"), label)
    lines = text.decode("utf-8", "surrogateescape").splitlines(keepends=True)
    result[record] = ["".join(map(renamed, lines)).encode("utf-8", "surrogateescape")]
    return {_named(info, renamed(info.filename)): contents for info, contents in result.items()}


def _renaming(stem: str, label: str | None) -> Callable[[str], str]:
    """For a member's name, or a line of RECORD."""
    if not label:
        return str
    project, _, version = stem.rpartition("-")
    new = f"{project}-{labelled(version, label)}"
    pattern = re.compile(rf'^("?){re.escape(stem)}(?=\.(?:dist-info|data)/)', re.IGNORECASE)
    return lambda name: pattern.sub(lambda match: match[1] + new, name)
