"""Repacking a tarball or folder. If it holds a container image, its configuration, manifests and indexes follow."""

import hashlib
import json
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gpubin.archives.filetree import TreeEntry
from gpubin.archives.interface import FolderChanges, Repacking
from gpubin.archives.oci.manifest import ChosenImage, blob_path, digest_in
from gpubin.archives.oci.read import PossibleImage, open_files
from gpubin.archives.tar import write as tar_write
from gpubin.archives.tar.read import installed_name
from gpubin.archives.tar.write import EntryEdit, Records, TreeEdits, edited_tar, read_records
from gpubin.errors import as_error, refusal
from gpubin.io.pieces import Piece, chunks, digest_of, joined, length
from gpubin.io.source import CHUNK, Source
from gpubin.io.span import Span
from gpubin.io.streams import SpanReader
from gpubin.model import Location

_BARE_DIGEST = re.compile(r"(?:^|[/\\!:])[0-9a-f]{64}$")
_HASH_IN_NAME = re.compile(r"[0-9a-f]{64,128}(?=(?:\.[.\w]+)?$)")
# These describe the old bytes: tables of contents for lazy pulling, and the digest of the plain tar.
_STALE: tuple[str, ...] = ("containerd.io/snapshot/stargz", "containerd.io/uncompressed")
_STALE += ("io.containers.estargz", "io.containers.zstd-chunked", "io.github.containers.zstd-chunked")
_NAMES = ("io.containerd.image.name", "org.opencontainers.image.ref.name")
_ATTESTED = "vnd.docker.reference.digest"


class Blob(NamedTuple):
    path: str
    contents: Sequence[Piece]
    digest: str
    plain_digest: str | None = None


def blob_for(old_path: str, contents: Sequence[Piece], *, rename: bool = False) -> Blob:
    """A name that was a digest becomes the new digest. Any other stays, unless `rename` is set."""
    algorithm = (digest_in(old_path) or "sha256").partition(":")[0]
    path = _HASH_IN_NAME.sub(digest := digest_of(chunks(contents), algorithm), old_path)
    if rename and not _HASH_IN_NAME.search(old_path):
        path = f"{old_path[: old_path.rfind('/') + 1]}{digest}.tar"
    return Blob(path, contents, f"{algorithm}:{digest}")


class Documents:
    def __init__(self, documents: Mapping[str, bytes], image: ChosenImage, retag: Callable[[str], str]) -> None:
        self._documents, self._folder, self._configs = documents, image.folder, image.configs
        self._retag, self._platform = retag, image.platform
        self._layers = [layer.path for layer in image.layers]
        self.new: dict[str, Blob] = {}
        """By old path. Each comes after those that it refers to."""
        self._seen: set[str] = set()
        self._index_path, self._saved_path = f"{image.folder}index.json", f"{image.folder}manifest.json"
        self._saved = saved if isinstance(saved := self._loaded(self._saved_path), list) else []

    def _loaded(self, path: str) -> Any:
        written = [blob.contents for blob in self.new.values() if blob.path == path]
        try:
            return json.loads(joined(written[0]) if written else self._documents.get(path, b"null"))
        except ValueError:
            return None

    def _path(self, descriptor: dict[str, Any]) -> str:
        return blob_path(self._folder, descriptor["digest"])

    def _saved_layers(self, saved: dict[str, Any]) -> list[str]:
        return [installed_name(self._folder + path) for path in saved.get("Layers") or ()]

    def layers_of_other_images(self) -> set[str]:
        return {path for saved in self._saved if not self._is_chosen(saved) for path in self._saved_layers(saved)}

    def _is_chosen(self, saved: dict[str, Any]) -> bool:
        is_own = installed_name(self._folder + saved["Config"]) in self._configs
        return is_own and self._saved_layers(saved) == self._layers

    def in_use(self) -> set[str]:
        """Every file that the index or `manifest.json` leads to, as they now are."""
        found, pending = set[str](), [self._index_path]
        while pending:
            path = pending.pop()
            if path not in found and isinstance(document := self._loaded(path), dict):
                pending += map(self._path, document.get("manifests") or ())
                found.update(map(self._path, filter(None, [document.get("config"), *(document.get("layers") or ())])))
            found.add(path)
        for saved in self._loaded(self._saved_path) if self._saved else ():
            found |= {installed_name(self._folder + saved["Config"]), *self._saved_layers(saved)}
        return found

    def update(self, layers: Mapping[str, Blob]) -> None:
        self.new |= layers
        if not self.new.keys() & self._layers:
            return
        self._update_manifest(self._index_path)
        if self._saved:
            self._put(self._saved_path, list(map(self._updated_saved, self._saved)))
            self._update_repositories()
        if index := self.new.pop(self._index_path, None):
            self.new[index.path] = index

    def _put(self, path: str, document: Any) -> None:
        if document != json.loads(self._documents[path]):
            self.new[path] = blob_for(path, [json.dumps(document, separators=(",", ":")).encode()])

    def _update_config(self, path: str) -> None:
        config = None if path in self.new else self._loaded(path)
        if isinstance(config, dict) and (ids := config.get("rootfs", {}).get("diff_ids")):
            for place, layer in enumerate(self._layers[: len(ids)]):
                if layer in self.new:
                    ids[place] = self.new[layer].plain_digest or self.new[layer].digest
            self._put(path, config)

    def _update_manifest(self, path: str) -> None:
        if path in self._seen or not isinstance(document := self._loaded(path), dict):
            return
        self._seen.add(path)
        is_own = document.get("config") and self._path(document["config"]) in self._configs
        if is_own and [self._path(each) for each in document.get("layers") or ()] == self._layers:
            self._update_config(self._path(document["config"]))
            document["config"] = self._current(document["config"])
            document["layers"] = list(map(self._current, document["layers"]))
        if children := document.get("manifests"):
            for child in filter(self._may_be_chosen, children):
                self._update_manifest(self._path(child))
            document["manifests"] = [self._listed(child) for child in children if not self._attests_old(child)]
        self._put(path, document)

    def _may_be_chosen(self, descriptor: dict[str, Any]) -> bool:
        """An index can list one manifest for two platforms."""
        stated = descriptor.get("platform") or {}
        name = "/".join(filter(None, map(stated.get, ("os", "architecture", "variant"))))
        return not name or name == self._platform

    def _listed(self, descriptor: dict[str, Any]) -> dict[str, Any]:
        if self._path(descriptor) not in self.new or not self._may_be_chosen(descriptor):
            return descriptor
        new = self._current(descriptor)
        names = {key: name for key, name in (new.get("annotations") or {}).items() if key in _NAMES}
        for key, name in names.items():
            # The OCI annotation usually holds a tag alone.
            is_tag = not re.search(r"[:/]", name)
            new["annotations"][key] = self._retag(f":{name}").rpartition(":")[2] if is_tag else self._retag(name)
        return new

    def _update_repositories(self) -> None:
        """The oldest list of tags, which goes by the top layer."""
        path = f"{self._folder}repositories"
        if not isinstance(old := self._loaded(path), dict) or not all(isinstance(tags, dict) for tags in old.values()):
            return
        own = {tag for saved in self._saved if self._is_chosen(saved) for tag in saved.get("RepoTags") or ()}
        moved = {posixpath.basename(name): posixpath.basename(blob.path) for name, blob in self.new.items()}
        new: dict[str, dict[str, Any]] = {}
        for reference, layer in ((f"{name}:{tag}", layer) for name in old for tag, layer in old[name].items()):
            name, _, tag = (self._retag(reference) if reference in own else reference).rpartition(":")
            new.setdefault(name, {})[tag] = moved.get(str(layer), layer) if reference in own else layer
        self._put(path, new)

    def _attests_old(self, descriptor: dict[str, Any]) -> bool:
        subject = (descriptor.get("annotations") or {}).get(_ATTESTED)
        return bool(subject) and self._path({"digest": subject}) in self.new

    def _current(self, descriptor: dict[str, Any]) -> dict[str, Any]:
        if (blob := self.new.get(self._path(descriptor))) is None:
            return descriptor
        new = {key: value for key, value in descriptor.items() if key not in ("data", "urls")}
        if new.get("annotations"):
            new["annotations"] = {key: value for key, value in new["annotations"].items() if not key.startswith(_STALE)}
        return new | {"digest": blob.digest, "size": length(blob.contents)}

    def _updated_saved(self, saved: dict[str, Any]) -> dict[str, Any]:
        if not self._is_chosen(saved):
            return saved

        def current(name: str) -> str:
            blob = self.new.get(installed_name(self._folder + name))
            return blob.path.removeprefix(self._folder) if blob else name

        self._update_config(installed_name(self._folder + saved["Config"]))
        new: dict[str, Any] = dict(saved, Config=current(saved["Config"]), Layers=list(map(current, saved["Layers"])))
        if tags := list(dict.fromkeys(filter(None, map(self._retag, saved.get("RepoTags") or [""])))):
            new["RepoTags"] = tags
        if saved.get("LayerSources"):
            new["LayerSources"] = {}
            for key, source in saved["LayerSources"].items():
                blob = self.new.get(self._path(source))
                new["LayerSources"][(blob and blob.plain_digest) or key] = self._current(source)
        return new


class _Outcome(NamedTuple):
    new: dict[str, Blob]
    """By old path."""
    unused: set[str]
    beside: list[EntryEdit]
    """For the files that are no part of an image."""


def repack(span: Span, repacking: Repacking) -> list[Piece]:
    _refuse_stray_blob(span.location().path)
    layout, reader = PossibleImage(repacking.reading(span.location(), span.size)), tar_write.opened(span)
    records = read_records(layout.tarball(SpanReader(span)), span.location(), repacking)
    entries = {entry.name: entry for entry in layout.top}
    entries |= {name: TreeEntry(name, "file", None, entry.place) for name, entry in layout.layer_entries.items()}

    def stored(name: str) -> Span:
        """They are asked for in the tarball's order."""
        start, size = entries[name].place[1], layout.layer_entries[name].size
        if reader.span is not None:
            return reader.span.sub(start, size)
        reader.skip(start - reader.position)
        data = (reader.read(min(CHUNK, size - done)) for done in range(0, size, CHUNK))
        return repacking.kept(Source.from_chunks(data), span.location())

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
    layout = PossibleImage(repacking.reading(location, sum(span.size for span in spans.values())))
    records = read_records(layout.folder(spans), location, repacking)
    new, unused, edits = _outcome(layout, records, spans.__getitem__, repacking)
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
        raise refusal(f"{why}; save the image as an OCI layout or with docker save")


def _outcome(layout: PossibleImage, records: Records, stored: Callable[[str], Span], repacking: Repacking) -> _Outcome:
    paths = [layer.path for layer in layout.image.layers] if layout.image else []
    real = {path: path if path in layout.layers else layout.links.get(path, path) for path in paths}
    documents = Documents(layout.documents, layout.image, repacking.retag) if layout.image and paths else None
    shared = {layout.links.get(path, path) for path in documents.layers_of_other_images()} if documents else set()
    layers = {name: layer.changes for name, layer in layout.layers.items()}
    tree = TreeEdits([layers.get(real[path], []) for path in paths], records, repacking, "layers")

    new: dict[str, Blob] = {}
    for name, changes in layers.items():
        is_layer = name in real.values()
        if edits := list((tree if is_layer else TreeEdits([changes], records, repacking, "plain")).of(changes)):
            contents, plain_digest = _layer(stored(name), edits, repacking)
            if is_layer:
                new[name] = blob_for(name, contents, rename=name in shared)._replace(plain_digest=plain_digest)
            else:
                _refuse_stray_blob(name)
                new[name] = Blob(name, contents, plain_digest)
    beside = []
    for edit in TreeEdits([layout.top], records, repacking, "plain").of(layout.top):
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

    return repacking.packed_like(stored, plain), digests[-1]
