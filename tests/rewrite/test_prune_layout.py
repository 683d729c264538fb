"""The padding, alignment and signatures around what `prune` rewrites."""

import pefile
import pytest

import gpubin
from tests.support.builders import amd, cuda, hosts
from tests.support.builders.raw import patch
from tests.support.cli import save
from tests.support.pruning import without_history


@pytest.mark.parametrize("alignment", [1, 8, 256, 4096])
def test_a_bundle_keeps_its_alignment(tmp_path, alignment):
    gpubin.prune(save(tmp_path, amd.bundle("gfx900", "gfx1100", align=alignment)), tmp_path / "new", keep="gfx1100")
    assert without_history((tmp_path / "new").read_bytes(), alignment) == amd.bundle("gfx1100", align=alignment)


@pytest.mark.parametrize("style", ["gnu", "bsd", "windows"])
@pytest.mark.parametrize("old_is_odd", [False, True], ids=["from even", "from odd"])
@pytest.mark.parametrize("new_is_odd", [False, True], ids=["to even", "to odd"])
def test_archive_members_stay_at_even_offsets(tmp_path, style, old_is_odd, new_is_odd):
    def image(target, odd):
        return amd.entry_id(target), amd.code_object(target) + b"\0" * odd

    def archive(bundle):
        return hosts.ar({"first.txt": b"odd", "code.hipfb": bundle, "last.txt": b"odd"}, style)

    kept = image("gfx900", new_is_odd)
    old = amd.bundle(kept, image("gfx942", old_is_odd))
    gpubin.prune(save(tmp_path, archive(old)), tmp_path / "new", keep="gfx900")
    gpubin.prune(save(tmp_path, old), tmp_path / "alone", keep="gfx900")
    alone = (tmp_path / "alone").read_bytes()
    assert without_history(alone) == amd.bundle(kept) and len(alone) % 2 == len(amd.bundle(kept)) % 2
    assert (tmp_path / "new").read_bytes() == archive(alone)


@pytest.mark.parametrize("signed", [False, True], ids=["unsigned", "signed"])
@pytest.mark.parametrize("bits", [32, 64])
def test_the_warning_tells_an_embedded_signature_from_a_catalogue(tmp_path, bits, signed):
    data = hosts.pe({".nv_fatbin": cuda.fatbin(cuda.entry(sm=75), cuda.entry(sm=80))}, bits=bits)
    count = pefile.PE(data=data, fast_load=True).OPTIONAL_HEADER.get_field_absolute_offset("NumberOfRvaAndSizes")
    data = patch(data, count, "<I", 16)
    if signed:
        directories = pefile.PE(data=data, fast_load=True).OPTIONAL_HEADER.DATA_DIRECTORY
        security = directories[pefile.DIRECTORY_ENTRY["IMAGE_DIRECTORY_ENTRY_SECURITY"]]
        data = patch(data, security.get_file_offset(), "<II", len(data), 16) + bytes(16)
    [warning] = gpubin.prune(save(tmp_path, data), keep="sm_80").warnings
    assert ("its signature" in warning, "catalogue" in warning) == (signed, not signed)
