"""Demangling in a process that can be lost. A name of 400 characters can expand to terabytes, and the demangler has no
limit and cannot be interrupted. One helper serves the whole program, from the first name that needs it."""

import atexit
import contextlib
import os
import subprocess
import sys
import threading
from typing import NamedTuple

_HELPER = """
import os, signal, sys
sys.path.append(sys.argv[1])
import pycxxfilt

def limit(name, size):
    try:
        import resource
        resource.setrlimit(getattr(resource, name), (size, resource.getrlimit(getattr(resource, name))[1]))
    except (ImportError, OSError, ValueError):
        pass

def timer(seconds):
    if hasattr(signal, "setitimer"):
        signal.setitimer(signal.ITIMER_PROF, seconds)

def serve():
    for line in sys.stdin.buffer:
        longest, room, seconds, name = line[:-1].decode().split(" ", 3)
        if os.path.exists("/proc/self/statm"):
            with open("/proc/self/statm", "rb") as pages:
                data = int(pages.read().split()[5]) * os.sysconf("SC_PAGESIZE")
            limit("RLIMIT_DATA", data + int(room))
        timer(float(seconds))
        try:
            readable = pycxxfilt.demangle(name) or ""
        except ValueError:
            readable = ""
        timer(0)
        limit("RLIMIT_DATA", 256 << 20)
        os.write(1, b"%d %s\\n" % (len(readable), readable[: int(longest)].encode()))
        del readable

limit("RLIMIT_CORE", 0)
limit("RLIMIT_DATA", 256 << 20)
pycxxfilt.demangle("_Z1fv")
# A name that is over a limit ends the process. A fork replaces it far more quickly than a new interpreter would.
while hasattr(os, "fork") and (child := os.fork()):
    if not os.waitpid(child, 0)[1]:
        os._exit(0)
    os.write(1, b"\\n")
try:
    serve()
except MemoryError:
    os._exit(1)
"""


class _Effort(NamedTuple):
    room: int
    """Bytes of memory. This is what stops a name that expands, so the outcome does not depend on the machine's load."""
    seconds: float
    """Of processor time, for work that writes nothing and for systems that do not limit memory."""


_SMALL = _Effort(256 << 10, 0.02)
_LARGE = _Effort(128 << 20, 2)
# Every name gets the small effort. Large efforts are paid for from an allowance, which every name tops up.
_FULL_ALLOWANCE = 2 * _LARGE.room
_EARNED_BY_A_CHARACTER = 256
_allowance = _FULL_ALLOWANCE
_lock = threading.Lock()
# By the id of the process that started it, since a fork must not share its parent's pipes.
_helpers: "dict[int, subprocess.Popen[bytes]]" = {}


def demangle(name: str, longest: int) -> str:
    """The first `longest` characters of the C++ spelling. Empty if there is none, or it takes too much to find."""
    global _allowance
    if not name.isprintable():
        return ""
    with _lock:
        _allowance = min(_allowance + _EARNED_BY_A_CHARACTER * len(name), _FULL_ALLOWANCE)
        answer = _ask(name, longest, _SMALL)
        if answer is None and _allowance >= _LARGE.room:
            answer = _ask(name, longest, _LARGE)
            _allowance -= answer[0] if answer else _LARGE.room
    return answer[1] if answer else ""


def _ask(name: str, longest: int, effort: _Effort) -> tuple[int, str] | None:
    """The length of the whole spelling, and its start. None if the effort was not enough."""
    answer = b""
    try:
        helper = _helper()
        assert helper.stdin and helper.stdout
        helper.stdin.write(f"{longest} {effort.room} {effort.seconds} {name}\n".encode())
        helper.stdin.flush()
        answer = helper.stdout.readline()
    except OSError:
        pass
    finally:
        # Also after Ctrl-C, when the next name would otherwise get this one's answer.
        if not answer.endswith(b"\n"):
            _stop()
    length, _, start = answer[:-1].partition(b" ")
    return (int(length), start.decode()) if length and answer.endswith(b"\n") else None


def _helper() -> "subprocess.Popen[bytes]":
    import pycxxfilt

    if os.getpid() not in _helpers:
        folder = os.path.dirname(os.path.dirname(pycxxfilt.__file__))
        _helpers[os.getpid()] = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _HELPER, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # Out of reach of the terminal's Ctrl-C. It ends when its input does.
            start_new_session=True,
        )
    return _helpers[os.getpid()]


@atexit.register
def _stop() -> None:
    if helper := _helpers.pop(os.getpid(), None):
        with contextlib.suppress(OSError), helper:
            helper.kill()
