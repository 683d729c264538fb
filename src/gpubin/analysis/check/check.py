"""Will this load on that GPU?"""

import os
from collections.abc import Callable, Sequence

from msgspec import Struct

from gpubin.analysis.check.evidence import Facts
from gpubin.analysis.check.gpus import VENDOR_NAMES, common_gpus, resolve, with_driver
from gpubin.analysis.check.libraries import Library, Unit, libraries
from gpubin.analysis.check.verdicts import BEST_FIRST, Verdict, judge, overall
from gpubin.errors import UsageError
from gpubin.inventory import paths
from gpubin.inventory.binary import Binary, Inputs, opened
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.names import glob_matcher, name_matcher
from gpubin.inventory.select import Patterns, split_list
from gpubin.model import Gpu, Location, Problem


class Check(Struct, frozen=True):
    rows: tuple[Verdict, ...]
    """One for each GPU and library."""
    failures: tuple[Verdict, ...]
    """The rows that are known to be worse than was required."""
    problems: tuple[Problem, ...]

    @property
    def passed(self) -> bool:
        """False also when something is unknown."""
        return not (self.failures or self.problems or any(row.verdict == "unknown" for row in self.rows))


class GpuVerdict(Struct, frozen=True):
    """All the libraries taken together, on one GPU."""

    gpu: str
    gpu_target: str
    verdict: str
    min_driver: int | None


def check(
    source: Inputs | Binary,
    gpu: Patterns = None,
    *,
    driver: int | str | None = None,
    require: str = "jit",
    ignore: Patterns = None,
    verify: bool = False,
) -> Check:
    """Judge each library on each GPU: by default, on the common GPUs of the vendors whose code is there."""
    if require not in BEST_FIRST[:-1]:
        raise UsageError(f"require must be native, jit or partial, not {require!r}")
    named = None if gpu is None else resolve(gpu, driver)
    with opened(source) as inventory:
        wanted = named or with_driver(common_gpus(vendors_in(inventory) or VENDOR_NAMES), driver)
        facts = Facts(inventory)
        if verify:
            facts.learn(inventory.objects())
        rows, problems = verdicts(inventory, wanted, facts, ignore)
    failing = BEST_FIRST[BEST_FIRST.index(require) + 1 :]
    return Check(tuple(rows), tuple(row for row in rows if row.verdict in failing), tuple(problems))


def vendors_in(inventory: Inventory) -> list[str]:
    present = {each.vendor for each in inventory.objects()}
    present |= {"amd" for part in inventory.parts() if part.moved_to}
    return [vendor for vendor in VENDOR_NAMES if vendor in present]


def by_gpu(rows: Sequence[Verdict]) -> list[GpuVerdict]:
    grouped: dict[tuple[str, str], list[Verdict]] = {}
    for row in rows:
        grouped.setdefault((row.gpu, row.gpu_target), []).append(row)
    found = []
    for (name, target), own in grouped.items():
        floors = [row.min_driver for row in own if row.uses or row.min_driver]
        floor = max(filter(None, floors)) if floors and all(floors) else None
        found.append(GpuVerdict(name, target, overall(row.verdict for row in own), floor))
    return found


def verdicts(
    inventory: Inventory, gpus: Sequence[Gpu], facts: Facts, ignore: Patterns = None
) -> tuple[list[Verdict], list[Problem]]:
    # Commas separate globs, and are also part of C++ names.
    globs = [*split_list(ignore), *([ignore] if isinstance(ignore, str) else ignore or ())]
    ignored, waived = _path_filter(globs), _kernel_filter(globs, facts)
    everything = libraries(inventory)
    kept = [
        library
        for library in everything
        # A set goes by its folder's name, but `kernels/*` matches only the files in it.
        if not ignored(library.location) and not all(ignored(part.location) for part in library.parts)
    ]
    for library in kept:
        facts.sample(library)
    counted = {library: [unit for unit in library.units if facts.counts(unit)] for library in kept}

    judged: dict[Gpu, dict[Library, Verdict | None]] = {gpu: {} for gpu in gpus}
    for gpu in gpus:
        for library, units in counted.items():
            if own := [unit for unit in units if any(each.vendor == gpu.vendor for each in unit.objects)]:
                judged[gpu][library] = judge(library, own, gpu, facts, waived)

    # Only now are all the problems known, since judging decodes.
    homes = {part.location.path: library.location for library in everything for part in library.parts}
    homes = {part.location.path: part.library.location for part in inventory.parts()} | homes
    problems = [
        each
        for each in inventory.problems()
        if not ignored(each.location) and not ignored(homes.get(each.location.path, each.location))
    ]
    damaged: dict[Location, Problem] = {}
    for problem in problems:
        damaged.setdefault(homes.get(problem.location.path, problem.location), problem)

    rows = []
    for gpu, results in judged.items():
        own_rows = [row for library, row in results.items() if row and library.location not in damaged]
        own_rows += [
            _bare(place, gpu, "unknown", f"not all of it can be read: {each.message}")
            for place, each in damaged.items()
        ]
        anything_waived = results or any(_has_vendor(each, gpu) for each in everything if each not in counted)
        rows += own_rows if own_rows or anything_waived else [_nothing_to_load(inventory, kept, gpu)]
    return rows, problems


def _bare(location: Location, gpu: Gpu, verdict: str, reason: str) -> Verdict:
    return Verdict(location.file, location.member, gpu.name, gpu.target, verdict, reason)


def _has_vendor(library: Library, gpu: Gpu) -> bool:
    return any(each.vendor == gpu.vendor for part in library.parts for each in part.objects)


def _nothing_to_load(inventory: Inventory, kept: list[Library], gpu: Gpu) -> Verdict:
    vendor = VENDOR_NAMES[gpu.vendor]
    for library in kept:
        if library.has_link_only_code and _has_vendor(library, gpu):
            reason = f"its only {vendor} code is relocatable, and is not loaded until it is linked; check the result"
            return _bare(library.location, gpu, "unknown", reason)
    first = inventory.inputs[0] if inventory.inputs else ""
    location = Location(paths.shown(first) if isinstance(first, str) else "<bytes>")
    others = " and ".join(VENDOR_NAMES[each] for each in vendors_in(inventory) if each != gpu.vendor)
    return _bare(
        location, gpu, "none", f"there is no {vendor} code to load" + (f", only {others} code" if others else "")
    )


def _path_filter(globs: list[str]) -> Callable[[Location], bool]:
    matches = glob_matcher(globs)

    def ignored(location: Location) -> bool:
        steps = location.path.replace("!", "/").replace(os.sep, "/").split("/")
        return matches(location.path) or any(matches("/".join(steps[start:])) for start in range(len(steps)))

    return ignored if globs else lambda _: False


def _kernel_filter(globs: list[str], facts: Facts) -> Callable[[list[Unit]], set[Unit]]:
    """Picks the units whose kernels all match. A runtime loads a container whole, so one other kernel keeps it in."""
    matches = name_matcher(globs)
    known: dict[Unit, bool] = {}

    def waived(units: list[Unit]) -> set[Unit]:
        # The first few names rule out most units, without decoding every image.
        likely = [unit for unit in units if unit not in known and all(map(matches, facts.first_kernels(unit)))]
        for unit, names in facts.all_kernels(likely).items():
            known[unit] = bool(names) and all(map(matches, names))
        return {unit for unit in units if known.get(unit)}

    return waived if globs else lambda _: set()
