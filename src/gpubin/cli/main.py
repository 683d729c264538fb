"""The `gpubin` command. Only the module of the chosen command is imported, which keeps start-up short."""

import argparse
import contextlib
import gc
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from gpubin.cli.commands import COMMANDS, GROUPS, load
from gpubin.version import __version__

_OVERVIEW = """\
usage: gpubin PATH...
       gpubin COMMAND [ARGUMENTS]

Reads the CUDA and ROCm code in environments, images, wheels and libraries, with no toolkit and no GPU.

{commands}
exit status: 0 done, 1 the answer is no, 2 bad usage or input, 3 could not tell in full

example:
  gpubin check .venv --gpu h100
  gpubin torch.whl
  gpubin kernels --help
"""
# What a shell reports for a program that these signals ended.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None and "_ARGCOMPLETE" in os.environ:
        from gpubin.cli.commands import completion

        completion.answer()
    if argv is None:
        # Unwinding, unlike dying, removes unfinished outputs.
        signal.signal(signal.SIGTERM, _terminate)
        # Under nohup it is ignored, and stays so.
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
            signal.signal(signal.SIGHUP, _terminate)
        # Reading makes millions of small objects and no cycles, so frequent collections find nothing.
        gc.set_threshold(500_000, 20, 20)
        # Python gives None for a stream that the caller closed, and `print` then sends notes to standard output.
        sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115
        sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    try:
        return _run(list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        from gpubin.cli.output import terminal

        with contextlib.suppress(OSError):
            terminal.abandon_output()
        return _PIPE_CLOSED
    finally:
        if argv is None:
            # The collections at exit would take a tenth of a short command's time, and free nothing that matters.
            gc.freeze()


def _terminate(number: int, _: object) -> NoReturn:
    raise SystemExit(128 + number)


def _run(words: list[str]) -> int:
    if not words or words[0] in ("-h", "--help"):
        commands = "\n".join(
            f"{title}\n" + "".join(f"  {name:<12}{meaning}\n" for name, meaning in group.items())
            for title, group in GROUPS.items()
        )
        with contextlib.suppress(OSError):
            print(_OVERVIEW.format(commands=commands), end="", file=sys.stdout if words else sys.stderr, flush=True)
        return 0 if words else 2
    if words[0] == "--version":
        print(f"gpubin {__version__}")
        return 0

    from gpubin.cli import common
    from gpubin.cli.output import terminal
    from gpubin.errors import GpubinError, ReadError, RefusedError, WorkerError

    if words[0] not in COMMANDS and words[0].isalpha() and not os.path.lexists(words[0]):
        import difflib

        for close in difflib.get_close_matches(words[0], COMMANDS, 1, 0.7):
            terminal.note(f"{words[0]} is neither a command nor a file; did you mean `gpubin {close}`?")
            return common.BAD_USAGE
    name = words.pop(0) if words[0] in COMMANDS else "summary"
    command, parser = load(name)
    args = command.parse(parser, words) if hasattr(command, "parse") else _parse(parser, words)
    terminal.progress.start()
    try:
        status: int = command.run(args)
    except GpubinError as error:
        terminal.note(str(error))
        for line in getattr(error, "__notes__", ()):
            terminal.detail(line)
        if isinstance(error, ReadError | WorkerError):
            return common.INCOMPLETE
        return common.NO if isinstance(error, RefusedError) else common.BAD_USAGE
    finally:
        terminal.progress.clear()
    return status


def _parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    # Intermixed parsing lets flags come between paths, but mishandles `--` and is slow.
    is_plain = "--" in words or not any(word.startswith("-") for word in words)
    return parser.parse_args(words) if is_plain else parser.parse_intermixed_args(words)
