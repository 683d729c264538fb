"""List the kernels: one row for each kernel in each code object, with its registers, memory and parameters."""

import argparse
import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any

from gpubin.cli import common
from gpubin.cli.output import formats, table, terminal
from gpubin.cli.output.formats import Batch, Encoded
from gpubin.cli.output.table import Column
from gpubin.fields import KERNEL_FIELDS, MIX_COUNTS, NUMBERS, reading_for, row_fields
from gpubin.inventory import payloads
from gpubin.inventory.binary import Binary, inventory_of
from gpubin.inventory.names import readable_name
from gpubin.inventory.objects import ORIGIN_FIELDS, has_readable_kernels, origin_row, with_launch
from gpubin.inventory.payloads import Payload, occupancy_of
from gpubin.inventory.where import Condition
from gpubin.model import Detail, Kernel

EXAMPLES = [
    "gpubin kernels torch.whl --target sm_90 --sort registers --top 10",
    "gpubin kernels libggml-hip.so --name '*flash_attn*' --params",
    "gpubin kernels torch.whl --target sm_90 --where 'spills>0 and tensor>0' --occupancy",
]
_TEXT_FIELDS = ("name", "target", "kind", "file", "member", "found_by")
_VENDOR_COUNTS = ("blocks_per_sm", "waves_per_simd")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    common.add_paths(parser)
    common.add_filters(parser)
    add("--name", action="append", metavar="GLOB", help="matches the stored or the demangled name")
    add("--params", action="store_true", help="add each kernel's parameters")
    add("--functions", action="store_true", help="add device functions")
    add("--mix", action="store_true", help="count tensor, TMA, fp64, atomic and local instructions")
    add("--occupancy", action="store_true", help="add the occupancy, and what limits it")
    add("--block", type=common.whole_number, metavar="N", help="threads a block (default: the launch bounds)")
    add("--dynamic-shared", type=common.byte_size, default=0, metavar="SIZE", help="for each block, such as 48KiB")
    add("--where", action="append", metavar="EXPR", help="such as 'spills>0 and tensor>0'")
    meaning = "such as registers, spills, tensor, occupancy or name; numbers go largest first"
    add("--sort", choices=(*NUMBERS, "object", *_TEXT_FIELDS), metavar="FIELD", help=meaning)
    add("--top", type=common.whole_number, metavar="N", help="only the first N rows; 0 for all")
    common.add_format_and_reading(parser)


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
    where = args.where and " and ".join(f"({written})" for written in args.where)
    read = {name: getattr(detail, name) for name in ("params", "functions", "mix", "occupancy", "block")}
    filters = common.flags(args, "target", "kind", "name")
    selected = binary.kernels(**filters, **read, dynamic_shared=detail.dynamic_shared, where=where)
    batches = (Batch(kernels, origin_row(found)) for found, kernels in selected)
    return _ranked(batches, args.sort, args.top or None) if args.sort or args.top else batches


def _write(binary: Binary, args: argparse.Namespace, detail: Detail, asked: Sequence[str]) -> bool:
    """Returns whether there were any rows."""
    if args.format == "table":
        batches = _selected(binary, args, detail)
        first = list(islice(batches, 1))
        _write_table(chain(first, batches), detail, asked)
        return bool(first)
    if args.name or args.where or args.sort or args.top:
        chunks = (_encode(args.format, detail, batch) for batch in _selected(binary, args, detail))
    else:
        # With every kernel wanted, the worker that reads one also encodes its row.
        readable = filter(has_readable_kernels, binary.objects(target=args.target, kind=args.kind))
        steps = ((found, partial(_read_and_encode, args.format, detail, origin_row(found))) for found in readable)
        chunks = (rows for _, rows in inventory_of(binary).run(steps, parses=True) if rows)
    start = list(islice(chunks, 1))
    formats.write_encoded(args.format, chain(start, chunks), _fields(detail), lambda: binary.problems)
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


def _fields(detail: Detail) -> list[str]:
    return [*ORIGIN_FIELDS, *row_fields(detail)]


def _encode(form: str, detail: Detail, batch: Batch) -> Encoded:
    if detail.mix or detail.occupancy:
        # A `Kernel` leaves out what was not read. A field that was asked for is in every row, known or not.
        names = row_fields(detail)
        rows = [
            {name: value for name in names if (value := getattr(one, name)) is not None or name not in _VENDOR_COUNTS}
            for one in batch.records
        ]
        batch = Batch(rows, batch.shared)
    return formats.encode(form, _fields(detail), batch)


def _read_and_encode(form: str, detail: Detail, origin: Mapping[str, Any], payload: Payload) -> Encoded:
    return _encode(form, detail, Batch(payloads.contents(detail, payload).kernels, origin))


_FEW_ROWS = 20
# One field means different things for the two vendors, so the table gives each meaning a column.
_SPLIT = {
    "registers": [table.number("regs", "registers"), table.number("incl. agprs", "agprs", optional=True)],
    "spills": [
        Column("spill bytes", "spill_bytes", right=True, optional=True),
        table.number("vgpr spills", "vector_spills", optional=True),
        table.number("sgpr spills", "sgpr_spills", optional=True),
    ],
}
_OCCUPANCY = [
    Column("block", "block", right=True),
    table.number("blocks/SM", "blocks_per_sm", optional=True),
    table.number("waves/SIMD", "waves_per_simd", optional=True),
    Column("occupancy", "occupancy", "{:.0%}".format, right=True),
    Column("limited by", "limited_by", ",".join),
]
_SHOWN_SPLIT = ("spills", "scalar_spills", "spill_store_bytes", "spill_load_bytes", "accumulator_registers")


def _columns(detail: Detail, asked: Sequence[str]) -> list[Column]:
    columns = [Column("target", "target")]
    for name, field in KERNEL_FIELDS.items():
        if field.use.column:
            columns += _SPLIT.get(name) or [table.number(field.use.column, name, optional=field.use.optional_column)]
    if detail.mix:
        columns.append(table.number("instrs", "instructions"))
        columns += [table.number(name, name, optional=name == "unknown") for name in MIX_COUNTS[1:]]
    if detail.occupancy:
        columns += _OCCUPANCY
    shown = {*_SHOWN_SPLIT, *(column.field for column in columns)}
    columns += [table.number(name, name) for name in dict.fromkeys(asked) if name not in shown]
    return [*columns, Column("name", "name", distinct=True)]


def _row(kernel: Kernel, origin: table.Row, detail: Detail) -> dict[str, Any]:
    name = readable_name(kernel.name)
    row = {**origin, **formats.as_row(kernel), "name": name if kernel.is_kernel else f"(function) {name}"}
    row |= {"agprs": kernel.accumulator_registers or None, "sgpr_spills": kernel.scalar_spills or None}
    if kernel.spill_store_bytes is not None:
        stores, loads = kernel.spill_store_bytes, kernel.spill_load_bytes or 0
        row["spill_bytes"] = f"{stores:,}/{loads:,}" if stores or loads else "0"
    elif kernel.spills is not None and kernel.scalar_registers is not None:
        row["vector_spills"] = kernel.spills - (kernel.scalar_spills or 0)
    if kernel.mix:
        row |= {count: NUMBERS[count](kernel) for count in MIX_COUNTS} | {"unknown": kernel.mix.unknown or None}
    # Rows hold neither the block size nor the hint.
    if detail.occupancy and (fit := occupancy_of(kernel, origin["target"], detail.block, detail.dynamic_shared)):
        row |= {"block": f"{'*' * fit.block_assumed}{fit.block:,}", "hint": fit.hint}
        row["assumed"] = fit.block if fit.block_assumed else None
    return row


def _write_table(batches: Iterable[Batch], detail: Detail, asked: Sequence[str]) -> None:
    """`asked` names the numbers that were sorted or filtered by, which get a column if they have none."""
    rows = (_row(kernel, batch.shared, detail) for batch in batches for kernel in batch.records)
    first = list(islice(rows, _FEW_ROWS + 1))
    legend: dict[str, None] = {}

    def details(row: table.Row) -> Iterator[str]:
        if row.get("assumed"):
            legend[f"* No launch bounds, so {row['assumed']:,} threads are assumed. --block sets the size."] = None
        if row.get("spill_bytes", "0") != "0":
            legend["Spill bytes are stores/loads."] = None
        if row.get("hint") and len(first) <= _FEW_ROWS:
            yield f"    {row['hint']}"
        for param in row["params"] or ():
            described = " ".join(filter(None, (param.type, param.name, "(hidden)" if param.hidden else None)))
            yield f"    offset {param.offset:>4}  size {param.size:>4}  {described}".rstrip()

    table.write_table(chain(first, rows), _columns(detail, asked), heading=table.library_name, details=details)
    if first and detail.occupancy and not detail.dynamic_shared:
        legend["Occupancy assumes no dynamic shared memory. --dynamic-shared sets it."] = None
    for line in legend:
        terminal.say_wrapped(line, style="dim")
