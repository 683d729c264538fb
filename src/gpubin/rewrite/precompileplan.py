"""What `precompile` adds, and what it has to leave."""

import hashlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import NamedTuple

from msgspec import Struct

from gpubin.analysis.check.check import verdicts
from gpubin.analysis.check.offer import Task, homes_in, task_for
from gpubin.analysis.check.wording import cause_and_kernels
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import CodeObject, entry_of
from gpubin.inventory.parts import Container
from gpubin.io.span import Span
from gpubin.io.units import counted, format_size
from gpubin.loading.gpus import vendor_of
from gpubin.loading.groups import Library, Unit, libraries
from gpubin.loading.samples import Evidence
from gpubin.loading.select import fits, is_jit, load
from gpubin.model import Gpu
from gpubin.rewrite.plan import NewImage, Plan, Spool
from gpubin.toolchain.precompilers import Program, Runner
from gpubin.vendors.entry import Revision
from gpubin.vendors.history import Step
from gpubin.vendors.interface import Image


class Left(Struct, frozen=True):
    """Something that still has no machine code for a GPU."""

    file: str
    member: str | None
    gpu: str
    module: int | None
    """The `id` that `list` gives its PTX. None if this is about the library as a whole."""
    source: str | None
    """The file that it was compiled from, where its container says so."""
    reason: str


class Made(NamedTuple):
    code: bytes | Span
    was_cached: bool


def left_module(image: CodeObject, gpu: Gpu, reason: str) -> Left:
    return Left(image.file, image.member, gpu.name, image.id, entry_of(image).identifier, reason)


def survey(inventory: Inventory, gpus: Sequence[Gpu], evidence: Evidence) -> tuple[dict[Task, Gpu], list[Left]]:
    tasks: dict[Task, Gpu] = {}
    left: list[Left] = []
    rows = {(row.file, row.member, row.gpu_target): row for row in verdicts(inventory, gpus, evidence)[0]}
    for library in libraries(inventory):
        if library.is_cache:
            continue
        evidence.sample([library])
        homes, place = homes_in(library), library.location
        for gpu in gpus:
            row, bare = rows.get((place.file, place.member, gpu.target)), 0
            is_lacking = row is not None and row.decides and row.verdict != "native"
            if gpu.driver or gpu.release:
                # After an earlier run a container has code from two toolkits, so no image can stand in for another.
                best = (next((each for each, fit in fits(u, gpu, evidence) if fit.runs), None) for u in library.units)
                evidence.learn(each for each in best if each and not is_jit(each))
            for unit in (unit for unit in library.units if any(each.vendor == gpu.vendor for each in unit.objects)):
                outcome = load(unit, gpu, evidence)
                found = task_for(unit, outcome, gpu, evidence, homes)
                if isinstance(found, Task):
                    tasks.setdefault(found, gpu)
                elif found and is_lacking:
                    left.append(
                        left_module(next(filter(is_jit, (e for e, _ in fits(unit, gpu, evidence)))), gpu, found)
                    )
                elif outcome.result != "native" and not unit.is_string and evidence.counts(unit):
                    bare += 1
            # The verdict knows which containers are meant for other GPUs, and so are not missed.
            if row and is_lacking and row.verdict != "jit" and bare > row.variants:
                reason = (
                    f"nothing to compile in {counted(bare - row.variants, 'container')}: {cause_and_kernels(row)[0]}"
                )
                left.append(Left(place.file, place.member, gpu.name, None, None, reason))
            if row is None or is_lacking:
                left += _awaiting_link(library, gpu)
    return tasks, left


def _awaiting_link(library: Library, gpu: Gpu) -> Iterator[Left]:
    vendor = vendor_of(gpu)
    waiting = [each for part in library.parts for each in part.containers if each.relocatable]
    for container in waiting:
        own = (each for each in container.objects if each.vendor == gpu.vendor)
        usable = [each for each in own if vendor.fit(Image(each.kind, each.target), gpu.target).runs]
        if usable and all(map(is_jit, usable)):
            yield left_module(usable[0], gpu, "it needs a device link")


def compile_all(
    chosen: Mapping[Task, Program], inventory: Inventory, runner: Runner, spool: Spool
) -> dict[Task, Made | str]:
    reading = threading.Lock()

    def work(task: Task) -> Made | str:
        with reading:
            source = task.source.read().rstrip(b"\0")
        result = runner.compile(task.compiler, chosen[task], task.order.target, task.arguments, source)
        if isinstance(result, str):
            return result
        (held,) = spool.hold([result.code], task.source.location)
        return Made(held if isinstance(held, Span) else result.code, result.was_cached)

    sizes = {task: task.source.decoded_bytes or 0 for task in chosen}
    results: dict[Task, Made | str] = {}
    waiting, pool = sum(sizes.values()), ThreadPoolExecutor(inventory.jobs)
    try:
        # The largest go first, so that no core is left alone with one at the end.
        running = {pool.submit(work, task): task for task in sorted(sizes, key=lambda task: -sizes[task])}
        inventory.on_progress(f"compiling {counted(len(sizes), 'module')}, {format_size(waiting)}")
        for done in as_completed(running):
            results[running[done]] = done.result()
            waiting -= sizes[running[done]]
            inventory.on_progress(f"compiled {len(results):,} of {len(sizes):,} modules, {format_size(waiting)} to go")
    finally:
        pool.shutdown(cancel_futures=True)
    return {task: results[task] for task in chosen}


def plan_adding(made: Mapping[Task, Made], inventory: Inventory, spool: Spool, evidence: Evidence, step: Step) -> Plan:
    plan, grouped = Plan(spool=spool), dict[Container, list[Task]]()
    for task in made:
        grouped.setdefault(task.container, []).append(task)
    for container, tasks in grouped.items():
        additions, span = [], container.span
        for task in tasks:
            held, target = made[task].code, task.order.target
            code = held if isinstance(held, bytes) else held.read(0, held.size)
            additions.append(task.compiler.addition(code, target, task.source.compression))
            new = NewImage(kind=task.compiler.writes, target=target, sha256=hashlib.sha256(code).hexdigest())
            plan.added.setdefault(container, []).append(new)
        assert container.format is not None and container.format.rewrite is not None
        history = evidence.history_after(step, Unit(container.objects, history=container.history))
        revision = Revision([True] * len(container.entries), added=additions, history=history)
        pieces = container.format.rewrite(span, container.entries, revision, inventory.limits.meter(span))
        plan.containers[container] = spool.hold(pieces, span.location())
    return plan
