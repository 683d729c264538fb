"""Giving a library machine code for a GPU, from the code that the driver would otherwise compile."""

import hashlib
import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import product
from typing import NamedTuple, Unpack

from msgspec import Struct, structs

from gpubin.analysis.check.offer import Recipe, recipe_for
from gpubin.analysis.check.rounds import read_and_judge
from gpubin.analysis.check.wording import explained
from gpubin.errors import UsageError, refusal
from gpubin.inventory.inputs import ReadingOptions
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import CodeObject, Container, entry_of, kind_of, unpacked_size
from gpubin.inventory.scope import Scope
from gpubin.inventory.select import Patterns
from gpubin.io.output import StrPath
from gpubin.io.pieces import joined
from gpubin.io.units import counted, format_size, listed
from gpubin.iterables import grouped
from gpubin.loading.gpus import Drivers, oldest_driver, resolve, vendor_of, with_software
from gpubin.loading.reader import Reader
from gpubin.loading.select import fit, fits, load
from gpubin.model import Gpu
from gpubin.packages.marker import Run
from gpubin.packages.pip import parse_label
from gpubin.rewrite.build.changes import Changes
from gpubin.rewrite.plan import NewImage, Plan, Spool
from gpubin.rewrite.request import Original, Request, Tags, opened
from gpubin.rewrite.run import Rewritten, rewrite
from gpubin.rewrite.verify import Verified
from gpubin.toolchain import tools
from gpubin.toolchain.tools import Compiled, Program, Runner
from gpubin.vendors.entry import Revision
from gpubin.vendors.history import Step
from gpubin.vendors.interface import Image
from gpubin.vendors.tools import Order, Precompiler
from gpubin.version import __version__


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
) -> dict[Task, Compiled | str]:
    reading = threading.Lock()

    def work(task: Task) -> Compiled | str:
        with reading:
            source = task.source.read().rstrip(b"\0")
        result = runner.compile(task.compiler, chosen[task], task.order.target, task.arguments, source)
        if isinstance(result, str):
            return result
        (held,) = spool.hold([result.code], task.source.location)
        return result._replace(code=held)

    sizes = {task: task.source.decoded_bytes or 0 for task in chosen}
    results: dict[Task, Compiled | str] = {}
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


def plan_adding(made: Mapping[Task, Compiled], reader: Reader, spool: Spool, step: Step) -> Plan:
    plan = Plan(spool=spool)
    for container, tasks in grouped(made, lambda task: task.container).items():
        additions, span = [], container.span
        for task in tasks:
            code, target = joined([made[task].code]), task.order.target
            additions.append(task.compiler.addition(code, target, task.source.compression))
            new = NewImage(kind=task.compiler.writes, target=target, sha256=hashlib.sha256(code).hexdigest())
            plan.added.setdefault(container, []).append(new)
        history = reader.history_after(step, container)
        revision = Revision([True] * len(container.entries), added=additions, history=history)
        plan.containers[container] = spool.hold(container.rewritten(revision, reader.inventory.limits), span.location())
    return plan


_REASONS_SHOWN = 10


class PrecompiledModule(Struct, frozen=True, kw_only=True):
    file: str
    member: str | None
    module: int
    """The `id` that `list` gives its PTX in the input."""
    source: str | None
    source_target: str | None
    source_bytes: int
    target: str
    compiler: str
    min_driver: int
    cached: bool | None
    """None after a dry run."""


class Precompiled(Rewritten, frozen=True, kw_only=True):
    rows: tuple[PrecompiledModule, ...]
    """One for each image that was added, or would be."""
    left: tuple[Left, ...]
    old_bytes: int | None = None
    new_bytes: int | None = None
    """None, like `old_bytes`, after a dry run."""


def precompile(
    source: StrPath,
    output: StrPath | None = None,
    *,
    gpu: Patterns,
    in_place: bool = False,
    driver: Drivers = None,
    local_version: str | None = None,
    tag: str | None = None,
    force: bool = False,
    ptxas: StrPath | None = None,
    cache_dir: StrPath | None = None,
    **reading: Unpack[ReadingOptions],
) -> Precompiled:
    """Add machine code for these GPUs, compiled from the input's PTX. With no output or `in_place` it is a dry run."""
    gpus = _gpus(gpu, driver)
    run = Run(
        command="precompile",
        gpubin_version=__version__,
        gpus={named.name: named.target for named in gpus},
        driver=oldest_driver(driver),
        local_version=parse_label(local_version),
    )
    path, tags = os.fspath(source), Tags(tag, ["precompiled", *run.gpus])
    request = Request(
        source=path, output=output, in_place=in_place, force=force, run=run, gpus=gpus, tags=tags, reading=reading
    )
    rows, left = list[PrecompiledModule](), list[Left]()
    if output is None and not in_place:
        # Nothing is compiled, so there is nothing to build.
        with opened(request, Scope(request.source)) as original:
            rows += (_row(task, program, None) for task, program in _choose(original, ptxas, left)[1].items())
            return Precompiled(rows=tuple(rows), left=tuple(left))

    def plan(original: Original) -> Plan:
        tasks, chosen = _choose(original, ptxas, left)
        spool, runner = Spool(), tools.Runner(cache_dir)
        results = compile_all(chosen, original.inventory, runner, spool)
        runner.trim()
        left.extend(left_module(task.source, tasks[task], why) for task, why in results.items() if isinstance(why, str))
        made = {task: result for task, result in results.items() if isinstance(result, Compiled)}
        _refuse_if_only_left(left, len(made))
        rows.extend(_row(task, chosen[task], result.was_cached) for task, result in made.items())
        adding = plan_adding(made, original.reader, spool, request.step)
        adding.warnings += [f"the build cache was not updated: {runner.cache_trouble}"] if runner.cache_trouble else []
        return adding

    def report(original: Original, _: Changes, verified: Verified, done: Rewritten) -> Precompiled:
        old, new = unpacked_size(original.inventory.parts()), verified.new_bytes
        return Precompiled(**structs.asdict(done), rows=tuple(rows), left=tuple(left), old_bytes=old, new_bytes=new)

    return rewrite(request, plan, report)


def _gpus(named: Patterns, driver: Drivers) -> list[Gpu]:
    gpus = with_software(resolve(named) if named else [], oldest_driver(driver))
    if not gpus:
        raise UsageError("name the GPUs to compile for")
    for gpu in gpus:
        vendor = vendor_of(gpu)
        if vendor.precompiler is None:
            raise refusal(f"gpubin cannot compile for {vendor.title} GPUs such as {gpu.name}")
        if vendor.software and (finding := vendor.software.mismatch(gpu)):
            raise refusal(f"no code would load on {gpu.name}: {finding.reason}")
    # Two names for one architecture must not add its code twice.
    return list({gpu.target: gpu for gpu in reversed(gpus)}.values())[::-1]


def _choose(original: Original, ptxas: StrPath | None, left: list[Left]) -> tuple[dict[Task, Gpu], dict[Task, Program]]:
    """What there is to compile, and with which program. What cannot be compiled is added to `left`."""
    inventory, gpus = original.inventory, original.request.gpus
    present = {image.vendor for image in inventory.objects()}
    for gpu in (gpu for gpu in gpus if gpu.vendor not in present):
        raise refusal(f"{inventory.inputs[0]!s} has no {vendor_of(gpu).platform} code to compile for {gpu.name}")
    tasks, unfit = survey(original.reader, gpus)
    original.refuse_if_damaged()
    left += unfit
    found = {compiler: tools.programs(compiler, ptxas) for compiler in {task.compiler for task in tasks}}
    chosen = {}
    for task, gpu in tasks.items():
        if isinstance(program := tools.choose(task.compiler, found[task.compiler], task.order), str):
            left.append(left_module(task.source, gpu, program))
        else:
            chosen[task] = program
    _refuse_if_only_left(left, len(chosen))
    return tasks, chosen


def describe(left: Sequence[Left]) -> list[str]:
    """A line for each library, GPU and reason, up to a screenful."""
    groups, lines = grouped(left, lambda row: (row.member or row.file, row.gpu, row.reason)), []
    for (library, gpu, reason), rows in groups.items():
        modules = [f"{row.module} ({row.source})" if row.source else row.module for row in rows if row.module]
        named = f", module{'s' * (len(modules) > 1)} {listed(modules, 3)}" if modules else ""
        lines.append(f"{library}{named}, on {gpu}: {reason}")
    return lines[:_REASONS_SHOWN] + ([f"and {len(lines) - _REASONS_SHOWN:,} more"] if lines[_REASONS_SHOWN:] else [])


def _refuse_if_only_left(left: Sequence[Left], added: int) -> None:
    if left and not added:
        raise refusal("no machine code can be added", describe(left))


def _row(task: Task, program: Program, cached: bool | None) -> PrecompiledModule:
    return PrecompiledModule(
        file=task.source.file,
        member=task.source.member,
        module=task.source.id,
        source=entry_of(task.source).identifier,
        source_target=task.source.target,
        source_bytes=task.source.decoded_bytes or 0,
        target=task.order.target,
        compiler=program.path,
        min_driver=program.release.level,
        cached=cached,
    )
