"""Libraries that are builds of one thing for different CUDA or ROCm versions, of which a program opens one."""

import os
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cached_property
from itertools import chain
from typing import NamedTuple, TypeVar

from msgspec import structs

from gpubin import registry
from gpubin.analysis.check.judgement import Aside, Judgement, Judgements, NoBuild
from gpubin.iterables import collected, grouped
from gpubin.loading import runtimes
from gpubin.loading.gpus import vendor_of
from gpubin.loading.records import LibraryRecord, Records, Soname
from gpubin.loading.select import RANKS, loads
from gpubin.model import Location, Version
from gpubin.vendors.interface import RuntimeNames, Vendor

T = TypeVar("T")

_NUMBER = re.compile(r"\d+(?:\.\d+)*")
_FILE_VERSION = re.compile(
    r"(?:-[0-9a-f]{8,}+){0,4}(?:\.so(?:\.\d+)*|(?:(?<=64)(?:_\d++)+)?(?:-[0-9a-f]{8,}+){0,4}\.dll)$"
)
# The last folder may say what its build is for, as `cupti-blackwell` does beside `cupti`.
_FOLDER_SUFFIX = re.compile(r"-[a-z]+(?=/[^/]*$)")


class _Build(NamedTuple):
    library: LibraryRecord
    runtime: dict[Soname, str]
    toolkit: Version | None
    marks: Hashable
    """All that its bytes say about what it was built with."""


class Rivals(NamedTuple):
    """Builds of one thing, and what the environment decides about them on any GPU."""

    members: list[LibraryRecord]
    ruled_out: dict[LibraryRecord, Aside]
    needed: bool = False
    """Whether other libraries ask for the rest by name, so that they all count."""
    releases: Mapping[LibraryRecord, Version] = {}
    """Those that their names give, if no runtime is installed to choose among them."""


def find(records: Records, vendor: Vendor) -> list[Rivals]:
    return _Environment(records, vendor, vendor.runtime_names).rivals if vendor.runtime_names else []


def may_have_rivals(path: str, others: Iterable[str], vendor: Vendor) -> bool:
    """By the paths of one package's libraries alone."""
    if (names := vendor.runtime_names) is None:
        return False
    own, *rest = (_NUMBER.sub("#", _untagged(one.lower(), names)) for one in (path, *set(others) - {path}))
    return own in rest


def _untagged(path: str, names: RuntimeNames) -> str:
    return re.sub(runtimes.tag_pattern(names), "<tag>", _FOLDER_SUFFIX.sub("", _FILE_VERSION.sub(".so", path)))


def never_chosen(records: Records) -> set[LibraryRecord]:
    return {library for vendor in registry.VENDORS for rivals in find(records, vendor) for library in rivals.ruled_out}


def passed_over(rivals: Iterable[Rivals], rows: Judgements) -> Judgements:
    """New rows for the libraries that would not be chosen on this GPU, and for those whose choice has a condition."""
    asides, found = dict[LibraryRecord, Aside](), dict[LibraryRecord, Judgement]()
    for members, ruled_out, needed, releases in rivals:
        left = [library for library in members if library not in ruled_out and library in rows]
        if left and not needed:
            chosen, row = _chosen({library: rows[library] for library in left}, releases)
            aside, found[chosen] = Aside("alternative", _distinct_name(chosen, members)), row
            asides |= {library: aside for library in left if library is not chosen}
        asides |= ruled_out
    return found | {one: structs.replace(rows[one], aside=why) for one, why in asides.items() if one in rows}


def _chosen(rows: Judgements, releases: Mapping[LibraryRecord, Version]) -> tuple[LibraryRecord, Judgement]:
    best = min(rows, key=lambda library: _nearness(rows[library]))
    row, own = rows[best], {library: releases[library] for library in rows if library in releases}
    if not own:
        return best, row
    if not (stated := row.gpu.stated_release):
        verdicts = {own[library]: rows[library].verdict for library in sorted(own, key=own.__getitem__)}
        return best, structs.replace(
            row, by_release=verdicts if loads(row.verdict) and len(set(verdicts.values())) > 1 else {}
        )
    suitable = tuple(sorted({own[library] for library in own if not rows[library].lacks_code}))
    if (picked := _for_release(stated, own.values())) is None:
        return best, Judgement(origin=best, gpu=row.gpu, verdict="none", grounds=NoBuild(stated, suitable))
    best = min((library for library in own if own[library] == picked), key=lambda library: _nearness(rows[library]))
    return best, structs.replace(rows[best], other_builds=suitable if rows[best].lacks_code else ())


def _for_release(release: Version, built: Iterable[Version | None]) -> Version | None:
    """The newest that is no newer, or else the oldest, within its major version. This is how bitsandbytes chooses."""
    same = [each for each in built if each and each[0] == release[0]]
    return max((each for each in same if each <= release), default=min(same, default=None))


def _nearness(row: Judgement) -> tuple[object, ...]:
    """A program goes on choosing a build from which pruning took the GPU."""
    vendor = vendor_of(row.gpu)
    remoteness = min((vendor.remoteness(target, row.gpu.target) for target in row.has), default=(0, 0))
    return not row.pruning, -RANKS[row.verdict], row.driver is None, row.driver or 0, remoteness


def _distinct_name(library: LibraryRecord, members: list[LibraryRecord]) -> str:
    """Its path from the folder that the members share."""
    return library.location.path[_shared_folder_length(members) :]


def _shared_folder_length(members: list[LibraryRecord]) -> int:
    common = os.path.commonprefix([each.location.path for each in members])  # noqa: RUF071
    return max(map(common.rfind, "/\\!")) + 1


def _groups(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Those of two or more."""
    return [group for group in grouped(items, key).values() if len(group) > 1]


class _Environment:
    """One vendor's libraries and runtimes."""

    def __init__(self, records: Records, vendor: Vendor, names: RuntimeNames) -> None:
        self._vendor, self._names = vendor, names
        self._installed = [runtime for runtime in records.runtimes if runtime.vendor == vendor.name]
        self._folders = sorted((os.path.join(folder, "") for folder in records.folders), key=len)
        installed = (library for library in records.libraries if not library.is_cache)
        self._libraries = [one for one in installed if any(own.has_code_of(vendor.name) for own in one.containers)]
        alike = _groups(self._libraries, lambda library: self._pattern(library.location, None))
        builds = [self._build(library) for group in alike for library in group]
        groups = _groups(builds, lambda each: self._pattern(each.library.location, each))
        # Folders that one library shows to be for different releases are so for their other libraries too.
        folders = {each for each in map(_folders_of, filter(_differ, groups)) if len(each) > 1}
        self._builds = [group for group in groups if _differ(group) or _folders_of(group) in folders]
        self._namesakes = Counter(map(_name_of, self._libraries))
        self.rivals = [self._narrowed(group) for group in self._builds]

    def _pattern(self, location: Location, build: _Build | None) -> tuple[str, str]:
        """The input, and the path in it less the numbers that may be versions. Without a build, any number may be."""
        if archive := location.root:
            root = archive.inside("").path
        else:
            above = (each for each in self._folders if location.file.startswith(each))
            root = next(above, location.file.removesuffix(location.name))
        path = location.path[len(root) :].lower().replace("\\", "/")
        # Two environments in one folder are both in use.
        environment, mark, path = path.rpartition("-packages/")
        path = _untagged(path, self._names)
        if build is None:
            return root + environment + mark, _NUMBER.sub("#", path)
        majors = [each.major for each in build.runtime] + [build.toolkit and build.toolkit[0]]
        version = re.compile("|".join(rf"{major}(\d|(\.\d+)*)" for major in majors if major))
        # A target is no version, though `sm120` starts like one.
        numbers = rf"{registry.index().any_target}|{_NUMBER.pattern}"
        return root + environment + mark, re.sub(numbers, lambda m: "#" if version.fullmatch(m[0]) else m[0], path)

    def _build(self, library: LibraryRecord) -> _Build:
        runtime = runtimes.runtime_among(library.needed, self._names)
        itself = runtimes.runtime_among((library.name,), self._names)
        stamps = [stamp for stamp in library.stamps if stamp.vendor == self._vendor.name]
        toolkit = max((stamp.toolkit for stamp in stamps if stamp.toolkit), default=None)
        versions = frozenset((stamp.kind, stamp.version) for stamp in stamps)
        # With a toolkit, the versions add nothing but which kinds of code there are.
        return _Build(library, runtime, toolkit, (frozenset(runtime | itself), toolkit or versions))

    @cached_property
    def _asked_for(self) -> set[Soname | None]:
        """What the libraries that have no alternative need, directly or through one that has."""
        members = {each.library for group in self._builds for each in group}
        asked: set[Soname | None] = set()
        reached = {each for each in self._libraries if each not in members}
        while reached:
            asked |= {runtimes.soname(name) for library in reached for name in library.needed}
            asked.discard(None)
            reached = {each for each in members if _name_of(each) in asked}
            members -= reached
        return asked

    def _narrowed(self, builds: list[_Build]) -> Rivals:
        members = [each.library for each in builds]
        needed = [each for each in members if _name_of(each) in self._asked_for]
        if needed and all(self._namesakes[_name_of(each)] == 1 for each in needed):
            aside = Aside("not-needed", _distinct_name(needed[0], members))
            return Rivals(members, {library: aside for library in members if library not in needed}, needed=True)

        present = {runtime.name for runtime in self._installed}
        usable = [each for each in builds if each.runtime and each.runtime.keys() <= present]
        if not usable:
            tagged = self._tagged_releases(builds)
            return Rivals(members, {}, releases=tagged if len(tagged) == len(members) else {})
        wanted = ((build.library, *runtime) for build in builds for runtime in build.runtime.items())
        ruled_out = {library: Aside("no-runtime", file) for library, name, file in wanted if name not in present}
        # Of two installed runtimes, a process uses the one that its other libraries have loaded.
        in_use = [each for each in usable if each.runtime.keys() <= self._asked_for] or usable
        picked = self._for_installed_releases(in_use) or in_use
        aside = Aside("other-runtime", _distinct_name(picked[0].library, members))
        ruled_out |= {each.library: aside for each in usable if each not in picked}
        return Rivals(members, ruled_out)

    def _tagged_releases(self, builds: list[_Build]) -> dict[LibraryRecord, Version]:
        start = _shared_folder_length(members := [each.library for each in builds])
        return {one: own for one in members if (own := runtimes.tagged_release(one.location.path[start:], self._names))}

    def _for_installed_releases(self, builds: list[_Build]) -> list[_Build]:
        tagged = self._tagged_releases(builds)
        own = [tagged.get(one.library) or one.toolkit for one in builds]
        runtime = (one for one in self._installed if re.fullmatch(self._names.library, one.name.stem))
        releases = collected((one.name, one.release) for one in runtime)
        picked = {_for_release(release, own) for release in chain(*releases.values()) if release}
        # A runtime whose release is not known leaves every build for it in the running.
        unknown = {library for library, found in releases.items() if not any(found)}
        pairs = zip(builds, own, strict=True)
        return [build for build, release in pairs if not release or release in picked or unknown & build.runtime.keys()]


def _differ(builds: list[_Build]) -> bool:
    return len({build.marks for build in builds}) > 1


def _name_of(library: LibraryRecord) -> Soname | None:
    return runtimes.soname(library.location.name)


def _folders_of(builds: list[_Build]) -> frozenset[str]:
    return frozenset(each.library.location.path.removesuffix(each.library.location.name) for each in builds)
