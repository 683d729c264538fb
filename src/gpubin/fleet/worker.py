"""The work on one input, wherever it runs. It writes its own shards and returns only a receipt."""

import contextlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec import Struct, structs

from gpubin import version
from gpubin.analysis.check.check import vendors_in, verdicts
from gpubin.analysis.check.evidence import Evidence
from gpubin.analysis.check.verdicts import Verdict
from gpubin.errors import ClusterError, InputError
from gpubin.fields import RECORD_LIST_FIELDS, SCAN_DETAIL
from gpubin.fleet.shards import Done, Shards
from gpubin.inventory import paths
from gpubin.inventory.inputs import Found
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.locate import Options
from gpubin.inventory.parts import unpacked_size
from gpubin.inventory.rows import object_row, origin_row, problem_row
from gpubin.inventory.select import targets_of
from gpubin.model import Gpu, Kernel, Location, Problem, ProblemKind

_UNKNOWN = dict.fromkeys(("format", "unpacked_bytes", "gpu_bytes", "objects", "kernels", "vendors", "targets"))


class Job(Struct, frozen=True):
    """What every input of a scan shares."""

    version: str
    folder: str
    options: Options
    gpus: tuple[Gpu, ...]


class Task(NamedTuple):
    key: str
    path: str
    """Absolute, since a worker has its own working folder."""
    file: str
    size: int
    stamp: str
    inner_path: str | None = None
    """Its path in the folder that it was found in. None if the user named it."""
    is_copy: bool = False
    """Whether `path` lasts only as long as the scan."""
    failure: str | None = None
    """Why it cannot be read, if that is already known."""


class Receipt(NamedTuple):
    problems: int
    first_problem: Problem | None


def scan_one(job: Job, task: Task) -> Receipt:
    # A worker can join a cluster after the check at the start.
    if version.__version__ != job.version:
        raise ClusterError(f"a worker has gpubin version {version.__version__}, but this is {job.version}")
    if task.failure is not None:
        return record_failure(job, task, "unreadable", task.failure)
    try:
        given = task.path if task.inner_path is None else Found(task.path, task.inner_path)
        inventory = Inventory([given], job.options, jobs=1)
        return _scanned(job, task, inventory)
    except InputError as error:
        return record_failure(job, task, "unreadable", str(error).removeprefix(f"{paths.shown(task.path)}: "))


def _scanned(job: Job, task: Task, inventory: Inventory) -> Receipt:
    with contextlib.closing(inventory), contextlib.closing(Shards(job.folder, task.key, task.file)) as shards:
        evidence, kernels = Evidence(inventory), 0
        for found, contents in inventory.contents(inventory.objects(), SCAN_DETAIL):
            evidence.note(found, contents)
            if count := len(contents.kernels):
                origin = {name: [value] * count for name, value in origin_row(found).items()}
                shards.add_columns("kernels", origin | _kernel_columns(contents.kernels), count)
                kernels += count
        objects, parts = list(inventory.objects()), list(inventory.parts())
        for found in objects:
            shards.add("objects", object_row(found))
        # A package with no GPU code does not fail on a GPU, and an audit should not list it.
        if job.gpus and (objects or inventory.problems()):
            for verdict in verdicts(inventory, job.gpus, evidence)[0]:
                shards.add("verdicts", structs.asdict(verdict))
        totals = {
            "format": parts[0].packer or parts[0].format,
            "unpacked_bytes": unpacked_size(parts),
            "gpu_bytes": sum(found.stored_bytes for found in objects),
            "objects": len(objects),
            "kernels": kernels,
            "vendors": [vendor.name for vendor in vendors_in(inventory)],
            "targets": targets_of(objects),
        }
        return _finish(
            shards, task, _UNKNOWN | {"format": parts[0].packer} if parts[0].packer else totals, inventory.problems()
        )


def record_failure(job: Job, task: Task, kind: ProblemKind, message: str) -> Receipt:
    """Give an input that could not be scanned at all its row, and its problem."""
    with contextlib.closing(Shards(job.folder, task.key, task.file)) as shards:
        for gpu in job.gpus:
            shards.add("verdicts", structs.asdict(Verdict(task.file, None, gpu.name, gpu.target, "unknown", message)))
        return _finish(shards, task, _UNKNOWN, [Problem(Location(task.file), kind, message)])


def _finish(shards: Shards, task: Task, totals: dict[str, Any], problems: Sequence[Problem]) -> Receipt:
    for problem in problems:
        shards.add("problems", problem_row(problem))
    # These may be faults of the machine, not of the input, so the next run tries again.
    passing = any(problem.kind in ("unreadable", "crashed") for problem in problems)
    row = {
        "path": task.file if task.is_copy else paths.shown(task.path),
        "bytes": task.size,
        "problems": len(problems),
        **totals,
    }
    shards.commit(row, Done("" if passing else task.stamp, len(problems)))
    if not problems:
        return Receipt(0, None)
    return Receipt(
        len(problems), structs.replace(problems[0], location=structs.replace(problems[0].location, file=task.file))
    )


def _kernel_columns(kernels: list[Kernel]) -> dict[str, Sequence[Any]]:
    columns: dict[str, Sequence[Any]] = dict(
        zip(Kernel.__struct_fields__, zip(*map(structs.astuple, kernels), strict=True), strict=True)
    )
    columns["mix"] = [mix and structs.astuple(mix) for mix in columns["mix"]]
    return columns | {name: list(map(_as_tuples, columns[name])) for name in RECORD_LIST_FIELDS}


@lru_cache(maxsize=4096)
def _as_tuples(records: tuple[Struct, ...] | None) -> list[tuple[Any, ...]] | None:
    return None if records is None else list(map(structs.astuple, records))
