"""The load check, the size budget and the baseline comparison, as one verdict."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO

from msgspec import Struct, structs

from gpubin.analysis.diff.diff import Diff
from gpubin.analysis.gate import baselines
from gpubin.analysis.gate.baselines import Snapshot
from gpubin.analysis.gate.candidates import LOOSE, Candidate, candidates
from gpubin.analysis.gate.config import Config, load
from gpubin.analysis.gate.judging import GateRow as GateRow
from gpubin.analysis.gate.judging import Outcome, Trial, ignorer
from gpubin.analysis.snapshot import file
from gpubin.analysis.snapshot.snapshot import capture
from gpubin.errors import InputError, UsageError
from gpubin.inventory import binary as binaries
from gpubin.inventory.binary import Binary, inventory_of
from gpubin.io.limits import Limits
from gpubin.io.output import StrPath, refuse_replacing, write_file
from gpubin.io.span import escaped
from gpubin.io.units import counted, listed
from gpubin.model import Problem

_UPDATE = "`gpubin gate --update`"


class Gate(Struct, frozen=True):
    rows: tuple[GateRow, ...]
    warnings: tuple[str, ...]
    """What deserves a look, and does not change the verdict."""
    problems: tuple[Problem, ...]
    config: str
    """The file that the settings came from."""
    updated: str | None = None
    """The baseline, if it was written."""

    @property
    def verdict(self) -> Outcome:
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
    force: bool = False,
    platform: str | None = None,
    search: bool = True,
    deep_search: bool = False,
    limits: Limits | None = None,
    jobs: int | None = None,
    progress: Callable[[str], object] | None = None,
) -> Gate:
    """Judge a build by `[tool.gpubin]`. `paths` replaces that key, and `update` writes the baseline anew."""
    loaded = load(config)
    settings = loaded.settings
    if update and settings.baseline is None:
        raise UsageError(f'{escaped(loaded.path)}: there is no baseline to update; set baseline = "gpu-baseline.json"')
    found = candidates([paths] if isinstance(paths, str | os.PathLike) else list(paths or ()), loaded)
    if update:
        refuse_replacing(loaded.beside(settings.baseline or ""), "snapshot", file.is_earlier, force=force)
    stored = _Stored(loaded, found, limits or Limits()) if settings.baseline else None
    rows, problems, warnings, idle = list[GateRow](), list[Problem](), list(loaded.warnings), list(settings.ignore)
    captured: dict[str, Snapshot] = {}
    for candidate in found:
        with binaries.open(
            candidate.inputs, platform=platform, search=search, deep_search=deep_search, limits=limits, jobs=jobs
        ) as binary:
            inventory = inventory_of(binary)
            inventory.on_progress = progress or inventory.on_progress
            # A pattern in `paths` may match the baseline itself, which is then no input to protect.
            if stored and update and force and not stored.parts:
                inventory.check_output(stored.path, "snapshot", file.is_earlier, force=True)
            new = capture(inventory) if stored and (update or stored.parts) else None
            old = stored.part_for(candidate, new) if stored and new else None
            trial = Trial(candidate.title, binary, settings, (old, new) if old and new else None)
            own = [*trial.load_rows(), *trial.size_rows()]
            if stored:
                own.append(trial.baseline_row(stored.title_for(candidate)) if old else stored.lacking(candidate))
            idle = [pattern for pattern in idle if not trial.waives_something(pattern)]
            is_ignored = ignorer(settings.ignore)
            unread = [each for each in binary.problems if not is_ignored(each.location.path)]
            rows += [*_read_rows(candidate, binary, unread), *own]
            problems += unread
            warnings += binary.notes
            if update and new:
                captured[candidate.name] = new
    warnings += [f"{loaded.place('ignore')}: ignore: {pattern!r} waives nothing" for pattern in idle]
    updated = None
    if stored and update:
        if not any(row.test == "read" for row in rows):
            write_file(stored.path, file.encode(baselines.joined(captured)))
            updated = escaped(stored.path)
        rows = [_after_update(row, updated) if row.test == "baseline" else row for row in rows]
    if stored and (updated or not update):
        warnings += stored.unused(dropped=update)
    return Gate(tuple(rows), tuple(warnings), tuple(problems), escaped(loaded.path), updated)


def _read_rows(candidate: Candidate, binary: Binary, unread: Sequence[Problem]) -> Iterator[GateRow]:
    if unread:
        more = f" (and {counted(len(unread) - 1, 'more problem')})" if len(unread) > 1 else ""
        yield GateRow(candidate.title, "read", "unknown", f"{unread[0]}{more}")
    elif next(binary.objects(), None) is None:
        reason = "there is no GPU code in it; if there should be none, leave it out of paths"
        yield GateRow(candidate.title, "read", "unknown", reason)


def _after_update(row: GateRow, updated: str | None) -> GateRow:
    if updated is None:
        reason = "not written, since every input must be read in full and hold GPU code"
        return GateRow(row.file, row.test, "unknown", reason)
    failed = row.detail.failed if isinstance(row.detail, Diff) else ()
    accepted = f", which accepts {', '.join(failed)}" if failed else ""
    return structs.replace(row, verdict="pass", reason=f"wrote {updated}{accepted}")


class _Stored:
    """The baseline's file, and which part of it each candidate is compared with."""

    def __init__(self, config: Config, found: Sequence[Candidate], limits: Limits) -> None:
        self.path = config.beside(config.settings.baseline or "")
        self._name = escaped(self.path)
        self._fault = f"{self._name} does not exist; write it with {_UPDATE}, and commit it"
        self.parts: dict[str, Snapshot] = {}
        try:
            if whole := file.load(self.path, limits):
                self.parts = baselines.split(whole)
            elif os.path.lexists(self.path):
                self._fault = f"{self._name} is not a snapshot, or is damaged; write it again with {_UPDATE}"
        except InputError as error:
            self._fault = str(error).replace("`gpubin snapshot`", _UPDATE)
        self._pairs = baselines.counterparts(list(self.parts), [each.name for each in found])

    def part_for(self, candidate: Candidate, new: Snapshot) -> Snapshot | None:
        # A snapshot of one wheel serves that wheel's builds for every Python.
        if list(self.parts) == [LOOSE] and baselines.share_a_library(self.parts[LOOSE], new):
            self._pairs[candidate.name] = LOOSE
        return self.parts[self._pairs[candidate.name]] if candidate.name in self._pairs else None

    def title_for(self, candidate: Candidate) -> str:
        return self._pairs[candidate.name] or self._name

    def lacking(self, candidate: Candidate) -> GateRow:
        held = f", only for {listed(names, 2)}" if (names := list(filter(None, self.parts))) else ""
        reason = f"{self._name} has no record for it{held}; add it with {_UPDATE}" if self.parts else self._fault
        return GateRow(candidate.title, "baseline", "unknown", reason)

    def unused(self, *, dropped: bool) -> list[str]:
        left = [name or "files outside any package" for name in self.parts if name not in self._pairs.values()]
        if not left or list(self.parts) == [LOOSE]:
            return []
        return [f"{self._name} {'no longer records' if dropped else 'also records, with no input'}: {listed(left, 3)}"]
