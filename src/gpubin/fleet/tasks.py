"""A scan's inputs, and the work on each. A worker writes its own shards, and returns only what went wrong."""

import contextlib
import hashlib
import os
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

import msgspec
from msgspec import Struct, structs

from gpubin import version
from gpubin.analysis.check.result import Verdict
from gpubin.analysis.check.rounds import read_and_judge
from gpubin.analysis.check.wording import explained
from gpubin.errors import ClusterError, InputError
from gpubin.fields import RECORD_LIST_FIELDS, SCAN_DETAIL
from gpubin.fleet.shards import Done, Shards, scratch_path
from gpubin.inventory import inputs
from gpubin.inventory.inputs import DiskFile, Found, Options
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import object_row, origin_row, problem_row, unpacked_size
from gpubin.inventory.select import targets_of
from gpubin.inventory.walk.roots import folder_markers
from gpubin.io.output import same_file, writing
from gpubin.io.span import escaped
from gpubin.loading.reader import Reader, vendors_in
from gpubin.model import Gpu, Kernel, Location, Problem, ProblemKind


class ScanJob(Struct, frozen=True, kw_only=True):
    """What every input of a scan shares."""

    version: str
    folder: str
    options: Options
    gpus: tuple[Gpu, ...]


class ScanTask(NamedTuple):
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


class ScanOutcome(NamedTuple):
    problems: int
    first_problem: Problem | None


def tasks(job: ScanJob, given: Sequence[str], stream: BinaryIO | None, pid: int | None) -> Iterator[ScanTask]:
    """Each input, with a key and a stamp that shows whether it changed."""
    # Anything that would change the rows makes an input count as changed.
    settings = hashlib.sha256(msgspec.json.encode((job.version, job.options, job.gpus))).hexdigest()[:16]
    output = os.stat(job.folder)
    seen, keys = {(output.st_dev, output.st_ino)}, set()
    for task in chain(
        *(_on_disk(root, seen) for root in given),
        () if stream is None else [_spooled(stream, job.folder)],
        () if pid is None else _mapped(pid, seen),
    ):
        if task.key not in keys:
            keys.add(task.key)
            yield task._replace(stamp=f"{task.stamp} {settings}")


def _key(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:24]


def _task(file: DiskFile, path: str, inner_path: str | None) -> ScanTask:
    name = escaped(file.name or file.path)
    return ScanTask(_key(path), path, name, file.size, f"{file.size} {file.times}", inner_path)


def _on_disk(root: str, seen: set[tuple[int, int]]) -> Iterator[ScanTask]:
    # A named thing that is no file still becomes an input, whose worker says what is wrong with it.
    exists = os.path.isdir(root) or os.path.isfile(root)
    for found in inputs.files(root, seen, markers=folder_markers()) if exists else [DiskFile(root)]:
        file = found if isinstance(found, DiskFile) else DiskFile(found.location.file)
        if not file.is_leftover:
            yield _task(file, os.path.realpath(file.path), file.path[len(root) :] or None)


def _spooled(stream: BinaryIO, folder: str) -> ScanTask:
    """The copy goes in the output folder, which is the one place that every worker is known to see."""
    name, digest = inputs.STANDARD_INPUT, hashlib.sha256()
    path = scratch_path(folder, name)
    with writing(folder), open(path, "wb") as copy:
        for chunk in inputs.chunks(stream):
            copy.write(chunk)
            digest.update(chunk)
        return ScanTask(_key(name), path, name, copy.tell(), digest.hexdigest(), is_copy=True)


def _mapped(pid: int, seen: set[tuple[int, int]]) -> Iterator[ScanTask]:
    for file in inputs.mapped_files(pid, seen):
        if isinstance(file, Problem):
            name = file.location.file
            yield ScanTask(_key(f"{pid} {name}"), name, name, 0, "", failure=file.message)
        else:
            # Resolving /proc/N/root gives this machine's root, which is the wrong one for a container.
            real = os.path.realpath(file.path)
            yield _task(file, real if same_file(real, file.path) else file.path, "")


def scan_one(job: ScanJob, task: ScanTask) -> ScanOutcome:
    # A worker can join a cluster after the check at the start.
    if version.__version__ != job.version:
        raise ClusterError(f"a worker has gpubin version {version.__version__}, but this is {job.version}")
    if task.failure is not None:
        return record_failure(job, task, "unreadable", task.failure)
    try:
        given = task.path if task.inner_path is None else Found(task.path, task.inner_path)
        return _scanned(job, task, Inventory([given], job.options, jobs=1))
    except InputError as error:
        return record_failure(job, task, "unreadable", error.problem.message if error.problem else str(error))


def _scanned(job: ScanJob, task: ScanTask, inventory: Inventory) -> ScanOutcome:
    with contextlib.closing(inventory), contextlib.closing(Shards(job.folder, task.key, task.file)) as shards:
        reader, kernels = Reader(inventory), 0
        for found, contents in inventory.contents(inventory.objects(), SCAN_DETAIL):
            reader.samples.note(found, contents)
            if not found.relocatable_copy and (count := len(contents.kernels)):
                origin = {name: [value] * count for name, value in origin_row(found).items()}
                shards.add_columns("kernels", origin | _kernel_columns(contents.kernels), count)
                kernels += count
        objects, parts = list(inventory.objects()), list(inventory.parts())
        for found in objects:
            shards.add("objects", object_row(found))
        # A package with no GPU code does not fail on a GPU, and an audit should not list it.
        if job.gpus and (objects or inventory.problems()):
            for judgement in read_and_judge(reader, job.gpus)[1]:
                shards.add("verdicts", structs.asdict(explained(judgement).row))
        totals = {
            "format": parts[0].format,
            "unpacked_bytes": unpacked_size(parts),
            "gpu_bytes": sum(found.stored_bytes for found in objects),
            "objects": len(objects),
            "kernels": kernels,
            "vendors": [vendor.name for vendor in vendors_in(inventory)],
            "targets": targets_of(objects),
        }
        return _finish(shards, task, {"format": parts[0].packer} if parts[0].packer else totals, inventory.problems())


def record_failure(job: ScanJob, task: ScanTask, kind: ProblemKind, message: str) -> ScanOutcome:
    """Give an input that could not be scanned at all its row, and its problem."""
    with contextlib.closing(Shards(job.folder, task.key, task.file)) as shards:
        for gpu in job.gpus:
            row = Verdict(
                file=task.file, member=None, gpu=gpu.name, gpu_target=gpu.target, verdict="unknown", reason=message
            )
            shards.add("verdicts", structs.asdict(row))
        return _finish(shards, task, {}, [Problem(Location(task.file), kind, message)])


def _finish(shards: Shards, task: ScanTask, totals: dict[str, Any], problems: Sequence[Problem]) -> ScanOutcome:
    for problem in problems:
        shards.add("problems", problem_row(problem))
    # These may be faults of the machine, not of the input, so the next run tries again.
    passing = any(problem.kind in ("unreadable", "crashed") for problem in problems)
    path = task.file if task.is_copy else escaped(task.path)
    row = {"path": path, "bytes": task.size, "problems": len(problems), **totals}
    shards.commit(row, Done("" if passing else task.stamp, len(problems)))
    if not problems:
        return ScanOutcome(0, None)
    location = structs.replace(problems[0].location, file=task.file)
    return ScanOutcome(len(problems), structs.replace(problems[0], location=location))


def _kernel_columns(kernels: list[Kernel]) -> dict[str, Sequence[Any]]:
    transposed = zip(*map(structs.astuple, kernels), strict=True)
    columns: dict[str, Sequence[Any]] = dict(zip(Kernel.__struct_fields__, transposed, strict=True))
    columns["mix"] = [mix and structs.astuple(mix) for mix in columns["mix"]]
    return columns | {name: list(map(_as_tuples, columns[name])) for name in RECORD_LIST_FIELDS}


@lru_cache(maxsize=4096)
def _as_tuples(records: tuple[Struct, ...] | None) -> list[tuple[Any, ...]] | None:
    return None if records is None else list(map(structs.astuple, records))
