"""Names and versions of packages, which come from the input and so may be anything."""

import contextlib
import re
from typing import TYPE_CHECKING

from gpubin.errors import UsageError

if TYPE_CHECKING:
    from packaging.tags import Tag
    from packaging.version import Version

_LONGEST_FILE_NAME = 255
_METADATA_FOLDER = re.compile(r"(.+?)(?:-(\d[^-]*)(?:-.*)?)?\.(dist|egg)-info")
_PLAIN = re.compile(r"\w[\w.+-]* \w[\w.+!~:-]*", re.ASCII)


def of_metadata_folder(folder: str) -> tuple[str, str] | None:
    found = _METADATA_FOLDER.fullmatch(folder)
    return (found[1].replace("_", "-"), found[2] or "") if found else None


def wheel_fields(file_name: str) -> "tuple[str, Version, frozenset[Tag]] | None":
    """The project, version and tags, in their normal forms. None for a name that no installer would take."""
    from packaging.utils import parse_wheel_filename

    # Its sets of tags are multiplied out, and a name in an archive can be far longer than any file's.
    if len(file_name) <= _LONGEST_FILE_NAME:
        with contextlib.suppress(ValueError):
            project, version, _, tags = parse_wheel_filename(file_name)
            return project, version, tags
    return None


def is_misnamed(file_name: str, project: str, version: str) -> bool:
    """Whether it is the name of a wheel of some other project or version."""
    from packaging.utils import canonicalize_name, canonicalize_version

    found, own = wheel_fields(file_name), (canonicalize_name(project), canonicalize_version(version))
    return found is not None and (found[0], canonicalize_version(found[1])) != own


def is_plain(name: str, version: str) -> bool:
    """Whether an installer takes them for a package, and not for an option, a path or an address."""
    return _PLAIN.fullmatch(f"{name} {version}") is not None


def parse_label(written: str | None) -> str | None:
    """A local version label, as packaging tools normalise it."""
    if written is None:
        return None
    from packaging.version import Version

    try:
        return Version(f"0+{written}").local
    except ValueError:
        raise UsageError(f"{written!r} is not a local version label; use letters, digits and dots") from None


def labelled(version: str, label: str) -> str:
    """A version has one local part, so a label joins any that it has, as in `2.1+cu130.h100`."""
    if "+" not in version:
        return f"{version}+{label}"
    return version if version.endswith((f"+{label}", f".{label}")) else f"{version}.{label}"


def labelled_wheel(file_name: str, label: str | None) -> str | None:
    if label is None or not wheel_fields(file_name):
        return None
    project, version, rest = file_name.split("-", 2)
    return f"{project}-{labelled(version, label)}-{rest}"
