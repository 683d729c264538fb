"""Making a library, wheel or folder smaller by dropping the code for other GPUs."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

import msgspec
from msgspec import Struct

from gpubin.analysis.check.check import by_gpu, vendors_in, verdicts
from gpubin.analysis.check.evidence import Facts
from gpubin.analysis.check.gpus import distinct_gpus, resolve
from gpubin.analysis.check.verdicts import RANKS, Verdict, is_loss
from gpubin.analysis.size.attribution import accounts
from gpubin.errors import ReadError, RefusedError, UsageError
from gpubin.hosts import pe
from gpubin.inventory import objects
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.locate import Options
from gpubin.inventory.objects import CodeObject
from gpubin.inventory.parts import Container, Part, unpacked_size, zipped_size
from gpubin.inventory.select import Patterns, split_list, target_matcher, targets_of
from gpubin.io.limits import Limits
from gpubin.io.output import StrPath, writing
from gpubin.io.pieces import Piece, length
from gpubin.io.source import Shelf
from gpubin.io.span import Span
from gpubin.model import Gpu, Problem
from gpubin.rewrite import keep as keeping
from gpubin.rewrite import rebuild, staging

NOTE_VERSION = 1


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


def prune(
    source: StrPath,
    output: StrPath | None = None,
    *,
    gpu: Patterns = None,
    keep: Patterns = None,
    keep_ptx: bool = False,
    search: bool = True,
    deep_search: bool = False,
    limits: Limits | None = None,
    jobs: int | None = None,
    progress: Callable[[str], object] | None = None,
) -> Pruned:
    """Write a copy with only the code for these GPUs, or only the targets in `keep`. With no output it is a dry run."""
    if (gpu is None) == (keep is None):
        raise UsageError("name either the GPUs to prune for or the targets to keep")
    gpus, source = [] if gpu is None else resolve(gpu), os.fspath(source)
    # A link in a folder is copied as a link, so what lies behind it is not ours to prune.
    options = Options(search, deep_search, limits or Limits(), follow_links=False)

    def opened(path: str) -> contextlib.closing[Inventory]:
        inventory = Inventory([path], options, jobs)
        inventory.on_progress = progress or inventory.on_progress
        return contextlib.closing(inventory)

    with opened(source) as old, contextlib.ExitStack() as stack:
        path = None if output is None else staging.destination(source, output)
        facts = _read_in_full(old, "it has problems")
        wanted = keeping.Wanted(gpus, target_matcher(keep), keep_ptx)
        _refuse_if_useless(old, wanted, split_list(keep), facts)
        try:
            files, staying = _pruned_files(old, wanted, facts)
            note = _note(gpus, split_list(keep), keep_ptx, staying)
            with writing(path or "a temporary file"):
                shelf = stack.enter_context(contextlib.closing(Shelf()))
                pieces = {part: file.pieces for part, file in files.items()}
                contents = rebuild.rebuild_archives(old, pieces, note, shelf)
            roots = {part.identity: new for part, new in contents.items() if part.identity}
            # The copy is closed first, because Windows cannot rename a file that is open.
            with staging.staged(source, roots, path) as temporary, opened(temporary) as new:
                new_facts = _verified(old, staying, new, _rows(old, gpus, facts), gpus)
                rows = _libraries(old, files, contents, set(staying))
                return _result(path, old, new, rows, _lost(old, facts, new, new_facts), files)
        except ReadError as error:
            raise _refusal("it has problems", [error.problem]) from None


def _containers(inventory: Inventory) -> list[Container]:
    return [container for part in inventory.parts() for container in part.containers]


def _pruned_files(
    inventory: Inventory, wanted: keeping.Wanted, facts: Facts
) -> tuple[dict[Part, rebuild.Rebuilt], list[CodeObject]]:
    """The files that change, and every object that stays, in those or elsewhere."""
    containers = _containers(inventory)
    kept = {each: keeping.kept(each, wanted, facts) for each in containers if keeping.is_prunable(each)}
    smaller = rebuild.pruned_containers(inventory, kept)
    staying = [each for c in containers for each in c.objects if c not in smaller or each in kept[c]]
    files = {
        part: rebuild.rebuild_file(part, part.span, smaller)
        for part in inventory.parts()
        if part.span and any(each in smaller for each in part.containers)
    }
    return files, staying


def _result(
    path: str | None,
    old: Inventory,
    new: Inventory,
    rows: tuple[PrunedLibrary, ...],
    lost_gpus: tuple[str, ...],
    changed: Iterable[Part],
) -> Pruned:
    alone = [each for container in _containers(old) if not keeping.is_prunable(container) for each in container.objects]
    return Pruned(
        path=path,
        rows=rows,
        old_bytes=unpacked_size(old.parts()),
        new_bytes=unpacked_size(new.parts()),
        old_download_bytes=_download(old),
        new_download_bytes=_download(new),
        download_estimated=zipped_size(old.parts()) is None,
        lost_gpus=lost_gpus,
        searched_bytes=sum(each.stored_bytes for each in alone if each.found_by == "search"),
        unprunable_bytes=sum(each.stored_bytes for each in alone if each.found_by != "search"),
        warnings=tuple(_signature_warning(part, part.span) for part in changed if part.format == "pe" and part.span),
    )


def _refusal(why: str, problems: Sequence[Problem] = ()) -> RefusedError:
    error = RefusedError(f"nothing was written, because {why}")
    for problem in problems[:20]:
        error.add_note(f"  {problem}".replace("\n", "\\n"))
    return error


def _read_in_full(inventory: Inventory, why: str) -> Facts:
    facts = Facts(inventory)
    facts.learn(inventory.objects())
    if problems := inventory.problems():
        raise _refusal(why, problems)
    return facts


def _rows(inventory: Inventory, gpus: Sequence[Gpu], facts: Facts) -> list[Verdict]:
    return verdicts(inventory, gpus, facts)[0] if gpus else []


def _refuse_if_useless(inventory: Inventory, wanted: keeping.Wanted, patterns: list[str], facts: Facts) -> None:
    containers, present = _containers(inventory), targets_of(inventory.objects())
    has = f"it has {' '.join(present)}" if present else "it has no GPU code"
    for gpu in wanted.gpus:
        fits = any(keeping.useful(each, wanted._replace(gpus=[gpu]), facts) for each in containers)
        if not fits or all(row.verdict == "none" for row in _rows(inventory, [gpu], facts)):
            raise _refusal(f"nothing in {inventory.inputs[0]!s} runs on {gpu.name} ({gpu.target}); {has}")
    # A mistyped target would otherwise drop the very code that was meant to stay.
    for pattern in patterns or ([] if wanted.gpus else [""]):
        if not any(map(target_matcher(pattern), present)):
            raise _refusal(f"nothing in {inventory.inputs[0]!s} is for {pattern!r}; {has}")


def _hashes(inventory: Inventory, wanted: Iterable[CodeObject]) -> Counter[tuple[str | None, ...]]:
    return Counter(
        (each.member, each.kind, each.target, digest) for each, digest in inventory.map(wanted, objects.sha256)
    )


def _verified(
    old: Inventory, staying: list[CodeObject], new: Inventory, before: list[Verdict], gpus: Sequence[Gpu]
) -> Facts:
    facts = _read_in_full(new, "the pruned copy does not read back cleanly, which is a fault in gpubin")
    if _hashes(old, staying) != _hashes(new, new.objects()):
        raise _refusal("the pruned copy does not hold exactly the kept code, which is a fault in gpubin")

    def ranked(rows: list[Verdict], root: str | bytes) -> dict[tuple[str | None, ...], Verdict]:
        return {(row.gpu, os.path.relpath(row.file, os.fsdecode(root)), row.member): row for row in rows}

    after = ranked(_rows(new, gpus, facts), new.inputs[0])
    for key, row in ranked(before, old.inputs[0]).items():
        now = after[key].verdict if key in after else row.verdict
        if RANKS[now] < RANKS[row.verdict]:
            raise _refusal(f"{row.member or row.file} would go from {row.verdict} to {now} on {row.gpu}")
    return facts


def _lost(old: Inventory, old_facts: Facts, new: Inventory, new_facts: Facts) -> tuple[str, ...]:
    gpus = distinct_gpus(vendors_in(old))
    before, after = (by_gpu(_rows(inventory, gpus, facts)) for inventory, facts in ((old, old_facts), (new, new_facts)))
    return tuple(was.gpu for was, now in zip(before, after, strict=True) if is_loss(was.verdict, now.verdict))


def _download(inventory: Inventory) -> int:
    if (exact := zipped_size(inventory.parts())) is not None:
        return exact
    return sum(
        cost.download for each in accounts(inventory) for cost in [*each.objects.values(), *each.overhead.values()]
    )


def _libraries(
    inventory: Inventory,
    files: Mapping[Part, rebuild.Rebuilt],
    contents: Mapping[Part, Sequence[Piece]],
    staying: set[CodeObject],
) -> tuple[PrunedLibrary, ...]:
    grouped: dict[Part, list[Part]] = {part.library: [] for part in files}
    for part in inventory.parts():
        grouped.get(part.library, []).append(part)
    rows = []
    for library, parts in grouped.items():
        everything = [each for part in parts for each in part.objects]
        kept = targets_of(each for each in everything if each in staying)
        doubts = dict.fromkeys(doubt for part in parts if part in files for doubt in files[part].doubts)
        removed = tuple(target for target in targets_of(everything) if target not in kept)
        location, new_size = library.location, length(contents[library])
        rows.append(
            PrunedLibrary(
                location.file, location.member, library.size, new_size, kept, removed, "; ".join(doubts) or None
            )
        )
    return tuple(rows)


def _signature_warning(part: Part, span: Span) -> str:
    what = "its signature no longer holds" if pe.is_signed(span) else "any catalogue signature of it no longer holds"
    return f"{part.location.path} was changed, so {what}"


def _note(gpus: Sequence[Gpu], patterns: list[str], keep_ptx: bool, staying: list[CodeObject]) -> bytes:
    note = {
        "format": "gpubin-prune",
        "version": NOTE_VERSION,
        "for": {gpu.name: gpu.target for gpu in gpus},
        "keep": patterns,
        "keep_ptx": keep_ptx,
        "targets": targets_of(staying),
    }
    return msgspec.json.format(msgspec.json.encode(note), indent=2) + b"\n"
