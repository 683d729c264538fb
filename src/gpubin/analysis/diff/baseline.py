"""What `diff` compares, and the snapshot file that stores it.

These records are the file format, and every later release must read what an earlier one wrote. A snapshot names the
kernel fields that it holds, so a new field needs no new version. Version 1 did not, and always held `_V1_FIELDS`.
"""

import contextlib
import gzip
import os
import re
import zlib
from types import GenericAlias
from typing import Any, Generic, Literal, TypeAlias, TypeVar, cast

import msgspec
from msgspec import UNSET, Struct, UnsetType, structs

from gpubin.errors import InputError
from gpubin.fields import KERNEL_FIELDS
from gpubin.inventory.paths import cannot_open, shown
from gpubin.io.limits import Limits
from gpubin.io.output import StrPath, start_of
from gpubin.model import Loads, Problem

FORMAT, VERSION = "gpubin-snapshot", 2
_V1_FIELDS = (
    *("code_hash", "code_bytes", "registers", "stack_bytes", "shared_bytes", "param_bytes", "max_threads", "spills"),
    *("scalar_registers", "accumulator_registers", "dynamic_stack", "required_threads", "cluster_size"),
)
DEBUG_LEVELS = ("none", "lineinfo", "full")
_LARGEST_PLAIN = 1 << 20
_GZIP = b"\x1f\x8b"
_OPENING = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{\s*"')

_LABELLED = re.compile(rb'(?s)[\s\x80-\xff]*(?:\{|<{7}).*"format"\s*:\s*"%b"' % FORMAT.encode())


Record: TypeAlias = tuple[Any, ...]
"""One kernel, as compiled for one target: that target, then a value for each of the baseline's `fields`."""
_R = TypeVar("_R")


class StoredLibrary(Struct, Generic[_R], frozen=True):
    name: str
    targets: tuple[str, ...]
    ptx_version: str | None
    """The newest."""
    kernels: tuple[tuple[str, tuple[_R, ...]], ...]
    unlinked: tuple[tuple[tuple[str, ...], tuple[int, ...]], ...] | None = None
    """The records that await a device link: lists of targets, each with its places in `kernels`. Not in version 1."""
    debug: Literal["none", "lineinfo", "full"] | None = None
    """The most that any of its code has."""


class Loading(Struct, frozen=True):
    """What `check` said of one library, or set of loose objects, by GPU target, under the rules of that release."""

    name: str
    verdicts: dict[str, Loads]
    drivers: dict[str, int]


class StoredPackage(Struct, frozen=True):
    """One of several packages. The names of its libraries start with its own and `!`."""

    name: str
    stored_bytes: int
    download_bytes: int | None


class Baseline(Struct, Generic[_R], frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    fields: tuple[str, ...] = _V1_FIELDS
    stored_bytes: int
    download_bytes: int | None
    """The size of the inputs, when they are all packages."""
    packages: tuple[StoredPackage, ...] | UnsetType = UNSET
    """Left out for a single input, and by releases that had no `gate`."""
    gpus: dict[str, str]
    """The GPU targets that were known, with a product's name for each."""
    problems: tuple[Problem, ...]
    loading: tuple[Loading, ...]
    libraries: tuple[StoredLibrary[_R], ...]


class _Label(Struct):
    format: str
    version: int
    fields: tuple[str, ...] = _V1_FIELDS


def encode(baseline: Baseline[Record]) -> bytes:
    """JSON with a line for each kernel, so that a commit shows what changed; gzipped once too large to read anyway."""
    # A quote inside a name is escaped, so these sequences occur only between records.
    text = (
        re.sub(rb'(?<=[\]}:\[]),?(?=\{"name":|\["(?:[^"\\]|\\.)*",\[\[)', rb"\g<0>\n", msgspec.json.encode(baseline))
        + b"\n"
    )
    return text if len(text) <= _LARGEST_PLAIN else gzip.compress(text, 6, mtime=0)


def is_record(kind: object) -> bool:
    """A record of counts is stored as a list, without its names."""
    return hasattr(kind, "__struct_fields__")


def _typed(fields: tuple[str, ...]) -> Any:
    """The type of a baseline with these fields. One that a later release added is carried along, and never compared."""
    declared = [KERNEL_FIELDS[name].type if name in KERNEL_FIELDS else None for name in fields]
    values = [Any if kind is None else (tuple[int, ...] if is_record(kind) else kind) | None for kind in declared]
    return cast(Any, Baseline)[GenericAlias(tuple, (str, *values))]


def narrowed(baseline: Baseline[Record], fields: tuple[str, ...]) -> Baseline[Record]:
    """With only these kernel fields, in this order."""
    if fields == baseline.fields:
        return baseline
    places = [0, *(1 + baseline.fields.index(name) for name in fields)]

    def kept(records: tuple[Record, ...]) -> tuple[Record, ...]:
        return tuple(tuple(record[place] for place in places) for record in records)

    libraries = [
        structs.replace(library, kernels=tuple((name, kept(records)) for name, records in library.kernels))
        for library in baseline.libraries
    ]
    return structs.replace(baseline, fields=fields, libraries=tuple(libraries))


def _checked(baseline: Baseline[Record]) -> Baseline[Record]:
    """Damage that still parses, such as a bad merge, must not pass for a change in the code."""
    if baseline.format != FORMAT or baseline.version < 1:
        raise msgspec.ValidationError(f"there is no version {baseline.version} of {baseline.format!r}")
    sizes = [(baseline.stored_bytes, baseline.download_bytes)]
    sizes += [(each.stored_bytes, each.download_bytes) for each in baseline.packages or ()]
    if not all(0 <= (size or 0) < 1 << 64 for pair in sizes for size in pair):
        raise msgspec.ValidationError("a size is out of range")
    for library in baseline.libraries:
        used = {record[0] for _, records in library.kernels for record in records}
        if strange := used - {*library.targets, "unknown"}:
            raise msgspec.ValidationError(f"{min(strange)!r} is not among the targets of {library.name!r}")
        if not all(0 <= place < len(library.kernels) for _, places in library.unlinked or () for place in places):
            raise msgspec.ValidationError(f"{library.name!r} marks a kernel that it does not have")
    return baseline


def is_earlier(path: str) -> bool:
    """Whether a file is a snapshot of any version, or was one before a merge, an editor or a full disk."""
    head = start_of(path)
    if not head.strip() and os.path.getsize(path) == len(head):
        return True
    if head.startswith(_GZIP):
        with contextlib.suppress(zlib.error):
            head = zlib.decompressobj(31).decompress(head, len(head))
    # The zeros are those of UTF-16.
    return _LABELLED.match(head.replace(b"\0", b"")) is not None or load(path, Limits()) is not None


def load(path: StrPath, limits: Limits) -> Baseline[Record] | None:
    """None if the file is not a snapshot at all."""
    name = shown(os.fspath(path))
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            packed = file.read(2) == _GZIP
            file.seek(0)
            reader = gzip.GzipFile(fileobj=file) if packed else file
            data = reader.read(4096)
            if not _OPENING.match(data):
                return None
            while (chunk := reader.read(1 << 24)) and len(data) <= limits.max_unit_bytes // 4:
                data += chunk
        # A formatter may have moved the label anywhere.
        if f'"{FORMAT}"'.encode() not in data:
            return None
        data = data.removeprefix(b"\xef\xbb\xbf")
        label = msgspec.json.decode(data, type=_Label)
        if label.version > VERSION:
            raise InputError(
                f"{name}: snapshot version {label.version} is newer than this gpubin reads ({VERSION}); upgrade gpubin"
            )
        return _checked(msgspec.json.decode(data, type=_typed(label.fields)))
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{name}: the snapshot is damaged ({error}); make it again with `gpubin snapshot`") from None
    except OSError as error:
        raise cannot_open(name, error) from None
