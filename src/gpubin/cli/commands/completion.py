"""Print the script that makes a shell complete gpubin's commands, flags and GPU names."""

import argparse
import os
import re

import argcomplete

from gpubin.cli import commands, common
from gpubin.loading.gpus import gpus

EXAMPLES = ['eval "$(gpubin completion bash)"', "gpubin completion fish | source"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=["bash", "zsh", "fish", "powershell"])


def run(args: argparse.Namespace) -> int:
    print(argcomplete.shellcode(["gpubin"], shell=args.shell))
    return common.DONE


def answer() -> None:
    """Reply to the shell's script, and exit. Only the command that is being typed is imported."""
    words = os.environ.get("COMP_LINE", "").split()
    parser = argparse.ArgumentParser(prog="gpubin")
    parser.add_argument("--version", action="store_true")
    choices = parser.add_subparsers()
    for name, meaning in commands.COMMANDS.items():
        own = [commands.load(name)[1]] if words[1:2] == [name] else []
        choices.add_parser(name, help=meaning, parents=own, add_help=False)
        for action in (action for parent in own for action in parent._actions if action.dest == "gpu"):
            vars(action)["completer"] = _gpu_names
    argcomplete.autocomplete(parser, always_complete_options=False)


def _gpu_names(prefix: str, **_: object) -> list[str]:
    """Names are offered without the characters that would need quotes, and after any that the list has already."""
    earlier = prefix[: prefix.rfind(",") + 1]
    products = gpus()
    names = {"local", *(re.sub(r"[\s()-]", "", product.name).lower() for product in products)}
    return [earlier + name for name in sorted(names | {product.target for product in products})]
