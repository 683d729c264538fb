"""The same files as a folder or as an archive, so that one test of rewriting covers both."""

import os
import shutil
import tarfile

from tests.support import tools
from tests.support.builders import images
from tests.support.cli import run

FORMS = ["in place", "copy", "tarball", "image"]


def rewritten(form, folder, *flags):
    """The result of a prune of the folder's files in this form, and the folder that has them afterwards."""
    flags, new = flags or ("--for", "h100"), folder.with_name(f"{folder.name}-new")
    if form == "in place":
        return run("prune", folder, *flags, "--in-place"), folder
    if form == "copy":
        return run("prune", folder, *flags, "-o", new), new
    archive = folder.with_name(f"{folder.name}.tar")
    tools.output(tools.need("tar"), "-cf", archive, "-C", folder, *sorted(os.listdir(folder)))
    if form == "image":
        layout = images.Layout()
        layer = layout.blob(archive.read_bytes(), "application/vnd.oci.image.layer.v1.tar")
        manifest = layout.manifest(images.config([layer["digest"].partition(":")[2]]), [layer])
        archive.write_bytes(images.tar(layout.files(app=manifest)))
    result = run("prune", archive, *flags, "--in-place")
    if form == "image":
        with tarfile.open(archive) as image:
            largest = image.extractfile(max(image, key=lambda member: member.size)).read()
        archive.write_bytes(largest)
    shutil.rmtree(new, ignore_errors=True)
    new.mkdir()
    tools.output(tools.need("tar"), "-xf", archive, "-C", new)
    return result, new


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
