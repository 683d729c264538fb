"""Tables for people. They stream in batches: the first sets the column widths, and later ones may widen them.

A batch is laid out a column at a time, which saves a second on a table of 150,000 rows.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice, pairwise
from typing import Any, NamedTuple

from gpubin.cli.output import terminal
from gpubin.cli.output.formats import as_row
from gpubin.io.units import format_size
from gpubin.model import Location

Row = Mapping[str, Any]
_SAMPLE = 400
_NARROWEST = 16
# With less room than this, a name goes on a line of its own.
_NARROWEST_NAME = 28
_SCOPES = re.compile(r"(?:(?:\w+|\(anonymous namespace\))::)*")
_WORD = re.compile(r"\w*")
_SHORTEST_HEAD = 10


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
) -> None:
    """A column may be just a field's name. A new `heading` starts a block, and `details` go under their row."""
    rows, room = map(as_row, records), terminal.width()
    offered = [Column(column, column) if isinstance(column, str) else column for column in columns]
    shown, widths, earlier = list[Column](), list[int](), list[str]()
    current, started = None, False
    while sample := list(islice(rows, _SAMPLE)):
        # An optional column joins when its first value comes, and the titles are then printed again.
        has_values = {one for one in offered if one.optional and any(row.get(one.field) is not None for row in sample)}
        needed = [column for column in offered if not column.optional or column in shown or column in has_values]
        cells = [column.cells(sample) for column in needed]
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
            names = _abbreviated([*earlier, *cells[-1]], room - 4 if below else left)
            earlier, cells[-1] = cells[-1], [names[name] for name in cells[-1]]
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


def _widest(texts: Sequence[str]) -> int:
    return max(map(len if all(map(str.isascii, texts)) else terminal.cells, texts))


def _first_widths(columns: Sequence[Column], cells: Sequence[Sequence[str]], room: int | None) -> list[int]:
    widths = [_widest([column.title, *texts]) for column, texts in zip(columns, cells, strict=True)]
    for index, column in enumerate(columns):
        if column.elastic and room is not None:
            excess = max(sum(widths) + 2 * (len(widths) - 1) - room, 0)
            widths[index] = max(widths[index] - excess, _NARROWEST)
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


def _abbreviated(names: Iterable[str], room: int) -> dict[str, str]:
    """Each name in `room` cells. One that a plain cut would confuse with another shows the words that differ.

    Instances of one template often differ only far from their start.
    """
    shown = {name: terminal.cut(name, room) for name in names}
    uses = Counter(shown.values())
    for name, forks in _forks(sorted(name for name, cut in shown.items() if uses[cut] > 1)):
        shown[name] = terminal.cut(_around(name, forks, room), room)
    return shown


def _forks(ordered: list[str]) -> Iterator[tuple[str, list[int]]]:
    """Each name with the places at which any other one first differs from it."""
    shared = [len(os.path.commonprefix(pair)) for pair in pairwise(ordered)]  # noqa: RUF071 - not paths
    for at, name in enumerate(ordered):
        forks = set()
        for side in (shared[at:], shared[:at][::-1]):
            least = len(name) + 1
            for length in side:
                if length < least:
                    forks.add(least := length)
        yield name, sorted(forks)


def _around(name: str, forks: list[int], room: int) -> str:
    """The start of the unqualified name and the word at each fork, as fully as they fit."""
    scopes = _SCOPES.match(name)
    start = scopes.end() if scopes else 0
    forks = [fork for fork in forks if fork >= start] or forks
    # The last forks part a name from those most like it, so the first ones go when room runs out.
    choices = [(forks, reach) for reach in (24, 12, 6)] + [(forks[at:], 6) for at in range(1, len(forks))]
    for kept, reach in choices:
        words = [_word_at(name, fork, reach) for fork in kept]
        if len(_joined(name, [(start, start + _SHORTEST_HEAD), *words])) <= room:
            break
    spans = [(start, start + _SHORTEST_HEAD), *words]
    # What room is left goes to the kernel's own name, and then to what follows the last fork.
    for index, end in ((0, _word_at(name, start, room)[1] + 1), (-1, len(name))):
        while spans[index][1] < end:
            longer = spans.copy()
            longer[index] = (spans[index][0], spans[index][1] + 1)
            if len(_joined(name, longer)) > room:
                break
            spans = longer
    return _joined(name, spans)


def _word_at(name: str, at: int, reach: int) -> tuple[int, int]:
    before, after = _WORD.match(name[max(at - reach // 2, 0) : at][::-1]), _WORD.match(name, at, at + reach)
    return at - (before.end() if before else 0), max(after.end() if after else at, at + 1)


def _joined(name: str, spans: list[tuple[int, int]]) -> str:
    text, done = "", 0
    for start, end in [*sorted(spans), (len(name), len(name))]:
        if start - done > 3:
            text, done = text + "...", start
        text, done = text + name[done:end], max(done, end)
    return text
