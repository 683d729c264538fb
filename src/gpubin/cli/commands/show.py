"""Show one kernel: its signature, its resources, occupancy and instruction mix on each target, and how it was built."""

import argparse
import shlex
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from gpubin.analysis.kernel.show import Shown, ShownKernel, disassembled, show
from gpubin.cli import common
from gpubin.cli.output import formats, table, terminal
from gpubin.fields import KERNEL_FIELDS, MIX_COUNTS
from gpubin.inventory.binary import Binary, inventory_of
from gpubin.inventory.select import target_order
from gpubin.io.units import counted, listed
from gpubin.iterables import collected

EXAMPLES = [
    "gpubin show torch.whl --name '*cunn_SoftMaxForward<4, float*'",
    "gpubin show libdemo.so --name axpy --target sm_90a --asm",
]
_MATCHES_SHOWN, _PARAMS_SHOWN = 20, 16
_MIX_CLASSES = tuple(name for name in MIX_COUNTS if name != "instructions")
_DEBUG = {"none": "no debug data", "lineinfo": "line information", "full": "a full debug build"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    common.add_paths(parser)
    add("--name", required=True, metavar="GLOB", help="matches the stored or the demangled name")
    common.add_target(parser)
    common.add_loaded(parser)
    add("--asm", action="store_true", help="add the disassembly, with spills marked (default: for one target)")
    add("--block", type=common.whole_number, metavar="N", help="threads per block (default: the launch bounds)")
    add("--dynamic-shared", type=common.byte_size, default=0, metavar="SIZE", help="per block (default: 0)")
    common.add_format_and_reading(parser, ("table", "json"))


def run(args: argparse.Namespace) -> int:
    with common.open_inputs(args) as binary:
        is_for_one = args.asm and args.format == "table" and not (args.target or args.gpu)
        options = common.flags(args, "target", "gpu", "relocatable", "block", "dynamic_shared")
        shown = show(binary, args.name, asm=args.asm and not is_for_one, **options)
        if args.format == "json":
            formats.write_rows("json", shown.rows, ShownKernel, shown.problems, {"matches": shown.matches})
        elif len(shown.matches) == 1:
            newest = list(disassembled(inventory_of(binary), _newest(shown.rows))) if is_for_one else []
            _write_kernel(shown)
            for row in newest:
                _write_one_listing(row, shown.rows)
        else:
            # Never cut, so that they can be pasted.
            for signature in shown.matches[:_MATCHES_SHOWN]:
                terminal.say(f"--name {shlex.quote(signature)}")
        if len(shown.matches) != 1:
            _explain(binary, shown, args)
        problems = binary.problems
    status = common.finish(problems, failed=not shown.matches and not problems)
    return common.BAD_USAGE if len(shown.matches) > 1 else status


def _explain(binary: Binary, shown: Shown, args: argparse.Namespace) -> None:
    if shown.matches:
        cut = args.format == "table" and len(shown.matches) > _MATCHES_SHOWN
        rest = f" (these are the first {_MATCHES_SHOWN}; --format json lists them all)" if cut else ""
        terminal.note(f"{len(shown.matches):,} kernels match; give one of them as the name{rest}")
        return
    common.explain_empty(binary, "matching kernel", args.gpu)
    if "*" not in args.name and next(binary.objects(target=args.target), None):
        terminal.note(f"a name must match in full; to match a part, use --name {shlex.quote(f'*{args.name}*')}")


def _write_kernel(shown: Shown) -> None:
    terminal.say(shown.matches[0], "bold")
    if shown.rows and shown.rows[0].kernel.name != shown.matches[0]:
        terminal.say(terminal.cut(f"Stored as {shown.rows[0].kernel.name}", terminal.width()), "dim")
    for library, group in groupby(shown.rows, table.library_name):
        rows = list(group)
        terminal.say()
        terminal.say(f"In {library}")
        _write_resources(rows)
        for title, describe in _TOPICS:
            _write_topic(title, describe, rows)
        for row in rows:
            _write_asm(row, rows)
    if any(row.relocatable_copy for row in shown.rows):
        terminal.say_wrapped(table.COPY_LEGEND, style="dim")


def _newest(rows: Sequence[ShownKernel]) -> list[ShownKernel]:
    """The first vendor's newest machine code. A listing for each target would run to thousands of lines."""
    machine = [row for row in rows if row.kernel.registers is not None and not row.relocatable_copy] or rows
    own = (row for row in machine if row.kind == machine[0].kind)
    return sorted(own, key=lambda row: target_order(row.target))[-1:]


def _write_one_listing(chosen: ShownKernel, rows: Sequence[ShownKernel]) -> None:
    beside = [row for row in rows if table.library_name(row) == table.library_name(chosen)]
    _write_asm(chosen, beside, "" if len(beside) == len(rows) else f" in {table.library_name(chosen)}")
    if len(rows) > 1:
        terminal.say()
        terminal.say_wrapped(f"That is 1 of {len(rows):,} listings. --gpu or --target selects others.", style="dim")


def _label(row: ShownKernel, rows: Sequence[ShownKernel]) -> str:
    """The target, with the object's id where a library has different code of one name for it."""
    target = row.target or "unknown"
    alike = sum((other.target, other.relocatable_copy) == (row.target, row.relocatable_copy) for other in rows)
    return target + f"#{row.object}" * (alike > 1) + f"{terminal.GLUE}{table.COPY_MARK}" * row.relocatable_copy


def _write_resources(rows: Sequence[ShownKernel]) -> None:
    titles = {name: field.use.column for name, field in KERNEL_FIELDS.items()} | {"copies": "copies"}
    columns = [table.number(title, name, optional=True) for name, title in titles.items() if title]
    lines = [
        formats.as_row(row.kernel) | {"target": _label(row, rows), "copies": row.copies if row.copies > 1 else None}
        for row in rows
    ]
    table.write_table(lines, ["target", *columns])


def _write_topic(title: str, describe: Callable[[ShownKernel], Iterator[str]], rows: Sequence[ShownKernel]) -> None:
    """Targets with the same answer share a line, which keeps a kernel with ten targets on one screen."""
    answers = collected((answer, _label(row, rows)) for row in rows if (answer := "; ".join(describe(row))))
    if answers:
        terminal.say_heading(title)
    for answer, labels in answers.items():
        terminal.say_wrapped(answer if len(labels) == len(rows) else f"{' '.join(labels)}: {answer}", "  ")


def _parameters(row: ShownKernel) -> Iterator[str]:
    params = row.kernel.params or ()
    own = [param for param in params if not param.hidden]
    if own:
        places = (f"{param.size}{terminal.GLUE}at{terminal.GLUE}{param.offset}" for param in own)
        yield f"bytes at offset: {listed(places, _PARAMS_SHOWN)}"
    elif row.kernel.param_bytes == 0 or params:
        yield "none"
    if hidden := len(params) - len(own):
        yield f"{hidden} more that the runtime fills in"


def _launch(row: ShownKernel) -> Iterator[str]:
    kernel = row.kernel
    if kernel.required_threads:
        yield f"blocks of exactly {'x'.join(map(str, kernel.required_threads))} threads"
    elif kernel.max_threads:
        yield f"at most {kernel.max_threads:,} threads in a block"
    if kernel.cluster_size:
        yield f"clusters of {'x'.join(map(str, kernel.cluster_size))} blocks"


def _spills(row: ShownKernel) -> Iterator[str]:
    kernel = row.kernel
    if kernel.spill_store_bytes or kernel.spill_load_bytes:
        yield f"{kernel.spill_store_bytes or 0:,} bytes spilled and {kernel.spill_load_bytes or 0:,} loaded back"
    elif kernel.spills and kernel.scalar_spills is not None:
        yield f"{kernel.spills - kernel.scalar_spills:,} VGPRs and {kernel.scalar_spills:,} SGPRs spilled"
    elif kernel.spills is None and kernel.stack_bytes:
        yield "the code does not record whether its stack holds spills"
    if kernel.dynamic_stack:
        yield "the stack's size is not known until it runs"


def _occupancy(row: ShownKernel) -> Iterator[str]:
    fit = row.occupancy
    if fit is None:
        yield from ["unknown"] if row.kernel.registers is not None else []
        return
    resident = ""
    if fit.blocks_per_sm is not None:
        resident = f" ({counted(fit.blocks_per_sm, 'block')} per SM)"
    elif fit.waves_per_simd is not None:
        resident = f" ({counted(fit.waves_per_simd, 'wave')} per SIMD)"
    limit = f", limited by {' and '.join(fit.limited_by)}" if fit.limited_by and fit.fraction < 1 else ""
    yield f"{fit.fraction:.0%}{resident} {'assuming' if fit.block_assumed else 'with'} {fit.block:,} threads{limit}"
    if fit.hint:
        yield fit.hint


def _mix(row: ShownKernel) -> Iterator[str]:
    if mix := row.kernel.mix:
        classes = [f"{getattr(mix, name):,} {name}" for name in _MIX_CLASSES if getattr(mix, name)]
        yield counted(mix.instructions, "instruction") + (f", of which {', '.join(classes)}" if classes else "")
    elif row.kernel.registers is not None:
        yield "unknown"


def _build(row: ShownKernel) -> Iterator[str]:
    build = row.build
    # The target is already at the start of the line, and in the flags it would keep equal builds apart.
    flags = (build.build_flags or "").replace(f"-arch {row.target} ", "").strip()
    toolkit = build.toolkit and f"toolkit {build.toolkit}"
    yield from filter(None, (toolkit, flags and f"flags {flags}", build.debug and _DEBUG[build.debug]))
    if build.register_cap:
        yield f"at most {build.register_cap} registers"
    if build.sources:
        yield f"from {listed(build.sources, 3)}"


_TOPICS = (
    ("Parameters", _parameters),
    ("Launch bounds", _launch),
    ("Spills and stack", _spills),
    ("Occupancy", _occupancy),
    ("Instruction mix", _mix),
    ("Build", _build),
)


def _write_asm(row: ShownKernel, rows: Sequence[ShownKernel], where: str = "") -> None:
    if row.asm is None:
        return
    marked = sum(step.spill for step in row.asm)
    terminal.say_heading(
        f"Code for {_label(row, rows)}{where}" + (f", with {marked:,} marked as spills" if marked else "")
    )
    if row.asm_note:
        terminal.say_wrapped(row.asm_note, "  ", "dim")
    lines = []
    for step in row.asm:
        lines += [terminal.printable(f"{label}:") for label in step.labels]
        line = terminal.printable(step.text if step.address is None else f"  {step.address:04x}  {step.text}")
        lines.append(terminal.styled(f"{line:<64}  // spill", "yellow") if step.spill else line)
    terminal.write("\n".join([*lines, ""]))
