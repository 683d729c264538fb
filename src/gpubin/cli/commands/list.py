"""List the code objects: one row for each image of each target. Only --sha256 and --build decode them."""

import argparse
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from gpubin.cli import common
from gpubin.cli.output import formats, table, terminal
from gpubin.cli.output.table import Column
from gpubin.inventory import payloads
from gpubin.inventory.binary import Binary, inventory_of
from gpubin.inventory.objects import OBJECT_FIELDS, CodeObject, object_row
from gpubin.model import BuildInfo

EXAMPLES = ["gpubin list libcurand.so.10 --target 'sm_9*' --kind cubin", "gpubin list torch.whl --build"]
_COLUMNS = [
    Column("id", "id", right=True),
    Column("kind", "kind"),
    Column("target", "target"),
    Column("codec", "compression"),
    Column("stored", "stored", right=True),
    table.number("decoded", "decoded_bytes"),
    Column("offset", "offset", hex, right=True),
    Column("section", "place"),
]
_BUILD_COLUMNS = [
    *_COLUMNS[:3],
    Column("toolkit", "toolkit"),
    Column("debug", "debug"),
    table.size("debug data", "debug_size", optional=True),
    table.number("reg cap", "register_cap", optional=True),
    Column("flags", "build_flags"),
]
_SOURCES_SHOWN = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_paths(parser)
    common.add_filters(parser)
    parser.add_argument("--sha256", action="store_true", help="add the hash of each object, as extract writes it")
    parser.add_argument("--build", action="store_true", help="add the toolkit, flags, debug level and source paths")
    common.add_format_and_reading(parser)


def _rows(binary: Binary, args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    found = binary.objects(target=args.target, kind=args.kind)
    if not (args.sha256 or args.build):
        return map(_row, found)
    unread = dict.fromkeys(_more_fields(args)) | ({"sources": ()} if args.build else {})
    results = inventory_of(binary).map(found, partial(_decoded_fields, args.sha256, args.build))
    return (_row(code) | (more or unread) for code, more in results)


def _row(found: CodeObject) -> dict[str, Any]:
    return object_row(found) | {"relocatable_copy": found.relocatable_copy}


def _more_fields(args: argparse.Namespace) -> list[str]:
    return [*(["sha256"] if args.sha256 else []), *(BuildInfo.__struct_fields__ if args.build else [])]


def _decoded_fields(sha256: bool, build: bool, payload: payloads.Payload) -> dict[str, Any]:
    row = {"sha256": payloads.sha256(payload)} if sha256 else {}
    return row | formats.as_row(payloads.build(payload)) if build else row


def _source_lines(row: table.Row) -> list[str]:
    sources = row.get("sources", ())
    more = [f"and {len(sources) - _SOURCES_SHOWN:,} more"] if len(sources) > _SOURCES_SHOWN else []
    return [f"      {line}" for line in (*sources[:_SOURCES_SHOWN], *more)]


def _for_people(row: dict[str, Any]) -> dict[str, Any]:
    place = (row["section"] or "-") + (" (by search)" if row["found_by"] == "search" else "")
    place += " (copy)" * row["relocatable_copy"]
    row["debug_size"] = row.get("debug_bytes") or None
    return row | {"stored": f"{'~' if row['stored_estimated'] else ''}{row['stored_bytes']:,}", "place": place}


def _write_tables(rows: Iterable[dict[str, Any]], columns: list[Column], inputs: list[str]) -> None:
    """A block for each library, and then one table for all the files that are GPU code and nothing else."""
    loose: list[dict[str, Any]] = []

    def of_libraries() -> Iterator[dict[str, Any]]:
        for row in rows:
            if row["found_by"] == "file":
                loose.append(row)
            else:
                yield row
        if len(set(map(table.library_name, loose))) == 1:
            yield from loose
            loose.clear()

    has_blocks = table.write_table(of_libraries(), columns, heading=table.library_name, details=_source_lines)
    if loose and has_blocks:
        terminal.say()
    columns = [*(one for one in columns if one.field not in ("offset", "place")), Column("file", "path", elastic=True)]
    named = (row | {"path": table.short_library_name(row, inputs)} for row in loose)
    table.write_table(named, columns, details=_source_lines)


def run(args: argparse.Namespace) -> int:
    with common.open_inputs(args) as binary:
        rows = _rows(binary, args)
        if args.format == "table":
            columns = _BUILD_COLUMNS if args.build else _COLUMNS
            columns = [*columns, Column("sha256", "sha256")] if args.sha256 else columns
            _write_tables(map(_for_people, rows), columns, inventory_of(binary).titles())
        else:
            batches = map(formats.Batch, iter(lambda: list(islice(rows, 64)), []))
            fields = [*OBJECT_FIELDS, *_more_fields(args), "relocatable_copy"]
            chunks = (formats.encode(args.format, fields, batch) for batch in batches)
            formats.write_encoded(args.format, chunks, fields, lambda: binary.problems)
        if next(binary.objects(target=args.target, kind=args.kind), None) is None:
            common.explain_empty(binary, "matching objects")
        return common.finish(binary.problems)
