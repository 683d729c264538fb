"""All that a named GPU would load is verified, although reading decodes only a sample."""

import pytest

import gpubin
from gpubin.inventory import payloads
from tests.support.builders import cuda, hosts
from tests.support.checking import code, cubin, library, tree
from tests.support.cli import save
from tests.support.libraries import LARGE, SOUND, ZEROED
from tests.support.pruning import installed


@pytest.mark.parametrize("form", ["file", "installed", "wheel"])
def test_a_large_image_of_zeros(form, tmp_path):
    files = installed({"k/lib.so": SOUND}) | {"k/lib.so": ZEROED}
    source = {"file": ZEROED, "wheel": save(tmp_path, hosts.zipped(files), "k.whl")}.get(form)
    source = source or tree(tmp_path / "site", files)
    assert gpubin.check(source, "a100").passed
    assert [(row.verdict, row.cause) for row in gpubin.check(source, "h100").rows] == [("unknown", "damaged")]


@pytest.mark.parametrize("is_wheel", [False, True])
@pytest.mark.parametrize("recorded", [SOUND, b"what it was before patchelf"], ids=["as recorded", "changed"])
def test_a_recorded_hash_saves_decoding(is_wheel, recorded, tmp_path, monkeypatch):
    files, sizes, contents = installed({"k/lib.so": recorded}) | {"k/lib.so": SOUND}, [], payloads.contents
    monkeypatch.setattr(payloads, "contents", lambda how, one: sizes.append(one.span.size) or contents(how, one))
    source = save(tmp_path, hosts.zipped(files), "k.whl") if is_wheel else tree(tmp_path, files)
    with gpubin.open(source, jobs=1) as binary:
        assert gpubin.check(binary, "h100").passed
    assert (len(LARGE) in sizes) == (recorded is not SOUND)


def test_a_wheel_whose_record_is_younger_than_the_damage(tmp_path):
    """Decoding is the quicker way here, since the image is not compressed."""
    zeros = cuda.entry(cubin(90)[:64].ljust(len(LARGE), b"\0"), 90)
    files = installed({"k/lib.so": library(*[[code(80), code(90)]] * 2, [code(80), zeros])})
    assert [row.cause for row in gpubin.check(save(tmp_path, hosts.zipped(files), "k.whl"), "h100").rows] == ["damaged"]


@pytest.mark.parametrize("is_damaged", [False, True])
def test_hashing_in_another_process(is_damaged, tmp_path, monkeypatch):
    monkeypatch.setattr("gpubin.parallel.pool._BYTES_FOR_A_PROCESS", 1)
    size = max(len(SOUND), len(ZEROED))
    files = installed({"k/lib.so": SOUND.ljust(size, b"\0")})
    files |= {"k/lib.so": ZEROED.ljust(size, b"\0")} if is_damaged else {}
    with gpubin.open(tree(tmp_path, files), jobs=2) as binary:
        assert gpubin.check(binary, "h100").passed != is_damaged
