"""Show where the bytes go: on disk, decoded, and in the download. The rows add up to the input."""

import argparse

from gpubin.analysis.size.size import GROUPINGS, SizeRow, over_budget, size
from gpubin.cli import common
from gpubin.cli.output import formats, sizes, terminal

EXAMPLES = ["gpubin size torch.whl --by template", "gpubin size dist/*.whl --max-download 400MiB"]
_SCREENFUL = 18


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    common.add_paths(parser)
    add("--by", choices=GROUPINGS, default="target", help="default: target")
    meaning = "N rows and a remainder; 0 for all (default: a screenful in a table, else all)"
    add("--top", type=common.whole_number, metavar="N", help=meaning)
    add("--max-download", type=common.byte_size, metavar="SIZE", help="exit 1 above this, such as 400MiB")
    common.add_format_and_reading(parser)


def run(args: argparse.Namespace) -> int:
    with common.open_inputs(args) as binary:
        result = size(binary, args.by)
    if args.format == "table":
        sizes.show(result, args.by, _SCREENFUL if args.top is None else args.top)
    else:
        formats.write_rows(args.format, sizes.first(result.rows, args.top), SizeRow, result.problems, result.total)
    terminal.warn(result.warnings)
    excess = None if args.max_download is None else over_budget(result.total, args.max_download)
    if excess:
        terminal.note(excess)
    return common.finish(result.problems, failed=bool(excess))
