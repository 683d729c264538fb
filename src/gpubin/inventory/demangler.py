"""Demangling in a process that can be lost. A name of 400 characters can expand to terabytes, and the demangler has no
limit and cannot be interrupted. One helper serves the whole program, from the first name that needs it."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

import pycxxfilt

if TYPE_CHECKING:
    from gpubin.parallel.pool import Pool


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
_RESTING_BYTES = 256 << 20


def demangle_all(names: Sequence[str], longest: int) -> list[str]:
    """The first `longest` characters of each C++ spelling. Empty if there is none, or it takes too much to find."""
    global _allowance
    asked, spellings = list(filter(str.isprintable, names)), {}
    with _lock:
        # A call to the helper costs several times what an ordinary name does. If one name ends it, each goes alone.
        together = _ask(asked, longest, _SMALL) if len(asked) > 1 else None
        for at, name in enumerate(asked):
            _allowance = min(_allowance + _EARNED_BY_A_CHARACTER * len(name), _FULL_ALLOWANCE)
            answer = together[at : at + 1] if together else _ask([name], longest, _SMALL)
            if answer is None and _allowance >= _LARGE.room:
                answer = _ask([name], longest, _LARGE)
                _allowance -= answer[0][0] if answer else _LARGE.room
            spellings[name] = answer[0][1] if answer else ""
    return [spellings.get(name, "") for name in names]


def _ask(names: list[str], longest: int, effort: _Effort) -> list[tuple[int, str]] | None:
    """The length of each whole spelling, and its start. None if the effort was not enough for one of them."""
    from gpubin.errors import WorkerError

    try:
        return _helper(os.getpid()).call(partial(_demangle_within, names, longest, *effort))
    except (OSError, WorkerError):
        return None


@cache
def _helper(_pid: int) -> "Pool":
    """One for each process, since a fork must not share its parent's pipes."""
    # The helper imports this module too, and starts sooner without the pool.
    from gpubin.parallel.pool import Pool

    return Pool(1, _become_replaceable, lean=True)


def _become_replaceable() -> None:
    """A name that is over a limit ends the process. A fork replaces it far more quickly than a new interpreter would.

    Each fork returns from here, and that None is the reply to the name that ended the one before.
    """
    _limit("RLIMIT_CORE", 0)
    _limit("RLIMIT_DATA", _RESTING_BYTES)
    pycxxfilt.demangle("_Z1fv")
    while hasattr(os, "fork") and (fork := os.fork()):
        if not os.waitpid(fork, 0)[1]:
            os._exit(0)


def _demangle_within(names: list[str], longest: int, room: int, seconds: float) -> list[tuple[int, str]]:
    answers = []
    for name in names:
        with contextlib.suppress(OSError):
            status = _memory_status()
            _limit("RLIMIT_DATA", int(os.pread(status, 256, 0).split()[5]) * os.sysconf("SC_PAGESIZE") + room)
        _set_timer(seconds)
        try:
            readable = pycxxfilt.demangle(name) or ""
        except ValueError:
            readable = ""
        except MemoryError:
            os._exit(1)
        _set_timer(0)
        _limit("RLIMIT_DATA", _RESTING_BYTES)
        answers.append((len(readable), readable[:longest]))
    return answers


@cache
def _memory_status() -> int:
    """Each fork of the helper opens its own, once."""
    return os.open("/proc/self/statm", os.O_RDONLY)


def _limit(name: str, size: int) -> None:
    if sys.platform != "win32":
        import resource

        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(getattr(resource, name), (size, resource.getrlimit(getattr(resource, name))[1]))


def _set_timer(seconds: float) -> None:
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)
