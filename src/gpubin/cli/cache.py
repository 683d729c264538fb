"""Show or clear the cache of `gpubin build`."""

import argparse

from msgspec import structs

from gpubin.cli import common, formats, table, terminal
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
    batches = [formats.Batch(result.rows)]
    if args.format != "table":
        totals = {key: value for key, value in structs.asdict(result).items() if key != "rows"}
        formats.write_rows(args.format, batches, formats.field_names(CacheEntry), summary=totals)
        return common.DONE
    columns = [table.Column("last used", "last_used"), table.size("size", "bytes"), table.Column("target", "target")]
    rows = (row | {"source": row["source"] or "(unreadable)"} for row in formats.as_rows(batches))
    table.write_table(rows, [*columns, table.Column("source", "source")])
    if args.clear or args.trim:
        terminal.say(f"Removed {counted(result.removed, 'entry', 'entries')}")
    terminal.say(f"{counted(len(result.rows), 'entry', 'entries')} ({format_size(result.bytes)}) in {result.path}")
    terminal.say(f"Limits: {format_size(result.max_bytes)}, and {result.max_days:g} days since last use")
    return common.DONE
