"""Repacking a tarball or folder, and the container image that it may hold."""

import hashlib
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gpubin.archives.interface import FolderChanges, Repacking
from gpubin.archives.oci.documents import Blob, Documents, blob_for
from gpubin.archives.oci.manifest import digest_in
from gpubin.archives.oci.read import PossibleImage, TarballLayout, open_files
from gpubin.archives.recompress import kept, packed_like
from gpubin.archives.tar import write as tar_write
from gpubin.archives.tar.write import EntryEdit, RecordTexts, TreeEdits, edited_tar
from gpubin.errors import RefusedError, as_error
from gpubin.io.pieces import Piece, chunks
from gpubin.io.source import CHUNK, Source
from gpubin.io.span import Span
from gpubin.io.streams import SpanReader
from gpubin.model import Location

_BARE_DIGEST = re.compile(r"(?:^|[/\\!:])[0-9a-f]{64}$")


class _Outcome(NamedTuple):
    new: dict[str, Blob]
    """By old path."""
    unused: set[str]
    beside: list[EntryEdit]
    """For the files that are no part of an image."""


def repack(span: Span, repacking: Repacking) -> list[Piece]:
    _refuse_stray_blob(span.location().path)
    listing = PossibleImage(repacking.reading(span.location(), span.size))
    records = RecordTexts(span.location(), repacking.is_record)
    records.read(listing.tarball(SpanReader(span)))
    layout, reader = listing.layout(), tar_write.opened(span)
    entries = {entry.name: entry for entry in layout.top}

    def stored(name: str) -> Span:
        """They are asked for in the tarball's order."""
        _, start, _ = entries[name].place
        size = layout.layer_sizes[name]
        if reader.span is not None:
            return reader.span.sub(start, size)
        reader.skip(start - reader.position)
        data = (reader.read(min(CHUNK, size - done)) for done in range(0, size, CHUNK))
        return kept(Source.from_chunks(data), span, repacking)

    new, unused, edits = _outcome(layout, records, stored, repacking)
    written = set(entries) - unused
    for name, entry in entries.items():
        blob, target = new.get(name), new.get(layout.links.get(name, ""))
        if blob and blob.path == name:
            if name not in layout.links:
                edits.append(EntryEdit(entry, blob.contents))
        elif blob or name in unused:
            is_new = blob is not None and blob.path not in written
            beside = ((posixpath.basename(blob.path), blob.contents),) if blob and is_new else ()
            written |= {blob.path} if blob else set()
            edits.append(EntryEdit(entry, remove=name in unused, beside=beside))
        elif target and layout.links[name] in unused:
            start = posixpath.dirname(name) if entry.kind == "symlink" else ""
            edits.append(EntryEdit(entry, target=posixpath.relpath(f"/{target.path}", f"/{start}")))
    return edited_tar(span, edits, repacking)


def repack_folder(paths: list[str], folder: str, repacking: Repacking) -> FolderChanges:
    location = Location(folder)
    spans, problems = open_files(paths, folder, location)
    if problems:
        raise as_error(problems[0])
    listing = PossibleImage(repacking.reading(location, sum(span.size for span in spans.values())))
    records = RecordTexts(location, repacking.is_record)
    records.read(listing.folder(spans))
    new, unused, edits = _outcome(listing.layout(), records, spans.__getitem__, repacking)
    changes: FolderChanges = {}
    for edit in edits:
        changes |= {posixpath.join(posixpath.dirname(edit.entry.name), name): data for name, data in edit.beside}
        if edit.contents is not None:
            changes[edit.entry.name] = edit.contents
    changes |= {blob.path: blob.contents for blob in new.values()}
    return changes | dict.fromkeys(sorted(unused & set(spans)) + [edit.entry.name for edit in edits if edit.remove])


def _refuse_stray_blob(path: str) -> None:
    if digest_in(path) or _BARE_DIGEST.search(path):
        why = f"{path} is named after its digest, and gpubin has found no manifest to update"
        raise RefusedError(f"nothing was written, because {why}; save the image as an OCI layout or with docker save")


def _outcome(
    layout: TarballLayout, records: RecordTexts, stored: Callable[[str], Span], repacking: Repacking
) -> _Outcome:
    paths = [layer.path for layer in layout.image.layers] if layout.image else []
    real = {path: path if path in layout.layers else layout.links.get(path, path) for path in paths}
    documents = Documents(layout.documents, layout.image, repacking.retag) if layout.image and paths else None
    shared = {layout.links.get(path, path) for path in documents.layers_of_other_images()} if documents else set()
    tree = TreeEdits([layout.layers.get(real[path], []) for path in paths], records, repacking, layered=True)

    new: dict[str, Blob] = {}
    for name, changes in layout.layers.items():
        is_layer = name in real.values()
        if edits := list((tree if is_layer else TreeEdits([changes], records, repacking)).of(changes)):
            contents, plain_digest = _layer(stored(name), edits, repacking)
            if is_layer:
                new[name] = blob_for(name, contents, rename=name in shared)._replace(plain_digest=plain_digest)
            else:
                _refuse_stray_blob(name)
                new[name] = Blob(name, contents, plain_digest)
    beside = []
    for edit in TreeEdits([layout.top], records, repacking).of(layout.top):
        if edit.entry.name in paths and edit.contents is not None:
            new[edit.entry.name] = blob_for(edit.entry.name, edit.contents)
        else:
            _refuse_stray_blob(edit.entry.name)
            beside.append(edit)
    if documents is None:
        return _Outcome(new, set(), beside)

    def in_use() -> set[str]:
        used = documents.in_use()
        return used | {layout.links.get(path, path) for path in used}

    before = in_use()
    linked = {path: new[name] for path, name in real.items() if name in new and new[name].path != name}
    same_path = {path: new[name]._replace(path=path) for path, name in real.items() if name in new}
    documents.update(new | same_path | linked)
    return _Outcome(documents.new, before - in_use(), beside)


def _layer(stored: Span, edits: list[EntryEdit], repacking: Repacking) -> tuple[Sequence[Piece], str]:
    """Its new bytes, and the digest of the tar in them."""
    digests = []

    def plain() -> Iterator[Piece]:
        digest = hashlib.sha256()
        for piece in tar_write.plain_pieces(stored, edits):
            for chunk in chunks([piece]):
                digest.update(chunk)
            yield piece
        digests.append(f"sha256:{digest.hexdigest()}")

    return packed_like(stored, plain, repacking), digests[-1]
