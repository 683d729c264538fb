"""Snapshots of versions 1 and 2, which count each kernel's images by target, and do not say which share a container."""

from collections import Counter

from msgspec import structs

from gpubin import registry
from gpubin.analysis.diff.baseline import Baseline, KernelLine, Record, StoredLibrary
from gpubin.inventory.names import stable_name
from gpubin.loading.holdings import Copies, code_for, is_loose


def upgraded(baseline: Baseline[Record]) -> Baseline[Record]:
    """`version` stays as it was, since it says how much the result can tell."""
    judged = {loading.name for loading in baseline.loading}
    return structs.replace(baseline, libraries=tuple(_library(library, judged) for library in baseline.libraries))


def _library(library: StoredLibrary[Record], judged: set[str]) -> StoredLibrary[Record]:
    built: dict[str, Counter[str]] = {}
    unlinked: dict[str, Counter[str]] = {}
    for name, records, _ in library.kernels:
        built.setdefault(stable_name(name), Counter()).update(record[0] for record in records)
    for targets, places in library.unlinked or ():
        for place in places:
            unlinked.setdefault(stable_name(library.kernels[place][0]), Counter()).update(targets)

    kinds = {target: registry.index().kinds[code.kind] for target in library.targets if (code := code_for(target))}
    opaque = [target for target, kind in kinds.items() if kind.role == "jit" and kind.read is None]
    table: dict[tuple[Copies, Copies], int] = {}
    lines = []
    for name, records, _ in library.kernels:
        waiting = unlinked.get(stable_name(name), Counter())
        loaded = built[stable_name(name)] - waiting
        # Portable code whose kernels cannot be read is taken to have the same ones as its neighbours.
        loaded.update(dict.fromkeys(opaque if loaded else (), max(loaded.values(), default=0)))
        lines.append(KernelLine(name, records, table.setdefault((_apart(loaded), _apart(waiting)), len(table))))
    has_unnamed = not library.kernels and library.name in judged
    return structs.replace(
        library,
        kernels=tuple(lines),
        copies=tuple(table),
        unnamed=_apart(Counter(target for target, kind in kinds.items() if kind.role != "link" and has_unnamed)),
        is_loose=is_loose(library.name, judged),
        unlinked=None,
    )


def _apart(counts: Counter[str]) -> Copies:
    return tuple(((code,), count) for target, count in sorted(counts.items()) if (code := code_for(target)))
