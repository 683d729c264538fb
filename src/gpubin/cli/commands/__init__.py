"""The table of commands. Each is the module of its name in this package."""

import argparse
import importlib
from functools import partial
from types import ModuleType
from typing import NoReturn

GROUPS = {
    "Will it work?": {
        "check": "will it work on this GPU, and what mends it if not?",
        "find": "which is the newest version that works, before you install it?",
        "gpus": "the GPUs known by name",
    },
    "Change a package": {
        "prune": "make it smaller, for some GPUs only",
        "precompile": "add machine code for a GPU, compiled from the PTX",
    },
    "Look inside": {
        "summary": "what GPU code is here, in a few lines (the default)",
        "list": "one row per code object",
        "kernels": "one row per kernel, with its resources",
        "show": "one kernel in full, with its disassembly",
        "size": "where the bytes go",
        "report": "write one self-contained HTML page",
        "extract": "write the decoded code objects to a folder",
        "scan": "write Parquet tables for many packages",
    },
    "Guard a release": {
        "gate": "check, size and diff as one verdict, set in pyproject.toml",
        "snapshot": "write a baseline for diff",
        "diff": "what changed between two builds",
    },
    "Build and run kernels": {
        "build": "compile a source into one code object per architecture",
        "manifest": "pin replacement kernels to the PTX that they replace",
        "run": "launch a kernel on .npy arrays",
        "compare": "run two kernels on the same inputs, and compare the results",
    },
    "Set up": {
        "cache": "show or clear what is remembered between runs",
        "completion": "print the script for completion in a shell",
    },
}
COMMANDS = {name: meaning for group in GROUPS.values() for name, meaning in group.items()}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """It quotes the words that it cannot use, which may be an address with a password."""
        from gpubin.packages.index.addresses import without_secrets

        super().error(without_secrets(message))


def load(name: str) -> tuple[ModuleType, argparse.ArgumentParser]:
    from gpubin.cli.output import terminal

    command = importlib.import_module(f"{__name__}.{name}")
    parser = _Parser(
        prog=f"gpubin {name}",
        description=command.__doc__,
        epilog="example:\n" + "".join(f"  {line}\n" for line in command.EXAMPLES),
        # Left to find the width itself, argparse imports three compression libraries for every command.
        formatter_class=partial(argparse.RawDescriptionHelpFormatter, width=(terminal.width() or 80) - 2),
        # An abbreviation that works today would stop a later release from adding a flag.
        allow_abbrev=False,
    )
    command.add_arguments(parser)
    return command, parser
