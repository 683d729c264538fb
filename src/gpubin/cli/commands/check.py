"""Say whether your packages will work on a GPU, and what to type if not.

With no PATH it judges the active Python or conda environment on this machine's GPUs. With a PATH and no --gpu it shows
the common GPUs. A requirement with a version, or -r, judges what pip would install. The verdict follows the host's
loader and the vendors' published rules, and runs nothing without --probe. Code that loads can still fail later.
"""

import argparse
import os
import re

import msgspec

from gpubin.analysis.check.check import PROBE_SECONDS, check
from gpubin.analysis.check.environment import active_environment
from gpubin.analysis.check.probe.private import anonymous
from gpubin.analysis.check.result import Check, Verdict, beyond_rows, explanations
from gpubin.analysis.check.stories import deciding_on, with_driver
from gpubin.cli import common
from gpubin.cli.output import formats, packages, probe, stories, table, terminal
from gpubin.cli.output.table import Column
from gpubin.errors import InputError, UsageError, noted
from gpubin.inventory.inputs import STANDARD_INPUT, check_input
from gpubin.io.span import escaped
from gpubin.io.units import counted, format_size, listed
from gpubin.loading.gpus import resolve
from gpubin.model import Problem
from gpubin.packages.index.addresses import is_address, without_secrets
from gpubin.packages.pip import is_requirement

EXAMPLES = [
    "gpubin check",
    "gpubin check --probe",
    "gpubin check torch.whl --gpu h100,rtx5090 --driver 550",
    "gpubin check 'torch==2.7.1' --gpu 1080ti",
    "gpubin check dist/*.whl --expect '8.0;9.0+PTX'",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    common.add_paths(parser, default="the active environment")
    add("-r", "--requirement", action="append", metavar="FILE", help="judge what this requirements file would install")
    add("--gpu", action="append", metavar="G,G", help="such as h100, 9.0, mi300x, gfx90a:xnack- or local")
    add("--package", action="append", metavar="NAME,NAME", help="judge only these, with what they depend on")
    common.add_software(parser)
    add("--strict", action="store_true", help="every container of every library must load")
    meaning = "every container must have these, as '8.0;9.0+PTX' or '80-real;90'"
    add("--expect", action="append", metavar="ARCHS", help=meaning)
    add("--verify", action="store_true", help="decode every image, so that damage anywhere shows")
    add(
        "--probe", action="store_true", help="also try it on this machine's loader and driver; runs the libraries' code"
    )
    meaning = f"the most that one load, or compiling all PTX, may take (default: {PROBE_SECONDS})"
    add("--probe-timeout", type=float, metavar="SECONDS", help=meaning)
    add("--all", action="store_true", help="list every library, also those that are fine")
    common.add_format(parser)
    common.add_cache(parser)
    common.add_indexes(parser)
    common.add_reading(parser, "which image of several to read, or the platform to choose wheels for")


def run(args: argparse.Namespace) -> int:
    is_planned = bool(args.requirement) or any(map(is_requirement, args.paths))
    _refuse_misfits(args, is_planned=is_planned)
    args.gpu = args.gpu or (["local"] if args.probe else None)
    if not (args.paths or is_planned) and args.pid is None:
        if not (args.gpu or args.expect):
            args.gpu = ["local"]
            # A machine with no GPU should hear so before gigabytes are read.
            resolve(args.gpu)
        args.paths = active_environment()
        terminal.note(f"checking {', '.join(args.paths)}")
    # The table of common GPUs follows the driver, but nothing in it fails. With --expect there is no such table.
    for flag in () if args.gpu else ("require", *("driver", "cuda", "rocm") * bool(args.expect)):
        if getattr(args, flag):
            raise UsageError(f"--{flag} needs --gpu, to say which GPUs must pass")
    args.require = args.require or "jit"
    options = common.flags(args, "package", "driver", "cuda", "rocm", "require", "strict", "ignore")
    if is_planned:
        from gpubin.analysis.find.check import check_requirements

        files = args.requirement or ()
        _show(result := check_requirements(args.paths, args.gpu, files=files, **options, **common.indexing(args)), args)
    else:
        with common.open_inputs(args) as binary:
            options |= {} if args.probe_timeout is None else common.flags(args, "probe_timeout")
            options |= common.flags(args, "expect", "verify", "probe")
            result = check(binary, args.gpu, **options, cache=not args.no_cache)
            is_asked = args.format != "table" or args.gpu or args.expect
            if is_asked or next(binary.objects(), None) or result.problems or result.packages:
                _show(result, args)
            else:
                common.explain_empty(binary, "GPU code")
    if not (result.rows or result.packages) and (args.gpu or not args.expect):
        terminal.note("--ignore waived everything")
    if not (args.gpu or args.expect):
        return common.finish(result.problems)
    return common.finish(result.problems, failed=result.failed, undecided=not result.passed)


def _refuse_misfits(args: argparse.Namespace, *, is_planned: bool) -> None:
    """Before anything is fetched, and so that no flag is passed over in silence."""
    for path in (path for path in args.paths if path != STANDARD_INPUT and not is_requirement(path)):
        if is_address(path) and not os.path.lexists(path):
            raise InputError(f"{escaped(without_secrets(path))}: cannot open: only a wheel can be given by its address")
        try:
            check_input(path)
        except InputError as error:
            is_name = re.fullmatch(r"[\w-]+(\[[\w,-]+\])?", path, re.ASCII) and not os.path.lexists(path)
            advice = f"For the package of that name, give a version, as in '{path}>=0'."
            raise noted(error, advice if is_name else None) from None
    if args.probe_timeout is not None and not args.probe:
        raise UsageError("--probe-timeout needs --probe")
    if args.probe and (is_planned or args.pid is not None):
        raise UsageError("--probe loads what is on disk, so give it an environment, a folder or a file")
    if not is_planned:
        for flag in (flag for flag in common.INDEX_FLAGS if getattr(args, flag)):
            raise UsageError(f"--{flag.replace('_', '-')} needs a requirement, such as 'torch==2.7.1', or -r")
    elif other := next((path for path in args.paths if not (is_requirement(path) or path.endswith(".whl"))), None):
        raise UsageError(f"{escaped(other)}: only wheels can be checked together with requirements")
    elif unusable := next((flag for flag in ("expect", "verify", "pid") if getattr(args, flag)), None):
        raise UsageError(f"--{unusable} cannot be used with requirements; `pip download` gives their files")


def _show(result: Check, args: argparse.Namespace) -> None:
    if args.format != "table":
        names = ["gpus", "packages", "findings", "unmet", "not_judged"]
        names += ["would_install", "fetched_bytes"] * bool(result.would_install)
        summary = {name: getattr(result, name) for name in names}
        rows, problems = result.rows, result.problems
        if result.probe and args.format == "json":
            summary["probe"] = result.probe
            rows, problems, summary = anonymous(msgspec.to_builtins([rows, problems, summary]))
            problems = msgspec.convert(problems, tuple[Problem, ...])
        formats.write_rows(args.format, rows, Verdict, problems, summary)
        for finding in beyond_rows(result) if args.format != "json" else ():
            terminal.note(f"{finding.cause}: {finding.reason}")
        for unmet in result.unmet:
            terminal.note(f"{table.library_name(unmet)}: {unmet.reason}")
        return
    if args.gpu or args.expect:
        stories.show(result, args.paths, expected=args.expect, everything=args.all)
    else:
        _show_matrix(result, args.paths)
        packages.show_causes(beyond_rows(result), result, everything=args.all)
    if result.probe:
        probe.show(result, result.probe, everything=args.all)
    if result.would_install:
        chosen = listed(result.would_install, 10_000) if args.all else counted(len(result.would_install), "package")
        terminal.say()
        terminal.say_wrapped(f"pip would install {chosen}. Fetched {format_size(result.fetched_bytes)}.", style="dim")


def _show_matrix(result: Check, paths: list[str]) -> None:
    lines = []
    for whole in result.gpus:
        own = [told.row for told in deciding_on(whole, result)]
        uses = dict.fromkeys(target for row in own for target in row.uses)
        remark = f"uses {' '.join(uses)}" if uses else ""
        stopped = [one for one in beyond_rows(result) if whole.gpu in one.gpus]
        if stopped:
            remark = listed(
                (f"{name.partition(' ')[0]} ({one.cause})" for one in stopped for name in one.packages[:1]), 2
            )
        elif whole.verdict == "none":
            remark = ""
        elif failing := [row for row in own if row.verdict not in ("native", "jit")]:
            names = ", ".join(f"{os.path.basename(stories.name_of(row, paths))} ({row.verdict})" for row in failing[:2])
            remark = names + (f" and {counted(len(failing) - 2, 'other')}" if len(failing) > 2 else "")
            if len(own) == 1:
                remark = next(told.gist for told in explanations(result) if told.row is own[0])
        lines.append(formats.as_row(whole) | {"gpu": whole.gpu + with_driver(whole, result.gpus), "remark": remark})
    columns = [Column("GPU", "gpu"), Column("target", "gpu_target"), Column("verdict", "verdict")]
    table.write_table(lines, [*columns, Column("driver", "min_driver", optional=True), Column("", "remark")])
    if any(row.variants for row in result.rows):
        terminal.say("Containers that seem meant for other GPUs were set aside; --gpu says how many.", "dim")
