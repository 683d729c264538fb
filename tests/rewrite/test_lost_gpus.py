"""The GPUs that `prune` says are lost."""

import gpubin
from tests.support.builders import cuda, hosts
from tests.support.checking import code, library
from tests.support.cli import save


def lost(folder, data):
    return gpubin.prune(save(folder, data, "lib.so"), gpu="h100").lost_gpus


def test_a_gpu_that_was_already_partial_is_lost(tmp_path):
    names = lost(tmp_path, library([code(80), code(90)], [code(80, "old")], [code(90, "new")]))
    assert "A100" in names and not {"H100", "T4"} & set(names)


def test_unused_relocatable_code_neither_hides_nor_makes_a_loss(tmp_path):
    sections = {".nv_fatbin": cuda.fatbin(code(80), code(90)), "__nv_relfatbin": cuda.fatbin(code(75), code(90))}
    names = lost(tmp_path, hosts.elf(sections))
    assert "A100" in names and "T4" not in names


def test_an_empty_container_loses_nothing(tmp_path):
    empty = [cuda.entry(cuda.cubin(sm, []), sm) for sm in (75, 90)]
    assert lost(tmp_path, library([code(90)], empty)) == ()
