"""Requirements as people give them to pip: as words, and in files.

Specification: https://pip.pypa.io/en/stable/reference/requirements-file-format/
"""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from msgspec import Struct, field
from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from gpubin.errors import InputError, UsageError, cause
from gpubin.io.output import read_bytes
from gpubin.io.span import escaped, saved_text
from gpubin.packages.index.addresses import is_address, without_secrets
from gpubin.packages.index.settings import Places
from gpubin.packages.pip import FILE_ENDING, wheel_fields

_SHORT = {"-r": "--requirement", "-c": "--constraint", "-e": "--editable", "-i": "--index-url", "-f": "--find-links"}
_SWITCHES = ("--no-index", "--pre", "--prefer-binary")
_LISTS = ("--extra-index-url", "--find-links", "--trusted-host", "--only-binary", "--no-binary")
_OF_NO_EFFECT = ("--require-hashes", "--use-feature", "--config-settings", "--only-final", "--all-releases")
_OPTIONS = {*_SHORT.values(), *_SWITCHES, *_LISTS, *_OF_NO_EFFECT, "--hash"}
_PLACE = re.compile(r"(?![\w.\[\], -]+@)(.+?)(\[[\w ,.-]*\])?(?:\s*;\s*([a-z(\"'].*))?")
"""A path or an address, its extras and its condition."""
_DEEPEST = 20


class Wish(Struct, kw_only=True):
    """All that was asked for."""

    places: Places = field(default_factory=Places)
    requirements: list[Requirement] = []
    constraints: list[Requirement] = []
    hashes: dict[str, list[str]] = {}
    """By project: those of the files that will do, as in `sha256:...`."""
    sources: list[tuple[str, Marker | None]] = []
    """Folders and repositories, which only a build would turn into a package, each with its condition."""


def parse(written: str) -> Requirement:
    """A requirement, or the path of a wheel. What looks like any other file's name is never looked up."""
    parts = _PLACE.fullmatch(written := written.strip())
    if parts and (wheel := wheel_fields(os.path.basename(unquote(re.split("[?#]", parts[1])[0])))):
        if not (is_address(parts[1]) or os.path.isfile(parts[1])):
            raise InputError(f"{escaped(parts[1])}: cannot open: no such file")
        address = parts[1] if is_address(parts[1]) else Path(parts[1]).absolute().as_uri()
        written = f"{wheel[0]}{parts[2] or ''} @ {address}" + (f" ; {parts[3]}" if parts[3] else "")
    try:
        found = Requirement(written)
    except InvalidRequirement:
        found = None
    if found is None or (not found.url and FILE_ENDING.search(written)):
        raise UsageError(f"{without_secrets(written)!r} is not a requirement; write it like torch or 'torch==2.7.1'")
    return found


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Each with the number of the line that it starts on."""
    start, pending = 0, ""
    for number, line in enumerate([*text.split("\n"), ""], 1):
        start, line = start if pending else number, re.sub(r"(?:^|\s)#.*", "", line).rstrip()
        pending += line.removesuffix("\\")
        if not line.endswith("\\") and (whole := pending.strip()):
            yield start, re.sub(r"\$\{([A-Z0-9_]+)\}", lambda found: os.environ.get(found[1], found[0]), whole)
        pending = pending if line.endswith("\\") else ""


def read_file(path: str, wish: Wish, *, as_constraints: bool = False, depth: int = 0) -> None:
    """Add what a requirements file asks for."""
    if is_address(path):
        raise InputError(f"{without_secrets(path)}: download this file, and give its path")
    try:
        text = saved_text(read_bytes(path))
    except (OSError, ValueError) as error:
        raise InputError(
            f"{escaped(path)}: cannot open: {cause(error) if isinstance(error, OSError) else error}"
        ) from None
    for number, line in _lines(text):
        written, *options = re.split(r"(?:^|\s)(?=-)", line, maxsplit=1)
        try:
            # Backslashes are those of Windows paths.
            words = shlex.split("".join(options).replace("\\", "\\\\"))
            name = _add(written.strip(), wish, as_constraints) if written else None
            for option, value in _options(words):
                if written:
                    # pip takes no other option from the line of a requirement.
                    wish.hashes.setdefault(name or "", []).extend([value.lower()] * (option == "--hash"))
                elif option in ("--requirement", "--constraint"):
                    if depth == _DEEPEST:
                        raise UsageError("the files include each other")
                    inner = value if is_address(value) else os.path.join(os.path.dirname(path), value)
                    read_file(inner, wish, as_constraints=option == "--constraint", depth=depth + 1)
                else:
                    _apply(option, value, wish, os.path.dirname(path))
        except ValueError as error:
            raise InputError(f"{escaped(path)}: line {number:,}: {error}") from None


def _add(written: str, wish: Wish, is_constraint: bool) -> str | None:
    is_place = re.match(r"[./~]|[\w+]+://|[A-Za-z]:[\\/]|[\w.-]+[/\\]", written)
    if is_place and ".whl" not in written and (parts := _PLACE.fullmatch(written)):
        if not (parts[3] or is_address(written) or os.path.exists(os.path.expanduser(parts[1]))):
            raise UsageError(f"{escaped(written)}: cannot open: no such file or folder")
        wish.sources.append((without_secrets(parts[1]), Marker(parts[3]) if parts[3] else None))
        return None
    (wish.constraints if is_constraint else wish.requirements).append(found := parse(written))
    return canonicalize_name(found.name)


def _options(words: list[str]) -> Iterator[tuple[str, str]]:
    while words:
        word = words.pop(0)
        option, _, value = word.partition("=") if word.startswith("--") else (word[:2], "", word[2:])
        # pip takes any start of an option that is only one's.
        meant = (
            [option] if option in _OPTIONS else [one for one in _OPTIONS if one.startswith(_SHORT.get(option, option))]
        )
        if len(meant) != 1:
            raise UsageError(f"{without_secrets(option)} is not an option of a requirements file")
        if meant[0] not in (*_SWITCHES, "--require-hashes") and not (value := value or (words.pop(0) if words else "")):
            raise UsageError(f"{meant[0]} needs a value")
        yield meant[0], value


def _apply(option: str, value: str, wish: Wish, folder: str) -> None:
    name, places = option.removeprefix("--").replace("-", "_"), wish.places
    if option == "--editable":
        wish.sources.append((without_secrets(value), None))
    elif option == "--index-url":
        places.index_url, places.extra_index_url, places.replaces_all = value, [], True
    elif option in _LISTS:
        beside = os.path.join(folder, value)
        getattr(places, name).append(beside if name == "find_links" and os.path.exists(beside) else value)
    elif option in _SWITCHES:
        setattr(places, name, True)
