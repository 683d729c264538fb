"""Giving a library machine code for a GPU, from the code that the driver would otherwise compile."""

import os
from collections.abc import Callable, Sequence

from msgspec import Struct

from gpubin.analysis.check.check import literal_verdicts
from gpubin.analysis.check.evidence import Evidence
from gpubin.analysis.check.gpus import parse_driver, resolve, vendor_of, with_software
from gpubin.analysis.check.precompiling import Task
from gpubin.errors import RefusedError, UsageError
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.locate import Options
from gpubin.inventory.objects import entry_of
from gpubin.inventory.select import Patterns
from gpubin.io.limits import Limits
from gpubin.io.output import StrPath
from gpubin.model import Gpu
from gpubin.packages.marker import Run
from gpubin.packages.names import parse_label
from gpubin.rewrite import applying, precompileplan
from gpubin.rewrite.naming import Tags
from gpubin.rewrite.precompileplan import Left, Made, left_module
from gpubin.rewrite.readback import refusal
from gpubin.rewrite.spool import Spool
from gpubin.toolchain import precompiling
from gpubin.toolchain.precompiling import Program
from gpubin.vendors.history import Step
from gpubin.version import __version__

_REASONS_SHOWN = 10


class PrecompiledModule(Struct, frozen=True):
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


class Precompiled(Struct, frozen=True):
    path: str | None
    """None after a dry run."""
    rows: tuple[PrecompiledModule, ...]
    """One for each image that was added, or would be."""
    left: tuple[Left, ...]
    old_bytes: int | None
    new_bytes: int | None
    """None, like `old_bytes`, after a dry run."""
    warnings: tuple[str, ...]
    verified: tuple[str, ...] = ()
    reinstall: str | None = None
    tags: tuple[str, ...] = ()
    """These three are as for `prune`."""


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
    platform: str | None = None,
    search: bool = True,
    deep_search: bool = False,
    limits: Limits | None = None,
    jobs: int | None = None,
    progress: Callable[[str], object] | None = None,
) -> Precompiled:
    """Add machine code for these GPUs, compiled from the input's PTX. With no output or `in_place` it is a dry run."""
    gpus = _gpus(gpu, driver)
    run = Run(
        command="precompile",
        gpubin_version=__version__,
        gpus={each.name: each.target for each in gpus},
        driver=parse_driver(driver),
        local_version=parse_label(local_version),
    )
    options, step = (
        Options(search, deep_search, limits or Limits(), platform=platform),
        Step(run.command, __version__, tuple(run.gpus)),
    )
    job = applying.Job(
        os.fspath(source), options, run, Tags(tag, ["precompiled", *step.wanted]), output, in_place, force
    )
    with applying.opened(job, jobs, progress) as (old, scope):
        evidence = Evidence(old)
        _refuse_if_unfit(old, gpus)
        before = literal_verdicts(old, gpus, evidence)
        tasks, left = precompileplan.survey(old, gpus, evidence)
        _refuse_if_unfit(old, gpus)
        chosen, found = {}, {each: precompiling.programs(each, ptxas) for each in {task.compiler for task in tasks}}
        for task in tasks:
            if isinstance(program := precompiling.choose(task.compiler, found[task.compiler], task.order), str):
                left.append(left_module(task.source, tasks[task], program))
            else:
                chosen[task] = program
        if left and not chosen:
            raise _nothing_to_add(left)
        if output is None and not in_place:
            rows = tuple(_row(task, program, None) for task, program in chosen.items())
            return Precompiled(None, rows, tuple(left), None, None, ())

        spool, runner = Spool(), precompiling.Runner(cache_dir)
        results = precompileplan.compile_all(chosen, old, runner, spool)
        runner.trim()
        left += [left_module(task.source, tasks[task], why) for task, why in results.items() if isinstance(why, str)]
        made = {task: each for task, each in results.items() if isinstance(each, Made)}
        if left and not made:
            raise _nothing_to_add(left)
        plan = precompileplan.plan_adding(made, old, spool, evidence, step)
        plan.warnings += [f"the build cache was not updated: {runner.cache_trouble}"] if runner.cache_trouble else []
        rows = tuple(_row(task, chosen[task], each.was_cached) for task, each in made.items())
        with applying.applied(old, scope, plan, job, evidence, gpus, before) as done:
            return Precompiled(
                done.path,
                rows,
                tuple(left),
                done.old_bytes,
                done.new_bytes,
                tuple(done.warnings),
                done.verified,
                done.reinstall,
                job.tags.names,
            )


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


def _refuse_if_unfit(inventory: Inventory, gpus: Sequence[Gpu]) -> None:
    present = {each.vendor for each in inventory.objects()}
    applying.refuse_if_damaged(inventory)
    for gpu in (gpu for gpu in gpus if gpu.vendor not in present):
        raise refusal(f"{inventory.inputs[0]!s} has no {vendor_of(gpu).platform} code to compile for {gpu.name}")


def describe(left: Sequence[Left]) -> list[str]:
    """A line for each library, GPU and reason, up to a screenful."""
    groups: dict[tuple[str, str, str], list[str]] = {}
    for each in left:
        modules = groups.setdefault((each.member or each.file, each.gpu, each.reason), [])
        modules += (
            [] if each.module is None else [f"{each.module} ({each.source})" if each.source else str(each.module)]
        )
    lines = []
    for (library, gpu, reason), modules in groups.items():
        more = f" and {len(modules) - 3:,} more" if modules[3:] else ""
        named = f", module{'s' * (len(modules) > 1)} {', '.join(modules[:3])}{more}" if modules else ""
        lines.append(f"{library}{named}, on {gpu}: {reason}")
    return lines[:_REASONS_SHOWN] + ([f"and {len(lines) - _REASONS_SHOWN:,} more"] if lines[_REASONS_SHOWN:] else [])


def _nothing_to_add(left: Sequence[Left]) -> RefusedError:
    error = refusal("no machine code can be added")
    for line in describe(left):
        error.add_note(f"  {line}".replace("\n", "\\n"))
    return error


def _row(task: Task, program: Program, cached: bool | None) -> PrecompiledModule:
    image = task.source
    source = entry_of(image).identifier, image.target, image.decoded_bytes or 0
    made = task.order.target, program.path, program.release.level
    return PrecompiledModule(image.file, image.member, image.id, *source, *made, cached)
