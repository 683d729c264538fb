"""The tables of a scan. They are a stored format: columns are only ever added, at the end, with a new version."""

from collections.abc import Mapping, Sequence
from typing import Any, get_args, get_origin

from msgspec import Struct, structs

from gpubin.errors import MissingExtraError
from gpubin.fields import KERNEL_FIELDS, SCAN_DETAIL, row_fields

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError as error:
    raise MissingExtraError("pyarrow", "fleet", error) from error

__all__ = ["TABLES", "VERSION", "batch", "pa", "pq", "widened"]

VERSION = 2


def _table(**columns: Any) -> Any:
    return pa.schema({"input": pa.string(), "file": pa.string(), **columns}, {"gpubin.schema_version": str(VERSION)})


_TEXT, _COUNT, _FLAG = pa.string(), pa.int64(), pa.bool_()
_TEXTS = pa.list_(_TEXT)


def _arrow_type(declared: Any) -> Any:
    if get_origin(declared) is tuple:
        return pa.list_(_arrow_type(get_args(declared)[0]))
    if issubclass(declared, Struct):
        return pa.struct({field.name: _arrow_type(field.type) for field in structs.fields(declared)})
    return {str: _TEXT, int: _COUNT, bool: _FLAG, float: pa.float64()}[declared]


TABLES = {
    "inputs": _table(
        path=_TEXT,
        format=_TEXT,
        bytes=_COUNT,
        unpacked_bytes=_COUNT,
        gpu_bytes=_COUNT,
        objects=_COUNT,
        kernels=_COUNT,
        problems=_COUNT,
        vendors=_TEXTS,
        targets=_TEXTS,
    ),
    "objects": _table(
        member=_TEXT,
        id=_COUNT,
        section=_TEXT,
        offset=_COUNT,
        decoded_offset=_COUNT,
        kind=_TEXT,
        target=_TEXT,
        version=_TEXT,
        flags=pa.uint64(),
        compression=_TEXT,
        stored_bytes=_COUNT,
        stored_estimated=_FLAG,
        decoded_bytes=_COUNT,
        found_by=_TEXT,
    ),
    "kernels": _table(
        member=_TEXT,
        object=_COUNT,
        kind=_TEXT,
        target=_TEXT,
        found_by=_TEXT,
        **{name: _arrow_type(KERNEL_FIELDS[name].type) for name in row_fields(SCAN_DETAIL)},
    ),
    "problems": _table(
        member=_TEXT,
        section=_TEXT,
        offset=_COUNT,
        section_offset=_COUNT,
        decoded_offset=_COUNT,
        kind=_TEXT,
        message=_TEXT,
    ),
    "verdicts": _table(
        member=_TEXT,
        gpu=_TEXT,
        gpu_target=_TEXT,
        verdict=_TEXT,
        reason=_TEXT,
        uses=_TEXTS,
        min_driver=_COUNT,
        has=_TEXTS,
        searched=_TEXTS,
        kernels=_TEXTS,
        fix=_TEXT,
        error=_TEXT,
        variants=_COUNT,
        decides=_FLAG,
        jit_bytes=_COUNT,
        package=_TEXT,
        workaround=_TEXT,
        gpu_bytes=_COUNT,
        min_runtime=_TEXT,
    ),
}


def batch(table: str, columns: Mapping[str, Sequence[Any]]) -> Any:
    schema = TABLES[table]
    return pa.record_batch([_column(columns[field.name], field.type) for field in schema], schema=schema)


# What a column was before it existed, where that is known.
_BEFORE = {"decides": True, "variants": 0}


def widened(table: str, old: Any) -> Any:
    """A batch of an earlier version, with the columns that were added since."""
    schema, names = TABLES[table], old.schema.names
    columns = [
        old.column(each.name) if each.name in names else pa.array([_BEFORE.get(each.name)] * len(old), each.type)
        for each in schema
    ]
    return pa.record_batch(columns, schema=schema)


def _column(values: Sequence[Any], data_type: Any) -> Any:
    try:
        return pa.array(values, data_type)
    except (OverflowError, pa.ArrowInvalid):
        # Only a damaged header gives a size past 63 bits. It is then unknown.
        return pa.array(
            [None] * len(values) if len(values) == 1 else [_column([each], data_type)[0].as_py() for each in values],
            data_type,
        )
