"""The names that a rewritten wheel or image gets, and what an output may replace."""

import contextlib
import filecmp
import os
import re
from collections.abc import Iterable

from gpubin.errors import UsageError
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.locate import Options
from gpubin.inventory.parts import Part
from gpubin.packages import marker, names

_TAG = r"\w[\w.-]{0,127}"
_REPOSITORY = r"(?:[A-Za-z0-9][\w.-]*(?::\d+)?/)?[a-z0-9][a-z0-9_./-]*"


class Tags:
    """New names for an image, since `docker load` would take the old ones away from the original."""

    def __init__(self, asked: str | None, words: Iterable[str]) -> None:
        if asked is not None and not re.fullmatch(rf"{_TAG}|{_REPOSITORY}(?::{_TAG})?", asked, re.ASCII):
            raise UsageError(f"{asked!r} is not a tag for an image; write it like slim or app:slim")
        self._asked = asked
        self._suffix = "-".join(re.sub(r"[^a-z0-9_.]", "", word.lower()) for word in words)[:64]
        self.given: dict[str, None] = {}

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
        self.given[new] = None
        return new

    @property
    def names(self) -> tuple[str, ...]:
        """A tag with no repository is given only where it is all that the image has."""
        return tuple(name for name in self.given if name[0] != ":") or tuple(name[1:] for name in self.given)


def _split(reference: str) -> tuple[str, str]:
    repository, colon, tag = reference.rpartition(":")
    return (repository, tag) if colon and "/" not in tag else (reference, "")


def refuse_misnamed_wheel(path: str, source: str, members: Iterable[Part], label: str | None) -> None:
    """Installers go by a wheel's name, and reject one whose METADATA says otherwise."""
    named = names.of_wheel(os.path.basename(path))
    folders = {(part.location.member or "").partition("/")[0] for part in members}
    inside = [names.of_metadata_folder(folder) for folder in folders if folder.endswith(".dist-info")]
    if not named or len(inside) != 1 or not inside[0]:
        return
    project, version = inside[0]
    version = names.labelled(version, label) if label else version
    own = names.labelled_wheel(os.path.basename(source), label) or os.path.basename(source)
    if os.path.basename(path) != own and _normal(*named) != _normal(project, version):
        raise UsageError(
            f"{path} is no name for a wheel of {project} {version}; "
            "give -o a folder, and set the version with --local-version"
        )


def _normal(project: str, version: str) -> tuple[str, str]:
    return re.sub(r"[-_.]+", "_", project).lower(), version.lower()


def is_earlier_output(command: str, like: Part, new: str, options: Options, path: str) -> bool:
    """Whether this command wrote the file at `path` from the same kind of input, or it equals the `new` one."""
    if filecmp.cmp(path, new, shallow=False):
        return True
    with contextlib.closing(Inventory([path], options, None)) as inventory:
        for part in inventory.parts():
            if part.parent is None and part.format != like.format:
                return False
            steps = (step for container in part.containers if container.history for step in container.history.steps)
            if part.location.path.endswith(f"/{marker.NAME}") or any(step.command == command for step in steps):
                return True
    return False
