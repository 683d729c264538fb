"""Keeping pip's and conda's lists of installed files true, and leaving a marker with each package that changed."""

import base64
import contextlib
import csv
import glob
import io
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gpubin.rewrite.files import Digest, is_within

Changes = dict[str, Digest | None]
"""By real path. None stands for a file that is gone."""


class Marker(NamedTuple):
    name: str
    note: Mapping[str, object]
    in_part: Mapping[str, Mapping[str, str]]

    def text(self, **more: object) -> bytes:
        return _json({**self.note, "in_part": self.in_part, **more})


def _json(document: object) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"


def _relative(path: str, base: str) -> str:
    return os.path.relpath(path, base).replace(os.sep, "/")


def _absolute(base: str, path: str) -> str:
    return os.path.normpath(os.path.join(base, path))


class Records:
    def __init__(
        self,
        changes: Changes,
        marked: Mapping[str, Mapping[str, str]],
        marker: Marker | None,
        write: Callable[[str, Iterable[bytes]], Digest],
    ) -> None:
        """`marked` has the files that a marker should name, each with the targets that it lost."""
        self._changes, self._marked, self._marker, self._write = dict(changes), marked, marker, write
        self._owned: set[str] = set()

    def update(self, top: str | None) -> Iterator[str]:
        """Write every record that lists a changed file, at or under `top` if there is one. Yields warnings."""
        above = {str(folder) for path in self._changes for folder in Path(path).parents}
        folders = [glob.escape(folder) for folder in above if top is None or is_within(folder, top)]
        # Conda comes last, because it lists RECORD files too.
        for patterns, rewrite in (
            (("*.dist-info/RECORD", "lib/python*/site-packages/*.dist-info/RECORD"), self._pip),
            (("conda-meta/*.json",), self._conda),
        ):
            found = (path for folder in folders for each in patterns for path in glob.glob(os.path.join(folder, each)))
            for record in sorted(set(map(os.path.realpath, found))):
                try:
                    if top is None or is_within(record, top):
                        rewrite(record)
                except (OSError, ValueError, csv.Error, KeyError, TypeError, AttributeError, RecursionError):
                    yield f"{_relative(record, top) if top else record} cannot be read, and was not updated"
        loose: dict[str, list[str]] = {}
        for path, lost in self._marked.items():
            if lost and path not in self._owned:
                loose.setdefault(os.path.dirname(path), []).append(path)
        for folder, paths in loose.items():
            self._mark(folder, None, folder, paths)

    def _put(self, path: str, data: bytes) -> None:
        self._changes[path] = self._write(path, [data])

    def _mark(self, folder: str, name: str | None, base: str, paths: Iterable[str]) -> str | None:
        own = [path for path in paths if path in self._marked]
        if self._marker is None or not own:
            return None
        self._owned.update(own)
        marker, listed = os.path.join(folder, name or self._marker.name), dict[str, Any]()
        names, in_part = set(map(os.path.basename, own)), dict[str, dict[str, str]]()
        # What an earlier run removed is still missing.
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            earlier = json.loads(Path(marker).read_bytes())
            files = earlier["files"]
            listed = {key: {"bytes": old["bytes"], "removed": dict(old["removed"])} for key, old in files.items()}
            in_part = {key: dict(gaps) for key, gaps in earlier["in_part"].items()}
        for key in names & self._marker.in_part.keys():
            in_part[key] = {**in_part.get(key, {}), **self._marker.in_part[key]}
        for path in own:
            key, digest = _relative(path, base), self._changes[path]
            lost = {**listed.get(key, {}).get("removed", {}), **self._marked[path]}
            listed[key] = {"bytes": digest.size if digest else None, "removed": lost}
        self._put(marker, self._marker.text(in_part=dict(sorted(in_part.items())), files=dict(sorted(listed.items()))))
        return marker

    def _pip(self, record: str) -> None:
        site = os.path.dirname(os.path.dirname(record))
        text = Path(record).read_bytes().decode("utf-8", "surrogateescape")
        rows = {_absolute(site, row[0]): row for row in csv.reader(io.StringIO(text, newline="")) if row}
        if self._changes.keys().isdisjoint(rows):
            return
        if marker := self._mark(os.path.dirname(record), None, site, rows):
            rows[marker] = [_relative(marker, site)]
        out = io.StringIO()
        writer = csv.writer(out, lineterminator="\r\n" if "\r\n" in text else "\n")
        for path, row in rows.items():
            if path not in self._changes:
                writer.writerow(row)
            elif digest := self._changes[path]:
                encoded = base64.urlsafe_b64encode(digest.sha256).decode().rstrip("=")
                writer.writerow([row[0], f"sha256={encoded}", digest.size])
        self._put(record, out.getvalue().encode("utf-8", "surrogateescape"))

    def _conda(self, record: str) -> None:
        meta = os.path.dirname(record)
        prefix, document = os.path.dirname(meta), json.loads(Path(record).read_bytes())
        names = {_absolute(prefix, name): name for name in document.get("files", ())}
        entries = document.get("paths_data", {}).get("paths", [])
        # A link is listed with the hash of its file, which may belong to another package.
        links = (entry["_path"] for entry in entries if entry.get("path_type") == "softlink")
        behind = {name: os.path.realpath(_absolute(prefix, name)) for name in links}
        if self._changes.keys().isdisjoint([*names, *behind.values()]):
            return
        gone = {name for path, name in names.items() if path in self._changes and self._changes[path] is None}
        document["files"] = [name for name in document["files"] if name not in gone]
        entries[:] = [entry for entry in entries if entry["_path"] not in gone]
        # A marker in a dist-info must go when conda removes the package, or the folder would pass for an install.
        for path in [each for each in self._changes if self._marker and os.path.basename(each) == self._marker.name]:
            if path not in names and os.path.join(os.path.dirname(path), "RECORD") in names:
                document["files"].append(_relative(path, prefix))
                entries.append({"_path": _relative(path, prefix), "path_type": "hardlink"})
        for entry in entries:
            name = entry["_path"]
            if digest := self._changes.get(behind.get(name) or _absolute(prefix, name)):
                entry.update(sha256_in_prefix=digest.sha256.hex(), size_in_bytes=digest.size)
                if "prefix_placeholder" not in entry and (name not in behind or "sha256" in entry):
                    entry["sha256"] = digest.sha256.hex()
        # Conda takes every JSON file directly in conda-meta for a package.
        self._mark(os.path.join(meta, "gpubin"), os.path.basename(record), prefix, names)
        self._put(record, _json(document))
