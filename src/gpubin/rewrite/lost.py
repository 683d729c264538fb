"""The GPUs on which pruning stops some code from loading."""

from collections.abc import Iterator

from gpubin.analysis.check.check import vendors_in
from gpubin.analysis.check.evidence import Evidence
from gpubin.analysis.check.gpus import distinct_gpus
from gpubin.analysis.check.libraries import Unit
from gpubin.analysis.check.loading import fits
from gpubin.analysis.check.verdicts import settings
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import CodeObject, kind_of
from gpubin.inventory.parts import Part
from gpubin.model import Gpu


def lost_gpus(inventory: Inventory, staying: set[CodeObject], evidence: Evidence) -> tuple[str, ...]:
    """Every container counts, also one that `check` sets aside as a run-time variant."""
    # Thousands of containers have the same few lists of targets, so one of each is judged.
    cases: dict[object, tuple[Unit, Unit]] = {}
    for unit in _units(inventory, evidence):
        if not staying.issuperset(unit.objects):
            shape = frozenset(
                (each.kind, each.target, each in staying, evidence.toolkit(each, unit)) for each in unit.objects
            )
            cases.setdefault(shape, (unit, Unit([each for each in unit.objects if each in staying])))

    def chance(unit: Unit, gpu: Gpu) -> int:
        return max(((False, None, True).index(fit.runs) for _, fit in fits(unit, gpu, evidence)), default=0)

    return tuple(
        gpu.name
        for gpu in distinct_gpus(vendors_in(inventory))
        if any(
            chance(after, setting) < chance(before, setting)
            for before, after in cases.values()
            for setting in settings(gpu, [before])
        )
    )


def _units(inventory: Inventory, evidence: Evidence) -> Iterator[Unit]:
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
    for units in (unlinked | loaded).values():
        yield from units
