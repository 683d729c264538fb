"""One file with the plan's new containers in it, as pieces."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpubin.errors import RefusedError
from gpubin.hosts import elf
from gpubin.inventory.objects import CodeObject, kind_of
from gpubin.inventory.parts import Container, Part
from gpubin.io import pieces as piecework
from gpubin.io.limits import Limits
from gpubin.io.pieces import Piece
from gpubin.io.span import Span
from gpubin.rewrite import elfgrow, elfshrink, elfstrip, packing
from gpubin.rewrite.elfdraft import Draft
from gpubin.rewrite.elfrefs import device_links
from gpubin.rewrite.packing import Slot
from gpubin.rewrite.plan import Plan
from gpubin.vendors.revision import Revision


class Rebuilt(NamedTuple):
    pieces: list[Piece]
    doubts: list[str]
    """Why it, or a section of it, is as large on disk as it was."""
    dropped: frozenset[CodeObject] = frozenset()
    """Objects that went with a section that was stripped."""
    unstripped: Sequence[str] = ()
    """Why a section that stripping would empty was kept."""


def rebuild_file(part: Part, span: Span, plan: Plan) -> Rebuilt:
    """With nothing to do, the pieces are the file as it is."""
    _refuse_impossible_growth(part, plan)
    if part.host is elf.FORMAT:
        return _rebuild_elf(part, span, plan)
    changed = _changed_sections(part, span, plan.containers)
    if not changed:
        return Rebuilt([span], [])
    if part.host is None:
        return Rebuilt(packing.packed(changed[0][1], 0).pieces, [])
    edits = [edit for _, slots in changed for edit in packing.in_place(slots)]
    return Rebuilt(piecework.edited(span, part.host.finish_edits(span, edits)), ["Windows files are not rearranged"])


def _refuse_impossible_growth(part: Part, plan: Plan) -> None:
    for container in part.containers:
        if piecework.length(plan.containers.get(container, ())) <= container.span.size:
            continue
        if part.host not in (None, elf.FORMAT):
            why = "Windows files are not rearranged"
        elif not any(0 <= container.span.start - section.start < section.size for section in part.gpu_sections):
            why = "it lies among other data, where what refers to it is not known"
        elif part.host and plan.strip:
            why = "the file is being stripped in the same step"
        else:
            continue
        offset = container.span.start - (part.span.start if part.span else 0)
        raise RefusedError(f"{part.location.path}: the container at offset {offset:#x} cannot grow, because {why}")


def _rebuild_elf(part: Part, span: Span, plan: Plan) -> Rebuilt:
    strip = plan.strip and not part.is_gpu_file and elfstrip.is_linked_host(elf.Elf(span))
    emptied, unstripped = _without_link_input(part, span, plan) if strip else ({}, [])
    changed = _changed_sections(part, span, ChainMap(emptied, plan.containers))
    if not changed and not strip:
        return Rebuilt([span], [])
    draft = Draft(span, part.gpu_sections)
    elfgrow.grow(draft, [(section, slots) for section, slots in changed if packing.any_grows(slots)])
    doubts = elfshrink.shrink(draft, [(section, slots) for section, slots in changed if not packing.any_grows(slots)])
    if strip:
        starts = ((container.span.start - span.start, container.span.size) for container in part.containers)
        elfstrip.strip(draft, [(start, start + size) for start, size in starts])
    dropped = frozenset(image for container in emptied for image in container.objects)
    return Rebuilt(piecework.edited(span, draft.edits()), doubts, dropped, unstripped)


def _changed_sections(part: Part, span: Span, new: Mapping[Container, list[Piece]]) -> list[tuple[Span, list[Slot]]]:
    changed = []
    for section in part.gpu_sections:
        inside = [
            container for container in part.containers if 0 <= container.span.start - section.start < section.size
        ]
        if any(container in new for container in inside):
            changed.append((section, [_slot(container, span, new) for container in inside]))
    return changed


def _slot(container: Container, span: Span, new: Mapping[Container, list[Piece]]) -> Slot:
    alignment = container.format.alignment if container.format else 1
    return Slot(container.span.start - span.start, container.span.size, new.get(container, [container.span]), alignment)


def _without_link_input(part: Part, span: Span, plan: Plan) -> tuple[dict[Container, list[Piece]], list[str]]:
    """Empty containers for the relocatable code that a linked file still carries, or else why that stays.

    A device link's wrapper lists these containers, so that a driver can link them again for a GPU that the linked code
    does not suit. Each therefore stays, with no images, and only if each device link covers every target that they do.
    """
    inputs = [container for container in part.containers if _is_link_input(container)]
    if not inputs:
        return {}, []
    loaded = {
        container.span.start - span.start: container for container in part.containers if not container.relocatable
    }
    offsets = device_links(elf.Elf(span))
    # Where the wrappers do not say, any container may be the result of the link.
    links = [loaded[offset] for offset in offsets] if offsets and offsets <= loaded.keys() else loaded.values()
    linked = [
        {image.target for image in link.objects if image not in plan.dropped and kind_of(image).role == "machine"}
        for link in links
    ]
    for image in (image for container in inputs for image in container.objects):
        if image not in plan.dropped and not (linked and all(image.target in targets for targets in linked)):
            why = f"a driver may link its {image.target or image.kind} code when it loads the file"
            return {}, [f"{image.section}: {why}"]
    return {container: _empty(container) for container in inputs}, []


def _is_link_input(container: Container) -> bool:
    form = container.format
    if not (container.relocatable and container.objects and form and form.rewrite):
        return False
    return container.span.location().section in form.link_sections


def _empty(container: Container) -> list[Piece]:
    span, form = container.span, container.format
    assert form is not None and form.rewrite is not None
    return form.rewrite(span, container.entries, Revision([False] * len(container.entries)), Limits().meter(span))
