"""Sizes and counts as people write them."""

import itertools
import operator
import re
from collections.abc import Iterable, Sequence

from gpubin.errors import UsageError

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(written: str) -> int:
    """`400MiB` counts in 1,024s; `400MB` and `400M` count in thousands."""
    match = _SIZE.fullmatch(written.strip())
    if match is None:
        raise UsageError(f"{written!r} is not a size; write it like 400MiB, 1.5GB or 4096")
    scale: int = (1024 if match[3] else 1000) ** (" kmgt".index(match[2].lower()) if match[2] else 0)
    return round(float(match[1]) * scale) if "." in match[1] else int(match[1]) * scale


def format_size(size: int) -> str:
    if abs(size) < 1000:
        return f"{size} B"
    scaled = float(size)
    for unit in ("kB", "MB", "GB", "TB"):  # noqa: B007 - the unit that the loop stops at is the result
        scaled /= 1000
        if abs(scaled) < 999.95:
            break
    return f"{scaled:,.{2 if unit in ('GB', 'TB') else 1}f} {unit}"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or re.sub(r'(?<=r)y$', 'ie', noun) + 's'}"


def listed(names: Iterable[object], most: int = 8) -> str:
    """The first few different names, and how many more there are."""
    unique = list(dict.fromkeys(map(str, names)))
    return ", ".join(unique[:most]) + (f" and {len(unique) - most:,} more" if len(unique) > most else "")


def apportion(total: int, weights: Sequence[int]) -> list[int]:
    """Whole shares in proportion to the weights, which add up to `total`. With no weight at all, the last takes it."""
    whole = sum(weights)
    if not whole:
        return [0] * (len(weights) - 1) + [total] if weights else []
    marks = [total * running // whole for running in itertools.accumulate(weights, initial=0)]
    return list(map(operator.sub, marks[1:], marks))
