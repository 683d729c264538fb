"""Whole libraries that a package keeps for certain GPUs, beside others that serve the rest.

The package's own code decides whether to call such a library, so this is an inference, like that about variants.
"""

from collections.abc import Sequence

from msgspec import structs

from gpubin import registry
from gpubin.analysis.check.judgement import Aside, Judgement, Judgements
from gpubin.loading.gpus import vendor_of
from gpubin.loading.records import LibraryRecord, images_in
from gpubin.loading.select import load, loads
from gpubin.model import Gpu


def excused(rows: Judgements) -> Judgements:
    """New rows for the libraries that have nothing for the GPU, and that their package may well do without."""
    found, loading = {}, dict[str | None, dict[object, tuple[LibraryRecord, Judgement]]]()
    for library, row in rows.items():
        if library.package and not row.aside and loads(row.verdict):
            # A package may have thousands of libraries that were built alike, and one stands for the rest.
            built = frozenset((container.images, container.history) for container in library.containers)
            loading.setdefault(library.package, {})[built, row.uses, row.has] = library, row
    for library, row in rows.items():
        if row.verdict != "none" or row.aside or row.pruning:
            continue
        gpu, vendor = row.gpu, vendor_of(row.gpu)
        siblings, has = loading.get(library.package, {}).values(), _as_built(library, row)
        has_general = any(_is_general(*sibling, has) for sibling in siblings)
        if not has_general and not any(_divide_the_gpus(has, _as_built(*sibling), gpu) for sibling in siblings):
            continue
        if any(load(container.images, gpu).chosen for container in library.containers):
            continue  # It is meant for this GPU, and the driver refuses it.
        if has_general and all(vendor.is_specific(target) and vendor.is_newer(target, gpu.target) for target in has):
            found[library] = structs.replace(row, aside=Aside("extra"))
        elif not has_general or _needs_features(library, gpu):
            # Packages do call such code by mistake, above all on GPUs that came out after it.
            found[library] = structs.replace(row, verdict="unknown", may_be_unused=True)
    return found


def _as_built(library: LibraryRecord, row: Judgement) -> list[str]:
    changed = [container for container in library.containers if container.history and not container.history.is_empty]
    added = {image.target for image in images_in(changed)}
    built = [target for container in changed for _, target in container.built_for(row.gpu.vendor)]
    return [*built, *(target for target in row.has if target not in added)]


def _is_general(sibling: LibraryRecord, own: Judgement, failing: Sequence[str]) -> bool:
    """Whether it has machine code for the GPU, and spans the generations of the library that fails."""
    generation = vendor_of(own.gpu).generation
    images = {image for container in sibling.containers for image in container.built_for(own.gpu.vendor)}
    built = {target for kind, target in images if registry.index().kinds[kind].role != "jit"}
    return bool(built & set(own.uses)) and set(map(generation, failing)) <= set(map(generation, built))


def _divide_the_gpus(one: Sequence[str], other: Sequence[str], gpu: Gpu) -> bool:
    """Whether one library is for certain GPUs' features, and the other only for later GPUs. A package must choose."""
    vendor = vendor_of(gpu)
    return bool(one and other) and any(
        all(vendor.is_specific(old) and vendor.is_newer(new, vendor.home_gpu(old)) for old in older for new in newer)
        for older, newer in ((one, other), (other, one))
    )


def _needs_features(library: LibraryRecord, gpu: Gpu) -> bool:
    built = filter(None, (container.built_for(gpu.vendor) for container in library.containers))
    is_specific = all(any(vendor_of(gpu).is_specific(target) for _, target in images) for images in built)
    return is_specific or any(gpu.target in container.needs_more_than for container in library.containers)
