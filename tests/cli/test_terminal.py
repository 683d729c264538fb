"""The command as a process: pipes, Ctrl-C, terminals, and names that try to be more than text."""

import contextlib
import csv
import io
import os
import re
import signal
import subprocess
import sys

import pytest

from tests.support.builders import amd, cuda, hosts
from tests.support.builders.cuda import Function
from tests.support.cli import SAMPLES, pick, rows, run, save

GPUBIN = [sys.executable, "-m", "gpubin"]
COLOUR = re.compile(r"\x1b\[(?:\d+;)*(?:3[0-8]|4[0-8]|9[0-7])(?:;\d+)*m")
ESCAPES = "a\x1b]0;title\x07\x1b[2J\x9b31m\r\x08\u202e[/bold]z"
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and a pseudo-terminal")


def named(tmp_path, *names):
    return save(tmp_path, cuda.cubin(80, [Function(name) for name in names]))


def on_terminal(*args, columns=100, **environment):
    """What a terminal receives from both output streams."""
    import pty
    import termios

    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (40, columns))
    inherited = {key: value for key, value in os.environ.items() if key not in ("NO_COLOR", "COLUMNS")}
    env = inherited | {"TERM": "xterm-256color"} | environment
    with subprocess.Popen([*GPUBIN, *args], stdin=theirs, stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        received = b""
        with contextlib.suppress(OSError):  # Linux reports the far end's closing as an error
            while chunk := os.read(ours, 65536):
                received += chunk
    os.close(ours)
    assert process.returncode == 0, received
    return received.decode()


@pytest.fixture
def many_rows(tmp_path):
    """Far more output than a pipe holds, so the command is still running when the first line arrives."""
    code = cuda.cubin(80, [Function(f"kernel_{n}") for n in range(200)])
    return save(tmp_path, cuda.fatbin(*[cuda.entry(code, codec="zstd")] * 100))


def started(*args):
    process = subprocess.Popen(
        [*GPUBIN, *args],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A shell starts background jobs with Ctrl-C ignored, and children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert process.stdout.readline()
    return process


@posix
@pytest.mark.parametrize("form", ["table", "jsonl", "csv"])
def test_head_ends_it_quietly(form, many_rows):
    with started("kernels", many_rows, "--format", form) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode in (0, 128 + signal.SIGPIPE, -signal.SIGPIPE)


@posix
def test_ctrl_c_ends_it_quietly(many_rows):
    with started("kernels", many_rows, "--format", "jsonl") as process:
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=60)
    assert process.returncode in (128 + signal.SIGINT, -signal.SIGINT)
    assert b"Traceback" not in errors and b"KeyboardInterrupt" not in errors


@posix
@pytest.mark.parametrize("command", [[], ["kernels"]])
def test_no_color(command):
    shown = on_terminal(*command, SAMPLES / "minimal/both-vendors.so", NO_COLOR="1")
    assert "gfx900" in shown
    assert not COLOUR.search(shown)


@posix
@pytest.mark.parametrize("columns", [80, 120])
def test_tables_are_cut_to_the_terminal(columns, tmp_path):
    shown = on_terminal("kernels", named(tmp_path, "long_" * 100), columns=columns, NO_COLOR="1")
    lines = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", shown).splitlines()
    assert "long_" in shown
    assert max(map(len, lines)) <= columns


def test_pipes_get_neither_colour_nor_progress():
    done = subprocess.run([*GPUBIN, SAMPLES], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
    assert b"gfx900" in done.stdout and b"\x1b" not in done.stdout


@pytest.mark.parametrize("command", [[], ["list"], ["kernels", "--params"], ["extract", "-o", "out"]], ids=str)
def test_no_control_character_reaches_the_terminal(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    members = {
        f"{ESCAPES}.cubin": cuda.cubin(80, [Function(ESCAPES)]),
        f"{ESCAPES}.damaged": cuda.fatbin()[:-9],
        "section.so": hosts.elf({ESCAPES: cuda.fatbin()}),
        "target.co": amd.bundle((amd.entry_id("gfx900" + ESCAPES), amd.code_object())),
        "split.so": amd.kpack_split(ESCAPES, [ESCAPES]),
    }
    result = run(*command, save(tmp_path, hosts.zipped(members)))
    assert result.code == 3
    assert not set(result.out + result.err) & set("\x1b\x07\x9b\r\x08\u202e")


@pytest.mark.parametrize("form", ["jsonl", "csv", "markdown"])
def test_no_escape_character_in_other_formats(form, tmp_path):
    result = run("kernels", named(tmp_path, ESCAPES), "--format", form)
    assert result.code == 0
    assert not set(result.out) & set("\x1b\x07\x08")


def test_json_keeps_odd_names_exactly(tmp_path):
    names = [ESCAPES, 'quote"\\', "line\nbreak", "=1+1", "名前"]
    assert pick(rows("kernels", named(tmp_path, *names)), "name") == names


def test_no_formula_reaches_a_csv_cell(tmp_path):
    names = ["=1+1", "+1+1", "-1+1", "@SUM(A1)", "\t=1+1", "\r=1+1", 'a",=1+1', "a\n=1+1"]
    path = save(tmp_path, hosts.zipped({"=member()": named(tmp_path, *names).read_bytes()}))
    header, *table = csv.reader(io.StringIO(run("kernels", path, "--format", "csv").out, newline=""))
    assert [len(row) for row in table] == [len(header)] * len(names)
    assert not [cell for row in table for cell in row if cell.startswith(("=", "+", "-", "@", "\t", "\r"))]


def test_names_stay_text_in_markdown(tmp_path):
    names = ["a|b", "a\\|b", "a\nb", "<img src=x>", "[link](x)", "`<b>`", "*a*", "&lt;"]
    markdown_it = pytest.importorskip("markdown_it")
    text = run("kernels", named(tmp_path, *names), "--format", "markdown").out
    html = markdown_it.MarkdownIt().enable("table").render(text)
    assert html.count("<tr>") == 1 + len(names)
    assert set(re.findall(r"<(\w+)", html)) <= {"table", "thead", "tbody", "tr", "th", "td", "code"}
    assert "a|b" in html and "&amp;lt;" in html


@pytest.mark.parametrize("form", ["table", "json", "jsonl", "csv", "markdown"])
def test_invalid_utf8_does_not_crash_a_writer(form, tmp_path):
    data = hosts.ar({b"caf\xe9.o": cuda.cubin(80, [Function(b"bad\xff\xed\xa0\x80name"), Function(b"_Z2\xff\xfev")])})
    result = run("kernels", save(tmp_path, data), "--format", form)
    assert result.code == 0
    assert "bad" in result.out


def test_output_to_a_stream_that_is_not_utf8(tmp_path):
    path = save(tmp_path, hosts.zipped({"名前.so": cuda.cubin(80, [Function("名前")])}))
    for command in ([], ["kernels"]):
        env = os.environ | {"PYTHONIOENCODING": "ascii"}
        done = subprocess.run([*GPUBIN, *command, path], capture_output=True, env=env, timeout=60)
        assert done.returncode == 0, done.stderr
