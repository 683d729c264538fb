"""Show what changed between two builds, the worst regressions first. Either side may be a snapshot."""

import argparse

from gpubin.analysis.diff.diff import RULES, Change, Diff, diff
from gpubin.analysis.kernel.asmdiff import asm_diffs, refuse_snapshot
from gpubin.cli import common
from gpubin.cli.output import changes, formats, terminal
from gpubin.errors import UsageError
from gpubin.inventory.binary import Binary, inventory_of
from gpubin.inventory.select import target_order

EXAMPLES = ["gpubin diff old.whl new.whl", "gpubin diff gpu-baseline.json new.whl --fail-on lost-gpu,spills,size:+2%"]
_SCREENFUL = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("old", metavar="OLD", help="a library, wheel, folder or snapshot")
    add("new", metavar="NEW")
    add("--fail-on", action="append", metavar="RULE,RULE", help=f"exit 1 on: {', '.join(RULES)}, size:+2%%, size:+5MB")
    add("--name", action="append", metavar="GLOB", help="compare only the kernels that match")
    common.add_target(parser)
    common.add_loaded(parser, or_copies=False)
    add("--asm", action="store_true", help="with --name: the instructions that changed (default: on one target)")
    meaning = "kernels in a table or Markdown; 0 for all"
    add("--top", type=common.whole_number, default=_SCREENFUL, metavar="N", help=meaning)
    common.add_format_and_reading(parser)


def run(args: argparse.Namespace) -> int:
    if args.old == args.new == "-":
        raise UsageError("standard input can be only one of OLD and NEW")
    with common.open_inputs(args, [args.old]) as old, common.open_inputs(args, [args.new]) as new:
        if args.asm:
            _check_asm(args, old, new)
        result = diff(old, new, **common.flags(args, "fail_on", "name", "target", "gpu"))
        problems = list(result.problems)
        if args.format in ("table", "markdown"):
            changes.show(result, args.format, args.top, "--top 0", by_gpu=bool(args.gpu))
        else:
            summary = {"kernels": result.kernels, "failed": result.failed, "undecided": result.undecided}
            formats.write_rows(args.format, result.rows, Change, problems, summary)
            if problems:
                terminal.note(changes.INCOMPLETE)
        if args.asm:
            # What cannot be disassembled is added to the problems of its side.
            _show_asm(args, old, new, result)
            problems = list(dict.fromkeys([*problems, *old.problems, *new.problems]))
    if result.failed:
        terminal.note(f"failed: {', '.join(result.failed)}")
    if result.undecided:
        terminal.note(f"cannot judge {', '.join(result.undecided)}: {changes.UNDECIDED}")
    return common.finish(problems, failed=bool(result.failed), undecided=bool(result.undecided))


def _show_asm(args: argparse.Namespace, old: Binary, new: Binary, result: Diff) -> None:
    """A kernel that changed has usually changed on every target, so by default only the worst one is shown."""
    changed = [row for row in result.rows if row.change == "kernel-changed" and not (args.target or args.gpu)]
    # Where nothing is worse, machine code comes before PTX.
    changed.sort(key=lambda row: () if row.regressions else target_order(row.target))
    targets = list(dict.fromkeys(row.target or "" for row in changed))
    found = asm_diffs(inventory_of(old), inventory_of(new), args.name, args.target or targets[:1], args.gpu)
    changes.show_asm(found, args.format, sorted(targets[1:], key=target_order))


def _check_asm(args: argparse.Namespace, old: Binary, new: Binary) -> None:
    """Raise for a request that cannot be met, before anything is printed."""
    if not args.name:
        raise UsageError("--asm needs --name, to say which kernel")
    if args.format not in ("table", "markdown"):
        raise UsageError(f"--asm prints text, so it cannot be used with --format {args.format}")
    refuse_snapshot(inventory_of(old))
    refuse_snapshot(inventory_of(new))
