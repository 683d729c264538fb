"""The answer of `size`, for people."""

import os
from collections.abc import Sequence

from gpubin.analysis.size.rows import PackageRow, SizeRow, summed
from gpubin.analysis.size.size import Size
from gpubin.cli.output import formats, table, terminal
from gpubin.cli.output.table import Column
from gpubin.inventory.names import readable_name
from gpubin.io.units import format_size
from gpubin.iterables import grouped

_COUNTED = {"duplicate": "extra copies", "kernel": "copies", "template": "kernels"}
"""What the rows count, in the groupings that go by the names of kernels."""


def first(rows: Sequence[SizeRow], top: int | None) -> Sequence[SizeRow]:
    if not top or len(rows) <= top:
        return rows
    return [*rows[:top], summed(f"({len(rows) - top:,} more)", rows[top:], type(rows[0]))]


def show(result: Size, by: str, top: int) -> None:
    rows, total, download = list(result.rows), result.total, result.total.download_bytes
    if by == "duplicate":
        rows = [row for row in rows if row.count]
        total = summed(f"total, of {format_size(total.stored_bytes)} on disk", rows, SizeRow)
    rows = list(first(rows, top))
    if isinstance(total, PackageRow):
        return _show_packages([row for row in (*rows, total) if isinstance(row, PackageRow)])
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


def _show_packages(rows: list[PackageRow]) -> None:
    """The last is the total. With GPUs named, the download gives up its room to the split."""
    is_split = rows[-1].needed_bytes is not None
    rows = [row for row in rows if row.stored_bytes or not is_split or row is rows[-1]]
    names, lines = _titles(rows), []
    for row, name in zip(rows, names, strict=True):
        download = "~" * row.download_estimated + format_size(row.download_bytes)
        sizes = {field: value or None for field, value in formats.as_row(row).items()}
        lines.append(sizes | {"name": name, "download": download})
    words = ("needed", "removable", "unremovable", "host") if is_split else ("gpu", "host")
    columns = [table.size("on disk", "stored_bytes")]
    columns += [table.size("GPU code" if word == "gpu" else word, f"{word}_bytes") for word in words]
    columns += [] if is_split else [Column("download", "download", right=True)]
    table.write_table(lines, [*columns, Column("package", "name", distinct=names != [row.name for row in rows])])
    if is_split:
        terminal.say("These GPUs use the needed code. `gpubin prune --for` drops the removable.", "dim")
    elif any(row.download_estimated for row in rows):
        terminal.say("~ is an estimate.", "dim")


def _titles(rows: list[PackageRow]) -> list[str]:
    """A version or a place is added only where it tells two packages apart."""
    alike = grouped(rows, lambda row: row.name)

    def title(row: PackageRow) -> str:
        others = [other for other in alike[row.name] if other is not row]
        if not others or all(other.version != row.version for other in others):
            return f"{row.name} {row.version}" if others and row.version else row.name
        file = os.path.basename(row.place or "")
        if file.endswith(".whl") and not any(os.path.basename(other.place or "") == file for other in others):
            return file
        return f"{row.name} in {row.place}"

    return list(map(title, rows))
