"""Say what GPU code is here: vendors, targets, kernels, its share of the bytes and the largest libraries."""

import argparse
import os

from gpubin import registry
from gpubin.analysis.summary import LibrarySummary, Summary, summary
from gpubin.cli import common
from gpubin.cli.output import formats, table, terminal
from gpubin.cli.output.table import Column
from gpubin.inventory.binary import inventory_of
from gpubin.io.units import counted, format_size

EXAMPLES = ["gpubin torch.whl", "gpubin summary .venv --format json"]
_LIBRARIES_SHOWN = 6
_TARGETS_SHOWN = 40
_COLUMNS = [
    table.size("GPU code", "gpu_bytes"),
    table.size("of", "bytes"),
    Column("kernels", "kernels", right=True),
    Column("largest", "library", elastic=True),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_paths(parser)
    common.add_cache(parser)
    common.add_format_and_reading(parser)


def run(args: argparse.Namespace) -> int:
    with common.open_inputs(args) as binary:
        found = summary(binary, cache=not args.no_cache)
        if args.format != "table":
            totals = formats.without(found, "libraries", "problems")
            formats.write_rows(args.format, found.libraries, LibrarySummary, found.problems, totals)
        elif found.objects:
            _show(found, inventory_of(binary).titles())
        if not found.objects:
            common.explain_empty(binary, "GPU code")
        return common.finish(found.problems)


def _runs_on(found: Summary) -> str:
    clauses = []
    for verdict, lead in (("native", ""), ("jit", "through JIT: "), ("partial", "in part: "), ("unknown", "unknown: ")):
        if names := [whole.gpu.replace(" ", terminal.GLUE) for whole in found.runs_on if whole.verdict == verdict]:
            clauses.append(lead + ", ".join(names))
    if {whole.verdict for whole in found.runs_on} <= {"unknown"}:
        return "unknown; `gpubin check` says why"
    return "; ".join(clauses) or "none of the common GPUs"


def _count(of: Summary | LibrarySummary) -> str:
    return "unknown" if of.kernels is None else f"{'at least ' * bool(of.unreadable_objects)}{of.kernels:,}"


def _kernels(found: Summary) -> str:
    words = _count(found)
    if found.kernel_names is not None:
        words += f" over all targets, with {counted(found.kernel_names, 'distinct name')}"
    if found.unreadable_objects:
        words += f"; those of {counted(found.unreadable_objects, 'object')} cannot be read"
    return words


def _debug(found: Summary, paths: list[str]) -> str:
    clauses = []
    if found.debug_objects:
        names = [table.short_library_name(library, paths) for library in found.libraries if library.debug_objects]
        more = f" and {counted(len(names) - 1, 'more file')}" if len(names) > 1 else ""
        place = f" in {names[0]}{more}" if len(found.libraries) > 1 else ""
        clauses.append(f"warning: debug build (-G or -g) of {counted(found.debug_objects, 'object')}{place}")
    if found.lineinfo_objects:
        clauses.append(f"line tables in {counted(found.lineinfo_objects, 'object')}")
    return "; ".join([*clauses, "see `gpubin list --build`"])


def _show(found: Summary, paths: list[str]) -> None:
    title = os.path.basename(os.path.normpath(paths[0])) if len(paths) == 1 else f"{len(paths)} inputs"
    known = (f"{vendor.title} {vendor.platform}" for vendor in registry.VENDORS if vendor.name in found.vendors)
    vendors = " and ".join(known) or "GPU"
    terminal.say_wrapped(f"{title}: {vendors} code in {counted(len(found.libraries), 'file')}", style="bold")

    hidden = len(found.targets) - _TARGETS_SHOWN
    targets = " ".join(found.targets[:_TARGETS_SHOWN]) + (f" and {hidden:,} more" if hidden > 0 else "")
    objects = ", ".join(f"{count:,} {kind}" for kind, count in found.kinds.items())
    if found.searched_objects:
        objects += f" ({found.searched_objects:,} found by search)"
    share = found.gpu_bytes / max(found.bytes, 1)
    percent = f"{share:.0%}" if share >= 0.01 else f"{share:.2%}"
    unpacked = " unpacked" if any(library.member for library in found.libraries) else ""
    facts = {
        "Targets": targets or "unknown",
        "Runs on": _runs_on(found),
        "Kernels": _kernels(found),
        "Objects": objects,
        "GPU code": f"{format_size(found.gpu_bytes)} of {format_size(found.bytes)}{unpacked} ({percent})",
        "Debug": _debug(found, paths) if found.debug_objects or found.lineinfo_objects else "",
    }
    terminal.say_labelled(facts, "  ")

    if len(found.libraries) > 1 or found.libraries[0].member:
        terminal.say()
        rows = [
            formats.as_row(library) | {"kernels": _count(library), "library": table.short_library_name(library, paths)}
            for library in found.libraries[:_LIBRARIES_SHOWN]
        ]
        table.write_table(rows, _COLUMNS)
        if rest := found.libraries[_LIBRARIES_SHOWN:]:
            size = format_size(sum(library.gpu_bytes for library in rest))
            terminal.say(f"and {size} in {counted(len(rest), 'more file')}")
