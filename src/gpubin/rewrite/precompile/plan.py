"""What `precompile` adds, and what it has to leave."""

import hashlib
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import product
from typing import NamedTuple

from msgspec import Struct

from gpubin.analysis.check.check import read_and_judge
from gpubin.analysis.check.offer import Recipe, recipe_for
from gpubin.analysis.check.wording import explained
from gpubin.inventory.binary import Inventory
from gpubin.inventory.objects import CodeObject, Container, entry_of, kind_of
from gpubin.io.span import Span
from gpubin.io.units import counted, format_size
from gpubin.iterables import grouped
from gpubin.loading.gpus import vendor_of
from gpubin.loading.reader import Reader
from gpubin.loading.select import fit, fits, load
from gpubin.model import Gpu
from gpubin.rewrite.plan import NewImage, Plan, Spool
from gpubin.toolchain.precompilers import Program, Runner
from gpubin.vendors.entry import Revision
from gpubin.vendors.history import Step
from gpubin.vendors.interface import Image
from gpubin.vendors.tools import Order, Precompiler


class Left(Struct, frozen=True, kw_only=True):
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


class Task(NamedTuple):
    container: Container
    source: CodeObject
    compiler: Precompiler
    order: Order
    arguments: tuple[str, ...]


def left_module(image: CodeObject, gpu: Gpu, reason: str) -> Left:
    source = entry_of(image).identifier
    return Left(file=image.file, member=image.member, gpu=gpu.name, module=image.id, source=source, reason=reason)


def survey(reader: Reader, gpus: Sequence[Gpu]) -> tuple[dict[Task, Gpu], list[Left]]:
    homes = {image: one for part in reader.inventory.parts() for one in part.containers for image in one.objects}
    for gpu in (gpu for gpu in gpus if gpu.driver or gpu.release):
        # A container from an earlier release's run has code from two toolkits, and no history that says so.
        own = (image for image in homes if image.vendor == gpu.vendor and kind_of(image).role == "machine")
        reader.samples.learn(one for one in own if fit(vendor_of(gpu), Image(one.kind, one.target), gpu.target).runs)
    records, judgements = read_and_judge(reader, gpus)
    rows = {(row.origin.location, row.gpu): row for row in judgements}
    tasks: dict[Task, Gpu] = {}
    left: list[Left] = []
    for library, gpu in product((library for library in records.libraries if not library.is_cache), gpus):
        row, bare = rows.get((library.location, gpu)), 0
        is_lacking = row is not None and row.aside is None and row.verdict != "native"
        for container in (container for container in library.containers if container.has_code_of(gpu.vendor)):
            objects, recipe = reader.objects[container], recipe_for(container, gpu)
            if isinstance(recipe, Recipe):
                source = objects[recipe.place]
                tasks.setdefault(Task(homes[source], source, *recipe[1:]), gpu)
            elif recipe and is_lacking:
                place = next(place for place, image, _ in fits(container.images, gpu) if image.role == "jit")
                left.append(left_module(objects[place], gpu, recipe))
            elif load(container.images, gpu).result != "native" and not container.is_string and container.counts:
                bare += 1
        # The verdict knows which containers are meant for other GPUs, and so are not missed.
        if row and is_lacking and row.verdict != "jit" and bare > row.variants:
            reason = f"nothing to compile in {counted(bare - row.variants, 'container')}: {explained(row).why}"
            file, member = library.location.file, library.location.member
            left.append(Left(file=file, member=member, gpu=gpu.name, module=None, source=None, reason=reason))
        for container in library.unlinked if row is None or is_lacking else ():
            usable = [candidate for candidate in fits(container.images, gpu) if candidate.fit.runs]
            if usable and all(candidate.image.role == "jit" for candidate in usable):
                left.append(left_module(reader.objects[container][usable[0].place], gpu, "it needs a device link"))
    return tasks, left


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


def plan_adding(made: Mapping[Task, Made], reader: Reader, spool: Spool, step: Step) -> Plan:
    plan = Plan(spool=spool)
    for container, tasks in grouped(made, lambda task: task.container).items():
        additions, span = [], container.span
        for task in tasks:
            held, target = made[task].code, task.order.target
            code = held if isinstance(held, bytes) else held.read(0, held.size)
            additions.append(task.compiler.addition(code, target, task.source.compression))
            new = NewImage(kind=task.compiler.writes, target=target, sha256=hashlib.sha256(code).hexdigest())
            plan.added.setdefault(container, []).append(new)
        history = reader.history_after(step, container)
        revision = Revision([True] * len(container.entries), added=additions, history=history)
        plan.containers[container] = spool.hold(container.rewritten(revision, reader.inventory.limits), span.location())
    return plan
