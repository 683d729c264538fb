"""The lists in which pip, conda and dpkg record a package's files, rewritten for the files that change.

Each function returns None if the list names no such file. Other lines stay as they were.
"""

import base64
import csv
import hashlib
import io
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from gpubin.io.pieces import Piece, chunks, length

NOTE_NAME = "gpubin-prune.json"


class Facts(NamedTuple):
    sha256: bytes
    md5: str
    size: int


class Fate(NamedTuple):
    facts: Facts | None
    """None if the file goes."""
    beside: tuple[tuple[str, Facts], ...] = ()
    """New files in the same folder."""


Fates: TypeAlias = Callable[[str], Fate | None]
"""Given a path as a list spells it. None for a file that stays as it is."""


def facts_of(pieces: Sequence[Piece]) -> Facts:
    sha256, md5 = hashlib.sha256(), hashlib.md5(usedforsecurity=False)
    for chunk in chunks(pieces):
        sha256.update(chunk)
        md5.update(chunk)
    return Facts(sha256.digest(), md5.hexdigest(), length(pieces))


def _successors(path: str, fate: Fate) -> list[tuple[str, Facts]]:
    folder = path[: path.rfind("/") + 1]
    return [(folder + name, facts) for name, facts in fate.beside] + ([(path, fate.facts)] if fate.facts else [])


def _lines(
    old: bytes, fates: Fates, path_in: Callable[[str], str], line_for: Callable[[str, Facts], str]
) -> bytes | None:
    text = old.decode("utf-8", "surrogateescape")
    ending, lines, changed = "\r\n" if "\r\n" in text else "\n", [], False
    for line, own_ending in re.findall(r"([^\r\n]+)([\r\n]*)", text):
        path = path_in(line)
        if (fate := fates(path)) is None:
            lines.append(line + (own_ending or ending))
        else:
            changed = True
            lines += [line_for(*each) + ending for each in _successors(path, fate)]
    return "".join(lines).encode("utf-8", "surrogateescape") if changed else None


def _pip_path(line: str) -> str:
    name = line.rsplit(",", 2)[0]
    return (name[1:-1].replace('""', '"') if name.startswith('"') else name).replace("\\", "/")


def _pip_line(path: str, facts: Facts) -> str:
    out, digest = io.StringIO(), base64.urlsafe_b64encode(facts.sha256).decode().rstrip("=")
    csv.writer(out, lineterminator="\n").writerow([path, f"sha256={digest}", facts.size])
    return out.getvalue()[:-1]


def pip_record(old: bytes, fates: Fates) -> bytes | None:
    return _lines(old, fates, _pip_path, _pip_line)


def pip_record_with(record: bytes, files: Mapping[str, Facts]) -> bytes:
    """With a line at the end for each of these files that it lacks."""
    listed = set(map(_pip_path, record.decode("utf-8", "surrogateescape").splitlines()))
    ending = "\r\n" if b"\r\n" in record else "\n"
    more = "".join(_pip_line(path, facts) + ending for path, facts in files.items() if path not in listed)
    gap = ending if record and not record.endswith((b"\n", b"\r")) else ""
    return record + (gap + more).encode("utf-8", "surrogateescape")


def path_list(old: bytes, fates: Fates) -> bytes | None:
    return _lines(old, fates, str, lambda path, _: path)


def md5sums(old: bytes, fates: Fates) -> bytes | None:
    return _lines(old, fates, lambda line: line[34:], lambda path, facts: f"{facts.md5}  {path}")


def conda_prefixes(old: bytes, fates: Fates) -> bytes | None:
    """`info/has_prefix`, whose lines end with a path."""

    def goes(line: bytes) -> bool:
        fate = fates(line.decode("utf-8", "replace").strip().split(" ", 2)[-1].strip('"'))
        return fate is not None and fate.facts is None

    new = b"".join(line for line in old.splitlines(keepends=True) if not goes(line))
    return None if new == old else new


def _conda_entries(entry: dict[str, Any], fates: Fates) -> Iterable[dict[str, Any]]:
    if (fate := fates(entry["_path"])) is None:
        yield entry
        return
    for path, facts in _successors(entry["_path"], fate):
        new = dict(entry) if path == entry["_path"] else {"_path": path, "path_type": "hardlink"}
        # Once a prefix has been written into a file, `sha256` is of the package's copy and not of this one.
        if not ("sha256_in_prefix" in new and new.get("prefix_placeholder")):
            new["sha256"] = facts.sha256.hex()
        if "sha256_in_prefix" in entry:
            new["sha256_in_prefix"] = facts.sha256.hex()
        yield new | {"size_in_bytes": facts.size}


def conda_json(old: bytes, fates: Fates) -> bytes | None:
    """A package's `info/paths.json`, or its file in `conda-meta`."""
    try:
        document = json.loads(old)
        holder = document.get("paths_data") or document
        if "paths" in holder:
            holder["paths"] = [new for entry in holder["paths"] for new in _conda_entries(entry, fates)]
        if "files" in document:
            names = [(path, fates(path)) for path in document["files"]]
            document["files"] = [
                new for path, fate in names for new in (dict(_successors(path, fate)) if fate else [path])
            ]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        # Some other program's file of the same name.
        return None
    return None if document == json.loads(old) else json.dumps(document, indent=2).encode() + b"\n"
