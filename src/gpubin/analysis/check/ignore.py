"""What `--ignore` waives: libraries by their path, and containers by the names of their kernels."""

import os
from collections.abc import Iterable

from gpubin.inventory.names import name_matcher
from gpubin.inventory.select import Patterns, glob_matcher, split_list
from gpubin.loading.records import ContainerRecord, Damage, LibraryRecord
from gpubin.model import Location


class Waivers:
    def __init__(self, patterns: Patterns) -> None:
        # Commas separate globs, and are also part of C++ names.
        self.globs = [*split_list(patterns), *([patterns] if isinstance(patterns, str) else patterns or ())]
        self._matches_path, self.covers_name = glob_matcher(self.globs), name_matcher(self.globs)

    def covers_place(self, location: Location) -> bool:
        if not self.globs:
            return False
        steps = location.path.replace("!", "/").replace(os.sep, "/").split("/")
        tails = ("/".join(steps[start:]) for start in range(len(steps)))
        return self._matches_path(location.path) or any(map(self._matches_path, tails))

    def covers_library(self, library: LibraryRecord) -> bool:
        # A set goes by its folder's name, but `kernels/*` matches only the files in it.
        return self.covers_place(library.location) or all(map(self.covers_place, library.parts))

    def covers_kernels(self, container: ContainerRecord) -> bool:
        """A runtime loads a container whole, so one other kernel keeps it in."""
        return bool(self.globs and container.every_kernel) and all(map(self.covers_name, container.every_kernel or ()))

    def not_covered(self, damage: Iterable[Damage]) -> list[Damage]:
        return [one for one in damage if not any(map(self.covers_place, (one.location, one.problem.location)))]


NOTHING_WAIVED = Waivers(None)
