"""Show or clear the cache of `gpubin build`, and of what other commands learned about files and wheels."""

import argparse

from gpubin.cli import common
from gpubin.cli.output import formats, table, terminal
from gpubin.cli.output.table import Column
from gpubin.io.units import counted, format_size
from gpubin.toolchain.cache.store import CacheEntry, cache

EXAMPLES = ["gpubin cache", "gpubin cache --clear"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cache-dir", metavar="DIR", help="default: GPUBIN_CACHE_DIR, or the user's cache folder")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--clear", action="store_true", help="remove every entry, and no other file")
    action.add_argument("--trim", action="store_true", help="apply the age and size limits now")
    common.add_format(parser)


def run(args: argparse.Namespace) -> int:
    result = cache(args.cache_dir, clear=args.clear, trim=args.trim)
    if args.format != "table":
        formats.write_rows(args.format, result.rows, CacheEntry, summary=formats.without(result, "rows"))
        return common.DONE
    rows = (formats.as_row(entry) | {"source": entry.source or "(unreadable)"} for entry in result.rows)
    table.write_table(rows, [Column("last used", "last_used"), table.size("size", "bytes"), "target", "source"])
    if args.clear or args.trim:
        terminal.say(f"Removed {counted(result.removed, 'entry')}")
    terminal.say(f"{counted(len(result.rows), 'entry')} ({format_size(result.bytes)}) in {result.path}")
    terminal.say(f"Limits: {format_size(result.max_bytes)}, and {result.max_days:g} days since last use")
    return common.DONE
