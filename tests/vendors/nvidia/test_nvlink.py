"""The cubin rules against nvlink, which applies rules of the same kind with no GPU."""

import subprocess

import pytest

from gpubin.vendors.nvidia.compat import fit
from tests.support import tools

GPUS = ["75", "80", "86", "87", "88", "89", "90", "100", "103", "110", "120", "121"]
PTX = ".version 8.0\n.target sm_75\n.address_size 64\n.visible .entry k() { ret; }\n"


@pytest.mark.parametrize("built", GPUS)
def test_a_cubin_fits_where_both_releases_link_it_and_is_unknown_where_they_differ(built, tmp_path):
    linkers = [tools.nvlink("13.0"), tools.nvlink("13.2")]
    (tmp_path / "k.ptx").write_text(PTX)
    tools.output(linkers[0].with_name("ptxas"), "-c", f"-arch=sm_{built}", "k.ptx", "-o", "k.cubin", cwd=tmp_path)
    expected = {}
    for gpu in GPUS:
        commands = [[linker, f"-arch=sm_{gpu}", "k.cubin", "-o", "linked.cubin"] for linker in linkers]
        old, new = (subprocess.run(each, cwd=tmp_path, capture_output=True).returncode == 0 for each in commands)
        expected[gpu] = old if old == new else None
    assert {gpu: fit(f"sm_{built}", f"{gpu[:-1]}.{gpu[-1]}", (13, 0)).runs for gpu in GPUS} == expected
