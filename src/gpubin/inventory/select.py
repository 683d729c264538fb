"""Filters on what the headers declare, which apply before anything is decoded."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from functools import lru_cache

from gpubin import registry
from gpubin.errors import UsageError
from gpubin.inventory.objects import CodeObject
from gpubin.vendors.interface import Image

Patterns = str | Iterable[str] | None


def split_list(value: Patterns) -> list[str]:
    """The items of a comma-separated string, or of several."""
    pieces = [value] if isinstance(value, str) else value or ()
    return [item.strip() for piece in pieces for item in piece.split(",") if item.strip()]


def glob_matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    expression = re.compile("|".join(fnmatch.translate(pattern) for pattern in patterns) or "(?!)")
    return lambda candidate: expression.match(candidate) is not None


def target_matcher(patterns: Patterns) -> Callable[[str | None], bool]:
    """A pattern matches a whole target, or an AMD target with any features that the pattern leaves out."""
    wanted = []
    for pattern in split_list(patterns):
        processor, *features = pattern.lower().split(":")
        wanted.append((glob_matcher([pattern.lower()]), glob_matcher([processor]), set(features)))

    def matches(target: str | None) -> bool:
        if target is None:
            return False
        processor, *features = target.split(":")
        return any(whole(target) or (base(processor) and stated <= set(features)) for whole, base, stated in wanted)

    return matches


def selector(target: Patterns = None, kind: Patterns = None) -> Callable[[CodeObject], bool]:
    kinds, targets = set(split_list(kind)), split_list(target)
    known = registry.index().kinds
    if unknown := sorted(kinds - set(known)):
        raise UsageError(f"unknown kind {unknown[0]!r}; the kinds are {', '.join(known)}")
    matches = target_matcher(targets)
    return lambda found: (not kinds or found.kind in kinds) and (not targets or matches(found.target))


def targets_of(found: Iterable[CodeObject | Image]) -> tuple[str, ...]:
    return _ordered(registry.index(), frozenset([each.target for each in found if each.target]))


@lru_cache(maxsize=1024)
def _ordered(_: registry.Index, targets: frozenset[str]) -> tuple[str, ...]:
    return tuple(sorted(targets, key=target_order))


def target_order(target: str | None) -> tuple[object, ...]:
    """Vendor by vendor, each in its own order. Targets of no known vendor come last."""
    vendor = registry.index().vendor_of(target)
    if target is None or vendor is None:
        return len(registry.VENDORS), target or "~"
    return registry.VENDORS.index(vendor), *vendor.target_order(target)
