"""What an output may replace, and the names of rewritten wheels and images."""

import json
import os
import tarfile

import pytest

import gpubin
from tests.support import tools
from tests.support.builders import hosts, images
from tests.support.checking import tree
from tests.support.cli import pick, rows, run, save
from tests.support.pruning import FAT, installed
from tests.support.trees import contents

WHEEL, SLIM = "k-1-py3-none-any.whl", "k-1+slim-py3-none-any.whl"
PACKAGE = hosts.zipped(installed({"k/a.bin": FAT}))


@pytest.mark.parametrize("data", [FAT, PACKAGE], ids=["file", "wheel"])
def test_an_output_replaces_only_an_earlier_one_of_its_kind(tmp_path, data):
    old, other = save(tmp_path, data), save(tmp_path, PACKAGE if data is FAT else FAT, "other")
    gpubin.prune(other, gpu="h100", in_place=True)
    for precious in (save(tmp_path, b"notes", "notes"), save(tmp_path, data, "original"), other):
        before = contents(tmp_path)
        result = run("prune", old, "--for", "h100", "-o", precious)
        assert result.code == 2 and "--force" in result.err and contents(tmp_path) == before
    for flags in (("--for", "h100", "--force"), ("--for", "a100,h100")):
        assert run("prune", old, *flags, "-o", other).code == 0


@pytest.mark.parametrize("named", ["", WHEEL], ids=["folder", "file"])
def test_a_label_does_not_rename_a_wheel_over_another(tmp_path, named):
    tree(tmp_path, {WHEEL: PACKAGE, SLIM: hosts.zipped(installed({"k/a.py": b""}))})
    before = contents(tmp_path)
    result = run("prune", tmp_path / named, "--for", "h100", "--local-version", "slim", "--in-place")
    assert result.code != 0 and SLIM in result.err and contents(tmp_path) == before


def test_a_wheel_that_a_link_needs_keeps_its_name(tmp_path):
    (tmp_path / "latest").symlink_to(save(tmp_path, PACKAGE, WHEEL))
    assert run("prune", tmp_path, "--for", "h100", "--local-version", "slim", "--in-place").code == 1
    assert (tmp_path / "latest").read_bytes() == PACKAGE


@pytest.mark.parametrize(
    ("name", "flags", "agree"),
    [
        (WHEEL, ["--local-version=slim"], False),
        (SLIM, [], False),
        ("j-1-py3-none-any.whl", [], False),
        (SLIM, ["--local-version=slim"], True),
        (WHEEL, [], True),
    ],
)
def test_a_wheels_name_and_metadata_agree(tmp_path, name, flags, agree):
    result = run("prune", save(tmp_path, PACKAGE, WHEEL), "--for", "h100", *flags, "-o", tmp_path / "dist" / name)
    assert (result.code, (tmp_path / "dist" / name).exists()) == ((0, True) if agree else (2, False))


def test_a_zip_that_has_no_metadata_keeps_its_name(tmp_path):
    gpubin.prune(save(tmp_path, hosts.zipped({"a.bin": FAT}), WHEEL), gpu="h100", in_place=True, local_version="slim")
    assert os.listdir(tmp_path) == [WHEEL]


@pytest.mark.parametrize(
    ("tag", "name"), [(None, "app:latest-h100"), ("slim", "app:slim"), ("team/other:2", "team/other:2")]
)
def test_a_saved_image_gets_its_own_tag(tmp_path, tag, name):
    files = images.docker_save([{"a.bin": FAT}]) | {"repositories": b'{"app": {"latest": "0"}}'}
    index = json.loads(files["index.json"])
    index["manifests"][0]["annotations"] = {
        "io.containerd.image.name": "app:latest",
        "org.opencontainers.image.ref.name": "latest",
    }
    old = save(tmp_path, images.tar(files | {"index.json": json.dumps(index).encode()}))
    result, (repository, own) = gpubin.prune(old, tmp_path / "new.tar", gpu="h100", tag=tag), name.split(":")
    assert result.tags == (name,)
    with tarfile.open(result.path) as image:
        saved, index, oldest = (
            json.load(image.extractfile(each)) for each in ("manifest.json", "index.json", "repositories")
        )
    assert (saved[0]["RepoTags"], oldest) == ([name], {repository: {own: "0"}})
    assert list(index["manifests"][0]["annotations"].values()) == [name, own]
    tools.output(tools.need("skopeo"), "inspect", f"docker-archive:{result.path}:{name}")


@pytest.mark.parametrize("tag", ["", "a b", "-x", "app:"])
def test_a_tag_that_docker_would_reject_is_an_error(tmp_path, tag):
    assert run("prune", save(tmp_path, FAT), "--for", "h100", "--dry-run", f"--tag={tag}").code == 2


@pytest.mark.parametrize("shares", ["layers", "manifest"])
def test_another_platform_stays_although_it_shares_everything(tmp_path, shares):
    layout = images.Layout()
    own = layout.image([{"a.bin": FAT}])
    other = own if shares == "manifest" else layout.image([{"a.bin": FAT}], architecture="riscv64")
    image = tree(tmp_path / "image", layout.files(app=layout.index({"linux/riscv64": other, "linux/amd64": own})))
    assert gpubin.prune(image, gpu="h100", in_place=True, platform="amd64").tags == ("app-h100",)
    found = [pick(rows("list", image, "--platform", name), "target") for name in ("amd64", "riscv64")]
    assert found == [["sm_90"], ["sm_80", "sm_90"]]
    tools.output(
        tools.need("skopeo"), "--insecure-policy", "copy", "--all", f"oci:{image}:app-h100", f"oci:{tmp_path}/copy:app"
    )


def test_an_archive_may_grow_by_the_layer_that_another_platform_keeps(tmp_path):
    layout = images.Layout()
    both = {f"linux/{name}": layout.image([{"a.bin": FAT}], architecture=name) for name in ("riscv64", "amd64")}
    path = save(tmp_path, images.tar(layout.files(app=layout.index(both))))
    gpubin.prune(path, gpu="h100", in_place=True, platform="amd64")
    assert [len(rows("list", path, "--platform", name)) for name in ("amd64", "riscv64")] == [1, 2]
