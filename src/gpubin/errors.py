"""Every error that gpubin raises on purpose."""

from collections.abc import Sequence
from typing import ClassVar, TypeVar

from gpubin.model import Location, Problem, ProblemKind

E = TypeVar("E", bound=Exception)


class GpubinError(Exception):
    """The base of all of gpubin's errors."""


class UsageError(GpubinError, ValueError):
    """An argument makes no sense."""


class InputError(GpubinError):
    """An input cannot be opened."""

    problem: Problem | None = None
    """The file and the cause apart, if the fault is in opening a file."""


class OutputError(GpubinError):
    """An output cannot be written."""


class MissingExtraError(GpubinError, ImportError):
    """An optional part of gpubin is not installed, or cannot be imported."""

    def __init__(self, module: str | None, extra: str, cause: ImportError | None = None) -> None:
        # A package that lacks a dependency, or a part of itself, is installed all the same.
        absent = isinstance(cause, ModuleNotFoundError) and f"{module}.".startswith(f"{cause.name}.")
        state = "is not installed" if absent or cause is None else f"cannot be imported ({one_line(cause)})"
        super().__init__(f"this needs {module}, which {state}: pip install 'gpubin[{extra}]'", name=module)


class MissingToolError(GpubinError):
    """An outside program is not installed."""


class ClusterError(GpubinError):
    """The workers of a scan cannot be reached or used."""


class WorkerError(GpubinError):
    """A worker process ended before it had answered. Its arguments are the exit status and the last words."""

    def __str__(self) -> str:
        status = self.args[0]
        ending = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        return f"a worker process {ending}, so there is no answer; if memory is short, try --jobs 1"


class RefusedError(GpubinError):
    """The request was understood, and the answer is no."""


class ReadError(GpubinError):
    """Some bytes cannot be read. The walk records it as a problem and goes on."""

    kind: ClassVar[ProblemKind] = "unreadable"

    def __init__(self, location: Location, message: str, room: int | None = None) -> None:
        super().__init__(location, message)
        self.problem = Problem(location, self.kind, message, room)

    def __str__(self) -> str:
        return str(self.problem)


class DamageError(ReadError):
    kind = "damaged"


class UnsupportedError(ReadError):
    kind = "unsupported"


class LimitError(ReadError):
    kind = "limit"


class UnreadableInputError(ReadError, RefusedError):
    """A rewrite is refused because nothing in its input can be read. The command exits as for any damage."""


def noted(error: E, *notes: str | None) -> E:
    """The command prints the notes under the message."""
    for note in filter(None, notes):
        error.add_note(note)
    return error


def refusal(why: str, details: Sequence[Problem | str] = ()) -> RefusedError:
    """For a rewrite that stops before it has changed anything."""
    lines = (f"  {detail}".replace("\n", "\\n") for detail in details[:20])
    return noted(RefusedError(f"nothing was written, because {why}"), *lines)


def too_new(name: str, what: str, version: int, newest: int) -> str:
    return f"{name}: {what} version {version} is newer than this gpubin reads ({newest}); upgrade gpubin"


def as_error(problem: Problem) -> ReadError:
    own = (error for error in (DamageError, UnsupportedError, LimitError) if error.kind == problem.kind)
    return next(own, ReadError)(problem.location, problem.message)


def one_line(error: object) -> str:
    return " ".join(str(error).split())


def cause(error: OSError) -> str:
    """The reason alone, for a message that already names the file."""
    reason = error.strerror or str(error)
    return reason[:1].lower() + reason[1:]
