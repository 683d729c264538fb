"""Compile HIP or CUDA source into one code object for each architecture, with a cache.

Words after `--` go to the compiler as they are.
"""

import argparse

from gpubin.cli import common
from gpubin.cli.output import formats, table, terminal
from gpubin.io.units import counted
from gpubin.toolchain.build import Build, Built, build
from gpubin.toolchain.plan import LAYOUTS

EXAMPLES = [
    "gpubin build gemm.hip --arch gfx90a:xnack+,gfx942,gfx1100 -o kernels",
    "gpubin build gemm.cu --arch sm_90a,compute_90 -o kernels --bundle gemm.fatbin -- --use_fast_math",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="a HIP, CUDA or PTX source file")
    add("--arch", action="append", required=True, metavar="T,T", help="such as gfx90a:xnack+, sm_90a or compute_90")
    add("-o", "--output", required=True, metavar="DIR", help="the folder to write to")
    add("--layout", choices=LAYOUTS, default="plain", help="how outputs are named (default: plain)")
    add("--bundle", metavar="FILE", help="also pack the results as an offload bundle or a fatbinary")
    add("--compress", action="store_true", help="compress the bundle, as a name that ends in .ccob does")
    add("--timings", action="store_true", help="show how long each phase took")
    add("-j", "--jobs", type=common.whole_number, metavar="N", help="compiles at once (default: one for each core)")
    common.add_force(parser)
    common.add_format(parser)

    add = parser.add_argument_group("compiling").add_argument
    add("-I", "--include", action="append", default=[], metavar="DIR", help="look for headers here")
    add("-D", "--define", action="append", default=[], metavar="NAME[=VALUE]", help="define a macro")
    add("--compiler", action="append", metavar="PATH", help="clang++, amdclang++, hipcc, nvcc, or a wrapper of one")
    add("--asan", action="store_true", help="add the address sanitizer (gfx targets with xnack+)")
    add("--build-id", nargs="?", const="sha1", default="sha1", metavar="KIND", help="sha1 (default), md5, none, ...")
    add("--save-temps", action="store_true", help="keep the intermediate files in OUTPUT.temps beside each output")

    add = parser.add_argument_group("cache").add_argument
    add("--cache-dir", metavar="DIR", help="default: GPUBIN_CACHE_DIR, or the user's cache folder")
    add("--no-cache", action="store_true", help="neither read nor write the cache")


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    end = words.index("--") if "--" in words else len(words)
    args = parser.parse_intermixed_args(words[:end])
    args.flags = words[end + 1 :]
    return args


def run(args: argparse.Namespace) -> int:
    compiling = common.flags(args, "arch", "include", "define", "flags", "compiler", "asan", "build_id", "jobs")
    writing = common.flags(args, "layout", "bundle", "compress", "save_temps", "force", "cache_dir")
    show = terminal.progress.show
    result = build(args.sources, args.output, **compiling, **writing, cache=not args.no_cache, progress=show)
    terminal.progress.clear()
    for messages in dict.fromkeys(row.messages for row in result.rows if row.messages):
        terminal.detail(messages)
    if args.format == "table":
        _show(result, args.output)
    else:
        summary = {"bundle": result.bundle, "notes": result.notes, "timings": result.timings}
        formats.write_rows(args.format, result.rows, Built, summary=summary)
    for note in result.notes:
        terminal.note(note)
    if args.timings:
        _show_timings(result)
    return common.DONE


def _show(result: Build, folder: str) -> None:
    built, cached = result.rows, sum(row.cached for row in result.rows)
    rows = [formats.as_row(one) | {"how": "cached" if one.cached else f"compiled ({one.reason})"} for one in built]
    table.write_table(rows, ["target", "path", "how"])
    packed = f", and {result.bundle}" if result.bundle else ""
    terminal.say(f"Wrote {counted(len(rows), 'file')} to {folder} ({cached} from the cache){packed}")


def _show_timings(result: Build) -> None:
    terminal.note("timings, in seconds")
    for phase, seconds in (*result.timings.items(), ("total", sum(result.timings.values()))):
        terminal.detail(f"{seconds:9.3f}  {phase}")
        for row in result.rows if phase == "compile" else ():
            if row.seconds is not None:
                terminal.detail(f"{row.seconds:9.3f}    {row.source} for {row.target}")
