"""Say whether the code will load on a GPU, and with which driver. With no --gpu, show the common GPUs.

The verdict follows the vendors' published rules, and has not been compared with a driver. Loading is not working.
"""

import argparse
import os
from collections.abc import Sequence

from msgspec import structs

from gpubin.analysis.check.check import Check, by_gpu, check
from gpubin.analysis.check.verdicts import Verdict
from gpubin.cli import common, formats, table, terminal
from gpubin.io.units import counted

EXAMPLES = ["gpubin check torch.whl --gpu h100,rtx5090 --driver 550", "gpubin check .venv --gpu local"]
_STYLES = {"native": "green", "jit": "cyan", "partial": "yellow", "none": "red", "unknown": "yellow"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_paths(parser)
    parser.add_argument(
        "--gpu", action="append", metavar="G,G", help="such as h100, 9.0, mi300x, gfx90a:xnack- or local"
    )
    parser.add_argument("--driver", metavar="N", help="the NVIDIA driver, such as 535 or 535.104.05")
    parser.add_argument(
        "--require",
        choices=("native", "jit", "partial"),
        default="jit",
        help="the worst verdict that passes (default: jit)",
    )
    parser.add_argument("--ignore", action="append", metavar="GLOB", help="waive matching libraries or kernels")
    parser.add_argument("--verify", action="store_true", help="decode every image, so that damage anywhere shows")
    common.add_format(parser)
    common.add_reading(parser)


def run(args: argparse.Namespace) -> int:
    with common.open_inputs(args) as binary:
        result = check(
            binary, args.gpu, driver=args.driver, require=args.require, ignore=args.ignore, verify=args.verify
        )
        if args.format != "table":
            formats.write_rows(
                args.format, [formats.Batch(result.rows)], formats.field_names(Verdict), lambda: result.problems
            )
        elif args.gpu:
            _show(result, args)
        elif next(binary.objects(), None) or result.problems:
            _show_matrix(result.rows, args.paths)
        else:
            common.explain_empty(binary, "GPU code")
    if args.gpu and args.format == "table" and any(row.verdict == "partial" for row in result.failures):
        terminal.note("if the missing code is meant for other GPUs only, use --ignore GLOB or --require partial")
    if not result.rows:
        terminal.note("--ignore waived everything")
    if not args.gpu:
        return common.finish(result.problems)
    return common.finish(result.problems, failed=bool(result.failures)) or (0 if result.passed else common.INCOMPLETE)


def _library(row: Verdict, paths: Sequence[str]) -> str:
    return table.short_library_name(structs.asdict(row), paths)


def _show(result: Check, args: argparse.Namespace) -> None:
    for index, whole in enumerate(by_gpu(result.rows)):
        rows = [row for row in result.rows if (row.gpu, row.gpu_target) == (whole.gpu, whole.gpu_target)]
        title = whole.gpu if whole.gpu == whole.gpu_target else f"{whole.gpu} ({whole.gpu_target})"
        floor = f", needs driver {whole.min_driver} or newer" if whole.min_driver else ""
        if index:
            terminal.say()
        terminal.say(f"{title}: {whole.verdict}{floor}", _STYLES[whole.verdict])
        for row in sorted(rows, key=lambda row: row in result.failures or row.verdict == "unknown"):
            uses = f"  (uses {' '.join(row.uses)})" if row.uses else ""
            terminal.say_wrapped(_library(row, args.paths) + uses, f"  {row.verdict:<9}")
            if row.verdict == "native" and not row.searched:
                continue
            why = row.reason.replace(f"; {row.fix}", "")
            failed = row in result.failures or row.verdict != "jit"
            details = {"has": " ".join(row.has), "why": why, "fix": row.fix, "error": row.error and f'"{row.error}"'}
            for label, value in details.items() if failed and row.verdict != "native" else [("note", why)]:
                if value:
                    terminal.say_wrapped(value, f"{'':11}{label + ':':<7}")


def _show_matrix(rows: Sequence[Verdict], paths: Sequence[str]) -> None:
    lines = []
    for whole in by_gpu(rows):
        own = [row for row in rows if row.gpu == whole.gpu]
        remark = "uses " + " ".join(dict.fromkeys(target for row in own for target in row.uses))
        if whole.verdict == "none":
            remark = ""
        elif failing := [row for row in own if row.verdict not in ("native", "jit")]:
            names = ", ".join(f"{os.path.basename(_library(row, paths))} ({row.verdict})" for row in failing[:2])
            remark = names + (f" and {counted(len(failing) - 2, 'other')}" if len(failing) > 2 else "")
            if len(own) == 1:
                remark = failing[0].reason.split(": " if whole.verdict == "partial" else "; ")[0]
        lines.append(structs.asdict(whole) | {"remark": remark})
    columns = [table.Column("GPU", "gpu"), table.Column("target", "gpu_target"), table.Column("verdict", "verdict")]
    table.write_table(
        lines, [*columns, table.Column("driver", "min_driver", optional=True), table.Column("", "remark")]
    )
