"""Objects made with MSVC's /bigobj, which have a longer header and longer symbols."""

import struct
import uuid

from tests.support.builders import cuda
from tests.support.cli import pick, rows, save

BIG_OBJECT = uuid.UUID("d1baa1c7-baee-4ba9-af20-faf66aa4dcb8").bytes_le


def test_a_long_section_name_is_found_after_the_symbols(tmp_path):
    data, name, symbol_count = cuda.fatbin(), b".nv_fatbin\0", 3
    start = 56 + 40
    header = struct.pack("<HHHHI16s16xIII", 0, 0xFFFF, 2, 0x8664, 0, BIG_OBJECT, 1, start + len(data), symbol_count)
    section = struct.pack("<8sIIII12xI", b"/4", 0, 0, len(data), start, 0x40000040)
    symbols = struct.pack("<8sIiHBB", b"@feat.00", 0, -1, 0, 3, 0) * symbol_count
    path = save(tmp_path, header + section + data + symbols + struct.pack("<I", 4 + len(name)) + name)
    assert pick(rows("list", path), "section", "target") == [(".nv_fatbin", "sm_80")]
