"""Tables for people. They stream: the first rows set the column widths."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from gpubin.cli import terminal
from gpubin.io.units import format_size

Row = Mapping[str, Any]
_SAMPLE = 400
_NARROWEST = 16


class Column(NamedTuple):
    title: str
    field: str
    show: Callable[[Any], str] = str
    right: bool = False
    optional: bool = False
    """Left out when no row has a value for it."""
    elastic: bool = False
    """Gives way when the terminal is narrow. The last column always does."""

    def cell(self, row: Row) -> str:
        value = row.get(self.field)
        return "-" if value is None else terminal.printable(self.show(value))


def number(title: str, field: str, *, optional: bool = False) -> Column:
    return Column(title, field, "{:,}".format, True, optional)


def size(title: str, field: str, *, optional: bool = False) -> Column:
    return Column(title, field, format_size, True, optional)


def library_name(row: Row) -> str:
    return str(row["file"] if row.get("member") is None else f"{row['file']}!{row['member']}")


def short_library_name(row: Row, inputs: Sequence[str]) -> str:
    """Without the input's own name, when there is only one input."""
    name = library_name(row)
    if len(inputs) == 1 and name.startswith((inputs[0] + "!", os.path.join(inputs[0], ""))):
        return name[len(inputs[0]) :].lstrip("!" + os.sep) or name
    return name


def write_table(
    rows: Iterable[Row],
    columns: Sequence[Column],
    *,
    heading: Callable[[Row], str] | None = None,
    details: Callable[[Row], Iterable[str]] | None = None,
) -> None:
    """`heading` starts a new block whenever its result changes. `details` gives lines to print under a row."""
    rows = iter(rows)
    sample = list(islice(rows, _SAMPLE))
    if not sample:
        return
    if len(sample) < _SAMPLE:
        # Only now is it certain that no later row has a value.
        columns = [each for each in columns if not each.optional or any(r.get(each.field) is not None for r in sample)]
    widths = [max(len(each.title), *(terminal.cells(each.cell(row)) for row in sample)) for each in columns]
    room = terminal.width()
    for index, column in enumerate(columns):
        if column.elastic and room is not None:
            widths[index] = max(
                min(widths[index], room - sum(widths) + widths[index] - 2 * len(widths) + 2), _NARROWEST
            )

    def line(cells: Iterable[str]) -> str:
        padded = []
        for index, (column, cell) in enumerate(zip(columns, cells, strict=True)):
            if column.elastic and room is not None:
                cell = terminal.cut(cell, widths[index], keep_end=column.field in ("file", "library", "path"))
            length = terminal.cells(cell)
            widths[index] = max(widths[index], length)
            gap = " " * (widths[index] - length) if column.right or index + 1 < len(columns) else ""
            padded.append(gap + cell if column.right else cell + gap)
        return terminal.cut("  ".join(padded).rstrip(), room)

    lines: list[str] = []
    current = None
    for row in chain(sample, rows):
        title = heading(row) if heading else ""
        if title != current:
            if title:
                shown = terminal.cut(terminal.printable(title), room, keep_end=True)
                lines += [*([] if current is None else [""]), terminal.styled(shown, "bold")]
            lines.append(terminal.styled(line(each.title for each in columns), "dim"))
            current = title
        lines.append(line(each.cell(row) for each in columns))
        lines += [terminal.cut(terminal.printable(extra), room) for extra in (details(row) if details else ())]
        if len(lines) >= 200:
            terminal.write("\n".join([*lines, ""]))
            lines.clear()
    terminal.write("\n".join([*lines, ""]))
