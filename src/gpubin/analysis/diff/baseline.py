"""What `diff` compares, and the snapshot file that stores it.

These records are the file format. Every later release must read what an earlier one wrote: add fields with defaults,
at the end, or raise the version and convert in `load`.
"""

import gzip
import os
import re
import zlib

import msgspec
from msgspec import Struct

from gpubin.analysis.check.verdicts import RANKS
from gpubin.errors import InputError
from gpubin.inventory.paths import cannot_open, shown
from gpubin.io.limits import Limits
from gpubin.io.output import StrPath
from gpubin.model import Problem

FORMAT, VERSION = "gpubin-snapshot", 1
_LARGEST_PLAIN = 1 << 20
_GZIP = b"\x1f\x8b"
_OPENING = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{\s*"')


class Build(Struct, frozen=True, array_like=True, gc=False):
    """One kernel, as compiled for one target."""

    target: str
    code_hash: str | None
    code_bytes: int | None
    registers: int | None
    stack_bytes: int | None
    shared_bytes: int | None
    param_bytes: int | None
    max_threads: int | None = None
    spills: int | None = None
    scalar_registers: int | None = None
    accumulator_registers: int | None = None
    dynamic_stack: bool = False
    required_threads: tuple[int, int, int] | None = None
    cluster_size: tuple[int, int, int] | None = None


class Library(Struct, frozen=True):
    name: str
    targets: tuple[str, ...]
    ptx_version: str | None
    """The newest."""
    kernels: tuple[tuple[str, tuple[Build, ...]], ...]


class Loading(Struct, frozen=True):
    """What `check` said of one library, or set of loose objects, by GPU target."""

    name: str
    verdicts: dict[str, str]
    drivers: dict[str, int]


class Baseline(Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    stored_bytes: int
    download_bytes: int | None
    """The size of the inputs, when they are all wheels or zips."""
    gpus: dict[str, str]
    """The GPU targets that were known, with a product's name for each."""
    problems: tuple[Problem, ...]
    loading: tuple[Loading, ...]
    libraries: tuple[Library, ...]


class _Label(Struct):
    format: str
    version: int


def encode(baseline: Baseline) -> bytes:
    """JSON with a line for each kernel, so that a commit shows what changed; gzipped once too large to read anyway."""
    # A quote inside a name is escaped, so these sequences occur only between records.
    text = (
        re.sub(rb'(?<=[\]}:\[]),?(?=\{"name":|\["(?:[^"\\]|\\.)*",\[\[)', rb"\g<0>\n", msgspec.json.encode(baseline))
        + b"\n"
    )
    return text if len(text) <= _LARGEST_PLAIN else gzip.compress(text, 6, mtime=0)


def _checked(baseline: Baseline) -> Baseline:
    """Damage that still parses, such as a bad merge, must not pass for a change in the code."""
    if baseline.format != FORMAT or baseline.version < 1:
        raise msgspec.ValidationError(f"there is no version {baseline.version} of {baseline.format!r}")
    if not all(0 <= (size or 0) < 1 << 64 for size in (baseline.stored_bytes, baseline.download_bytes)):
        raise msgspec.ValidationError("a size is out of range")
    if strange := {verdict for each in baseline.loading for verdict in each.verdicts.values()} - set(RANKS):
        raise msgspec.ValidationError(f"{min(strange)!r} is not a verdict")
    for library in baseline.libraries:
        used = {build.target for _, builds in library.kernels for build in builds}
        if strange := used - {*library.targets, "unknown"}:
            raise msgspec.ValidationError(f"{min(strange)!r} is not among the targets of {library.name!r}")
    return baseline


def load(path: StrPath, limits: Limits) -> Baseline | None:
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
        return _checked(msgspec.json.decode(data, type=Baseline))
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{name}: the snapshot is damaged ({error}); make it again with `gpubin snapshot`") from None
    except OSError as error:
        raise cannot_open(name, error) from None
