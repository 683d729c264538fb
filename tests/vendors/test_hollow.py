"""Compilers' objects with a table zeroed or their end missing."""

import struct

import pytest

from tests.support.builders import amd, cuda
from tests.support.cli import SAMPLES, report, run, save

OBJECTS = {
    "cuda/legacy.sm_50.cubin": lambda data: cuda.fatbin(cuda.entry(data, 50, "zstd")),
    "cuda/k135.sm_100f.cubin": lambda data: cuda.fatbin(cuda.entry(data, 100, suffix="f")),
    "amd/two_notes22.hsaco": lambda data: amd.bundle(
        (amd.entry_id(report("list", SAMPLES / AMD)[1][0]["target"]), data)
    ),
}
AMD = "amd/two_notes22.hsaco"
SECTION_TYPES = {"symbols": (2, 11), "names": (3,), "notes": (7, 0x70000000)}


def damaged(data, how):
    if how == "cut":
        return data[:-100]
    table, count = struct.unpack_from("<Q12xH", data, 40)
    rows = struct.iter_unpack("<4xI16xQQ24x", data[table : table + 64 * count])
    ranges = {
        "table": [(table, 64 * count)],
        "last row": [(table + 64 * count - 64, 64)],
        "end": [(len(data) - 100, 100)],
    }
    result = bytearray(data)
    for offset, size in ranges.get(how) or [row[1:] for row in rows if row[0] in SECTION_TYPES[how]]:
        result[offset : offset + size] = bytes(size)
    return bytes(result)


@pytest.mark.parametrize("how", ["cut", "end", "table", "last row", *SECTION_TYPES])
@pytest.mark.parametrize("name", OBJECTS)
def test_a_hollow_object_is_a_problem(tmp_path, name, how):
    whole = (SAMPLES / name).read_bytes()
    for wrap in (bytes, OBJECTS[name]):
        good, bad = save(tmp_path, wrap(whole), "good"), save(tmp_path, wrap(damaged(whole, how)), "bad")
        assert run("kernels", good).code == 0
        assert run("kernels", bad).code == 3
        assert run("check", bad, "--gpu", "b200", "--verify").code == 3
        assert run("diff", good, bad).code == 3


def test_ptx_that_ends_in_a_declaration_is_a_problem(tmp_path):
    code, _, [problem] = report("kernels", save(tmp_path, cuda.ptx() + b".visible .ent"))
    assert code == 3
    assert "ends inside a declaration" in problem["message"]
