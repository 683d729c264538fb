"""Judge a release by [tool.gpubin] in pyproject.toml, or by gpubin.toml: will it load, does it fit, did it regress?

The keys are paths, gpus, driver, cuda, rocm, require, strict, verify, expect, ignore, max-download, baseline and
fail-on. Each wheel is read once, and judged on its own.
"""

import argparse
import re
from collections.abc import Hashable, Iterator
from itertools import groupby
from operator import attrgetter

from gpubin.analysis.check.result import Check, beyond_rows
from gpubin.analysis.diff.diff import Diff
from gpubin.analysis.diff.worse import what_got_worse
from gpubin.analysis.gate.gate import Gate, GateRow, gate
from gpubin.analysis.size.size import Size
from gpubin.cli import common
from gpubin.cli.output import changes, formats, github, sizes, stories, terminal
from gpubin.errors import GpubinError
from gpubin.io.units import counted
from gpubin.iterables import grouped

EXAMPLES = ["gpubin gate --init", "gpubin gate", "gpubin gate --update", "gpubin gate wheelhouse/*.whl --format github"]
_STATUS = {"pass": common.DONE, "fail": common.NO, "unknown": common.INCOMPLETE}
_STYLES = {"pass": "green", "fail": "red", "unknown": "yellow"}
_ROWS_SHOWN, _LONGEST_NAME = 5, 60
_FIELDS = ("file", "test", "verdict", "reason")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", metavar="PATH", help="what to judge, instead of the key `paths`")
    parser.add_argument("--config", metavar="FILE", help="default: the nearest gpubin.toml or pyproject.toml")
    parser.add_argument("--init", action="store_true", help="write first settings and a baseline from this build")
    parser.add_argument("--update", action="store_true", help="write the baseline from this build")
    common.add_force(parser)
    parser.add_argument("--all", action="store_true", help="explain every test in full, also those that pass")
    common.add_cache(parser)
    common.add_format_and_reading(parser, ("table", "github", "markdown", "json"))


def run(args: argparse.Namespace) -> int:
    try:
        options = common.flags(args, "config", "init", "update", "force")
        result = gate(
            common.inputs(args.paths), **options, cache=not args.no_cache, **common.reading_with_progress(args)
        )
    except GpubinError as error:
        if args.format == "github":
            _tell_github_of(error)
        raise
    if args.format == "json":
        _write_json(result)
    elif args.format == "markdown":
        _write_markdown(result, args.all)
    elif args.format == "github":
        _tell_github(result, args.all)
    else:
        _show(result, args.all)
    # The runner obeys commands on standard error too, and its log has the first problem of each input already.
    if args.format != "github":
        common.finish(result.problems)
    return _STATUS[result.verdict]


def _headline(result: Gate) -> str:
    def tests(verdict: str) -> str:
        return ", ".join(dict.fromkeys(row.test for row in result.rows if row.verdict == verdict))

    failed, unknown = tests("fail"), tests("unknown")
    is_worse = any(isinstance(row.detail, Diff) and any(what_got_worse(row.detail.rows)) for row in result.rows)
    if failed:
        text = f"Gate failed: {failed}" + (f"; cannot judge: {unknown}" if unknown else "")
    else:
        text = f"Gate cannot judge: {unknown}" if unknown else "Gate passed"
    if len(files := {row.file for row in result.rows}) > 1:
        troubled = {row.file for row in result.rows if row.verdict != "pass"}
        text += f", in {len(troubled)} of {len(files)} inputs" if troubled else f" on {len(files)} inputs"
    text += ", though some things got worse" * (is_worse and result.passed and not result.updated)
    return text + (f", with {counted(len(result.warnings), 'warning')}" if result.warnings else "")


def _explained(result: Gate, everything: bool) -> Iterator[tuple[GateRow, list[str]]]:
    """Wheels for several Pythons fail alike, so each explanation comes once, with the files that it is for."""
    detailed = (row for row in result.rows if row.detail is not None and (everything or row.verdict != "pass"))
    untold = (row for row in detailed if row.test != "expect" or row.verdict == "fail")
    alike = grouped(untold, lambda row: (row.test, row.file if everything else _cause(row)))
    return ((rows[0], [row.file for row in rows]) for rows in alike.values())


def _cause(row: GateRow) -> Hashable:
    detail = row.detail
    if isinstance(detail, Diff):
        culprits = (change for change in detail.rows if change.regressions or change.undecided)
        return detail.failed, detail.undecided, frozenset(map(attrgetter("change", "target", "name"), culprits))
    if isinstance(detail, Check) and row.test == "expect":
        return frozenset(unmet.reason for unmet in detail.unmet)
    if isinstance(detail, Check):
        return frozenset(
            [
                *((judged.gpu, judged.reason) for judged in detail.rows),
                *beyond_rows(detail),
            ]
        )
    return None


def _explain(row: GateRow, everything: bool) -> None:
    """As the command behind the test would."""
    detail = row.detail
    if isinstance(detail, Diff):
        changes.show(detail, "table", 0 if everything else _ROWS_SHOWN, "--all", None if everything else _LONGEST_NAME)
        if row.verdict != "pass" and not detail.problems:
            terminal.say("To accept this build, run `gpubin gate --update` and commit the baseline.", "dim")
    elif isinstance(detail, Size):
        sizes.show(detail, "target", 0 if everything else _ROWS_SHOWN)
    elif isinstance(detail, Check) and row.test == "expect":
        stories.list_unmet(detail.unmet, [row.file], everything)
    elif detail is not None:
        stories.show(detail, [row.file], expected=None, everything=everything)


def _title(row: GateRow, files: list[str]) -> str:
    return f"{row.test}: {files[0]}" + (f", and likewise {counted(len(files) - 1, 'other')}" if files[1:] else "")


def _show(result: Gate, everything: bool) -> None:
    terminal.say_wrapped(_headline(result), style=_STYLES[result.verdict])
    for file, rows in groupby(result.rows, lambda row: row.file):
        terminal.say_heading(file)
        for row in rows:
            style = None if row.verdict == "pass" else _STYLES[row.verdict]
            terminal.say_wrapped(row.reason, f"  {row.verdict:<9}{row.test:<10}", style)
    if result.started:
        terminal.say_heading(f"Wrote to {result.config}")
        for line in result.started.splitlines():
            terminal.say(f"  {line}")
        terminal.say()
        terminal.say_wrapped(f"Commit {result.config} and {result.updated}, and run `gpubin gate` after each build.")
    if result.warnings:
        terminal.say()
    for warning in result.warnings:
        terminal.say_wrapped(warning, "Warning: ", "yellow")
    for row, files in _explained(result, everything):
        terminal.say_heading(f"== {_title(row, files)}")
        _explain(row, everything)


def _fenced(text: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{text}{fence}\n"


def _write_markdown(result: Gate, everything: bool) -> None:
    terminal.write(f"### {formats.markdown_text(_headline(result))}\n\n".encode())
    formats.write_rows("markdown", result.rows, _FIELDS)
    for warning in result.warnings:
        terminal.write(f"\n**Warning:** {formats.markdown_text(warning)}\n".encode())
    for row, files in _explained(result, everything):
        title = formats.markdown_text(_title(row, files))
        terminal.write(f"\n#### {title}\n\n{_fenced(terminal.captured(_explain, row, everything))}".encode())


def _write_json(result: Gate) -> None:
    # A problem has other fields in JSON than its record has, and is listed once for the whole.
    details = (row.detail and formats.without(row.detail, "problems") for row in result.rows)
    rows = [formats.as_row(row) | {"detail": detail} for row, detail in zip(result.rows, details, strict=True)]
    summary = {name: getattr(result, name) for name in ("verdict", "warnings", "config", "updated", "started")}
    formats.write_rows("json", rows, GateRow, result.problems, summary)


def _tell_github(result: Gate, everything: bool) -> None:
    github.log(terminal.captured(_show, result, everything))
    for row in (row for row in result.rows if row.verdict != "pass"):
        title = f"gpubin gate: {row.test} failed" if row.verdict == "fail" else f"gpubin gate: cannot judge {row.test}"
        lines = [f"{row.file}: {row.reason}", *terminal.captured(_explain, row, False).splitlines()]
        github.annotate("error", title, lines, result.config)
    for warning in result.warnings:
        github.annotate("warning", "gpubin gate", [warning], result.config)
    github.add_to_summary(terminal.captured(_write_markdown, result, everything))


def _tell_github_of(error: GpubinError) -> None:
    lines = [str(error), *getattr(error, "__notes__", ())]
    github.annotate("error", "gpubin gate: cannot run", lines)
    github.add_to_summary("### Gate cannot run\n\n" + "".join(f"- {formats.markdown_text(line)}\n" for line in lines))
