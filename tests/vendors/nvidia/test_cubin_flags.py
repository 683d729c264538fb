"""What a cubin's `e_flags` say of its target."""

from tests.support.builders import cuda
from tests.support.builders.raw import patch
from tests.support.cli import pick, rows, save


def test_the_new_header_can_mark_an_a_target_in_its_flags(tmp_path):
    data = patch(cuda.cubin(100), 48, "<I", 100 << 8 | 8 | 2)  # e_flags
    assert pick(rows("list", save(tmp_path, data)), "target") == ["sm_100a"]
