"""Archives that are recognised and not read, and the odd ones that packages test themselves with."""

import pytest

from tests.support.builders import cuda, hosts, packages
from tests.support.cli import pick, report, run, save

MAGICS = {"RPM": b"\xed\xab\xee\xdb\x03\0", "7-Zip": b"7z\xbc\xaf\x27\x1c\0\x04", "SquashFS": b"hsqs\x01\0"}
LIBRARY = cuda.library(90)


@pytest.mark.parametrize("name", MAGICS)
@pytest.mark.parametrize(
    "wrap",
    [bytes, lambda data: hosts.wheel({"m": data}), lambda data: packages.tarball({"m": data}), packages.CODECS["xz"]],
    ids=["plain", "wheel", "tarball", "compressed"],
)
def test_it_is_named_wherever_it_is(tmp_path, name, wrap):
    path = save(tmp_path, wrap(MAGICS[name] + bytes(600)))
    save(tmp_path, LIBRARY, "good.so")
    for given in (path, tmp_path):
        code, _, [problem] = report("check", given, "--gpu=h100")
        assert (code, problem["file"], problem["kind"]) == (3, str(path), "unsupported")
        assert name in problem["message"]


def test_test_data_gets_a_note_unless_it_is_named_or_shows_gpu_code(tmp_path):
    folder = tmp_path / "site"
    save(folder, LIBRARY, "good.so")
    cut = save(folder, packages.tarball({"a": b"words"})[:-9], "p/tests/data/cut.tar.gz")
    save(folder, MAGICS["RPM"] + bytes(600), "p/tests/data/p.rpm")
    result = run("check", folder, "--gpu=h100")
    assert result.code == 0
    assert "taken for test data" in result.err
    assert run("scan", folder, "-o", tmp_path / "out", "-j1").code == 0
    assert run("list", cut).code == 3
    cut.write_bytes(packages.tarball({"a.so": LIBRARY})[:-4])
    code, _, problems = report("list", folder)
    assert (code, pick(problems, "file")) == (3, [str(cut)])


def test_a_folder_above_the_input_does_not_make_it_test_data(tmp_path):
    path = save(tmp_path, MAGICS["RPM"] + bytes(600), "tests/site/p.rpm")
    assert run("list", path.parent).code == 3
