"""A part with only the kept objects, as pieces: from containers up through host files to archives."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpubin.archives import ar
from gpubin.hosts import pe
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import CodeObject, entry_of
from gpubin.inventory.parts import Container, Part
from gpubin.io import pieces as piecework
from gpubin.io.pieces import Edit, Piece
from gpubin.io.source import Shelf
from gpubin.io.span import Span
from gpubin.io.threads import ordered_map
from gpubin.rewrite import elfshrink, packing, wheel
from gpubin.rewrite.packing import Slot
from gpubin.vendors.amd import bundle, ccob
from gpubin.vendors.nvidia import fatbin


class Rebuilt(NamedTuple):
    pieces: list[Piece]
    doubts: list[str]
    """Why it, or a section of it, is as large on disk as it was."""


def pruned_containers(inventory: Inventory, kept: Mapping[Container, set[CodeObject]]) -> dict[Container, list[Piece]]:
    """New contents for the containers that lose something."""

    def subset(container: Container) -> list[Piece]:
        span, staying = container.span, kept[container]
        meter = inventory.limits.meter(span)
        if container.format == "fatbin":
            return fatbin.subset(span, [each in staying for each in container.objects], meter)
        ids = {entry_of(each).label or "" for each in staying}
        return (bundle.subset if container.format == "bundle" else ccob.subset)(span, ids, meter)

    losing = [container for container, staying in kept.items() if len(staying) < len(container.objects)]
    results = zip(losing, ordered_map(subset, losing, inventory.jobs, _work), strict=True)
    # Compressing again can, rarely, lose more than the pruning gains. Such a container stays whole.
    return {container: new for container, new in results if piecework.length(new) <= container.span.size}


def _work(container: Container) -> int:
    return container.entries[0].stream.size if container.format == "ccob" else 0


def rebuild_file(part: Part, span: Span, new: Mapping[Container, list[Piece]]) -> Rebuilt:
    changed = []
    for section in part.gpu_sections:
        inside = [each for each in part.containers if 0 <= each.span.start - section.start < section.size]
        if any(each in new for each in inside):
            changed.append((section, [_slot(each, span, new) for each in inside]))
    if part.format == "gpu":
        return Rebuilt(packing.packed(changed[0][1], 0).pieces, [])
    if part.format == "elf":
        edits, doubts = elfshrink.shrink(span, changed)
        return Rebuilt(piecework.edited(span, edits), doubts)
    in_place: list[Edit] = [edit for _, slots in changed for edit in packing.in_place(slots)]
    edits = pe.with_checksum(span, in_place) if part.format == "pe" else in_place
    return Rebuilt(piecework.edited(span, edits), ["Windows files are not rearranged"])


def _slot(container: Container, span: Span, new: Mapping[Container, list[Piece]]) -> Slot:
    alignment = bundle.PAGE if container.format in ("bundle", "ccob") else 8
    return Slot(container.span.start - span.start, container.span.size, new.get(container, [container.span]), alignment)


def rebuild_archives(
    inventory: Inventory, files: Mapping[Part, Sequence[Piece]], note: bytes, shelf: Shelf
) -> dict[Part, Sequence[Piece]]:
    """The new contents of these files and of every archive around them."""
    contents = dict(files)
    changed_members: dict[Part, dict[int, Sequence[Piece]]] = {}
    # Backwards, each archive comes after its members.
    for part in reversed(list(inventory.parts())):
        if part in changed_members and part.span is not None:
            inventory.on_progress(f"packing {part.location.path}")
            if part.format == "ar":
                contents[part] = ar.replace_members(part.span, changed_members[part], inventory.limits.meter(part.span))
            else:
                contents[part] = wheel.repack(part.span, changed_members[part], note, shelf, inventory.jobs)
        if part in contents and part.parent is not None:
            changed_members.setdefault(part.parent, {})[part.position] = contents[part]
    return contents
