"""Tables for people. They stream in batches: the first sets the column widths, and later ones may widen them.

A batch is laid out a column at a time, which saves a second on a table of 150,000 rows.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from gpubin.cli import terminal
from gpubin.cli.abbreviate import abbreviated
from gpubin.io.units import format_size

Row = Mapping[str, Any]
_SAMPLE = 400
_NARROWEST = 16
# With less room than this, a name goes on a line of its own.
_NARROWEST_NAME = 28


class Column(NamedTuple):
    title: str
    field: str
    show: Callable[[Any], str] = str
    right: bool = False
    optional: bool = False
    """Left out when no row has a value for it."""
    elastic: bool = False
    """Gives way when the terminal is narrow. The last column always does."""
    distinct: bool = False
    """For a last column of long names: where they are cut, what differs between them is kept."""

    def cells(self, rows: Iterable[Row]) -> list[str]:
        field, show = self.field, self.show
        texts = ["-" if (value := row.get(field)) is None else show(value) for row in rows]
        return texts if "".join(texts).isprintable() else list(map(terminal.printable, texts))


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
    rows, room = iter(rows), terminal.width()
    shown: list[Column] = []
    widths: list[int] = []
    current, earlier = None, list[str]()
    started = False
    while sample := list(islice(rows, _SAMPLE)):
        # An optional column joins when its first value comes, and the titles are then printed again.
        needed = [each for each in columns if each in shown or _is_needed(each, sample)]
        cells = [each.cells(sample) for each in needed]
        if needed != shown:
            shown, widths, current = needed, _first_widths(needed, cells, room), None
        widths = [
            width if column.elastic and room is not None else max(width, _widest(texts))
            for column, texts, width in zip(shown, cells, widths, strict=True)
        ]
        below = False
        if room is not None and shown[-1].distinct:
            left = room - sum(widths[:-1]) - 2 * len(widths[:-1])
            below = left < min(_NARROWEST_NAME, widths[-1])
            names = abbreviated([*earlier, *cells[-1]], room - 4 if below else left)
            earlier, cells[-1] = cells[-1], [names[each] for each in cells[-1]]
        titled = [[column.title, *texts] for column, texts in zip(shown, cells, strict=True)]
        titles, *body = _lines(shown[:-1] if below else shown, titled, widths, room)
        lines: list[str] = []
        for row, line, last in zip(sample, body, cells[-1], strict=True):
            title = heading(row) if heading else ""
            if title != current:
                if title:
                    cut = terminal.cut(terminal.printable(title), room, keep_end=True)
                    lines += [*([""] if started else []), terminal.styled(cut, "bold")]
                lines.append(terminal.styled(titles, "dim"))
                current, started = title, True
            lines.append(line)
            extras = [*([f"    {last}"] if below else []), *(details(row) if details else ())]
            lines += [terminal.cut(terminal.printable(extra), room) for extra in extras]
        terminal.write("\n".join([*lines, ""]))


def _is_needed(column: Column, rows: Sequence[Row]) -> bool:
    return not column.optional or any(row.get(column.field) is not None for row in rows)


def _widest(texts: Sequence[str]) -> int:
    return max(map(len if all(map(str.isascii, texts)) else terminal.cells, texts))


def _first_widths(columns: Sequence[Column], cells: Sequence[Sequence[str]], room: int | None) -> list[int]:
    widths = [_widest([column.title, *texts]) for column, texts in zip(columns, cells, strict=True)]
    for index, column in enumerate(columns):
        if column.elastic and room is not None:
            widths[index] = max(
                min(widths[index], room - sum(widths) + widths[index] - 2 * len(widths) + 2), _NARROWEST
            )
    return widths


def _padded(texts: Sequence[str], width: int, *, right: bool) -> list[str]:
    justify = str.rjust if right else str.ljust
    return [justify(text, width if text.isascii() else width + len(text) - terminal.cells(text)) for text in texts]


def _lines(columns: Sequence[Column], cells: Sequence[list[str]], widths: list[int], room: int | None) -> list[str]:
    padded = []
    for index, (column, texts, width) in enumerate(zip(columns, cells, widths, strict=False), 1):
        if column.elastic and room is not None:
            texts = [terminal.cut(text, width, keep_end=column.field in ("file", "library", "path")) for text in texts]
        padded.append(_padded(texts, width, right=column.right) if column.right or index < len(columns) else texts)
    lines = ["  ".join(texts).rstrip() for texts in zip(*padded, strict=True)]
    # Numbers are never cut off: with the name on a line of its own, the terminal wraps what is still too wide.
    return lines if room is None or len(columns) < len(cells) else [terminal.cut(line, room) for line in lines]
