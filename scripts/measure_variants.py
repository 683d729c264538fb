"""Count the errors of the rule that sets run-time variants aside.

    python scripts/measure_variants.py GPU,GPU PATH...

The packages must be known to work on those GPUs, so each library that fails there is a false alarm. For the misses, one
target at a time is taken from one container of each library's commonest set of targets. If the GPU named after that
target can then not load the container, and the library still passes, that is a miss.
"""

import sys
from collections import Counter

from msgspec import structs

import gpubin
from gpubin.analysis.check.ignore import Waivers
from gpubin.analysis.check.library import Judge
from gpubin.inventory.binary import inventory_of
from gpubin.inventory.select import targets_of
from gpubin.loading.gpus import resolve, vendor_of
from gpubin.loading.groups import libraries
from gpubin.loading.samples import Evidence
from gpubin.loading.select import is_jit, load


def planted(library, evidence, vendor):
    """Whether each planted hole was missed, with its target."""
    evidence.sample([library])
    units = [unit for unit in library.units if evidence.counts(unit) and not unit.searched]
    units = [unit for unit in units if unit.objects[0].vendor == vendor.name]
    if len(units) < 2:
        return
    shapes = Counter(targets_of(unit.objects) for unit in units)
    commonest = max(shapes, key=lambda shape: (len(shape) > 3, shapes[shape]))
    alike = (unit for unit in units if targets_of(unit.objects) == commonest)
    if (victim := next(filter(evidence.has_kernels, alike), None)) is None:
        return

    def passes(judged, gpu):
        row = Judge(library, judged, evidence, Waivers(None, evidence), strict=False).verdict(gpu, None)
        return row.verdict in ("native", "jit")

    for image in (image for image in victim.objects if not is_jit(image)):
        [gpu] = resolve(vendor.home_gpu(image.target))
        holed = structs.replace(victim, objects=[other for other in victim.objects if other is not image])
        if load(holed, gpu, evidence).result == "none" and passes(units, gpu):
            yield passes([holed if unit is victim else unit for unit in units], gpu), image.target


def main(gpus, *paths):
    with gpubin.open(paths) as binary:
        for strict in (True, False):
            failures = gpubin.check(binary, gpus, strict=strict).failures
            print(f"false alarms{' with --strict' * strict}: {len(failures)}")
        inventory, vendor = inventory_of(binary), vendor_of(resolve(gpus)[0])
        evidence = Evidence(inventory)
        results = [(library, *each) for library in libraries(inventory) for each in planted(library, evidence, vendor)]
    for library, missed, target in results:
        if missed:
            print(f"missed {target} in {library.location.path.rpartition('/')[2]}")
    print(f"misses: {sum(missed for _, missed, _ in results)} of {len(results)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
