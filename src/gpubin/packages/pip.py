"""Python packages, installed or in a wheel. Their names and versions come from the input, and so may be anything.

Specification: https://packaging.python.org/en/latest/specifications/recording-installed-packages/
"""

import contextlib
import csv
import io
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING

from gpubin.errors import UsageError
from gpubin.packages import marker
from gpubin.packages.package import FileChange, FileContents, Listed, Manager, Package, base64_of, normal
from gpubin.packages.tree import Readable, Tree, read_text, write_text

if TYPE_CHECKING:
    from packaging.tags import Tag
    from packaging.version import Version

SYSTEM_MARKERS = {
    False: {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"},
    True: {"sys_platform": "win32", "platform_system": "Windows", "os_name": "nt"},
}
"""What the conditions on requirements see, by whether the system is Windows."""
FILE_ENDING = re.compile(r"(?i)\.(?:whl|zip|tar|t?gz|bz2|xz|txt|dll|pyd|so(?:\.\d+)*)$")
"""A word that ends so is a file's name, although it would also be a project or a version."""
ALGORITHMS = ("sha256", "sha384", "sha512", "sha224", "sha1", "md5")
_VERSION = re.compile(r"(?im)^(Version:[ \t]*)(\S+)")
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


def is_requirement(word: str) -> bool:
    """Whether it can only be one. A bare name could be a folder's, mistyped, and so is never looked up on an index."""
    if re.match(r"[\w.\[\], -]+@\s*[\w+]+://|https?://\S+\.whl\b", word):
        return True
    is_shaped = re.match(r"\s*\w[\w.-]*\s*(?:\[[\w ,.-]*\]\s*)?(?:[<>]|[=!~]=)[^/\\]*$", word, re.ASCII)
    return bool(is_shaped) and not (FILE_ENDING.search(word) or os.path.lexists(word))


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


def _rows(tree: Readable, record: str) -> list[list[str]]:
    return _parsed(read_text(tree, record))


# A check asks each record for its owners, for its libraries and for its hashes.
@lru_cache(maxsize=256)
def _parsed(text: str) -> list[list[str]]:
    return [row for row in csv.reader(io.StringIO(text, newline="")) if row]


def _write(tree: Tree, record: str, rows: Iterable[list[str]]) -> None:
    out = io.StringIO()
    csv.writer(out, lineterminator="\r\n" if "\r\n" in read_text(tree, record) else "\n").writerows(rows)
    write_text(tree, record, out.getvalue())


def _row(path: str, contents: FileContents) -> list[str]:
    return [path, f"sha256={base64_of(contents.hash())}", str(contents.size)]


def _installed(tree: Readable, folder: str) -> Iterator[Package]:
    inside = tree.names(folder)
    # Some wheels install libraries outside site-packages.
    for python in tree.names(posixpath.join(folder, "lib")) if "lib" in inside else ():
        if python.startswith("python"):
            site = posixpath.join(folder, "lib", python, "site-packages")
            yield from _in_site(tree, site, tree.names(site))
    yield from _in_site(tree, folder, inside)


def _in_site(tree: Readable, site: str, inside: list[str]) -> Iterator[Package]:
    for info in inside:
        if not info.endswith("-info") or not (found := of_metadata_folder(info)):
            continue
        folder, receipt, modules = posixpath.join(site, info), None, []
        paths: list[str] | None
        if info.endswith(".dist-info"):
            record, receipt = f"{folder}/RECORD", f"{folder}/{marker.NAME}"
            try:
                paths = [normal(row[0]) for row in _rows(tree, record)] or None
            except csv.Error:
                paths = None
            if paths is None and "RECORD" not in tree.names(folder):
                paths, receipt = [], None
        else:
            record = f"{folder}/installed-files.txt"
            paths = [normal(f"{info}/{line.strip()}") for line in read_text(tree, record).splitlines() if line.strip()]
            # Distributions leave out the list of files, and record only the top folders.
            modules = [] if paths else read_text(tree, f"{folder}/top_level.txt").split()
        name, version = found
        yield Package(PIP, name, version, site, paths, record, receipt, modules=modules)


def _listed(tree: Readable, package: Package) -> dict[str, Listed]:
    found = {}
    for path, written, size, *_ in ([*row, "", ""] for row in _rows(tree, package.record)):
        algorithm, _mark, digest = written.partition("=")
        if algorithm in ALGORITHMS:
            known_size = int(size) if size.isascii() and size.isdigit() and len(size) <= 20 else None
            found[normal(path)] = Listed(algorithm, digest.rstrip("="), known_size)
    return found


def signatures(tree: Readable, package: Package) -> list[str]:
    """The listed paths of the files that vouch for RECORD as it is."""
    folder = posixpath.dirname(package.record)
    stale = [name for name in tree.names(folder) if name in ("RECORD.jws", "RECORD.p7s")]
    return [f"{posixpath.basename(folder)}/{name}" for name in stale if package.manager is PIP]


def _update(tree: Tree, package: Package, changes: Mapping[str, FileChange]) -> None:
    rows, unlisted = [], dict(changes)
    for row in _rows(tree, package.record):
        unlisted.pop(normal(row[0]), None)
        if (change := changes.get(normal(row[0]))) is None:
            rows.append(row)
        elif change.new:
            rows.append(_row(row[0], change.new))
    _write(tree, package.record, rows + [_row(path, change.new) for path, change in unlisted.items() if change.new])


def venv_settings(tree: Readable, prefix: str) -> dict[str, str]:
    """Empty if it is not a virtual environment."""
    lines = (line.partition("=") for line in read_text(tree, f"{prefix}/pyvenv.cfg").splitlines())
    return {key.strip().lower(): value.strip() for key, _, value in lines}


def installer(tree: Readable, package: Package) -> str:
    return read_text(tree, posixpath.join(posixpath.dirname(package.record), "INSTALLER")).strip()


def _requirements(tree: Readable, package: Package) -> list[str]:
    from email.parser import HeaderParser

    text = read_text(tree, posixpath.join(posixpath.dirname(package.record), "METADATA"))
    return list(map(str, HeaderParser().parsestr(text.partition("\n\n")[0]).get_all("Requires-Dist", ())))


def relabel(tree: Tree, wheel: Package, label: str) -> Callable[[str], str]:
    """Add a local version label to a wheel's METADATA and RECORD. Returns what that makes of each member's name."""
    stem = wheel.record.removesuffix(".dist-info/RECORD")
    project, _, version = stem.rpartition("-")
    folders = re.compile(rf"^{re.escape(stem)}(?=\.(?:dist-info|data)/)", re.IGNORECASE)

    def renamed(name: str) -> str:
        return folders.sub(lambda _: f"{project}-{labelled(version, label)}", name)

    metadata = f"{stem}.dist-info/METADATA"
    if old := read_text(tree, metadata):
        write_text(tree, metadata, _VERSION.sub(lambda found: found[1] + labelled(found[2], label), old, 1))
        _update(tree, wheel, {metadata: FileChange(None, FileContents.of_bytes(tree.read(metadata) or b""))})
    _write(tree, wheel.record, ([renamed(path), *rest] for path, *rest in _rows(tree, wheel.record)))
    return renamed


PIP = Manager(
    name="pip",
    records=r"\.dist-info/(?:RECORD|INSTALLER)|\.egg-info/(?:installed-files|top_level)\.txt",
    installed=_installed,
    listed=_listed,
    update=_update,
    requirements=_requirements,
)
