"""Show what changed between two builds, the worst regressions first. Either side may be a snapshot."""

import argparse
import posixpath
from collections.abc import Iterator, Sequence
from typing import Any

from gpubin.analysis.diff.diff import Change, Diff, diff
from gpubin.cli import common, formats, table, terminal
from gpubin.inventory.names import demangle
from gpubin.inventory.select import target_order
from gpubin.io.units import counted, format_size

EXAMPLES = ["gpubin diff old.whl new.whl", "gpubin diff gpu-baseline.json new.whl --fail-on lost-gpu,spills,size:+2%"]
_SCREENFUL = 12
_INCOMPLETE = "a side could not be read in full, so nothing is reported as missing from it"
_FIELD_NAMES = {
    "dynamic_stack": "unbounded stack",
    "stack_bytes": "stack",
    "spills": "spills",
    "registers": "registers",
    "accumulator_registers": "AGPRs",
    "shared_bytes": "shared",
    "code_bytes": "code",
    "scalar_registers": "SGPRs",
    "param_bytes": "parameters",
    "max_threads": "max threads",
    "required_threads": "block",
    "cluster_size": "cluster",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help="a library, wheel, folder or snapshot")
    parser.add_argument("new", metavar="NEW")
    parser.add_argument(
        "--fail-on",
        action="append",
        metavar="RULE,RULE",
        help="exit 1 on: lost-gpu, driver, stack, spills, registers, shared, size, size:+2%%, size:+5MB",
    )
    parser.add_argument(
        "--top",
        type=common.whole_number,
        default=_SCREENFUL,
        metavar="N",
        help="kernels in a table or Markdown; 0 for all",
    )
    common.add_format(parser)
    common.add_reading(parser)


def run(args: argparse.Namespace) -> int:
    with common.open_inputs(args, [args.old]) as old, common.open_inputs(args, [args.new]) as new:
        result = diff(old, new, fail_on=args.fail_on)
    if args.format in ("table", "markdown"):
        kernels = [row for row in result.rows if row.change.startswith("kernel-")]
        # Whatever failed the run must be on the screen.
        kernels.sort(key=lambda row: not set(row.regressions) & set(result.failed))
        several = len({row.library for row in result.rows if row.library}) > 1
        shown = [_kernel_line(row, with_library=several) for row in kernels[: args.top or None]]
        more = (
            f"and {counted(len(kernels) - len(shown), 'more kernel')} (--top 0 shows all)"
            if len(shown) < len(kernels)
            else ""
        )
        (_show if args.format == "table" else _show_markdown)(list(_headlines(result)), shown, more)
    else:
        batches, fields = [formats.Batch(result.rows)], formats.field_names(Change)
        formats.write_rows(
            args.format,
            batches,
            fields,
            lambda: result.problems,
            summary={"kernels": result.kernels, "failed": result.failed},
        )
        if result.problems:
            terminal.note(_INCOMPLETE)
    if result.failed:
        terminal.note(f"failed: {', '.join(result.failed)}")
    return common.finish(result.problems, failed=bool(result.failed))


def _listed(names: Sequence[Any], most: int = 12) -> str:
    unique = list(dict.fromkeys(map(str, names)))
    return ", ".join(unique[:most]) + (f" and {len(unique) - most:,} more" if len(unique) > most else "")


def _headlines(result: Diff) -> Iterator[tuple[str, str]]:
    def rows(change: str) -> list[Change]:
        return [row for row in result.rows if row.change == change]

    def clauses(**named: Sequence[Any]) -> str:
        return "; ".join(f"{word} {_listed(names)}" for word, names in named.items() if names)

    # A pull-request comment is standard output alone, where "unchanged" would otherwise stand unqualified.
    if result.problems:
        yield "Warning", _INCOMPLETE
    sizes = [
        f"{'download' if row.name == 'download_bytes' else 'on disk'} {format_size(row.old)} -> {format_size(row.new)} "
        f"({'+' if row.new > row.old else ''}{format_size(row.new - row.old)}, "
        f"{row.new / max(row.old, 1) - 1:+.1%})"
        for row in rows("size-changed")
    ]
    yield "Size", "; ".join(sizes) or "unchanged"
    if libraries := clauses(
        added=[row.name for row in rows("library-added")], removed=[row.name for row in rows("library-removed")]
    ):
        yield "Libraries", libraries
    added, removed = (
        sorted((row.target for row in rows(f"target-{word}")), key=target_order) for word in ("added", "removed")
    )
    yield "Targets", clauses(added=added, removed=removed) or "unchanged"
    lost, gained, changed = (list(map(_gpu_move, rows(f"gpu-{word}"))) for word in ("lost", "gained", "changed"))
    yield "GPUs", clauses(lost=lost, gained=gained, changed=changed) or "unchanged"
    floors = [f"{_value(row.old)} -> {_value(row.new)} on {row.name}" for row in rows("driver-changed")]
    versions = dict.fromkeys(f"PTX version {row.old} -> {row.new}" for row in rows("ptx-version-changed"))
    yield "Driver", "; ".join([*(floors or ["floor unchanged"]), *versions])
    scope = " on the targets in both" if added or removed else ""
    yield "Kernels", ", ".join(f"{count:,} {word}" for word, count in result.kernels.items()) + scope
    if result.failed:
        yield "Failed", ", ".join(result.failed)


def _gpu_move(row: Change) -> str:
    """A library is named where the verdict of the whole hides what happened to it."""
    where = f" in {posixpath.basename(row.library)}" if row.library else ""
    return f"{row.name} ({row.target}: {row.old} -> {row.new}{where})"


def _kernel_line(row: Change, *, with_library: bool) -> dict[str, Any]:
    if row.change == "kernel-changed":
        moves = [
            f"{title} {_value(row.old[field])} -> {_value(row.new[field])}"
            for field, title in _FIELD_NAMES.items()
            if field in row.new
        ]
        what = ", ".join(moves[:2]) + (", ..." if len(moves) > 2 else "") or "different code"
    else:
        costs = [
            f"{_FIELD_NAMES[field]} {row.new[field]:,}"
            for field in ("stack_bytes", "spills")
            if (row.new or {}).get(field)
        ]
        what = ", ".join([row.change.removeprefix("kernel-"), *costs])
    line = {"target": row.target, "change": what, "kernel": demangle(row.name or "").removeprefix("void ")}
    return {"library": posixpath.basename(row.library or "")} | line if with_library else line


def _value(value: Any) -> str:
    if value is None:
        return "unknown"
    return ("no", "yes")[value] if isinstance(value, bool) else f"{value:,}" if isinstance(value, int) else str(value)


def _show(headlines: list[tuple[str, str]], kernels: list[dict[str, Any]], more: str) -> None:
    for label, text in headlines:
        terminal.say_wrapped(text, f"{label:<11}", "red" if label == "Failed" else None)
    if kernels:
        terminal.say()
        table.write_table(kernels, [table.Column(field, field) for field in kernels[0]])
    if more:
        terminal.say(more)


def _show_markdown(headlines: list[tuple[str, str]], kernels: list[dict[str, Any]], more: str) -> None:
    lines = [f"- **{label}:** {formats.markdown_text(text.replace('->', '→'))}\n" for label, text in headlines]
    terminal.write("".join(["### GPU code changes\n\n", *lines]).encode())
    if kernels:
        terminal.write(b"\n")
        # A comment has a size limit, and one C++ name can take a good part of it.
        rows = [
            row | {"change": row["change"].replace("->", "→"), "kernel": terminal.cut(row["kernel"], 120)}
            for row in kernels
        ]
        formats.write_markdown([formats.Batch(rows)], list(kernels[0]))
    if more:
        terminal.write(f"\n{more}\n")
