"""List the kernels: one row for each kernel in each code object, with its registers, memory and parameters."""

import argparse
import heapq
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any

from gpubin.cli import common, formats, kernelrows, kerneltable, terminal
from gpubin.cli.formats import Batch, Encoded
from gpubin.fields import NUMBERS, reading_for
from gpubin.inventory.binary import Binary, inventory_of
from gpubin.inventory.objects import origin_row, with_launch
from gpubin.inventory.where import Condition
from gpubin.model import Detail, Kernel

EXAMPLES = [
    "gpubin kernels torch.whl --target sm_90 --sort registers --top 10",
    "gpubin kernels libggml-hip.so --name '*flash_attn*' --params",
    "gpubin kernels torch.whl --target sm_90 --where 'spills>0 and tensor>0' --occupancy",
]
_TEXT_FIELDS = ("name", "target", "kind", "file", "member", "found_by")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_paths(parser)
    common.add_filters(parser)
    parser.add_argument("--name", action="append", metavar="GLOB", help="matches the stored or the demangled name")
    parser.add_argument("--params", action="store_true", help="add each kernel's parameters")
    parser.add_argument("--functions", action="store_true", help="add device functions")
    parser.add_argument("--mix", action="store_true", help="count tensor, TMA, fp64, atomic and local instructions")
    parser.add_argument("--occupancy", action="store_true", help="add the occupancy, and what limits it")
    parser.add_argument(
        "--block", type=common.whole_number, metavar="N", help="threads a block (default: the launch bounds)"
    )
    parser.add_argument(
        "--dynamic-shared", type=common.byte_size, default=0, metavar="SIZE", help="for each block, such as 48KiB"
    )
    parser.add_argument("--where", action="append", metavar="EXPR", help="such as 'spills>0 and tensor>0'")
    parser.add_argument(
        "--sort",
        choices=(*NUMBERS, "object", *_TEXT_FIELDS),
        metavar="FIELD",
        help="such as registers, spills, tensor, occupancy or name; numbers go largest first",
    )
    parser.add_argument("--top", type=common.whole_number, metavar="N", help="only the first N rows; 0 for all")
    common.add_format(parser)
    common.add_reading(parser)


def _ranked(batches: Iterable[Batch], field: str | None, top: int | None) -> Iterator[Batch]:
    def key(pair: tuple[Kernel, Any]) -> tuple[bool, Any]:
        kernel, origin = pair
        value = NUMBERS[field](kernel) if field in NUMBERS else origin.get(field, kernel.name)
        return value is None, -value if isinstance(value, int | float) else value

    pairs: Iterable[tuple[Kernel, Any]] = ((kernel, batch.shared) for batch in batches for kernel in batch.records)
    if field is None:
        pairs = islice(pairs, top)
    else:
        pairs = sorted(pairs, key=key) if top is None else heapq.nsmallest(top, pairs, key=key)
        if pairs and key(pairs[0])[0]:
            terminal.note(f"not sorted: the value of {field} is unknown for every one of these kernels")
    return (Batch([kernel], shared) for kernel, shared in pairs)


def _selected(binary: Binary, args: argparse.Namespace, detail: Detail) -> Iterator[Batch]:
    found = binary.kernels(
        target=args.target,
        kind=args.kind,
        name=args.name,
        params=detail.params,
        functions=detail.functions,
        mix=detail.mix,
        occupancy=detail.occupancy,
        block=detail.block,
        dynamic_shared=detail.dynamic_shared,
        where=args.where and " and ".join(f"({written})" for written in args.where),
    )
    batches = (Batch(kernels, origin_row(each)) for each, kernels in found)
    return _ranked(batches, args.sort, args.top or None) if args.sort or args.top else batches


def _write(binary: Binary, args: argparse.Namespace, detail: Detail, asked: Sequence[str]) -> bool:
    """Returns whether there were any rows."""
    if args.format == "table":
        batches = _selected(binary, args, detail)
        first = list(islice(batches, 1))
        kerneltable.write(chain(first, batches), detail, asked)
        return bool(first)
    if args.name or args.where or args.sort or args.top:
        chunks: Iterator[Encoded] = map(
            partial(kernelrows.encode, args.format, detail), _selected(binary, args, detail)
        )
    else:
        objects = binary.objects(target=args.target, kind=args.kind)
        chunks = kernelrows.of_every_kernel(inventory_of(binary), objects, args.format, detail)
    start = list(islice(chunks, 1))
    formats.write_encoded(args.format, chain(start, chunks), kernelrows.fields(detail), lambda: binary.problems)
    return bool(start)


def run(args: argparse.Namespace) -> int:
    asked = [name for written in args.where or () for name in Condition(written).fields]
    asked += [args.sort] if args.sort in NUMBERS or args.sort == "object" else []
    detail = Detail(params=args.params, functions=args.functions, mix=args.mix, occupancy=args.occupancy)
    detail = reading_for(asked, with_launch(detail, args.block, args.dynamic_shared))
    with common.open_inputs(args) as binary:
        if not _write(binary, args, detail, asked):
            filtered = args.name or args.target or args.kind or args.where
            common.explain_empty(binary, "matching kernels" if filtered else "kernels")
        return common.finish(binary.problems)
