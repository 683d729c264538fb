"""Which GPUs a change loses. `diff` asks this of two builds, and `prune` of its input and its result."""

import posixpath
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence, Set
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from msgspec import Struct

from gpubin import registry
from gpubin.iterables import grouped
from gpubin.loading.gpus import vendor_of
from gpubin.loading.holdings import UNNAMED, Census, Code, Copies, Holding, Shape, link_inputs, links_again, preferred
from gpubin.loading.select import RANKS, is_loss, loads, overall
from gpubin.model import Gpu, Loads
from gpubin.vendors.interface import Vendor

Builds: TypeAlias = frozenset[Copies]
"""One kernel in several files, of which one is used. Shapes with a count of 0 are what a driver may link again."""
_ABSENT: Builds = frozenset()
# CUB puts it in every file that includes its headers, and never launches it.
_FILLER = re.compile(r"(?:cub|CUB).*EmptyKernel")


class Blur(NamedTuple):
    """What a side does not record. It is then left out of the other side too."""

    containers: bool = False
    """Which images share a container, and all else but their targets."""
    unlinked: bool = False
    """Which code is relocatable."""
    ruled_out: Set[str] = frozenset()
    """GPU targets on which code that the target alone leaves in doubt is known not to load."""


class Move(NamedTuple):
    """One library on one GPU. A verdict is None where that side has no code of the GPU's vendor."""

    names: tuple[str, ...]
    """Of the files that count as one library."""
    old: Loads | None
    new: Loads | None
    lost: Sequence[str]
    """The kernels that stop loading."""
    may_be_lost: bool
    compiled: Sequence[str] = ()
    """The kernels that must now be compiled at first use, where there was machine code."""


class _Fate(NamedTuple):
    old: Builds
    new: Builds
    arrived: Builds = _ABSENT
    """The images that other libraries have gained for the kernel."""
    elsewhere: Builds = _ABSENT
    """All that other libraries have for it, if it has left this one."""
    is_filler: bool = False


class _Side(Struct):
    kernels: dict[str, Builds] = {}
    containers: Census = ()
    exists: bool = False


class _Family(Struct, eq=False):
    """One library, or several that stand in for each other, in both builds."""

    old: _Side
    new: _Side
    names: list[str] = []
    fates: dict[_Fate, list[str]] = {}

    def likeness(self) -> Hashable:
        return frozenset(self.fates), self.old.containers, self.new.containers


class _Effect(NamedTuple):
    old: Loads | None
    new: Loads | None
    stopped: list[_Fate]
    was_pruned: bool
    may_be_lost: bool
    compiled: list[_Fate]


class _Whole(NamedTuple):
    """What all the libraries together say of one GPU."""

    anything_left: bool
    was_native: bool
    vanished: int
    """How well the libraries that are gone served it."""


class _Reach(NamedTuple):
    """One kernel on one GPU. Where containers are not recorded, the number of copies that load is a range."""

    verdict: Loads
    at_least: int
    at_most: int
    copies: int
    has_failing_copy: bool


def moves(
    pairs: Iterable[tuple[Holding | None, Holding | None]], gpus: Iterable[Gpu], blur: Blur
) -> Iterator[tuple[Gpu, list[Move]]]:
    families = _families(pairs, blur)
    _sort_by_fate(families)
    # Packages have thousands of files to which the same happens, and one is judged for the rest.
    alike = list(grouped(families, _Family.likeness).values())
    fates = {fate for first, *_ in alike for fate in first.fates}
    shapes = {shape for fate in fates for copies in fate.old | fate.new for shape, _ in copies}
    shapes |= {had for first, *_ in alike for had, _, _ in first.old.containers + first.new.containers}
    targets = list({code.target for shape in shapes for code in shape})
    vanished = tuple({one for family in families if not family.new.exists for one in family.old.containers})
    for gpu in gpus:
        vendor, cases = vendor_of(gpu), []
        for setting in vendor.settings(gpu.target, targets):
            device = _Device(vendor, setting, "none" if gpu.target in blur.ruled_out else "unknown", blur.containers)
            had = {reach.verdict for fate in fates if (reach := _reach(fate.old, device))}
            anything_left = any(_usable(_reach(fate.new, device)) for fate in fates)
            whole = _Whole(anything_left, "native" in had and "jit" not in had, _chances(vanished, device)[0])
            cases.append([_judged(own[0], device, whole) for own in alike])
        found = {}
        effects = map(_under_any_setting, *cases)
        for own, (old, new, stopped, was_pruned, may_be_lost, compiled) in zip(alike, effects, strict=True):
            for family in own if old or new or was_pruned else ():
                lost = [kernel for fate in stopped for kernel in family.fates[fate]] or [UNNAMED] * was_pruned
                slower = [kernel for fate in compiled for kernel in family.fates[fate]]
                found[family] = Move(tuple(family.names), old, new, lost, may_be_lost, slower)
        yield gpu, [found[family] for family in families if family in found]


def _families(pairs: Iterable[tuple[Holding | None, Holding | None]], blur: Blur) -> list[_Family]:
    found: dict[str, _Family] = {}
    for pair in pairs:
        present = [holding for holding in pair if holding]
        name = present[-1].name
        # Whoever opens a file that has lost all its code gets nothing from its alternatives.
        is_emptied = len(present) == 2 and present[0].kernels and not (present[1].kernels or present[1].unlinked)
        key = name if is_emptied and not present[0].is_loose else _family_name(name, present)
        family = found.setdefault(key, _Family(_Side(), _Side()))
        family.names.append(name)
        loaded = {kernel for holding in present for kernel in holding.kernels}
        for holding, side in zip(pair, (family.old, family.new), strict=True):
            if holding and (blur.containers or not holding.is_unused):
                side.exists = True
                side.containers += () if blur.containers else holding.containers
                inputs = tuple((shape, 0) for shape in link_inputs(holding, has_containers=not blur.containers))
                kernels = dict(holding.kernels)
                kernels |= {kernel: kernels[kernel] + inputs for kernel in kernels.keys() & holding.unlinked.keys()}
                for kernel, copies in holding.unlinked.items():
                    # Version 2 did not mark the relocatable code that lies outside any section.
                    may_be_unmarked = blur.containers and kernel in loaded and kernel not in holding.kernels
                    # Where there is nothing but relocatable code, it is what will load once it is linked.
                    if not loaded or blur.unlinked or may_be_unmarked:
                        kernels[kernel] = kernels.get(kernel, ()) + copies
                for kernel, copies in kernels.items():
                    side.kernels[kernel] = side.kernels.get(kernel, _ABSENT) | {copies}
    return list(found.values())


def _family_name(name: str, sides: Iterable[Holding]) -> str:
    """Alternatives differ by a platform's version or by a target. Loose objects are judged by their folder."""
    platforms = "|".join(re.escape(vendor.platform) for vendor in registry.VENDORS)
    pattern = rf"(?i)(?<![a-z])(?:{platforms}|cu)[-_]?v?\d+(?:[._]\d+)*|(?:{registry.index().any_target})[0-9a-z]*"
    is_loose = any(side.is_loose for side in sides)
    return re.sub(pattern, "*", posixpath.join(posixpath.dirname(name), "*") if is_loose else name)


def _sort_by_fate(families: list[_Family]) -> None:
    held: dict[str, Builds] = {}
    gained: dict[str, Builds] = {}
    for family in families:
        for kernel, builds in family.new.kernels.items():
            if kernel != UNNAMED:
                held[kernel] = held[kernel] | builds if kernel in held else builds
                if beyond := _beyond(builds, family.old.kernels.get(kernel, _ABSENT)):
                    gained[kernel] = gained.get(kernel, _ABSENT) | beyond
    for family in families:
        for kernel in family.old.kernels | family.new.kernels:
            was, now = family.old.kernels.get(kernel, _ABSENT), family.new.kernels.get(kernel, _ABSENT)
            fate = _Fate(was, now)
            if was and was != now:
                arrived = gained.get(kernel, _ABSENT) - _beyond(now, was)
                elsewhere = _ABSENT if now else held.get(kernel, _ABSENT)
                fate = _Fate(was, now, arrived, elsewhere, bool(_FILLER.search(kernel)))
            family.fates.setdefault(fate, []).append(kernel)


@lru_cache(maxsize=1 << 12)
def _beyond(builds: Builds, had: Builds) -> Builds:
    known = {code.target for copies in had for shape, _ in copies for code in shape if not code.lacks}

    def new_in(copies: Copies) -> Copies:
        shapes = ((tuple(one for one in shape if not (one.lacks or one.target in known)), n) for shape, n in copies)
        return tuple((shape, count) for shape, count in shapes if shape)

    return frozenset(filter(None, map(new_in, builds)))


class _Device(NamedTuple):
    vendor: Vendor
    target: str
    doubt: Loads
    """The verdict where the rules do not say."""
    by_target: bool


@lru_cache(maxsize=1 << 14)
def _best(shape: Shape, device: _Device) -> Loads | None:
    """What becomes of a kernel in one container. None if that has no code of the GPU's vendor."""
    if device.by_target:
        shape = tuple(Code(code.kind, code.target) for code in shape if not code.lacks)
    found = preferred(shape, device.vendor, device.target)
    for code, first in found[:1]:
        if first.fit.runs:
            return "none" if code.lacks else "jit" if first.image.role == "jit" else "native"
    may_run = any(candidate.fit.runs is None and not code.lacks for code, candidate in found)
    return None if not found else device.doubt if may_run else "none"


@lru_cache(maxsize=1 << 14)
def _reach(builds: Builds, device: _Device) -> _Reach | None:
    """Of the file that serves the GPU best. None if the kernel has no code of its vendor."""
    found = []
    for held in builds:
        copies, inputs = [pair for pair in held if pair[1]], tuple(shape for shape, count in held if not count)
        own = [(verdict, count) for shape, count in copies if (verdict := _best(shape, device))]
        if not own:
            continue
        best = max((verdict for verdict, _ in own), key=RANKS.__getitem__)
        loading, total = sum(count for verdict, count in own if verdict != "none"), sum(count for _, count in own)
        reach = _Reach(best, loading, loading, total, loading < total)
        if best == "none" and inputs and links_again(inputs, device.vendor, device.target):
            reach = _Reach("jit", total, total, total, False)
        elif device.by_target:
            counts = Counter[Code]()
            for shape, count in copies:
                counts.update({Code(code.kind, code.target): count for code in shape if _best((code,), device)})
            fitting = [count for code, count in counts.items() if _best((code,), device) != "none"]
            # Only equal counts suggest containers that were all built alike.
            at_least = max(fitting, default=0) if len(set(counts.values())) == 1 else min(len(fitting), 1)
            reach = reach._replace(at_least=at_least, at_most=sum(fitting), copies=max(counts.values()))
        found.append(reach)
    return max(found, key=lambda one: (RANKS[one.verdict], one.at_most - one.copies, one), default=None)


def _usable(reach: _Reach | None) -> bool:
    return reach is not None and reach.verdict != "none"


def _stops(was: _Reach, now: _Reach) -> bool:
    # Two files may each have a private kernel of one name, and then the one does not stand in for the other.
    fewer = now.at_most < was.at_least and now.copies - now.at_most > was.copies - was.at_least
    return fewer or is_loss(was.verdict, now.verdict)


def _word(reaches: Iterable[_Reach | None]) -> Loads | None:
    words: list[Loads] = ["partial" if 0 < one.at_most < one.copies else one.verdict for one in reaches if one]
    return overall(words) if words else None


def _is_now_compiled(was: _Reach | None, candidates: Iterable[_Reach | None], whole: _Whole) -> bool:
    """A new kernel counts too, if the GPU never had to compile before."""
    verdicts = {reach.verdict for reach in candidates if reach}
    return (was.verdict == "native" if was else whole.was_native) and "jit" in verdicts and "native" not in verdicts


def _judged(family: _Family, device: _Device, whole: _Whole) -> _Effect:
    stopped, removed, shared, compiled, is_left, may_be_lost = [], [], [], [], False, False
    for fate in family.fates:
        was, now, arrived, elsewhere = (_reach(builds, device) for builds in fate[:4])
        is_left |= _usable(now) and not fate.is_filler
        if not fate.is_filler and _is_now_compiled(was, (now, arrived), whole):
            compiled.append(fate)
        if was is None or not _usable(was) or fate.old == fate.new:
            continue
        if arrived and not is_loss(was.verdict, arrived.verdict):
            is_left |= not fate.is_filler
        elif elsewhere and not is_loss(was.verdict, elsewhere.verdict):
            # Another library had it all along, as with a template from a header, so it has not moved.
            shared.append(fate)
        elif (now and _stops(was, now)) or (not now and arrived):
            stopped.append(fate)
        elif not now:
            removed.append(fate)
        elif device.by_target and now.at_most < was.at_most and not fate.is_filler:
            # An image for the GPU went, and it may have been the only one of its container.
            may_be_lost |= now.has_failing_copy
    # Taking a library away is a removal, but one that stays with nothing for the GPU has lost it.
    if not whole.anything_left or (family.new.exists and not is_left):
        stopped += removed + shared
    stopped = [fate for fate in stopped if not fate.is_filler] or ([] if is_left or whole.anything_left else stopped)

    # Pruning may also have taken the GPU from a container that has no kernel to show for it.
    (before, taken_before), (after, taken) = (_chances(side.containers, device) for side in (family.old, family.new))
    was_pruned = taken > taken_before and after < before + whole.vanished
    old = _word(_reach(fate.old, device) for fate in family.fates)
    new = _word(_reach(fate.new, device) for fate in family.fates)
    new = "partial" if (stopped or was_pruned) and new and loads(new) else new
    return _Effect(old, new, stopped, was_pruned, may_be_lost, compiled)


@lru_cache(maxsize=1 << 12)
def _chances(containers: Census, device: _Device) -> tuple[int, int]:
    """How well the containers serve the GPU, and how much better they did as they were built."""

    def chance(shape: Shape) -> int:
        return min(RANKS[_best(shape, device) or "none"], RANKS["jit"])

    now = sum(count * chance(has) for _, has, count in containers)
    return now, sum(count * max(chance(had) - chance(has), 0) for had, has, count in containers)


def _under_any_setting(*cases: _Effect) -> _Effect:
    def word(words: set[Loads | None]) -> Loads | None:
        return words.pop() if len(words) == 1 else "jit" if words == {"native", "jit"} else "unknown"

    worst = max(cases, key=lambda case: (len(case.stopped), case.was_pruned, case.may_be_lost))
    worst = worst._replace(compiled=max((case.compiled for case in cases), key=len))
    return worst._replace(old=word({case.old for case in cases}), new=word({case.new for case in cases}))
