"""The arguments that `run` and `compare` share. NumPy is imported only once there is work to do."""

import argparse
import contextlib
import functools
import re
import sys
from typing import TYPE_CHECKING, Any

from gpubin.cli import common
from gpubin.cli.output import terminal
from gpubin.errors import InputError, UsageError
from gpubin.inventory.binary import opened
from gpubin.inventory.inputs import check_input

if TYPE_CHECKING:
    from gpubin.launch import Origin
    from gpubin.launch.runner import Runnable

NOTES = """
Each ARG is one parameter, in order. For a shader that is the order of group and binding.
  x.npy                   an input array
  y=out:f32:4x8           an output called y, of this type and shape; add :64,8 for strides in bytes
  y=inout:y.npy           an array that is read and written; the file itself is not changed
  f32:2.5                 a scalar: i8 to i64, u8 to u64, f16, f32, f64 or bool
  struct:u32:5,f32:2.5    a struct of scalars, laid out as in C
  value:params.npy        the contents of a file, by value
  null                    a null pointer

WGSL and SPIR-V run on webgpu. Cubins and PTX run on cuda, which has not been run on real hardware yet.
Launching AMD code is not offered.
"""
_FUNCTION = re.compile(r"(.+\.py):(\w+)")


def _extent(written: str) -> tuple[int, ...]:
    return tuple(map(common.whole_number, re.split("[,x]", written)))


_OPTIONS: dict[str, tuple[Any, str, str]] = {
    "kernel": (str, "NAME", "the kernel or entry point, where there are several"),
    "grid": (_extent, "X[,Y,Z]", "how many workgroups or blocks"),
    "block": (_extent, "X[,Y,Z]", "cuda: threads in a block"),
    "shared-bytes": (common.byte_size, "SIZE", "cuda: dynamic shared memory"),
    "device": (str, "DEVICE", "webgpu, cuda or cuda:N (default: by the code)"),
}


def add_launch(parser: argparse.ArgumentParser, *, second: bool = False) -> None:
    parser.add_argument("args", nargs="*", metavar="ARG", help="the kernel's arguments")
    group = parser.add_argument_group("launching")
    for name, (parse, metavar, meaning) in _OPTIONS.items():
        group.add_argument(f"--{name}", type=parse, metavar=metavar, help=meaning)
    for name, (parse, metavar, _) in _OPTIONS.items() if second else ():
        group.add_argument(f"--b-{name}", type=parse, metavar=metavar, help=f"--{name} for B, if it differs")


def file_of(word: str) -> str:
    function = _FUNCTION.fullmatch(word)
    return function[1] if function else word


def runnable(word: str, args: argparse.Namespace, *, second: bool = False, paired: bool = False) -> "Runnable":
    from gpubin.launch import Launch, cuda
    from gpubin.launch.runner import shader_code

    if function := _FUNCTION.fullmatch(word):
        return _function(function[1], function[2])
    if word.endswith(".py"):
        raise UsageError(f"{word}: name the function too, as {word}:FUNCTION")
    names = [name.replace("-", "_") for name in _OPTIONS]
    options = common.flags(args, *names)
    is_shader = shader_code(Launch(word, 1)) is not None
    if paired and is_shader:
        # These are meant for the other side.
        options |= {"block": None, "shared_bytes": None}
    if second:
        options |= {name: value for name in names if (value := getattr(args, f"b_{name}")) is not None}
    if options["grid"] is None:
        if not is_shader:
            # Do not ask for a grid where no grid would help, as for AMD code.
            with opened(word) as inventory:
                cuda.launchable(inventory, word)
        raise UsageError(f"{word}: say how many {'workgroups' if is_shader else 'blocks'} to launch, with --grid")
    return Launch(word, **{name: value for name, value in options.items() if value is not None})


def _function(path: str, name: str) -> "Runnable":
    import runpy

    check_input(path)
    function = _blaming(path, runpy.run_path, path).get(name)
    if not callable(function):
        raise UsageError(f"{path} defines no function {name}")
    wrapped = functools.partial(_blaming, path, function)
    wrapped.__name__ = f"{path}:{name}"  # type: ignore[attr-defined]
    return wrapped


def _blaming(path: str, function: Any, *args: object) -> Any:
    """Python would exit with 1 for a fault in the user's code, and that status means that the results differ."""
    import traceback

    try:
        # Standard output holds rows and nothing else.
        with contextlib.redirect_stdout(sys.stderr):
            return function(*args)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
        raise InputError(f"{path}{f':{lines[-1]}' if lines else ''}: {type(error).__name__}: {error}") from error


def describe(origin: "Origin") -> str:
    return f"{origin.kernel} on {origin.device}, {origin.driver}"


def warn(*origins: "Origin") -> None:
    terminal.warn(dict.fromkeys(warning for origin in origins for warning in origin.warnings))
