"""List the kernels: one row for each kernel in each code object, with its registers, memory and parameters."""

import argparse
import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice, repeat
from operator import attrgetter
from typing import Any, TypeVar

from gpubin.analysis.kernel.selection import runs_as, selected
from gpubin.cli import common
from gpubin.cli.output import formats, table, terminal
from gpubin.cli.output.formats import Batch, Encoded
from gpubin.cli.output.table import Column
from gpubin.fields import KERNEL_FIELDS, MIX_COUNTS, NUMBERS, reading_for, row_fields
from gpubin.inventory import payloads
from gpubin.inventory.binary import Binary, inventory_of, matching_kernels
from gpubin.inventory.names import readable_names
from gpubin.inventory.objects import ORIGIN_FIELDS, CodeObject, has_readable_kernels, origin_row, with_launch
from gpubin.inventory.payloads import Payload, occupancy_of
from gpubin.inventory.where import Condition
from gpubin.model import Detail, Kernel, Param

R = TypeVar("R")

EXAMPLES = [
    "gpubin kernels torch.whl --gpu h100 --sort registers --top 10",
    "gpubin kernels libggml-hip.so --name '*flash_attn*' --params",
    "gpubin kernels torch.whl --target sm_90 --where 'spills>0 and tensor>0' --occupancy",
]
_TEXT_FIELDS = ("name", "target", "kind", "file", "member", "found_by")
_VENDOR_COUNTS = ("blocks_per_sm", "waves_per_simd")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    common.add_paths(parser)
    common.add_filters(parser)
    common.add_loaded(parser)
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


def _objects(binary: Binary, args: argparse.Namespace) -> Iterator[CodeObject]:
    return selected(inventory_of(binary), **common.flags(args, "target", "kind", "gpu", "relocatable"))


def _origin(found: CodeObject) -> dict[str, Any]:
    return origin_row(found) | {"relocatable_copy": found.relocatable_copy}


def _matching(binary: Binary, args: argparse.Namespace, detail: Detail) -> Iterator[Batch]:
    where = args.where and " and ".join(f"({written})" for written in args.where)
    matching = matching_kernels(binary, _objects(binary, args), detail, args.name, where)
    batches = (Batch(kernels, _origin(found)) for found, kernels in matching)
    return _ranked(batches, args.sort, args.top or None) if args.sort or args.top else batches


def _rendered(binary: Binary, args: argparse.Namespace, detail: Detail, render: Callable[[Batch], R]) -> Iterator[R]:
    if args.name or args.where or args.sort or args.top:
        return map(render, _matching(binary, args, detail))
    # With every kernel wanted, the worker that reads one also renders its row.
    readable = filter(has_readable_kernels, _objects(binary, args))
    steps = ((found, partial(_read_and_render, render, detail, _origin(found))) for found in readable)
    return (rows for _, rows in inventory_of(binary).run(steps, parses=True) if rows)


def _read_and_render(render: Callable[[Batch], R], detail: Detail, origin: Mapping[str, Any], payload: Payload) -> R:
    return render(Batch(payloads.contents(detail, payload).kernels, origin))


def _write_encoded(binary: Binary, args: argparse.Namespace, detail: Detail) -> bool:
    """Returns whether there were any rows."""
    chunks = _rendered(binary, args, detail, partial(_encode, args.format, detail))
    start = list(islice(chunks, 1))
    formats.write_encoded(args.format, chain(start, chunks), _fields(detail), lambda: binary.problems)
    return bool(start)


def run(args: argparse.Namespace) -> int:
    asked = [name for written in args.where or () for name in Condition(written).fields]
    asked += [args.sort] if args.sort in NUMBERS or args.sort == "object" else []
    detail = Detail(**common.flags(args, "params", "functions", "mix", "occupancy"), runs_as=runs_as(args.gpu))
    detail = reading_for(asked, with_launch(detail, args.block, args.dynamic_shared))
    with common.open_inputs(args) as binary:
        is_table = args.format == "table"
        if not (_write_table(binary, args, detail, asked) if is_table else _write_encoded(binary, args, detail)):
            filtered = args.name or args.target or args.kind or args.where
            common.explain_empty(binary, "matching kernels" if filtered else "kernels", args.gpu)
        return common.finish(binary.problems)


def _fields(detail: Detail) -> list[str]:
    return [*ORIGIN_FIELDS, *row_fields(detail), "relocatable_copy"]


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


_FEW_ROWS = 20
_KEPT_NAMES = 1 << 14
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


def _spill_bytes(kernel: Kernel) -> str | None:
    if kernel.spill_store_bytes is None:
        return None
    stores, loads = kernel.spill_store_bytes, kernel.spill_load_bytes or 0
    return f"{stores:,}/{loads:,}" if stores or loads else "0"


def _vector_spills(kernel: Kernel) -> int | None:
    if kernel.spill_store_bytes is not None or kernel.spills is None or kernel.scalar_registers is None:
        return None
    return kernel.spills - (kernel.scalar_spills or 0)


_VALUES: dict[str, Callable[[Kernel], Any]] = {
    **{name: attrgetter(name) for name in KERNEL_FIELDS},
    **NUMBERS,
    "agprs": lambda kernel: kernel.accumulator_registers or None,
    "sgpr_spills": lambda kernel: kernel.scalar_spills or None,
    "spill_bytes": _spill_bytes,
    "vector_spills": _vector_spills,
    "unknown": lambda kernel: NUMBERS["unknown"](kernel) or None,
}


def _table_rows(fields: Sequence[str], detail: Detail, batch: Batch) -> list[tuple[Any, ...]]:
    """Tuples, which are several times quicker than kernels or dictionaries to send and to turn into columns."""
    kernels, origin = batch
    values: dict[str, Iterable[Any]] = {name: repeat(origin[name]) for name in ("target", "object")}
    values["library"] = repeat(table.library_name(origin))
    if origin["relocatable_copy"]:
        values["target"] = repeat(f"{origin['target']} {table.COPY_MARK}")
    if detail.occupancy:
        # Kernels hold neither the block size nor the hint.
        target = detail.runs_as or origin["target"]
        fits = [occupancy_of(kernel, target, detail.block, detail.dynamic_shared) for kernel in kernels]
        values["block"] = [fit and f"{'*' * fit.block_assumed}{fit.block:,}" for fit in fits]
        values["hint"] = [fit and fit.hint for fit in fits]
    return list(
        zip(*[values[name] if name in values else map(_VALUES[name], kernels) for name in fields], strict=False)
    )


def _details(hint: str | None, params: Iterable[Param] | None) -> Iterator[str]:
    if hint:
        yield f"    {hint}"
    for param in params or ():
        described = " ".join(filter(None, (param.type, param.name, "(hidden)" if param.hidden else None)))
        yield f"    offset {param.offset:>4}  size {param.size:>4}  {described}".rstrip()


def _legend(values: Mapping[str, Sequence[Any]]) -> Iterator[str]:
    if any(target and target.endswith(table.COPY_MARK) for target in set(values["target"])):
        yield table.COPY_LEGEND
    for block, spill_bytes in dict.fromkeys(
        zip(values.get("block", repeat(None)), values["spill_bytes"], strict=False)
    ):
        if block and block.startswith("*"):
            yield f"* No launch bounds, so {block[1:]} threads are assumed. --block sets the size."
        if spill_bytes not in (None, "0"):
            yield "Spill bytes are stores/loads."


def _write_table(binary: Binary, args: argparse.Namespace, detail: Detail, asked: Sequence[str]) -> bool:
    """Returns whether there were any rows. `asked` names the numbers sorted or filtered by, which get a column."""
    output = table.Table(_columns(detail, asked), recurring=True)
    fields = [*(column.field for column in output.columns), "is_kernel", "library", "params"]
    fields += ["hint"] * detail.occupancy
    rows = chain.from_iterable(_rendered(binary, args, detail, partial(_table_rows, fields, detail)))
    count, readable, legend = 0, dict[str, str](), dict[str, None]()
    for sample in table.samples(rows):
        count += len(sample)
        values: dict[str, Sequence[Any]] = dict(zip(fields, zip(*sample, strict=True), strict=True))
        if len(readable) > _KEPT_NAMES:
            readable.clear()
        readable |= readable_names(name for name in values["name"] if name not in readable)
        named = zip(map(readable.__getitem__, values["name"]), values["is_kernel"], strict=True)
        values["name"] = [name if is_kernel else f"(function) {name}" for name, is_kernel in named]
        hints = values["hint"] if detail.occupancy and count <= _FEW_ROWS else [None] * len(sample)
        has_details = any(hints) or any(values["params"])
        output.write(values, values["library"], map(_details, hints, values["params"]) if has_details else None)
        legend |= dict.fromkeys(_legend(values))
    if count and detail.occupancy and not detail.dynamic_shared:
        legend["Occupancy assumes no dynamic shared memory. --dynamic-shared sets it."] = None
    for line in legend:
        terminal.say_wrapped(line, style="dim")
    return count > 0
