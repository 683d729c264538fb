"""The report's table of kernels, stored by column."""

from collections.abc import Callable, Collection, Iterator

from msgspec import structs

from gpubin.fields import KERNEL_FIELDS, MIX_COUNTS, NUMBERS, ROW_FIELDS, WATCHED_FIELDS
from gpubin.inventory.names import readable_name
from gpubin.inventory.objects import CodeObject
from gpubin.inventory.payloads import occupancy_of
from gpubin.inventory.select import target_order
from gpubin.io.shortening import forks_of, joined, word_at
from gpubin.iterables import grouped
from gpubin.model import Kernel

KernelsByObject = list[tuple[str, str, CodeObject, list[Kernel]]]
"""For each code object: its file, its target's label, itself and its kernels."""

_LONGEST_NAME, _WORD_REACH = 2000, 48
_FIELDS = tuple(name for name in ROW_FIELDS if name != "is_kernel" and KERNEL_FIELDS[name].type in (int, bool))
_CURVE_BLOCKS = (*range(32, 256, 32), *range(256, 1025, 64))
# Occupancy depends on none of these, and without them most kernels share their curve with others.
_BESIDE_OCCUPANCY = dict.fromkeys(("code_bytes", "param_bytes", "constant_banks", "mix", "scalar_spills"))
_BESIDE_OCCUPANCY |= dict.fromkeys((*WATCHED_FIELDS["stack"], *WATCHED_FIELDS["spills"]))


def capped(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else name[:_LONGEST_NAME] + "…"


def _capped_apart(names: Collection[str]) -> dict[str, str]:
    """Names that differ only beyond the cap also keep the words at which they do."""
    short = {name: capped(name) for name in names}
    for alike in (own for own in grouped(short, capped).values() if own[1:]):
        for name, forks in forks_of(sorted(alike)):
            short[name] = joined(name, [(0, _LONGEST_NAME), *(word_at(name, fork, _WORD_REACH) for fork in forks)])
    return short


def columns(listed: KernelsByObject, template_of: Callable[[str], str], sets: dict[str, str]) -> dict[str, object]:
    """One list for each field. Text is stored once, in sorted tables, so that the page sorts by index alone."""
    kernels = [kernel for *_, own in listed for kernel in own]
    in_full = {name: readable_name(name) for name in {kernel.name for kernel in kernels}}
    short = _capped_apart(in_full.values())
    readable = {name: short[text] for name, text in in_full.items()}
    symbols = sorted(readable, key=lambda name: (readable[name].casefold(), name))
    files = sorted({library for library, *_, own in listed if own})
    targets = sorted({target for _, target, _, own in listed if own}, key=lambda label: (target_order(label), label))
    templates = sorted(set(map(template_of, symbols)))
    symbol_at, library_at, target_at, template_at = (
        {text: index for index, text in enumerate(table)} for table in (symbols, files, targets, templates)
    )
    curves: list[object] = []
    curve_of_row = list(_curve_places(listed, curves))
    return {
        "names": [readable[name] for name in symbols],
        "symbols": [capped(name) for name in symbols],
        "libraries": files,
        "tile_of_library": [capped(sets.get(name, name)) for name in files],
        "targets": targets,
        "templates": [capped(name) for name in templates],
        "template_of_name": [template_at[template_of(name)] for name in symbols],
        "curves": curves,
        "columns": {
            "name": [symbol_at[kernel.name] for kernel in kernels],
            "library": [library_at[library] for library, *_, own in listed for _ in own],
            "target": [target_at[target] for _, target, _, own in listed for _ in own],
            "curve": curve_of_row,
            **{field: [getattr(kernel, field) for kernel in kernels] for field in _FIELDS},
            **{field: list(map(NUMBERS[field], kernels)) for field in MIX_COUNTS},
        },
    }


def _curve_places(listed: KernelsByObject, curves: list[object]) -> Iterator[int | None]:
    """Adds each distinct curve to `curves`, and yields every kernel's place there."""
    places: dict[tuple[str | None, Kernel], int] = {}
    for _, _, found, own in listed:
        for kernel in own:
            if kernel.occupancy is None:
                yield None
                continue
            key = found.target, structs.replace(kernel, name="", **_BESIDE_OCCUPANCY)
            if key not in places:
                places[key] = len(curves)
                curves.append(_curve(kernel, found))
            yield places[key]


def _curve(kernel: Kernel, found: CodeObject) -> dict[str, object] | None:
    """Occupancy in percent: at the kernel's own block size, and at each size that it can be launched with."""
    if (own := occupancy_of(kernel, found.target)) is None:
        return None
    others = () if kernel.required_threads else _CURVE_BLOCKS
    blocks = sorted({own.block, *(size for size in others if size <= (kernel.max_threads or size))})
    fits = filter(None, (occupancy_of(kernel, found.target, block) for block in blocks))
    return {
        "percent": round(100 * own.fraction, 1),
        "block": own.block,
        "assumed": own.block_assumed,
        "limited_by": own.limited_by,
        "hint": own.hint,
        "points": [(fit.block, round(100 * fit.fraction, 1)) for fit in fits],
    }
