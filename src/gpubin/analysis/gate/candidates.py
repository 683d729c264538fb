"""From patterns to what is judged: each package on its own, since people install one, and all else together."""

import contextlib
import glob
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

from gpubin import registry
from gpubin.analysis.gate.config import Config
from gpubin.errors import InputError, ReadError, UsageError
from gpubin.inventory import inputs
from gpubin.inventory.binary import as_given
from gpubin.inventory.inputs import Given, check_input
from gpubin.io.output import StrPath
from gpubin.io.source import Source
from gpubin.io.span import Span, escaped
from gpubin.io.units import listed
from gpubin.model import Location

LOOSE = ""
"""The name of the candidate that is made of the files and folders outside any package."""


class GateInput(NamedTuple):
    name: str
    """What a baseline calls it."""
    inputs: Sequence[Given]

    @property
    def title(self) -> str:
        return listed(map(inputs.title, self.inputs), 2)


def candidates(given: Sequence[StrPath | BinaryIO], config: Config) -> list[GateInput]:
    named = [os.fspath(source) for source in given if isinstance(source, str | os.PathLike)]
    streams = [as_given(source) for source in given if not isinstance(source, str | os.PathLike)]
    matched = [path for pattern in named for path in _named(pattern)] if given else list(_configured(config))
    found: dict[str, str] = {}
    for path in (path for match in matched for path in _wheelhouse(match)):
        check_input(path)
        found.setdefault(os.path.realpath(path), path)
    packages = [path for path in found.values() if _is_package(path)]
    namesakes = Counter(map(os.path.basename, packages))

    def name_of(path: str) -> str:
        if namesakes[os.path.basename(path)] == 1:
            return escaped(os.path.basename(path))
        return escaped(os.path.relpath(path, config.beside(os.curdir))).replace(os.sep, "/")

    loose = [*(path for path in found.values() if path not in packages), *streams]
    return [*(GateInput(name_of(path), [path]) for path in packages), *([GateInput(LOOSE, loose)] if loose else [])]


def _matches(pattern: str, folder: str = "") -> list[str]:
    """A file whose name only looks like a pattern is taken as it is."""
    if os.path.lexists(os.path.join(folder, pattern)):
        return [pattern]
    return sorted(glob.glob(pattern, root_dir=folder or None, recursive=True))


def _named(pattern: str) -> list[str]:
    """Not every shell expands patterns, and the action passes them on unexpanded."""
    if not (found := _matches(pattern)):
        raise InputError(f"{escaped(pattern)} matches no file")
    return found


def _configured(config: Config) -> Iterator[str]:
    if not config.settings.paths:
        raise UsageError(f'{config.place("paths")}: nothing to judge; set paths = ["dist/*.whl"], or give a PATH')
    folder = os.path.dirname(config.path)
    found = {pattern: _matches(os.path.expanduser(pattern), folder) for pattern in config.settings.paths}
    if empty := [repr(pattern) for pattern, paths in found.items() if not paths]:
        where = escaped(os.path.abspath(folder))
        raise InputError(f"{config.place('paths')}: paths: no file in {where} matches {' or '.join(empty)}")
    return (config.beside(path) for paths in found.values() for path in paths)


def _wheelhouse(path: str) -> list[str]:
    """A folder of wheels is not one build, and stands for what is in it."""
    inside = sorted(glob.glob(os.path.join(glob.escape(path), "*")))
    return inside if any(name.endswith((".whl", ".conda")) for name in inside) else [path]


def _is_package(path: str) -> bool:
    # Reading the file reports whatever goes wrong here.
    with contextlib.suppress(OSError, ReadError), contextlib.closing(Source.from_path(path)) as source:
        span = Span.whole(source, Location(path))
        head = span.peek(512)
        archive = next((archive for archive in registry.ARCHIVES if archive.sniff(span, head)), None)
        return archive is not None and not archive.is_library
    return False
