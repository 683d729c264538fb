"""Child processes that start when they are needed, and are reused. One that dies costs only the call that it had."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar, cast

from gpubin.errors import WorkerError

if TYPE_CHECKING:
    from gpubin.parallel.child import Child

R = TypeVar("R")


class StartError(OSError):
    """No process could be started, so the call was not made."""


class Pool:
    """Any thread may call. A fork of the caller must make a pool of its own."""

    def __init__(self, size: int, setup: Callable[[], object] | None = None, *, lean: bool = False) -> None:
        """Each child first calls `setup`. A `lean` one starts sooner: it skips `site`, and leaves no last words."""
        self._size, self._setup, self._lean = size, setup, lean
        self._can_start = True
        self._owner = os.getpid()
        self._children: list[Child] = []
        self._idle: list[Child] = []
        self._changed = threading.Condition()
        weakref.finalize(self, _stop_all, self._children, self._owner)

    def call(self, work: Callable[[], R]) -> R:
        """What `work` returns or raises in a child. Raises `WorkerError` if the child dies, or `StartError`."""
        import pickle

        result, error = pickle.loads(self._ask(pickle.dumps(work, pickle.HIGHEST_PROTOCOL)))
        if error is not None:
            raise error
        return cast(R, result)

    def stop(self) -> None:
        """End every child, busy or not. A later call starts another."""
        if os.getpid() == self._owner:
            with self._changed:
                self._idle.clear()
                _stop_all(self._children, self._owner)
                self._changed.notify_all()

    def close(self) -> None:
        self._can_start = False
        self.stop()

    def _wanted(self) -> int:
        return self._size if self._can_start else 0

    def _ask(self, request: bytes) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: self._idle or not self._children or len(self._children) < self._wanted())
            child = self._idle.pop() if self._idle else self._start()
        try:
            reply = child.ask(request) if child.is_ready() else None
        except EOFError:
            raise WorkerError(*self._drop(child)) from None
        except BaseException:
            # After Ctrl-C too, since the next request would get this one's reply.
            self._drop(child)
            raise
        if reply is None:
            raise StartError(self._drop(child)[1].rpartition("\n")[2] or "it ended before it was ready")
        with self._changed:
            if child in self._children:
                self._idle.append(child)
            self._changed.notify_all()
        return reply

    def _start(self) -> "Child":
        from gpubin.parallel.child import Child

        if len(self._children) >= self._wanted():
            raise StartError("no more processes are wanted")
        try:
            self._children.append(Child(self._setup, lean=self._lean))
        except OSError as error:
            raise StartError(*error.args) from None
        return self._children[-1]

    def _drop(self, child: "Child") -> tuple[int, str]:
        with self._changed:
            if child in self._children:
                self._children.remove(child)
            self._changed.notify_all()
        return child.stop()


def _stop_all(children: "list[Child]", owner: int) -> None:
    # A fork of the caller must leave its parent's children alone.
    while children and os.getpid() == owner:
        children.pop().stop()
