"""Container images, written from the OCI and Docker specifications."""

import gzip
import hashlib
import io
import json
import tarfile
from typing import NamedTuple

import zstandard

TAG = "app"
FOLDER = None
_OCI = "application/vnd.oci.image"
_CODECS = {"gzip": lambda data: gzip.compress(data, 1, mtime=0), "zstd": zstandard.compress, "plain": bytes}


class Symlink(NamedTuple):
    target: str


class Hardlink(NamedTuple):
    target: str


def tar(entries):
    """From names to bytes, links or `FOLDER`, in the order given."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, content in entries.items():
            info = tarfile.TarInfo(name)
            info.mode = 0o755
            if isinstance(content, bytes):
                info.size = len(content)
            elif content is FOLDER:
                info.type = tarfile.DIRTYPE
            else:
                info.type = tarfile.SYMTYPE if isinstance(content, Symlink) else tarfile.LNKTYPE
                info.linkname = content.target
            archive.addfile(info, io.BytesIO(content) if info.size else None)
    return out.getvalue()


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def blob_path(descriptor):
    return "blobs/" + descriptor["digest"].replace(":", "/")


def config(plain_digests, architecture="amd64"):
    root = {"type": "layers", "diff_ids": [f"sha256:{digest}" for digest in plain_digests]}
    return {"architecture": architecture, "os": "linux", "config": {}, "rootfs": root}


class Layout:
    """An OCI layout. `layers` has the path of every layer that was added."""

    def __init__(self):
        self.blobs, self.layers = {}, []

    def blob(self, content, media_type):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        descriptor = {"mediaType": media_type, "digest": f"sha256:{sha256(data)}", "size": len(data)}
        self.blobs[blob_path(descriptor)] = data
        return descriptor

    def image(self, layers, codec="gzip", architecture="amd64"):
        tars = [tar(layer) for layer in layers]
        media_type = f"{_OCI}.layer.v1.tar+{codec}".removesuffix("+plain")
        stored = [self.blob(_CODECS[codec](data), media_type) for data in tars]
        return self.manifest(config(map(sha256, tars), architecture), stored)

    def manifest(self, configuration, layers):
        self.layers += map(blob_path, layers)
        manifest = {"schemaVersion": 2, "config": self.blob(configuration, f"{_OCI}.config.v1+json"), "layers": layers}
        return self.blob(manifest, f"{_OCI}.manifest.v1+json")

    def index(self, by_platform):
        manifests = [
            descriptor | {"platform": dict(zip(("os", "architecture", "variant"), name.split("/"), strict=False))}
            for name, descriptor in by_platform.items()
        ]
        return self.blob({"schemaVersion": 2, "manifests": manifests}, f"{_OCI}.index.v1+json")

    def files(self, **tagged):
        """In the order of `docker save`: blobs by digest, and the index after them."""
        manifests = [each | {"annotations": {"org.opencontainers.image.ref.name": tag}} for tag, each in tagged.items()]
        return dict(sorted(self.blobs.items())) | {
            "index.json": json.dumps({"schemaVersion": 2, "manifests": manifests}).encode(),
            "oci-layout": b'{"imageLayoutVersion": "1.0.0"}',
        }


def oci(layers, codec="gzip"):
    layout = Layout()
    return layout.files(**{TAG: layout.image(layers, codec)})


def _saved_manifest(config_path, layers):
    return json.dumps([{"Config": config_path, "RepoTags": [f"{TAG}:latest"], "Layers": layers}]).encode()


def docker_save(layers):
    """As Docker 25 and later write it: an OCI layout that also has a `manifest.json`."""
    layout = Layout()
    image = layout.image(layers, "plain")
    config_path = blob_path(json.loads(layout.blobs[blob_path(image)])["config"])
    return layout.files(**{TAG: image}) | {"manifest.json": _saved_manifest(config_path, layout.layers)}


def old_docker_save(layers):
    """A folder for each layer. One that occurs again is a link to the first."""
    files, first, paths, tars = {}, {}, [], [tar(layer) for layer in layers]
    for place, data in enumerate(tars):
        folder = sha256(b"%d" % place)
        paths.append(f"{folder}/layer.tar")
        files |= {f"{folder}/VERSION": b"1.0", f"{folder}/json": b"{}"}
        files[paths[-1]] = Symlink(f"../{first[data]}") if data in first else data
        first.setdefault(data, paths[-1])
    configuration = json.dumps(config(map(sha256, tars))).encode()
    name = f"{sha256(configuration)}.json"
    return dict(sorted(files.items())) | {name: configuration, "manifest.json": _saved_manifest(name, paths)}
