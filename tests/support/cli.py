"""Runs the gpubin command inside the test process."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

from gpubin.cli.main import main
from tests.support import ROOT

SAMPLES = ROOT / "tests/samples"


class Result(NamedTuple):
    code: int
    out: str
    err: str


def run(*args):
    """Run `gpubin ARGS`. Output that is not valid UTF-8 fails the test."""
    out, err = (io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True) for _ in range(2))
    err.reconfigure(errors="backslashreplace")  # as the interpreter sets up standard error
    with redirect_stdout(out), redirect_stderr(err):
        try:
            code = main([str(arg) for arg in args])
        except SystemExit as stop:
            code = stop.code or 0
    return Result(code, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())


def rows(*args):
    """The rows of a command that must succeed."""
    result = run(*args, "--format", "jsonl")
    assert result.code == 0, result.err
    return [json.loads(line) for line in result.out.split("\n") if line]


def report(*args):
    """The exit code, rows and problems of a command that may meet problems."""
    result = run(*args, "--format", "json")
    assert result.out, result.err
    document = json.loads(result.out)
    return result.code, document["rows"], document["problems"]


def pick(records, *fields):
    """One field of each row as a list, or several as a list of tuples."""
    return [row[fields[0]] if len(fields) == 1 else tuple(row[field] for field in fields) for row in records]


def save(folder, data, name="input.bin"):
    """Write `data` under `folder` and return its path."""
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path
