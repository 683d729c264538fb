"""Published packages give the rows of what their own tools unpack."""

import shutil

import pytest

from tests.support import corpus, tools
from tests.support.builders import cuda
from tests.support.cli import save
from tests.support.unpacked import assert_same_rows

NVJPEG = "libnvjpeg-12.0.0.28-h59595ed_1"


def fetch_nvjpeg():
    folder = tools.CACHE / "conda" / NVJPEG

    def make():
        shutil.rmtree(folder, ignore_errors=True)
        tools.download(
            NVJPEG,
            *("env", f"CONDA_PKGS_DIRS={folder}", tools.need("micromamba"), "create", "-yq", "--download-only"),
            *("--no-deps", "--override-channels", "-c", "conda-forge", "-p", folder / "unused"),
            NVJPEG.replace("-", "="),
        )

    return next(tools.cached(folder, make).rglob(f"{NVJPEG}.conda"))


@pytest.mark.parametrize("ending", [".conda", ".tar.bz2"])
def test_a_conda_package(tmp_path, ending):
    micromamba, package = tools.need("micromamba"), tmp_path / f"{NVJPEG}{ending}"
    original = shutil.copy(fetch_nvjpeg(), tmp_path)
    if ending != ".conda":
        tools.output(micromamba, "package", "transmute", original, cwd=tmp_path)
    tools.output(micromamba, "package", "extract", package, tmp_path / "files")
    assert assert_same_rows(package, tmp_path / "files") > 10


@pytest.mark.parametrize("codec", ["none", "gzip", "xz", "zstd"])
def test_what_dpkg_builds(tmp_path, codec):
    folder = tmp_path / "files"
    control = b"Package: k\nVersion: 1\nArchitecture: all\nMaintainer: nobody\nDescription: k\n"
    save(folder, control, "DEBIAN/control").parent.chmod(0o755)
    library = save(folder, cuda.library(80, 90), "usr/lib/libk.so.1")
    library.with_name("libk.so").symlink_to(library.name)
    tools.output(tools.need("dpkg-deb"), f"-Z{codec}", "--build", folder, tmp_path / "k.deb")
    assert assert_same_rows(tmp_path / "k.deb", folder) == 2


@pytest.mark.large
def test_a_debian_package(tmp_path):
    package = corpus.find("librocsparse0")
    tools.output(tools.need("dpkg-deb"), "--extract", corpus.fetch(package), tmp_path / "files")
    assert assert_same_rows(corpus.fetch(package), tmp_path / "files") == package.members[0].objects["amdgpu"]
    shutil.rmtree(tmp_path / "files")
