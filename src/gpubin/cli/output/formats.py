"""Rows for programs: JSON, JSON Lines, CSV and Markdown."""

import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from gpubin.cli.output import terminal
from gpubin.inventory.objects import problem_row
from gpubin.model import Problem

_SCHEMA_VERSION = 1
FORMATS = ("table", "json", "jsonl", "csv", "markdown")
_MARKUP = re.compile(r"[\\`*\[\]|~$@#!]|(?<![0-9A-Za-z])_|_(?![0-9A-Za-z])|(?<=www)\.|:(?=//)")
_encoder = msgspec.json.Encoder()
Encoded = bytes | bytearray


class Batch(NamedTuple):
    """Records, and fields that they all share, which then need encoding only once."""

    records: Sequence[Any]
    shared: Mapping[str, Any] = {}

    def cells(self, fields: Sequence[str]) -> Iterator[Iterator[Any]]:
        return (map({**self.shared, **as_row(record)}.get, fields) for record in self.records)


def as_row(record: Any) -> dict[str, Any]:
    return record if isinstance(record, dict) else msgspec.structs.asdict(record)


def without(record: Any, *fields: str) -> dict[str, Any]:
    """The other public fields."""
    return {field: value for field, value in as_row(record).items() if field not in fields and field[0] != "_"}


def _escaped(data: Encoded) -> Encoded:
    """JSON allows some characters raw that a terminal would act on."""
    if data.isascii() and b"\x7f" not in data:
        return data
    lines = data.decode().split("\n")
    return "\n".join(terminal.UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", line) for line in lines).encode()


def _json_lines(batch: Batch) -> Encoded:
    if not batch.shared:
        return _escaped(_encoder.encode_lines(batch.records))
    opening = _encoder.encode(batch.shared)[:-1]
    lines = bytearray()
    for record in batch.records:
        lines += opening
        brace = len(lines)
        _encoder.encode_into(record, lines, brace)
        lines[brace] = 44  # The record's opening brace becomes the comma after the shared fields.
        lines.append(10)
    return _escaped(lines)


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return terminal.printable(value)
    return str(value) if type(value) is int else terminal.printable(_encoder.encode(value).decode())


def _csv_cell(value: Any) -> str:
    cell = _cell(value)
    # A spreadsheet would run text that starts like a formula.
    return "'" + cell if isinstance(value, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _csv_lines(batch: Batch, fields: Sequence[str]) -> bytes:
    import csv

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_csv_cell, row) for row in batch.cells(fields))
    return text.getvalue().encode()


def markdown_text(value: Any) -> str:
    escaped = _MARKUP.sub(lambda match: "\\" + match[0], _cell(value))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _markdown_row(cells: Iterable[Any]) -> str:
    return "| " + " | ".join(map(markdown_text, cells)) + " |\n"


def encode(form: str, fields: Sequence[str], batch: Batch) -> Encoded:
    """These rows alone, without what comes before, between or after batches."""
    if form == "jsonl":
        return _json_lines(batch)
    if form == "json":
        return _json_lines(batch)[:-1].replace(b"\n", b",\n")
    if form == "csv":
        return _csv_lines(batch, fields)
    return "".join(map(_markdown_row, batch.cells(fields))).encode()


def write_encoded(
    form: str,
    chunks: Iterable[Encoded],
    fields: Sequence[str],
    problems: Callable[[], Sequence[Problem]],
    summary: object = None,
) -> None:
    """`problems` is called after the last row."""
    if form == "json":
        extra = {} if summary is None else {"summary": summary}
        opening = _escaped(_encoder.encode({"schema_version": _SCHEMA_VERSION, **extra}))[:-1] + b',"rows":['
        separator = b""
        for chunk in filter(None, chunks):
            terminal.write(opening + separator + b"\n" + chunk)
            opening, separator = b"", b","
        listed = _escaped(_encoder.encode([problem_row(problem) for problem in problems()]))
        return terminal.write(opening + b'\n],"problems":' + listed + b"}\n")
    if form == "csv":
        terminal.write((",".join(fields) + "\n").encode())
    elif form == "markdown":
        terminal.write((_markdown_row(fields) + "|---" * len(fields) + "|\n").encode())
    for chunk in chunks:
        terminal.write(chunk)


def write_rows(
    form: str,
    records: Sequence[Any],
    fields: type[msgspec.Struct] | Sequence[str],
    problems: Sequence[Problem] = (),
    summary: object = None,
) -> None:
    """Write any format but `table`. Only `json` has room for `problems` and `summary`."""
    names = fields.__struct_fields__ if isinstance(fields, type) else fields
    write_encoded(form, [encode(form, names, Batch(records))], names, lambda: problems, summary)
