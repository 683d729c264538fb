"""Giving a library machine code for a GPU, from the code that the driver would otherwise compile."""

import os
from collections.abc import Sequence
from typing import Unpack

from msgspec import Struct, structs

from gpubin.errors import UsageError, refusal
from gpubin.inventory.inputs import ReadingOptions
from gpubin.inventory.objects import entry_of, unpacked_size
from gpubin.inventory.select import Patterns
from gpubin.io.output import StrPath
from gpubin.io.units import listed
from gpubin.iterables import grouped
from gpubin.loading.gpus import parse_driver, resolve, vendor_of, with_software
from gpubin.model import Gpu
from gpubin.packages.marker import Run
from gpubin.packages.pip import parse_label
from gpubin.rewrite.build.changes import Changes
from gpubin.rewrite.plan import Plan, Spool
from gpubin.rewrite.precompile.plan import Left, Made, Task, compile_all, left_module, plan_adding, survey
from gpubin.rewrite.request import Original, Request, Tags, opened
from gpubin.rewrite.run import Rewritten, rewrite
from gpubin.rewrite.scope import Scope
from gpubin.rewrite.verify import Verified
from gpubin.toolchain import precompilers
from gpubin.toolchain.precompilers import Program
from gpubin.version import __version__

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
    driver: int | str | None = None,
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
        driver=parse_driver(driver),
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
        spool, runner = Spool(), precompilers.Runner(cache_dir)
        results = compile_all(chosen, original.inventory, runner, spool)
        runner.trim()
        left.extend(left_module(task.source, tasks[task], why) for task, why in results.items() if isinstance(why, str))
        made = {task: result for task, result in results.items() if isinstance(result, Made)}
        _refuse_if_only_left(left, len(made))
        rows.extend(_row(task, chosen[task], result.was_cached) for task, result in made.items())
        adding = plan_adding(made, original.reader, spool, request.step)
        adding.warnings += [f"the build cache was not updated: {runner.cache_trouble}"] if runner.cache_trouble else []
        return adding

    def report(original: Original, _: Changes, verified: Verified, done: Rewritten) -> Precompiled:
        old, new = unpacked_size(original.inventory.parts()), verified.new_bytes
        return Precompiled(**structs.asdict(done), rows=tuple(rows), left=tuple(left), old_bytes=old, new_bytes=new)

    return rewrite(request, plan, report)


def _gpus(named: Patterns, driver: int | str | None) -> list[Gpu]:
    gpus = with_software(resolve(named) if named else [], driver)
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
    found = {compiler: precompilers.programs(compiler, ptxas) for compiler in {task.compiler for task in tasks}}
    chosen = {}
    for task, gpu in tasks.items():
        if isinstance(program := precompilers.choose(task.compiler, found[task.compiler], task.order), str):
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
