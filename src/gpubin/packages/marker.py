"""`gpubin-prune.json`: the receipt for what was done to a package's files. docs/formats.md describes it."""

import json
from collections.abc import Mapping
from typing import Literal

import msgspec
from msgspec import Struct, field, structs

from gpubin.io.span import escaped
from gpubin.packages.package import FileChange
from gpubin.packages.tree import Readable, read_text

NAME = "gpubin-prune.json"
_VERSION = 2

Gap = Literal["lost", "variants"]
"""Why containers have nothing for a GPU: pruning took it, or they were always meant for other GPUs."""


class Run(Struct, frozen=True, kw_only=True):
    command: str
    gpubin_version: str
    gpus: dict[str, str] = field(name="for")
    keep: list[str] = []
    keep_ptx: bool = False
    strip: bool = False
    compress: bool = False
    driver: int | None = None
    local_version: str | None = None
    targets: list[str] = []
    removed: dict[str, str] = {}


class File(Struct, frozen=True, kw_only=True):
    old_bytes: int | None = None
    old_sha256: str | None = None
    bytes: int | None
    """None if it was removed."""
    sha256: str | None = None
    removed: dict[str, str]


class Version1(Struct, frozen=True, kw_only=True):
    """Libraries of that time hold no history, so this is all that is known of their originals."""

    gpus: dict[str, str] = field(name="for")
    keep: list[str]
    keep_ptx: bool = False
    local_version: str | None = None
    targets: list[str] = []
    removed: dict[str, str] | None = None
    files: dict[str, File] | None = None
    """Without them it speaks for the whole package."""
    in_part: dict[str, dict[str, Gap]] | None = None


class Receipt(Struct, frozen=True, kw_only=True):
    runs: list[Run] = []
    files: dict[str, File] = {}
    version_1: Version1 | None = None
    is_too_new: bool = False

    @property
    def labels(self) -> list[str]:
        return [run.local_version for run in (self.version_1, *self.runs) if run and run.local_version]


class _Header(Struct):
    format: Literal["gpubin-prune"]
    version: int = 1


class _Rest(Struct):
    earlier: list[Run]
    files: dict[str, File]
    version_1: Version1 | None = None


def read(tree: Readable, path: str) -> Receipt:
    """Empty if there is none that can be read."""
    try:
        document = json.loads(read_text(tree, path))
        if (version := msgspec.convert(document, _Header).version) > _VERSION:
            return Receipt(is_too_new=True)
        if version == 1:
            return Receipt(version_1=msgspec.convert(document, Version1))
        rest = msgspec.convert(document, _Rest)
        return Receipt(runs=[*rest.earlier, msgspec.convert(document, Run)], files=rest.files, version_1=rest.version_1)
    except (ValueError, RecursionError):
        return Receipt()


def extended(receipt: Receipt, run: Run, changes: Mapping[str, FileChange]) -> bytes:
    """The last run stands at the top. Giving it again, to finish one that was cut short, changes nothing."""
    files, first = dict(receipt.files), receipt.version_1
    for path, change in changes.items():
        name, old, new = escaped(path), change.old, change.new
        file = File(
            old_bytes=old.size if old else None,
            old_sha256=(old.hash() or None) if old else None,
            bytes=new.size if new else None,
            sha256=new.hash() if new else None,
            removed=dict(change.removed),
        )
        # An entry for any other bytes is of a file that has been installed again since.
        if (was := files.get(name)) and was.sha256 in (file.old_sha256, file.sha256):
            removed = was.removed | file.removed
            file = structs.replace(file, old_bytes=was.old_bytes, old_sha256=was.old_sha256, removed=removed)
        files[name] = file
        if first and first.files and name in first.files and first.files[name].bytes == file.old_bytes:
            first.files[name] = structs.replace(first.files[name], bytes=file.bytes)
    earlier = receipt.runs[:-1] if receipt.runs[-1:] == [run] else receipt.runs
    parts = _Header("gpubin-prune", _VERSION), run, _Rest(earlier, dict(sorted(files.items())), first)
    document = {key: value for part in parts for key, value in msgspec.to_builtins(part).items()}
    return json.dumps(document, indent=2).encode() + b"\n"
