"""Rows for programs: JSON, JSON Lines, CSV and Markdown."""

import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from gpubin.cli import terminal
from gpubin.inventory.objects import problem_row
from gpubin.model import Problem

SCHEMA_VERSION = 1
FORMATS = ("table", "json", "jsonl", "csv", "markdown")
_MARKUP = re.compile(r"[\\`*\[\]|~$@#!]|(?<![0-9A-Za-z])_|_(?![0-9A-Za-z])|(?<=www)\.|:(?=//)")
_encoder = msgspec.json.Encoder()
Encoded = bytes | bytearray


class Batch(NamedTuple):
    """Records, and fields that they all share, which then need encoding only once."""

    records: Sequence[Any]
    shared: Mapping[str, Any] = {}


def as_rows(batches: Iterable[Batch]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        for record in batch.records:
            yield {**batch.shared, **(record if isinstance(record, dict) else msgspec.structs.asdict(record))}


def field_names(record: type[msgspec.Struct]) -> list[str]:
    return list(record.__struct_fields__)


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
    rows = ([_csv_cell(row.get(field)) for field in fields] for row in as_rows([batch]))
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


def markdown_text(value: Any) -> str:
    escaped = _MARKUP.sub(lambda match: "\\" + match[0], _cell(value))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def markdown_row(cells: Iterable[Any]) -> str:
    return "| " + " | ".join(map(markdown_text, cells)) + " |\n"


def encode(form: str, fields: Sequence[str], batch: Batch) -> Encoded:
    """These rows alone, without what comes before, between or after batches."""
    if form == "jsonl":
        return _json_lines(batch)
    if form == "json":
        return _json_lines(batch)[:-1].replace(b"\n", b",\n")
    if form == "csv":
        return _csv_lines(batch, fields)
    return "".join(markdown_row(map(row.get, fields)) for row in as_rows([batch])).encode()


def write_encoded(
    form: str,
    chunks: Iterable[Encoded],
    fields: Sequence[str],
    problems: Callable[[], Sequence[Problem]],
    summary: object = None,
) -> None:
    if form == "json":
        _write_document(chunks, problems, summary)
        return
    if form == "csv":
        terminal.write((",".join(fields) + "\n").encode())
    elif form == "markdown":
        terminal.write((markdown_row(fields) + "|---" * len(fields) + "|\n").encode())
    for chunk in chunks:
        terminal.write(chunk)


def _write_document(chunks: Iterable[Encoded], problems: Callable[[], Sequence[Problem]], summary: object) -> None:
    extra = {} if summary is None else {"summary": summary}
    opening = _escaped(_encoder.encode({"schema_version": SCHEMA_VERSION, **extra}))[:-1] + b',"rows":['
    separator = b""
    for chunk in filter(None, chunks):
        terminal.write(opening + separator + b"\n" + chunk)
        opening, separator = b"", b","
    listed = _escaped(_encoder.encode([problem_row(problem) for problem in problems()]))
    terminal.write(opening + b'\n],"problems":' + listed + b"}\n")


def write_json(batches: Iterable[Batch], problems: Callable[[], Sequence[Problem]], summary: object) -> None:
    write_rows("json", batches, (), problems, summary)


def write_markdown(batches: Iterable[Batch], fields: Sequence[str]) -> None:
    write_rows("markdown", batches, fields)


def write_rows(
    form: str,
    batches: Iterable[Batch],
    fields: Sequence[str],
    problems: Callable[[], Sequence[Problem]] = tuple,
    summary: object = None,
) -> None:
    """Write any format but `table`. `problems` is called after the last row. Only `json` has room for `summary`."""
    write_encoded(form, (encode(form, fields, batch) for batch in batches), fields, problems, summary)
