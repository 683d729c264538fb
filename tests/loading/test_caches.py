"""A Triton cache is one library."""

import pytest

from gpubin.inventory.binary import opened
from gpubin.loading.groups import outlines
from tests.support.builders import cuda, hosts
from tests.support.checking import cubin, tree


def kernels(*folders):
    files = {}
    for sm, folder in zip((80, 90), folders, strict=True):
        files |= {f"{folder}/k.cubin": cubin(sm), f"{folder}/k.ptx": cuda.ptx(f"sm_{sm}"), f"{folder}/k.json": b"{}"}
    return files


def found(path):
    with opened(path) as inventory:
        return [(each.location.path, each.is_cache) for each in outlines(inventory)]


@pytest.mark.parametrize("keys", [("a" * 32, "b" * 32), ("A" * 52, "7" * 52)])
def test_a_cache_from_any_input(tmp_path, keys):
    files = kernels(*(f"p/c/{key}" for key in keys))
    tree(tmp_path, {f"d/{name}": data for name, data in files.items()} | {"w.whl": hosts.wheel(files)})
    assert found(tmp_path / "d") == found(tmp_path / "d/p/c") == [(f"{tmp_path}/d/p/c", True)]
    assert found(tmp_path / "d/p/c" / keys[0]) == [(f"{tmp_path}/d/p/c/{keys[0]}", True)]
    assert found(tmp_path / "w.whl") == [(f"{tmp_path}/w.whl!p/c", True)]


def test_torchinductors_devices_share_a_cache(tmp_path):
    tree(tmp_path, kernels(f"triton/0/{'A' * 52}", f"triton/1/{'B' * 52}"))
    assert found(tmp_path) == [(f"{tmp_path}/triton", True)]


def test_kernels_compiled_ahead_of_time_are_no_cache(tmp_path):
    tree(tmp_path, kernels("aot/gemm_M=1", "aot/gemm_M=2") | {f"cubins/{'a' * 64}/k.cubin": cubin(80)})
    assert {is_cache for _, is_cache in found(tmp_path)} == {False}
