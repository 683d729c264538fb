"""A scan's folder: one Parquet file for each input in each table.

An input's file in `inputs/` is removed first and written last, so it proves that the input's other files are whole
and belong together. Whatever a kill leaves without one is replaced by the next run.

The folder's layout is gpubin's own, and has no specification but this module. pyarrow writes the Parquet.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from gpubin.errors import OutputError
from gpubin.fleet import schema
from gpubin.fleet.schema import pa, pq
from gpubin.io.output import PendingFiles, locked, write_file, writing

LABEL_NAME = "gpubin-scan.json"
# Outside the tables' folders, where no reader's glob meets a half-written file.
_UNFINISHED = ".unfinished"
# A table with no rows still needs a file, to give its columns.
_EMPTY = "schema"
_ROWS_IN_A_GROUP = 32 << 10


class _FolderLabel(msgspec.Struct):
    format: str
    version: int


class Done(msgspec.Struct):
    """What an input's finished shards were made from."""

    stamp: str
    problems: int


def _shard(folder: str, table: str, key: str) -> str:
    return os.path.join(folder, table, f"{key}.parquet")


@contextlib.contextmanager
def claimed(folder: str, *, with_verdicts: bool) -> Iterator[None]:
    """Make the folder ready for a scan, and keep other scans out of it meanwhile."""
    with contextlib.ExitStack() as stack:
        with writing(folder):
            version = _checked_version(folder)
            try:
                stack.enter_context(locked(os.path.join(folder, LABEL_NAME), wait=False))
            except BlockingIOError:
                raise OutputError(f"{folder}: another scan is writing to it") from None
            pending = stack.enter_context(_pending_files(folder))
            shutil.rmtree(os.path.join(folder, _UNFINISHED), ignore_errors=True)
            os.makedirs(os.path.join(folder, _UNFINISHED), exist_ok=True)
            if version < schema.VERSION:
                _upgrade(folder)
            for table in schema.TABLES:
                if (with_verdicts or table != "verdicts") and not os.path.exists(_shard(folder, table, _EMPTY)):
                    os.makedirs(os.path.join(folder, table), exist_ok=True)
                    pq.write_table(schema.TABLES[table].empty_table(), pending.temporary(_shard(folder, table, _EMPTY)))
            pending.commit()
        try:
            yield
        finally:
            shutil.rmtree(os.path.join(folder, _UNFINISHED), ignore_errors=True)


def _checked_version(folder: str) -> int:
    path = os.path.join(folder, LABEL_NAME)
    if not os.path.exists(path):
        for name in (*schema.TABLES, _UNFINISHED):
            if os.path.lexists(os.path.join(folder, name)):
                raise OutputError(f"{folder} already has a {name!r} that no scan made; choose another folder")
        write_file(path, _label_text())
    try:
        with open(path, "rb") as file:
            version = msgspec.json.decode(file.read(), type=_FolderLabel).version
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise OutputError(f"{path} is damaged ({error}); scan into a new folder") from None
    if version > schema.VERSION:
        raise OutputError(
            f"{folder}: scan version {version} is newer than this gpubin writes ({schema.VERSION}); upgrade gpubin"
        )
    return version


def _upgrade(folder: str) -> None:
    """Give an older scan's files the columns that they lack, so that one query can read old and new.

    The label changes last, so that after a kill the next run finishes the job.
    """
    for key in sorted(keys(folder) | {_EMPTY}):
        sizes = {table: _widen(folder, table, key, {}) for table in schema.TABLES if table != "inputs"}
        _widen(folder, "inputs", key, sizes)
    # In place, since the lock is on this file. Only the digit changes.
    with open(os.path.join(folder, LABEL_NAME), "rb+") as label:
        label.write(_label_text())
        label.truncate()


def _widen(folder: str, table: str, key: str, sizes: Mapping[str, int | None]) -> int | None:
    """The shard's new size. One that cannot be read stays as it is, and its input counts as unfinished."""
    path, wanted = _shard(folder, table, key), schema.TABLES[table]
    try:
        old = pq.ParquetFile(path)
    except (OSError, pa.ArrowException):
        return None
    pending = _pending_files(folder)
    with old, pq.ParquetWriter(pending.temporary(path), wanted, compression="zstd") as writer:
        batches = old.iter_batches(_ROWS_IN_A_GROUP)
        while True:
            try:
                batch = next(batches)
            except StopIteration:
                break
            except (OSError, pa.ArrowException):
                return None
            writer.write_batch(schema.widened(table, batch))
        proof = old.metadata.metadata or {}
        if b"gpubin.shards" in proof:
            # No file has a size of -1, so `done` refuses an input that has an unreadable shard.
            listed = {name: sizes.get(name) or -1 for name in msgspec.json.decode(proof[b"gpubin.shards"])}
            writer.add_key_value_metadata(
                {"gpubin.done": proof[b"gpubin.done"], "gpubin.shards": msgspec.json.encode(listed)}
            )
    pending.commit()
    return os.path.getsize(path)


def _label_text() -> bytes:
    return msgspec.json.encode(_FolderLabel("gpubin-scan", schema.VERSION)) + b"\n"


def scratch_path(folder: str, name: str) -> str:
    """For a file that is removed when the scan ends."""
    return os.path.join(folder, _UNFINISHED, name)


def _pending_files(folder: str) -> PendingFiles:
    return PendingFiles(os.path.join(folder, _UNFINISHED))


def done(folder: str, key: str) -> Done | None:
    """None unless all of the input's shards are there."""
    try:
        metadata = pq.read_metadata(_shard(folder, "inputs", key)).metadata
        whole = all(
            os.path.getsize(_shard(folder, table, key)) == size
            for table, size in msgspec.json.decode(metadata[b"gpubin.shards"]).items()
        )
        return msgspec.json.decode(metadata[b"gpubin.done"], type=Done) if whole else None
    except (OSError, pa.ArrowException, KeyError, TypeError, msgspec.DecodeError):
        return None


def keys(folder: str) -> set[str]:
    """Every input that has any shard."""
    tables = [os.path.join(folder, table) for table in schema.TABLES]
    names = {
        name for table in tables if os.path.isdir(table) for name in os.listdir(table) if name.endswith(".parquet")
    }
    return {name.removesuffix(".parquet") for name in names} - {_EMPTY}


def path_of(folder: str, key: str) -> str | None:
    """None for an input that was never finished."""
    try:
        return str(pq.ParquetFile(_shard(folder, "inputs", key)).read(["path"])["path"][0].as_py())
    except (OSError, pa.ArrowException, KeyError, IndexError):
        return None


def remove(folder: str, key: str, tables: Sequence[str] = tuple(schema.TABLES)) -> None:
    for table in tables:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(_shard(folder, table, key))


class Shards:
    """One input's new rows. No table shows any of them before `commit`."""

    def __init__(self, folder: str, key: str, file: str) -> None:
        self._folder, self._key, self._file = folder, key, file
        self._pending: dict[str, dict[str, list[Any]]] = {}
        self._files = _pending_files(folder)
        self._writers: dict[str, Any] = {}

    def add_columns(self, table: str, columns: Mapping[str, Sequence[Any]], count: int) -> None:
        pending = self._pending.setdefault(table, {name: [] for name in schema.TABLES[table].names})
        columns = {**columns, "input": [self._key] * count, "file": [self._file] * count}
        for name, values in pending.items():
            values += columns[name]
        if len(pending["input"]) >= _ROWS_IN_A_GROUP:
            self._flush(table)

    def add(self, table: str, row: Mapping[str, Any]) -> None:
        self.add_columns(table, {name: [value] for name, value in row.items()}, 1)

    def _temporary(self, table: str) -> str:
        return self._files.temporary(_shard(self._folder, table, self._key))

    def _flush(self, table: str) -> None:
        with writing(self._folder):
            if table not in self._writers:
                self._writers[table] = pq.ParquetWriter(
                    self._temporary(table), schema.TABLES[table], compression="zstd"
                )
            self._writers[table].write_batch(schema.batch(table, self._pending.pop(table)))

    def commit(self, row: Mapping[str, Any], finished: Done) -> None:
        """`row` is the input's own."""
        for table in list(self._pending):
            self._flush(table)
        with writing(self._folder):
            for writer in self._writers.values():
                writer.close()
            # Sizes catch a shard that was deleted, or lost in a power cut, without waiting for the disk at each one.
            sizes = {table: os.path.getsize(self._temporary(table)) for table in self._writers}
            self.add("inputs", row)
            self._flush("inputs")
            proof = {"gpubin.done": msgspec.json.encode(finished), "gpubin.shards": msgspec.json.encode(sizes)}
            self._writers["inputs"].add_key_value_metadata(proof)
            self._writers["inputs"].close()
            remove(self._folder, self._key, ["inputs", *(schema.TABLES.keys() - self._writers.keys())])
            self._files.commit()

    def close(self) -> None:
        for writer in self._writers.values():
            with contextlib.suppress(OSError):
                writer.close()
        self._files.close()
