"""One worker process, from both ends of its pipes.

It is a new interpreter that imports gpubin and nothing of the caller's. `multiprocessing` would either fork, which is
unsafe with threads or a CUDA context, or run the caller's main module again.
"""

import contextlib
import gc
import os
import pickle
import sys
from typing import IO

from gpubin import version

_START = "import sys; sys.path[:] = sys.argv[1:]; from gpubin.parallel.child import serve; serve()"
# A worker of another version, or from another folder, could give other answers.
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
    """Answer each pickled call with its pickled result, or with nothing if it fails, until the input ends."""
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    # Whatever a library prints must not pass for a reply.
    os.dup2(2, 1)
    gc.set_threshold(50_000, 20, 20)
    replies.write(_GREETING)
    replies.flush()
    with contextlib.suppress(EOFError):
        while True:
            request = _receive(requests)
            try:
                reply = pickle.dumps(pickle.loads(request)(), pickle.HIGHEST_PROTOCOL)
            except Exception:  # noqa: BLE001 - the caller repeats the work, and meets the error itself.
                reply = b""
            _send(replies, reply)


class Child:
    def __init__(self) -> None:
        """Raises `OSError` if no process can be started."""
        import subprocess

        # In a frozen or embedded program the executable is that program, and must not be run again.
        if getattr(sys, "frozen", False) or not os.path.basename(sys.executable or "").lower().startswith("python"):
            raise OSError("there is no Python interpreter to start")
        flags = ["-S", "-P", f"-Xutf8={sys.flags.utf8_mode}", *["-E"] * sys.flags.ignore_environment]
        flags += ["-B"] * sys.dont_write_bytecode
        home = os.path.dirname(os.path.dirname(os.path.abspath(version.__file__)))
        self._process = subprocess.Popen(
            [sys.executable, *flags, "-c", _START, *(each for each in sys.path if isinstance(each, str)), home],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # Workers already fill the cores, and NumPy would start a thread for each in every one of them.
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            # Ctrl-C is the caller's to handle. On Windows the worker gets it only if it shares the console.
            process_group=None if os.name == "nt" else 0,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout
        self._has_greeted = False
        if sys.platform == "linux":
            import fcntl

            with contextlib.suppress(OSError):
                fcntl.fcntl(self._replies, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def is_ready(self) -> bool:
        """Waits until it has started, or failed to."""
        # Byte by byte, since something else may have answered, with fewer bytes.
        self._has_greeted = self._has_greeted or all(self._replies.read(1) == bytes([each]) for each in _GREETING)
        return self._has_greeted

    def ask(self, request: bytes) -> bytes:
        """Raises `EOFError` if the process has ended."""
        try:
            _send(self._requests, request)
            return _receive(self._replies)
        except (OSError, ValueError):
            raise EOFError from None

    def stop(self) -> int:
        """Returns its exit status, or the negated number of the signal that ended it."""
        self._process.kill()
        status = self._process.wait()
        for pipe in (self._requests, self._replies):
            with contextlib.suppress(OSError):
                pipe.close()
        return status
