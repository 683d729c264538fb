"""Finding the same package, library and kernel in two builds."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import product, zip_longest

from gpubin.analysis.snapshot.file import Record, Snapshot, StoredLibrary
from gpubin.fields import WATCHED_FIELDS
from gpubin.inventory.names import stable_name
from gpubin.iterables import grouped
from gpubin.packages.pip import wheel_fields

_OTHER_VERSION = re.compile(r"[-_]v?\d+(?:\.\d+)+\w*(?:-\d+(?=_))?|h[0-9a-f]{7}_\d+")
_COMMIT_OR_DATE = re.compile(r"(?<=[+.])(?:(?:g|git)?[0-9a-f]{6,}|git|dirty)(?:\.|$)")
_PLATFORM_LEVEL = re.compile(r"(?<=linux)(?:_\d+_\d+|\d+)|(?<=macosx)_\d+_\d+")


def _identity(name: str, local: Callable[[str], str], *, any_level: bool) -> str:
    """A package's name without what changes from one release to the next."""
    folder, _, file_name = name.rpartition("/")
    wheel = wheel_fields(file_name)
    if wheel is None:
        return _OTHER_VERSION.sub("", name)
    project, version, tags = wheel
    spelled = {_PLATFORM_LEVEL.sub("", str(tag)) if any_level else str(tag) for tag in tags}
    return f"{folder.lower()}/{project}+{local('+' + (version.local or '')).strip('+.')} {sorted(spelled)}"


def _without_commit(local: str) -> str:
    return _COMMIT_OR_DATE.sub("", local)


# The strictest first. A local version such as +cu124 tells two wheels of one release apart.
PACKAGE_KEYS: list[Callable[[str], str]] = [
    str,
    lambda name: _identity(name, _without_commit, any_level=False),
    lambda name: _identity(name, _without_commit, any_level=True),
    lambda name: _identity(name, lambda local: " ".join(re.findall(r"(?:cu|cuda|rocm)\d+", local)), any_level=True),
    lambda name: _identity(name, lambda _: "", any_level=True),
]


Pairs = list[tuple[str | None, str | None]]
_VERSIONS = re.compile(
    r"""
      [-.][0-9a-f]{8}(?:[0-9a-f]{24})?(?=[-.])    # auditwheel's or delvewheel's hash
    | (?<=\.so)(?:\.\w+)+$                        # libfoo.so.1.2
    | -\d[^/!]*(?=\.(?:whl|data)\b)               # a wheel, or its data folder
    | [-_.]v?\d+(?:\.\d+)*(?=[./]|$)              # libfoo-1.2.so, foo64_12.dll
    | \.(?:cpython-\d+\w*|cp\d+\w*)-[\w-]+|\.abi3 # an extension module's tag
    """,
    re.VERBOSE,
)
_TARGET = re.compile(r"(sm|compute)_(?=\d)")


def _unversioned(name: str) -> str:
    # The number in `k.sm_90.cubin` is not a version.
    return _VERSIONS.sub("", _TARGET.sub(r"\1", name))


def _bare(name: str) -> str:
    return re.split("[/!]", _unversioned(name))[-1]


def _within_package(package_key: Callable[[str], str], member_key: Callable[[str], str], name: str) -> str:
    package, mark, member = name.partition("!")
    return f"{package_key(package)}!{member_key(member)}" if mark else name


def pair_names(old: Sequence[str], new: Sequence[str]) -> Pairs:
    return [(old[0], new[0])] if len(old) == len(new) == 1 else pair_libraries(old, new)


def pair_libraries(old: Sequence[str], new: Sequence[str], *, in_any_folder: bool = True) -> Pairs:
    """Pairs by name, then by name without versions, then by that without folders. Never on a guess between several.

    Each package's counterpart is tried first, since the wheels of one release all hold the same names.
    """
    # Every pass sees the same few packages, and the names that are still unpaired.
    package_keys = [cache(key) for key in PACKAGE_KEYS]
    loose_keys: list[Callable[[str], str]] = [cache(_unversioned), *[cache(_bare)] * in_any_folder]
    within = [partial(_within_package, *each) for each in product(package_keys, [str, *loose_keys])]
    return pair_by([*within, *loose_keys], old, new)


def emptied(old: Snapshot, new: Snapshot) -> list[str]:
    """The files that are still there, and no longer have any GPU code."""
    pairs = pair_libraries(*([library.name for library in side.libraries] for side in (old, new)))
    unpaired = {one for one, other in pairs if one and not other}
    # Many packages have a `_C.so`, so a file's name alone says nothing here.
    pairs = pair_libraries([*sorted(unpaired), *old.host_only], new.host_only, in_any_folder=False) if unpaired else []
    return [other for one, other in pairs if other and one in unpaired]


def pair_by(keys: Sequence[Callable[[str], str]], old: Sequence[str], new: Sequence[str]) -> Pairs:
    """Each key in turn pairs those that are left, where it is unique on both sides."""
    pairs: Pairs = []
    for key in keys:
        key_of = {name: key(name) for name in (*old, *new)}
        old_keys, new_keys = (Counter(key_of[name] for name in side) for side in (old, new))
        unique = {key_of[name]: name for name in new if old_keys[key_of[name]] == new_keys[key_of[name]] == 1}
        pairs += [(name, unique[key_of[name]]) for name in old if key_of[name] in unique]
        old, new = ([name for name in side if key_of[name] not in unique] for side in (old, new))
    return [*pairs, *((name, None) for name in old), *((None, name) for name in new)]


def _grouped(library: StoredLibrary[Record], places: dict[str, str]) -> dict[tuple[str, str], list[tuple[str, Record]]]:
    builds = ((name, build) for name, own, _ in library.kernels for build in own if build[0] in places)
    return grouped(builds, lambda pair: (places[pair[1][0]], stable_name(pair[0])))


def pair_kernels(
    old: StoredLibrary[Record], new: StoredLibrary[Record], fields: Sequence[str], *, across_targets: bool = False
) -> Iterator[tuple[str, Record | None, Record | None]]:
    """The kernels of the targets that both have. Where several share a name, equal ones pair first."""
    shared = {target: target for target in {*old.targets, "unknown"} & {*new.targets, "unknown"}}
    places = dict.fromkeys(old.targets + new.targets, "") if across_targets else shared
    before, after = _grouped(old, places), _grouped(new, places)
    watched = [1 + fields.index(name) for names in WATCHED_FIELDS.values() for name in names if name in fields]

    def weight(item: tuple[str, Record]) -> tuple[int, ...]:
        return tuple(item[1][place] or 0 for place in watched)

    for key in before | after:
        olds, news = before.get(key, []), after.get(key, [])
        if len(olds) > 1 or len(news) > 1:
            equal = Counter(build for _, build in olds) & Counter(build for _, build in news)
            yield from ((key[1], build, build) for build in equal.elements())
            olds, news = (sorted(_less(side, equal.copy()), key=weight, reverse=True) for side in (olds, news))
        for one, other in zip_longest(olds, news):
            yield (other or one)[0], one[1] if one else None, other[1] if other else None


def _less(items: list[tuple[str, Record]], taken: Counter[Record]) -> Iterator[tuple[str, Record]]:
    for item in items:
        taken[item[1]] -= 1
        if taken[item[1]] < 0:
            yield item
