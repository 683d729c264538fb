"""Run benchmarks and print a Markdown table. Exit 1 if a target is missed, 2 if a benchmark could not run."""

import argparse
import compileall
import importlib
import os
import pkgutil
import platform
import sys
import tempfile
from pathlib import Path

import pytest

import gpubin
from benchmarks import timing


def discover():
    found = {}
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if not module.name.startswith("_"):
            area = importlib.import_module(f"benchmarks.{module.name}")
            found |= {f"{module.name}.{name}": run for name, run in getattr(area, "BENCHMARKS", {}).items()}
    return found


def main():
    benchmarks = discover()
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, epilog=f"names: {' '.join(benchmarks)}"
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="an area, or one benchmark (default: all)")
    parser.add_argument("--runs", type=int, default=3, help="runs of each command; the best counts (default: 3)")
    args = parser.parse_args()
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    chosen = {} if args.names else benchmarks
    for name in args.names:
        matches = {key: run for key, run in benchmarks.items() if name in (key, *key.split("."))}
        if not matches:
            parser.error(f"no benchmark is called {name}; choose from {' '.join(benchmarks)}")
        chosen |= matches

    # An installed package has its bytecode, whatever PYTHONDONTWRITEBYTECODE says.
    compileall.compile_dir(Path(gpubin.__file__).parent, quiet=1)
    cores = len(os.sched_getaffinity(0))
    print(f"{cores} cores, {platform.machine()}, Python {platform.python_version()}, best of {args.runs}\n")
    print(timing.HEADER, flush=True)
    status = 0
    for name, run in chosen.items():
        with tempfile.TemporaryDirectory(prefix="gpubin-bench-") as scratch:
            try:
                for row in run(args.runs, Path(scratch)):
                    print(row, flush=True)
                    status = max(status, int(not row.met))
            except (pytest.skip.Exception, pytest.fail.Exception) as missing:  # how the tests report a missing tool
                print(f"{name} did not run: {missing}", file=sys.stderr)
                status = 2
    return status


sys.exit(main())
