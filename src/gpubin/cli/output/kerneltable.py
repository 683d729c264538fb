"""The table that `kernels` prints for people."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from gpubin.cli.output import formats, table, terminal
from gpubin.cli.output.formats import Batch
from gpubin.cli.output.table import Column
from gpubin.fields import KERNEL_FIELDS, MIX_COUNTS, NUMBERS
from gpubin.inventory.names import readable_name
from gpubin.inventory.payloads import occupancy_of
from gpubin.model import Detail, Kernel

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


def write(batches: Iterable[Batch], detail: Detail, asked: Sequence[str]) -> None:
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
