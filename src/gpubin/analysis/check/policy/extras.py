"""Whole libraries that a package does without on a GPU: by the tables, or because they ask for more than it has."""

from msgspec import structs

from gpubin.analysis.check.judgement import Aside, Judgements
from gpubin.loading.gpus import vendor_of
from gpubin.loading.linking import known
from gpubin.loading.records import LibraryRecord
from gpubin.loading.select import load, loads
from gpubin.model import Gpu


def by_tables(rows: Judgements) -> Judgements:
    """New rows for optional libraries. If they are all there is, they are what was asked about, and count."""
    counting = {library: row for library, row in rows.items() if not row.aside}
    lacking = {library: row for library, row in counting.items() if row.verdict != "native" and not row.pruning}
    found = {one: structs.replace(row, aside=why) for one, row in lacking.items() if (why := in_tables(one, row.gpu))}
    has_more = len(found) < len(counting) or any(known.project(library.project).compiles for library in found)
    return found if has_more else {}


def in_tables(library: LibraryRecord, gpu: Gpu) -> Aside | None:
    package, path = known.project(library.project), library.location.path
    if replacement := package.replacement_of(path, gpu.target):
        return Aside("alternative", replacement)
    row = known.library(library.name)
    feature = f"{row.feature} ({row.title})" if row and row.feature else package.feature_of(path)
    return Aside("optional", feature) if feature else None


def by_code(rows: Judgements) -> Judgements:
    """New rows for the libraries that have nothing for the GPU, where the rest of their package loads."""
    loading = [(library.package, row.verdict) for library, row in rows.items() if not row.aside and loads(row.verdict)]
    working, native = {package for package, _ in loading}, {package for package, own in loading if own == "native"}
    found = {}
    for library, row in rows.items():
        if row.verdict != "none" or row.aside or row.pruning or not library.package or library.package not in working:
            continue
        gpu, vendor = row.gpu, vendor_of(row.gpu)
        if known.library(library.name):
            continue  # The tables say whether a vendor's library is optional.
        if any(load(container.images, gpu).chosen for container in library.containers):
            continue  # It is meant for this GPU, and the driver refuses it.
        built = [[target for _, target in one.built_for(gpu.vendor)] for one in library.counted(gpu.vendor)]
        is_specific = all(all(map(vendor.is_specific, targets)) for targets in built)
        is_above = all(vendor.is_newer(target, gpu.target) for targets in built for target in targets)
        if is_above and (is_specific or _mostly_needs_more(library, gpu)):
            found[library] = structs.replace(row, aside=Aside("extra"))
        elif (
            not is_above
            and library.package in native
            and all(any(map(vendor.is_specific, targets)) for targets in built)
        ):
            # Authors guard what older GPUs cannot run. On later ones such code is sometimes called by mistake.
            found[library] = structs.replace(row, verdict="unknown", may_be_unused=True)
    return found


def _mostly_needs_more(library: LibraryRecord, gpu: Gpu) -> bool:
    """Any large library has a few kernels with new instructions."""
    searched = [one.needs_more_than for one in library.counted(gpu.vendor) if one.needs_more_than is not None]
    return 0 < len(searched) <= 2 * sum(gpu.target in gpus for gpus in searched)
