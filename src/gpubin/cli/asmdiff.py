"""The part of `diff` that `--asm` adds."""

import argparse

from gpubin.analysis.kernel.asmdiff import AsmDiff, asm_diffs, refuse_snapshot
from gpubin.cli import formats, terminal
from gpubin.errors import UsageError
from gpubin.inventory.binary import Binary, inventory_of
from gpubin.inventory.names import readable_name

_STYLES = {"-": "red", "+": "green", "@": "cyan"}


def check(args: argparse.Namespace, old: Binary, new: Binary) -> None:
    """Raise for a request that cannot be met, before anything is printed."""
    if not args.name:
        raise UsageError("--asm needs --name, to say which kernel")
    if args.format not in ("table", "markdown"):
        raise UsageError(f"--asm prints text, so it cannot be used with --format {args.format}")
    refuse_snapshot(inventory_of(old))
    refuse_snapshot(inventory_of(new))


def run(args: argparse.Namespace, old: Binary, new: Binary) -> None:
    """What cannot be disassembled is added to the problems of its side."""
    check(args, old, new)
    nothing = True
    for each in asm_diffs(inventory_of(old), inventory_of(new), args.name):
        nothing = False
        terminal.say()
        if args.format == "markdown":
            terminal.say(formats.markdown_text(_heading(each)))
            # A name from the input must not close the fence.
            for line in (
                ["", "````diff", *(line.replace("````", "` ```") for line in each.lines), "````"] if each.lines else ()
            ):
                terminal.say(line)
        else:
            terminal.say(_heading(each), "bold")
            for line in each.lines or ():
                terminal.say(line, _STYLES.get(line[:1]))
    if nothing:
        terminal.say()
        terminal.say("No instructions to compare: no matching kernel is in both builds with different code.")


def _heading(each: AsmDiff) -> str:
    if each.lines is None:
        outcome = "could not be disassembled"
    elif each.lines:
        signs = [line[:1] for line in each.lines]
        outcome = f"{signs.count('-'):,} removed, {signs.count('+'):,} added"
    else:
        outcome = "the same instructions, apart from addresses and scheduling"
    name = readable_name(each.name)
    return f"{name} on {each.target or 'an unknown target'} in {each.library}: {outcome}"
