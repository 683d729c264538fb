"""Members that fail their checks, and members of awkward sizes."""

import zipfile

import pytest

from tests.support.builders import cuda, hosts
from tests.support.builders.raw import patch
from tests.support.cli import pick, report, rows, save

LOCAL, CENTRAL = b"PK\x03\x04", b"PK\x01\x02"
FLAGS, CRC = 6, 14


def two_libraries(method):
    return hosts.zipped({"bad.so": cuda.library(80), "good.so": cuda.library(90)}, method)


def with_first_member(data, field, layout, value):
    """Sets a field in both headers. The directory has each field two bytes later."""
    return patch(patch(data, data.index(LOCAL) + field, layout, value), data.index(CENTRAL) + field + 2, layout, value)


def assert_only_the_first_member_fails(path, kind, word):
    status, found, [problem] = report("list", path)
    assert (status, pick(found, "member", "target")) == (3, [("good.so", "sm_90")])
    assert (problem["member"], problem["kind"]) == ("bad.so", kind)
    assert word in problem["message"]


@pytest.mark.parametrize(
    "method",
    [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA],
    ids=["stored", "deflate", "bzip2", "lzma"],
)
def test_a_zip_member_with_a_wrong_crc_is_damaged(tmp_path, method):
    path = save(tmp_path, with_first_member(two_libraries(method), CRC, "<I", 1))
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() == "bad.so"
    assert_only_the_first_member_fails(path, "damaged", "CRC")


def test_an_encrypted_zip_member_is_unsupported(tmp_path):
    path = save(tmp_path, with_first_member(two_libraries(zipfile.ZIP_DEFLATED), FLAGS, "<H", 1))
    assert_only_the_first_member_fails(path, "unsupported", "encrypted")


@pytest.mark.parametrize("style", ["gnu", "bsd", "windows"])
def test_ar_members_follow_ones_of_odd_size(tmp_path, style):
    members = {"notes.txt": b"odd", "a.o": cuda.library(80).ljust(4097, b"\0"), "b.o": cuda.library(90)}
    found = rows("list", save(tmp_path, hosts.ar(members, style)))
    assert pick(found, "member", "target") == [("a.o", "sm_80"), ("b.o", "sm_90")]
