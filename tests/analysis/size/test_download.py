"""The download column against the wheel, and against really taking a target out and deflating the rest."""

import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import corpus
from tests.support.cli import pick, rows, save


def deflated(data, holes=()):
    deflater, size, at = zlib.compressobj(6, wbits=-15), 0, 0
    for start, length in [*sorted(holes), (len(data), 0)]:
        size += len(deflater.compress(memoryview(data)[at:start]))
        at = start + length
    return size + len(deflater.flush())


@pytest.mark.parametrize(
    "package",
    [
        "nvjpeg_cu11-11.9.0.86-py3-none-manylinux",
        pytest.param("curand_cu12-10.3.10.19", marks=pytest.mark.large),
        pytest.param("jax_rocm60_plugin", marks=pytest.mark.large),
        pytest.param("pennylane_lightning_amdgpu", marks=pytest.mark.large),
    ],
)
def test_a_target_costs_what_removing_it_saves(package):
    wheel = corpus.fetch(package)
    found = rows("size", wheel)
    assert sum(pick(found, "download_bytes")) == wheel.stat().st_size
    holes = {}
    for row in rows("list", wheel):
        assert not row["stored_estimated"]
        holes.setdefault(row["target"], {}).setdefault(row["member"], []).append((row["offset"], row["stored_bytes"]))
    with zipfile.ZipFile(wheel) as archive:
        members = {name: archive.read(name) for own in holes.values() for name in own}
    if wheel.stat().st_size > 50e6:
        # Each target takes a pass over the whole library.
        holes = dict(list(holes.items())[::5])
    whole = {name: deflated(data) for name, data in members.items()}

    def saving(target):
        return sum(whole[name] - deflated(members[name], own) for name, own in holes[target].items())

    with ThreadPoolExecutor(2) as pool:
        saved = dict(zip(holes, pool.map(saving, holes), strict=True))
    assert {row["name"]: row["download_bytes"] for row in found if row["name"] in saved} == pytest.approx(
        saved, rel=0.10, abs=1000
    )


@pytest.mark.parametrize("package", ["nvjpeg_cu12-12.4.0.76-py3-none-win", "pennylane_lightning_amdgpu"])
def test_a_loose_library_costs_what_it_would_in_a_wheel(tmp_path, package):
    with zipfile.ZipFile(corpus.fetch(package)) as archive:
        data = archive.read(max(archive.infolist(), key=lambda info: info.file_size))
    found = rows("size", save(tmp_path, data))
    assert all(pick(found, "download_estimated"))
    assert sum(pick(found, "download_bytes")) == pytest.approx(deflated(data), rel=0.03)
