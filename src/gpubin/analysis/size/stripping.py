"""How much of the host's part of a library is debug data and symbol tables, which `strip` would remove."""

from collections.abc import Iterable

from gpubin.analysis.size.download import Range
from gpubin.inventory.objects import Part


def strippable(part: Part) -> tuple[list[Range], list[Range]]:
    """The ranges of debug data and of symbol tables. They overlap neither one another nor any GPU code."""
    taken: list[Range] = []
    if part.span is not None:
        owned = [*part.gpu_sections, *(container.span for container in part.containers)]
        owned += [entry.stream.span for container in part.containers for entry in container.entries]
        taken = [(span.start - part.span.start, span.size) for span in owned]
    debug = _outside(part.strippable.debug, taken, part.size)
    return debug, _outside(part.strippable.symbols, taken + debug, part.size)


def _outside(ranges: Iterable[Range], taken: list[Range], limit: int) -> list[Range]:
    """The bytes of `ranges`, each once, that lie before `limit` and in none of `taken`."""
    edges = [(start + size * end, 1 - 2 * end, 0) for start, size in ranges for end in (0, 1)]
    if not edges:
        return []
    edges += [(start + size * end, 0, 1 - 2 * end) for start, size in taken for end in (0, 1)]
    found, previous, inside, covered = [], 0, 0, 0
    for at, opens, covers in sorted(edges):
        if inside > 0 and not covered and min(at, limit) > previous:
            found.append((previous, min(at, limit) - previous))
        previous, inside, covered = at, inside + opens, covered + covers
    return found
