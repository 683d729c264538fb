"""What becomes of each kernel on a GPU, between two builds."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct

from gpubin import registry
from gpubin.analysis.check.result import is_loss, overall
from gpubin.analysis.diff.baseline import Baseline, Record
from gpubin.analysis.diff.pairing import pair_names
from gpubin.analysis.diff.reach import UNNAMED, Builds, Reach, either, loadable, reach
from gpubin.inventory.names import stable_name
from gpubin.model import Loads
from gpubin.vendors.interface import Vendor

_NAMED = 3
_ABSENT: Builds = frozenset()
# CUB puts it in every file that includes its headers, and never launches it.
_FILLER = re.compile(r"(?:cub|CUB).*EmptyKernel")


class Move(NamedTuple):
    """One library on one GPU. A verdict is None where that side has no code of the GPU's vendor."""

    library: str
    old: Loads | None
    new: Loads | None
    lost: int
    kernels: tuple[str, ...]
    """The first few that stop loading."""


class _Fate(NamedTuple):
    old: Builds
    new: Builds
    arrived: Builds = _ABSENT
    """The targets that other libraries have gained for the kernel."""
    elsewhere: Builds = _ABSENT
    """All that other libraries have for it, if it has left this one."""
    is_filler: bool = False


class Family(Struct):
    """One library, or several that stand in for each other, in both builds."""

    names: list[str] = []
    old: dict[str, Builds] = {}
    new: dict[str, Builds] = {}
    remains: bool = False
    never_loaded: set[str] | None = None
    """GPUs on which a version 1 baseline says that nothing loaded. What seems to fit them there was relocatable."""
    stored_names: dict[str, str] = {}
    fates: dict[_Fate, list[str]] = {}


def _family_name(name: str, judged: set[str]) -> str:
    """Alternatives differ by a platform's version or by a target. Loose objects are judged by their folder."""
    index = registry.index()
    platforms = "|".join(re.escape(vendor.platform) for vendor in registry.VENDORS)
    pattern = rf"(?i)(?<![a-z])(?:{platforms}|cu)[-_]?v?\d+(?:[._]\d+)*|(?:{index.any_target})[0-9a-z]*"
    folder = posixpath.dirname(name)
    is_loose = name not in judged and (folder or ".") in judged
    return re.sub(pattern, "*", posixpath.join(folder, "*") if is_loose else name)


def families(old: Baseline[Record], new: Baseline[Record]) -> list[Family]:
    before, after = ({each.name: each for each in side.libraries} for side in (old, new))
    judged = {each.name for side in (old, new) for each in side.loading}
    said = {each.name: each.verdicts for each in old.loading}
    found: dict[str, Family] = {}
    for old_name, new_name in pair_names(list(before), list(after)):
        name = new_name or old_name or ""
        family = found.setdefault(_family_name(name, judged), Family())
        family.names.append(name)
        family.remains |= new_name is not None
        one, other = before.get(old_name or ""), after.get(new_name or "")
        for library, twin, kernels in (one, other, family.old), (other, one, family.new):
            if library:
                for kernel, builds in loadable(library, twin, judged=bool({old_name, new_name} & judged)).items():
                    kernels[kernel] = either([kernels[kernel], builds]) if kernel in kernels else builds
        if one and one.unlinked is None:
            failed = {target for target, verdict in said.get(one.name, {}).items() if verdict == "none"}
            family.never_loaded = failed if family.never_loaded is None else failed & family.never_loaded
        family.stored_names |= {stable_name(kernel): kernel for kernel, _ in (one.kernels if one else ())}
    _sort_by_fate(list(found.values()))
    return list(found.values())


def _sort_by_fate(everything: list[Family]) -> None:
    held: dict[str, set[Builds]] = {}
    gained: dict[str, set[Builds]] = {}
    for family in everything:
        for kernel, builds in family.new.items():
            if kernel != UNNAMED:
                held.setdefault(kernel, set()).add(builds)
                if builds != (had := family.old.get(kernel, _ABSENT)):
                    gained.setdefault(kernel, set()).add(_beyond(builds, had))
    for family in everything:
        for kernel in family.old | family.new:
            was, now = family.old.get(kernel, _ABSENT), family.new.get(kernel, _ABSENT)
            fate = _Fate(was, now)
            if was and was != now:
                arrived = either(gained.get(kernel, set()) - {_beyond(now, was)})
                elsewhere = _ABSENT if now else either(held.get(kernel, ()))
                fate = _Fate(was, now, arrived, elsewhere, bool(_FILLER.search(kernel)))
            family.fates.setdefault(fate, []).append(kernel)


def _beyond(builds: Builds, had: Builds) -> Builds:
    known = dict(had)
    return frozenset(each for each in builds if each[0] not in known)


def _stops(was: Reach, now: Reach) -> bool:
    # Two files may each have a private kernel of one name, and then the one does not stand in for the other.
    fewer = now.at_most < was.at_least and now.copies - now.at_most > was.copies - was.at_least
    return fewer or is_loss(was.verdict, now.verdict)


def _usable(found: Reach | None) -> bool:
    return found is not None and found.verdict != "none"


def _word(reaches: Iterable[Reach | None]) -> Loads | None:
    words: list[Loads] = [
        "partial" if 0 < each.at_most < each.copies else each.verdict for each in reaches if each is not None
    ]
    return overall(words) if words else None


def moves(everything: list[Family], vendor: Vendor, device: str, doubt: Loads) -> Iterator[Move]:
    def on_gpu(builds: Builds) -> Reach | None:
        return reach(builds, vendor, device, doubt)

    anything_left = any(_usable(on_gpu(fate.new)) for family in everything for fate in family.fates)
    for family in everything:
        stopped, removed, is_left = [], [], False
        for fate in family.fates:
            was, now, arrived = on_gpu(fate.old), on_gpu(fate.new), on_gpu(fate.arrived)
            is_left |= _usable(now) and not fate.is_filler
            if was is None or not _usable(was) or fate.old == fate.new:
                continue
            others = [each for each in (arrived, on_gpu(fate.elsewhere)) if each]
            if any(not is_loss(was.verdict, each.verdict) for each in others):
                is_left |= not fate.is_filler
            elif (now and _stops(was, now)) or (not now and arrived):
                stopped.append(fate)
            elif not now:
                removed.append(fate)
        # Taking a library away is a removal, but one that stays with nothing for the GPU has lost it.
        has_code = family.remains and any(fate.new for fate in family.fates)
        if not anything_left or (has_code and not is_left):
            stopped += removed
        own = [fate for fate in stopped if not fate.is_filler] or ([] if is_left or anything_left else stopped)
        kernels = [kernel for fate in own for kernel in family.fates[fate]]
        named = tuple(family.stored_names[kernel] for kernel in sorted(kernels)[:_NAMED] if kernel != UNNAMED)
        old = _word(on_gpu(fate.old) for fate in family.fates)
        new = _word(on_gpu(fate.new) for fate in family.fates)
        if kernels and device in (family.never_loaded or ()):
            old, kernels, named = new, [], ()
        if old or new:
            name = family.names[0] if len(family.names) == 1 else _shared_name(family.names)
            yield Move(name, old, new, len(kernels), named)


def _shared_name(names: list[str]) -> str:
    start = posixpath.commonprefix(names)
    return start + "*" + posixpath.commonprefix([name[len(start) :][::-1] for name in names])[::-1]
