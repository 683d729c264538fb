"""Shaders compile and run in a child process, which is started once and then reused.

wgpu's native code aborts the process on some invalid shaders, and a driver can crash on a valid one. No check made in
advance rules both out. A child also lets an interrupt end a shader that never returns.
"""

import atexit
import contextlib
import importlib.util
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from typing import Any, NamedTuple, overload

from gpubin.errors import GpubinError, MissingExtraError, RefusedError
from gpubin.launch.arguments import Array
from gpubin.launch.interface import LaunchError


class Compile(NamedTuple):
    source: str
    code: str | bytes


class Dispatch(NamedTuple):
    source: str
    code: str | bytes
    entry: str
    grid: tuple[int, int, int]
    places: list[tuple[int, int, str]]
    contents: list[bytes]


class DeviceInfo(NamedTuple):
    name: str
    driver: str
    limits: dict[str, int]


class Failure(NamedTuple):
    message: str
    detail: str = ""
    refused: bool = False


class _Child:
    def __init__(self) -> None:
        self.owner = os.getpid()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", "from gpubin.launch.shader_server import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "RUST_BACKTRACE": "0"},
        )

    def exchange(self, request: object) -> Any:
        assert self.process.stdin and self.process.stdout
        self._log.seek(0)
        self._log.truncate()
        pickle.dump(request, self.process.stdin, pickle.HIGHEST_PROTOCOL)
        self.process.stdin.flush()
        return pickle.load(self.process.stdout)

    def stop(self) -> str:
        """End it, and give its last words."""
        self.process.kill()
        self.process.wait()
        for pipe in filter(None, (self.process.stdin, self.process.stdout)):
            with contextlib.suppress(OSError):
                pipe.close()
        with self._log as log:
            log.seek(0)
            return log.read()[-2000:].decode(errors="replace").strip()


_child: _Child | None = None
_lock = threading.Lock()


@atexit.register
def stop() -> str:
    global _child
    child, _child = _child, None
    # After a fork, the child belongs to the process that started it.
    return child.stop() if child and child.owner == os.getpid() else ""


@overload
def ask(request: Compile) -> DeviceInfo: ...
@overload
def ask(request: Dispatch) -> dict[int, Array]: ...
def ask(request: Compile | Dispatch) -> Any:
    global _child
    if importlib.util.find_spec("wgpu") is None:
        raise MissingExtraError("wgpu", "webgpu")
    with _lock:
        if _child is None or _child.owner != os.getpid() or _child.process.poll() is not None:
            stop()
            _child = _Child()
        try:
            answer = _child.exchange(request)
        except (EOFError, OSError, pickle.UnpicklingError):
            answer = Failure(
                f"{request.source}: wgpu or the driver crashed on this shader, which may be invalid", stop()
            )
        except BaseException:
            stop()
            raise
        if isinstance(answer, Failure) and not answer.refused:
            stop()  # Its device may be lost, or may not have opened.
    if not isinstance(answer, Failure):
        return answer
    error: GpubinError = RefusedError(answer.message) if answer.refused else LaunchError(answer.message)
    if answer.detail:
        error.add_note(answer.detail)
    raise error
