"""What `--ignore` waives: libraries by their path, and containers by the names of their kernels."""

import os

from gpubin.inventory.names import name_matcher
from gpubin.inventory.select import Patterns, glob_matcher, split_list
from gpubin.loading.groups import Library, Unit
from gpubin.loading.samples import Evidence
from gpubin.model import Location


class Waivers:
    def __init__(self, patterns: Patterns, evidence: Evidence) -> None:
        # Commas separate globs, and are also part of C++ names.
        self._globs = [*split_list(patterns), *([patterns] if isinstance(patterns, str) else patterns or ())]
        self._matches_path, self._matches_name = glob_matcher(self._globs), name_matcher(self._globs)
        self._evidence = evidence
        self._known: dict[Unit, bool] = {}

    def covers_place(self, location: Location) -> bool:
        if not self._globs:
            return False
        steps = location.path.replace("!", "/").replace(os.sep, "/").split("/")
        tails = ("/".join(steps[start:]) for start in range(len(steps)))
        return self._matches_path(location.path) or any(map(self._matches_path, tails))

    def covers_library(self, library: Library) -> bool:
        # A set goes by its folder's name, but `kernels/*` matches only the files in it.
        return self.covers_place(library.location) or all(self.covers_place(part.location) for part in library.parts)

    def covered_units(self, units: list[Unit]) -> set[Unit]:
        """Those whose kernels all match. A runtime loads a container whole, so one other kernel keeps it in."""
        if not self._globs:
            return set()
        # The first few names rule out most units, without decoding every image.
        unseen = (unit for unit in units if unit not in self._known)
        likely = [unit for unit in unseen if all(map(self._matches_name, self._evidence.first_kernels(unit)))]
        for unit, names in self._evidence.all_kernels(likely).items():
            self._known[unit] = bool(names) and all(map(self._matches_name, names))
        return {unit for unit in units if self._known.get(unit)}
