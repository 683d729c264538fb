"""About how large some files are as a download, from a sample whose cost does not grow with them."""

from collections.abc import Iterable

from gpubin.analysis.size.download import deflated_size
from gpubin.inventory.parts import Part
from gpubin.parallel.threads import ordered_map

_SAMPLES = 1024


def estimate(files: Iterable[Part], jobs: int) -> int:
    """Samples lie at even steps through all the files, so a small file stands for those that were stepped over."""
    roots = list(files)
    exact = sum(part.size for part in roots if part.archive and part.archive.is_package)
    spans = [part.span for part in roots if part.span and not (part.archive and part.archive.is_package)]
    step = sum(span.size for span in spans) // _SAMPLES + 1
    chosen, passed = [], 0
    for span in spans:
        if span.size >= step:
            chosen.append((span, span.size))
        elif (passed := passed + span.size) >= step:
            chosen.append((span, step))
            passed -= step

    def share(index: int) -> int:
        span, weight = chosen[index]
        return deflated_size(span, [(0, span.size)], max(weight // step, 2)) * weight // span.size

    return exact + sum(ordered_map(share, range(len(chosen)), jobs, lambda index: chosen[index][1]))
