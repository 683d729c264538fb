"""Tables for people. They stream in batches: the first sets the column widths, and later ones may widen them.

A batch is laid out a column at a time, which saves a second on a table of 150,000 rows.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, islice, repeat
from typing import Any, NamedTuple, TypeVar

from gpubin.cli.output import terminal
from gpubin.cli.output.formats import as_row
from gpubin.io.shortening import forks_of, joined, word_at
from gpubin.io.units import format_size
from gpubin.model import Location

T = TypeVar("T")
Row = Mapping[str, Any]
COPY_MARK = "(relocatable)"
COPY_LEGEND = f"{COPY_MARK} marks a copy from before the device link, which may change its figures."
_SAMPLE = 400
_NARROWEST = 16
# With less room than this, a name goes on a line of its own.
_NARROWEST_NAME = 28
_SCOPES = re.compile(r"(?:(?:\w+|\(anonymous namespace\))::)*")
_SHORTEST_HEAD = 10
_KEPT_CELLS = 1 << 12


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

    def cell(self, value: Any) -> str:
        return "-" if value is None else terminal.printable(self.show(value))


def number(title: str, field: str, *, optional: bool = False) -> Column:
    return Column(title, field, "{:,}".format, True, optional)


def size(title: str, field: str, *, optional: bool = False) -> Column:
    return Column(title, field, format_size, True, optional)


def library_name(record: Any) -> str:
    row = as_row(record)
    return Location(row["file"], row["member"]).path


def short_library_name(record: Any, inputs: Sequence[str]) -> str:
    """Without the input's own name, when there is only one input."""
    name = library_name(record)
    if len(inputs) == 1 and name.startswith((inputs[0] + "!", os.path.join(inputs[0], ""))):
        return name[len(inputs[0]) :].lstrip("!" + os.sep) or name
    return name


def write_table(
    records: Iterable[Any],
    columns: Sequence[Column | str],
    *,
    heading: Callable[[Row], str] | None = None,
    details: Callable[[Row], Iterable[str]] | None = None,
) -> bool:
    """A column may be just a field's name. A new `heading` starts a block, and `details` go under their row.

    Returns whether there were any rows.
    """
    rows: Sequence[Row] = ()
    table = Table([Column(column, column) if isinstance(column, str) else column for column in columns])
    for rows in samples(map(as_row, records)):
        values = {column.field: [row.get(column.field) for row in rows] for column in table.columns}
        table.write(values, map(heading, rows) if heading else repeat(""), map(details, rows) if details else None)
    return bool(rows)


def samples(rows: Iterable[T]) -> Iterator[list[T]]:
    """The batches that a table is written in."""
    remaining = iter(rows)
    return iter(lambda: list(islice(remaining, _SAMPLE)), [])


class Table:
    def __init__(self, columns: Sequence[Column], *, recurring: bool = False) -> None:
        """`recurring` values are hashable and come again and again, so their text is kept and not made each time."""
        self.columns, self._room = columns, terminal.width()
        self._cell = {one: lru_cache(_KEPT_CELLS)(one.cell) if recurring else one.cell for one in columns}
        self._shown, self._widths, self._earlier_names = list[Column](), list[int](), list[str]()
        self._heading: str | None = None
        self._started = False

    def write(
        self, values: Mapping[str, Sequence[Any]], headings: Iterable[str], details: Iterable[Iterable[str]] | None
    ) -> None:
        """One batch, as the values of each field. `headings` and `details` have an item for each row."""
        room, cells = self._room, self._cells(values)
        shown, widths, below = self._shown, self._widths, False
        if room is not None and shown[-1].distinct:
            left = room - sum(widths[:-1]) - 2 * len(widths[:-1])
            below = left < min(_NARROWEST_NAME, widths[-1])
            names = _abbreviated(cells[-1], self._earlier_names, room - 4 if below else left)
            self._earlier_names, cells[-1] = cells[-1], [names[name] for name in cells[-1]]
        titled = [[column.title, *texts] for column, texts in zip(shown, cells, strict=True)]
        titles, *body = _lines(shown[:-1] if below else shown, titled, widths, room)
        if below:
            body = self._with_details(body, ([f"    {name}"] for name in cells[-1]))
        if details is not None:
            body = self._with_details(body, details)
        lines: list[str] = []
        for line, heading in zip(body, headings, strict=False):
            if heading != self._heading:
                if heading:
                    cut = terminal.cut(terminal.printable(heading), room, keep_end=True)
                    lines += [*([""] if self._started else []), terminal.styled(cut, "bold")]
                lines.append(terminal.styled(titles, "dim"))
                self._heading, self._started = heading, True
            lines.append(line)
        terminal.write("\n".join([*lines, ""]))

    def _cells(self, values: Mapping[str, Sequence[Any]]) -> list[list[str]]:
        """Settles which columns are shown, and their widths."""
        # An optional column joins when its first value comes, and the titles are then printed again.
        empty = {field for field, own in values.items() if own[0] is None and own.count(None) == len(own)}
        needed = [one for one in self.columns if not one.optional or one in self._shown or one.field not in empty]
        cells = [list(map(self._cell[column], values[column.field])) for column in needed]
        if needed != self._shown:
            self._shown, self._widths, self._heading = needed, _first_widths(needed, cells, self._room), None
        self._widths = [
            width if column.elastic and self._room is not None else max(width, _widest(texts))
            for column, texts, width in zip(needed, cells, self._widths, strict=True)
        ]
        return cells

    def _with_details(self, lines: Iterable[str], details: Iterable[Iterable[str]]) -> list[str]:
        return [
            "\n".join([line, *(terminal.cut(terminal.printable(extra), self._room) for extra in extras)])
            for line, extras in zip(lines, details, strict=True)
        ]


def _widest(texts: Sequence[str]) -> int:
    return max(map(terminal.cells, set(texts)))


def _first_widths(columns: Sequence[Column], cells: Sequence[Sequence[str]], room: int | None) -> list[int]:
    widths = [_widest([column.title, *texts]) for column, texts in zip(columns, cells, strict=True)]
    for index, column in enumerate(columns):
        if column.elastic and room is not None:
            excess = max(sum(widths) + 2 * (len(widths) - 1) - room, 0)
            widths[index] = max(widths[index] - excess, _NARROWEST)
    return widths


def _padded(texts: Sequence[str], width: int, *, right: bool) -> list[str]:
    justify = str.rjust if right else str.ljust
    padded = {text: justify(text, width + len(text) - terminal.cells(text)) for text in set(texts)}
    return list(map(padded.__getitem__, texts))


def _lines(columns: Sequence[Column], cells: Sequence[list[str]], widths: list[int], room: int | None) -> list[str]:
    padded = []
    for index, (column, texts, width) in enumerate(zip(columns, cells, widths, strict=False), 1):
        if column.elastic and room is not None:
            texts = [terminal.cut(text, width, keep_end=column.field in ("file", "library", "path")) for text in texts]
        padded.append(_padded(texts, width, right=column.right) if column.right or index < len(columns) else texts)
    lines = list(map(str.rstrip, map("  ".join, zip(*padded, strict=True))))
    # Numbers are never cut off: with the name on a line of its own, the terminal wraps what is still too wide.
    return lines if room is None or len(columns) < len(cells) else [terminal.cut(line, room) for line in lines]


def _abbreviated(names: list[str], earlier: list[str], room: int) -> dict[str, str]:
    """Each name in `room` cells. One that a plain cut would confuse with another shows the words that differ.

    Instances of one template often differ only far from their start. The `earlier` ones have been shown already.
    """
    shown = {name: terminal.cut(name, room) for name in {*earlier, *names}}
    uses, wanted = Counter(shown.values()), set(names)
    for name, forks in forks_of(sorted(name for name, cut in shown.items() if uses[cut] > 1)):
        if name in wanted:
            shown[name] = terminal.cut(_around(name, tuple(forks), room), room)
    return shown


# Each target's image has the same names, among the same neighbours.
@lru_cache(_KEPT_CELLS)
def _around(name: str, forks: tuple[int, ...], room: int) -> str:
    """The start of the unqualified name and the word at each fork, as fully as they fit."""
    scopes = _SCOPES.match(name)
    start = scopes.end() if scopes else 0
    forks = tuple(fork for fork in forks if fork >= start) or forks
    # The last forks part a name from those most like it, so the first ones go when room runs out.
    fuller = ([word_at(name, fork, reach) for fork in forks] for reach in (24, 12))
    short = [word_at(name, fork, 6) for fork in forks]
    for words in chain(fuller, (short[at:] for at in range(len(short) or 1))):
        if len(joined(name, [(start, start + _SHORTEST_HEAD), *words])) <= room:
            break
    spans = [(start, start + _SHORTEST_HEAD), *words]
    # What room is left goes to the kernel's own name, and then to what follows the last fork.
    for index, end in ((0, word_at(name, start, room)[1] + 1), (-1, len(name))):
        while spans[index][1] < end:
            longer = spans.copy()
            longer[index] = (spans[index][0], spans[index][1] + 1)
            if len(joined(name, longer)) > room:
                break
            spans = longer
    return joined(name, spans)
