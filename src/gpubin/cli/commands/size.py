"""Show where the bytes go: on disk, decoded, and in the download. The rows add up to the input."""

import argparse

from gpubin.analysis.size.size import GROUPINGS, grouping, over_budget, size
from gpubin.cli import common
from gpubin.cli.output import formats, sizes, terminal

EXAMPLES = [
    "gpubin size torch.whl --by template",
    "gpubin size .venv --by package --for h100",
    "gpubin size dist/*.whl --max-download 400MiB",
]
_SCREENFUL = 18


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    common.add_paths(parser)
    add("--by", choices=GROUPINGS, help="default: target, or package with --for")
    meaning = "split each package's code by what `prune --for` would do with it"
    add("--for", dest="gpu", action="append", metavar="G,G", help=meaning)
    meaning = "N rows and a remainder; 0 for all (default: a screenful in a table, else all)"
    add("--top", type=common.whole_number, metavar="N", help=meaning)
    add("--max-download", type=common.byte_size, metavar="SIZE", help="exit 1 above this, such as 400MiB")
    common.add_format_and_reading(parser)


def run(args: argparse.Namespace) -> int:
    by = grouping(args.by, args.gpu)
    with common.open_inputs(args) as binary:
        result = size(binary, by, gpu=args.gpu)
    if args.format == "table":
        sizes.show(result, by, _SCREENFUL if args.top is None else args.top)
    else:
        rows = sizes.first(result.rows, args.top)
        formats.write_rows(args.format, rows, type(result.total), result.problems, result.total)
    terminal.warn(result.warnings)
    excess = None if args.max_download is None else over_budget(result.total, args.max_download)
    if excess:
        terminal.note(excess)
    return common.finish(result.problems, failed=bool(excess))
