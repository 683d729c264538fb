"""The build cache on disk: one self-checking file for each result, so that no lock is needed.

    FOLDER/v1/SLOT/SETTINGS-FACTS.entry

SLOT stands for a source and a target. A file is a line with the format's name and version, a line with the SHA-256 of
the rest, a line of JSON, and the code. What is remembered about a wheel takes the same form: the wheel is the source,
the kind of fact is the target, and gpubin is the compiler.

The format is gpubin's own, and has no specification but this module.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from gpubin.errors import InputError, OutputError, UsageError
from gpubin.io.output import LEFTOVER, StrPath, discard, read_bytes, read_or_empty, write_file, writing
from gpubin.io.units import parse_size
from gpubin.version import IMPORTED_AT, __version__

# For each kind of fact, a value by name. An empty value means that there was no such thing.
Observations = dict[str, dict[str, str]]

_OPENING = b"gpubin-cache 1"
_VERSION = re.compile(r"v\d+")
_SLOT = re.compile(r"[0-9a-f]{32}")
_ENTRY = re.compile(r"[0-9a-f]{24}-[0-9a-f]{24}\.entry")
_DAY = 86_400
_MAX_BYTES, _MAX_DAYS = 2 * 10**9, 30
# Each is checked in turn on a miss, so a file that is edited all day must not pile them up.
_MAX_VARIANTS = 16


class CompileSettings(Struct, frozen=True):
    """What is known of a compile before it runs."""

    source: str
    target: str
    compiler: str
    arguments: list[str]
    variables: dict[str, str]
    """Their values are hashed."""


class CompileRecord(Struct, frozen=True):
    settings: CompileSettings
    facts: Observations
    messages: str


class CachedCompile(NamedTuple):
    record: CompileRecord
    code: bytes


class CacheEntry(Struct, frozen=True, kw_only=True):
    source: str | None
    """None, like the target, for an entry that is damaged or from another version."""
    target: str | None
    bytes: int
    last_used: str
    path: str


class Cache(Struct, frozen=True, kw_only=True):
    path: str
    rows: list[CacheEntry]
    """The most recently used first."""
    bytes: int
    max_bytes: int
    max_days: float
    removed: int


class _EntryFile(NamedTuple):
    used: float
    size: int
    path: str


def digest(data: bytes | str) -> str:
    return hashlib.sha256(os.fsencode(data)).hexdigest()


def read_entry(path: str) -> CachedCompile | None:
    """None unless the entry is whole."""
    try:
        opening, checksum, body = read_bytes(path).split(b"\n", 2)
        if opening != _OPENING or checksum != digest(body).encode():
            return None
        record, _, code = body.partition(b"\n")
        return CachedCompile(msgspec.convert(json.loads(record), CompileRecord), code)
    except (OSError, ValueError, msgspec.ValidationError):
        return None


def _json(value: object) -> bytes:
    # The standard encoder, because paths need not be valid Unicode.
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":")).encode()


def _children(folder: str, name: re.Pattern[str]) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            return [child for child in found if name.fullmatch(child.name) and not child.is_symlink()]
    except OSError:
        return []


def _files(slot: str, name: re.Pattern[str] = _ENTRY) -> list[_EntryFile]:
    """The most recently used first."""
    found = []
    for child in _children(slot, name):
        # Another build may be evicting it.
        with contextlib.suppress(OSError):
            if child.is_file():
                found.append(_EntryFile(child.stat().st_mtime, child.stat().st_size, child.path))
    return sorted(found, reverse=True)


def _used(file: _EntryFile, stored: CachedCompile) -> CachedCompile:
    # A read-only cache still serves.
    with contextlib.suppress(OSError):
        os.utime(file.path)
    return stored


def _is_own(path: str) -> bool:
    try:
        return os.name == "nt" or os.stat(path).st_uid == os.geteuid()
    except OSError:
        return False


def _remove(path: str) -> None:
    with writing(path):
        discard(path)


def _changed(old: CompileSettings, new: CompileSettings) -> str:
    if old.compiler != new.compiler:
        return f"the compiler changed: it was {old.compiler}"
    if old.arguments != new.arguments:
        changes = [f"added {word}" for word in new.arguments if word not in old.arguments]
        changes += [f"removed {word}" for word in old.arguments if word not in new.arguments]
        return f"the flags changed: {', '.join(changes) or 'their order'}"
    names = sorted({name for name, _ in old.variables.items() ^ new.variables.items()})
    return f"the environment changed: {', '.join(names)}" if names else "the entry was damaged"


@functools.cache
def _own_code() -> str:
    """What gpubin learns from a file follows from its code and tables, which change between numbered versions too."""
    found = os.walk(Path(__file__).parents[2])
    files = sorted(os.path.join(folder, name) for folder, _, names in found for name in names)
    files = [path for path in files if "__pycache__" not in os.path.dirname(path)]
    code = b"".join(map(read_or_empty, files))
    with contextlib.suppress(OSError):
        if all(os.lstat(path).st_ctime_ns < IMPORTED_AT for path in files):
            return f"gpubin {__version__} {digest(code)}"
    # After an upgrade under a running program, those files are not the code that runs. Nothing else matches this.
    return f"gpubin {__version__} {os.urandom(16).hex()}"


def _about(name: str, kind: str, key: str) -> CompileSettings:
    return CompileSettings(source=name, target=kind, compiler=_own_code(), arguments=[digest(key)], variables={})


class Store:
    def __init__(self, folder: StrPath | None) -> None:
        folder = folder or os.environ.get("GPUBIN_CACHE_DIR")
        if not folder:
            import platformdirs

            folder = os.path.join(platformdirs.user_cache_dir("gpubin", appauthor=False), "build")
        self.folder = os.fspath(folder)
        self.max_bytes, self.max_days = _MAX_BYTES, float(_MAX_DAYS)
        if size := os.environ.get("GPUBIN_CACHE_MAX_SIZE"):
            try:
                self.max_bytes = parse_size(size)
            except UsageError as error:
                raise UsageError(f"GPUBIN_CACHE_MAX_SIZE: {error}") from None
        if days := os.environ.get("GPUBIN_CACHE_MAX_DAYS"):
            if not re.fullmatch(r"\d+(\.\d+)?", days):
                raise UsageError(f"GPUBIN_CACHE_MAX_DAYS: {days!r} is not a number of days")
            self.max_days = float(days)

    def _slot(self, settings: CompileSettings) -> str:
        return os.path.join(self.folder, "v1", digest(_json([settings.source, settings.target]))[:32])

    def _variants(self, settings: CompileSettings) -> list[_EntryFile]:
        prefix = digest(_json(settings))[:24]
        return [file for file in _files(self._slot(settings)) if os.path.basename(file.path).startswith(prefix)]

    def find(self, settings: CompileSettings, difference: Callable[[Observations], str | None]) -> CachedCompile | str:
        """The result, or the reason why there is none."""
        reasons = []
        for file in self._variants(settings):
            stored = read_entry(file.path)
            if stored is None or stored.record.settings != settings:
                reasons.append("the entry was damaged")
            elif reason := difference(stored.record.facts):
                reasons.append(reason)
            else:
                return _used(file, stored)
        if reasons:
            return reasons[0]
        for file in _files(self._slot(settings)):
            if stored := read_entry(file.path):
                return _changed(stored.record.settings, settings)
        return "not in the cache"

    def put(self, record: CompileRecord, code: bytes, *, private: bool = False) -> None:
        name = f"{digest(_json(record.settings))[:24]}-{digest(_json(record.facts))[:24]}.entry"
        body = _json(record) + b"\n" + code
        # The checksum catches what a power cut leaves, so there is no need to wait for the disk.
        data = b"\n".join([_OPENING, digest(body).encode(), body])
        write_file(os.path.join(self._slot(record.settings), name), data, durable=False, private=private)
        for file in self._variants(record.settings)[_MAX_VARIANTS:]:
            _remove(file.path)

    def recall(self, name: str, kind: str, key: str) -> bytes | None:
        """What `remember` was given, by this very code and for this user."""
        for file in self._variants(settings := _about(name, kind, key)):
            if _is_own(file.path) and (stored := read_entry(file.path)) and stored.record.settings == settings:
                return _used(file, stored).code
        return None

    def remember(self, name: str, kind: str, key: str, data: bytes) -> None:
        """Keep something that was learned about a file. A cache that cannot be written costs only time."""
        settings = _about(name, kind, key)
        # Under sudo the folder may be in another's home, and that user could not write to what root made there.
        there = next(filter(os.path.exists, (self.folder, *map(str, Path(self.folder).absolute().parents))), "")
        if _is_own(there) or not _is_own(os.sep):
            with contextlib.suppress(OutputError, OSError):
                for folder in (self.folder, self._slot(settings)):
                    os.makedirs(folder, 0o700, exist_ok=True)
                self.put(CompileRecord(settings, {}, ""), data, private=True)

    def trim(self) -> None:
        with contextlib.suppress(OutputError):
            self.evict()

    def _slots(self) -> Iterator[str]:
        for version in _children(self.folder, _VERSION):
            yield from (slot.path for slot in _children(version.path, _SLOT))

    def files(self) -> list[_EntryFile]:
        return sorted((file for slot in self._slots() for file in _files(slot)), reverse=True)

    def evict(self, *, everything: bool = False) -> int:
        """Remove what is too old, then the least recently used beyond the size. Only names of ours are touched."""
        now, kept, removed = time.time(), 0, 0
        for file in self.files():
            if everything or now - file.used > self.max_days * _DAY or (kept := kept + file.size) > self.max_bytes:
                _remove(file.path)
                removed += 1
        for slot in list(self._slots()):
            # Anything younger may belong to a build that is running.
            for file in _files(slot, LEFTOVER):
                if now - file.used > 3600:
                    _remove(file.path)
            with contextlib.suppress(OSError):
                if everything or now - os.stat(slot).st_mtime > 3600:
                    os.rmdir(slot)
        return removed


def cache(cache_dir: StrPath | None = None, *, clear: bool = False, trim: bool = False) -> Cache:
    """What the build cache holds, after emptying it (`clear`) or applying its age and size limits (`trim`)."""
    store = Store(cache_dir)
    if os.path.exists(store.folder) and not os.path.isdir(store.folder):
        raise InputError(f"{store.folder}: cannot open the cache: not a folder")
    removed = store.evict(everything=clear) if clear or trim else 0
    rows = []
    for file in store.files():
        stored = read_entry(file.path)
        source, target = (stored.record.settings.source, stored.record.settings.target) if stored else (None, None)
        used = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(file.used))
        rows.append(CacheEntry(source=source, target=target, bytes=file.size, last_used=used, path=file.path))
    size, most, days = sum(row.bytes for row in rows), store.max_bytes, store.max_days
    return Cache(path=store.folder, rows=rows, bytes=size, max_bytes=most, max_days=days, removed=removed)
