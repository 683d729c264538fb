"""The GPUs on which pruning stops some code from loading."""

from collections.abc import Iterator
from typing import NamedTuple

from gpubin.analysis.check.check import vendors_in, verdicts
from gpubin.analysis.check.evidence import Evidence
from gpubin.analysis.check.gpus import distinct_gpus
from gpubin.analysis.check.libraries import Unit
from gpubin.analysis.check.loading import fits
from gpubin.analysis.check.markers import Gap
from gpubin.analysis.check.runtimes import file_name
from gpubin.analysis.check.verdicts import settings
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import CodeObject, kind_of
from gpubin.inventory.parts import Part
from gpubin.model import Gpu, Location


class _Effect(NamedTuple):
    """What pruning means for each GPU, in one container or in a library."""

    losing: set[Gpu]
    loading: set[Gpu]
    """Those that may still load something."""
    lacking: set[Gpu]
    """Those for which some container now has nothing."""


def lost_gpus(inventory: Inventory, staying: set[CodeObject], evidence: Evidence) -> tuple[str, ...]:
    """Every container counts, also one that `check` sets aside as a run-time variant."""
    lost = set[Gpu]().union(*(effect.losing for _, effect in _effects(inventory, staying, evidence)))
    return tuple(gpu.name for gpu in distinct_gpus(vendors_in(inventory)) if gpu in lost)


def served_in_part(inventory: Inventory, staying: set[CodeObject], evidence: Evidence) -> dict[str, dict[str, Gap]]:
    """By a library's file name and a GPU's target: why some of its containers have nothing for that GPU.

    Pruning removes the lists of targets from which `check` would infer that.
    """
    found: dict[str, dict[str, Gap]] = {}
    unchanged: set[tuple[str, Gpu]] = set()
    for library, effect in _effects(inventory, staying, evidence):
        name = file_name(library.location)
        unchanged |= {(name, gpu) for gpu in (effect.loading & effect.lacking) - effect.losing}
        for gpu in effect.loading & effect.losing:
            found.setdefault(name, {})[gpu.target] = "lost"
    if unchanged:
        rows = verdicts(inventory, list({gpu for _, gpu in unchanged}), evidence)[0]
        passes: dict[tuple[str, str], bool] = {}
        for row in rows:
            # Libraries that share a name share an entry, so all of them must pass.
            key = file_name(Location(row.file, row.member)), row.gpu_target
            passes[key] = passes.get(key, True) and row.verdict in ("native", "jit")
        for name, gpu in unchanged:
            if passes.get((name, gpu.target)):
                found.setdefault(name, {}).setdefault(gpu.target, "variants")
    return {name: dict(sorted(gaps.items())) for name, gaps in sorted(found.items())}


def _effects(inventory: Inventory, staying: set[CodeObject], evidence: Evidence) -> Iterator[tuple[Part, _Effect]]:
    """For each library that changes."""
    gpus = distinct_gpus(vendors_in(inventory))
    # Thousands of containers have the same few lists of targets, so one of each is judged.
    by_shape: dict[object, _Effect] = {}
    for library, units in _units(inventory, evidence).items():
        if all(staying.issuperset(unit.objects) for unit in units):
            continue
        whole = _Effect(set(), set(), set())
        for unit in units:
            shape = frozenset(
                (each.kind, each.target, each in staying, evidence.toolkit(each, unit)) for each in unit.objects
            )
            if shape not in by_shape:
                after = Unit([each for each in unit.objects if each in staying])
                by_shape[shape] = _effect(unit, after, gpus, evidence)
            for total, own in zip(whole, by_shape[shape], strict=True):
                total |= own
        yield library, whole


def _effect(before: Unit, after: Unit, gpus: list[Gpu], evidence: Evidence) -> _Effect:
    def chance(unit: Unit, gpu: Gpu) -> int:
        return max(((False, None, True).index(fit.runs) for _, fit in fits(unit, gpu, evidence)), default=0)

    chances = [(gpu, chance(before, each), chance(after, each)) for gpu in gpus for each in settings(gpu, [before])]
    return _Effect(
        losing={gpu for gpu, old, new in chances if new < old},
        loading={gpu for gpu, _, new in chances if new},
        lacking={gpu for gpu, _, new in chances if not new},
    )


def _units(inventory: Inventory, evidence: Evidence) -> dict[Part, list[Unit]]:
    """Relocatable code counts only in a library that has nothing else, where it is what will load once linked."""
    loaded: dict[Part, list[Unit]] = {}
    unlinked: dict[Part, list[Unit]] = {}
    for part in inventory.parts():
        for container in part.containers:
            images = [each for each in container.objects if kind_of(each).role != "link"]
            ready = bool(images) and not container.relocatable
            unit = Unit(images if ready else container.objects)
            if evidence.counts(unit):
                (loaded if ready else unlinked).setdefault(part.library, []).append(unit)
    return unlinked | loaded
