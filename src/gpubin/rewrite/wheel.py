"""Repacking a wheel, or any zip, with new contents for some members."""

import base64
import copy
import csv
import hashlib
import io
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence

from gpubin.archives import zipreader as zips
from gpubin.archives import zipwriter
from gpubin.io.pieces import Piece, chunks
from gpubin.io.source import Shelf
from gpubin.io.span import Span
from gpubin.io.threads import ordered_map

NOTE_NAME = "gpubin-prune.json"
_RECORD = re.compile(r"[^/]+\.dist-info/RECORD")


def repack(
    span: Span, replacements: Mapping[int, Sequence[Piece]], note: bytes, shelf: Shelf, jobs: int
) -> list[Piece]:
    """`replacements` goes by the offset of each member's header. A wheel also gets the note, and a new RECORD."""
    infos, location = zips.directory(span), span.location()
    digests: dict[str, tuple[str, int]] = {}

    def member(info: zipfile.ZipInfo, pieces: Sequence[Piece]) -> tuple[zipfile.ZipInfo, Span]:
        digest = hashlib.sha256()

        def hashed(data: Iterable[bytes]) -> Iterator[bytes]:
            for chunk in data:
                digest.update(chunk)
                yield chunk

        new, source = zipwriter.compress(info, hashed(chunks(pieces)))
        digests[info.filename] = (
            "sha256=" + base64.urlsafe_b64encode(digest.digest()).decode().rstrip("="),
            new.file_size,
        )
        return new, Span(source, location)

    def shelved(pair: tuple[zipfile.ZipInfo, Span]) -> tuple[zipfile.ZipInfo, Piece]:
        shelf.keep(pair[1].source)
        return pair

    changed = [info for info in infos if info.header_offset in replacements]
    rewritten = ordered_map(lambda info: member(info, replacements[info.header_offset]), changed, jobs)
    members = {info: (info, zips.stored_data(span, info, location)) for info in infos} | dict(
        zip(changed, map(shelved, rewritten), strict=True)
    )

    records = [info for info in infos if _RECORD.fullmatch(info.filename)]
    if len(records) != 1:
        return zipwriter.write(list(members.values()))
    record, note_info = records[0], copy.copy(records[0])
    note_info.filename = note_info.orig_filename = record.filename.removesuffix("RECORD") + NOTE_NAME
    note_member = shelved(member(note_info, [note]))
    old_record = b"".join(zips.contents(span, record, location.inside(record.filename)))
    new_record = shelved(member(record, [_updated_record(old_record, digests)]))
    ordered: list[tuple[zipfile.ZipInfo, Piece]] = []
    for info, pair in members.items():
        # RECORD's signatures no longer hold, and an earlier note no longer tells the truth.
        if info.filename not in (note_info.filename, f"{record.filename}.jws", f"{record.filename}.p7s"):
            ordered += [note_member, new_record] if info is record else [pair]
    return zipwriter.write(ordered)


def _updated_record(old: bytes, digests: Mapping[str, tuple[str, int]]) -> bytes:
    """Lines about other members stay as they were, byte for byte."""
    text = old.decode("utf-8", "surrogateescape")
    ending = "\r\n" if "\r\n" in text else "\n"
    lines, pending = [], dict(digests)

    def line_for(name: str) -> str:
        out = io.StringIO()
        csv.writer(out, lineterminator=ending).writerow([name, *pending.pop(name)])
        return out.getvalue()

    for line, own_ending in re.findall(r"([^\r\n]+)([\r\n]*)", text):
        name = line.rsplit(",", 2)[0]
        name = (name[1:-1].replace('""', '"') if name.startswith('"') else name).replace("\\", "/")
        lines.append(line_for(name) if name in pending else line + (own_ending or ending))
    return "".join([*lines, *map(line_for, list(pending))]).encode("utf-8", "surrogateescape")
