"""Launch a kernel on .npy arrays, and write its outputs."""

import argparse
import contextlib
import os

from gpubin.cli import common, runnables
from gpubin.cli.output import terminal
from gpubin.errors import UsageError
from gpubin.io.output import atomic_file, read_bytes, refuse_inputs, refuse_replacing

__doc__ = f"{__doc__}\n{runnables.NOTES}"
EXAMPLES = [
    "gpubin run saxpy.wgsl f32:2 x.npy y=inout:y.npy --grid 16 -o results",
    "gpubin run libapp.so --kernel scale x.npy y=out:f32:1024 i32:1024 --grid 4 --block 256 --save h100.npz",
    "gpubin run libapp.so --kernel scale x.npy y=out:f32:1024 i32:1024 --block 256 --dry-run",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("code", metavar="CODE", help="a shader, a file with cubins or PTX, or FILE.py:FUNCTION")
    runnables.add_launch(parser)
    add("-o", "--output", metavar="DIR", help="write each output to DIR/NAME.npy")
    add("--save", metavar="FILE", help="write results that `gpubin compare` takes as a side")
    common.add_force(parser)
    add("--dry-run", action="store_true", help="only check the arguments against the kernel; this needs no device")


def run(args: argparse.Namespace) -> int:
    from gpubin import launch
    from gpubin.launch import words

    arguments, files = words.parse(args.args)
    if args.dry_run:
        if runnables.file_of(args.code).endswith(".py"):
            raise UsageError(f"{args.code}: a function declares no parameter types, so --dry-run has nothing to check")
        # Whether the arguments fit does not depend on the grid.
        args.grid = args.grid or (1,)
    kernel = runnables.runnable(args.code, args)
    has_destination = args.output is not None or args.save is not None
    if not has_destination and not args.dry_run:
        raise UsageError("say where the results go, with -o DIR or --save FILE")
    outputs = [argument for argument in arguments if isinstance(argument, launch.Out | launch.InOut)]
    if has_destination and not outputs:
        raise UsageError("no argument is an output; mark one as NAME=out:TYPE:SHAPE or NAME=inout:FILE")
    targets = {os.path.join(args.output, f"{out.name}.npy"): out.array for out in outputs if args.output is not None}
    paths = [*targets, *([] if args.save is None else [args.save])]
    for path in paths:
        refuse_inputs(path, [runnables.file_of(args.code), *files])
    if len({os.path.realpath(path) for path in paths}) < len(paths):
        raise UsageError(f"{args.save} would be written twice")
    for path in targets:
        refuse_replacing(path, ".npy array", lambda old: read_bytes(old, 6) == b"\x93NUMPY", force=args.force)
    if args.dry_run and isinstance(kernel, launch.Launch):
        origin = launch.dry_run(kernel, arguments)
        terminal.say(f"The arguments fit {origin.kernel}. Nothing was launched or written.")
        runnables.warn(origin)
        return common.DONE
    origin = launch.run(kernel, arguments, save=args.save, force=args.force)

    import numpy as np

    # No file takes its name until all of them have been written.
    with contextlib.ExitStack() as pending:
        for path, array in targets.items():
            np.save(pending.enter_context(atomic_file(path)), np.asarray(array), allow_pickle=False)
    terminal.say(f"Ran {runnables.describe(origin)}")
    for path in paths:
        terminal.say(f"Wrote {path}")
    runnables.warn(origin)
    return common.DONE
