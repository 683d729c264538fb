"""A scan's folder: one Parquet file for each input in each table.

An input's file in `inputs/` is removed first and written last, so it proves that the input's other files are whole
and belong together. Whatever a kill leaves without one is replaced by the next run.

The tables are a stored format: columns are only ever added, at the end, with a new version. The folder's layout is
gpubin's own, and has no specification but this module. pyarrow writes the Parquet.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from types import NoneType
from typing import Any, Literal, get_args, get_origin

import msgspec
from msgspec import Struct, structs

from gpubin.analysis.check.result import Verdict
from gpubin.errors import MissingExtraError, OutputError, too_new
from gpubin.fields import KERNEL_FIELDS, SCAN_DETAIL, row_fields
from gpubin.inventory.objects import OBJECT_FIELDS, ORIGIN_FIELDS
from gpubin.io.output import PendingFiles, discard, locked, read_bytes, write_file, writing
from gpubin.io.span import escaped
from gpubin.model import Location, Versioned

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError as error:
    raise MissingExtraError("pyarrow", "fleet", error) from error

VERSION = 2
LABEL_NAME = "gpubin-scan.json"
# Outside the tables' folders, where no reader's glob meets a half-written file.
_UNFINISHED = ".unfinished"
# A table with no rows still needs a file, to give its columns.
_EMPTY = "schema"
_ROWS_IN_A_GROUP = 32 << 10
# What a column was before it existed, where that is known.
_BEFORE = {"decides": True, "variants": 0}
_TEXT, _COUNT, _FLAG = pa.string(), pa.int64(), pa.bool_()
_TEXTS = pa.list_(_TEXT)


def _table(**columns: Any) -> Any:
    return pa.schema({"input": _TEXT, "file": _TEXT, **columns}, {"gpubin.schema_version": str(VERSION)})


def _arrow_type(declared: Any) -> Any:
    if NoneType in get_args(declared):
        return _arrow_type(get_args(declared)[0])
    if get_origin(declared) is Literal:
        return _TEXT
    if get_origin(declared) is tuple:
        return pa.list_(_arrow_type(get_args(declared)[0]))
    if issubclass(declared, Struct):
        return pa.struct(_columns(declared))
    return {str: _TEXT, int: _COUNT, bool: _FLAG, float: pa.float64()}[declared]


def _typed(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _arrow_type(declared) for name, declared in fields.items()}


def _columns(record: type[Struct], last: str | None = None) -> dict[str, Any]:
    """The record's fields, as far as `last`. Those that it has gained since are not in this version."""
    count = record.__struct_fields__.index(last) + 1 if last else None
    return {field.name: _arrow_type(field.type) for field in structs.fields(record)[:count]}


_TOTALS = ("bytes", "unpacked_bytes", "gpu_bytes", "objects", "kernels", "problems")
TABLES = {
    "inputs": _table(path=_TEXT, format=_TEXT, **dict.fromkeys(_TOTALS, _COUNT), vendors=_TEXTS, targets=_TEXTS),
    "objects": _table(**_typed(OBJECT_FIELDS) | {"flags": pa.uint64()}),
    "kernels": _table(**_typed(ORIGIN_FIELDS | {name: KERNEL_FIELDS[name].type for name in row_fields(SCAN_DETAIL)})),
    "problems": _table(**_columns(Location, last="decoded_offset"), kind=_TEXT, message=_TEXT),
    "verdicts": _table(**_columns(Verdict, last="min_runtime")),
}


def _column(values: Sequence[Any], data_type: Any) -> Any:
    try:
        return pa.array(values, data_type)
    except (OverflowError, pa.ArrowInvalid):
        # Only a damaged header gives a size past 63 bits. It is then unknown.
        known = [_column([value], data_type)[0].as_py() for value in values] if len(values) > 1 else [None]
        return pa.array(known, data_type)


class _FolderLabel(Versioned):
    format: str


class Done(Struct):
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
            if version < VERSION:
                _upgrade(folder)
            for table in TABLES:
                if (with_verdicts or table != "verdicts") and not os.path.exists(_shard(folder, table, _EMPTY)):
                    os.makedirs(os.path.join(folder, table), exist_ok=True)
                    pq.write_table(TABLES[table].empty_table(), pending.temporary(_shard(folder, table, _EMPTY)))
            pending.commit()
        try:
            yield
        finally:
            shutil.rmtree(os.path.join(folder, _UNFINISHED), ignore_errors=True)


def _checked_version(folder: str) -> int:
    path = os.path.join(folder, LABEL_NAME)
    if not os.path.exists(path):
        for name in (*TABLES, _UNFINISHED):
            if os.path.lexists(os.path.join(folder, name)):
                raise OutputError(f"{folder} already has a {name!r} that no scan made; choose another folder")
        write_file(path, _label_text())
    try:
        version = msgspec.json.decode(read_bytes(path), type=_FolderLabel).version
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise OutputError(f"{path} is damaged ({error}); scan into a new folder") from None
    if version > VERSION:
        raise OutputError(too_new(folder, "scan", version, VERSION))
    return version


def _upgrade(folder: str) -> None:
    """Give an older scan's files the columns that they lack, so that one query can read old and new.

    The label changes last, so that after a kill the next run finishes the job.
    """
    for key in sorted(keys(folder) | {_EMPTY}):
        sizes = {table: _widen(folder, table, key, {}) for table in TABLES if table != "inputs"}
        _widen(folder, "inputs", key, sizes)
    # In place, since the lock is on this file. Only the digit changes.
    with open(os.path.join(folder, LABEL_NAME), "rb+") as label:
        label.write(_label_text())
        label.truncate()


def _widen(folder: str, table: str, key: str, sizes: Mapping[str, int | None]) -> int | None:
    """The shard's new size. One that cannot be read stays as it is, and its input counts as unfinished."""
    path, wanted = _shard(folder, table, key), TABLES[table]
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
            had = batch.schema.names
            columns = [batch[name] if name in had else [_BEFORE.get(name)] * len(batch) for name in wanted.names]
            writer.write_batch(pa.record_batch(columns, schema=wanted))
        proof = old.metadata.metadata or {}
        if b"gpubin.shards" in proof:
            # No file has a size of -1, so `done` refuses an input that has an unreadable shard.
            listed = {name: sizes.get(name) or -1 for name in msgspec.json.decode(proof[b"gpubin.shards"])}
            renewed = {"gpubin.done": proof[b"gpubin.done"], "gpubin.shards": msgspec.json.encode(listed)}
            writer.add_key_value_metadata(renewed)
    pending.commit()
    return os.path.getsize(path)


def _label_text() -> bytes:
    return msgspec.json.encode({"format": "gpubin-scan", "version": VERSION}) + b"\n"


def scratch_path(folder: str, name: str) -> str:
    """For a file that is removed when the scan ends."""
    return os.path.join(folder, _UNFINISHED, name)


def _pending_files(folder: str) -> PendingFiles:
    return PendingFiles(os.path.join(folder, _UNFINISHED))


def done(folder: str, key: str) -> Done | None:
    """None unless all of the input's shards are there."""
    try:
        metadata = pq.read_metadata(_shard(folder, "inputs", key)).metadata
        sizes = msgspec.json.decode(metadata[b"gpubin.shards"])
        whole = all(os.path.getsize(_shard(folder, table, key)) == size for table, size in sizes.items())
        return msgspec.json.decode(metadata[b"gpubin.done"], type=Done) if whole else None
    except (OSError, pa.ArrowException, KeyError, TypeError, msgspec.DecodeError):
        return None


def keys(folder: str) -> set[str]:
    """Every input that has any shard."""
    tables = [os.path.join(folder, table) for table in TABLES]
    names = {name for table in filter(os.path.isdir, tables) for name in os.listdir(table)}
    return {name.removesuffix(".parquet") for name in names if name.endswith(".parquet")} - {_EMPTY}


def forget(folder: str, present: set[str], scanned: Sequence[str]) -> int:
    """Drop inputs that are gone from the scanned folders, and what a killed run left of others. The rest stay."""
    roots = tuple(os.path.join(escaped(os.path.realpath(root)), "") for root in scanned if os.path.isdir(root))
    removed = 0
    with writing(folder):
        for key in keys(folder) - present:
            try:
                path = str(pq.ParquetFile(_shard(folder, "inputs", key)).read(["path"])["path"][0].as_py())
            except (OSError, pa.ArrowException, KeyError, IndexError):
                path = None  # It was never finished.
            if path is None or path.startswith(roots):
                discard(*(_shard(folder, table, key) for table in TABLES))
                removed += path is not None
    return removed


class Shards:
    """One input's new rows. No table shows any of them before `commit`."""

    def __init__(self, folder: str, key: str, file: str) -> None:
        self._folder, self._key, self._file = folder, key, file
        self._pending: dict[str, dict[str, list[Any]]] = {}
        self._files = _pending_files(folder)
        self._writers: dict[str, Any] = {}

    def add_columns(self, table: str, columns: Mapping[str, Sequence[Any]], count: int) -> None:
        pending = self._pending.setdefault(table, {name: [] for name in TABLES[table].names})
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
        schema, pending = TABLES[table], self._pending.pop(table)
        batch = pa.record_batch([_column(pending[field.name], field.type) for field in schema], schema=schema)
        with writing(self._folder):
            if table not in self._writers:
                self._writers[table] = pq.ParquetWriter(self._temporary(table), schema, compression="zstd")
            self._writers[table].write_batch(batch)

    def commit(self, row: Mapping[str, Any], finished: Done) -> None:
        """`row` is the input's own. What it leaves out is unknown."""
        for table in list(self._pending):
            self._flush(table)
        with writing(self._folder):
            for writer in self._writers.values():
                writer.close()
            # Sizes catch a shard that was deleted, or lost in a power cut, without waiting for the disk at each one.
            sizes = {table: os.path.getsize(self._temporary(table)) for table in self._writers}
            self.add("inputs", {name: row.get(name) for name in TABLES["inputs"].names})
            self._flush("inputs")
            proof = {"gpubin.done": msgspec.json.encode(finished), "gpubin.shards": msgspec.json.encode(sizes)}
            self._writers["inputs"].add_key_value_metadata(proof)
            self._writers["inputs"].close()
            stale = ["inputs", *(TABLES.keys() - self._writers.keys())]
            discard(*(_shard(self._folder, table, self._key) for table in stale))
            self._files.commit()

    def close(self) -> None:
        for writer in self._writers.values():
            with contextlib.suppress(OSError):
                writer.close()
        self._files.close()
