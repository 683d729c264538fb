"""What a rewrite is asked to do, and its input once that is open."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from gpubin.analysis.check.passes import judge
from gpubin.errors import ReadError, UnreadableInputError, UsageError, refusal
from gpubin.inventory.inputs import Options, ReadingOptions, check_input, options_in
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import Part
from gpubin.inventory.scope import Scope
from gpubin.io.output import StrPath
from gpubin.loading.reader import Reader
from gpubin.model import Gpu
from gpubin.packages.marker import Run
from gpubin.vendors.history import Step

_TAG = r"\w[\w.-]{0,127}"
_REPOSITORY = r"(?:[A-Za-z0-9][\w.-]*(?::\d+)?/)?[a-z0-9][a-z0-9_./-]*"


class Tags:
    """New names for an image, since `docker load` would take the old ones away from the original."""

    def __init__(self, asked: str | None, words: Iterable[str]) -> None:
        if asked is not None and not re.fullmatch(rf"{_TAG}|{_REPOSITORY}(?::{_TAG})?", asked, re.ASCII):
            raise UsageError(f"{asked!r} is not a tag for an image; write it like slim or app:slim")
        self._asked = asked
        self._suffix = "-".join(re.sub(r"[^a-z0-9_.]", "", word.lower()) for word in words)[:64]
        self._given: dict[str, None] = {}

    def retag(self, old: str) -> str:
        repository, tag = _split(old.partition("@")[0])
        if self._asked is None:
            tag = f"{(tag or 'latest')[: 127 - len(self._suffix)]}-{self._suffix}"
        elif re.search("[:/]", self._asked):
            repository, tag = _split(self._asked)
        else:
            tag = self._asked
        if not (old or repository):
            return ""
        new = f"{repository}:{tag or 'latest'}"
        self._given[new] = None
        return new

    @property
    def names(self) -> tuple[str, ...]:
        """A tag with no repository is given only where it is all that the image has."""
        return tuple(name for name in self._given if name[0] != ":") or tuple(name[1:] for name in self._given)


def _split(reference: str) -> tuple[str, str]:
    repository, colon, tag = reference.rpartition(":")
    return (repository, tag) if colon and "/" not in tag else (reference, "")


class Request(Struct, kw_only=True):
    """With no output, and not in place, it is a dry run."""

    source: str
    output: StrPath | None
    in_place: bool
    force: bool
    run: Run
    gpus: Sequence[Gpu]
    tags: Tags
    reading: ReadingOptions

    def __post_init__(self) -> None:
        if self.in_place and self.output is not None:
            raise UsageError("choose between an output and rewriting in place")
        check_input(self.source)

    @property
    def step(self) -> Step:
        return Step(self.run.command, self.run.gpubin_version, tuple(self.run.gpus or self.run.keep))

    @property
    def options(self) -> Options:
        return options_in(self.reading, report_packed=False, keep_host_files=self.run.strip)


class Original:
    """An input that has been walked, and judged for the request's GPUs, without a problem."""

    def __init__(self, request: Request, scope: Scope, inventory: Inventory, cleanup: contextlib.ExitStack) -> None:
        """What the steps leave on `cleanup` is closed with the inventory."""
        self.request, self.scope, self.inventory, self.cleanup = request, scope, inventory, cleanup
        self.reader = Reader(inventory, every_kernel=True)
        self.refuse_if_damaged()
        self.records = self.reader.read()
        self.judgements = judge(self.records, request.gpus, strict=True)
        self.refuse_if_damaged()

    def refuse_if_damaged(self, in_full: Iterable[Part] = ()) -> None:
        """Every image of these parts is decoded first."""
        self.reader.samples.learn(image for part in in_full for image in part.objects)
        if problems := self.inventory.problems():
            if next(self.inventory.objects(), None) is None:
                raise UnreadableInputError(problems[0].location, f"{problems[0].message}; nothing was written")
            raise refusal("it has problems", problems)

    def markers_of_version_1(self) -> Iterator[tuple[Part, str]]:
        """A library that has such a marker is judged by that, since it holds no history of that pruning."""
        files = [part for part in self.inventory.parts() if part.parent is None]
        for part in (part for part in files if part.containers or part.is_library_archive):
            yield from ((part, marker) for marker in self.reader.origins.markers_of_version_1(part.location))


@contextlib.contextmanager
def opened(request: Request, scope: Scope) -> Iterator[Original]:
    with contextlib.ExitStack() as cleanup:
        inventory = Inventory([request.source], request.options, request.reading.get("jobs"), scope.admits)
        cleanup.callback(inventory.close)
        inventory.on_progress = request.reading.get("progress") or inventory.on_progress
        try:
            yield Original(request, scope, inventory, cleanup)
        except UnreadableInputError:
            raise
        except ReadError as error:
            raise refusal("it has problems", [error.problem]) from None
