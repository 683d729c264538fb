"""The GPUs on which pruning stops some code from loading."""

from gpubin.analysis.check.check import vendors_in
from gpubin.analysis.check.policy.alternatives import Alternatives
from gpubin.analysis.check.result import settings
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import CodeObject, kind_of
from gpubin.inventory.parts import Part
from gpubin.loading.gpus import distinct_gpus
from gpubin.loading.groups import Unit, libraries
from gpubin.loading.owners import Packages
from gpubin.loading.samples import Evidence
from gpubin.loading.select import chance, fits
from gpubin.model import Gpu


def lost_gpus(inventory: Inventory, staying: set[CodeObject], evidence: Evidence) -> tuple[str, ...]:
    """Every container counts, also one that `check` sets aside as a run-time variant."""
    gpus, lost = distinct_gpus(vendors_in(inventory)), set[Gpu]()
    # Thousands of containers have the same few lists of targets, so one of each is judged.
    judged = set[object]()
    for unit in _units(inventory):
        if staying.issuperset(unit.objects):
            continue
        shape = frozenset(
            (each.kind, each.target, each in staying, evidence.toolkit(each, unit)) for each in unit.objects
        )
        if shape not in judged and evidence.holds_anything(unit):
            judged.add(shape)
            after = Unit([each for each in unit.objects if each in staying], history=unit.history)
            lost |= {
                gpu
                for gpu in gpus
                for each in settings(gpu, [unit])
                if _chance(after, each, evidence) < _chance(unit, each, evidence)
            }
    return tuple(gpu.name for gpu in gpus if gpu in lost)


def _chance(unit: Unit, gpu: Gpu, evidence: Evidence) -> int:
    return chance(fit for _, fit in fits(unit, gpu, evidence))


def _units(inventory: Inventory) -> list[Unit]:
    """Relocatable code counts only in a library that has nothing else, where it is what will load once linked."""
    found = libraries(inventory)
    alternatives = Alternatives(inventory, found, Packages(inventory))
    unused = {
        part
        for vendor in vendors_in(inventory)
        for library in alternatives.never_chosen(vendor)
        for part in library.parts
    }
    loaded: dict[Part, list[Unit]] = {}
    unlinked: dict[Part, list[Unit]] = {}
    for part in (part for part in inventory.parts() if part not in unused):
        for container in part.containers:
            images = [each for each in container.objects if kind_of(each).role != "link"]
            ready = bool(images) and not container.relocatable
            unit = Unit(images if ready else container.objects, history=container.history)
            (loaded if ready else unlinked).setdefault(part.library, []).append(unit)
    return [unit for units in (unlinked | loaded).values() for unit in units]
