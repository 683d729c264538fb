"""kpack archives, and the libraries whose code was moved into them."""

import pytest

import gpubin
from tests.support.builders import amd, hosts
from tests.support.builders.raw import patch
from tests.support.cli import pick, report, rows, save

CONTENTS = {
    "lib/libx.so#0": {target: amd.code_object(target) for target in ("gfx1100", "gfx942")},
    "lib/libx.so#1": {"gfx942": amd.code_object("gfx942", [amd.kernel("second")])},
}
SPLIT = amd.kpack_split("lib/libx.so", ["../.kpack/demo_@GFXARCH@.kpack"])
TREE = {"lib/libx.so": SPLIT, ".kpack/demo_gfx942.kpack": amd.kpack(CONTENTS)}
KERNELS = [("gfx1100", "add_one"), ("gfx942", "add_one"), ("gfx942", "second")]


@pytest.mark.parametrize(("scheme", "codec"), [("none", "none"), ("zstd-per-kernel", "zstd")])
def test_archives(scheme, codec):
    with gpubin.open(amd.kpack(CONTENTS, scheme)) as binary:
        found = [(obj.kind, obj.target, obj.compression, obj.read()) for obj in binary.objects()]
        assert not binary.problems
    assert found == [("amdgpu", target, codec, code) for unit in CONTENTS.values() for target, code in unit.items()]


def test_a_split_library_says_where_its_code_went(tmp_path):
    code, found, [problem] = report("list", save(tmp_path, SPLIT))
    assert (code, found, problem["kind"]) == (3, [], "missing")
    assert "../.kpack/demo_@GFXARCH@.kpack" in problem["message"]


@pytest.mark.parametrize("given", ["folder", "library first", "archive first", "wheel"])
def test_the_reference_is_followed_to_an_archive_among_the_inputs(given, tmp_path):
    paths = [save(tmp_path / "tree", data, name) for name, data in TREE.items()]
    inputs = {
        "folder": [tmp_path / "tree"],
        "library first": paths,
        "archive first": paths[::-1],
        "wheel": [save(tmp_path, hosts.wheel(TREE))],
    }[given]
    kernels = rows("kernels", *inputs)
    assert pick(kernels, "target", "name") == KERNELS
    assert all("demo_gfx942.kpack" in f"{row['file']}!{row['member']}" for row in kernels)


def test_an_archive_of_other_libraries_does_not_satisfy_the_reference(tmp_path):
    save(tmp_path, SPLIT, "lib/libx.so")
    save(tmp_path, amd.kpack({"lib/other.so#0": {"gfx942": amd.code_object("gfx942")}}), ".kpack/demo_gfx942.kpack")
    code, found, problems = report("list", tmp_path)
    assert (code, len(found), pick(problems, "kind")) == (3, 1, ["missing"])


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (amd.kpack(CONTENTS, version=2), "unsupported"),
        (amd.kpack(CONTENTS, "brotli"), "unsupported"),
        (amd.kpack(CONTENTS)[:-20], "damaged"),
        (patch(amd.kpack(CONTENTS), 8, "<Q", 1 << 40), "damaged"),
    ],
    ids=["version", "scheme", "cut table", "table offset"],
)
def test_an_archive_that_cannot_be_read(data, kind, tmp_path):
    code, _, problems = report("kernels", save(tmp_path, data))
    assert (code, set(pick(problems, "kind"))) == (3, {kind})


def test_a_bad_frame_loses_one_object(tmp_path):
    code, kernels, problems = report("kernels", save(tmp_path, patch(amd.kpack(CONTENTS), 64 + 8, "<I", 0)))
    assert (code, pick(kernels, "target", "name"), pick(problems, "kind")) == (3, KERNELS[1:], ["damaged"])
