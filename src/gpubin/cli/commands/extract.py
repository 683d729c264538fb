"""Write the decoded code objects to a folder, under names that say where each came from."""

import argparse

from gpubin.cli import common
from gpubin.cli.output import formats, table, terminal
from gpubin.cli.output.table import Column
from gpubin.inventory.select import split_list
from gpubin.io.units import counted, format_size
from gpubin.rewrite.extract import Extracted, extract

EXAMPLES = ["gpubin extract torch.whl -o cubins --target sm_90 --name '*softmax*'"]


def _ids(written: str) -> list[int]:
    return [common.whole_number(item) for item in split_list(written)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_paths(parser)
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="the folder to write to")
    common.add_filters(parser)
    parser.add_argument("--name", action="append", metavar="GLOB", help="only objects that hold a matching kernel")
    parser.add_argument("--id", type=_ids, action="extend", help="only these objects, as `gpubin list` numbers them")
    parser.add_argument("--force", action="store_true", help="overwrite files that exist")
    common.add_format_and_reading(parser)


def run(args: argparse.Namespace) -> int:
    with common.open_inputs(args) as binary:
        written = extract(binary, args.output, ids=args.id, **common.flags(args, "target", "kind", "name", "force"))
        if args.format == "table":
            number, path = Column("id", "id", right=True), Column("path", "path", elastic=True)
            table.write_table(written, [number, "target", table.size("size", "bytes"), path])
        else:
            formats.write_rows(args.format, written, Extracted, binary.problems)
        if not written:
            common.explain_empty(binary, "matching objects")
        elif args.format == "table":
            size = format_size(sum(row.bytes for row in written))
            terminal.say(f"Wrote {counted(len(written), 'file')} ({size}) to {args.output}")
        return common.finish(binary.problems)
