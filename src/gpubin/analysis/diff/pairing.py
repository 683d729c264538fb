"""Finding the same library, and the same kernel, in two builds."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest

from gpubin.analysis.diff.baseline import Build, Library
from gpubin.inventory.names import stable_name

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


def pair_names(old: Sequence[str], new: Sequence[str]) -> list[tuple[str | None, str | None]]:
    """Pairs by name, then by name without versions, then by that without folders. Never on a guess between several."""
    if len(old) == len(new) == 1:
        return [(old[0], new[0])]
    pairs: list[tuple[str | None, str | None]] = []
    keys: list[Callable[[str], str]] = [str, _unversioned, lambda name: re.split("[/!]", _unversioned(name))[-1]]
    for key in keys:
        old_keys, new_keys = Counter(map(key, old)), Counter(map(key, new))
        unique = {key(name): name for name in new if old_keys[key(name)] == new_keys[key(name)] == 1}
        pairs += [(name, unique[key(name)]) for name in old if key(name) in unique]
        old, new = ([name for name in side if key(name) not in unique] for side in (old, new))
    return [*pairs, *((name, None) for name in old), *((None, name) for name in new)]


def _grouped(library: Library, targets: set[str]) -> dict[tuple[str, str], list[tuple[str, Build]]]:
    groups: dict[tuple[str, str], list[tuple[str, Build]]] = {}
    for name, builds in library.kernels:
        key = stable_name(name)
        for build in builds:
            if build.target in targets:
                groups.setdefault((build.target, key), []).append((name, build))
    return groups


def _weight(item: tuple[str, Build]) -> tuple[int, ...]:
    build = item[1]
    return tuple(each or 0 for each in (build.stack_bytes, build.spills, build.registers, build.code_bytes))


def pair_kernels(old: Library, new: Library) -> Iterator[tuple[str, Build | None, Build | None]]:
    """The kernels of the targets that both have. Where several share a name, equal ones pair first."""
    targets = {*old.targets, "unknown"} & {*new.targets, "unknown"}
    before, after = _grouped(old, targets), _grouped(new, targets)
    for key in before | after:
        olds, news = before.get(key, []), after.get(key, [])
        if len(olds) > 1 or len(news) > 1:
            equal = Counter(build for _, build in olds) & Counter(build for _, build in news)
            yield from ((key[1], build, build) for build in equal.elements())
            olds, news = (sorted(_less(side, equal.copy()), key=_weight, reverse=True) for side in (olds, news))
        for one, other in zip_longest(olds, news):
            yield (other or one)[0], one[1] if one else None, other[1] if other else None


def _less(items: list[tuple[str, Build]], taken: Counter[Build]) -> Iterator[tuple[str, Build]]:
    for item in items:
        taken[item[1]] -= 1
        if taken[item[1]] < 0:
            yield item
