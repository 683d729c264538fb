"""Write DIR/d4r-kernels.txt, which pins each DIR/NAME.hsaco to the exact PTX module that it replaces."""

import argparse

from gpubin.cli import common, formats, table, terminal
from gpubin.io.units import counted
from gpubin.toolchain.manifest import RR_NAMES, Pin, manifest, parse_owner

EXAMPLES = [
    "gpubin manifest kernels/gfx1100 nvngx_dlss.dll --rr-dll nvngx_dlssd.dll",
    "gpubin manifest kernels/gfx1100 nvngx_dlss.dll --check",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the folder of replacements")
    parser.add_argument("libraries", nargs="*", metavar="LIB", help="libraries that may authorise names with no owner")
    parser.add_argument(
        "--owner",
        action="append",
        default=[],
        metavar="GLOB=LIB",
        help="only LIB authorises these names, and no others",
    )
    parser.add_argument("--rr-dll", action="append", default=[], metavar="LIB", help=f"means --owner '{RR_NAMES}=LIB'")
    parser.add_argument(
        "--check", action="store_true", help="write nothing; exit 1 if any PTX or replacement has changed"
    )
    parser.add_argument(
        "--strict", action="store_true", help="fail if a replacement lacks its kernel or has other parameters"
    )
    common.add_force(parser)
    common.add_format(parser)
    common.add_limits(parser.add_argument_group("reading"))


def run(args: argparse.Namespace) -> int:
    owners = [*map(parse_owner, args.owner), *((RR_NAMES, library) for library in args.rr_dll)]
    result = manifest(
        args.folder,
        args.libraries,
        owners=owners,
        check=args.check,
        strict=args.strict,
        force=args.force,
        limits=common.limits_of(args),
    )
    batches, kernels = [formats.Batch(result.rows)], counted(len({row.name for row in result.rows}), "kernel")
    if args.format != "table":
        formats.write_rows(
            args.format,
            batches,
            formats.field_names(Pin),
            summary={"changed": result.changed, "warnings": result.warnings},
        )
    elif not args.check:
        columns = [
            table.Column("kernel", "name"),
            table.Column("PTX hash", "hash"),
            table.Column("from", "libraries", " ".join),
        ]
        table.write_table(formats.as_rows(batches), columns)
        terminal.say(f"Wrote {result.path} with {kernels}")
    elif not result.changed:
        terminal.say(f"{result.path} is up to date, with {kernels}")
    for warning in result.warnings:
        terminal.note(f"warning: {warning}")
    for name, change in result.changed.items():
        terminal.note(f"{name}: {change}")
    return common.NO if result.changed else common.DONE
