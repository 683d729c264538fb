"""The load check, the size budget and the baseline comparison, as one verdict."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import BinaryIO, Unpack

from msgspec import Struct, structs

from gpubin.analysis.cached import opened_with_cache
from gpubin.analysis.diff.diff import Diff
from gpubin.analysis.gate import baselines, start
from gpubin.analysis.gate.candidates import GateInput, candidates
from gpubin.analysis.gate.config import Config, load, parse
from gpubin.analysis.gate.trial import GateRow as GateRow
from gpubin.analysis.gate.trial import GateVerdict, Trial, and_worse
from gpubin.analysis.snapshot import file
from gpubin.analysis.snapshot.file import Snapshot
from gpubin.analysis.snapshot.snapshot import capture
from gpubin.errors import OutputError, UsageError
from gpubin.inventory.binary import Binary, inventory_of
from gpubin.inventory.inputs import ReadingOptions, options_in
from gpubin.inventory.inventory import Inventory
from gpubin.io.limits import Limits
from gpubin.io.output import PendingFiles, StrPath, refuse_replacing
from gpubin.io.span import escaped
from gpubin.model import Problem


class Gate(Struct, frozen=True, kw_only=True):
    rows: tuple[GateRow, ...]
    warnings: tuple[str, ...]
    """What deserves a look, and does not change the verdict."""
    problems: tuple[Problem, ...]
    config: str
    """The file that the settings came from."""
    updated: str | None
    """The baseline, if it was written."""
    started: str | None = None
    """The settings, if they were written."""

    @property
    def verdict(self) -> GateVerdict:
        found = {row.verdict for row in self.rows}
        return "fail" if "fail" in found else "pass" if found == {"pass"} else "unknown"

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"


def gate(
    paths: StrPath | Iterable[StrPath | BinaryIO] | None = None,
    *,
    config: StrPath | None = None,
    update: bool = False,
    init: bool = False,
    force: bool = False,
    cache: bool = True,
    cache_dir: StrPath | None = None,
    **reading: Unpack[ReadingOptions],
) -> Gate:
    """Judge a build by `[tool.gpubin]`. `paths` replaces that key, and `update` writes the baseline anew.

    `init` writes the first settings too.
    """
    options, given = options_in(reading), [paths] if isinstance(paths, str | os.PathLike) else list(paths or ())

    @contextlib.contextmanager
    def read(candidate: GateInput) -> Iterator[Binary]:
        binary = Binary(Inventory([*candidate.inputs], options, reading.get("jobs")))
        with binary, opened_with_cache(binary, cache, cache_dir) as inventory:
            inventory.on_progress = reading.get("progress") or inventory.on_progress
            yield binary

    if not init:
        return _judge(load(config), given, read, options.limits, update=update, force=force)
    first, served = start.start(config, given), list[list[str]]()
    draft = parse(first.path, first.with_gpus(()))
    if os.path.lexists(baseline := draft.beside(start.BASELINE)) and not force:
        raise OutputError(f"{escaped(baseline)} exists; move it away, or give --force")
    start.refuse_two_releases(found := candidates((), draft))
    for candidate in found:
        with read(candidate) as binary:
            served.append(start.gpus_served(binary))
    data = first.with_gpus([gpu for gpu in served[0] if all(gpu in own for own in served)])
    result = _judge(parse(first.path, data), (), read, options.limits, update=True, force=force, settings_data=data)
    return structs.replace(result, started=data[len(first.before) :].decode().strip() if result.updated else None)


def _judge(
    loaded: Config,
    given: Sequence[StrPath | BinaryIO],
    read: Callable[[GateInput], AbstractContextManager[Binary]],
    limits: Limits,
    *,
    update: bool,
    force: bool,
    settings_data: bytes | None = None,
) -> Gate:
    """`settings_data` is written with the baseline, or not at all."""
    settings = loaded.settings
    if update and settings.baseline is None:
        raise UsageError(f'{escaped(loaded.path)}: there is no baseline to update; set baseline = "gpu-baseline.json"')
    found = candidates(given, loaded)
    if update:
        refuse_replacing(loaded.beside(settings.baseline or ""), "snapshot", file.is_earlier, force=force)
    stored = baselines.BaselineFile(loaded, found, limits) if settings.baseline else None
    rows, problems, warnings, idle = list[GateRow](), list[Problem](), list(loaded.warnings), list(settings.ignore)
    captured: dict[str, Snapshot] = {}
    for candidate in found:
        with read(candidate) as binary:
            inventory = inventory_of(binary)
            # A pattern in `paths` may match the baseline itself, which is then no input to protect.
            if stored and update and force and not stored.parts:
                inventory.check_output(stored.path, "snapshot", file.is_earlier, force=True)
            new = capture(inventory) if stored and (update or stored.parts) else None
            old = stored.part_for(candidate, new) if stored and new else None
            trial = Trial(candidate.title, binary, settings, (old, new) if old and new else None)
            tested = [*trial.load_rows(), *trial.size_rows()]
            if stored and old:
                tested.append(trial.baseline_row(stored.title_for(candidate)))
            elif stored:
                tested.append(trial.row("baseline", "unknown", stored.why_lacking()))
            idle = [pattern for pattern in idle if not trial.waives_something(pattern)]
            unread = trial.problems(settings.ignore)
            rows += [*trial.read_rows(unread), *tested]
            problems += unread
            warnings += binary.notes
            if update and new:
                captured[candidate.name] = new
    warnings += [f"{loaded.place('ignore')}: ignore: {pattern!r} waives nothing" for pattern in idle]
    updated = None
    if stored and update:
        if not (refusal := _why_not_to_record(rows)):
            _write(stored.path, file.encode(baselines.joined(captured)), loaded.path, settings_data)
            updated = escaped(stored.path)
        rows = [_after_update(row, updated, refusal) if row.test == "baseline" else row for row in rows]
    if stored and (updated or not update):
        warnings += stored.unused(dropped=update)
    name = escaped(loaded.path)
    return Gate(rows=tuple(rows), warnings=tuple(warnings), problems=tuple(problems), config=name, updated=updated)


def _why_not_to_record(rows: Sequence[GateRow]) -> str | None:
    """Later builds would be measured against a broken one, and pass."""
    if any(row.test == "read" for row in rows):
        return "every input must be read in full and hold GPU code"
    if any(row.test == "load" and row.verdict == "fail" for row in rows):
        return "every input must pass the load test; mend the build, or change gpus or ignore"
    return None


def _write(baseline: str, data: bytes, settings: str, settings_data: bytes | None) -> None:
    with PendingFiles() as pending:
        with pending.open(baseline) as output:
            output.write(data)
        if settings_data is not None:
            # The project's own file keeps its links and its mode.
            with pending.open(settings := os.path.realpath(settings)) as output:
                output.write(settings_data)
                if os.path.exists(settings):
                    shutil.copymode(settings, output.name)
        pending.commit()


def _after_update(row: GateRow, updated: str | None, refusal: str | None) -> GateRow:
    if updated is None:
        return structs.replace(row, verdict="unknown", reason=f"not written, since {refusal}", detail=None)
    failed, worse = (row.detail.failed, and_worse(row.detail)) if isinstance(row.detail, Diff) else ((), "")
    accepted = f", which accepts {', '.join(failed)}" if failed else ""
    return structs.replace(row, verdict="pass", reason=f"wrote {updated}{accepted}{worse}")
