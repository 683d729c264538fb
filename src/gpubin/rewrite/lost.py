"""The GPUs on which pruning stops some code from loading."""

from typing import NamedTuple

from gpubin.analysis.check.check import vendors_in
from gpubin.analysis.check.evidence import Evidence
from gpubin.analysis.check.gpus import distinct_gpus
from gpubin.analysis.check.libraries import Unit
from gpubin.analysis.check.loading import fits
from gpubin.analysis.check.runtimes import file_name
from gpubin.analysis.check.verdicts import settings
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import CodeObject, kind_of
from gpubin.inventory.parts import Part
from gpubin.model import Gpu


class Losses(NamedTuple):
    gpus: tuple[str, ...]
    """Their names."""
    in_part: dict[str, list[str]]
    """By a library's file name: the targets of the GPUs that lose some of it, and still load the rest."""


def losses(inventory: Inventory, staying: set[CodeObject], evidence: Evidence) -> Losses:
    """Every container counts, also one that `check` sets aside as a run-time variant."""
    gpus = distinct_gpus(vendors_in(inventory))
    # Thousands of containers have the same few lists of targets, so one of each is judged.
    effects: dict[object, tuple[set[Gpu], set[Gpu]]] = {}
    anywhere: set[Gpu] = set()
    in_part: dict[str, set[str]] = {}
    for library, units in _units(inventory, evidence).items():
        if all(staying.issuperset(unit.objects) for unit in units):
            continue
        losing, served = set[Gpu](), set[Gpu]()
        for unit in units:
            shape = frozenset(
                (each.kind, each.target, each in staying, evidence.toolkit(each, unit)) for each in unit.objects
            )
            if shape not in effects:
                effects[shape] = _effect(unit, Unit([each for each in unit.objects if each in staying]), gpus, evidence)
            losing |= effects[shape][0]
            served |= effects[shape][1]
        anywhere |= losing
        if both := losing & served:
            in_part.setdefault(file_name(library.location), set()).update(gpu.target for gpu in both)
    names = tuple(gpu.name for gpu in gpus if gpu in anywhere)
    return Losses(names, {name: sorted(targets) for name, targets in sorted(in_part.items())})


def _effect(before: Unit, after: Unit, gpus: list[Gpu], evidence: Evidence) -> tuple[set[Gpu], set[Gpu]]:
    """The GPUs that lose the container, and those that may still load it."""

    def chance(unit: Unit, gpu: Gpu) -> int:
        return max(((False, None, True).index(fit.runs) for _, fit in fits(unit, gpu, evidence)), default=0)

    chances = [(gpu, chance(before, each), chance(after, each)) for gpu in gpus for each in settings(gpu, [before])]
    return {gpu for gpu, old, new in chances if new < old}, {gpu for gpu, _, new in chances if new}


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
