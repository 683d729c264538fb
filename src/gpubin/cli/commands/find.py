"""Name the newest version of a package that works on a GPU, before anything is installed.

Each version is judged as `check` would judge it, with the dependencies that pip would choose from its indexes. Nothing
is installed, built or run.
"""

import argparse
import shlex

from packaging.utils import canonicalize_name

from gpubin.analysis.check.stories import deciding_on, gpu_title, package_remark, with_needs
from gpubin.analysis.find.find import Newest, TriedBuild, find
from gpubin.cli import common
from gpubin.cli.output import formats, terminal
from gpubin.io.units import counted, format_size, listed
from gpubin.iterables import grouped
from gpubin.loading.names import split_names

EXAMPLES = [
    "gpubin find torch --gpu 1080ti",
    "gpubin find 'jax[cuda12]' --gpu a100 --driver 535 --python 3.12",
]
_REASONS_SHOWN = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("requirement", metavar="REQUIREMENT", help="such as torch, 'torch<2.9' or 'jax[cuda12]'")
    add("--gpu", action="append", metavar="G,G", help="such as h100, 9.0 or mi300x (default: this machine's)")
    common.add_software(parser)
    add("--all", action="store_true", help="give every version's reason")
    common.add_format(parser)
    common.add_cache(parser)
    common.add_indexes(parser)
    common.add_reading(parser, "the platform to choose wheels for, such as linux_aarch64 or win_amd64")


def run(args: argparse.Namespace) -> int:
    options = common.flags(args, "driver", "cuda", "rocm", "ignore") | common.indexing(args)
    result = find(args.requirement, args.gpu or "local", require=args.require or "jit", **options)
    if args.format == "table":
        _show(result, args)
    else:
        checked = {name: getattr(result.check, name, ()) for name in ("gpus", "packages")}
        formats.write_rows(
            args.format, result.rows, TriedBuild, summary=formats.without(result, "rows", "check") | checked
        )
    terminal.warn(result.warnings)
    return common.INCOMPLETE if not result.is_complete else common.DONE if result.version else common.NO


def _show(result: Newest, args: argparse.Namespace) -> None:
    is_sure = result.is_complete and all(row.status != "unknown" for row in result.rows)
    works = "works" if is_sure else "is known to work"
    if checked := result.check:
        gpus = [
            gpu_title(whole, checked.gpus)
            + with_needs(whole, deciding_on(whole, checked)).removeprefix(whole.verdict).replace(", needs", ", with", 1)
            for whole in checked.gpus
        ]
        verdict = f"{result.package} {result.version} is the newest that {works} on {'; and on '.join(gpus)}"
        terminal.say_wrapped(verdict, style="green")
        # It keeps to one line, however long, so that it can be pasted.
        terminal.say(f"  {result.command}")
        by_title, name = grouped(checked.packages, lambda one: one.package), result.package.partition("[")[0]
        # What its dependencies do without, it does without too.
        for package, own in [
            one for one in by_title.items() if one[0].startswith(f"{canonicalize_name(name)} ")
        ] or by_title.items():
            if remark := package_remark(own):
                terminal.say_wrapped(f"{package}: {remark}", "  ")
    else:
        names = listed(split_names(args.gpu)) if args.gpu else "this machine's GPU"
        names += f" with driver {listed(args.driver)}" if args.driver else ""
        names += " without more than pip would install" * any(row.mend for row in result.rows)
        terminal.say_wrapped(f"No version of {args.requirement} {works} on {names}", style="red")
    _show_others([row for row in result.rows if row.status != "works"], is_stuck=not checked, everything=args.all)
    terminal.say()
    if result.untried:
        terminal.say_wrapped(f"The search stopped there. To go on, ask for {shlex.quote(result.untried)}.")
    tried = f"Tried {counted(len(result.rows), 'build')} for {result.target}"
    terminal.say_wrapped(f"{tried}, and fetched {format_size(result.fetched_bytes)}.", style="dim")


def _show_others(rows: list[TriedBuild], *, is_stuck: bool, everything: bool) -> None:
    """The newest of the versions that share a cause speaks for them."""
    groups = list(grouped(rows, lambda row: row if everything else (row.status, row.cause, row.sampled)).values())
    # What could not be read may be the answer, and so is never left out.
    shown = [
        own for place, own in enumerate(groups) if everything or place < _REASONS_SHOWN or own[0].cause == "unread"
    ]
    for own in shown:
        terminal.say()
        how = ", ruled out from a sample" * own[0].sampled + ", not read" * (own[0].cause == "unread")
        terminal.say_wrapped(listed((row.version for row in own), 6) + how, f"  {own[0].status:<9}")
        is_shared = len({row.reason for row in own}) == 1 or own[0].version in own[0].reason
        terminal.say_wrapped(f"{f'in {own[0].version}, ' * (not is_shared)}{own[0].reason}", " " * 11)
        if is_stuck and own[0].mend:
            terminal.say(f"{'':11}once it is installed, run: {own[0].mend}")
    if hidden := len(rows) - sum(map(len, shown)):
        terminal.say(f"  and {counted(hidden, 'more build')}, which --all shows")
