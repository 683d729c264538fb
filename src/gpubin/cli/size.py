"""Show where the bytes go: on disk, decoded, and in the download. The rows add up to the input."""

import argparse

from msgspec import structs

from gpubin.analysis.size.size import GROUPINGS, SizeRow, size, summed
from gpubin.cli import common, formats, table, terminal
from gpubin.inventory.names import demangle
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
    rows, total = list(result.rows), result.total
    if args.by == "duplicate" and args.format == "table":
        rows = [row for row in rows if row.count]
        total = summed(f"total, of {format_size(total.stored_bytes)} on disk", rows)
    top = _SCREENFUL if args.top is None and args.format == "table" else args.top
    if top and len(rows) > top:
        rows[top:] = [summed(f"({len(rows) - top:,} more)", rows[top:])]
    if args.format == "table":
        _show(rows, total, result.total.download_bytes, args.by)
    else:
        fields = formats.field_names(SizeRow)
        formats.write_rows(args.format, [formats.Batch(rows)], fields, lambda: result.problems, summary=result.total)
    for warning in result.warnings:
        terminal.note(f"warning: {warning}")
    download = result.total.download_bytes
    over = args.max_download is not None and download > args.max_download
    if over:
        about = "about " if result.total.download_estimated else ""
        excess = f"{format_size(download - args.max_download)} over the budget of {format_size(args.max_download)}"
        terminal.note(f"the download is {about}{format_size(download)}, which is {excess}")
    return common.finish(result.problems, failed=over)


def _show(rows: list[SizeRow], total: SizeRow, download: int, by: str) -> None:
    lines = [
        structs.asdict(row)
        | {
            "name": demangle(row.name).removeprefix("void ") if by in ("kernel", "duplicate") else row.name,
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
        table.Column("wasted on" if by == "duplicate" else by, "name"),
    ]
    table.write_table(lines, columns)
    if any(row.estimated or row.download_estimated for row in rows):
        terminal.say("~ is an estimate. The share is of the download.", "dim")
