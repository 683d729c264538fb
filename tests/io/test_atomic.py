import os

import pytest

from gpubin.io.output import PendingFiles, locked


def test_files_take_their_names_only_at_the_commit(tmp_path):
    with PendingFiles() as pending:
        for name in ("a", "b"):
            with pending.open(tmp_path / name) as file:
                file.write(name.encode())
        assert not (tmp_path / "a").exists()
        pending.commit()
        with pending.open(tmp_path / "a") as file:
            file.write(b"never committed")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"a", "b": b"b"}


def test_a_folder_is_shared_or_held_alone_and_gains_no_files(tmp_path):
    with locked(str(tmp_path), shared=True), locked(str(tmp_path), shared=True, wait=False):
        assert not os.listdir(tmp_path)
        with pytest.raises(BlockingIOError), locked(str(tmp_path), wait=False):
            pass
    with locked(str(tmp_path), wait=False):
        pass
