"""`find` on published wheels, which pip downloads and an index on this machine then serves."""

import shutil

import pytest

import gpubin
from gpubin import registry
from gpubin.loading.gpus import common_gpus
from tests.support import corpus
from tests.support.environments import answer
from tests.support.index import Index
from tests.support.publishing import answered, installed

NVJPEG = "nvidia_nvjpeg_cu12-12.4.0.76-py3-none-manylinux"


@pytest.fixture(scope="module")
def nvjpeg():
    """Fixtures of a wider scope come first, and so still have this machine's settings for pip."""
    return corpus.fetch(NVJPEG)


@pytest.fixture(scope="module")
def torch_releases():
    return corpus.torch_releases()


def test_a_published_wheel_on_every_common_gpu(nvjpeg, index):
    shutil.copy(nvjpeg, index.folder)
    for gpu in ["k80", *(gpu.name for gpu in common_gpus(registry.VENDORS))]:
        assert bool(gpubin.find("nvidia-nvjpeg-cu12", gpu).version) == gpubin.check(nvjpeg, gpu).passed, gpu
    assert index.sent[nvjpeg.name] < 1.1 * nvjpeg.stat().st_size


@pytest.mark.large
@pytest.mark.parametrize(
    ("gpu", "flags", "version", "form"),
    [("1080ti", [], "2.7.1", "html"), ("a100", ["--driver=570"], "2.10.0", "json"), ("rtx5090", [], "2.14.1", "html")],
)
def test_torch(gpu, flags, version, form, torch_releases, tmp_path, monkeypatch):
    with Index(torch_releases, form) as index:
        monkeypatch.setenv("PIP_INDEX_URL", index.url)
        status, summary, rows = answered("find", "torch", f"--gpu={gpu}", *flags)
        assert (status, summary["version"]) == (0, version)
        assert all(index.sent[row["file"]] <= (index.folder / row["file"]).stat().st_size / 10 for row in rows[:-1])
        _, planned = answer(f"torch=={version}", *flags, gpu=gpu)
        try:
            environment = installed(tmp_path, summary["command"])
            status, real = answer(environment.prefix, *flags, gpu=gpu)
            names = sorted(path.stem.lower().replace("_", "-") for path in environment.site.glob("*.dist-info"))
        finally:
            shutil.rmtree(tmp_path / "env")
    assert (status, real["gpus"]) == (0, summary["gpus"])
    assert sorted(title.replace(" ", "-") for title in planned["would_install"]) == names
