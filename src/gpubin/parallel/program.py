"""Running an outside program, such as a compiler, to its end."""

import sys
from collections.abc import Sequence
from typing import Any

from gpubin.deferred import subprocess


def run_program(command: Sequence[str], *, merged: bool = False, **options: Any) -> tuple[int, str, str]:
    """Its exit status, output and errors, which `merged` puts among the output. Raises `OSError` if it cannot run.

    `options` are those of `subprocess.run`. Paths in the text stay valid, so it is `escaped` before people see it.
    """
    errors = subprocess.STDOUT if merged else subprocess.PIPE
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors, **options)
    except subprocess.TimeoutExpired as error:
        raise TimeoutError(f"did not finish in {error.timeout:.0f} seconds") from None
    encoding = sys.getfilesystemencoding(), "surrogateescape"
    return done.returncode, done.stdout.decode(*encoding), (done.stderr or b"").decode(*encoding)
