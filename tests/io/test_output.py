import os
from pathlib import Path

import pytest

from gpubin.errors import InputError, OutputError
from gpubin.io.output import refuse_replacing


def is_note(path: str) -> bool:
    return Path(path).read_bytes().startswith(b"note")


@pytest.mark.parametrize(("old", "force"), [(None, False), (b"", False), (b"note 1", False), (b"other", True)])
def test_what_may_be_replaced(tmp_path, old, force):
    if old is not None:
        (tmp_path / "out").write_bytes(old)
    refuse_replacing(tmp_path / "out", "note", is_note, force=force)


def test_another_file_an_unreadable_one_and_a_dangling_link_are_kept(tmp_path):
    def unreadable(path: str) -> bool:
        raise InputError(f"{path}: cannot open")

    (tmp_path / "other").write_bytes(b"other")
    (tmp_path / "link").symlink_to("nowhere")
    for name, is_earlier in (("other", is_note), ("other", unreadable), ("link", lambda _: True)):
        with pytest.raises(OutputError, match=f"{name} exists and is not an earlier note; .* --force"):
            refuse_replacing(tmp_path / name, "note", is_earlier, force=False)


@pytest.mark.parametrize("force", [False, True])
def test_a_folder_or_a_device_is_never_replaced(tmp_path, force):
    for path in (tmp_path, os.devnull):
        with pytest.raises(OutputError, match="not a regular file"):
            refuse_replacing(path, "note", is_note, force=force)
