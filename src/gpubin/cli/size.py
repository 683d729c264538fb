"""Show where the bytes go: on disk, decoded, and in the download. The rows add up to the input."""

import argparse

from msgspec import structs

from gpubin.analysis.size.size import GROUPINGS, Size, SizeRow, over_budget, size, summed
from gpubin.cli import common, formats, table, terminal
from gpubin.inventory.names import readable_name
from gpubin.io.units import format_size

EXAMPLES = ["gpubin size torch.whl --by template", "gpubin size dist/*.whl --max-download 400MiB"]
_SCREENFUL = 18


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_paths(parser)
    parser.add_argument("--by", choices=GROUPINGS, default="target", help="default: target")
    parser.add_argument(
        "--top",
        type=common.whole_number,
        metavar="N",
        help="N rows and a remainder; 0 for all (default: a screenful in a table, else all)",
    )
    parser.add_argument(
        "--max-download", type=common.byte_size, metavar="SIZE", help="exit 1 above this, such as 400MiB"
    )
    common.add_format(parser)
    common.add_reading(parser)


def run(args: argparse.Namespace) -> int:
    with common.open_inputs(args) as binary:
        result = size(binary, args.by)
    if args.format == "table":
        show(result, args.by, _SCREENFUL if args.top is None else args.top)
    else:
        batches, fields = [formats.Batch(_first(list(result.rows), args.top))], formats.field_names(SizeRow)
        formats.write_rows(args.format, batches, fields, lambda: result.problems, summary=result.total)
    for warning in result.warnings:
        terminal.note(f"warning: {warning}")
    excess = None if args.max_download is None else over_budget(result.total, args.max_download)
    if excess:
        terminal.note(excess)
    return common.finish(result.problems, failed=bool(excess))


def _first(rows: list[SizeRow], top: int | None) -> list[SizeRow]:
    return [*rows[:top], summed(f"({len(rows) - top:,} more)", rows[top:])] if top and len(rows) > top else rows


def show(result: Size, by: str, top: int) -> None:
    rows, total, download = list(result.rows), result.total, result.total.download_bytes
    if by == "duplicate":
        rows = [row for row in rows if row.count]
        total = summed(f"total, of {format_size(total.stored_bytes)} on disk", rows)
    rows = _first(rows, top)
    lines = [
        structs.asdict(row)
        | {
            "name": readable_name(row.name) if by in ("kernel", "duplicate") else row.name,
            "disk": ("~" if row.estimated else "") + format_size(row.stored_bytes),
            "download": ("~" if row.download_estimated else "") + format_size(row.download_bytes),
            "share": f"{row.download_bytes / max(download, 1):.1%}",
        }
        for row in [*rows, total]
    ]
    columns = [
        table.Column("on disk", "disk", right=True),
        table.size("decoded", "decoded_bytes"),
        table.Column("download", "download", right=True),
        table.Column("share", "share", right=True),
        table.number(
            {"duplicate": "extra copies", "kernel": "copies", "template": "kernels"}.get(by, "objects"),
            "count",
            optional=True,
        ),
        table.Column("target", "target", optional=True),
        table.Column(
            "wasted on" if by == "duplicate" else by, "name", distinct=by in ("kernel", "duplicate", "template")
        ),
    ]
    table.write_table(lines, columns)
    if any(row.estimated or row.download_estimated for row in rows):
        terminal.say("~ is an estimate. The share is of the download.", "dim")
