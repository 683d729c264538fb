"""Whole libraries that a package keeps for certain GPUs, beside others that serve the rest.

The package's own code decides whether to call such a library, so this is an inference, like that about variants.
"""

from collections.abc import Mapping, Sequence

from msgspec import structs

from gpubin import registry
from gpubin.analysis.check.result import Verdict
from gpubin.loading.gpus import vendor_of
from gpubin.loading.groups import Library
from gpubin.loading.samples import Evidence
from gpubin.loading.select import fits
from gpubin.model import Gpu

FOR_NEWER_GPUS = "an extra that does not count, since it is only for features of newer GPUs"
_MAY_BE_UNUSED = "it is built for features of other GPUs, and its package, which supports this one, may never call it"
# Finding an instruction means decoding, and a library that needs one uses it nearly everywhere.
_CONTAINERS_ASKED = 3


def allowed_for(rows: Mapping[Library, Verdict], gpu: Gpu, evidence: Evidence) -> dict[Library, Verdict]:
    """New rows for the libraries that have nothing for the GPU, and that their package may well do without."""
    vendor, found = vendor_of(gpu), {}
    for library, row in rows.items():
        if row.verdict != "none" or not row.decides:
            continue
        siblings, has = _loading_siblings(row, rows), _as_built(library, row, gpu)
        has_general = any(_is_general(sibling, own, has, gpu) for sibling, own in siblings.items())
        if not has_general and not any(_divide_the_gpus(has, _as_built(*own, gpu), gpu) for own in siblings.items()):
            continue
        if any(fit.runs for unit in library.units for _, fit in fits(unit, gpu, evidence)):
            continue  # It is meant for this GPU, and the driver refuses it.
        if has_general and all(vendor.is_specific(each) and vendor.is_newer(each, gpu.target) for each in has):
            found[library] = structs.replace(row, decides=False, reason=f"{FOR_NEWER_GPUS}; {row.reason}")
        elif not has_general or _needs_features(library, gpu, evidence):
            # Packages do call such code by mistake, above all on GPUs that came out after it.
            found[library] = structs.replace(row, verdict="unknown", reason=f"{_MAY_BE_UNUSED}; {row.reason}")
    return found


def _as_built(library: Library, row: Verdict, gpu: Gpu) -> list[str]:
    changed = [unit for unit in library.units if unit.history and not unit.history.is_empty]
    if not changed:
        return list(row.has)
    added = {image.target for unit in changed for image in unit.objects}
    built = [target for unit in changed for _, target in unit.built_for(gpu.vendor)]
    return [*built, *(target for target in row.has if target not in added)]


def _loading_siblings(row: Verdict, rows: Mapping[Library, Verdict]) -> dict[Library, Verdict]:
    return {
        library: other
        for library, other in rows.items()
        if row.package and other.package == row.package and other.decides and other.verdict in ("native", "jit")
    }


def _is_general(sibling: Library, own: Verdict, failing: Sequence[str], gpu: Gpu) -> bool:
    """Whether it has machine code for the GPU, and spans the generations of the library that fails."""
    generation = vendor_of(gpu).generation
    images = {image for unit in sibling.units for image in unit.built_for(gpu.vendor)}
    built = {target for kind, target in images if registry.index().kinds[kind].role != "jit"}
    return bool(built & set(own.uses)) and set(map(generation, failing)) <= set(map(generation, built))


def _divide_the_gpus(one: Sequence[str], other: Sequence[str], gpu: Gpu) -> bool:
    """Whether one library is for certain GPUs' features, and the other only for later GPUs. A package must choose."""
    vendor = vendor_of(gpu)
    return bool(one and other) and any(
        all(vendor.is_specific(old) and vendor.is_newer(new, vendor.home_gpu(old)) for old in older for new in newer)
        for older, newer in ((one, other), (other, one))
    )


def _needs_features(library: Library, gpu: Gpu, evidence: Evidence) -> bool:
    vendor = vendor_of(gpu)
    units = [unit for unit in library.units if unit.built_for(gpu.vendor)]
    if all(any(vendor.is_specific(target) for _, target in unit.built_for(gpu.vendor)) for unit in units):
        return True
    # Pruning changes which containers are the largest, and its record says what those showed.
    if any(unit.history and gpu.target in unit.history.needs_more_than for unit in units):
        return True
    largest = sorted(units, key=lambda unit: -sum(image.stored_bytes for image in unit.objects))
    return any(evidence.shows_need(unit, gpu.target) for unit in largest[:_CONTAINERS_ASKED])
