"""A tarball or folder that may hold a container image: its layers, and the files that they leave."""

import copy
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain
from typing import NamedTuple

from gpubin.archives.filetree import FileTree, TreeEntry
from gpubin.archives.interface import Listing, Member, Reading, Settled, Unpacked
from gpubin.archives.oci import manifest
from gpubin.archives.oci.manifest import ChosenImage, LayerName
from gpubin.archives.tar import looks_like_tar
from gpubin.archives.tar import read as tar_read
from gpubin.archives.tar.read import BLOCK, TarEntry, Unpacking, installed_name
from gpubin.errors import LimitError, ReadError
from gpubin.io import streams
from gpubin.io.pieces import digest_of, hashed
from gpubin.io.source import CHUNK
from gpubin.io.span import Span, escaped
from gpubin.io.streams import ByteReader, Decoding, StreamReader
from gpubin.model import Location, Problem
from gpubin.parallel.threads import made_ahead

# In a stream the manifest comes last, so layers and documents have to be guessed from their names.
_BLOB = r"blobs/sha\d+/[0-9a-f]{64,128}|sha256:[0-9a-f]{64}"
_MAY_BE_LAYER = re.compile(rf"(?:^|/)(?:{_BLOB}|(?:layer[^/]*|[0-9a-f]{{64}})\.(?:tar(?:\.\w+)?|tgz))$")
_MAY_BE_DOCUMENT = re.compile(
    rf"(?:^|/)(?:{_BLOB}|oci-layout|repositories|(?:index|manifest|config|[0-9a-f]{{64}})\.json)$|^[^/]+\.json$"
)
_PACKAGING = re.compile(
    rf"{_BLOB}|oci-layout|repositories|(?:index|manifest)\.json"
    rf"|[0-9a-f]{{64}}(?:\.json|\.tar[.\w]*|/(?:json|VERSION|layer\.tar))"
)
_LARGEST_DOCUMENT, _ALL_DOCUMENTS = 4 << 20, 64 << 20
# Between large files and runs of small ones, first the decoder and then the walk is the slower.
_STORED_AHEAD, _DECODED_AHEAD = 8, 32


class _Layer(NamedTuple):
    changes: list[TreeEntry]
    digest: str | None
    """None if it could not be read to its end."""
    is_compressed: bool
    problem: Problem | None


class PossibleImage:
    """Entries that turn out to be no part of an image are ordinary members.

    Once all have been listed, its attributes say what the tarball or folder holds.
    """

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._unpacking = Unpacking(reading)
        self.top: list[TreeEntry] = []
        self.layers: dict[str, _Layer] = {}
        self.links: dict[str, str] = {}
        self.documents: dict[str, bytes] = {}
        self._document_bytes = 0
        self.layer_entries: dict[str, TarEntry] = {}
        self.image: ChosenImage | None = None

    def tarball(self, stored: ByteReader) -> Listing:
        reader = streams.decoded(stored, self._reading.budget.spend)
        if reader.span is not None:
            # A first pass over the headers finds the manifest, so that other platforms' layers need not be read.
            budget = copy.deepcopy(self._reading.budget)
            self._look_ahead(tar_read.entries(streams.SpanReader(reader.span), budget))
        yield from self._listed(tar_read.entries(reader, self._reading.budget), reader)

    def folder(self, spans: dict[str, Span]) -> Listing:
        files = [TarEntry(name, "file", span.size, data=streams.SpanReader(span)) for name, span in spans.items()]
        self._look_ahead(files)
        yield from self._listed(files, None)

    def _look_ahead(self, entries: Iterable[TarEntry]) -> None:
        with suppress(ReadError):  # The second pass reports it.
            for entry in entries:
                self._remember(entry)

    def _remember(self, entry: TarEntry) -> None:
        """Keeps documents, and links, which `docker save` writes for a layer that occurs twice."""
        if entry.kind in ("symlink", "hardlink") and _MAY_BE_LAYER.search(entry.name):
            folder = entry.name.rpartition("/")[0] if entry.kind == "symlink" else ""
            self.links[entry.name] = installed_name(f"{folder}/{entry.target}")
        fits = entry.size <= min(_LARGEST_DOCUMENT, _ALL_DOCUMENTS - self._document_bytes)
        if entry.data and fits and entry.name not in self.documents and _MAY_BE_DOCUMENT.search(entry.name):
            data = entry.data.peek(entry.size)
            is_json = data.lstrip()[:1] in (b"{", b"[") and not looks_like_tar(data)
            if is_json or not _MAY_BE_LAYER.search(entry.name):
                self.documents[entry.name] = data
                self._document_bytes += len(data)

    def _paths_of(self, image: ChosenImage | None) -> set[str]:
        paths = {layer.path for layer in image.layers} if image else set()
        return paths | {self.links.get(path, path) for path in paths}

    def _listed(self, entries: Iterable[TarEntry], reader: ByteReader | None) -> Listing:
        known = manifest.choose(self.documents, self._reading)
        wanted = self._paths_of(known)
        try:
            for entry in entries:
                self._remember(entry)
                may_be_layer = entry.name in wanted or _MAY_BE_LAYER.search(entry.name)
                if entry.data is not None and may_be_layer and entry.name not in self.documents:
                    if known and wanted and entry.name not in wanted and entry.name.startswith(f"{known.folder}blobs/"):
                        self.layer_entries[entry.name] = entry._replace(data=None)
                        continue
                    if _starts_layer(entry.data):
                        self.layer_entries[entry.name] = entry._replace(data=None)
                        yield from self._layer(entry.name, entry.data)
                        continue
                yield from self._unpacking.member(entry, self.top, reader)
        except ReadError as error:
            yield error.problem
        self.image = known if wanted else manifest.choose(self.documents, self._reading)
        yield from self._settled(self.image)

    def _layer(self, name: str, stored: ByteReader) -> Iterator[Member | Problem]:
        algorithm = (manifest.digest_in(name) or "sha256").partition(":")[0]
        digest, is_compressed = hashlib.new(algorithm), streams.codec_of(stored.peek(8)) is not None

        changes: list[TreeEntry] = []
        problem, found, source, threads = None, None, stored, ExitStack()
        # A layer in a stream shares the budget and the readers underneath with this thread, so it stays on it.
        has_threads = is_compressed and stored.span is not None and self._reading.jobs > 1

        def decoded_ahead(decoding: Decoding) -> Decoding:
            return threads.enter_context(made_ahead(decoding, lambda each: len(each[0]), _DECODED_AHEAD))

        if is_compressed or stored.span is None:
            # Inside a compressed tarball, what was stored is counted by the reader that is underneath.
            used = None if is_compressed else lambda: stored.stored_position
            arriving = hashed(iter(lambda: streams.read_some(stored, CHUNK), b""), digest)
            if has_threads:
                arriving = threads.enter_context(made_ahead(arriving, len, _STORED_AHEAD))
            source = StreamReader(arriving, stored.location, used)
        try:
            with threads:
                reader = streams.decoded(source, self._reading.budget.spend, decoded_ahead if has_threads else iter)
                # umoci leaves out the end of a layer's tar. The digest shows whether anything else is missing.
                for entry in tar_read.entries(reader, self._reading.budget, may_lack_end=True):
                    yield from self._unpacking.member(entry, changes, reader)
            found = f"{algorithm}:{digest_of(source.span.chunks(), algorithm) if source.span else digest.hexdigest()}"
        except ReadError as error:
            if isinstance(error, LimitError):
                # A limit also concerns the layers after this one, even if this one is never used.
                yield error.problem
            problem = error.problem
        self.layers[name] = _Layer(changes, found, is_compressed, problem)

    def _fault(self, wanted: LayerName, layer: _Layer | None) -> Problem | None:
        location = self._reading.location
        if layer is None:
            if not any(change.name == wanted.path and change.kind == "file" for change in self.top):
                return Problem(location, "missing", f"layer {wanted.path} is in the manifest, and is missing")
            message = f"layer {wanted.path} is not a tar that gpubin can read"
            return Problem(location, "damaged", message) if wanted.is_tar else None
        expected = wanted.digest or (None if layer.is_compressed else wanted.plain_digest)
        if layer.problem is None and expected and layer.digest != expected:
            return Problem(location, "damaged", f"layer {wanted.path} has the digest {layer.digest}, not {expected}")
        return layer.problem

    def _is_part_of(self, image: ChosenImage | None, name: str) -> bool:
        """Whether it is packaging, as opposed to a file that lies beside the image or is a layer by itself."""
        if image is None or not image.layers or not name.startswith(image.folder):
            return False
        if any(layer.path == name and not layer.is_tar for layer in image.layers):
            return False
        return _PACKAGING.fullmatch(name.removeprefix(image.folder)) is not None or name in self._paths_of(image)

    def _settled(self, image: ChosenImage | None) -> Iterator[Problem | Settled]:
        tree, applied, top = FileTree(), list[TreeEntry](), self.top
        if image is not None:
            for wanted in image.layers:
                layer = self.layers.get(wanted.path) or self.layers.get(self.links.get(wanted.path, ""))
                if problem := self._fault(wanted, layer):
                    yield problem
                if layer is not None:
                    tree.apply_layer(layer.changes)
                    applied += layer.changes
            yield from image.problems
            top = [each for each in top if not self._is_part_of(image, each.name)]
        # What lies beside an image is not in its file system, and replaces nothing there.
        beside = FileTree(top)
        visible = [*tree.files(), *beside.files()]
        for name, layer in self.layers.items():
            if not self._is_part_of(image, name):
                # It only looked like a layer, or the manifest is lost. It is then a tarball in a tarball.
                visible += [(position, f"{name}!{path}") for position, path in FileTree(layer.changes).files()]
                if layer.problem:
                    yield layer.problem
        settled = self._unpacking.settled_as(visible, [*applied, *top], image.remark if image else None)
        yield settled._replace(unpacked=Unpacked(tree, image.variables) if image else Unpacked(beside, None))


def from_stream(stored: ByteReader, reading: Reading) -> Listing:
    return PossibleImage(reading).tarball(stored)


def from_folder(paths: list[str], folder: str, reading: Reading) -> Listing:
    spans, problems = open_files(paths, folder, reading.location)
    return chain(problems, PossibleImage(reading).folder(spans))


def open_files(paths: list[str], folder: str, location: Location) -> tuple[dict[str, Span], list[Problem]]:
    """A folder's files, by the names that a tar of it would give them."""
    spans, problems = {}, []
    for path in paths:
        name = escaped(os.path.relpath(path, folder)).replace(os.sep, "/")
        try:
            spans[name] = Span.of_file(path, location.inside(name))
            spans[name].source.release_descriptor()
        except ReadError as error:
            problems.append(error.problem)
    return spans, problems


def _starts_layer(stored: ByteReader) -> bool:
    """An empty layer may be zeros or nothing. One whose start cannot be decoded is read, to learn why."""
    head = streams.decoded_head(stored, BLOCK)
    return looks_like_tar(head) or head in (bytes(BLOCK), b"")
