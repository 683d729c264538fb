"""All the libraries of an input together: which count, and what no single library's containers show."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from functools import cached_property

from msgspec import structs

from gpubin import registry
from gpubin.analysis.check import expect as expecting
from gpubin.analysis.check.expect import Unmet
from gpubin.analysis.check.ignore import Waivers
from gpubin.analysis.check.library import Judge
from gpubin.analysis.check.policy import extras
from gpubin.analysis.check.policy.alternatives import Alternatives
from gpubin.analysis.check.pruned import Losses
from gpubin.analysis.check.result import RANKS, Verdict
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.select import Patterns, targets_of
from gpubin.io.units import counted
from gpubin.loading.gpus import vendor_of
from gpubin.loading.groups import Library, libraries
from gpubin.loading.owners import Packages
from gpubin.loading.samples import Evidence
from gpubin.model import Gpu, Location, Problem
from gpubin.vendors.interface import Finding, Vendor

_CACHE_MISS = "a compiler's cache: what it lacks for this GPU is compiled again at first use"


def vendors_in(inventory: Inventory) -> list[Vendor]:
    present = {found.vendor for found in inventory.objects()}
    present |= {part.moved_to.vendor for part in inventory.parts() if part.moved_to}
    return [vendor for vendor in registry.VENDORS if vendor.name in present]


class Survey:
    def __init__(
        self, inventory: Inventory, evidence: Evidence, ignore: Patterns, *, strict: bool, explain: bool = True
    ) -> None:
        self._explain = explain
        self._inventory = inventory
        self._evidence = evidence
        self._strict = strict
        self._waivers = Waivers(ignore, evidence)
        self._packages = Packages(inventory)
        self._everything = libraries(inventory)
        self._kept = [library for library in self._everything if not self._waivers.covers_library(library)]
        self._judges: dict[str, list[Judge]] = {vendor.name: [] for vendor in registry.VENDORS}
        evidence.sample(self._kept)
        for library in self._kept:
            units = list(filter(evidence.counts, library.units))
            for vendor, judges in self._judges.items():
                if own := [unit for unit in units if any(image.vendor == vendor for image in unit.objects)]:
                    judges.append(Judge(library, own, evidence, self._waivers, strict=strict, explain=explain))
        self._alternatives = Alternatives(inventory, self._everything, self._packages)

    def verdicts(self, gpus: Sequence[Gpu]) -> tuple[list[Verdict], list[Problem]]:
        judged = {gpu: self._judged(gpu) for gpu in gpus}
        # Only now are all the problems known, since judging decodes.
        problems, damaged = self._problems()
        rows = []
        for gpu, own in judged.items():
            explained = own if self._explain else {}
            losses = {
                library: loss for library, row in explained.items() if (loss := self._losses.of(library, row, gpu))
            }
            found = [
                losses[library].explained(row, gpu) if library in losses else row
                for library, row in self._together(own, gpu, judged, losses.keys()).items()
                if library.location not in damaged
            ]
            for place, problem in damaged.items():
                found.append(
                    self._row(
                        gpu, Finding(verdict="unknown", reason=f"not all of it can be read: {problem.message}"), place
                    )
                )
            if not self._strict:
                for row in self._file_rows(gpu):
                    loss = self._losses.of(Library(Location(row.file, row.member)), row, gpu)
                    found.append(loss.explained(row, gpu) if loss else row)
            found += (unlinkable := list(self._pruned_link_input(gpu, own)))
            if not damaged and not unlinkable and self._has_nothing_for(gpu):
                found.append(self._nothing_to_load(gpu))
            rows += found
        return rows, problems

    @cached_property
    def _losses(self) -> Losses:
        return Losses(self._packages, self._evidence, {part.location: part.size for part in self._inventory.parts()})

    def _pruned_link_input(self, gpu: Gpu, judged: Mapping[Library, Verdict]) -> Iterator[Verdict]:
        """Code that awaits a link has no verdict, unless it is known that no link can give it this GPU any more."""
        for library in self._kept:
            if library not in judged and (loss := self._losses.among(library.changed_link_input, library, gpu)):
                finding = Finding(verdict="none", reason=f"its relocatable code has nothing to link for {gpu.target}")
                yield loss.explained(self._row(gpu, finding, library.location), gpu)

    @cached_property
    def _twins(self) -> dict[Judge, Judge]:
        """With no kernels to name and nothing to infer, one library can be judged for all that were built like it."""
        first: dict[object, Judge] = {}
        return {
            judge: first.setdefault((vendor, frozenset(map(self._evidence.likeness, judge.all_units))), judge)
            for vendor, judges in self._judges.items()
            for judge in (judges if self._strict and not self._explain else ())
        }

    def _judged(self, gpu: Gpu) -> dict[Library, Verdict]:
        rows: dict[Library, Verdict] = {}
        for judge in self._judges[gpu.vendor]:
            location = judge.library.location
            if twin := rows.get(self._twins.get(judge, judge).library):
                rows[judge.library] = structs.replace(twin, file=location.file, member=location.member)
            elif row := judge.verdict(
                gpu, None if self._strict and not self._explain else self._packages.owner(location)
            ):
                is_inferred = not self._strict and (row.variants or row.verdict == "partial")
                if is_inferred and (gap := self._losses.gap(row, gpu)):
                    row = judge.verdict(gpu, row.package, gap) or row
                rows[judge.library] = row
        for library in self._kept:
            if library.is_cache and not self._strict:
                row = rows.get(library)
                if row is None or row.verdict != "native":
                    row = self._row(gpu, Finding(verdict="jit", reason=_CACHE_MISS), library.location)
                rows[library] = structs.replace(row, decides=False)
        return rows

    def _together(
        self,
        rows: dict[Library, Verdict],
        gpu: Gpu,
        judged: Mapping[Gpu, Mapping[Library, Verdict]],
        lost: Set[Library],
    ) -> dict[Library, Verdict]:
        """The rows, allowing for alternatives, for the machine's other GPUs, and for a driver that cannot exist."""
        vendor, rows = vendor_of(gpu), dict(rows)
        if not self._strict:
            for library, why in self._alternatives.passed_over(rows, gpu, lost).items():
                reason = f"an alternative that does not count, since {why}; {rows[library].reason}"
                rows[library] = structs.replace(rows[library], decides=False, reason=reason)
            excused = extras.allowed_for(rows, gpu, self._evidence)
            rows |= {library: row for library, row in excused.items() if library not in lost}
        neighbours = [other for other in judged if other.vendor == gpu.vendor and other.visible_as is not None]
        mismatch = vendor.software and vendor.software.mismatch(gpu)
        for library, row in rows.items():
            finding = mismatch
            if finding is None and gpu in neighbours and row.uses:
                unserved = [other for other in neighbours if (own := judged[other].get(library)) and not own.uses]
                finding = vendor.interference(gpu, unserved) if unserved else None
            if finding and (mismatch or RANKS[finding.verdict] < RANKS[row.verdict]):
                kept = {name: getattr(row, name) for name in ("has", "searched", "decides", "min_driver", "gpu_bytes")}
                rows[library] = structs.replace(self._row(gpu, finding, library.location), **kept)
        return rows

    @cached_property
    def _files(self) -> list[Location]:
        return [part.location for part in self._inventory.parts()]

    def _file_rows(self, gpu: Gpu) -> Iterator[Verdict]:
        for finding in vendor_of(gpu).file_findings(self._files, gpu):
            if finding.location and not self._waivers.covers_place(finding.location):
                yield self._row(gpu, finding, finding.location)

    def _row(self, gpu: Gpu, finding: Finding, location: Location) -> Verdict:
        return Verdict(
            file=location.file,
            member=location.member,
            gpu=gpu.name,
            gpu_target=gpu.target,
            verdict=finding.verdict,
            reason=finding.reason,
            fix=finding.fix,
            error=finding.error,
            package=self._packages.owner(location),
            workaround=finding.workaround,
        )

    def _problems(self) -> tuple[list[Problem], dict[Location, Problem]]:
        """Those that are not waived, and the first in each library."""
        everything = self._inventory.problems()
        if not everything:
            return [], {}
        homes = {part.location.path: part.library.location for part in self._inventory.parts()}
        homes |= {part.location.path: library.location for library in self._everything for part in library.parts}
        problems, damaged = [], dict[Location, Problem]()
        for problem in everything:
            home = homes.get(problem.location.path, problem.location)
            if not (self._waivers.covers_place(problem.location) or self._waivers.covers_place(home)):
                problems.append(problem)
                damaged.setdefault(home, problem)
        return problems, damaged

    def _has_nothing_for(self, gpu: Gpu) -> bool:
        """Whether there was nothing to judge, as opposed to all of it being waived, or no more than a cache."""
        kept = set(self._kept)
        if any(_has_code_of(library, gpu.vendor) for library in self._everything if library not in kept):
            return False
        if self._strict:
            return not self._judges[gpu.vendor]
        only_caches = bool(kept) and all(library.is_cache for library in kept)
        return not only_caches and all(judge.library.is_cache for judge in self._judges[gpu.vendor])

    def _nothing_to_load(self, gpu: Gpu) -> Verdict:
        vendor = vendor_of(gpu)
        for library in self._kept:
            if library.has_link_only_code and _has_code_of(library, gpu.vendor):
                reason = f"its only {vendor.title} code is relocatable, and is not loaded until it is linked"
                reason += "; check the result"
                return self._row(gpu, Finding(verdict="unknown", reason=reason), library.location)
        present = vendors_in(self._inventory)
        if not present and (kinds := _portable_kinds(self._kept)):
            reason = f"there is no {vendor.title} code to load, only {kinds}, which a program may compile at run time"
            return self._row(gpu, Finding(verdict="unknown", reason=reason), self._first_input())
        others = [f"{other.title} code" for other in present if other is not vendor]
        others += filter(None, [_vendorless_code(self._kept)])
        reason = f"there is no {vendor.title} code to load" + (f", only {' and '.join(others)}" if others else "")
        return self._row(gpu, Finding(verdict="none", reason=reason), self._first_input())

    def _first_input(self) -> Location:
        return Location(next(iter(self._inventory.titles()), ""))

    def unmet(self, expected: Mapping[Vendor, list[str]]) -> list[Unmet]:
        found: list[Unmet] = []
        for vendor, targets in expected.items():
            judges = [judge for judge in self._judges[vendor.name] if not judge.library.is_cache]
            for judge in judges:
                found += expecting.unmet(judge.library, judge.units, targets, self._evidence, self._waivers)
            if not judges:
                reason = f"there is no {vendor.title} code that a runtime would load"
                found.append(Unmet(self._first_input().file, None, tuple(targets), reason))
        return found

    def not_judged(self, gpus: Sequence[Gpu]) -> list[str]:
        """What has no row."""
        found = []
        judged = {judge.library for gpu in gpus for judge in self._judges[gpu.vendor]}
        for vendor in registry.VENDORS:
            foreign = [judge for judge in self._judges[vendor.name] if judge.library not in judged]
            if foreign and judged:
                found.append(f"{counted(len(foreign), 'library', 'libraries')} with only {vendor.title} code")
        with_judges = {judge.library for judges in self._judges.values() for judge in judges}
        unloaded = [library for library in self._kept if library.has_link_only_code and library not in with_judges]
        waiting = {each for each in unloaded if any(_has_code_of(each, vendor.name) for vendor in registry.VENDORS)}
        if waiting:
            found.append(f"{_files_in(waiting)} with only code that awaits a device link")
        if portable := [library for library in unloaded if library not in waiting]:
            found.append(f"{_files_in(portable)} with only {_portable_kinds(portable)} for no particular GPU")
        if vendorless := [each for each in self._kept if each not in with_judges and _vendorless_code([each])]:
            found.append(f"{counted(len(vendorless), 'library', 'libraries')} with only {_vendorless_code(vendorless)}")
        if ignored := len(self._everything) - len(self._kept):
            found.append(f"{counted(ignored, 'library', 'libraries')} that you ignore")
        return found


def _files_in(group: Iterable[Library]) -> str:
    return counted(len({part.library for library in group for part in library.parts}), "file")


def _portable_kinds(group: Iterable[Library]) -> str:
    """The kinds of the link input that belongs to no vendor, in words."""
    parts = (part for library in group if library.has_link_only_code for part in library.parts)
    return " and ".join(sorted({image.kind for part in parts for image in part.objects if image.vendor is None}))


def _vendorless_code(group: Iterable[Library]) -> str:
    """What is ready to load and belongs to no vendor that gpubin knows, in words."""
    images = [image for library in group for unit in library.units for image in unit.objects if image.vendor is None]
    kinds, targets = " and ".join(sorted({image.kind for image in images})), " ".join(targets_of(images))
    return f"{kinds} code{f' for {targets}' if targets else ''}" if images else ""


def _has_code_of(library: Library, vendor: str) -> bool:
    return any(image.vendor == vendor for part in library.parts for image in part.objects)
