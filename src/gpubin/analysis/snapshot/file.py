"""A snapshot's file: the records that `diff` compares, and reading and writing them.

Every later release must read what an earlier one wrote. A snapshot names the kernel fields that it holds, so a new
field needs no new version. Version 1 did not, and always held `V1_FIELDS`.
"""

import contextlib
import gzip
import os
import re
import zlib
from collections import Counter
from itertools import product
from types import GenericAlias
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar, cast

import msgspec
from msgspec import UNSET, Struct, UnsetType, structs

from gpubin import registry
from gpubin.errors import InputError, too_new
from gpubin.fields import KERNEL_FIELDS, is_record
from gpubin.inventory.inputs import cannot_open
from gpubin.inventory.names import stable_name
from gpubin.io.limits import Limits
from gpubin.io.output import StrPath, read_bytes
from gpubin.io.span import escaped, saved_text
from gpubin.iterables import collected
from gpubin.loading.holdings import UNNAMED, Census, Copies, Holding, code_for, is_loose
from gpubin.model import Debug, Loads, Problem

FORMAT, VERSION = "gpubin-snapshot", 3
V1_FIELDS = (
    *("code_hash", "code_bytes", "registers", "stack_bytes", "shared_bytes", "param_bytes", "max_threads", "spills"),
    *("scalar_registers", "accumulator_registers", "dynamic_stack", "required_threads", "cluster_size"),
)
COPY_FIELD = "relocatable_copy"
"""The last field: true or null. Copies are kept for comparing with a snapshot that does not mark its own."""
DEBUG_LEVELS: tuple[Debug, ...] = ("none", "lineinfo", "full")

Record: TypeAlias = tuple[Any, ...]
"""One kernel, as compiled for one target: that target, then a value for each of the baseline's `fields`."""
_R = TypeVar("_R")


class KernelLine(NamedTuple, Generic[_R]):
    name: str
    records: tuple[_R, ...]
    held: int = 0
    """Its place in the library's `copies`."""


class StoredLibrary(Struct, Generic[_R], frozen=True, kw_only=True, omit_defaults=True):
    name: str
    targets: tuple[str, ...]
    ptx_version: str | None
    """The newest."""
    debug: Debug | None = None
    """The most that any of its code has."""
    is_loose: bool = False
    is_unused: bool = False
    containers: Census = ()
    unnamed: Copies = ()
    """These four are as in a `Holding`."""
    copies: tuple[tuple[Copies, Copies], ...] = ()
    """The distinct ways in which a kernel is held: in code that loads, and in code that awaits a device link."""
    kernels: tuple[KernelLine[_R], ...]
    unlinked: tuple[tuple[tuple[str, ...], tuple[int, ...]], ...] | None = None
    """Only in version 2, and gone once that is upgraded: the targets that await a link, with places in `kernels`."""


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
    fields: tuple[str, ...] = V1_FIELDS
    stored_bytes: int
    download_bytes: int | None
    """The size of the inputs, when they are all packages."""
    packages: tuple[StoredPackage, ...] | UnsetType = UNSET
    """Left out for a single input, and by releases that had no `gate`."""
    gpus: dict[str, str]
    """The GPU targets that were known, with a product's name for each."""
    problems: tuple[Problem, ...]
    host_only: tuple[str, ...] = ()
    """The libraries and programs with no GPU code."""
    loading: tuple[Loading, ...]
    libraries: tuple[StoredLibrary[_R], ...]


Snapshot = Baseline[Record]


def holding_of(library: StoredLibrary[Record]) -> Holding:
    copies = {stable_name(name): library.copies[place] for name, _, place in library.kernels}
    return Holding(
        name=library.name,
        kernels={name: own for name, (own, _) in copies.items() if own}
        | ({UNNAMED: library.unnamed} if library.unnamed else {}),
        unlinked={name: own for name, (_, own) in copies.items() if own},
        containers=library.containers,
        is_loose=library.is_loose,
        is_unused=library.is_unused,
    )


def narrowed(baseline: Snapshot, fields: tuple[str, ...]) -> Snapshot:
    """With only these kernel fields, in this order."""
    if fields == baseline.fields:
        return baseline
    places = [0, *(1 + baseline.fields.index(name) for name in fields)]

    def kept(records: tuple[Record, ...]) -> tuple[Record, ...]:
        return tuple(tuple(record[place] for place in places) for record in records)

    libraries = [
        structs.replace(library, kernels=tuple(line._replace(records=kept(line.records)) for line in library.kernels))
        for library in baseline.libraries
    ]
    return structs.replace(baseline, fields=fields, libraries=tuple(libraries))


_LARGEST_PLAIN = 1 << 20
_GZIP = b"\x1f\x8b"
_OPENING = re.compile(r'\s*\{\s*"')

_LABELLED = re.compile(rf'(?s)\s*(?:\{{|<{{7}}).*"format"\s*:\s*"{FORMAT}"')


class _Label(Struct):
    format: str
    version: int
    fields: tuple[str, ...] = V1_FIELDS


def encode(baseline: Snapshot) -> bytes:
    """JSON with a line for each kernel, so that a commit shows what changed; gzipped once too large to read anyway."""
    # A quote inside a name is escaped, so these sequences occur only between records.
    between = rb'(?<=[\]}:\[]),?(?=\{"name":|\["(?:[^"\\]|\\.)*",\[\[)'
    text = re.sub(between, rb"\g<0>\n", msgspec.json.encode(baseline)) + b"\n"
    return text if len(text) <= _LARGEST_PLAIN else gzip.compress(text, 6, mtime=0)


def _typed(fields: tuple[str, ...]) -> Any:
    """The type of a baseline with these fields. One that a later release added is carried along, and never compared."""
    declared = [KERNEL_FIELDS[name].type if name in KERNEL_FIELDS else None for name in fields]
    values = [Any if kind is None else (tuple[int, ...] if is_record(kind) else kind) | None for kind in declared]
    return cast(Any, Baseline)[GenericAlias(tuple, (str, *values))]


def _checked(baseline: Snapshot) -> Snapshot:
    """Damage that still parses, such as a bad merge, must not pass for a change in the code."""
    if baseline.format != FORMAT or baseline.version < 1:
        raise msgspec.ValidationError(f"there is no version {baseline.version} of {baseline.format!r}")
    sizes = [(baseline.stored_bytes, baseline.download_bytes)]
    sizes += [(each.stored_bytes, each.download_bytes) for each in baseline.packages or ()]
    if not all(0 <= (size or 0) < 1 << 64 for pair in sizes for size in pair):
        raise msgspec.ValidationError("a size is out of range")
    for library in baseline.libraries:
        used = {record[0] for line in library.kernels for record in line.records}
        if strange := used - {*library.targets, "unknown"}:
            raise msgspec.ValidationError(f"{min(strange)!r} is not among the targets of {library.name!r}")
        if not all(0 <= place < len(library.kernels) for _, places in library.unlinked or () for place in places):
            raise msgspec.ValidationError(f"{library.name!r} marks a kernel that it does not have")
        if baseline.version >= 3 and not all(0 <= line.held < len(library.copies) for line in library.kernels):
            raise msgspec.ValidationError(f"a kernel of {library.name!r} is in containers that it does not have")
    return baseline if baseline.version == VERSION else _upgraded(baseline)


def is_earlier(path: str) -> bool:
    """Whether a file is a snapshot of any version, or was one before a merge, an editor or a full disk."""
    head = read_bytes(path, 4096)
    if not head.strip() and os.path.getsize(path) == len(head):
        return True
    if head.startswith(_GZIP):
        with contextlib.suppress(zlib.error):
            head = zlib.decompressobj(31).decompress(head, len(head))
    return _LABELLED.match(saved_text(head)) is not None or load(path, Limits()) is not None


def load(path: StrPath, limits: Limits, *, made_with: str = "`gpubin snapshot`") -> Snapshot | None:
    """None if the file is not a snapshot at all."""
    name = escaped(os.fspath(path))
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            packed = file.read(2) == _GZIP
            file.seek(0)
            reader = gzip.GzipFile(fileobj=file) if packed else file
            data = reader.read(4096)
            if not _OPENING.match(saved_text(data)):
                return None
            while (chunk := reader.read(1 << 24)) and len(data) <= limits.max_unit_bytes // 4:
                data += chunk
        data = saved_text(data, "surrogateescape").encode(errors="surrogateescape")
        # A formatter may have moved the label anywhere.
        if f'"{FORMAT}"'.encode() not in data:
            return None
        label = msgspec.json.decode(data, type=_Label)
        if label.version > VERSION:
            raise InputError(too_new(name, "snapshot", label.version, VERSION))
        return _checked(msgspec.json.decode(data, type=_typed(label.fields)))
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{name}: the snapshot is damaged ({error}); make it again with {made_with}") from None
    except OSError as error:
        raise cannot_open(name, error) from None


def _upgraded(baseline: Snapshot) -> Snapshot:
    """Versions 1 and 2 count a kernel's images by target, and do not say which share a container.

    `version` stays as it was, since it says how much the result can tell.
    """
    judged = {loading.name for loading in baseline.loading}
    return structs.replace(baseline, libraries=tuple(_library(library, judged) for library in baseline.libraries))


def _library(library: StoredLibrary[Record], judged: set[str]) -> StoredLibrary[Record]:
    built = collected((stable_name(line.name), record[0]) for line in library.kernels for record in line.records)
    marks = (pair for targets, places in library.unlinked or () for pair in product(places, targets))
    unlinked = collected((stable_name(library.kernels[place].name), target) for place, target in marks)

    kinds = {target: registry.index().kinds[code.kind] for target in library.targets if (code := code_for(target))}
    opaque = [target for target, kind in kinds.items() if kind.role == "jit" and kind.read is None]
    table: dict[tuple[Copies, Copies], int] = {}
    lines = []
    for name, records, _ in library.kernels:
        waiting = Counter(unlinked.get(stable_name(name), ()))
        loaded = Counter(built.get(stable_name(name), ())) - waiting
        # Portable code whose kernels cannot be read is taken to have the same ones as its neighbours.
        loaded.update(dict.fromkeys(opaque if loaded else (), max(loaded.values(), default=0)))
        lines.append(KernelLine(name, records, table.setdefault((_apart(loaded), _apart(waiting)), len(table))))
    has_unnamed = not library.kernels and library.name in judged
    return structs.replace(
        library,
        kernels=tuple(lines),
        copies=tuple(table),
        unnamed=_apart(Counter(target for target, kind in kinds.items() if kind.role != "link" and has_unnamed)),
        is_loose=is_loose(library.name, judged),
        unlinked=None,
    )


def _apart(counts: Counter[str]) -> Copies:
    return tuple(((code,), count) for target, count in sorted(counts.items()) if (code := code_for(target)))
