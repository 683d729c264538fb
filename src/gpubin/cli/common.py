"""Arguments and endings that several commands share."""

import argparse
import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO

from gpubin.cli.output import formats, terminal
from gpubin.errors import UsageError
from gpubin.inventory import binary as binaries
from gpubin.inventory.binary import Binary, inventory_of
from gpubin.inventory.inputs import STANDARD_INPUT
from gpubin.inventory.select import targets_of
from gpubin.io.limits import Limits
from gpubin.io.span import escaped
from gpubin.io.units import format_size, parse_size
from gpubin.model import REQUIREMENTS, Problem

if TYPE_CHECKING:
    from gpubin.rewrite.run import Rewritten

DONE, NO, BAD_USAGE, INCOMPLETE = 0, 1, 2, 3
_PROBLEMS_SHOWN = 40
_OF_AN_IMAGE = "which image of several to read, such as linux/arm64"
INDEX_FLAGS = ("python", "index_url", "extra_index_url", "find_links", "pre")


class _Once(argparse.Action):
    """argparse would keep the last value, and say nothing of the first."""

    def __call__(self, _parser: object, namespace: argparse.Namespace, value: object, _flag: object = None) -> None:
        if getattr(namespace, self.dest) not in (None, value):
            raise argparse.ArgumentError(self, "takes one value; run the command once for each")
        setattr(namespace, self.dest, value)


def whole_number(written: str) -> int:
    if not written.isdecimal():
        raise argparse.ArgumentTypeError(f"{written!r} is not a whole number")
    return min(int(written), sys.maxsize)


def byte_size(written: str) -> int:
    try:
        return parse_size(written)
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_paths(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    meaning = "a library, package, image, archive or folder, or - for standard input"
    meaning += f" (default: {default})" if default else ""
    parser.add_argument("paths", nargs="*", metavar="PATH", help=meaning)
    add_pid(parser)


def add_pid(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--pid", type=whole_number, metavar="N", help="the files that this process has mapped (Linux)")


def add_format(parser: argparse.ArgumentParser, choices: Sequence[str] = formats.FORMATS) -> None:
    parser.add_argument("--format", choices=choices, default="table", help="default: table")


def add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", action="append", metavar="T,T", help="such as sm_90, 'sm_1*' or gfx90a")


def add_filters(parser: argparse.ArgumentParser) -> None:
    add_target(parser)
    parser.add_argument("--kind", action="append", metavar="K,K", help="such as cubin, ptx or amdgpu")


def add_loaded(parser: argparse.ArgumentParser, *, or_copies: bool = True) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--gpu", action="append", metavar="G,G", help="only the code that this GPU would load, such as l4 or local")
    if or_copies:
        add("--relocatable", action="store_true", help="add the copies from before a device link")


def add_reading(parser: argparse.ArgumentParser, platform: str = _OF_AN_IMAGE) -> None:
    group = parser.add_argument_group("reading")
    cores = "how many cores to use (default: all" + (
        ")" if platform == _OF_AN_IMAGE else ", or 1 for an index's wheel)"
    )
    group.add_argument("-j", "--jobs", type=whole_number, metavar="N", help=cores)
    search = group.add_mutually_exclusive_group()
    search.add_argument("--no-search", action="store_true", help="read only the sections known to hold GPU code")
    search.add_argument("--deep-search", action="store_true", help="also find bare zstd frames that hold cubins")
    group.add_argument("--platform", metavar="OS/ARCH", help=platform)
    add_limits(group)


def add_format_and_reading(parser: argparse.ArgumentParser, choices: Sequence[str] = formats.FORMATS) -> None:
    add_format(parser, choices)
    add_reading(parser)


def add_indexes(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("indexes, besides those that pip is configured for").add_argument
    add("-i", "--index-url", metavar="URL", help="the main index, in place of pip's")
    add("--extra-index-url", action="append", metavar="URL", help="another index")
    add("-f", "--find-links", action="append", metavar="PLACE", help="a folder of wheels, or a page of links to them")
    add("--python", metavar="X.Y", help="the Python to choose wheels for (default: the active one)")
    add("--pre", action="store_true", help="allow pre-releases")


def add_cache(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-cache", action="store_true", help="neither use nor keep what was learned about files")


def indexing(args: argparse.Namespace) -> dict[str, Any]:
    return flags(args, *INDEX_FLAGS) | {"cache": not args.no_cache} | reading_with_progress(args)


def add_software(parser: argparse.ArgumentParser) -> None:
    """What a GPU is judged with, and what passes."""
    add = parser.add_argument
    add("--driver", action="append", metavar="N,N", help="the NVIDIA drivers, such as 535 or 535.104.05")
    add("--cuda", action=_Once, metavar="X.Y", help="the CUDA version that the driver supports, such as 12.4")
    add("--rocm", action=_Once, metavar="X.Y", help="the ROCm release, such as 6.3")
    meaning = "the worst verdict that passes (default: jit)"
    add("--require", action=_Once, choices=REQUIREMENTS, help=meaning)
    add("--ignore", action="append", metavar="GLOB", help="waive matching libraries or kernels")


def add_limits(group: argparse._ArgumentGroup) -> None:
    for flag, parse, metavar, meaning in (
        ("--max-unit-bytes", byte_size, "SIZE", "decoded size of one stream (default: 2GiB)"),
        ("--max-input-bytes", byte_size, "SIZE", "decoded size of one input (default: 8GiB)"),
        ("--max-ratio", whole_number, "N", "an input may always decode to N times its size (default: 200)"),
        ("--max-depth", whole_number, "N", "nesting of archives (default: 8)"),
        ("--max-reread", whole_number, "N", "times that tables may cover the same bytes (default: 16)"),
        ("--max-members", whole_number, "N", "empty or tiny members of one input (default: 25000)"),
    ):
        group.add_argument(flag, type=parse, metavar=metavar, help=meaning)


def limits_of(args: argparse.Namespace) -> Limits:
    return Limits(**{name: value for name in Limits.__struct_fields__ if (value := getattr(args, name)) is not None})


def flags(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """These flags, as keyword arguments of the same names."""
    return {name: getattr(args, name) for name in names}


def reading(args: argparse.Namespace) -> dict[str, Any]:
    """The flags of `add_reading`, as the keyword arguments that the public functions take."""
    return flags(args, "deep_search", "jobs", "platform") | {"search": not args.no_search, "limits": limits_of(args)}


def reading_with_progress(args: argparse.Namespace) -> dict[str, Any]:
    return reading(args) | {"progress": terminal.progress.show}


def standard_input() -> BinaryIO:
    if sys.stdin is None or sys.stdin.isatty():
        raise UsageError("- reads standard input, and nothing is piped to it")
    return sys.stdin.buffer


def inputs(paths: Sequence[str]) -> list[str | BinaryIO]:
    return [standard_input() if path == STANDARD_INPUT else path for path in dict.fromkeys(paths)]


@contextlib.contextmanager
def open_inputs(args: argparse.Namespace, paths: Sequence[str] | None = None) -> Iterator[Binary]:
    paths, pid = (args.paths, args.pid) if paths is None else (paths, None)
    if not paths and pid is None:
        raise UsageError("give a PATH to read, - for standard input, or --pid N")
    with binaries.open(inputs(paths), pid=pid, **reading(args)) as binary:
        inventory_of(binary).on_progress = terminal.progress.show
        yield binary
        for note in binary.notes:
            terminal.note(note)


def add_force(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="replace a file that is not an earlier output")


def add_destination(parser: argparse.ArgumentParser) -> None:
    add, where = parser.add_argument, parser.add_mutually_exclusive_group()
    where.add_argument("-o", "--output", metavar="OUT", help="the copy, or a folder to put it in")
    where.add_argument("--in-place", action="store_true", help="replace the files where they are")
    add_force(parser)
    add("--local-version", metavar="LABEL", help="add +LABEL to a changed wheel's version")
    add("--tag", metavar="NAME", help="a changed image's tag (default: the old one, with the GPUs added)")


def rewriting(args: argparse.Namespace) -> dict[str, Any]:
    """The flags that `prune` and `precompile` share. A dry run has no output, and is not in place."""
    if args.output is None and not (args.in_place or args.dry_run):
        raise UsageError("say where to write with -o, or use --in-place or --dry-run")
    where = {} if args.dry_run else flags(args, "output", "in_place")
    return where | flags(args, "gpu", "driver", "force", "local_version", "tag") | reading_with_progress(args)


def summary_of(result: "Rewritten") -> dict[str, Any]:
    return formats.without(result, "rows") | {"path": result.path and escaped(result.path)}


def show_outcome(result: "Rewritten") -> None:
    """The last lines of a rewrite."""
    verified = "; ".join([*result.verified, "nothing was run on a GPU"]) if result.verified else ""
    wrote = escaped(result.path or "") or "nothing (dry run)"
    terminal.say_labelled({"Verified": verified, "Wrote": wrote, "Tagged": " ".join(result.tags)})
    for label, command in (("To undo", result.reinstall), ("To try it", result.probe)):
        if command:
            # It keeps to one line, however long, so that it can be pasted.
            terminal.say(f"{label:<12}{command}")


def add_one_file(parser: argparse.ArgumentParser) -> None:
    add_paths(parser)
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the file to write")
    add_force(parser)
    add_reading(parser)


def write_one_file(write: Callable[..., Sequence[Problem]], args: argparse.Namespace) -> int:
    """Run a command that turns its inputs into one file."""
    with open_inputs(args) as binary:
        problems = write(binary, args.output, force=args.force)
        if next(binary.objects(), None) is None:
            explain_empty(binary, "GPU code")
    terminal.say(f"Wrote {args.output} ({format_size(os.path.getsize(args.output))})")
    return finish(problems)


def finish(problems: Sequence[Problem], *, failed: bool = False, undecided: bool = False) -> int:
    """Print the problems, and give the exit status."""
    for problem in problems[:_PROBLEMS_SHOWN]:
        terminal.note(str(problem))
    if len(problems) > _PROBLEMS_SHOWN:
        terminal.note(f"and {len(problems) - _PROBLEMS_SHOWN:,} more problems; --format json lists them all")
    return NO if failed else INCOMPLETE if problems or undecided else DONE


def explain_empty(binary: Binary, wanted: str, gpus: Sequence[str] | None = None) -> None:
    """Say why a command has no rows."""
    if found := list(binary.objects()):
        wanted += f" for {','.join(gpus)}" if gpus else ""
        kinds, targets = ", ".join(sorted({code.kind for code in found})), " ".join(targets_of(found))
        terminal.note(f"no {wanted} to show; there is {kinds} code for {targets or 'unknown targets'}")
    elif binary.problems:
        terminal.note("no GPU code in what could be read")
    else:
        titles = inventory_of(binary).titles()
        terminal.note(f"no GPU code in {titles[0] if len(titles) == 1 else 'these inputs'}")
