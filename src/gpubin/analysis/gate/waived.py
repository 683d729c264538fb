"""What `ignore` takes out of a build and its baseline: all that it takes out of `check`, by the names in a snapshot."""

from collections.abc import Iterable

from gpubin.analysis.check.ignore import Waivers
from gpubin.inventory.inventory import Inventory
from gpubin.loading import groups
from gpubin.loading.holdings import namer
from gpubin.model import Location, Problem


def _files(inventory: Inventory, waivers: Waivers) -> tuple[dict[Location, Location], list[Location]]:
    """The library of each waived file or member, and the folders of the waived sets."""
    sets = [one for one in groups.outlines(inventory) if one.is_set and waivers.covers_place(one.location)]
    parts = [part for part in inventory.parts() if waivers.covers_place(part.library.location)]
    parts += [part for one in sets for part in one.parts]
    return {part.location: part.library.location for part in parts}, [one.location for one in sets]


def libraries(inventory: Inventory, waivers: Waivers, names: Iterable[str]) -> frozenset[str]:
    """Those of `names` that are waived. One that the build no longer has is taken to lie where it would have."""
    if not waivers.globs:
        return frozenset()
    name_of, (files, sets) = namer(inventory), _files(inventory, waivers)
    present, folders = set(map(name_of, [*files.values(), *sets])), tuple(f"{name_of(one)}/" for one in sets)
    roots = [*(f"{title}!" for title in inventory.titles()), *(f"{one}/" for one in inventory.folders())]
    return frozenset(
        name
        for name in names
        if not present.isdisjoint((name, name.rpartition("!")[0]))
        or name.startswith(folders)
        or any(waivers.covers_place(Location(root + name)) for root in roots)
    )


def other_problems(inventory: Inventory, waivers: Waivers) -> list[Problem]:
    if not (problems := inventory.problems()) or not waivers.globs:
        return problems
    paths = {location.path for location in _files(inventory, waivers)[0]}
    return [one for one in problems if one.location.path not in paths and not waivers.covers_place(one.location)]
