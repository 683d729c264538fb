"""The answer of `size`, for people."""

from collections.abc import Sequence

from gpubin.analysis.size.size import Size, SizeRow, summed
from gpubin.cli.output import formats, table, terminal
from gpubin.cli.output.table import Column
from gpubin.inventory.names import readable_name
from gpubin.io.units import format_size

_COUNTED = {"duplicate": "extra copies", "kernel": "copies", "template": "kernels"}
"""What the rows count, in the groupings that go by the names of kernels."""


def first(rows: Sequence[SizeRow], top: int | None) -> Sequence[SizeRow]:
    return [*rows[:top], summed(f"({len(rows) - top:,} more)", rows[top:])] if top and len(rows) > top else rows


def show(result: Size, by: str, top: int) -> None:
    rows, total, download = list(result.rows), result.total, result.total.download_bytes
    if by == "duplicate":
        rows = [row for row in rows if row.count]
        total = summed(f"total, of {format_size(total.stored_bytes)} on disk", rows)
    rows = list(first(rows, top))
    lines = []
    for row in (*rows, total):
        name = readable_name(row.name) if by in ("kernel", "duplicate") else row.name
        line = {"name": name, "disk": "~" * row.estimated + format_size(row.stored_bytes)}
        line["download"] = "~" * row.download_estimated + format_size(row.download_bytes)
        lines.append(formats.as_row(row) | line | {"share": f"{row.download_bytes / max(download, 1):.1%}"})
    columns = [
        Column("on disk", "disk", right=True),
        table.size("decoded", "decoded_bytes"),
        Column("download", "download", right=True),
        Column("share", "share", right=True),
        table.number(_COUNTED.get(by, "objects"), "count", optional=True),
        Column("target", "target", optional=True),
        Column("wasted on" if by == "duplicate" else by, "name", distinct=by in _COUNTED),
    ]
    table.write_table(lines, columns)
    if any(row.estimated or row.download_estimated for row in rows):
        terminal.say("~ is an estimate. The share is of the download.", "dim")
