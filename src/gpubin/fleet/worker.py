"""The work on one input, wherever it runs. It writes its own shards and returns only a receipt."""

import contextlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec import Struct, structs

from gpubin import version
from gpubin.analysis.check.check import vendors_in, verdicts
from gpubin.analysis.check.evidence import Facts
from gpubin.analysis.check.verdicts import Verdict
from gpubin.errors import ClusterError, InputError
from gpubin.fleet.shards import Done, Shards
from gpubin.inventory import paths
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.locate import Options
from gpubin.inventory.parts import unpacked_size
from gpubin.inventory.rows import object_row, origin_row, problem_row
from gpubin.inventory.select import targets_of
from gpubin.model import Detail, Gpu, Kernel, Location, Problem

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
    named: bool
    """Whether the user named it, as opposed to a folder that holds it."""


class Receipt(NamedTuple):
    problems: int
    first_problem: Problem | None


def scan_one(job: Job, task: Task) -> Receipt:
    # A worker can join a cluster after the check at the start.
    if version.__version__ != job.version:
        raise ClusterError(f"a worker has gpubin version {version.__version__}, but this is {job.version}")
    try:
        inventory = Inventory([task.path], structs.replace(job.options, report_packed=task.named), jobs=1)
    except InputError as error:
        return record_failure(job, task, "unreadable", str(error).removeprefix(f"{paths.shown(task.path)}: "))
    with contextlib.closing(inventory), contextlib.closing(Shards(job.folder, task.key, task.file)) as shards:
        facts, kernels = Facts(inventory), 0
        for found, contents in inventory.contents(inventory.objects(), Detail()):
            facts.note(found, contents)
            if count := len(contents.kernels):
                origin = {name: [value] * count for name, value in origin_row(found).items()}
                shards.add_columns("kernels", origin | _kernel_columns(contents.kernels), count)
                kernels += count
        objects, parts = list(inventory.objects()), list(inventory.parts())
        for found in objects:
            shards.add("objects", object_row(found))
        # A package with no GPU code does not fail on a GPU, and an audit should not list it.
        if job.gpus and (objects or inventory.problems()):
            for verdict in verdicts(inventory, job.gpus, facts)[0]:
                shards.add("verdicts", structs.asdict(verdict))
        totals = {
            "format": parts[0].packer or parts[0].format,
            "unpacked_bytes": unpacked_size(parts),
            "gpu_bytes": sum(found.stored_bytes for found in objects),
            "objects": len(objects),
            "kernels": kernels,
            "vendors": vendors_in(inventory),
            "targets": targets_of(objects),
        }
        return _finish(
            shards, task, _UNKNOWN | {"format": parts[0].packer} if parts[0].packer else totals, inventory.problems()
        )


def record_failure(job: Job, task: Task, kind: str, message: str) -> Receipt:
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
    row = {"path": paths.shown(task.path), "bytes": task.size, "problems": len(problems), **totals}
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
    return columns | {name: list(map(_as_tuples, columns[name])) for name in ("constant_banks", "virtual_registers")}


@lru_cache(maxsize=4096)
def _as_tuples(records: tuple[Struct, ...] | None) -> list[tuple[Any, ...]] | None:
    return None if records is None else list(map(structs.astuple, records))
