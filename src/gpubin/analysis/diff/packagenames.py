"""Telling the same package in two releases by its file name."""

import re
from collections.abc import Callable

from gpubin.packages.names import wheel_fields

_OTHER_VERSION = re.compile(r"[-_]v?\d+(?:\.\d+)+\w*(?:-\d+(?=_))?|h[0-9a-f]{7}_\d+")
_COMMIT_OR_DATE = re.compile(r"(?<=[+.])(?:(?:g|git)?[0-9a-f]{6,}|git|dirty)(?:\.|$)")
_PLATFORM_LEVEL = re.compile(r"(?<=linux)(?:_\d+_\d+|\d+)|(?<=macosx)_\d+_\d+")


def _identity(name: str, local: Callable[[str], str], *, any_level: bool) -> str:
    """A package's name without what changes from one release to the next."""
    folder, _, file_name = name.rpartition("/")
    wheel = wheel_fields(file_name)
    if wheel is None:
        return _OTHER_VERSION.sub("", name)
    project, version, tags = wheel
    spelled = {_PLATFORM_LEVEL.sub("", str(tag)) if any_level else str(tag) for tag in tags}
    return f"{folder.lower()}/{project}+{local('+' + (version.local or '')).strip('+.')} {sorted(spelled)}"


def _without_commit(local: str) -> str:
    return _COMMIT_OR_DATE.sub("", local)


# The strictest first. A local version such as +cu124 tells two wheels of one release apart.
PACKAGE_KEYS: list[Callable[[str], str]] = [
    str,
    lambda name: _identity(name, _without_commit, any_level=False),
    lambda name: _identity(name, _without_commit, any_level=True),
    lambda name: _identity(name, lambda local: " ".join(re.findall(r"(?:cu|cuda|rocm)\d+", local)), any_level=True),
    lambda name: _identity(name, lambda _: "", any_level=True),
]
