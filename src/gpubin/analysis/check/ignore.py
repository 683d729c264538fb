"""What `--ignore` waives: libraries by their path, and containers by the names of their kernels."""

import os
from collections.abc import Iterable

from gpubin.inventory.names import name_matcher
from gpubin.inventory.select import Patterns, glob_matcher
from gpubin.loading.records import ContainerRecord, Damage, LibraryRecord
from gpubin.model import Location


def split_globs(written: str) -> list[str]:
    """Commas separate globs, but not inside the brackets of a C++ name: half of `f(int, *` would match everything."""
    globs = list[str]()
    for piece in written.split(","):
        if globs and _depth(globs[-1]) > 0:
            globs[-1] += f",{piece}"
        elif globs and _depth(piece) < 0:
            globs = [",".join([*globs, piece])]
        else:
            globs.append(piece)
    return [glob.strip() for glob in globs]


def _depth(text: str) -> int:
    return sum(map(text.count, "<(")) - sum(map(text.count, ">)"))


class Waivers:
    def __init__(self, patterns: Patterns) -> None:
        written = [patterns] if isinstance(patterns, str) else list(patterns or ())
        # A comma with no bracket in sight may still be part of a name.
        self.globs = [*(glob for one in written for glob in split_globs(one) if glob), *written]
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
