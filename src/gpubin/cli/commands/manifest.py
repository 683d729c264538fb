"""Write DIR/d4r-kernels.txt, which pins each DIR/NAME.hsaco to the exact PTX module that it replaces."""

import argparse

from gpubin.cli import common
from gpubin.cli.output import formats, table, terminal
from gpubin.cli.output.table import Column
from gpubin.io.units import counted
from gpubin.toolchain.manifest import RR_NAMES, Pin, manifest, parse_owner

EXAMPLES = [
    "gpubin manifest kernels/gfx1100 nvngx_dlss.dll --rr-dll nvngx_dlssd.dll",
    "gpubin manifest kernels/gfx1100 nvngx_dlss.dll --check",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR", help="the folder of replacements")
    add("libraries", nargs="*", metavar="LIB", help="libraries that may authorise names with no owner")
    add("--owner", action="append", metavar="GLOB=LIB", help="only LIB authorises these names, and no others")
    add("--rr-dll", action="append", metavar="LIB", help=f"means --owner '{RR_NAMES}=LIB'")
    add("--check", action="store_true", help="write nothing; exit 1 if any PTX or replacement has changed")
    add("--strict", action="store_true", help="fail if a replacement lacks its kernel or has other parameters")
    common.add_force(parser)
    common.add_format(parser)
    common.add_limits(parser.add_argument_group("reading"))


def run(args: argparse.Namespace) -> int:
    owners = [*map(parse_owner, args.owner or ()), *((RR_NAMES, library) for library in args.rr_dll or ())]
    options = common.flags(args, "check", "strict", "force")
    result = manifest(args.folder, args.libraries, owners=owners, limits=common.limits_of(args), **options)
    kernels = counted(len({row.name for row in result.rows}), "kernel")
    if args.format != "table":
        summary = {"changed": result.changed, "warnings": result.warnings}
        formats.write_rows(args.format, result.rows, Pin, summary=summary)
    elif not args.check:
        columns = [Column("kernel", "name"), Column("PTX hash", "hash"), Column("from", "libraries", " ".join)]
        table.write_table(result.rows, columns)
        terminal.say(f"Wrote {result.path} with {kernels}")
    elif not result.changed:
        terminal.say(f"{result.path} is up to date, with {kernels}")
    terminal.warn(result.warnings)
    for name, change in result.changed.items():
        terminal.note(f"{name}: {change}")
    return common.NO if result.changed else common.DONE
