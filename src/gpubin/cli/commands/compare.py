"""Run A and B on the same inputs, and exit 1 if their results differ beyond the tolerance or either writes astray.

A side is a shader, a file with cubins or PTX, a NumPy function as FILE.py:FUNCTION, or a file from `gpubin run --save`.
"""

import argparse
from collections.abc import Iterator
from itertools import product

from gpubin.cli import common, runnables
from gpubin.cli.output import formats, table, terminal
from gpubin.cli.output.table import Column
from gpubin.io.units import counted

__doc__ = f"{__doc__}{runnables.NOTES}"
EXAMPLES = [
    "gpubin compare fast.wgsl reference.py:saxpy f32:2 x.npy y=inout:y.npy --grid 16 --ulp 1",
    "gpubin compare scale.wgsl h100.npz x.npy y=out:f32:1024 i32:1024 --grid 16",
]
_COLUMNS = [
    Column("array", "name"),
    table.number("elements", "elements"),
    table.number("mismatches", "mismatches"),
    Column("max abs error", "max_abs_error", "{:.3g}".format, right=True),
    table.number("max ULP", "max_ulp_error"),
    Column("result", "passed", lambda passed: "pass" if passed else "FAIL"),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="the side under test")
    parser.add_argument("b", metavar="B", help="the reference")
    runnables.add_launch(parser, second=True)
    group = parser.add_argument_group("tolerance (default: equal values)")
    group.add_argument("--atol", type=float, default=0, metavar="X", help="allow a difference of atol + rtol * abs(B)")
    group.add_argument("--rtol", type=float, default=0, metavar="X", help="see --atol")
    group.add_argument("--ulp", type=common.whole_number, default=0, metavar="N", help="or floats up to N steps apart")
    common.add_format(parser)


def run(args: argparse.Namespace) -> int:
    from gpubin import launch
    from gpubin.launch import saved, words

    arguments, _ = words.parse(args.args)
    a, b = (
        word if saved.is_saved(word) else runnables.runnable(word, args, second=second, paired=True)
        for word, second in ((args.a, False), (args.b, True))
    )
    result = launch.compare(a, b, arguments, atol=args.atol, rtol=args.rtol, ulp=args.ulp)
    if args.format == "table":
        terminal.say(f"A: {runnables.describe(result.a)}")
        terminal.say(f"B: {runnables.describe(result.b)}")
        table.write_table(result.rows, _COLUMNS, details=_details)
    else:
        sides = product({"a": result.a, "b": result.b}.items(), ("kernel", "device", "driver"))
        shared = {f"{field}_{side}": getattr(origin, field) for (side, origin), field in sides}
        fields = [*launch.Difference.__struct_fields__, *shared]
        warnings = [*result.a.warnings, *result.b.warnings]
        rows = [shared | formats.as_row(row) for row in result.rows]
        formats.write_rows(args.format, rows, fields, summary={"passed": result.passed, "warnings": warnings})
    runnables.warn(result.a, result.b)
    return common.DONE if result.passed else common.NO


def _details(row: table.Row) -> Iterator[str]:
    if row["mismatches"]:
        yield f"  first mismatch at {list(row['first_mismatch'])}: A has {row['value_a']}, B has {row['value_b']}"
    if row["nan_differences"]:
        yield f"  NaN on one side only: {counted(row['nan_differences'], 'value')}"
    if row["infinity_differences"]:
        yield f"  an infinity that the other side lacks: {counted(row['infinity_differences'], 'value')}"
    for side in "ab":
        if count := row[f"unwritten_{side}"]:
            first = list(row[f"first_unwritten_{side}"])
            yield f"  {side.upper()} left {counted(count, 'element')} unwritten, the first at {first}"
        if count := row[f"stray_bytes_{side}"]:
            first = row[f"first_stray_{side}"]
            yield f"  {side.upper()} wrote {counted(count, 'stray byte')}, the first at byte {first} of the array"
