"""Container images, against the trees that umoci unpacks and the archives that skopeo writes."""

import gzip
import io
import json
import random
import sys
import tempfile

import pytest

from tests.support import tools
from tests.support.builders import cuda, hosts, images
from tests.support.builders.images import FOLDER, TAG, Hardlink, Layout, Symlink, tar
from tests.support.checking import code, library, tree
from tests.support.cli import pick, report, rows, run, save

A, B, C, D = (cuda.library(sm) for sm in (70, 80, 86, 90))
SCENES = {
    "replaced": [{"a.so": A, "b.so": A}, {"./a.so": B}, {"/a.so": C, "b.so": b"text"}],
    "whiteouts": [{"a.so": A, "d/e/b.so": B, "c.so": C}, {".wh.a.so": b"", ".wh.d": b"", ".wh.none": b""}],
    "whiteout of its own layer": [{"a.so": A}, {"a.so": B, ".wh.a.so": b""}],
    "opaque": [{"d/a.so": A, "d/e/a.so": A, "dd/c.so": C}, {"d": FOLDER, "d/b.so": B, "d/.wh..wh..opq": b""}],
    "file over folder": [{"d/a.so": A, "f": B}, {"d": C, "f": FOLDER, "f/d.so": D}],
    "first name deleted": [{"a.so": A, "b.so": Hardlink("a.so")}, {".wh.a.so": b""}],
    "first name replaced": [{"a.so": A, "b.so": Hardlink("a.so")}, {"a.so": B}],
    "linked twice": [{"z.so": A, "b.so": Hardlink("z.so"), "zz.so": Symlink("z.so")}, {"c.so": Hardlink("z.so")}],
    "link over file": [{"a.so": A, "b.so": B}, {"b.so": Symlink("a.so")}],
    "links in paths": [
        {"usr/lib/a.so": A, "usr/lib/b.so": A, "var": Symlink("usr/lib"), "x/up": Symlink("../usr")},
        {"var/a.so": B, "x/up/lib/c.so": C, "var/.wh.b.so": b""},
    ],
    "opaque folder over link": [
        {"usr/lib/a.so": A, "lib": Symlink("usr/lib")},
        {"lib": FOLDER, "lib/.wh..wh..opq": b"", "lib/b.so": B},
    ],
    "repeated and empty layers": [{"a.so": A}, {"a.so": B, "b.so": B}, {}, {"a.so": A}],
    "like a document": [{"[": b"a program", "a.so": A, "index.json": b"{}"}],
    "archives": [{"w.whl": hosts.zipped({"a.so": A}), "t.tar": tar({"b.so": B})}, {"v.whl": Hardlink("w.whl")}],
}
FORMS = {
    "gzip layers": lambda layers: tar(images.oci(layers)),
    "zstd layers": lambda layers: tar(images.oci(layers, "zstd")),
    "docker save": lambda layers: tar(images.docker_save(layers)),
    "old docker save": lambda layers: tar(images.old_docker_save(layers)),
    "gzipped": lambda layers: gzip.compress(tar(images.old_docker_save(layers))),
    "gzipped twice": lambda layers: gzip.compress(tar(images.oci(layers))),
    "in a subfolder": lambda layers: tar({f"out/{name}": data for name, data in images.oci(layers).items()}),
}
TWO_LAYERS = [{"a.so": A}, {"b.so": B}]


@pytest.fixture
def pipe(monkeypatch):
    def piped(data):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        return "-"

    return piped


@pytest.fixture(params=["file", "pipe"])
def given(request, pipe, tmp_path):
    return pipe if request.param == "pipe" else lambda data: save(tmp_path, data, "image.tar")


def unpacked(layout):
    bundle = layout.with_name("bundle")
    tools.output(tools.need("umoci"), "unpack", "--rootless", "--image", f"{layout}:{TAG}", bundle)
    return bundle / "rootfs"


def listed(path, root=None):
    """Rows in which `member` is the path from the root of the file system."""
    found = rows("list", path)
    for row in found:
        file = row.pop("file")
        if root:
            row["member"] = "!".join(filter(None, [file.removeprefix(f"{root}/"), row["member"]]))
    return found


@pytest.mark.parametrize("layers", SCENES.values(), ids=SCENES)
def test_every_form_has_the_rows_of_the_unpacked_tree(layers, tmp_path, pipe):
    layout = tree(tmp_path / "layout", images.oci(layers))
    root = unpacked(layout)
    expected = listed(root, root)
    assert expected and listed(layout) == expected
    for name, form in FORMS.items():
        assert listed(save(tmp_path, form(layers))) == expected, name
        assert listed(pipe(form(layers))) == expected, name


@pytest.mark.parametrize(
    "destination", [["oci-archive:"], ["docker-archive:"], ["--dest-compress-format=zstd", "oci-archive:"]]
)
def test_what_umoci_and_skopeo_write(destination, tmp_path, given):
    umoci, layout, copy = tools.need("umoci"), tmp_path / "layout", tmp_path / "copy.tar"
    tree(layout, images.oci(SCENES["repeated and empty layers"]))
    for change in ([tree(tmp_path / "new", {"c.so": C, "d.so": D}), "/opt"], ["--whiteout", "/opt/c.so"]):
        tools.output(umoci, "insert", "--rootless", "--image", f"{layout}:{TAG}", *change)
    root = unpacked(layout)
    expected = listed(root, root)
    assert pick(expected, "member") == ["a.so", "b.so", "opt/d.so"] and listed(layout) == expected

    # umoci's `insert` leaves out the end of the tar, which skopeo copies as it is.
    *flags, transport = destination
    skopeo = [tools.need("skopeo"), "--insecure-policy", "copy", *flags]
    tools.output(*skopeo, f"oci:{layout}:{TAG}", f"{transport}{copy}:{TAG}")
    assert listed(given(copy.read_bytes())) == expected


def test_images_inside_other_things(tmp_path):
    layers = SCENES["whiteouts"]
    tree(tmp_path / "layout", images.oci(layers))
    tree(
        tmp_path,
        {"a.tar": tar(images.docker_save(layers)), "b.tgz": gzip.compress(tar({"i": tar(images.oci(layers))}))},
    )
    assert pick(rows("list", tmp_path), "file", "member") == [
        (str(tmp_path / "a.tar"), "c.so"),
        (str(tmp_path / "b.tgz"), "i!c.so"),
        (str(tmp_path / "layout"), "c.so"),
    ]


def test_nothing_beside_an_image_is_lost(given):
    first = {f"one/{name}": data for name, data in images.oci([{"a.so": A}]).items()}
    second = {f"other/{name}": data for name, data in images.oci([{"b.so": B}]).items()}
    found = rows("list", given(tar(first | second | {"a.so": C, "one/layer.tar": tar({"d.so": D})})))
    assert sorted(pick(found, "target")) == ["sm_70", "sm_80", "sm_86", "sm_90"]


@pytest.mark.parametrize("by", ["target", "file", "kernel"])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_size_shows_hidden_code_and_adds_up(form, by, given):
    hidden = cuda.fatbin(code(70))
    data = form([{"a.so": library([code(70)])}, {"a.so": B}])
    document = json.loads(run("size", given(data), "--by", by, "--format", "json").out)
    found = {row["name"]: row for row in document["rows"]}
    assert found["(GPU code hidden in lower layers)"]["stored_bytes"] == len(hidden) and "sm_70" not in found
    assert sum(pick(document["rows"], "stored_bytes")) == len(library([code(70)])) + len(B)
    assert sum(pick(document["rows"], "download_bytes")) == document["summary"]["download_bytes"] == len(data)


def several_platforms(absent=()):
    layout = Layout()
    libraries = {"linux/arm/v6": A, "linux/arm/v7": B, "linux/arm64/v8": C, "linux/amd64": D}
    listing = {
        name: layout.image([{"a.so": data}], architecture=name.split("/")[1]) for name, data in libraries.items()
    }
    listing["unknown/unknown"] = layout.manifest({}, [layout.blob({"subject": []}, "application/vnd.in-toto+json")])
    for name in absent:
        del layout.blobs[images.blob_path(listing[name])]
    return tar(layout.files(app=layout.index(listing)))


@pytest.mark.parametrize(
    ("flags", "platform", "target"),
    [
        ([], "linux/amd64", "sm_90"),
        (["--platform=linux/arm64"], "linux/arm64/v8", "sm_86"),
        (["--platform=aarch64"], "linux/arm64/v8", "sm_86"),
        (["--platform=linux/arm/v7"], "linux/arm/v7", "sm_80"),
        (["--platform=linux/arm"], "linux/arm/v6", "sm_70"),
    ],
)
def test_one_platform_is_read_and_named(flags, platform, target, given, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    result = run("list", given(several_platforms()), "--format=json", *flags)
    assert (result.code, pick(json.loads(result.out)["rows"], "target")) == (0, [target])
    assert f"read the image for {platform};" in result.err and "unknown" not in result.err


def test_a_platform_that_is_not_there(given):
    result = run("list", given(several_platforms()), "--platform=linux/s390x")
    assert result.code == 2 and "linux/arm64/v8, linux/amd64" in result.err


def test_the_only_platform_that_was_pulled_is_named(given):
    result = run("list", given(several_platforms(absent=["linux/amd64", "linux/arm/v6", "linux/arm/v7"])))
    assert result.code == 0 and "sm_86" in result.out and "read the image for linux/arm64/v8" in result.err


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_second_image_does_not_pass_in_silence(is_lost, given):
    layout = Layout()
    first, second = layout.image([{"a.so": A}]), layout.image([{"b.so": B}])
    if is_lost:
        del layout.blobs[images.blob_path(second)]
    status, found, [problem] = report("list", given(tar(layout.files(app=first, alias=first, worker=second))))
    assert (status, pick(found, "member")) == (3, ["a.so"])
    assert "worker" in problem["message"] and "alias" not in problem["message"]


@pytest.mark.parametrize("codec", ["gzip", "zstd", "plain"])
@pytest.mark.parametrize("fault", ["missing", "swapped", "cut", "garbage"])
def test_a_bad_layer_is_named_and_the_rest_is_read(fault, codec, given):
    layout, other = Layout(), Layout()
    files = layout.files(app=layout.image([{"noise": random.Random(0).randbytes(50_000)}, {"b.so": B}], codec))
    bad = layout.layers[0]
    other.image([{"noise": b"other"}], codec)
    data = files.pop(bad)
    if fault != "missing":
        content = {"swapped": other.blobs[other.layers[0]], "cut": data[:30_000], "garbage": b"?" * 999}[fault]
        files = {bad: content} | files
    status, found, problems = report("list", given(tar(files)))
    assert (status, pick(found, "member")) == (3, ["b.so"])
    assert any(bad in f"{each['member']} {each['message']}" for each in problems), problems
    assert set(pick(problems, "kind")) == {"missing" if fault == "missing" else "damaged"}


def test_the_older_form_has_its_digests_checked(given):
    files = images.old_docker_save(TWO_LAYERS)
    bad = next(name for name, data in files.items() if data == tar(TWO_LAYERS[0]))
    status, found, [problem] = report("list", given(tar(files | {bad: tar({"a.so": C})})))
    assert (status, len(found)) == (3, 2) and f"{bad} has the digest" in problem["message"]


@pytest.mark.parametrize("build", [images.docker_save, images.old_docker_save])
def test_a_cut_stream_gives_what_came_before(build, given):
    data = tar(build([{"a.so": A, "noise": b"noise" * 9000}]))
    status, found, problems = report("list", given(data[: data.index(b"noisenoise") + 20_000]))
    assert (status, pick(found, "target")) == (3, ["sm_70"])
    assert any("cut short" in each["message"] and each["offset"] is not None for each in problems), problems


def test_check_names_the_package(given):
    site, bad = "usr/local/lib/python3.12/site-packages", library([code(80)])
    conda = {"name": "faiss", "version": "1.9", "files": ["lib/libfaiss.so"]}
    files = {f"{site}/fast/a.so": bad, "opt/conda/lib/libfaiss.so": bad, "usr/lib/libsolve.so": bad}
    records = {
        f"{site}/fast-2.0.dist-info/RECORD": b"fast/a.so,,\n",
        "opt/conda/conda-meta/faiss-1.9-0.json": json.dumps(conda).encode(),
        "var/lib/dpkg/status": b"Package: libsolve\nVersion: 3.1\nArchitecture: amd64\n",
        "var/lib/dpkg/info/libsolve:amd64.list": b"/usr/lib/libsolve.so\n",
    }
    stale = {"var/lib/dpkg/status": b"Package: libsolve\nVersion: 3.0\nArchitecture: amd64\n"}
    status, found, _ = report("check", given(tar(images.oci([stale, files, records]))), "--gpu=h100")
    assert (status, sorted(pick(found, "package"))) == (1, ["faiss 1.9", "fast 2.0", "libsolve 3.1"])


@pytest.mark.parametrize(
    ("files", "status"),
    [
        ({"p/libx_cuda118.so": library([code(80, toolkit=118)]), "p/libx_cuda128.so": library([code(120)])}, 0),
        (
            {
                "l/a.so": library([code(120)]),
                "l/libnvrtc.so.12": hosts.elf({}),
                "l/libnvrtc-builtins.so.12.6": hosts.elf({}),
            },
            1,
        ),
    ],
    ids=["alternatives", "nvrtc"],
)
def test_check_judges_an_image_as_it_does_the_tree(files, status, tmp_path, given):
    fields = "verdict", "decides", "min_driver"
    on_disk = report("check", tree(tmp_path / "tree", files), "--gpu=rtx5080")
    in_image = report("check", given(tar(images.oci([files]))), "--gpu=rtx5080")
    assert (in_image[0], pick(in_image[1], *fields)) == (status, pick(on_disk[1], *fields))


def test_the_other_commands(tmp_path):
    old = save(tmp_path, tar(images.docker_save(TWO_LAYERS)), "old.tar")
    new = tree(tmp_path / "new", images.oci([*TWO_LAYERS, {".wh.a.so": b""}]))
    assert run("snapshot", old, "-o", tmp_path / "old.json").code == 0
    assert rows("diff", tmp_path / "old.json", old) == []
    assert "sm_70" in run("diff", old, new).out
    assert run("report", new, "-o", tmp_path / "report.html").code == 0
    assert run("extract", new, "-o", tmp_path / "out").code == 0
    assert cuda.cubin(80) in [path.read_bytes() for path in (tmp_path / "out").rglob("*.cubin")]
    assert len(list((tmp_path / "out").rglob("*.cubin"))) == 1
    scanned = run("scan", old, new, "-o", tmp_path / "scan")
    assert scanned.code == 0, scanned.err


def test_only_members_with_gpu_code_touch_the_disk(tmp_path, monkeypatch):
    made, real, filler = [], tempfile.TemporaryFile, b"host code " * 4_000_000
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda *args, **named: made.append(1) or real(*args, **named))
    for content, targets in ((hosts.elf({".text": filler}), []), (library([code(80)], rodata=filler), ["sm_80"])):
        assert pick(rows("list", save(tmp_path, tar(images.oci([{"a.so": content}])))), "target") == targets
        assert bool(made) == bool(targets)


@pytest.mark.parametrize("flags", [[], ["--max-input-bytes=3MB", "--max-ratio=1"]], ids=["whole", "over the limit"])
def test_reading_ahead_changes_no_answer(flags, tmp_path):
    path = save(tmp_path, tar(images.oci([{"a.so": A, "zeros": bytes(20 << 20), "b.so": B}])))
    for jobs in (1, 2):
        status, found, problems = report("list", path, "--jobs", jobs, *flags)
        expected = (3, ["a.so"], {"limit"}) if flags else (0, ["a.so", "b.so"], set())
        assert (status, pick(found, "member"), set(pick(problems, "kind"))) == expected


def test_reading_ahead_changes_no_size(tmp_path):
    noise = random.Random(0).randbytes(3 << 20)
    path = save(tmp_path, tar(images.oci([{"a.so": A, "noise": noise, "zeros": bytes(3 << 20), "b.so": B}])))
    assert rows("size", path, "--jobs", 2) == rows("size", path, "--jobs", 1)
