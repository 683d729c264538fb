"""Making a library, wheel or folder smaller by dropping the code for other GPUs."""

import os
from collections.abc import Callable, Sequence

from msgspec import Struct

from gpubin.analysis.check.check import literal_verdicts
from gpubin.analysis.check.evidence import Evidence
from gpubin.analysis.check.gpus import parse_driver, resolve
from gpubin.analysis.check.verdicts import Verdict
from gpubin.errors import UsageError
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.locate import Options
from gpubin.inventory.objects import CodeObject
from gpubin.inventory.parts import Container, Part
from gpubin.inventory.select import Patterns, split_list, target_matcher, targets_of
from gpubin.io.limits import Limits
from gpubin.io.output import StrPath
from gpubin.packages.marker import Run
from gpubin.packages.names import parse_label
from gpubin.rewrite import applying, lost, pruneplan
from gpubin.rewrite import keep as keeping
from gpubin.rewrite.naming import Tags
from gpubin.rewrite.plan import Plan
from gpubin.rewrite.readback import refusal
from gpubin.vendors.history import Step
from gpubin.version import __version__


class PrunedLibrary(Struct, frozen=True):
    file: str
    member: str | None
    old_bytes: int
    new_bytes: int
    kept: tuple[str, ...]
    removed: tuple[str, ...]
    """Targets of which nothing is left."""
    in_place: str | None
    """Why some or all of the freed bytes are zeros on disk, so that only the download shrinks."""


class Pruned(Struct, frozen=True):
    path: str | None
    """None after a dry run."""
    rows: tuple[PrunedLibrary, ...]
    old_bytes: int
    new_bytes: int
    old_download_bytes: int
    new_download_bytes: int
    download_estimated: bool
    lost_gpus: tuple[str, ...]
    searched_bytes: int
    """Code found by search, which is left alone."""
    unprunable_bytes: int
    """Other code that is left alone, such as loose objects."""
    warnings: tuple[str, ...]
    verified: tuple[str, ...] = ()
    reinstall: str | None = None
    """The command that restores the installed packages which changed."""
    tags: tuple[str, ...] = ()
    """The new names of an image."""


def prune(
    source: StrPath,
    output: StrPath | None = None,
    *,
    gpu: Patterns = None,
    keep: Patterns = None,
    keep_ptx: bool = False,
    in_place: bool = False,
    strip: bool = False,
    compress: bool = False,
    driver: int | str | None = None,
    allow_empty: bool = False,
    local_version: str | None = None,
    tag: str | None = None,
    force: bool = False,
    platform: str | None = None,
    search: bool = True,
    deep_search: bool = False,
    limits: Limits | None = None,
    jobs: int | None = None,
    progress: Callable[[str], object] | None = None,
) -> Pruned:
    """Keep only the code for these GPUs, or the targets in `keep`. With no output or `in_place` it is a dry run."""
    if (gpu is None) == (keep is None):
        raise UsageError("name either the GPUs to prune for or the targets to keep")
    gpus, patterns, branch = [] if gpu is None else resolve(gpu), split_list(keep), parse_driver(driver)
    options = Options(search, deep_search, limits or Limits(), platform=platform, keep_host_files=strip)
    run = Run(
        command="prune",
        gpubin_version=__version__,
        gpus={each.name: each.target for each in gpus},
        keep=patterns,
        keep_ptx=keep_ptx,
        strip=strip,
        compress=compress,
        driver=branch,
        local_version=parse_label(local_version),
    )
    step = Step(run.command, __version__, tuple(run.gpus or patterns))
    job = applying.Job(os.fspath(source), options, run, Tags(tag, step.wanted), output, in_place, force)
    with applying.opened(job, jobs, progress) as (old, scope):
        is_empty = next(old.objects(), None) is None
        applying.refuse_if_damaged(old)
        evidence, wanted = Evidence(old), keeping.Wanted(gpus, target_matcher(keep), keep_ptx, branch)
        before = literal_verdicts(old, gpus, evidence) if gpus else []
        applying.refuse_if_damaged(old)
        if is_empty and allow_empty:
            plan = Plan()
        else:
            _refuse_if_useless(old, wanted, patterns, evidence, before)
            plan = pruneplan.plan_pruning(
                old, wanted, evidence, step, scope.is_linked_to, strip=strip, compress=compress
            )
        with applying.applied(old, scope, plan, job, evidence, gpus, before) as result:
            return _result(old, result, evidence, job.tags.names)


def _containers(inventory: Inventory) -> list[Container]:
    return [container for part in inventory.parts() for container in part.containers]


def _result(old: Inventory, result: applying.Applied, evidence: Evidence, tags: tuple[str, ...]) -> Pruned:
    staying, prunable = set(old.objects()) - result.gone, set(pruneplan.prunable(old))
    others = (container for container in _containers(old) if container not in prunable)
    alone = [each for container in others for each in container.objects if each in staying]
    return Pruned(
        path=result.path,
        rows=_libraries(old, result, staying),
        old_bytes=result.old_bytes,
        new_bytes=result.new_bytes,
        old_download_bytes=result.old_download_bytes,
        new_download_bytes=result.new_download_bytes,
        download_estimated=result.download_estimated,
        lost_gpus=lost.lost_gpus(old, staying, evidence),
        searched_bytes=sum(each.stored_bytes for each in alone if each.found_by == "search"),
        unprunable_bytes=sum(each.stored_bytes for each in alone if each.found_by != "search"),
        warnings=tuple(result.warnings),
        verified=result.verified,
        reinstall=result.reinstall,
        tags=tags,
    )


def _refuse_if_useless(
    inventory: Inventory, wanted: keeping.Wanted, patterns: list[str], evidence: Evidence, rows: Sequence[Verdict]
) -> None:
    containers, present = _containers(inventory), targets_of(inventory.objects())
    has = f"it has {' '.join(present)}" if present else "it has no GPU code (--allow-empty accepts that)"
    for gpu in wanted.gpus:
        fits = any(keeping.useful(each, wanted._replace(gpus=[gpu]), evidence) for each in containers)
        if not fits or all(row.verdict == "none" for row in rows if row.gpu == gpu.name):
            raise refusal(f"nothing in {inventory.inputs[0]!s} runs on {gpu.name} ({gpu.target}); {has}")
    # A mistyped target would otherwise drop the very code that was meant to stay.
    for pattern in patterns or ([] if wanted.gpus else [""]):
        if not any(map(target_matcher(pattern), present)):
            raise refusal(f"nothing in {inventory.inputs[0]!s} is for {pattern!r}; {has}")


def _libraries(inventory: Inventory, result: applying.Applied, staying: set[CodeObject]) -> tuple[PrunedLibrary, ...]:
    files = result.files
    grouped: dict[Part, list[Part]] = {part.library: [] for part in result.sizes if not part.unpacks}
    for part in inventory.parts():
        grouped.get(part.library, []).append(part)
    rows = []
    for library, parts in grouped.items():
        everything = [each for part in parts for each in part.objects]
        kept = targets_of(each for each in everything if each in staying)
        doubts = dict.fromkeys(doubt for part in parts if part in files for doubt in files[part].doubts)
        removed = tuple(target for target in targets_of(everything) if target not in kept)
        location, new_size = library.location, result.sizes[library]
        rows.append(
            PrunedLibrary(
                location.file, location.member, library.size, new_size, kept, removed, "; ".join(doubts) or None
            )
        )
    return tuple(rows)
