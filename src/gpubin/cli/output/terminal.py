"""Standard output and standard error. Text from an input passes through `printable` before it reaches either."""

import contextlib
import io
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Mapping

from gpubin.errors import OutputError, cause

# Control characters, the marks that reorder or break a line, and what no encoding can write.
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# A space at which `say_wrapped` does not break a line.
GLUE = "\N{NO-BREAK SPACE}"
_STYLES = {"bold": "1", "dim": "2", "red": "31", "green": "32", "yellow": "33", "cyan": "36"}


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode().replace("\x7f", "\\x7f"), text)


def width() -> int | None:
    """The terminal's width. Output that goes to a pipe or file has none, unless COLUMNS sets one."""
    if (columns := os.environ.get("COLUMNS", "")).isdecimal() and int(columns):
        return int(columns)
    try:
        return os.get_terminal_size(sys.stdout.fileno()).columns or 80
    except (OSError, ValueError):
        return None


def cells(text: str) -> int:
    if text.isascii():
        return len(text)
    from wcwidth import wcswidth

    return wcswidth(printable(text))


def cut(text: str, room: int | None, *, keep_end: bool = False) -> str:
    if room is None or cells(text) <= room:
        return text
    kept = (text[::-1] if keep_end else text)[: max(room - 3, 0)]
    while kept and cells(kept) > room - 3:
        kept = kept[:-1]
    return ("..." + kept[::-1] if keep_end else kept + "...")[:room]


def styled(text: str, style: str | None) -> str:
    if not style or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb" or not sys.stdout.isatty():
        return text
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m"


class _Progress:
    """One status line on standard error, for a person at a terminal, once the work has proved slow."""

    _next, _showing = 0.0, False

    def start(self) -> None:
        self._next = time.monotonic() + 0.5

    def show(self, message: str) -> None:
        if time.monotonic() < self._next:
            return
        self._next = time.monotonic() + 0.1
        if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            verb, _, rest = printable(message).partition(" ")
            room = (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - len(verb) - 2
            sys.stderr.write(f"\r{verb} {cut(rest, max(room, 4), keep_end=True)}\x1b[K")
            sys.stderr.flush()
            self._showing = True

    def clear(self) -> None:
        if self._showing:
            sys.stderr.write("\r\x1b[K")
            sys.stderr.flush()
            self._showing = False


progress = _Progress()


def write(data: bytes | bytearray | str) -> None:
    """Bytes are UTF-8 for programs. Text is for people, in their terminal's encoding."""
    progress.clear()
    if isinstance(data, str):
        data = data.encode(sys.stdout.encoding or "utf-8", "backslashreplace")
    try:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        abandon_output()
        raise OutputError(f"standard output: cannot write: {cause(error)}") from None


def captured(show: Callable[..., object], *arguments: object) -> str:
    """What `show` writes, without colour, for a place other than the terminal."""
    output = io.TextIOWrapper(io.BytesIO(), encoding="utf-8")
    with contextlib.redirect_stdout(output):
        show(*arguments)
    return output.buffer.getvalue().decode()


def abandon_output() -> None:
    """Stop Python from trying to flush a dead standard output again at exit, and complaining."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def say(line: str = "", style: str | None = None) -> None:
    write(styled(printable(line), style) + "\n")


def say_heading(line: str) -> None:
    say()
    say(line, "bold")


def say_wrapped(text: str, first: str = "", style: str | None = None) -> None:
    """A paragraph, with later lines indented as far as `first` reaches."""
    import textwrap

    room = max(min(width() or 120, 120), len(first) + 20)
    wrapper = textwrap.TextWrapper(room, first, " " * len(first), break_on_hyphens=False)
    for line in wrapper.wrap(printable(text)):
        say(line.replace(GLUE, " "), style)


def say_labelled(texts: Mapping[str, str], indent: str = "") -> None:
    """A paragraph beside each label. An empty one is left out."""
    for label, text in texts.items():
        say_wrapped(text, f"{indent + label:<12}")


def note(message: str) -> None:
    progress.clear()
    print(f"gpubin: {printable(message)}", file=sys.stderr)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        note(f"warning: {warning}")


def detail(text: str) -> None:
    """Lines that follow a note, such as a compiler's own message."""
    for line in text.rstrip().split("\n"):
        print(printable(line.rstrip("\r").expandtabs()), file=sys.stderr)
