"""Pruned tarballs, packages and images, as tar, dpkg-deb, micromamba, umoci and skopeo see them."""

import contextlib
import gzip
import hashlib
import json
import lzma
import os
import random
import tarfile
import zipfile

import pytest

from gpubin.inventory.inputs import Options
from gpubin.inventory.inventory import Inventory
from gpubin.io.pieces import joined
from gpubin.io.source import KeptSources
from gpubin.packages.marker import Run
from gpubin.rewrite.build.changes import Repacker
from tests.support import tools
from tests.support.builders import cuda, hosts, images
from tests.support.builders.images import TAG, Hardlink, Layout, tar
from tests.support.checking import tree
from tests.support.cli import pick, rows, save
from tests.support.pruning import assert_record_holds, prune, record_hash, without_history

# Noise does not compress, so that pruning saves more than the note about it costs.
NOISY = cuda.cubin(70, [cuda.Function(code=random.Random(0).randbytes(16384))])
THIN = cuda.fatbin(cuda.entry(sm=90))
FAT = cuda.fatbin(cuda.entry(NOISY, sm=70), cuda.entry(sm=80), cuda.entry(sm=90))
RECORD = f"k/a.bin,{record_hash(FAT)},{len(FAT)}\nk-1.dist-info/RECORD,,\n".encode()
LAYERS = [
    {"old.bin": FAT, "first.bin": FAT, "site/k/a.bin": Hardlink("first.bin")},
    {"etc/text": b"untouched"},
    {".wh.old.bin": b"", ".wh.first.bin": b"", "site/k-1.dist-info/RECORD": RECORD},
]
FORMS = {
    "oci:": images.oci,
    "oci-archive:": lambda layers: tar(images.oci(layers)),
    "docker-archive:": lambda layers: tar(images.docker_save(layers)),
    "docker-archive:old": lambda layers: gzip.compress(tar(images.old_docker_save([*layers, layers[-1]]))),
}


def run(tool, *words, cwd=None):
    return tools.output(tools.need(tool), *words, cwd=cwd)


def pruned(path):
    output = path.parent / "out" / path.name
    prune(path, output, "--keep", "sm_90", "--tag", TAG)
    return output


def unpacked(reference, folder):
    run("skopeo", "--insecure-policy", "copy", reference, f"oci:{folder}/copy:{TAG}")
    run("umoci", "unpack", "--rootless", "--image", f"{folder}/copy:{TAG}", folder / "bundle")
    root = folder / "bundle/rootfs"
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def repacked(path, name, **options):
    with contextlib.closing(Inventory([str(path)], Options(), 1)) as old, contextlib.closing(KeptSources()) as kept:
        root, *parts = old.parts()
        gone = {part for part in parts if part.location.member == name}
        asked = Run(command="prune", gpubin_version="0", gpus={}, **options)
        repacker = Repacker(inventory=old, run=asked, retag=str, kept_sources=kept, removed=gone)
        repacker.repack()
        return joined(repacker.contents[root])


@pytest.fixture(scope="module")
def thin(tmp_path_factory):
    """What `FAT` becomes on its own."""
    data = pruned(save(tmp_path_factory.mktemp("thin"), FAT)).read_bytes()
    assert without_history(data) == THIN
    return data


@pytest.mark.parametrize("form", [*FORMS, "docker-archive:skopeo"])
def test_an_image_unpacks_to_the_pruned_tree(form, thin, tmp_path):
    image, source = FORMS.get(form, images.oci)(LAYERS), tmp_path / "image"
    if form not in FORMS:
        run("skopeo", "--insecure-policy", "copy", f"oci:{tree(tmp_path / 'in', image)}", f"docker-archive:{source}")
    elif isinstance(image, dict):
        tree(source, image)
    else:
        source.write_bytes(image)
    output = pruned(source)
    if form.endswith("old"):
        output.write_bytes(gzip.decompress(output.read_bytes()))
    files = unpacked(f"{form.partition(':')[0]}:{output}", tmp_path)
    note = files.pop("site/k-1.dist-info/gpubin-prune.json")
    assert files.pop("site/k-1.dist-info/RECORD").decode().splitlines() == [
        f"k/a.bin,{record_hash(thin)},{len(thin)}",
        "k-1.dist-info/RECORD,,",
        f"k-1.dist-info/gpubin-prune.json,{record_hash(note)},{len(note)}",
    ]
    assert files == {"site/k/a.bin": thin, "etc/text": b"untouched"}


def test_only_a_changed_layer_loses_its_table_for_lazy_pulling(tmp_path):
    source, plain = tmp_path / "chunked", tree(tmp_path / "in", images.oci([{"etc/text": b"x"}, {"a.bin": FAT}]))
    chunked = ("--dest-compress", "--dest-compress-format=zstd:chunked")
    run("skopeo", "--insecure-policy", "copy", *chunked, f"oci:{plain}:{TAG}", f"oci:{source}:{TAG}")
    old, new = (
        json.loads(run("skopeo", "inspect", "--raw", f"oci:{image}:{TAG}"))["layers"]
        for image in (source, pruned(source))
    )
    assert all(layer["annotations"] for layer in old)
    assert new[0] == old[0] and not new[1].get("annotations")


def test_hidden_code_goes_and_other_layers_and_platforms_stay(tmp_path):
    layout, layers = Layout(), [{"old.bin": FAT}, {"old.bin": THIN}]
    other = layout.image([{"arm.bin": FAT}], architecture="riscv64")
    files = layout.files(**{TAG: layout.index({"linux/riscv64": other, "linux/amd64": layout.image(layers)})})
    output = tmp_path / "out"
    prune(tree(tmp_path / "image", files), output, "--keep", "sm_90", "--platform", "amd64", "--tag", TAG)
    assert [(output / path).exists() for path in layout.layers] == [True, False, True]
    assert pick(rows("list", output, "--platform", "riscv64"), "target") == ["sm_70", "sm_80", "sm_90"]
    blobs = [path.read_bytes() for path in output.glob("blobs/*/*")]
    assert sum(FAT in gzip.decompress(blob) for blob in blobs if blob[:1] == b"\x1f") == 1
    run("skopeo", "--insecure-policy", "copy", "--all", f"oci:{output}:{TAG}", f"oci:{tmp_path}/copy:{TAG}")


@pytest.mark.parametrize(("ending", "dialect"), [("", "gnu"), (".gz", "pax"), (".xz", "gnu"), (".bz2", "pax")])
def test_tar_lists_the_same_metadata(ending, dialect, thin, tmp_path):
    library = save(tmp_path / "files", FAT, "long" * 40)
    library.chmod(0o4750)
    os.link(library, library.with_name("hard"))
    library.with_name("soft").symlink_to("hard")
    source = tmp_path / f"k.tar{ending}"
    run("tar", "-caf", source, f"--format={dialect}", "--owner=me:7", "--group=us:8", "files", cwd=tmp_path)
    output = pruned(source)
    listing = ("tar", "--full-time", "--exclude=gpubin-prune.json", "-tvf")
    before, after = (run(*listing, path).split() for path in (source, output))
    assert run("tar", "-tvf", output, "files/gpubin-prune.json").startswith("-rw-r----- me/us")
    assert after == [str(len(thin)) if word == str(len(FAT)) else word for word in before]
    run("tar", "-xf", output, cwd=output.parent)
    assert (output.parent / "files/hard").read_bytes() == thin and output.read_bytes()[:2] == source.read_bytes()[:2]


def test_one_compressed_file(thin, tmp_path):
    assert lzma.decompress(pruned(save(tmp_path, lzma.compress(FAT), "k.fatbin.xz")).read_bytes()) == thin


def test_a_deb(tmp_path):
    control = b"Package: k\nVersion: 1\nArchitecture: all\nInstalled-Size: 100\nMaintainer: nobody\nDescription: k\n"
    sums = f"{hashlib.md5(FAT).hexdigest()}  usr/a.bin\n".encode()
    folder = tree(tmp_path / "files", {"DEBIAN/control": control, "DEBIAN/md5sums": sums, "usr/a.bin": FAT})
    (folder / "DEBIAN").chmod(0o755)
    run("dpkg-deb", "--build", folder, tmp_path / "k.deb")
    output = pruned(tmp_path / "k.deb")
    run("dpkg-deb", "--raw-extract", output, tmp_path / "new")
    assert run("md5sum", "-c", "DEBIAN/md5sums", cwd=tmp_path / "new") == "usr/a.bin: OK\n"
    saved = (len(FAT) + 1023) // 1024 - ((tmp_path / "new/usr/a.bin").stat().st_size + 1023) // 1024
    receipt = (tmp_path / "new/DEBIAN/gpubin-prune").read_bytes()
    assert json.loads(receipt)["files"]["usr/a.bin"]["old_sha256"] == images.sha256(FAT)
    assert saved and int(run("dpkg-deb", "--field", output, "Installed-Size")) == 100 - saved


@pytest.mark.parametrize("ending", [".conda", ".tar.bz2"])
def test_micromamba_installs_a_package(ending, thin, tmp_path):
    files = {"site/k/a.bin": FAT, "site/k-1.dist-info/RECORD": RECORD}
    paths = [
        {"_path": name, "path_type": "hardlink", "sha256": images.sha256(data), "size_in_bytes": len(data)}
        for name, data in files.items()
    ]
    paths.append(paths[0] | {"_path": "site/link", "path_type": "softlink"})
    index = {"name": "k", "version": "1", "build": "0", "build_number": 0, "depends": []}
    info = {"info/index.json": index, "info/paths.json": {"paths": paths, "paths_version": 1}}
    folder = tree(tmp_path / "files", files | {name: json.dumps(data).encode() for name, data in info.items()})
    (folder / "site/link").symlink_to("k/a.bin")
    run("micromamba", "package", "compress", folder, tmp_path / f"k-1-0{ending}")
    output, env = pruned(tmp_path / f"k-1-0{ending}"), tmp_path / "env"
    url = f"{output.as_uri()}#{hashlib.md5(output.read_bytes()).hexdigest()}"
    # Its safety checks need a checksum, which only an explicit list can give for a local file.
    explicit = save(tmp_path, f"@EXPLICIT\n{url}\n".encode(), "explicit.txt")
    checks = ("--safety-checks", "enabled", "--extra-safety-checks")
    command = (tools.need("micromamba"), "create", "-yq", "--offline", "--no-rc", "-r", tmp_path / "root", "-p", env)
    run("env", f"HOME={tmp_path}", f"CONDA_PKGS_DIRS={tmp_path}/pkgs", *command, *checks, "-f", explicit)
    assert (env / "site/k/a.bin").read_bytes() == thin
    listed = json.loads(next(tmp_path.glob("pkgs/**/info/paths.json")).read_text())["paths"]
    assert len(listed) == 4
    for entry in listed:
        data = (env / entry["_path"]).read_bytes()
        assert (entry["sha256"], entry["size_in_bytes"]) == (images.sha256(data), len(data))


def test_a_removed_file_uncovers_nothing(tmp_path):
    layers = [{"a.bin": b"lower", "b": b"b"}, {"a.bin": FAT, "c.bin": Hardlink("a.bin")}]
    output = save(tmp_path, repacked(save(tmp_path, tar(images.oci(layers))), "a.bin"), "new.tar")
    assert unpacked(f"oci-archive:{output}", tmp_path) == {"b": b"b"}


def test_a_wheel_loses_a_member_and_gains_a_label(tmp_path):
    files = {"k/a.bin": FAT, "k-1+cu.data/data/x": b"x", "k-1+cu.dist-info/METADATA": b"Name: k\nVersion: 1+cu\n"}
    record = "".join(f"{name},{record_hash(data)},{len(data)}\n" for name, data in files.items())
    files["k-1+cu.dist-info/RECORD"] = f"{record}k-1+cu.dist-info/RECORD,,\n".encode()
    output = save(tmp_path, repacked(save(tmp_path, hosts.zipped(files)), "k/a.bin", local_version="h100"), "new.whl")
    assert_record_holds(output)
    with zipfile.ZipFile(output) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist()} == {"k-1+cu.h100.data", "k-1+cu.h100.dist-info"}
        assert wheel.read("k-1+cu.h100.dist-info/METADATA") == b"Name: k\nVersion: 1+cu.h100\n"


def test_a_sparse_file_keeps_its_attributes_and_its_conda_record_follows(tmp_path):
    entry = {"_path": "a.bin", "sha256": "0", "sha256_in_prefix": "0", "size_in_bytes": 0}
    meta = json.dumps({"files": ["a.bin"], "paths_data": {"paths": [entry]}}).encode()
    tree(tmp_path / "env", {"a.bin": hosts.elf({".nv_fatbin": FAT}), "conda-meta/k-1-0.json": meta})
    os.truncate(tmp_path / "env/a.bin", 1 << 20)
    attribute = "--pax-option=SCHILY.xattr.user.k:=v"
    run("tar", "-czf", "k.tar.gz", "--sparse", "--format=pax", attribute, "env", cwd=tmp_path)
    with tarfile.open(pruned(tmp_path / "k.tar.gz")) as archive:
        assert archive.getmember("env/a.bin").pax_headers["SCHILY.xattr.user.k"] == "v"
        data = archive.extractfile("env/a.bin").read()
        (entry,) = json.load(archive.extractfile("env/conda-meta/k-1-0.json"))["paths_data"]["paths"]
    assert data == pruned(tmp_path / "env/a.bin").read_bytes()
    assert list(entry.values()) == ["a.bin", images.sha256(data), images.sha256(data), len(data)]
