"""One child process, from both ends of its pipes. A request is a pickled call, and a reply is its result or its error.

It is a new interpreter that imports gpubin and nothing of the caller's. `multiprocessing` would either fork, which is
unsafe with threads or a CUDA context, or run the caller's main module again. `loky` does neither, but it starts more
slowly, imports from the working folder, and loses all its workers when one dies.
"""

import contextlib
import gc
import os
import pickle
import sys
from collections.abc import Callable
from typing import IO

from gpubin import version
from gpubin.deferred import subprocess, tempfile

_START = "import sys; sys.path[:] = sys.argv[1:]; from gpubin.parallel.child import serve; serve()"
# A child of another version, or from another folder, could give other answers.
_GREETING = os.fsencode(f"{version.__version__} {os.path.abspath(__file__)}")
_LENGTH_BYTES = 8
# After each read from a pipe a thread waits for Python's lock, so a reply should need few.
_PIPE_BYTES = 1 << 20


def _send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(len(message).to_bytes(_LENGTH_BYTES, "little"))
    pipe.write(message)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> bytes:
    header = pipe.read(_LENGTH_BYTES)
    size = int.from_bytes(header, "little")
    if len(header) < _LENGTH_BYTES or len(message := pipe.read(size)) < size:
        raise EOFError
    return message


def serve() -> None:
    """Answer requests until the parent goes."""
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    # Whatever a library prints must not pass for a reply.
    os.dup2(2, 1)
    gc.set_threshold(500_000, 20, 20)
    with contextlib.suppress(EOFError, OSError):
        replies.write(_GREETING)
        replies.flush()
        while True:
            _send(replies, _reply(_receive(requests)))
    os._exit(0)


def _reply(request: bytes) -> bytes:
    try:
        return pickle.dumps((pickle.loads(request)(), None), pickle.HIGHEST_PROTOCOL)
    except Exception as error:  # noqa: BLE001 - the parent raises it.
        # Not every error survives pickling.
        with contextlib.suppress(Exception):
            pickle.loads(reply := pickle.dumps((None, error)))
            return reply
        return pickle.dumps((None, RuntimeError(repr(error))))


def follow_parent(parent: int) -> None:
    """Make this child end as soon as its parent does, even in the middle of a call."""
    import threading

    def wait() -> None:
        if sys.platform == "win32":
            import _winapi

            _winapi.WaitForSingleObject(_winapi.OpenProcess(_winapi.SYNCHRONIZE, False, parent), _winapi.INFINITE)
        else:
            import select

            requests = select.poll()
            requests.register(sys.stdin, select.POLLHUP)
            requests.poll()
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


class Child:
    def __init__(self, setup: Callable[[], object] | None, *, lean: bool) -> None:
        """Raises `OSError` if no process can be started. The arguments are those of `Pool`."""
        # In a frozen or embedded program the executable is that program, and must not be run again.
        if getattr(sys, "frozen", False) or not os.path.basename(sys.executable or "").lower().startswith("python"):
            raise OSError("there is no Python interpreter to start")
        flags = ["-P", f"-Xutf8={sys.flags.utf8_mode}", *["-E"] * sys.flags.ignore_environment]
        flags += ["-S"] * lean + ["-s"] * sys.flags.no_user_site + ["-B"] * sys.dont_write_bytecode
        home = os.path.dirname(os.path.dirname(os.path.abspath(version.__file__)))
        self._setup, self._is_ready, self._log = setup, False, None
        if not lean:
            self._log = tempfile.TemporaryFile(buffering=0)
        self._process = subprocess.Popen(
            [sys.executable, *flags, "-c", _START, *(path for path in sys.path if isinstance(path, str)), home],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log or subprocess.DEVNULL,
            # Workers already fill the cores, and NumPy would start a thread for each in every one of them. A backtrace
            # from wgpu would push its message out of the last words.
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "RUST_BACKTRACE": "0"},
            # Ctrl-C is the caller's to handle. On Windows the child gets it only if it shares the console.
            process_group=None if os.name == "nt" else 0,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout
        if sys.platform == "linux":
            import fcntl

            with contextlib.suppress(OSError):
                fcntl.fcntl(self._replies, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def is_ready(self) -> bool:
        """Waits until it has started, or failed to."""
        with contextlib.suppress(EOFError, ValueError):
            # Byte by byte, since something else may have answered, with fewer bytes.
            if not self._is_ready and all(self._replies.read(1) == bytes([byte]) for byte in _GREETING):
                self._is_ready = not self._setup or pickle.loads(self.ask(pickle.dumps(self._setup)))[1] is None
        return self._is_ready

    def ask(self, request: bytes) -> bytes:
        """Raises `EOFError` if the process has ended."""
        try:
            if self._log:
                self._log.truncate(self._log.seek(0))
            _send(self._requests, request)
            return _receive(self._replies)
        except (OSError, ValueError):
            raise EOFError from None

    def stop(self) -> tuple[int, str]:
        """Returns its exit status, or the negated number of the signal that ended it, and its last words."""
        self._process.kill()
        status, words = self._process.wait(), b""
        for pipe in (self._requests, self._replies):
            with contextlib.suppress(OSError):
                pipe.close()
        if self._log:
            # Another thread may be stopping it too.
            with contextlib.suppress(OSError, ValueError), self._log as log:
                log.seek(0)
                words = log.read()
        return status, words[-2000:].decode(errors="replace").strip()
