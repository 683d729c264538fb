"""Names and versions of packages, which come from the input and so may be anything."""

import re

from gpubin.errors import UsageError

_METADATA_FOLDER = re.compile(r"(.+?)(?:-(\d[^-]*)(?:-.*)?)?\.(dist|egg)-info")
_PLAIN = re.compile(r"\w[\w.+-]* \w[\w.+!~:-]*", re.ASCII)


def of_metadata_folder(folder: str) -> tuple[str, str] | None:
    found = _METADATA_FOLDER.fullmatch(folder)
    return (found[1].replace("_", "-"), found[2] or "") if found else None


def of_wheel(file_name: str) -> tuple[str, str] | None:
    fields = file_name.split("-")
    return (fields[0], fields[1]) if file_name.endswith(".whl") and len(fields) >= 5 else None


def is_plain(name: str, version: str) -> bool:
    """Whether an installer takes them for a package, and not for an option, a path or an address."""
    return _PLAIN.fullmatch(f"{name} {version}") is not None


def parse_label(written: str | None) -> str | None:
    """A local version label, as packaging tools normalise it."""
    if written is None:
        return None
    if not re.fullmatch(r"[A-Za-z0-9]+([._-][A-Za-z0-9]+)*", written):
        raise UsageError(f"{written!r} is not a local version label; use letters, digits and dots")
    return ".".join(str(int(word)) if word.isdigit() else word for word in re.split(r"[._-]", written.lower()))


def labelled(version: str, label: str) -> str:
    """A version has one local part, so a label joins any that it has, as in `2.1+cu130.h100`."""
    if "+" not in version:
        return f"{version}+{label}"
    return version if version.endswith((f"+{label}", f".{label}")) else f"{version}.{label}"


def labelled_wheel(file_name: str, label: str | None) -> str | None:
    if label is None or not (found := of_wheel(file_name)):
        return None
    return f"{found[0]}-{labelled(found[1], label)}-{file_name.split('-', 2)[2]}"
