"""An archive of very many members that hold next to nothing is refused early, and one of small files is not."""

import io
import tarfile
import zipfile

import pytest

import gpubin
from tests.support.builders import cuda, hosts, images, packages
from tests.support.builders.packages import CODECS, Hard, Soft, packed, tar, tarball
from tests.support.builders.raw import noise
from tests.support.cli import pick, report, rows, save

LIBRARY = cuda.library(90)
COUNT, LOW, HIGH = 3_000, "--max-members=100", "--max-members=20000"


def many(data=b"", count=COUNT):
    """The library comes last, so it is found only if every member was read."""
    return {f"d/{n}": data for n in range(count)} | {"z.so": LIBRARY}


def repeated(count, name="f", kind=tarfile.REGTYPE, records=None):
    info = tarfile.TarInfo(name)
    info.type, info.pax_headers = kind, records or {}
    return info.tobuf(tarfile.PAX_FORMAT) * count + tar({"z.so": LIBRARY})


def zipped(members):
    return hosts.zipped(members, zipfile.ZIP_DEFLATED)


RECORDS = {f"k{n}": "" for n in range(1_000)}
SHAPES = {
    **{codec: lambda codec=codec: tarball(many(), codec) for codec in CODECS},
    "one name": lambda: packed(repeated(COUNT), "zst"),
    "folders": lambda: packed(repeated(COUNT, kind=tarfile.DIRTYPE), "zst"),
    "symlinks": lambda: tarball(many(Soft("x")), "xz"),
    "hard links": lambda: tarball(many(Hard("x")), "xz"),
    "one byte each": lambda: tarball(many(b"x"), "xz"),
    "long pax headers": lambda: packed(repeated(90, records=RECORDS), "xz"),
    "a global header": lambda: packed(tarfile.TarInfo.create_pax_global_header(RECORDS) + repeated(90), "xz"),
    "deep paths": lambda: packed(repeated(90, "a/" * 200 + "f"), "xz"),
    "padded": lambda: tarball(many() | {"padding": noise(1 << 20)}, "zst"),
    "split": lambda: tarball({f"{n}.tar": tar(many(count=60)) for n in range(50)}, "xz"),
    "a tar in a zip": lambda: zipped({"a.tar": tar(many())}),
    "conda": lambda: packages.conda(many()),
    "deb": lambda: packages.deb(many()),
    "image": lambda: images.tar(images.oci([many()])),
    "zip": lambda: zipped(many()),
    "a compressed zip": lambda: packed(zipped(many(b"x")), "xz"),
    "a compressed ar": lambda: packed(hosts.ar({f"{n}.o": b"x" for n in range(COUNT)} | {"z.o": LIBRARY}), "xz"),
}


def is_refusal(problem):
    return problem["kind"] == "limit" and "too many" in problem["message"] and "--max-members" in problem["message"]


@pytest.mark.parametrize("shape", SHAPES)
def test_many_members_are_refused_until_the_flag_allows_them(tmp_path, shape):
    path = save(tmp_path, SHAPES[shape]())
    status, found, problems = report("list", path, LOW)
    assert status == 3 and any(map(is_refusal, problems))
    assert len(found) < len(rows("list", path, HIGH))


def test_a_zip_with_no_directory(tmp_path):
    data = zipped(many())
    _, found, problems = report("list", save(tmp_path, data[: data.index(b"PK\x01\x02")]), LOW)
    assert not found and any(map(is_refusal, problems))


@pytest.mark.parametrize(("data", "refused"), [(lambda _: b"", True), (lambda n: noise(20_000)[n : n + 20], False)])
def test_from_a_pipe(data, refused):
    members = {f"{n}": data(n) for n in range(COUNT)} | {"z.so": LIBRARY}
    with gpubin.open(io.BytesIO(tarball(members)), limits=gpubin.Limits(max_members=100)) as binary:
        assert (len(list(binary.objects())), len(binary.problems)) == ((0, 1) if refused else (1, 0))


def test_a_nested_tar_is_refused_early_in_both_passes(tmp_path, monkeypatch):
    path, parsed, real = save(tmp_path, zipped({"a.tar": tar(many())})), [], tarfile.TarFile.next
    monkeypatch.setattr(tarfile.TarFile, "next", lambda archive: parsed.append(1) or real(archive))
    report("list", path, LOW)
    assert len(parsed) < COUNT / 4


def test_the_default_limit(tmp_path):
    status, found, [problem] = report("list", save(tmp_path, packed(repeated(30_000, kind=tarfile.DIRTYPE), "zst")))
    assert (status, found, is_refusal(problem)) == (3, [], True)


def image_folder(folder, members):
    for name, data in images.oci([members]).items():
        save(folder, data, name)
    return folder


@pytest.mark.parametrize(
    "pack",
    [
        lambda folder, members: save(folder, tarball(members, "xz")),
        lambda folder, members: save(folder, zipped(members)),
        lambda folder, members: save(folder, zipped({"a.tar": tar(members)})),
        image_folder,
    ],
    ids=["tar", "zip", "a tar in a zip", "an image in a folder"],
)
def test_small_files_pay_for_themselves_and_for_empty_ones(tmp_path, pack):
    text, members = noise(40 * COUNT), {}
    for n in range(0, COUNT, 2):
        members |= {f"p{n}/a.py": text[40 * n : 40 * n + 80], f"p{n}/__init__.py": b""}
    path = pack(tmp_path, members | {"z.so": LIBRARY})
    assert pick(rows("list", path, LOW), "target") == ["sm_90"]
