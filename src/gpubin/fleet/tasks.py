"""Turning what a scan was given into its inputs, each with a key and a stamp that shows whether it changed."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import BinaryIO

import msgspec

from gpubin.fleet import shards
from gpubin.fleet.worker import Job, Task
from gpubin.inventory import inputs, paths, process
from gpubin.inventory.roots import folder_markers
from gpubin.io.output import same_file, writing
from gpubin.model import Problem


def tasks(job: Job, given: Sequence[str], stream: BinaryIO | None, pid: int | None) -> Iterator[Task]:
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


def _task(file: paths.File, path: str, inner_path: str | None) -> Task:
    name = paths.shown(file.name or file.path)
    return Task(_key(path), path, name, file.size, f"{file.size} {file.times}", inner_path)


def _on_disk(root: str, seen: set[tuple[int, int]]) -> Iterator[Task]:
    # A named thing that is no file still becomes an input, whose worker says what is wrong with it.
    for found in (
        paths.files(root, seen, markers=folder_markers())
        if os.path.isdir(root) or os.path.isfile(root)
        else [paths.File(root, 0, (0, 0), (0, 0))]
    ):
        file = found if isinstance(found, paths.File) else paths.File(found.location.file, 0, (0, 0), (0, 0))
        if not file.is_leftover:
            yield _task(file, os.path.realpath(file.path), file.path[len(root) :] or None)


def _spooled(stream: BinaryIO, folder: str) -> Task:
    """The copy goes in the output folder, which is the one place that every worker is known to see."""
    name, digest = inputs.STANDARD_INPUT, hashlib.sha256()
    path = shards.scratch_path(folder, name)
    with writing(folder), open(path, "wb") as copy:
        for chunk in inputs.chunks(stream):
            copy.write(chunk)
            digest.update(chunk)
        return Task(_key(name), path, name, copy.tell(), digest.hexdigest(), is_copy=True)


def _mapped(pid: int, seen: set[tuple[int, int]]) -> Iterator[Task]:
    for file in process.mapped_files(pid, seen):
        if isinstance(file, Problem):
            name = file.location.file
            yield Task(_key(f"{pid} {name}"), name, name, 0, "", failure=file.message)
        else:
            # Resolving /proc/N/root gives this machine's root, which is the wrong one for a container.
            real = os.path.realpath(file.path)
            yield _task(file, real if same_file(real, file.path) else file.path, "")
