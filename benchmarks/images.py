"""`check` on a container image of a whole environment."""

import hashlib
import subprocess

from benchmarks.timing import GPUBIN, Row, in_turn, time_within
from tests.support import corpus, tools
from tests.support.builders import images
from tests.support.checking import tree

MEGABYTES = 500


def _sha256(file):
    return hashlib.file_digest(file, "sha256").hexdigest()


def image_of(folder, layout):
    """Writes an OCI layout with one gzip layer, and gives the layer's path."""
    layer = layout.with_name("layer")
    tools.output(tools.need("tar"), "-C", folder, "-I", f"{tools.need('pigz')} -1", "-cf", layer, ".")
    with subprocess.Popen(["pigz", "-dc", layer], stdout=subprocess.PIPE) as plain, layer.open("rb") as stored:
        plain_digest, digest = _sha256(plain.stdout), _sha256(stored)
    media_type = "application/vnd.oci.image.layer.v1.tar+gzip"
    descriptor = {"mediaType": media_type, "digest": f"sha256:{digest}", "size": layer.stat().st_size}
    documents = images.Layout()
    tree(layout, documents.files(torch=documents.manifest(images.config([plain_digest]), [descriptor])))
    return layer.rename(layout / images.blob_path(descriptor))


def torch_image(runs, scratch):
    folder, layout = corpus.torch_environment(), scratch / "image"
    layer, check = image_of(folder, layout), [GPUBIN, "check", "--gpu", "h100"]
    ours, decompressing, theirs = in_turn(runs, [*check, layout], ["pigz", "-dc", layer], [*check, folder])
    work = "`check`, an image of the torch environment"
    yield time_within(work, "`pigz -dc` on its layer", ours, decompressing, 1.2)
    yield Row(
        work,
        "`check` on the folder",
        f"{ours.megabytes:,.0f} MB",
        f"{theirs.megabytes:,.0f} MB",
        f"{ours.megabytes / theirs.megabytes:.2f}x the memory",
        f"under {MEGABYTES} MB",
        ours.megabytes < MEGABYTES,
    )


BENCHMARKS = {"torch-image": torch_image}
