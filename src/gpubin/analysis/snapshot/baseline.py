"""What `diff` compares.

These records are a snapshot's format, and every later release must read what an earlier one wrote. A snapshot names the
kernel fields that it holds, so a new field needs no new version. Version 1 did not, and always held `V1_FIELDS`.
"""

from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from msgspec import UNSET, Struct, UnsetType, structs

from gpubin.loading.holdings import Census, Copies
from gpubin.model import Debug, Loads, Problem

FORMAT, VERSION = "gpubin-snapshot", 3
V1_FIELDS = (
    *("code_hash", "code_bytes", "registers", "stack_bytes", "shared_bytes", "param_bytes", "max_threads", "spills"),
    *("scalar_registers", "accumulator_registers", "dynamic_stack", "required_threads", "cluster_size"),
)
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
    loading: tuple[Loading, ...]
    libraries: tuple[StoredLibrary[_R], ...]


Snapshot = Baseline[Record]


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
