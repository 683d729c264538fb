"""How kernels' instructions differ between two builds."""

import difflib
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple, TypeAlias

from gpubin.analysis.diff.pairing import pair_names
from gpubin.analysis.kernel.selection import selected
from gpubin.analysis.kernel.show import disassemble
from gpubin.analysis.snapshot import file
from gpubin.errors import UsageError
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.names import name_matcher, stable_name
from gpubin.inventory.objects import CodeObject
from gpubin.inventory.select import Patterns, target_order
from gpubin.iterables import collected
from gpubin.loading.holdings import namer
from gpubin.loading.names import split_names
from gpubin.model import Detail, Kernel

# By library, then by target or GPU and by name, then by the hash of the code, under which copies fold.
_Builds: TypeAlias = dict[str | None, tuple[CodeObject, Kernel]]
_Libraries: TypeAlias = dict[str, dict[tuple[str | None, str], _Builds]]


class AsmDiff(NamedTuple):
    library: str
    name: str
    targets: tuple[str | None, str | None]
    """Old and new. They differ only where a GPU now loads another."""
    lines: list[str] | None
    """The hunks of a unified diff, which count instructions. None if a side could not be disassembled."""


def refuse_snapshot(inventory: Inventory) -> None:
    for given in inventory.inputs:
        if isinstance(given, str) and file.load(given, inventory.limits):
            raise UsageError(f"{given} is a snapshot, which holds no instructions; --asm needs the build itself")


def asm_diffs(
    old: Inventory, new: Inventory, name: Patterns, target: Patterns = None, gpu: Patterns = None
) -> Iterator[AsmDiff]:
    """One for each matching kernel that both sides have for a target, or load on a GPU, with different bytes."""
    before, after = (_libraries(side, name, target, gpu) for side in (old, new))
    for old_name, new_name in pair_names(list(before), list(after)):
        if old_name is None or new_name is None:
            continue
        olds, news = before[old_name], after[new_name]
        shown: set[tuple[CodeObject, CodeObject, str]] = set()
        for key in sorted(olds.keys() & news.keys(), key=lambda key: (key[1], target_order(key[0]))):
            for one, other in _changed(olds[key], news[key]):
                # Several GPUs may load the same code.
                if (pair := (one[0], other[0], key[1])) in shown:
                    continue
                shown.add(pair)
                was, now = _text(old, *one), _text(new, *other)
                hunks = None if was is None or now is None else list(difflib.unified_diff(was, now, lineterm=""))[2:]
                yield AsmDiff(new_name, other[1].name, (one[0].target, other[0].target), hunks)


def _libraries(inventory: Inventory, name: Patterns, target: Patterns, gpu: Patterns) -> _Libraries:
    globs = [name] if isinstance(name, str) else list(name or ["*"])
    matches_glob, pasted = name_matcher(globs), set(map(stable_name, globs))

    def matches(stored: str) -> bool:
        """A name that was pasted from one build has that build's hashes in it."""
        return matches_glob(stored) or stable_name(stored) in pasted

    name_of = namer(inventory)
    # Libraries without the kernel count too, or two unrelated ones would pair as the only ones on each side.
    libraries: _Libraries = {name_of(code.location): {} for code in inventory.objects()}
    each: Sequence[str | None] = split_names(gpu) or [None]
    places = collected(
        (found, own or found.target) for own in each for found in selected(inventory, target=target, gpu=own)
    )
    named = inventory.contents(sorted(places, key=lambda found: found.id), Detail(resources=False))
    holders = [found for found, contents in named if any(matches(kernel.name) for kernel in contents.kernels)]
    for found, contents in inventory.contents(holders, Detail(code_hash=True)):
        library = libraries[name_of(found.location)]
        for kernel, place in product(contents.kernels, places[found]):
            if matches(kernel.name):
                builds = library.setdefault((place, stable_name(kernel.name)), {})
                builds.setdefault(kernel.code_hash, (found, kernel))
    return libraries


def _changed(olds: _Builds, news: _Builds) -> Iterator[tuple[tuple[CodeObject, Kernel], tuple[CodeObject, Kernel]]]:
    """Equal code pairs first, and the rest in file order. Code with no hash may differ."""
    gone = [build for digest, build in olds.items() if digest is None or digest not in news]
    come = [build for digest, build in news.items() if digest is None or digest not in olds]
    # When only some copies changed, they are compared with one that did not.
    for index in range(max(len(gone), len(come))):
        one, other = gone or list(olds.values()), come or list(news.values())
        yield one[min(index, len(one) - 1)], other[min(index, len(other) - 1)]


def _text(inventory: Inventory, found: CodeObject, kernel: Kernel) -> list[str] | None:
    [(_, listing)] = inventory.map([found], partial(disassemble, kernel))
    return None if listing is None else listing.comparable
