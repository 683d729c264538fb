"""Annotations and the step summary of GitHub Actions.

Specification: https://docs.github.com/en/actions/reference/workflows-and-actions/workflow-commands
The escapes are those that the runner undoes, in ActionCommand.cs.
"""

import os
import re

from gpubin.cli.output import terminal
from gpubin.io.output import writing

_MESSAGE_ESCAPES = {ord(character): f"%{ord(character):02X}" for character in "%\r\n"}
_PROPERTY_ESCAPES = {ord(character): f"%{ord(character):02X}" for character in "%\r\n:,"}
# The runner obeys a line that starts with `::` after any spaces, and the older `##[` anywhere in a line.
_COMMAND = re.compile(r"(?m)^([^\S\n]*:)(?=:)|(##)(?=\[)")


def annotate(level: str, title: str, lines: list[str], file: str | None = None) -> None:
    fields = {"title": title}
    if file is not None:
        fields["file"] = os.path.relpath(file, os.environ.get("GITHUB_WORKSPACE") or None).replace(os.sep, "/")
    written = ",".join(f"{key}={terminal.printable(text).translate(_PROPERTY_ESCAPES)}" for key, text in fields.items())
    message = "\n".join(map(terminal.printable, lines)).translate(_MESSAGE_ESCAPES)
    terminal.write(f"::{level} {written}::{message}\n".encode())


def log(text: str) -> None:
    """Names from an input must not pass for commands."""
    terminal.write(_COMMAND.sub(r"\1\2\\", text).encode())


def add_to_summary(markdown: str) -> None:
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        with writing(path), open(path, "ab") as file:
            file.write(f"\n{markdown}\n".encode())
