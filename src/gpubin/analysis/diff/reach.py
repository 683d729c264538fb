"""Which kernels of a baseline load on a GPU, by today's rules, whichever release wrote the baseline."""

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from gpubin import registry
from gpubin.analysis.diff.baseline import Record, StoredLibrary
from gpubin.inventory.names import stable_name
from gpubin.model import Loads
from gpubin.vendors.interface import CodeKind, Image, Vendor

Builds: TypeAlias = frozenset[tuple[str, int]]
"""The targets of one kernel, each with its number of copies. Few are distinct, so each is judged once."""
UNNAMED = ""
"""Stands for the code of a library in which no kernel can be seen."""


class Reach(NamedTuple):
    """One kernel on one GPU. A baseline does not say which copies share a container, so their number is a range."""

    verdict: Loads
    at_least: int
    at_most: int
    copies: int


def _kind(target: str) -> CodeKind | None:
    index = registry.index()
    vendor = index.vendor_of(target)
    return index.kinds[vendor.kind_for(target) or vendor.kinds[0].name] if vendor else None


def _has_role(target: str, *roles: str) -> bool:
    kind = _kind(target)
    return kind is not None and kind.role in roles


def _unlinked(library: StoredLibrary[Record] | None) -> dict[str, Counter[str]]:
    found: dict[str, Counter[str]] = {}
    if library is None:
        return found
    for targets, places in library.unlinked or ():
        for place in places:
            found.setdefault(stable_name(library.kernels[place][0]), Counter()).update(targets)
    return found


def _all_builds(library: StoredLibrary[Record]) -> dict[str, Counter[str]]:
    found: dict[str, Counter[str]] = {}
    for name, records in library.kernels:
        found.setdefault(stable_name(name), Counter()).update(record[0] for record in records)
    return found


def _awaits_link(library: StoredLibrary[Record] | None) -> bool:
    if library is None or library.unlinked is None:
        return True
    marked = sum(len(targets) * len(places) for targets, places in library.unlinked)
    return marked == sum(len(records) for _, records in library.kernels)


def loadable(library: StoredLibrary[Record], other: StoredLibrary[Record] | None, *, judged: bool) -> dict[str, Builds]:
    """By stable name. `other` is its twin in the other build, and `judged` says that `check` found code in it."""
    kernels = _all_builds(library)
    # Where there is nothing but relocatable code, it is what will load once it is linked.
    if judged or not (_awaits_link(library) and _awaits_link(other)):
        # Version 1 does not mark relocatable code, which is then taken to be where the other side has it.
        for name, targets in _unlinked(other if library.unlinked is None else library).items():
            if name in kernels:
                kernels[name] -= targets
    if not library.kernels and judged:
        kernels[UNNAMED] = Counter(each for each in library.targets if not _has_role(each, "link"))
    # Portable code whose kernels cannot be read is taken to have the same ones as its neighbours.
    opaque = [each for each in library.targets if (kind := _kind(each)) and kind.role == "jit" and kind.read is None]
    return {
        name: frozenset([*targets.items(), *((each, max(targets.values())) for each in opaque)])
        for name, targets in kernels.items()
        if targets
    }


def either(builds: Iterable[Builds]) -> Builds:
    """One kernel in several libraries, of which one is used."""
    most: dict[str, int] = {}
    for each in builds:
        most |= {target: count for target, count in each if count > most.get(target, 0)}
    return frozenset(most.items())


@lru_cache(maxsize=1 << 14)
def _verdict(vendor: Vendor, target: str, device: str) -> Loads:
    kind = _kind(target)
    assert kind
    runs = vendor.fit(Image(kind.name, target), device).runs
    return "unknown" if runs is None else "none" if not runs else "jit" if kind.role == "jit" else "native"


@lru_cache(maxsize=1 << 14)
def reach(builds: Builds, vendor: Vendor, device: str, doubt: Loads) -> Reach | None:
    """None if the kernel has no code of this vendor. `doubt` is the verdict where the target alone does not decide."""
    index = registry.index()
    own = {target: count for target, count in builds if index.vendor_of(target) is vendor}
    if not own:
        return None
    cases = []
    for setting in vendor.settings(device, list(own)):
        said = {target: doubt if (word := _verdict(vendor, target, setting)) == "unknown" else word for target in own}
        counts = [own[target] for target in own if said[target] != "none"]
        best = min(said.values(), key=("native", "jit", "unknown", "none").index)
        cases.append(Reach(best, max(counts, default=0), sum(counts), max(own.values())))
    words = {case.verdict for case in cases}
    verdict: Loads = cases[0].verdict if len(words) == 1 else "jit" if words == {"native", "jit"} else "unknown"
    return max(cases, key=lambda case: case.at_most)._replace(verdict=verdict)
