"""Libraries that are builds of one thing for different CUDA or ROCm versions, of which a program opens one."""

import os
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Set
from functools import cached_property
from itertools import compress
from typing import NamedTuple, TypeVar

from gpubin import registry
from gpubin.analysis.check.result import Verdict
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import has_readable_kernels
from gpubin.loading import runtimes
from gpubin.loading.groups import Library
from gpubin.loading.owners import Packages
from gpubin.loading.runtimes import Shared, file_name
from gpubin.model import Detail, Gpu, Location, Version
from gpubin.vendors.interface import RuntimeNames, Vendor

T = TypeVar("T")

_NEAREST_FIRST = ("native", "jit", "unknown", "partial", "none")
_NUMBER = re.compile(r"\d+(?:\.\d+)*")
_FILE_VERSION = re.compile(
    r"(?:-[0-9a-f]{8,}+){0,4}(?:\.so(?:\.\d+)*|(?:(?<=64)(?:_\d++)+)?(?:-[0-9a-f]{8,}+){0,4}\.dll)$"
)
# The last folder may say what its build is for, as `cupti-blackwell` does beside `cupti`.
_FOLDER_SUFFIX = re.compile(r"-[a-z]+(?=/[^/]*$)")


class _Build(NamedTuple):
    library: Library
    runtime: dict[Shared, str]
    toolkit: Version | None
    marks: Hashable
    """All that its bytes say about what it was built with."""


class Alternatives:
    def __init__(self, inventory: Inventory, libraries: list[Library], packages: Packages) -> None:
        self._inventory, self._packages = inventory, packages
        self._libraries = libraries
        self._choices: dict[str, _Choices] = {}

    def _sets(self, vendor: Vendor) -> "list[_Set]":
        if vendor.runtime_names is None:
            return []
        if vendor.name not in self._choices:
            self._choices[vendor.name] = _Choices(
                self._inventory, self._packages, self._libraries, vendor, vendor.runtime_names
            )
        return self._choices[vendor.name].sets

    def never_chosen(self, vendor: Vendor) -> set[Library]:
        return {library for alternatives in self._sets(vendor) for library in alternatives.ruled_out}

    def passed_over(self, rows: Mapping[Library, Verdict], gpu: Gpu, lost: Set[Library]) -> dict[Library, str]:
        """Those of the judged libraries that would not be chosen on this GPU, each with a clause that says why.

        A program goes on choosing a build from which pruning took the GPU. Those are in `lost`.
        """
        vendor, found = registry.index().vendors[gpu.vendor], dict[Library, str]()
        for members, ruled_out, needed in self._sets(vendor):
            left = [each for each in members if each not in ruled_out and each in rows]
            if left and not needed:
                chosen = min(left, key=lambda each: (each not in lost, _nearness(rows[each], vendor)))
                clause = f"{_distinct_name(chosen, members)} would be chosen"
                found |= {each: clause for each in left if each is not chosen}
            found |= {each: why for each, why in ruled_out.items() if each in rows}
        return found


def _nearness(row: Verdict, vendor: Vendor) -> tuple[int, bool, int, tuple[int, int]]:
    remoteness = min((vendor.remoteness(target, row.gpu_target) for target in row.has), default=(0, 0))
    return _NEAREST_FIRST.index(row.verdict), row.min_driver is None, row.min_driver or 0, remoteness


def _distinct_name(library: Library, members: list[Library]) -> str:
    """Its path from the folder that the members share."""
    return library.location.path[_shared_folder_length(members) :]


def _shared_folder_length(members: list[Library]) -> int:
    common = os.path.commonprefix([each.location.path for each in members])  # noqa: RUF071
    return max(map(common.rfind, "/\\!")) + 1


def _groups(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Those of two or more."""
    found: dict[Hashable, list[T]] = {}
    for item in items:
        found.setdefault(key(item), []).append(item)
    return [group for group in found.values() if len(group) > 1]


class _Set(NamedTuple):
    members: list[Library]
    ruled_out: dict[Library, str]
    needed: bool
    """Whether other libraries ask for the rest by name, so that they all count."""


class _Choices:
    """One vendor's sets of alternatives, and what the environment decides about them on any GPU."""

    def __init__(
        self, inventory: Inventory, packages: Packages, libraries: list[Library], vendor: Vendor, names: RuntimeNames
    ) -> None:
        self._inventory, self._packages, self._vendor, self._names = inventory, packages, vendor, names
        self._folders = sorted((os.path.join(each, "") for each in inventory.folders()), key=len)
        self._libraries = [
            library
            for library in libraries
            if not library.is_cache and any(each.vendor == vendor.name for u in library.units for each in u.objects)
        ]
        # Paths alone rule out most libraries, whose bytes are then not read.
        alike = _groups(self._libraries, lambda each: self._pattern(each.location, None))
        builds = [self._build(library) for group in alike for library in group]
        groups = _groups(builds, lambda each: self._pattern(each.library.location, each))
        proven = [len({each.marks for each in group}) > 1 for group in groups]
        # Folders that one library shows to be for different releases are so for their other libraries too.
        folders = {each for each in map(_folders_of, compress(groups, proven)) if len(each) > 1}
        self._builds = [
            group for group, is_proven in zip(groups, proven, strict=True) if is_proven or _folders_of(group) in folders
        ]
        self._namesakes = Counter(map(_name_of, self._libraries))
        self.sets = [self._narrowed(group) for group in self._builds]

    def _pattern(self, location: Location, build: _Build | None) -> tuple[str, str]:
        """The input, and the path in it less the numbers that may be versions. Without a build, any number may be."""
        if location.member is not None:
            root = location.path[: location.path.rindex("!") + 1]
        else:
            above = (each for each in self._folders if location.file.startswith(each))
            root = next(above, location.file.removesuffix(file_name(location)))
        path = location.path[len(root) :].lower().replace("\\", "/")
        # Two environments in one folder are both in use.
        environment, mark, path = path.rpartition("-packages/")
        path = _FOLDER_SUFFIX.sub("", _FILE_VERSION.sub(".so", path))
        path = re.sub(runtimes.tag_pattern(self._names), f"<{self._vendor.name}>", path)
        if build is None:
            return root + environment + mark, _NUMBER.sub("#", path)
        majors = [each.major for each in build.runtime] + [build.toolkit and build.toolkit[0]]
        version = re.compile("|".join(rf"{major}(\d|(\.\d+)*)" for major in majors if major))
        # A target is no version, though `sm120` starts like one.
        numbers = rf"{registry.index().any_target}|{_NUMBER.pattern}"
        return root + environment + mark, re.sub(numbers, lambda m: "#" if version.fullmatch(m[0]) else m[0], path)

    def _build(self, library: Library) -> _Build:
        linked = runtimes.dependencies(library.parts[0])
        runtime = runtimes.runtime_among(linked.needed, self._names)
        itself = runtimes.runtime_among((linked.own_name or file_name(library.location),), self._names)
        objects = [each for unit in library.units for each in unit.objects if each.vendor == self._vendor.name]
        readable = sorted(filter(has_readable_kernels, objects), key=lambda each: -(each.decoded_bytes or 0))
        smallest = {each.kind: each for each in readable}
        toolkits, versions = [], set()
        for found, contents in self._inventory.contents(smallest.values(), Detail(resources=False)):
            toolkits += [contents.toolkit] if contents.toolkit else []
            versions.add((found.kind, contents.version))
        toolkit = max(toolkits, default=None)
        # With a toolkit, the versions add nothing but which kinds of code there are.
        return _Build(library, runtime, toolkit, (frozenset(runtime | itself), toolkit or frozenset(versions)))

    @cached_property
    def _installed(self) -> list[tuple[Shared, Location]]:
        return list(runtimes.installed(self._inventory, self._names))

    @cached_property
    def _releases(self) -> dict[Shared, set[Version | None]]:
        found = dict[Shared, set[Version | None]]()
        for library, location in self._installed:
            if re.fullmatch(self._names.library, library.stem):
                found.setdefault(library, set()).add(runtimes.release_of(location, self._names, self._packages))
        return found

    @cached_property
    def _asked_for(self) -> set[Shared | None]:
        """What the libraries that have no alternative need, directly or through one that has."""
        members = {each.library for group in self._builds for each in group}
        asked: set[Shared | None] = set()
        reached = {each for each in self._libraries if each not in members}
        while reached:
            asked |= {runtimes.shared(name) for each in reached for name in runtimes.dependencies(each.parts[0]).needed}
            asked.discard(None)
            reached = {each for each in members if _name_of(each) in asked}
            members -= reached
        return asked

    def _narrowed(self, builds: list[_Build]) -> _Set:
        members = [each.library for each in builds]
        needed = [each for each in members if _name_of(each) in self._asked_for]
        if needed and all(self._namesakes[_name_of(each)] == 1 for each in needed):
            clause = f"other libraries need {_distinct_name(needed[0], members)} instead"
            return _Set(members, {each: clause for each in members if each not in needed}, True)

        present = {library for library, _ in self._installed}
        usable = [each for each in builds if each.runtime and each.runtime.keys() <= present]
        if not usable:
            return _Set(members, {}, False)
        ruled_out = {
            each.library: f"its runtime, {name}, is not installed"
            for each in builds
            for library, name in each.runtime.items()
            if library not in present
        }
        # Of two installed runtimes, a process uses the one that its other libraries have loaded.
        in_use = [each for each in usable if each.runtime.keys() <= self._asked_for] or usable
        picked = self._for_installed_releases(in_use) or in_use
        clause = f"{_distinct_name(picked[0].library, members)} matches the installed {self._vendor.platform} runtime"
        ruled_out |= {each.library: clause for each in usable if each not in picked}
        return _Set(members, ruled_out, False)

    def _for_installed_releases(self, builds: list[_Build]) -> list[_Build]:
        """For each release: the newest build that is no newer, or else the oldest, within its major version."""
        start = _shared_folder_length([each.library for each in builds])
        own = [
            runtimes.tagged_release(each.library.location.path[start:], self._names) or each.toolkit for each in builds
        ]
        releases = {release for found in self._releases.values() for release in found}
        picked = set()
        for release in filter(None, releases):
            if same := [each for each in own if each and each[0] == release[0]]:
                picked.add(max((each for each in same if each <= release), default=min(same)))
        # A runtime whose release is not known leaves every build for it in the running.
        unknown = {library for library, found in self._releases.items() if None in found and len(found) == 1}
        return [
            each
            for each, release in zip(builds, own, strict=True)
            if release is None or release in picked or unknown & each.runtime.keys()
        ]


def _name_of(library: Library) -> Shared | None:
    return runtimes.shared(file_name(library.location))


def _folders_of(builds: list[_Build]) -> frozenset[str]:
    return frozenset(each.library.location.path.removesuffix(file_name(each.library.location)) for each in builds)
