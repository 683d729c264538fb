"""Compile sources into one code object for each target, through the cache."""

import itertools
import os
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from msgspec import Struct

from gpubin.deferred import futures
from gpubin.errors import InputError, OutputError, RefusedError, UsageError, cause, noted
from gpubin.inventory.select import Patterns
from gpubin.io.output import (
    PendingFiles,
    StrPath,
    absolute,
    path_list,
    read_bytes,
    refuse_inputs,
    refuse_replacing,
    scratch_folder,
)
from gpubin.model import Progress
from gpubin.parallel.program import run_program
from gpubin.parallel.threads import job_count
from gpubin.toolchain import compilers, images, plan
from gpubin.toolchain.cache.facts import Observer, Recorder
from gpubin.toolchain.cache.inputs import UncacheableError
from gpubin.toolchain.cache.store import CompileRecord, CompileSettings, Store, digest
from gpubin.toolchain.compilers import CompileRecipe
from gpubin.toolchain.plan import CompileJob, vendor_of

Paths: TypeAlias = StrPath | Iterable[StrPath]


class Built(Struct, frozen=True, kw_only=True):
    source: str
    target: str
    path: str
    cached: bool
    bytes: int
    reason: str | None
    """Why it was compiled; None for a hit."""
    seconds: float | None
    """How long the compiler ran; None for a hit."""
    messages: str | None
    """The compiler's warnings, which a hit repeats."""


class Build(Struct, frozen=True, kw_only=True):
    rows: list[Built]
    bundle: str | None
    notes: list[str]
    timings: dict[str, float]
    """Seconds for each phase, in order."""


class _Result(NamedTuple):
    code: bytes
    messages: str
    inputs: Iterable[str]
    reason: str | None = None
    seconds: float | None = None
    note: str | None = None
    temps: Mapping[str, bytes] = {}


def build(
    sources: Paths,
    output: StrPath,
    *,
    arch: Patterns,
    include: Paths = (),
    define: str | Iterable[str] = (),
    flags: str | Iterable[str] = (),
    compiler: Paths | None = None,
    layout: str = "plain",
    bundle: StrPath | None = None,
    compress: bool = False,
    asan: bool = False,
    build_id: str = "sha1",
    save_temps: bool = False,
    force: bool = False,
    cache: bool = True,
    cache_dir: StrPath | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Build:
    """Compile each source for each target into the folder `output`. If any compile fails, nothing is written.

    A failed compile raises `RefusedError`, with the compiler's message among its `__notes__`.
    """
    marks = [("", time.perf_counter())]

    def finished(phase: str) -> None:
        marks.append((phase, time.perf_counter()))

    sources, wanted, workers = path_list(sources), plan.parse_targets(arch), job_count(jobs)
    todo, notes = plan.plan(sources, wanted, os.fspath(output), layout)
    packed = None if bundle is None else os.fspath(bundle)
    if packed is not None:
        images.check_bundle(todo)
    elif compress:
        raise UsageError("only a bundle is compressed; name one with --bundle")
    plan.check_outputs([*(job.path for job in todo), *([] if packed is None else [packed])], sources)
    for job in todo:
        refuse_replacing(job.path, "code object", partial(images.is_code_for, job.target), force=force)
    if packed is not None:
        refuse_replacing(packed, "bundle", images.is_bundle, force=force)
    vendors = dict.fromkeys(map(vendor_of, wanted))
    if asan and "amd" not in vendors:
        raise UsageError("--asan is for gfx targets; nvcc has no address sanitizer")
    if asan and "nvidia" in vendors:
        notes.append("--asan applies to the gfx targets only")
    chosen = compilers.choose(path_list(compiler or ()), vendors)
    if "" in (define := path_list(define)):
        raise UsageError("a definition is empty; write it as NAME or NAME=VALUE")
    if not compilers.BUILD_ID.fullmatch(build_id):
        raise UsageError(f"{build_id!r} is not a kind of build id; use sha1, md5, fast, uuid, none or 0xHEX")
    recipe = CompileRecipe(chosen, path_list(include), define, path_list(flags), asan, build_id, save_temps)
    store = Store(cache_dir) if cache and not save_temps else None
    finished("plan")

    results: dict[CompileJob, _Result] = {}
    missed: dict[CompileJob, str] = {}
    observer = Observer()
    for job in todo:
        if store is None:
            missed[job] = "temporary files were asked for" if save_temps else "the cache is off"
        elif isinstance(found := store.find(_settings(recipe, job), observer.difference), str):
            missed[job] = found
        else:
            results[job] = _Result(found.code, found.record.messages, found.record.facts.get("file", ()))
    finished("look up")

    if missed:
        results |= _compile_all(recipe, missed, store, workers, progress or (lambda _: None))
    finished("compile")

    files = {job.path: results[job].code for job in todo}
    for job in todo:
        files |= {os.path.join(f"{job.path}.temps", name): data for name, data in results[job].temps.items()}
    if packed is not None and todo:
        compress = compress or packed.endswith(".ccob")
        files[packed] = images.pack([(job.target, results[job].code) for job in todo], compress=compress)
        finished("bundle")
    elif packed is not None:
        notes.append(f"{packed} was not written, since every target was skipped")
    # Only now is it known which headers were read.
    inputs = {path for result in results.values() for path in result.inputs}
    for path in files if force else ():
        refuse_inputs(path, inputs)
    _publish(files, sources)
    finished("write")

    notes += dict.fromkeys(note for job in todo if (note := results[job].note))
    if store is not None and missed:
        try:
            store.evict()
        except OutputError as error:
            notes.append(f"warning: old cache entries stay: {error}")
        finished("evict")
    rows = [_row(job, results[job]) for job in todo]
    timings = {phase: round(end - start, 4) for (_, start), (phase, end) in itertools.pairwise(marks)}
    return Build(rows=rows, bundle=packed if todo else None, notes=notes, timings=timings)


def _row(job: CompileJob, result: _Result) -> Built:
    size, why, messages = len(result.code), result.reason, result.messages or None
    return Built(**job._asdict(), cached=not why, bytes=size, reason=why, seconds=result.seconds, messages=messages)


def _settings(recipe: CompileRecipe, job: CompileJob) -> CompileSettings:
    vendor = vendor_of(job.target)
    variables = {name: digest(value) for name, value in compilers.variables(vendor).items()}
    arguments = compilers.arguments(recipe, job.target)
    return CompileSettings(absolute(job.source), job.target, recipe.compilers[vendor], arguments, variables)


def _compile_all(
    recipe: CompileRecipe, missed: Mapping[CompileJob, str], store: Store | None, workers: int, progress: Progress
) -> dict[CompileJob, _Result]:

    recorder, stop = Recorder(), threading.Event()

    def attempt(job: CompileJob) -> _Result | None:
        if stop.is_set():
            return None
        try:
            with scratch_folder() as scratch:
                return _compile(recipe, job, missed[job], store, recorder, scratch)
        except BaseException:
            # One mistake in a source would otherwise be found again for every target.
            stop.set()
            raise

    results = {}
    with futures.ThreadPoolExecutor(workers) as pool:
        try:
            for number, (job, running) in enumerate([(job, pool.submit(attempt, job)) for job in missed], 1):
                progress(f"compiling {job} ({number} of {len(missed)})")
                if result := running.result():
                    results[job] = result
        finally:
            stop.set()
    return results


def _run(command: Sequence[str], job: CompileJob, scratch: str) -> compilers.Transcript:
    try:
        status, log, _ = run_program(command, merged=True, env=compilers.environment(scratch))
    except OSError as error:
        raise InputError(f"{command[0]}: cannot run the compiler: {cause(error)}") from None
    told = compilers.parse_log(log)
    if status:
        how = f"exited with {status}" if status > 0 else f"was ended by signal {-status}"
        raise noted(RefusedError(f"{job}: {os.path.basename(command[0])} {how}; nothing was written"), told.messages)
    return told


def _compile(
    recipe: CompileRecipe, job: CompileJob, reason: str, store: Store | None, recorder: Recorder, scratch: str
) -> _Result:
    # The same name for every layout and folder, since the entry serves them all.
    name = "code" + os.path.splitext(job.path)[1]
    made = os.path.join(scratch, "made")
    os.mkdir(made)
    source, depends = absolute(job.source), os.path.join(scratch, "depends")
    command = compilers.command(recipe, source, job.target, os.path.join(made, name), depends)
    start = time.perf_counter()
    told = _run(command, job, scratch)
    seconds = round(time.perf_counter() - start, 4)

    wanted = [entry for entry in os.scandir(made) if entry.is_file() and (recipe.save_temps or entry.name == name)]
    files = {entry.name: read_bytes(entry.path) for entry in wanted}
    try:
        code, note = images.confirmed(job, files.pop(name, b""))
    except RefusedError as error:
        raise noted(error, told.messages) from None

    read = compilers.dependencies(depends)
    if store is not None:
        try:
            facts = recorder.facts(command, source, read, told, scratch)
            read = list(facts["file"])
            store.put(CompileRecord(_settings(recipe, job), facts, told.messages), code)
        except UncacheableError as why:
            reason, note = str(why), f"{job.source} is not cached: {why}"
        except OutputError as error:
            note = f"warning: the cache in {store.folder} was not updated: {str(error).rpartition(': ')[2]}"
    return _Result(code, told.messages, read, reason, seconds, note, files)


def _publish(files: Mapping[str, bytes], sources: Sequence[str]) -> None:
    """Every file is on the disk before any takes its name, so that a full disk leaves the last build whole."""
    plan.check_outputs(list(files), sources)
    with PendingFiles() as pending:
        for path, data in files.items():
            with pending.open(path) as file:
                file.write(data)
        pending.commit()
